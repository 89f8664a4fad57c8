"""An expert who sees what a task's wrappers hide from the learner."""

from typing import Any

import gymnasium as gym
import numpy as np

from irlkit.data.spaces import Leaves, as_batch
from irlkit.envs.partial import KeepsObservation
from irlkit.models.policy import Policy


class Privileged(Policy):
    def __init__(self, policy: Policy, env: gym.Env, keeper: KeepsObservation) -> None:
        super().__init__(env.observation_space, policy.action_space)
        self._policy, self._keeper = policy, keeper

    def seed(self, seed: int) -> None:
        self._policy.seed(seed)

    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        unhidden, _ = as_batch(self._policy.observation_space, self._keeper.unhidden)
        return self._policy.act(unhidden, state, starts, deterministic)
