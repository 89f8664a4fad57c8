"""Outputs: the one check of where they may go, and writing them so that each is either whole or absent."""

import math
import os
import re
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from uuid import uuid4

from filelock import FileLock, Timeout

from irlkit.digests import file_digest
from irlkit.errors import IrlkitError

PathLike = str | os.PathLike[str]

_DRAFT, _LOCK = ".draft", ".writing"
_SIGNATURE_BYTES = 2**22


@dataclass(frozen=True)
class OutputKind:
    """Something that irlkit writes, and how to tell that an existing one is irlkit's."""

    description: str
    signature: bytes | None
    """A regular expression that matches the file's first and last bytes, even those of a damaged one. A format
    with no room for a mark has None, and is known by `write_receipt`."""
    names: tuple[str, ...] = ()
    """For a folder, glob patterns of the files that irlkit writes in it. The first is the file with the signature."""

    def matches(self, file: Path) -> bool:
        if not file.is_file():
            return False
        if self.signature is None:
            return _receipt_of(file).is_file() and _receipt_of(file).read_bytes() == _checksum(file)
        with file.open("rb") as stream:
            head = stream.read(_SIGNATURE_BYTES)
            stream.seek(max(len(head), file.stat().st_size - _SIGNATURE_BYTES))
            return bool(re.match(self.signature, head + stream.read(), re.DOTALL))


DEMOS = OutputKind("a demonstrations file", rb"\x89HDF.*irlkit-demos")
PARQUET = OutputKind("a table", rb"PAR1.*irlkit\.schema")
CSV = OutputKind("a table", None)
REPORT = OutputKind("a report", rb"\s*<!doctype html>.*<title>irlkit report")
ANIMATION = OutputKind("an animation", rb"GIF.*Made by irlkit")
POLICY = OutputKind("an exported policy", rb"(PK|\x08).*Made by irlkit")
MINARI = OutputKind(
    "a Minari data set", rb'\{.*"irlkit_schema"', ("data/metadata.json", "data/main_data.hdf5")
)
RUN = OutputKind(
    "a run",
    rb'.*"format": ?"irlkit-run"',
    (
        "run.json",
        "metrics.csv",
        "aggregated.h5",
        *(f"{name}.safetensors" for name in ("policy", "reward", "model", "checkpoint")),
    ),
)
SWEEP = OutputKind(
    "a sweep's folder",
    b"",
    (".irlkit-sweep", "runs", "results.csv", "summary.csv", "scores.png", "report.html"),
)
SIGNATURE = "Made by irlkit"
"""What animations and exported policies carry as a comment."""


def check_output(path: PathLike, kind: OutputKind, *, force: bool, reads: Iterable[object] = ()) -> None:
    """Check that an output may be written at `path`.

    Even `force` replaces only what irlkit wrote, of the same kind, and never one of the paths in `reads`.
    Whatever else `reads` holds, such as None or an object in memory, is ignored.
    """
    path = Path(path)
    if path.is_dir() and not kind.names:
        raise IrlkitError(f"{path} is a folder. Give the name of a file.")
    if path.is_dir():
        replaced = [each for name in kind.names for each in path.glob(name)]
        # A draft that still holds the signature was being moved in when its process died.
        is_ours = any(map(kind.matches, [path / kind.names[0], *path.glob(f".*{_DRAFT}/{kind.names[0]}")]))
        is_empty = all(entry.name.endswith((_DRAFT, _LOCK)) for entry in path.iterdir())
        is_free = not replaced and (is_ours or is_empty or path.samefile("."))
    else:
        replaced, is_free = [path], not path.exists()
        is_ours = not kind.names and path.is_file() and (kind.matches(path) or not path.stat().st_size)
    if not is_free:
        for source in reads:
            if (
                isinstance(source, str | os.PathLike)
                and Path(source).exists()
                and any(map(Path(source).samefile, [path, *replaced]))
            ):
                raise IrlkitError(
                    f"Writing {path} would replace its own source, {source}. Choose another name."
                )
        if not is_ours:
            raise IrlkitError(
                f"{path} already exists and is not {kind.description} that irlkit wrote, so even --force leaves it. "
                "Choose another name, or remove it yourself."
            )
        if not force:
            raise IrlkitError(f"{path} already exists. Choose another name, or replace it with --force.")
    folder = next(each for each in (_home_of(path, kind), *path.resolve().parents) if each.exists())
    probe = folder / f".{uuid4().hex}{_DRAFT}"
    try:  # Only trying tells: the permissions of a network drive or a virtual folder may promise more than it allows.
        probe.touch()
    except OSError as error:
        raise IrlkitError(
            f"Cannot write {path}: {folder} is not a writable folder ({error.strerror})."
        ) from None
    _remove_quietly(probe)


