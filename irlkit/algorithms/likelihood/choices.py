"""Demonstrated choices, counted, and what a model of choice must tell about them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np
from scipy import sparse

from irlkit.data.transitions import held_out_count
from irlkit.models.features import Features
from irlkit.models.policy import Policy
from irlkit.tabular.index import TabularIndex


@dataclass(frozen=True, eq=False)
class Choices:
    """Each distinct (context, state, action) once, so that the cost does not grow with the steps."""

    context: np.ndarray
    """What else the policy depends on: the time, the destination, or nothing."""
    state: np.ndarray
    action: np.ndarray
    by_episode: sparse.csr_array
    """(episodes, choices) counts."""

    @classmethod
    def tally(cls, context: np.ndarray, state: np.ndarray, action: np.ndarray, episode: np.ndarray) -> Self:
        shape = tuple(int(each.max()) + 1 for each in (context, state, action))
        keys, column = np.unique(np.ravel_multi_index((context, state, action), shape), return_inverse=True)
        context, state, action = np.unravel_index(keys, shape)
        row = np.unique(episode, return_inverse=True)[1]
        return cls(context, state, action, sparse.csr_array((np.ones(len(row)), (row, column))))

    @cached_property
    def counts(self) -> np.ndarray:
        return self.by_episode.sum(0)

    @property
    def episodes(self) -> int:
        return self.by_episode.shape[0]

    def split(self, share: float, rng: np.random.Generator) -> tuple[Self, Self]:
        """By episode; the second has about `share` of them."""
        held_out = rng.permutation(self.episodes) < held_out_count(share, self.episodes)
        rows = self.by_episode
        return replace(self, by_episode=rows[~held_out]), replace(self, by_episode=rows[held_out])


@dataclass(frozen=True, eq=False)
class Derivatives:
    """With respect to the weights of a linear reward."""

    scores: np.ndarray
    """(choices, K): ∂ log π for each."""
    curvature: np.ndarray
    """Minus the Hessian of the log-likelihood."""
    information: np.ndarray
    """Its expectation in the visited states. What it is blind to, the data cannot identify."""


class Solution(Protocol):
    """The policy for one reward."""

    def log_probabilities(self, choices: Choices) -> np.ndarray: ...

    def gradient(self, choices: Choices) -> np.ndarray:
        """∂ log-likelihood / ∂r, as (S, A): demonstrated less expected visits."""

    def derivatives(self, choices: Choices, features: Features) -> Derivatives: ...

    def policy(self, index: TabularIndex) -> Policy: ...


class ChoiceModel(Protocol):
    def accepts(self, reward: np.ndarray) -> bool:
        """Whether the values are finite under this reward."""
        return True

    def solve(self, reward: np.ndarray) -> Solution | None:
        """None where the reward gives no policy."""
