"""What the solvers with a network share: their environments, their standardisation and their schedules."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium.spaces import Space
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from irlkit.data.spaces import Leaves, row_count
from irlkit.models.encoder import as_tensors
from irlkit.models.heads import Style
from irlkit.models.networks import (
    Activation,
    MemoryKind,
    check_sane,
    choose_device,
    is_heavy,
    seeded,
    threads_for,
)
from irlkit.models.neural_policy import NeuralPolicy, PolicyNetwork
from irlkit.models.reward import Reward
from irlkit.options import BaseOptions
from irlkit.rl.base import Setup, Solver, Watcher
from irlkit.rl.collector import Sampler


class NeuralOptions(BaseOptions):
    hidden: tuple[PositiveInt, ...] = (64, 64)
    """The widths of the hidden layers."""
    activation: Activation = "relu"
    """What follows each hidden layer."""
    learning_rate: PositiveFloat = 1e-3
    """The step size at the start."""
    final_rate: float = Field(default=0.0, ge=0, le=1)
    """The share of the learning rate that is left when the steps run out."""
    discount: float = Field(default=0.99, ge=0, lt=1)
    """What a reward is worth for each step that it lies ahead."""
    envs: PositiveInt = 16
    """Copies of the environment that are stepped together."""
    processes: bool | None = None
    """Step each copy in a process of its own. By default, where a step takes over a millisecond."""

    @property
    def memory_form(self) -> tuple[MemoryKind, int] | None:
        return None


class NeuralSolver(Solver):
    remembered = "network sampler rng _observations_seen steps_learned"
    style: ClassVar[Style] = "plain"
    Options: ClassVar[type[NeuralOptions]]

    def __init__(self, setup: Setup, options: NeuralOptions) -> None:
        self.budget, self.discount, self._options = setup.budget, options.discount, options
        self.rng = np.random.default_rng([setup.seed, *b"solver"])
        self.sampler = Sampler(setup, options.envs, options.processes)
        self.smallest_round = self.sampler.count
        self.watcher: Watcher | None = None
        """Is shown each new batch of steps before it is learned from."""
        self.is_fine_tuning = setup.start is not None
        self.steps_learned = self._observations_seen = 0
        with seeded(setup.seed):
            spaces = self.sampler.observation_space, self.sampler.action_space
            self.network = self.new_network(*spaces, options) if setup.start is None else setup.start
            self.heavy = is_heavy(self.network, 256)
            self.device = choose_device(setup.device, self.heavy)
            self.network.to(self.device)
            self._build()

    @classmethod
    def new_network(
        cls, observation_space: Space, action_space: Space, options: NeuralOptions
    ) -> PolicyNetwork:
        """One that has no leaning towards any action yet."""
        network = PolicyNetwork(
            observation_space,
            action_space,
            options.hidden,
            options.activation,
            cls.style,
            options.memory_form,
        )
        for head in network.heads.values():
            head.span_bounds()
        for weights in network.layers[-1].parameters():
            weights.data *= 0.01
        return network

    def improve(self, reward: Reward | None, steps: int) -> dict[str, float]:
        end = min(self.budget.used + steps, self.budget.total)
        self.sampler.open()
        ticks, metrics = (end - self.budget.used) // self.sampler.count, {}
        with threads_for(self.heavy), seeded(int(self.rng.integers(2**31)), self.device):
            while ticks > 0:
                now = min(ticks, self._ticks_at_a_time)
                metrics = self._cycle(reward, now)
                ticks, self.steps_learned = ticks - now, self.steps_learned + now * self.sampler.count
        check_sane(self.network)
        return self.sampler.report() | metrics

    def policy(self) -> NeuralPolicy:
        return NeuralPolicy.snapshot(self.network)

    def start_new_episodes(self) -> None:
        self.sampler.restart()

    def close(self) -> None:
        self.sampler.close()

    def features(self, observations: Leaves) -> Tensor:
        return self.network.encoder(as_tensors(observations, self.device))

    def packed(self, observations: Leaves) -> Tensor:
        return self.network.encoder.pack(as_tensors(observations, self.device))

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.device)

    def follow_schedule(self, optimiser: torch.optim.Optimizer, *shares: Callable[[], float]) -> None:
        """Before each step, set the rates by the whole budget. `shares` scale the first parameter groups'."""

        def set_rates(*_: Any) -> None:
            rate = self._options.learning_rate * (1 - (1 - self._options.final_rate) * self.budget.progress)
            for index, group in enumerate(optimiser.param_groups):
                group["lr"] = rate * (shares[index]() if index < len(shares) else 1)

        optimiser.register_step_pre_hook(set_rates)

    def standardise_by(self, observations: Leaves) -> None:
        """Keep running statistics. A trained network keeps the ones that it was trained with."""
        if self.is_fine_tuning:
            return
        sample, count = as_tensors(observations, self.device), row_count(observations)
        if self._observations_seen:
            self.network.encoder.track(sample, count / (self._observations_seen + count))
        else:
            self.network.encoder.adapt(sample)
            self._statistics_set()
        self._observations_seen += count

    def _statistics_set(self) -> None:
        """For solvers that keep copies of the encoder."""

    @property
    @abstractmethod
    def _ticks_at_a_time(self) -> int:
        """Steps of each environment in one cycle."""

    @abstractmethod
    def _build(self) -> None:
        """Make whatever is needed besides `network`."""

    @abstractmethod
    def _cycle(self, reward: Reward | None, ticks: int) -> dict[str, float]:
        """Collect, then learn."""
