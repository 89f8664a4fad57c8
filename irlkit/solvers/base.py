"""What a solver is given, and what it offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from irlkit.data.spaces import Leaves, concatenate, take
from irlkit.data.transitions import Transitions
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError
from irlkit.models.policy import Policy
from irlkit.models.reward import Reward
from irlkit.resumable import Resumable, State

if TYPE_CHECKING:
    from irlkit.models.neural_policy import PolicyNetwork


class Budget(Resumable):
    """Environment steps. Everything that takes any charges them here, and schedules follow `progress`."""

    remembered = "used"

    def __init__(self, total: int) -> None:
        self.total, self.used = total, 0

    def load_state_dict(self, state: State) -> None:
        """Steps that were taken again to set a resumed fit up count too."""
        self.used += state["used"]

    @property
    def left(self) -> int:
        return self.total - self.used

    @property
    def progress(self) -> float:
        return self.used / max(self.total, 1)


@dataclass(frozen=True, eq=False)
class Setup:
    task: Task
    budget: Budget
    seed: int = 0
    device: str = "auto"
    start: "PolicyNetwork | None" = None
    """A trained network to go on from. The solver takes it over."""
    resumes: bool = False
    """A checkpoint is about to be loaded, so training a start would be wasted."""
    demos: Transitions | None = None
    """Steps for an off-policy solver to replay beside its own."""


@dataclass(frozen=True, eq=False)
class Steps:
    """A batch of experience, with the actions exactly as the environment got them."""

    observations: Leaves
    actions: Leaves
    next_observations: Leaves
    """At an episode's end, its last observation."""
    rewards: np.ndarray
    """The environment's own."""
    terminated: np.ndarray
    ended: np.ndarray
    """Terminated, or cut off."""

    def __len__(self) -> int:
        return len(self.rewards)

    @classmethod
    def of(cls, steps: Transitions) -> Self:
        seen, then = steps.observations, steps.next_observations
        return cls(seen, steps.clipped_actions, then, steps.rewards, steps.terminated, steps.is_last)

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        columns = ([getattr(batch, field.name) for batch in batches] for field in fields(cls))
        joined: list[Any] = [
            concatenate(parts) if isinstance(parts[0], dict) else np.concatenate(parts) for parts in columns
        ]
        return cls(*joined)

    def paid(self, reward: Reward | None, discount: float) -> np.ndarray:
        """What a learner gets for each step: its reward and, at a termination, the value of ending there."""
        if reward is None:
            paid = self.rewards
        else:
            paid = np.array(reward.evaluate(self.observations, self.actions, self.next_observations), float)
            if self.terminated.any():
                paid[self.terminated] += discount * reward.on_ending(
                    take(self.next_observations, self.terminated)
                )
        return checked_rewards(paid, reward)


def checked_rewards(paid: np.ndarray, reward: Reward | None) -> np.ndarray:
    if not np.isfinite(paid).all():
        source = "The environment's reward" if reward is None else "The reward"
        raise IrlkitError(
            f"{source} was {paid[~np.isfinite(paid)][0]}, and only finite ones can be learned from."
        )
    return paid


Watcher = Callable[[Steps], None]


class Solver(Resumable, ABC):
    """Improves a policy for any reward, a round at a time."""

    discount: float
    round_steps: int
    """A good number of steps to ask for at a time."""
    smallest_round: int = 1
    is_fine_tuning = False
    settled = False
    """Whether more rounds on the same reward would change nothing."""

    @abstractmethod
    def improve(self, reward: Reward | None, steps: int) -> dict[str, float]:
        """Learn for at most `steps` steps, and return metrics. None stands for the environment's reward."""

    @abstractmethod
    def policy(self) -> Policy:
        """As it is now; further rounds leave it unchanged."""

    def prepare(self, reward: Reward | None) -> dict[str, float]:
        """Do a round of whatever comes before the first step, and return its metrics; none once that is done."""
        return {}

    def expect_new_reward(self) -> None:
        """Forget what held only for the reward so far."""

    def start_new_episodes(self) -> None:
        """Someone else has used the environment."""

    def close(self) -> None:
        """Release the environments."""
