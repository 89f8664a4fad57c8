"""Digests of the contents of a fit's inputs: files, arrays, objects, and the user's own code."""

import ast
import dis
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from functools import partial
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from irlkit.keywords import KEYWORDS

_RUN_FILES = ("run.json", "metrics.csv", "policy.safetensors", "reward.safetensors", "model.safetensors")
_DEEPEST = 100
_LIBRARIES = (Path(sysconfig.get_path("stdlib")), Path(__file__).parent)


def input_path(value: object, folder: Path = Path()) -> Path | None:
    """Find the file or folder that an input comes from, relative to `folder`. Nothing is imported."""
    value = getattr(value, "file", value)  # Demonstrations know their file.
    if not isinstance(value, str | os.PathLike) or value in ("", *KEYWORDS):
        return None
    source = os.fspath(value).rpartition(":")[0]
    candidates: list[Path] = [folder / value]
    if source.endswith(".py"):
        candidates.append(folder / source)
    elif re.fullmatch(r"\w+(\.\w+)*", source):
        module = source.replace(".", "/")
        roots = [*map(Path, sys.path), folder]
        candidates += [root / f"{module}{end}" for root in roots for end in (".py", "/__init__.py")]
    return next(filter(os.path.exists, candidates), None)


def digest_of(value: object) -> str:
    """SHA-256 of an input's contents, wherever it lies and whatever its file is called.

    Code counts with what it captures and with the user's own modules that it imports, but not with libraries.
    """
    return _digest(value, {})


def _digest(value: object, known: dict[int, tuple[Any, str]], depth: int = 0) -> str:
    """`known` holds each value that was met and its digest, so that one that refers to itself comes to an end."""
    if id(value) not in known:
        known[id(value)] = value, ""
        parts = _parts_of(value) if depth < _DEEPEST else b""
        contents = (
            parts
            if isinstance(parts, bytes)
            else "".join(_digest(part, known, depth + 1) for part in parts).encode()
        )
        known[id(value)] = value, hashlib.sha256(contents).hexdigest()
    return known[id(value)][1]


def _parts_of(value: Any) -> bytes | Iterable[Any]:
    """Give a value's bytes, or else whatever decides how it behaves, as far as that can be told."""
    import pandas as pd
    from scipy import sparse

    if isinstance(value, str | os.PathLike) and (path := input_path(value)):
        if path.is_dir():  # A run, whatever else has been put in its folder since.
            return [path / name for name in _RUN_FILES if (path / name).exists()]
        name = str(value).rpartition(":")[2] if path.suffix == ".py" and not Path(value).exists() else ""
        return b"".join(map(file_digest, _with_imports(path, []))) + name.encode()
    if isinstance(value, bytes):
        return value
    if value is None or isinstance(value, str | os.PathLike | Number | range):
        return str(value).encode()
    if isinstance(value, np.ndarray):
        return [value.shape, str(value.dtype), value.tolist() if value.dtype == object else value.tobytes()]
    if isinstance(value, pd.DataFrame | pd.Series):
        frame = pd.DataFrame(value).apply(
            lambda column: column.map(str) if column.dtype == object else column
        )
        return [list(frame.columns), pd.util.hash_pandas_object(frame).to_numpy()]
    if sparse.issparse(value):
        matrix = value.tocsr()
        return [matrix.shape, matrix.indptr, matrix.indices, matrix.data]
    if isinstance(value, Mapping | list | tuple):
        return value.items() if isinstance(value, Mapping) else value
    if isinstance(value, Set):
        return sorted(map(digest_of, value))
    if isinstance(
        value, FunctionType | CodeType | MethodType | partial | ModuleType | type | property | staticmethod
    ):
        return _parts_of_code(value)
    if hasattr(value, "content_hash"):
        return [value.content_hash()]
    if hasattr(value, "manifest"):
        return [value.policy, value.reward]
    if hasattr(value, "describe") and hasattr(value, "restore"):
        return list(value.describe())
    if hasattr(value, "is_terminal"):
        names = "transitions initial is_terminal available states actions coordinates features"
        return [getattr(value, name) for name in names.split()]
    if hasattr(value, "requires_grad") and hasattr(value, "numpy"):
        return [value.detach().cpu().double().numpy()]
    if hasattr(value, "named_parameters") or _is_own(sys.modules.get(type(value).__module__)):
        return [type(value), getattr(value, "__dict__", None)]
    return [getattr(value, "__name__", type(value).__name__), getattr(value, "__wrapped__", None)]


def _parts_of_code(code: Any) -> list[Any]:
    match code:
        case CodeType():
            return [code.co_code, code.co_consts, " ".join(code.co_names).encode()]  # Names are no paths.
        case FunctionType():
            parts = [code.__code__, code.__defaults__, code.__kwdefaults__]
            for cell in code.__closure__ or ():
                with suppress(ValueError):  # It has no value yet.
                    parts.append(cell.cell_contents)
            is_own = _is_own_file(code.__code__.co_filename)
            return [*parts, *(_used_by(code.__code__, code.__globals__) if is_own else ())]
        case MethodType():
            return [code.__func__, code.__self__]
        case partial():
            return [code.func, code.args, code.keywords]
        case property():
            return [code.fget]
        case staticmethod():
            return [code.__func__]
        case ModuleType() if _is_own(code) and code.__name__ != "__main__":
            return [code.__file__]
        case type() if _is_own(sys.modules.get(code.__module__)):
            members = {
                name: each for name, each in vars(code).items() if callable(each) or not name.startswith("_")
            }
            return [code.__bases__, members]
    return [code.__name__]


def _used_by(code: CodeType, namespace: Mapping[str, object]) -> Iterator[Any]:
    """Yield the global values that the code reads, and the user's modules that it imports."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield namespace.get(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            yield _own_module(instruction.argval, Path(code.co_filename).parent)
        elif isinstance(instruction.argval, CodeType):
            yield from _used_by(instruction.argval, namespace)


def _with_imports(path: Path, found: list[Path]) -> list[Path]:
    """Add a file to `found` and, if it is the user's Python, the user's files that it imports. Nothing is run."""
    if (path := path.resolve()) in found:
        return found
    found.append(path)
    with suppress(SyntaxError, ValueError):  # Importing it will say so.
        for node in (
            ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" and _is_own_file(str(path)) else ()
        ):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = getattr(node, "module", None) or ""
                folder = path.parents[min(max(getattr(node, "level", 0) - 1, 0), len(path.parents) - 1)]
                for name in [package, *(f"{package}.{alias.name}".lstrip(".") for alias in node.names)]:
                    if module := _own_module(name, folder):
                        _with_imports(module, found)
    return found


def _own_module(name: str, folder: Path) -> Path | None:
    path = input_path(f"{name}:", folder) or input_path(f"{name}:")
    return path if path and _is_own_file(str(path)) else None


def _is_own(module: ModuleType | None) -> bool:
    """Whether a module is the user's. A notebook's has no file."""
    if file := getattr(module, "__file__", None):
        return _is_own_file(file)
    return module is None or module.__name__ == "__main__"


def _is_own_file(file: str) -> bool:
    path = Path(file)
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (is_installed or file.startswith("<frozen") or any(map(path.is_relative_to, _LIBRARIES)))


def file_digest(path: Path) -> bytes:
    """SHA-256 of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
