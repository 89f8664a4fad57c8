"""Reading HDF5 files from anywhere, and writing them on any disk, safely."""

import io
import os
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
    try:
        return h5py.File(path, "r", locking=False)
    except OSError:
        path.stat()  # If a merge took the file away in mid-open, this says so, where HDF5 does not.
        raise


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
    # The low-level calls take a third of the time, which counts when a file is small.
    node, what = group, f"In {os.fsdecode(h5py.h5f.get_name(group.id))}, {name}"
    for step in name.split("/"):
        links, key = node.id.links, step.encode()
        if links.exists(key) and links.get_info(key).type != h5py.h5l.TYPE_HARD:
            raise IrlkitError(f"{what} is a link, which irlkit does not follow.")
        node = node[step]
    if isinstance(node, h5py.Dataset):
        creation = node.id.get_create_plist()
        if creation.get_layout() == h5py.h5d.VIRTUAL or creation.get_external_count():
            raise IrlkitError(f"{what} points into other files, which irlkit does not open.")
        claimed = node.id.get_space().get_simple_extent_npoints() * node.id.get_type().get_size()
        check_expansion(what, claimed, h5py.h5i.get_file_id(node.id).get_filesize())
    return node


@contextmanager
def new_hdf5(path: Path) -> Iterator[h5py.File]:
    """A file to write. A full disk raises OSError once it is closed."""
    with uninterrupted(), _Sink(path, "w+") as sink:
        try:
            # From HDF5 1.8 on, the names, shapes and dtypes have checksums of their own.
            with h5py.File(sink, "w", libver=("v108", "v108")) as file:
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
