"""Equal cells over a box, which turn continuous observations into states."""

import math
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space

from irlkit.data.spaces import category_ranges

MAX_GRID_AXES = 4


def has_few_states(space: Space) -> bool:
    """Whether a table can cover the space, by itself or through a grid."""
    if isinstance(space, MultiDiscrete | MultiBinary):
        return bool(np.prod(category_ranges(space)[1], dtype=float) <= 1e6)
    return isinstance(space, Discrete) or (isinstance(space, Box) and space.low.size <= MAX_GRID_AXES)


@dataclass(frozen=True, eq=False)
class Grid:
    low: np.ndarray
    high: np.ndarray
    bins: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.bins)

    @property
    def widths(self) -> np.ndarray:
        return (self.high - self.low) / self.bins

    @property
    def centres(self) -> np.ndarray:
        return self.low + (np.indices(self.bins).reshape(len(self.bins), -1).T + 0.5) * self.widths

    def cell_of(self, points: np.ndarray) -> np.ndarray:
        """Points outside the box count for the nearest cell."""
        position = (points.reshape(-1, len(self.bins)) - self.low) / self.widths
        return np.ravel_multi_index(
            tuple(np.clip(position, 0, np.subtract(self.bins, 1)).astype(int).T), self.bins
        )
