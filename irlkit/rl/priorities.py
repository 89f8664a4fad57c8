"""Prioritised replay (Schaul et al., 2016): P(i) ∝ (|δᵢ| + bonus)^α, corrected by weights (N · P(i))^−β."""

import numpy as np

from irlkit.rl.buffer import ReplayBuffer
from irlkit.stateful import State

BONUS = 0.001
"""Keeps every step's probability above zero."""
_BRANCHES = 16
"""Each level costs a few NumPy calls however wide it is, so a wide, shallow tree beats a binary one."""
_TOP = 4096
_ONES, _JUST_UNDER_ONE = np.ones(_BRANCHES), 1 - 1e-12


class Priorities:
    """A priority for each row of a replay buffer. Rows that hold no step have none."""

    def __init__(self, buffer: ReplayBuffer, alpha: float, demo_bonus: float = BONUS) -> None:
        self._buffer, self._alpha, self._demo_bonus = buffer, alpha, demo_bonus
        self._tree = SumTree(buffer.size)
        self.reset()

    def reset(self) -> None:
        """Make all steps equally likely, as when the reward has changed."""
        self._highest = 1.0
        self._tree[self._buffer.step_rows()] = self._highest

    def admit(self, rows: np.ndarray) -> None:
        """Give the steps among newly written rows the highest priority so far, so that they are soon drawn."""
        self._tree[rows] = self._highest * self._buffer.is_step(rows)

    def sample(self, count: int, beta: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Rows, one from each equal share of the total, and their importance weights, of which the largest is 1."""
        rows = self._tree.find((np.arange(count) + rng.random(count)) / count)
        priorities = self._tree[rows]
        return rows, (priorities.min() / priorities) ** beta

    def update(self, rows: np.ndarray, td_errors: np.ndarray) -> None:
        bonus = np.where(rows < self._buffer.protected, self._demo_bonus, BONUS)
        self._tree[rows] = priorities = (np.abs(td_errors) + bonus) ** self._alpha
        self._highest = max(self._highest, float(priorities.max()))

    def state_dict(self) -> State:
        return {"highest": self._highest, "priorities": self._tree[self._buffer.step_rows()]}

    def load_state_dict(self, state: State) -> None:
        """A buffer of pictures is not saved, so its priorities start again."""
        rows, saved = self._buffer.step_rows(), state["priorities"]
        self._highest = state["highest"]
        self._tree[rows] = saved if len(saved) == len(rows) else 1.0


class SumTree:
    """Draws indices in proportion to weights that keep changing."""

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
