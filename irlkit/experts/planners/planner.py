"""What the planners share."""

import random
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from irlkit.data.spaces import Leaves, row_count
from irlkit.errors import IrlkitError
from irlkit.models.policy import Policy
from irlkit.models.reward import Reward
from irlkit.options import BaseOptions


@contextmanager
def _own_global_luck(seed: int) -> Iterator[None]:
    """An environment may draw on the global generators. Its copies must neither use up nor foresee those draws."""
    before = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])  # noqa: NPY002


class Planner(Policy):
    """Acts for the one environment that it was made for, from that one's present state."""

    Options: ClassVar[type[BaseOptions]] = BaseOptions

    def __init__(self, env: gym.Env, reward: Reward | None) -> None:
        super().__init__(env.observation_space, env.action_space)
        self.reward = reward

    def seed(self, seed: int) -> None:
        # In place, since copies of the simulator share it. The stream is not the one that `reset` has.
        self.rng.bit_generator.state = np.random.default_rng([seed, *b"planner"]).bit_generator.state

    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        if row_count(observations) != 1:
            raise IrlkitError("A planner acts for one environment, and takes no batch.")
        with _own_global_luck(int(self.rng.integers(2**32))):
            action, state = self._plan(observations, None if starts[0] else state)
        return {
            "": np.asarray(action, self.action_space.dtype).reshape(1, *self.action_space.shape or ())
        }, state

    @abstractmethod
    def _plan(self, observation: Leaves, carried: Any) -> tuple[Any, Any]:
        """The action, and what to carry to the next step. At a start, nothing is carried."""
