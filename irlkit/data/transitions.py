"""Transitions: a view of some steps of demonstrations, read on demand."""

from dataclasses import dataclass, replace
from typing import Generic, Self

import numpy as np
from gymnasium.spaces import Space

from irlkit.data.availability import with_mask
from irlkit.data.batch import Batch
from irlkit.data.columns import E
from irlkit.data.spaces import Leaves, clipped, leaves, take, unflatten


@dataclass(frozen=True, eq=False)
class Transitions(Generic[E]):
    """A view of some steps. Indexing narrows the view; only the properties copy data.

    Values come as one array for each leaf of a space. `observations`, `actions` and their like hold the user's own
    labels. `obs`, `acts` and their like hold what is stored, in which a label is its position.
    """

    demos: E
    steps: np.ndarray
    """Rows of the demonstrations' per-step columns."""
    episode: np.ndarray
    """The episode of each step."""

    @classmethod
    def of(cls, demos: E) -> Self:
        """View every step."""
        return cls(demos, np.arange(demos.steps), np.repeat(np.arange(len(demos)), demos.lengths))

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, rows: slice | list[int] | np.ndarray) -> Self:
        return replace(self, steps=self.steps[rows], episode=self.episode[rows])

    @property
    def time(self) -> np.ndarray:
        """Steps since the episode's start."""
        return self.steps - self.demos.step_offsets[self.episode]

    @property
    def is_last(self) -> np.ndarray:
        return self.steps + 1 == self.demos.step_offsets[self.episode + 1]

    @property
    def terminated(self) -> np.ndarray:
        return self.is_last & self.demos.table["terminated"][self.episode]

    @property
    def has_next(self) -> np.ndarray:
        return ~self.is_last | self.demos.table["has_final_observation"][self.episode]

    @property
    def observations(self) -> Leaves:
        return _with_labels(self.demos.observation_space, self.obs)

    @property
    def next_observations(self) -> Leaves:
        return _with_labels(self.demos.observation_space, self.next_obs)

    @property
    def actions(self) -> Leaves:
        return _with_labels(self.demos.action_space, self.acts)

    @property
    def expert_actions(self) -> Leaves:
        return _with_labels(self.demos.action_space, self.expert_acts)

    @property
    def obs(self) -> Leaves:
        return take(self.demos.leaves("observations"), self.observation_rows[0])

    @property
    def next_obs(self) -> Leaves:
        """The next observations. Where `has_next` is false, the step's own observation stands in."""
        return take(self.demos.leaves("observations"), self.observation_rows[1])

    @property
    def masked_obs(self) -> Leaves:
        """What a policy acts on: the observations and, where there are any, the masks of available actions."""
        return with_mask(self.obs, self.available)

    @property
    def acts(self) -> Leaves:
        return take(self.demos.leaves("actions"), self.steps)

    @property
    def expert_acts(self) -> Leaves:
        """What to imitate: the expert's choices, whether or not they were carried out."""
        return take(self.demos.leaves("expert_actions") or self.demos.leaves("actions"), self.steps)

    @property
    def clipped_acts(self) -> Leaves:
        return clipped(self.demos.action_space, self.acts)

    @property
    def rewards(self) -> np.ndarray:
        """The rewards, with NaN where there are none."""
        column = self.demos.columns.get("rewards")
        return np.full(len(self), np.nan) if column is None else column[self.steps]

    @property
    def available(self) -> np.ndarray | None:
        """A flag for each action: whether it could be taken. None if all always could."""
        return None if self.demos.available is None else self.demos.available[self.steps]

    @property
    def next_available(self) -> np.ndarray | None:
        """The same for the next step. After an episode's last step it is unknown, and all count as available."""
        if self.demos.available is None:
            return None
        return self.demos.available[self.steps + ~self.is_last] | self.is_last[:, None]

    @property
    def observation_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Where `obs` and `next_obs` lie in the demonstrations' columns."""
        rows = self.demos.observation_offsets[self.episode] + self.time
        return rows, rows + self.has_next

    def batch(self) -> Batch:
        """Read these steps into memory."""
        next_obs = with_mask(self.next_obs, self.next_available)
        return Batch(
            self.masked_obs, self.clipped_acts, next_obs, self.rewards, self.terminated, self.is_last
        )

    def sample(self, size: int, rng: np.random.Generator) -> Batch:
        """Draw a batch with replacement."""
        return self[rng.integers(len(self), size=size)].batch()

    def with_known_outcome(self) -> Self:
        """The steps that terminate, or whose next observation is known."""
        return self[self.has_next | self.terminated]

    def subsample(self, every: int, rng: np.random.Generator) -> Self:
        """Keep one step in `every`, from a random first one in each episode. No episode is left empty."""
        if every == 1:
            return self
        first = rng.integers(np.minimum(self.demos.lengths, every))
        return self[self.time % every == first[self.episode]]

    def split(self, share: float, rng: np.random.Generator) -> tuple[Self, Self]:
        """Hold out about `share` of the episodes; of a lone episode, its last steps.

        Neighbouring steps are near copies, so a split by step would flatter the learner.
        """
        episodes = np.flatnonzero(np.bincount(self.episode))
        units = len(episodes) if len(episodes) > 1 else len(self)
        count = held_out_count(share, units) if share else 0
        if len(episodes) > 1:
            held_out = np.isin(self.episode, rng.choice(episodes, count, replace=False))
        else:
            held_out = np.arange(units) >= units - count
        return self[~held_out], self[held_out]


def held_out_count(share: float, units: int) -> int:
    """How many of `units` to hold out: about `share` of them, leaving neither side empty."""
    return min(max(round(share * units), 1), units - 1)


def _with_labels(space: Space, stored: Leaves) -> Leaves:
    return {path: unflatten(leaf, stored, path) for path, leaf in leaves(space).items()}
