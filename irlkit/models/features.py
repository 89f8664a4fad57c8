"""Features of a model's states or state-action pairs, and the named maps that make them from coordinates."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement, product
from typing import Any, Self

import numpy as np
from scipy import sparse

from irlkit.envs.mdp import Grid, averaging_over_actions
from irlkit.errors import IrlkitError

Matrix = Any
"""A NumPy array or a SciPy sparse array, which has no type stubs."""


@dataclass(frozen=True, eq=False)
class Features:
    matrix: Matrix
    """Dense or sparse, with a row for each state or, if `per_action`, the row s·A + a for each pair."""
    names: list[str]
    n_actions: int
    per_action: bool
    units: np.ndarray | None = None
    """The size of each feature, where that is not its range."""

    @classmethod
    def concatenate(cls, parts: Sequence["Features"]) -> "Features":
        per_action = any(part.per_action for part in parts)
        blocks = [part.by_pair() if per_action else part.matrix for part in parts]
        matrix = sparse.hstack(blocks, "csr") if any(map(sparse.issparse, blocks)) else np.hstack(blocks)
        return cls(matrix, [name for part in parts for name in part.names], parts[0].n_actions, per_action)

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def scale(self) -> np.ndarray:
        """Each feature's range or, for one that is constant but for rounding, its size."""
        if self.units is not None:
            return self.units
        high, low = (dense(extreme).ravel() for extreme in (self.matrix.max(0), self.matrix.min(0)))
        return np.where(high - low > 1e-12 * np.abs(high), high - low, np.where(high != 0, np.abs(high), 1.0))

    def scaled(self, scale: np.ndarray | None = None) -> "Features":
        inverse = 1 / (self.scale if scale is None else scale)
        matrix = (
            self.matrix @ sparse.diags_array(inverse)
            if sparse.issparse(self.matrix)
            else self.matrix * inverse
        )
        return Features(matrix, self.names, self.n_actions, self.per_action)

    def subset(self, indices: np.ndarray) -> "Features":
        names = [self.names[k] for k in indices]
        return Features(self.matrix[:, indices], names, self.n_actions, self.per_action, self.scale[indices])

    def named(self, names: list[str]) -> "Features":
        """Take the features with these names, in that order."""
        position = {name: k for k, name in enumerate(self.names)}
        return replace(
            self, matrix=self.matrix[:, [position[name] for name in names]], names=names, units=None
        )

    @property
    def suits_newton(self) -> bool:
        """Whether a Hessian over these features is affordable."""
        return len(self) <= 1_000 and self.matrix.shape[0] * len(self) ** 2 <= 3e9

    def table(self, values: np.ndarray) -> np.ndarray:
        """Reshape one value for each row to (S,) or (S, A)."""
        return values.reshape(-1, self.n_actions) if self.per_action else values

    def reward(self, weights: np.ndarray) -> np.ndarray:
        return self.table(self.matrix @ weights)

    def row_weights(self, pairs: np.ndarray) -> np.ndarray:
        """Sum (S, A) weights onto the rows of the matrix."""
        return pairs.ravel() if self.per_action else pairs.sum(1)

    def totals(self, pairs: np.ndarray) -> np.ndarray:
        """Return Σ pairs(s, a) φ(s, a), which is the feature expectations if `pairs` is an occupancy."""
        return self.matrix.T @ self.row_weights(pairs)

    def of_pairs(self, states: np.ndarray, actions: np.ndarray) -> Matrix:
        return self.matrix[states * self.n_actions + actions if self.per_action else states]

    def of_states(self, states: np.ndarray) -> np.ndarray:
        """Return these states' features as (N, A, K), or (N, 1, K) if they ignore the action."""
        rows = (
            (states[:, None] * self.n_actions + np.arange(self.n_actions)).ravel()
            if self.per_action
            else states
        )
        return dense(self.matrix[rows]).reshape(
            len(states), self.n_actions if self.per_action else 1, len(self)
        )

    def under(self, policy: np.ndarray) -> np.ndarray:
        """Return the (S, K) mean of the features over the policy's actions."""
        if not self.per_action:
            return dense(self.matrix)
        return dense(averaging_over_actions(policy) @ self.matrix)

    def by_pair(self) -> Matrix:
        return (
            self.matrix
            if self.per_action
            else self.matrix[np.repeat(np.arange(self.matrix.shape[0]), self.n_actions)]
        )


def dense(matrix: Matrix) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


KINDS = ("grid", "rbf", "polynomial")
MAX_FEATURES = 20_000


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """Grid cells, radial basis functions or polynomials of the points in a box."""

    kind: str
    sizes: tuple[int, ...]
    """Cells or centres along each axis, where 1 ignores the axis; for polynomials, the degree."""
    low: np.ndarray
    high: np.ndarray
    axes: tuple[str, ...]

    @classmethod
    def parse(cls, text: str, low: np.ndarray, high: np.ndarray, axes: tuple[str, ...]) -> Self:
        """Parse `rbf`, `rbf:15`, `rbf:26x1`, `grid:8` or `polynomial:3`."""
        kind, _, size = text.partition(":")
        usual = 2 if kind == "polynomial" else max(2, min(10, int(150 ** (1 / len(low)))))
        size = size or str(usual)
        sizes = tuple(map(int, size.split("x"))) if re.fullmatch(r"[1-9]\d*(x[1-9]\d*)*", size) else ()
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

    def __call__(self, points: np.ndarray) -> Matrix:
        """Return (N, K) features, each between 0 and 1 inside the box. Those of a grid are sparse."""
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
