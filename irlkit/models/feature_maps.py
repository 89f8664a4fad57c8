"""Named features of points in a box: cells, radial basis functions and polynomials."""

import math
import re
from dataclasses import dataclass
from itertools import combinations_with_replacement, product
from typing import Any, Self

import numpy as np
from scipy import sparse

from irlkit.envs.mdp import Grid
from irlkit.errors import IrlkitError

KINDS = ("grid", "rbf", "polynomial")
MAX_FEATURES = 20_000


@dataclass(frozen=True, eq=False)
class FeatureMap:
    kind: str
    sizes: tuple[int, ...]
    """Cells or centres along each axis, where 1 ignores the axis; for polynomials, the degree."""
    low: np.ndarray
    high: np.ndarray
    axes: tuple[str, ...]

    @classmethod
    def parse(cls, text: str, low: np.ndarray, high: np.ndarray, axes: tuple[str, ...]) -> Self:
        """From `rbf`, `rbf:15`, `rbf:26x1`, `grid:8` or `polynomial:3`."""
        kind, _, size = text.partition(":")
        usual = 2 if kind == "polynomial" else max(2, min(10, int(150 ** (1 / len(low)))))
        sizes = (
            tuple(map(int, size.split("x")))
            if re.fullmatch(r"[1-9]\d*(x[1-9]\d*)*", size)
            else ()
            if size
            else (usual,)
        )
        if len(sizes) not in (1, len(low)):
            raise IrlkitError(f"Cannot read the features {text!r}. Give one size, or {len(low)} joined by x.")
        sizes = sizes[:1] if kind == "polynomial" else sizes * (len(low) // len(sizes))
        count = math.comb(len(low) + sizes[0], len(low)) if kind == "polynomial" else math.prod(sizes)
        if count > MAX_FEATURES:
            raise IrlkitError(f"{text!r} makes {count:,} features, past the limit of {MAX_FEATURES:,}.")
        return cls(kind, sizes, low, np.where(high > low, high, low + 1), axes)

    @property
    def names(self) -> list[str]:
        if self.kind == "polynomial":
            return [" × ".join(self.axes[axis] for axis in term) for term in self._terms]
        along = [
            [f"{axis}={low + share * (high - low):.4g}" if size > 1 else "" for share in self._centres(size)]
            for axis, size, low, high in zip(self.axes, self.sizes, self.low, self.high, strict=True)
        ]
        return [f"{self.kind}({', '.join(filter(None, parts))})" for parts in product(*along)]

    def __call__(self, points: np.ndarray) -> Any:
        """(N, K), each between 0 and 1 inside the box. Cells are sparse."""
        unit = (points.reshape(-1, len(self.low)) - self.low) / (self.high - self.low)
        if self.kind == "polynomial":
            return np.stack([unit[:, list(term)].prod(1) for term in self._terms], 1)
        if self.kind == "grid":
            grid = Grid(np.zeros(len(self.low)), np.ones(len(self.low)), self.sizes)
            return sparse.eye_array(grid.size, format="csr")[grid.cell_of(unit)]
        values = np.ones((len(unit), 1))
        for position, size in zip(unit.T, self.sizes, strict=True):
            # Neighbouring Gaussians cross at about four fifths of their height.
            bumps = np.exp(-(((position[:, None] - self._centres(size)) * (size - 1)) ** 2))
            values = (values[:, :, None] * bumps[:, None]).reshape(len(unit), -1)
        return values

    def _centres(self, size: int) -> np.ndarray:
        return np.linspace(0, 1, size) if self.kind == "rbf" else (np.arange(size) + 0.5) / size

    @property
    def _terms(self) -> list[tuple[int, ...]]:
        axes = range(len(self.low))
        return [
            term
            for degree in range(1, self.sizes[0] + 1)
            for term in combinations_with_replacement(axes, degree)
        ]
