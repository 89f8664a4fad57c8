"""Columns of images, which stay compressed until a row is asked for."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from irlkit.errors import IrlkitError

GZIP_LEVEL = 1

Source = Callable[[int], bytes]
"""Gives one row, deflated: the same bytes as its HDF5 chunk, so files are copied without recompressing."""


def holds_frames(row_shape: tuple[int, ...], dtype: Any) -> bool:
    """Whether rows are large enough to be worth compressing one by one. Nothing is lost either way."""
    return len(row_shape) >= 2 and math.prod(row_shape) * np.dtype(dtype).itemsize >= 1024


def deflate(frame: np.ndarray) -> bytes:
    return zlib.compress(np.ascontiguousarray(frame).data, GZIP_LEVEL)


@dataclass(frozen=True, eq=False)
class Frames:
    """A read-only column that is indexed like an array, by a row, a slice or an array of rows."""

    row_shape: tuple[int, ...]
    dtype: np.dtype
    sources: Sequence[Source]
    places: np.ndarray
    """For each row, its source and its position there."""

    @classmethod
    def over(cls, source: Source, shape: tuple[int, ...], dtype: Any) -> Self:
        places = np.zeros((shape[0], 2), np.int64)
        places[:, 1] = np.arange(shape[0])
        return cls(tuple(shape[1:]), np.dtype(dtype), [source], places)

    @classmethod
    def of(cls, column: "np.ndarray | Frames") -> "Frames":
        if isinstance(column, Frames):
            return column
        return cls.over(lambda row: deflate(column[row]), column.shape, column.dtype)

    @classmethod
    def collect(cls, frames: Iterable[np.ndarray]) -> "Frames":
        """Frames that are compressed as they arrive, and kept in memory so."""
        chunks, kinds = [], set()
        for frame in frames:
            chunks.append(deflate(frame))
            kinds.add((frame.shape, frame.dtype))
        if len(kinds) != 1:
            raise IrlkitError(f"The pictures differ in shape: {sorted(shape for shape, _ in kinds)}.")
        shape, dtype = kinds.pop()
        return cls.over(chunks.__getitem__, (len(chunks), *shape), dtype)

    @classmethod
    def concatenate(cls, parts: Sequence["Frames"]) -> "Frames":
        sources: list[Source] = []
        places = []
        for part in parts:
            places.append(part.places + np.array([len(sources), 0]))
            sources += part.sources
        return replace(parts[0], sources=sources, places=np.concatenate(places))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.row_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(self.places)

    def select(self, rows: Any) -> Self:
        """Some of the rows, still unread."""
        return replace(self, places=self.places[rows].reshape(-1, 2))

    def deflated(self) -> Iterator[bytes]:
        return (self.sources[source](row) for source, row in self.places.tolist())

    def __getitem__(self, rows: Any) -> np.ndarray:
        chosen = self.select(rows)
        frames = np.empty(chosen.shape, self.dtype)
        for frame, chunk in zip(frames, chosen.deflated(), strict=True):
            try:
                inflated = zlib.decompressobj().decompress(chunk, frame.nbytes + 1)
                frame[...] = np.frombuffer(inflated, self.dtype).reshape(self.row_shape)
            except (zlib.error, ValueError) as error:
                raise IrlkitError(
                    f"A stored frame is damaged ({error}). Restore the file from a copy."
                ) from None
        return frames[0] if isinstance(rows, int | np.integer) else frames


Column = np.ndarray | Frames


def compacted(rows: np.ndarray) -> Column:
    return Frames.collect(rows) if len(rows) and holds_frames(rows.shape[1:], rows.dtype) else rows


def select_rows(column: Column, rows: np.ndarray) -> Column:
    return column.select(rows) if isinstance(column, Frames) else column[rows]


def concatenate_rows(columns: Sequence[Any]) -> Column:
    if any(isinstance(column, Frames) for column in columns):
        return Frames.concatenate([Frames.of(column) for column in columns])
    return np.concatenate(columns)
