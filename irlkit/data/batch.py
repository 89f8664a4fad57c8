"""Batch: the one format in which demonstrations, rollouts and replayed steps reach a learner or a reward."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from irlkit.data.availability import MASK
from irlkit.data.spaces import Leaves, concatenate, row_count, take


@dataclass(frozen=True, eq=False)
class Batch:
    """Transitions in the environment's own units, with one array for each leaf of a space."""

    obs: Leaves
    """With the masks of available actions under `MASK`, where there are any. So is `next_obs`."""
    actions: Leaves
    """Exactly as the environment received them."""
    next_obs: Leaves
    """At the end of an episode, its final observation."""
    rewards: np.ndarray
    """The environment's own, or NaN where there are none."""
    terminated: np.ndarray
    dones: np.ndarray
    """Terminated or truncated."""
    extras: Leaves = field(default_factory=dict)
    """Whatever the acting learner wants back in its update, such as its samples before they were clipped."""
    episodes: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """Of a rollout: a number for the episode of each step. The steps of one episode come in order."""

    def __len__(self) -> int:
        return len(self.rewards)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return type(self)(
            take(self.obs, rows),
            take(self.actions, rows),
            take(self.next_obs, rows),
            self.rewards[rows],
            self.terminated[rows],
            self.dones[rows],
            take(self.extras, rows),
            self.episodes[rows] if len(self.episodes) else self.episodes,
        )

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        return cls(
            _joined([batch.obs for batch in batches]),
            concatenate([batch.actions for batch in batches]),
            _joined([batch.next_obs for batch in batches]),
            np.concatenate([batch.rewards for batch in batches]),
            np.concatenate([batch.terminated for batch in batches]),
            np.concatenate([batch.dones for batch in batches]),
            concatenate([batch.extras for batch in batches]),
            np.concatenate([batch.episodes for batch in batches]),
        )


def _joined(parts: Sequence[Leaves]) -> Leaves:
    """Concatenate observations. Where only some have masks, the others allow every action."""
    if width := next((obs[MASK].shape[1] for obs in parts if MASK in obs), 0):
        parts = [
            obs if MASK in obs else obs | {MASK: np.ones((row_count(obs), width), bool)} for obs in parts
        ]
    return concatenate(parts)
