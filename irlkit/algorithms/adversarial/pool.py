"""The learner's steps that the discriminator is shown."""

from typing import Any

import numpy as np

from irlkit.data.batch import Batch
from irlkit.data.spaces import take
from irlkit.stateful import Resumable

_MOST_BYTES = 2**28


class Pool(Resumable):
    """The latest steps or, if it `remembers`, an even sample of all that there have been."""

    remembered = "_columns seen"

    def __init__(self, capacity: int, remembers: bool) -> None:
        self._capacity, self._remembers = capacity, remembers
        self._columns: list[dict[str, np.ndarray]] = []
        self.seen = 0

    def __len__(self) -> int:
        return min(self.seen, len(self._columns[-1][""])) if self._columns else 0

    @property
    def terminated(self) -> np.ndarray:
        return self._columns[-1][""][: len(self)]

    def add(self, steps: Batch, rng: np.random.Generator) -> None:
        """The environment's rewards are left behind."""
        groups: list[Any] = [
            steps.obs,
            steps.actions,
            steps.next_obs,
            {"": steps.terminated},
        ]
        if not self._columns:
            size = min(
                self._capacity,
                _MOST_BYTES // sum(new[0].nbytes for group in groups for new in group.values()),
            )
            self._columns = [
                {path: np.zeros((size, *new.shape[1:]), new.dtype) for path, new in group.items()}
                for group in groups
            ]
        size, numbers = len(self._columns[-1][""]), self.seen + np.arange(len(steps))
        # Reservoir sampling: step number n takes a place with probability size / (n + 1).
        places = (
            np.where(numbers < size, numbers, rng.integers(numbers + 1))
            if self._remembers
            else numbers % size
        )
        kept = places < size
        for columns, group in zip(self._columns, groups, strict=True):
            for path, new in group.items():
                columns[path][places[kept]] = new[kept]
        self.seen += len(steps)

    def sample(self, count: int, rng: np.random.Generator) -> Batch:
        rows = rng.integers(len(self), size=count)
        seen, done, then, ends = (take(columns, rows) for columns in self._columns)
        return Batch(seen, done, then, np.zeros(count), ends[""], ends[""])
