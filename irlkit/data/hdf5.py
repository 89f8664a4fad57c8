"""Reading HDF5 files from anywhere, and writing them on any disk, safely."""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import h5py

from irlkit.data.limits import check_expansion
from irlkit.errors import IrlkitError
from irlkit.files import uninterrupted


def open_hdf5(path: Path) -> h5py.File:
    # No lock: irlkit never changes a file in place, and read-only media cannot give one.
    return h5py.File(path, "r", locking=False)


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Turn whatever a broken file makes a parser raise into one clear message."""
    try:
        yield
    except (IrlkitError, FileNotFoundError, PermissionError):
        raise
    except (
        BadZipFile,
        EOFError,
        zlib.error,
        OSError,
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
        AssertionError,
        RuntimeError,
    ) as error:
        raise IrlkitError(
            f"{path} is truncated or damaged ({error}). It was left untouched; copy it again from its source."
        ) from error


def member(group: h5py.Group, name: str) -> h5py.Group | h5py.Dataset:
    """A group or dataset whose data is really in this file, and of a believable size."""
    node, filename = group, group.file.filename
    for step in name.split("/"):
        if not isinstance(node.get(step, getlink=True), h5py.HardLink | None):
            raise IrlkitError(f"In {filename}, {name} is a link, which irlkit does not follow.")
        node = node[step]
    if isinstance(node, h5py.Dataset):
        if node.is_virtual or node.external:
            raise IrlkitError(f"In {filename}, {name} points into other files, which irlkit does not open.")
        check_expansion(f"In {filename}, {name}", node.nbytes, node.file.id.get_filesize())
    return node


@contextmanager
def new_hdf5(path: Path) -> Iterator[h5py.File]:
    """A file to write. A full disk raises OSError once it is closed."""
    with uninterrupted(), _Sink(path, "w+") as sink:
        try:
            with h5py.File(sink, "w") as file:
                yield file
        finally:
            if sink.failure:
                raise sink.failure


class _Sink(io.FileIO):
    """Hides write errors from HDF5, which swallows some and crashes the process on others."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        whole = rest = memoryview(data).cast("B")
        with self._noting_failure():
            while len(rest) and not self.failure:
                rest = rest[super().write(rest) :]
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        with self._noting_failure():
            super().truncate(size)
        return size or 0

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error
