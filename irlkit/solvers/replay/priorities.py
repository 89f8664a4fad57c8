"""Prioritised replay (Schaul et al., 2016): P(i) ∝ (|δᵢ| + bonus)^α, corrected by weights (N · P(i))^−β."""

import numpy as np

from irlkit.resumable import Resumable
from irlkit.solvers.replay.buffer import Replay
from irlkit.solvers.replay.sum_tree import SumTree

BONUS = 0.001
"""Keeps every step within reach."""


class Priorities(Resumable):
    remembered = "_weights _highest"

    def __init__(self, replay: Replay, exponent: float, demo_bonus: float = BONUS) -> None:
        self._replay, self._exponent, self._demo_bonus = replay, exponent, demo_bonus
        self._tree = SumTree(replay.size)
        self.reset()

    def reset(self) -> None:
        """Errors under one reward say nothing about the next."""
        self._highest = 1.0
        self._tree[self._replay.step_rows()] = self._highest

    def admit(self, steps: np.ndarray, overwritten: np.ndarray) -> None:
        """A new step is as likely as any has been, so that it is soon tried."""
        rows = np.concatenate([overwritten, steps])
        self._tree[rows] = self._highest * self._replay.is_step(rows)

    def sample(
        self, count: int, correction: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rows, one from each equal share of the total, and their importance weights, of which the largest is 1."""
        rows = self._tree.find((np.arange(count) + rng.random(count)) / count)
        priorities = self._tree[rows]
        return rows, (priorities.min() / priorities) ** correction

    def update(self, rows: np.ndarray, errors: np.ndarray) -> None:
        bonus = np.where(rows < self._replay.protected, self._demo_bonus, BONUS)
        self._tree[rows] = priorities = (np.abs(errors) + bonus) ** self._exponent
        self._highest = max(self._highest, float(priorities.max()))

    @property
    def _weights(self) -> np.ndarray:
        return self._tree[self._replay.step_rows()]

    @_weights.setter
    def _weights(self, saved: np.ndarray) -> None:
        rows = self._replay.step_rows()
        self._tree[rows] = saved if len(saved) == len(rows) else 1.0  # A buffer of pictures is not saved.
