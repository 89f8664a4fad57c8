"""Pictures in memory, with each frame of a stack held once."""

import numpy as np

_DEEPEST_STACK = 16


class SharedFrames:
    """A column that is read like an array. Rows refer to their frames, which are freed with the last such row."""

    def __init__(self, rows: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._shape, self._dtype = shape, dtype
        depth = shape[0] if len(shape) >= 3 and shape[0] <= _DEEPEST_STACK else 1
        self._written = 0
        self._frames = np.full((rows, depth), None, object)

    def put(self, rows: np.ndarray, pictures: np.ndarray, earlier: np.ndarray) -> None:
        """`earlier` has the row of the observation before each one. Frames are shared only where they are equal."""
        depth = self._frames.shape[1]
        for row, picture, before in zip(rows.tolist(), pictures, earlier.tolist(), strict=True):
            shifted = [*self._frames[before, 1:], None]
            held: list[bytes] = []
            for frame, candidate in zip(picture.reshape(depth, -1), shifted, strict=True):
                content = frame.tobytes()
                held.append(next(each for each in (candidate, *held[-1:], content) if each == content))
            self._frames[row], self._written = held, max(self._written, row + 1)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        content = bytearray().join(self._frames[rows].ravel())
        return np.frombuffer(content, self._dtype).reshape(len(rows), *self._shape)

    @property
    def nbytes(self) -> int:
        held = self._frames[: self._written].ravel()
        return len(set(map(id, held))) * len(held[0]) if len(held) else 0
