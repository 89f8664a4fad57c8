"""Reading HDF5 files from anywhere, and writing them on any disk, safely."""

import io
import mmap
import os
import struct
import sys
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


def open_hdf5(path: Path, text_within: int = sys.maxsize) -> h5py.File:
    """Open a file to read. Its variable-length values are checked in its first `text_within` bytes."""
    _check_heaps(path, text_within)
    # No lock: irlkit never changes a file in place, and read-only media cannot give one.
    try:
        return h5py.File(path, "r", locking=False)
    except OSError:
        path.stat()  # If a merge took the file away in mid-open, this says so, where HDF5 does not.
        raise


def _check_heaps(path: Path, stop: int) -> None:
    """Refuse a heap of variable-length values whose entries do not lead to its end, since HDF5 would loop for ever."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        start = -1
        while (start := content.find(b"GCOL\x01", start + 1, stop)) >= 0:
            end = start + int.from_bytes(content[start + 8 : start + 16], "little")
            position = start + 16
            while position + 16 <= end <= len(content):
                index, size = struct.unpack_from("<H6xQ", content, position)
                # Entry 0 is the free space. Others have a header, and are padded to 8 bytes.
                step = 16 + size + -size % 8 if index else size
                if not 0 < step <= end - position:
                    raise ValueError("one of its heaps is broken")
                position += step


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
        ArithmeticError,
        SystemError,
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
        kind = node.id.get_type()
        # A sequence whose flags name neither a sequence nor text crashes HDF5 when it is read.
        if isinstance(kind, h5py.h5t.TypeVlenID) and kind.encode()[3] & 0xF:
            raise ValueError(f"the type of {name} is broken")
        claimed = node.id.get_space().get_simple_extent_npoints() * kind.get_size()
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
