"""Features: named columns over a model's states, or over its state-action pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from irlkit.envs.mdp import averaging_over_actions


@dataclass(frozen=True, eq=False)
class Features:
    matrix: Any
    """Dense or sparse, with a row for each state or, if `per_action`, the row s·A + a for each pair."""
    names: list[str]
    n_actions: int
    per_action: bool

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
        """Each feature's range; of one that is constant but for rounding, its size."""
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

    def table(self, values: np.ndarray) -> np.ndarray:
        """One value for each row, as (S,) or (S, A)."""
        return values.reshape(-1, self.n_actions) if self.per_action else values

    def reward(self, weights: np.ndarray) -> np.ndarray:
        return self.table(self.matrix @ weights)

    def row_weights(self, pairs: np.ndarray) -> np.ndarray:
        """Weights on (S, A), gathered onto the rows."""
        return pairs.ravel() if self.per_action else pairs.sum(1)

    def totals(self, pairs: np.ndarray) -> np.ndarray:
        """Σ pairs(s, a) φ(s, a)."""
        return self.matrix.T @ self.row_weights(pairs)

    def of_pairs(self, states: np.ndarray, actions: np.ndarray) -> Any:
        return self.matrix[states * self.n_actions + actions if self.per_action else states]

    def of_states(self, states: np.ndarray) -> np.ndarray:
        """Dense (N, A, K), or (N, 1, K) where the action makes no difference."""
        rows = (
            (states[:, None] * self.n_actions + np.arange(self.n_actions)).ravel()
            if self.per_action
            else states
        )
        return dense(self.matrix[rows]).reshape(
            len(states), self.n_actions if self.per_action else 1, len(self)
        )

    def under(self, policy: np.ndarray) -> np.ndarray:
        """Dense (S, K): each state's mean over the policy's actions."""
        if not self.per_action:
            return dense(self.matrix)
        return dense(averaging_over_actions(policy) @ self.matrix)

    def by_pair(self) -> Any:
        return (
            self.matrix
            if self.per_action
            else self.matrix[np.repeat(np.arange(self.matrix.shape[0]), self.n_actions)]
        )


def dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)
