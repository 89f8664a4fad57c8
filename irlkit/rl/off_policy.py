"""What the learners with a replay buffer share. The reward labels replayed steps afresh each time they are drawn."""

from abc import abstractmethod
from typing import Any

import numpy as np
from gymnasium.spaces import Space
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from irlkit.data.batch import Batch
from irlkit.data.transitions import Transitions
from irlkit.models.reward import Reward
from irlkit.rl.buffer import NStep, ReplayBuffer, bytes_per_row
from irlkit.rl.learner import Learner, LearnerOptions, Metrics

_MOST_STEPS_KEPT, _MOST_BYTES_KEPT = 1_000_000, 3 * 10**9


class OffPolicyOptions(LearnerOptions):
    envs: PositiveInt = 4
    """Copies of the environment that are stepped together."""
    batch_size: PositiveInt = 128
    """Steps in one update."""
    steps_per_update: PositiveFloat = 1.0
    """Environment steps for each gradient update."""
    n_step: PositiveInt = 3
    """Rewards that are summed before bootstrapping."""
    buffer_size: PositiveInt | None = None
    """Steps that are kept. By default a million, or as many observations as fill 3 GB."""
    warm_up: NonNegativeInt = 1000
    """Steps before the first update."""

    @property
    def steps_per_round(self) -> int:
        return round(250 * min(max(self.steps_per_update, 2), 8))


class OffPolicyLearner(Learner):
    options: OffPolicyOptions

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        options: OffPolicyOptions,
        *,
        demos: Transitions | None = None,
        demo_share: float | None = None,
        reward_scale: float | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            demos: Steps to keep in the buffer for good.
            demo_share: Their share of each batch. By default they are drawn like any other step.
            reward_scale: What rewards are divided by. By default the typical size of those that are not zero.
        """
        super().__init__(observation_space, action_space, options, **kwargs)
        capacity = options.buffer_size or min(
            _MOST_STEPS_KEPT, _MOST_BYTES_KEPT // bytes_per_row(observation_space)
        )
        # A rollout's rows must fit, first observations and all.
        capacity = max(capacity, 4 * max(options.steps_per_rollout, options.envs))
        self.buffer = ReplayBuffer(observation_space, action_space, capacity, demos)
        self.demo_share = demo_share if self.buffer.protected else None
        self.reward_scale = reward_scale
        self.updates = 0
        self._updates_due = 0.0

    def update(self, batch: Batch, progress: float, reward: Reward | None = None) -> Metrics:
        self.progress = progress
        self._store(batch)
        self.update_obs_statistics(batch.obs)
        metrics = {"replay_megabytes": size / 1e6} if (size := self.buffer.frame_bytes) else {}
        if self.buffer.collected < min(self.options.warm_up, self.buffer.capacity):
            return metrics
        updates, self._updates_due = divmod(self._updates_due + len(batch) / self.options.steps_per_update, 1)
        return metrics | self.train(int(updates), reward)

    def train(self, updates: int, reward: Reward | None = None) -> Metrics:
        """Take gradient steps on what the buffer holds, with no new experience."""
        metrics = self._train(updates, reward) if updates else {}
        self.updates += updates
        return metrics

    def expect_new_reward(self) -> None:
        self.reward_scale = None

    def n_step_returns(self, rows: np.ndarray, reward: Reward | None, *lengths: int) -> list[NStep]:
        """The scaled return from each row, over windows of each length."""
        window, present = self.buffer.windows(rows, max(lengths))
        rewards = self.buffer.rewards(window, reward, self.discount) / self._scale_of(reward)
        return [self.buffer.n_step(window[:n], present[:n], rewards[:n], self.discount) for n in lengths]

    def _scale_of(self, reward: Reward | None) -> float:
        if self.reward_scale is None:
            rows = self.buffer.sample_rows(256 if self.is_heavy else 2048, self.rng)
            rewards = self.buffer.rewards(rows, reward, self.discount)
            if not rewards.any():
                return 1.0
            self.reward_scale = float(np.abs(rewards[rewards != 0]).mean())
        return self.reward_scale

    def _store(self, batch: Batch) -> None:
        self.buffer.add(batch)

    @abstractmethod
    def _train(self, updates: int, reward: Reward | None) -> Metrics: ...
