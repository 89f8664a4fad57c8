"""Learning from replayed steps, which the reward labels afresh each time that they are drawn."""

from abc import abstractmethod

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from irlkit.data.batch import Batch
from irlkit.data.spaces import Leaves, leaves, scalar_count
from irlkit.models.reward import Reward
from irlkit.rl.base import Setup
from irlkit.rl.buffer import Replay, Targets
from irlkit.rl.neural import NeuralOptions, NeuralSolver

_STEPS_A_CYCLE = 32
_MOST_STEPS_KEPT, _MOST_BYTES_KEPT = 1_000_000, 3 * 10**9


class OffPolicyOptions(NeuralOptions):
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


class OffPolicySolver(NeuralSolver):
    remembered = "replay updates _owed reward_unit"

    def __init__(self, setup: Setup, options: OffPolicyOptions) -> None:
        self.options, self._demos = options, setup.demos
        self.demo_share: float | None = None
        """Of each batch; by default demonstrated steps are drawn like any other."""
        self.updates, self._owed = 0, 0.0
        self.reward_unit: float | None = None
        super().__init__(setup, options)
        self.warm_up = min(options.warm_up, self.budget.total // 5)
        self.round_steps = self.sampler.count * max(
            1, round(250 * min(max(options.steps_per_update, 2), 8) / self.sampler.count)
        )

    def _build(self) -> None:
        spaces = self.sampler.observation_space, self.sampler.action_space
        row_bytes = sum(
            scalar_count(leaf) * np.dtype(leaf.dtype).itemsize for leaf in leaves(spaces[0]).values()
        )
        capacity = self.options.buffer_size or min(_MOST_STEPS_KEPT, _MOST_BYTES_KEPT // row_bytes)
        # Untouched memory costs nothing. One cycle's rows must fit, starts and all.
        self.replay = Replay(*spaces, max(capacity, 4 * max(_STEPS_A_CYCLE, self.sampler.count)), self._demos)

    def improve(self, reward: Reward | None, steps: int) -> dict[str, float]:
        metrics, frames = super().improve(reward, steps), self.replay.frame_bytes
        return metrics | ({"replay_megabytes": frames / 1e6} if frames else {})

    def expect_new_reward(self) -> None:
        self.reward_unit = None

    def targets(self, rows: np.ndarray, reward: Reward | None, *lengths: int) -> list[Targets]:
        """For windows of each length."""
        window, present = self.replay.windows(rows, max(lengths))
        paid = self.replay.paid(window, reward, self.discount) / self._unit_of(reward)
        return [self.replay.targets(window[:n], present[:n], paid[:n], self.discount) for n in lengths]

    def learn(self, reward: Reward | None, updates: int) -> dict[str, float]:
        metrics = self._learn(reward, updates)
        self.updates += updates
        return metrics

    @property
    def _ticks_at_a_time(self) -> int:
        return max(1, _STEPS_A_CYCLE // self.sampler.count)

    def _cycle(self, reward: Reward | None, ticks: int) -> dict[str, float]:
        batches, added = [], []
        with torch.no_grad():
            for _ in range(ticks):
                actions = self._explore(self.sampler.observations)
                starts = self.sampler.starts
                batches.append(self.sampler.step(actions))
                added.append(self.replay.add(batches[-1], starts))
        self._admit(*map(np.concatenate, zip(*added, strict=True)))
        steps = Batch.concatenate(batches)
        self.standardise_by(steps.obs)
        if self.watcher:
            self.watcher(steps)
        if self.replay.collected < min(self.warm_up, self.replay.size - self.replay.protected):
            return {}
        updates, self._owed = divmod(self._owed + len(steps) / self.options.steps_per_update, 1)
        return self.learn(reward, int(updates)) if updates else {}

    def _unit_of(self, reward: Reward | None) -> float:
        """The typical size of a reward that is not zero, so that the reward's own unit does not matter."""
        if self.reward_unit is None:
            paid = self.replay.paid(
                self.replay.sample(256 if self.heavy else 2048, self.rng), reward, self.discount
            )
            if not paid.any():
                return 1.0
            self.reward_unit = float(np.abs(paid[paid != 0]).mean())
        return self.reward_unit

    def _admit(self, steps: np.ndarray, overwritten: np.ndarray) -> None:
        """For solvers that keep something of their own for each row."""

    @abstractmethod
    def _explore(self, observations: Leaves) -> Leaves: ...

    @abstractmethod
    def _learn(self, reward: Reward | None, updates: int) -> dict[str, float]: ...
