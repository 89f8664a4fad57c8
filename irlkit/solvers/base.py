"""Solver: the inner loop of every algorithm that learns a reward."""

from typing import Protocol

from irlkit.models.policy import Policy
from irlkit.models.reward import Reward


class Solver(Protocol):
    env_steps: int
    """All that it has taken so far."""

    def improve(self, reward: Reward | None, steps: int) -> None:
        """Go on from where it stopped, for at most `steps` steps. None means the environment's own reward."""

    def policy(self) -> Policy:
        """A copy of the policy as it stands."""
