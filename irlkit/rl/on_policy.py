"""Learning from each rollout once, while it is fresh."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from stable_baselines3.common.running_mean_std import RunningMeanStd
from torch import Tensor

from irlkit.data.batch import Batch
from irlkit.data.spaces import take
from irlkit.models.encoder import Tensors
from irlkit.models.networks import Activation
from irlkit.models.reward import Reward, relabel
from irlkit.rl.base import Setup
from irlkit.rl.neural import NeuralOptions, NeuralSolver
from irlkit.stateful import Resumable


class OnPolicyOptions(NeuralOptions):
    activation: Activation = "tanh"
    """What follows each hidden layer."""
    rollout_steps: PositiveInt = 2048
    """Steps that are collected, over all the copies, before each update."""
    entropy: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    warm_up: NonNegativeInt = 8192
    """With a trained start: steps in which only the critic learns. The policy then eases in over twice as many."""
    fine_tuning_rate: PositiveFloat = 0.04
    """With a trained start: the policy's share of the learning rate."""
    exploration: float = Field(default=0.15, gt=0, lt=1)
    """With a trained start: the least noise, as a share of half the actions' range or of the greatest entropy."""


@dataclass(frozen=True, eq=False)
class Rollout:
    """Tensors have a row for each step, time by time. Arrays are (time, environment)."""

    packed: Tensor
    choices: Tensors
    rewards: np.ndarray
    """Scaled. A step that was cut off also has the discounted value of where it led."""
    ended: np.ndarray
    values: np.ndarray
    last_values: Tensor


class ReturnScale(Resumable):
    """Divides rewards by the spread of their discounted sums, so that their unit does not matter."""

    remembered = "_moments"

    def __init__(self, discount: float) -> None:
        self._discount, self._sums, self._moments = discount, np.zeros(1), [0.0, 0.0, 0.0]

    def __call__(self, rewards: np.ndarray, ended: np.ndarray) -> np.ndarray:
        sums = np.empty(rewards.shape)
        for time, (paid, over) in enumerate(zip(rewards, ended, strict=True)):
            sums[time] = self._discount * self._sums + paid
            self._sums = sums[time] * ~over
        running = RunningMeanStd()
        running.mean, running.var, running.count = self._moments  # type: ignore[assignment]
        running.update(sums.ravel())
        self._moments = [float(running.mean), float(running.var), running.count]
        return rewards / (math.sqrt(running.var) or abs(running.mean) or 1.0)


class OnPolicySolver(NeuralSolver):
    remembered = "_scale"

    def __init__(self, setup: Setup, options: OnPolicyOptions) -> None:
        self.options, self._scale = options, ReturnScale(options.discount)
        super().__init__(setup, options)
        rollout = self._ticks_at_a_time * self.sampler.count
        self.round_steps = rollout * max(1, 2048 // rollout)

    def expect_new_reward(self) -> None:
        self._scale = ReturnScale(self.discount)

    def actor_share(self) -> float:
        """A cold critic's advantages are noise, and following them is what ruins a trained policy."""
        if not self.is_fine_tuning:
            return 1.0
        warm_up = min(self.options.warm_up, self.budget.total // 5)
        eased_in = np.clip((self.steps_learned + 1 - warm_up) / (2 * warm_up + 1), 0, 1)
        return self.options.fine_tuning_rate * float(eased_in)

    @property
    def _ticks_at_a_time(self) -> int:
        return max(1, self.options.rollout_steps // self.sampler.count)

    def _cycle(self, reward: Reward | None, ticks: int) -> dict[str, float]:
        steps, choices = self._collect(ticks)
        if self.watcher:
            self.watcher(steps)
        is_first = not self.steps_learned
        if is_first:
            self.standardise_by(steps.obs)
        metrics = self._learn(self._rollout(steps, choices, reward))
        if not is_first:  # Only now, so that the update saw the very policy that acted.
            self.standardise_by(steps.obs)
        elif self.is_fine_tuning:
            self._loosen(self.features(steps.obs))
        return metrics

    @torch.no_grad()
    def _loosen(self, features: Tensor) -> None:
        """A clone is too sure of itself to explore. Its likeliest actions stay as they are."""
        outputs, last, row = self.network.outputs(features), self.network.layers[-1], 0
        for path, head in self.network.heads.items():
            factor = head.loosen(outputs[path], self.options.exploration)
            for weights in last.parameters():
                weights[row : row + head.size] *= factor
            row += head.size
        self._give_weights()

    def _give_weights(self) -> None:
        """For solvers that train a copy of the network."""

    @torch.no_grad()
    def _collect(self, ticks: int) -> tuple[Batch, Tensors]:
        batches, choices = [], []
        for _ in range(ticks):
            choices.append(self.network.choose(self.features(self.sampler.observations), self.rng))
            batches.append(self.sampler.step(self.network.actions(choices[-1])))
        return Batch.concatenate(batches), {
            path: torch.cat([c[path] for c in choices]) for path in choices[0]
        }

    @torch.no_grad()
    def _rollout(self, steps: Batch, choices: Tensors, reward: Reward | None) -> Rollout:
        shape = (-1, self.sampler.count)
        ended = steps.dones.reshape(shape)
        rewards = self._scale(relabel(steps, reward, self.discount).reshape(shape), ended).ravel()
        if (cut_off := steps.dones & ~steps.terminated).any():
            ahead = self._values(self.packed(take(steps.next_obs, cut_off)))
            rewards[cut_off] += self.discount * ahead.cpu().numpy()
        packed = self.packed(steps.obs)
        values = self._values(packed).cpu().numpy().reshape(shape)
        last_values = self._values(self.packed(self.sampler.observations))
        return Rollout(packed, choices, rewards.reshape(shape), ended, values, last_values)

    @abstractmethod
    def _values(self, packed: Tensor) -> Tensor:
        """The critic's, of shape (N,)."""

    @abstractmethod
    def _learn(self, rollout: Rollout) -> dict[str, float]: ...
