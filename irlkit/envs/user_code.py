"""Importing code that the user names. Never call this with a name that came out of a file."""

import importlib
import importlib.util
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from irlkit.errors import IrlkitError, user_code_errors


def import_module(name: str) -> ModuleType:
    """Import a module by name, or a file by path. The current folder counts, as it does for `python`."""
    if name.endswith(".py"):
        return _import_file(Path(name))
    search_also(Path.cwd())
    try:
        with user_code_errors(f"the module {name}"):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise IrlkitError(
            f"Cannot import {name}: {error}. Install it, or run irlkit from the folder that holds it."
        ) from error


def import_object(reference: str) -> Any:
    """Import the object that `module:name` or `file.py:name` refers to."""
    source, _, name = reference.rpartition(":")
    module = import_module(source)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise IrlkitError(f"{source} defines no {name!r}.") from None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise IrlkitError(f"{path} does not exist.")
    path = path.resolve()
    if getattr(imported := sys.modules.get(path.stem), "__file__", None) == str(path) and imported:
        return imported  # As for `--env module:Id`. Running it again would register its environments again.
    name = f"irlkit_user_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    search_also(path.parent)
    with user_code_errors(f"the file {path.name}"):
        spec.loader.exec_module(module)
    return module


def search_also(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
