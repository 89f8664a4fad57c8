"""Learner: a deep reinforcement-learning update rule. It is built from spaces, and knows no environment."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ClassVar, Self

import numpy as np
import torch
from gymnasium.spaces import Space
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from irlkit.data.availability import MASK
from irlkit.data.batch import Batch
from irlkit.data.spaces import Leaves, row_count
from irlkit.models.encoder import as_tensors
from irlkit.models.heads import Style
from irlkit.models.network_options import NetworkOptions
from irlkit.models.networks import check_sane, choose_device, is_heavy, threads_for
from irlkit.models.neural_policy import NeuralPolicy, PolicyNetwork
from irlkit.models.reward import Reward
from irlkit.progress import Metrics
from irlkit.stateful import Stateful


class LearnerOptions(NetworkOptions):
    learning_rate: PositiveFloat = 1e-3
    """The learning rate at the start."""
    final_rate: float = Field(default=0.0, ge=0, le=1)
    """The share of the learning rate that is left when the steps run out."""
    discount: float = Field(default=0.99, ge=0, lt=1)
    """The discount factor γ."""
    warm_up: NonNegativeInt = 0
    envs: PositiveInt = 16
    """Copies of the environment that are stepped together."""
    processes: bool | None = None
    """Step each copy in a process of its own. By default, where a step takes over a millisecond."""

    @property
    def steps_per_rollout(self) -> int:
        """Environment steps to collect for each call of `Learner.update`."""
        return 32

    @property
    def steps_per_round(self) -> int:
        """Environment steps between two rows of metrics."""
        return 2048

    def within(self, steps: int) -> Self:
        """With a warm-up of at most a fifth of so many steps."""
        return self.model_copy(update={"warm_up": min(self.warm_up, steps // 5)})


class Learner(Stateful, ABC):
    """Acts on batches of observations, and improves its network from batches of transitions."""

    Options: ClassVar[type[LearnerOptions]]
    style: ClassVar[Style] = "plain"

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        options: LearnerOptions,
        *,
        seed: int = 0,
        device: str = "auto",
        start: PolicyNetwork | None = None,
    ) -> None:
        """`start` is a trained network, which the learner takes over and fine-tunes."""
        self.options, self.discount = options, options.discount
        self.rng = np.random.default_rng([seed, *b"learner"])
        self.is_fine_tuning = start is not None
        self.network = start or self.new_network(observation_space, action_space, options)
        self.is_heavy = is_heavy(self.network, 256)
        self.device = choose_device(device, self.is_heavy)
        self.progress = 0.0
        self._obs_count = 0

    @classmethod
    def new_network(
        cls, observation_space: Space, action_space: Space, options: LearnerOptions
    ) -> PolicyNetwork:
        """An untrained network, which favours no action."""
        network = PolicyNetwork.from_options(observation_space, action_space, options, cls.style)
        for head in network.heads.values():
            head.span_bounds()
        if cls.style != "squashed":
            for weights in network.layers[-1].parameters():
                weights.data *= 0.01
        return network

    @abstractmethod
    def act(self, obs: Leaves, starts: np.ndarray) -> tuple[Leaves, Leaves]:
        """Exploring actions, and the extras that `update` wants back with them."""

    @abstractmethod
    def update(self, batch: Batch, progress: float, reward: Reward | None = None) -> Metrics:
        """Learn from new transitions, under `reward` or else their own. `progress` runs from 0 to 1 over the fit."""

    def threads(self) -> AbstractContextManager[None]:
        """A context with as many threads as pay for this network."""
        return threads_for(self.is_heavy)

    def policy(self) -> NeuralPolicy:
        """A snapshot, which further updates leave unchanged."""
        return NeuralPolicy.snapshot(self.network)

    def check_sane(self) -> None:
        check_sane(self.network)

    def expect_new_reward(self) -> None:
        """Forget the statistics that held only for the reward so far."""

    def explore_more(self) -> None:
        """Widen a search that has stalled. Learners that keep up their own exploration do nothing."""

    def inputs(self, obs: Leaves) -> Tensor:
        """Standardised observations, one vector a row, on the learner's device."""
        return self.network.encoder.standardise(as_tensors(obs, self.device))

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.device)

    def follow_schedule(self, optimizer: torch.optim.Optimizer, *factors: Callable[[], float]) -> None:
        """Lower the learning rate linearly with `progress`. `factors` scale it for the first parameter groups."""

        def set_rates(*_: object) -> None:
            rate = self.options.learning_rate * (1 - (1 - self.options.final_rate) * self.progress)
            for index, group in enumerate(optimizer.param_groups):
                group["lr"] = rate * (factors[index]() if index < len(factors) else 1)

        optimizer.register_step_pre_hook(set_rates)

    def update_obs_statistics(self, obs: Leaves) -> None:
        """Keep running means and scales. A trained network keeps the ones that it has, but learns new words."""
        if MASK in obs:
            self.network.masks.note(as_tensors(obs, self.device))
        if self.is_fine_tuning:
            if self.network.encoder.texts:
                self.network.encoder.learn_words(as_tensors(obs, self.device))
            return
        sample, count = as_tensors(obs, self.device), row_count(obs)
        if self._obs_count:
            self.network.encoder.track(sample, count / (self._obs_count + count))
        else:
            self.network.encoder.adapt(sample)
        self._obs_count += count
