"""Writing files and folders so that each is either whole or absent."""

import math
import os
import shutil
import signal
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from uuid import uuid4

from irlkit.errors import IrlkitError

PathLike = str | os.PathLike[str]


def refuse_overwrite(path: Path, force: bool) -> None:
    """Check, before any work, that a file can be written at `path`."""
    if path.is_dir():
        raise IrlkitError(f"{path} is a folder. Give the name of a file.")
    if path.exists() and not force:
        raise IrlkitError(f"{path} already exists. Choose another name, or replace it with --force.")
    refuse_unwritable(path)


def refuse_replacing_folder(path: Path, force: bool, *, marker: str, kind: str) -> None:
    """Check that a folder can be written at `path`. Even `force` replaces only one holding `marker`."""
    if path.exists() and (path.is_file() or any(path.iterdir())):
        if not (path / marker).is_file():
            raise IrlkitError(
                f"{path} already exists and is not {kind}, so even --force leaves it. Choose another name."
            )
        if not force:
            raise IrlkitError(f"{path} already exists. Choose another name, or replace it with --force.")
    refuse_unwritable(path)


def refuse_unwritable(path: Path) -> None:
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise IrlkitError(f"Cannot write {path}: {folder} is not a writable folder.")


def inside(folder: Path, name: str) -> Path:
    """The path that a file in `folder` names, which must not lead out of it."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise IrlkitError(f"{folder} refers to {name}, outside itself, which irlkit does not open.")
    return folder / name


@contextmanager
def replacing(path: Path, *, drafts: Path | None = None, ours: Collection[str] = ()) -> Iterator[Path]:
    """Yield a draft's path. If all goes well, the file or folder made there is synced and becomes `path`.

    Of a folder that is replaced, whatever is neither written anew nor named in `ours` is kept.
    """
    path = path.resolve()  # Write through a symbolic link, not over it.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = (drafts or path.parent) / f".{uuid4().hex}.draft"
    try:
        yield draft
        for written in (*draft.rglob("*"), draft):
            _sync(written)
        if path.exists():
            shutil.copymode(path, draft)
        if path.is_dir():
            _replace_folder(draft, path, ours)
        else:
            draft.replace(path)
        _sync(path.parent)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


@contextmanager
def uninterrupted(patience: float = math.inf) -> Iterator[list[int]]:
    """Hold Ctrl-C back until the block ends, or is pressed more than `patience` times. Yields those held."""
    previous = signal.getsignal(signal.SIGINT)
    held: list[int] = []
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield held
        return

    def hold(number: int, frame: FrameType | None) -> None:
        held.append(number)
        if len(held) > patience:
            held.clear()
            previous(number, frame)

    signal.signal(signal.SIGINT, hold)
    try:
        yield held
    finally:
        signal.signal(signal.SIGINT, previous)
        if held:
            signal.raise_signal(signal.SIGINT)


def _replace_folder(draft: Path, path: Path, ours: Collection[str]) -> None:
    # No portable call swaps two folders, so the old one is set aside until the new one stands.
    previous = path.rename(path.with_name(f"{path.name}.previous-{uuid4().hex[:8]}"))
    try:
        draft.rename(path)
    except BaseException:
        previous.rename(path)
        raise
    for leftover in previous.iterdir():
        if not (path / leftover.name).exists() and leftover.name not in ours:
            leftover.rename(path / leftover.name)  # Someone else put it there.
    shutil.rmtree(previous)


def _sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
