"""Recurrent deterministic policy gradient (Heess et al., 2015): the actor μ(h) and the critic Q(h, a) read the history.

Each has an LSTM of its own, trained by backpropagation through time. The critic's reads the past actions too. The
updates are TD3's, on short replayed sequences that follow a burn-in.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import Tensor, nn
from torch.nn import functional

from irlkit.data.spaces import Leaves
from irlkit.models.encoder import as_tensors
from irlkit.models.networks import Lstm, MemoryKind, mlp
from irlkit.models.neural_policy import PolicyNetwork
from irlkit.rl.histories import Histories, amplify_inputs
from irlkit.rl.paddpg import invert_gradients
from irlkit.rl.sac import TD3, Actor, ActorCriticOptions


class RDPGOptions(ActorCriticOptions):
    learning_rate: PositiveFloat = 3e-3
    """The learning rate at the start."""
    envs: PositiveInt = 16
    """Copies of the environment that are stepped together."""
    tau: float = Field(default=0.05, gt=0, le=1)
    """How far the target networks move in each update."""
    memory_size: PositiveInt = 32
    """The width of each LSTM."""
    batch_size: PositiveInt = 32
    """Sequences in one update."""
    burn_in: NonNegativeInt = 8
    """Steps that only fill the LSTMs' states, before those that are learned from."""
    sequence_length: PositiveInt = 8
    """Steps that are learned from in each replayed sequence."""
    steps_per_update: PositiveFloat = 8.0
    """Environment steps for each gradient update."""

    @property
    def memory_form(self) -> tuple[MemoryKind, int]:
        return "lstm", self.memory_size


@dataclass(frozen=True, eq=False)
class ReplayedHistories(Histories):
    last_actions: Tensor
    """(sequences, time, size): the action before each observation, and zero before a sequence's first."""


class RecurrentActor(Actor):
    def forward(self, histories: Histories) -> Tensor:  # type: ignore[override]
        """tanh of the outputs, with inverted gradients in place of its slope.

        Until the critic has learned to remember, it favours one bound whatever the history. Through tanh's own slope
        the actor would never come back from there.
        """
        outputs = self.network.body(histories.features(self.network))
        actions = outputs.detach().tanh()
        if not outputs.requires_grad:
            return actions
        outputs.register_hook(lambda grads: -invert_gradients(-grads, actions, -1, 1))
        return actions + (outputs - outputs.detach())


class RecurrentCritic(nn.Module):
    """Action values of the history, from several networks on one LSTM."""

    optimizer: torch.optim.Optimizer

    def __init__(self, policy: PolicyNetwork, action_size: int, count: int, options: RDPGOptions) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(policy.encoder)
        self.memory = Lstm(self.encoder.size + action_size, options.memory_size)
        amplify_inputs(self.memory)
        inputs = self.encoder.size + self.memory.size + action_size
        self.heads = nn.ModuleList(
            mlp(inputs, policy.hidden, 1, policy.activation, options.layer_norm) for _ in range(count)
        )

    def forward(self, histories: ReplayedHistories, actions: Tensor) -> tuple[Tensor, ...]:
        inputs = torch.cat([self._features(histories), actions], 1)
        return tuple(head(inputs) for head in self.heads)

    def q1_forward(self, histories: ReplayedHistories, actions: Tensor) -> Tensor:
        with torch.no_grad():
            features = self._features(histories)
        return self.heads[0](torch.cat([features, actions], 1))

    def _features(self, histories: ReplayedHistories) -> Tensor:
        features = histories.extracted(self.encoder)
        state = features.new_zeros(len(features), self.memory.state_size)
        memory_outputs, _ = self.memory(torch.cat([features, histories.last_actions], 2), state)
        return torch.cat([features, memory_outputs], 2)[histories.steps]


class RDPG(TD3):
    Options = RDPGOptions
    options: RDPGOptions
    _actor_kind = RecurrentActor
    _lstm_state: Tensor | None = None
    transient = ("_lstm_state",)

    @classmethod
    def new_network(cls, *args: Any) -> PolicyNetwork:
        network = super().new_network(*args)
        amplify_inputs(network.memory)
        return network

    def sample(self, batch_size: int, env: object = None) -> ReplayBufferSamples:
        """A minibatch of sequences for SB3's update, which hands the histories on to the networks."""
        options, buffer = self.options, self.buffer
        drawn = buffer.sample_rows(batch_size, self.rng, self.demo_share)
        replayed = buffer.sequences(drawn, options.burn_in, options.sequence_length, options.n_step)
        obs_rows, sequence, time = replayed.obs_rows, replayed.sequence, replayed.time
        (n_step,) = self.n_step_returns(replayed.rows, self._reward, options.n_step)
        actions = self._replayed_actions(obs_rows.ravel()).unflatten(0, obs_rows.shape)
        histories = ReplayedHistories(
            self.inputs(buffer.obs(obs_rows.ravel())).unflatten(0, obs_rows.shape),
            (sequence, time),
            self.network.initial_state(batch_size),
            functional.pad(actions[:, :-1], (0, 0, 1, 0)),
        )
        next_histories = replace(histories, steps=(sequence, time + n_step.lengths))
        return self._samples(histories, actions[sequence, time], next_histories, n_step)

    def _new_critic(self, count: int) -> RecurrentCritic:
        return RecurrentCritic(self.network, self.action_size, count, self.options)

    def _explore(self, obs: Leaves, starts: np.ndarray, noise: Tensor) -> Tensor:
        features, self._lstm_state = self.network.features(
            as_tensors(obs, self.device), self._lstm_state, starts
        )
        return self.network.body(features).tanh() + self.options.noise * noise
