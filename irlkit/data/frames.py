"""Columns of images, which stay compressed until a row is asked for."""

import io
import math
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import DTypeLike
from PIL import Image

from irlkit.errors import IrlkitError, listing

GZIP_LEVEL = 1
JPEG_START = b"\xff\xd8\xff"

Source = Callable[[int], bytes]
"""Gives one row as the bytes of its HDF5 chunk, so that files are copied without recompressing.

A chunk is a zlib stream or, for pictures that were lossy at their source, a JPEG followed by its CRC-32.
"""

Rows = int | np.integer | slice | Sequence[int] | np.ndarray


def holds_frames(row_shape: tuple[int, ...], dtype: DTypeLike) -> bool:
    """Whether rows are large enough to be worth compressing one by one. Nothing is lost either way."""
    return len(row_shape) >= 2 and math.prod(row_shape) * np.dtype(dtype).itemsize >= 1024


def deflate(frame: np.ndarray) -> bytes:
    return zlib.compress(np.ascontiguousarray(frame).data, GZIP_LEVEL)


def jpeg_chunk(jpeg: bytes) -> bytes:
    return jpeg + zlib.crc32(jpeg).to_bytes(4)


def _decode(chunk: bytes, frame: np.ndarray) -> None:
    """Check a chunk against its checksum, and unpack it into `frame`."""
    if not chunk.startswith(JPEG_START):
        inflater = zlib.decompressobj()
        values = np.frombuffer(inflater.decompress(chunk, frame.nbytes + 1), frame.dtype)
        if not inflater.eof:  # zlib checks its checksum at the end of the stream.
            raise ValueError("its length is wrong")
    elif jpeg_chunk(chunk[:-4]) != chunk:
        raise ValueError("its checksum differs")
    else:
        with Image.open(io.BytesIO(chunk), formats=["JPEG"]) as image:
            if image.size != frame.shape[1::-1]:
                raise ValueError("its size is wrong")
            values = np.asarray(image)
    frame[...] = values.reshape(frame.shape)


def _check_alike(kinds: Iterable[tuple[tuple[int, ...], np.dtype]]) -> None:
    if len(distinct := set(kinds)) > 1:
        found = listing(sorted(f"{shape} of {dtype}" for shape, dtype in distinct))
        raise IrlkitError(f"The pictures differ: {found}. To bring them to one size, add --resize.")


@dataclass(frozen=True, eq=False)
class Frames:
    """A read-only column that is indexed like an array, by a row, a slice or an array of rows."""

    row_shape: tuple[int, ...]
    dtype: np.dtype
    sources: Sequence[Source]
    places: np.ndarray
    """For each row, its source and its position there."""
    has_jpeg: bool = False
    """Whether any row may be a JPEG."""

    @classmethod
    def over(cls, source: Source, shape: tuple[int, ...], dtype: DTypeLike, has_jpeg: bool = False) -> Self:
        places = np.zeros((shape[0], 2), np.int64)
        places[:, 1] = np.arange(shape[0])
        return cls(tuple(shape[1:]), np.dtype(dtype), [source], places, has_jpeg)

    @classmethod
    def of(cls, column: "np.ndarray | Frames") -> "Frames":
        if isinstance(column, Frames):
            return column
        return cls.over(lambda row: deflate(column[row]), column.shape, column.dtype)

    @classmethod
    def collect(
        cls, frames: Iterable[np.ndarray], encode: Callable[[np.ndarray], bytes] = deflate
    ) -> "Frames":
        """Compress frames as they arrive, and keep them in memory so."""
        return cls.of_chunks((encode(frame), frame.shape, frame.dtype) for frame in frames)

    @classmethod
    def of_chunks(cls, rows: Iterable[tuple[bytes, tuple[int, ...], np.dtype]]) -> "Frames":
        """Keep chunks in memory. Each comes with its frame's shape and dtype."""
        chunks, shapes, dtypes = zip(*rows, strict=True)
        _check_alike(zip(shapes, dtypes, strict=True))
        has_jpeg = any(chunk.startswith(JPEG_START) for chunk in chunks)
        return cls.over(chunks.__getitem__, (len(chunks), *shapes[0]), dtypes[0], has_jpeg)

    @classmethod
    def concatenate(cls, parts: Sequence["Frames"]) -> "Frames":
        _check_alike((part.row_shape, part.dtype) for part in parts)
        sources: list[Source] = []
        places = []
        for part in parts:
            places.append(part.places + np.array([len(sources), 0]))
            sources += part.sources
        has_jpeg = any(part.has_jpeg for part in parts)
        return replace(parts[0], sources=sources, places=np.concatenate(places), has_jpeg=has_jpeg)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.row_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(self.places)

    def select(self, rows: Rows) -> Self:
        """Choose rows without reading them."""
        return replace(self, places=self.places[rows].reshape(-1, 2))

    def deflated(self) -> Iterator[bytes]:
        return (self.sources[source](row) for source, row in self.places.tolist())

    def __getitem__(self, rows: Rows) -> np.ndarray:
        chosen = self.select(rows)
        frames = np.empty(chosen.shape, self.dtype)
        try:
            for frame, chunk in zip(frames, chosen.deflated(), strict=True):
                _decode(chunk, frame)
        except (zlib.error, ValueError, OSError, RuntimeError) as error:
            raise IrlkitError(f"A stored frame is damaged ({error}). Restore the file from a copy.") from None
        return frames[0] if isinstance(rows, int | np.integer) else frames


Column = np.ndarray | Frames


def compacted(rows: np.ndarray) -> Column:
    """Compress the rows if they are frames."""
    return Frames.collect(rows) if len(rows) and holds_frames(rows.shape[1:], rows.dtype) else rows


def select_rows(column: Column, rows: np.ndarray) -> Column:
    return column.select(rows) if isinstance(column, Frames) else column[rows]


def frames_differ(first: Frames, second: Frames) -> np.ndarray:
    """Compare two columns row by row, as they are stored, without unpacking them."""
    return np.fromiter(map(operator.ne, first.deflated(), second.deflated()), bool, len(first))


def concatenate_rows(columns: Sequence[Column]) -> Column:
    if any(isinstance(column, Frames) for column in columns):
        return Frames.concatenate([Frames.of(column) for column in columns])
    return np.concatenate([column[:] for column in columns])