@contextmanager
def claim_output(
    path: PathLike, kind: OutputKind, *, force: bool, reads: Iterable[object] = ()
) -> Iterator[None]:
    """Check an output as `check_output` does, and keep every other writer from it until the block ends."""
    path, reads = Path(path), list(reads)
    check_output(path, kind, force=force, reads=reads)
    home = _home_of(path, kind)
    lock = home / (_LOCK if kind.names else f".{path.resolve().name[:200]}{_LOCK}")
    with ExitStack() as stack:
        for folder in reversed([each for each in (home, *home.parents) if not each.exists()]):
            stack.callback(_remove_quietly, folder)  # Unless something was written there.
        home.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(lock, blocking=False, thread_local=False))
        except Timeout:
            raise IrlkitError(
                f"Another irlkit is writing {path}. Wait for it, or choose another name."
            ) from None
        stack.callback(_remove_quietly, lock)
        check_output(path, kind, force=force, reads=reads)  # Another writer may have finished just now.
        yield


def write_receipt(path: Path) -> None:
    """Note a file's checksum in a hidden file beside it. It then counts as irlkit's for as long as it is unchanged."""
    with replacing(_receipt_of(path)) as draft:
        draft.write_bytes(_checksum(path))


def _receipt_of(path: Path) -> Path:
    return path.resolve().with_name(f".{path.resolve().name[:200]}.irlkit")


def _checksum(path: Path) -> bytes:
    return file_digest(path).hex().encode()


def _home_of(path: Path, kind: OutputKind) -> Path:
    return path.resolve() if kind.names else path.resolve().parent


def _remove_quietly(path: Path) -> None:
    with suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()


def inside(folder: Path, name: str) -> Path:
    """The path that a file in `folder` names, which must not lead out of it."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise IrlkitError(f"{folder} refers to {name}, outside itself, which irlkit does not open.")
    return folder / name


@contextmanager
def replacing(path: Path, *, drafts: Path | None = None, ours: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a draft's path. If all goes well, the file or folder made there is synced and becomes `path`.

    An existing folder stays where it is, and so does whatever in it is neither written anew nor matched by `ours`.
    The first of `ours` goes in last, so that it vouches for the rest.
    """
    with replacing_together([path], drafts=drafts, ours=ours) as (draft,):
        yield draft


@contextmanager
def replacing_together(
    paths: Sequence[Path], *, drafts: Path | None = None, ours: Sequence[str] = ()
) -> Iterator[list[Path]]:
    """Like `replacing`, for several outputs. Either all of them are replaced or none is."""
    targets = {}
    for path in (path.resolve() for path in paths):  # Write through a symbolic link, not over it.
        path.parent.mkdir(parents=True, exist_ok=True)
        targets[(drafts or (path if path.is_dir() else path.parent)) / f".{uuid4().hex}{_DRAFT}"] = path
    try:
        yield list(targets)
        moves: dict[Path, Path | None] = {}
        for draft, path in targets.items():
            for written in (*draft.rglob("*"), draft):
                _sync(written)
            if path.is_dir():
                files = {path / file.relative_to(draft): file for file in draft.rglob("*") if file.is_file()}
                moves |= {path / name: None for name in ours[:1]}
                moves |= {old: None for pattern in ours for old in path.glob(pattern)} | files
            else:
                moves[path] = draft
        _commit(moves)
    except OSError as error:
        if error.errno and (error.filename is None or _DRAFT in str(error.filename)):
            error.filename = " and ".join(map(str, paths))
        raise
    finally:
        for draft in targets:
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


def _commit(moves: dict[Path, Path | None]) -> None:
    """Move each draft to its path, or remove the path if it has none. The first path is missing meanwhile."""
    for path, draft in moves.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        if draft and path.exists():
            shutil.copymode(path, draft)
    # No call renames several files at once, so the old ones are set aside until all the new ones stand.
    suffix = f".previous-{uuid4().hex[:8]}"
    previous = {
        path: path.with_name(path.name + suffix) for path in moves if len(moves) > 1 and path.exists()
    }
    renames = [*previous.items(), *((draft, path) for path, draft in reversed(moves.items()) if draft)]
    with uninterrupted(), ExitStack() as undo:
        for source, target in renames:
            source.replace(target)
            undo.callback(target.replace, source)
        undo.pop_all()
        for folder in {path.parent for path in moves}:
            _sync(folder)
        for path in previous.values():
            path.unlink()


def _sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
