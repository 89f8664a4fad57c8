"""What a solver is given, and what it offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from irlkit.data.batch import Batch
from irlkit.data.transitions import Transitions
from irlkit.envs.task import Task
from irlkit.models.policy import Policy
from irlkit.models.reward import Reward
from irlkit.stateful import Resumable, State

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


Watcher = Callable[[Batch], None]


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
