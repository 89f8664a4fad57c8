"""Drawing indices in proportion to weights that keep changing."""

import numpy as np

from irlkit.rl.buffer import Replay
from irlkit.stateful import Resumable

_BRANCHES = 16
"""Each level costs a few NumPy calls however wide it is, so a wide, shallow tree beats a binary one."""
_TOP = 4096
_ONES, _JUST_UNDER_ONE = np.ones(_BRANCHES), 1 - 1e-12


class SumTree:
    def __init__(self, size: int) -> None:
        depth = 0
        while size > _TOP * _BRANCHES**depth:
            depth += 1
        top = -(-size // _BRANCHES**depth)
        self._levels = [np.zeros(top * _BRANCHES**level) for level in range(depth + 1)]

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self._levels[-1][indices]

    def __setitem__(self, indices: np.ndarray, weights: np.ndarray | float) -> None:
        self._levels[-1][indices] = weights
        # Sums are made afresh rather than adjusted, so rounding errors never pile up.
        for depth in range(len(self._levels) - 1, 0, -1):
            indices = indices // _BRANCHES
            self._levels[depth - 1][indices] = self._children(depth, indices) @ _ONES

    def find(self, shares: np.ndarray) -> np.ndarray:
        """For each share in [0, 1), the index at which the running sum passes that share of the total."""
        sums = self._levels[0].cumsum()
        mass = shares * (sums[-1] * _JUST_UNDER_ONE)
        indices = sums.searchsorted(mass, side="right")
        mass = mass - (sums - self._levels[0])[indices]
        rows = np.arange(len(shares))
        for depth in range(1, len(self._levels)):
            children = self._children(depth, indices)
            sums = children.cumsum(1)
            # Rounding must not lead to either side of the children that have weight.
            mass = np.minimum(np.maximum(mass, 0), sums[:, -1] * _JUST_UNDER_ONE)
            child = (sums > mass[:, None]).argmax(1)
            mass -= (sums - children)[rows, child]
            indices = indices * _BRANCHES + child
        return indices

    def _children(self, depth: int, parents: np.ndarray) -> np.ndarray:
        return self._levels[depth].reshape(-1, _BRANCHES).take(parents, 0)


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
