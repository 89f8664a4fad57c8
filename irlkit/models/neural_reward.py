"""A reward that is a network."""

from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn

from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, check_values, clipped, leaves, row_count
from irlkit.models.encoder import Encoder, as_tensors
from irlkit.models.networks import mlp, weights_of, with_weights
from irlkit.models.reward import Reads, Reward
from irlkit.models.stored import Arrays, Spec


class RewardNetwork(nn.Module):
    mean_action: Tensor
    offset: Tensor
    """Added to every output."""
    absorbing: Tensor
    """The output in the state that follows a termination."""
    absorbs: Tensor
    """Whether there is such a state. If not, ending is worth nothing."""

    def __init__(
        self, observation_space: Space, action_space: Space, reads: Reads, hidden: Sequence[int]
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.reads, self.hidden = reads, tuple(hidden)
        parts = reads.split(",")
        self.encoder = Encoder(observation_space)
        self.action_encoder = Encoder(action_space) if "a" in parts else None
        self._reads_next = "s'" in parts
        size = self.encoder.size * (1 + self._reads_next) + (
            self.action_encoder.size if self.action_encoder else 0
        )
        self.body = mlp(size, hidden, 1, "tanh")
        self.register_buffer(
            "mean_action", torch.zeros(self.action_encoder.size if self.action_encoder else 0)
        )
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("absorbs", torch.tensor(False))
        self.register_buffer("absorbing", torch.zeros(()))

    def adapt(self, observations: Leaves, actions: Leaves) -> None:
        self.encoder.adapt(as_tensors(observations))
        if self.action_encoder:
            self.action_encoder.adapt(as_tensors(actions))
            self.mean_action = self.action_encoder(as_tensors(actions)).mean(0)

    def inputs(self, observations: Leaves, actions: Leaves | None, next_observations: Leaves) -> Tensor:
        """None stands for the mean action."""
        device = self.offset.device
        parts = [self.encoder(as_tensors(observations, device))]
        if self.action_encoder and actions is None:
            parts.append(self.mean_action.expand(len(parts[0]), -1))
        elif self.action_encoder and actions:
            parts.append(self.action_encoder(as_tensors(clipped(self.action_space, actions), device)))
        if self._reads_next:
            parts.append(self.encoder(as_tensors(next_observations, device)))
        return torch.cat(parts, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.body(inputs)[:, 0]


class NeuralReward(Reward):
    """A discriminator's logit, log D − log(1 − D), or the part of it that is not shaping."""

    kind: ClassVar[str] = "neural-reward"

    def __init__(self, network: RewardNetwork, discount: float, is_signal: bool) -> None:
        super().__init__(network.observation_space, network.action_space, network.reads)
        self.network, self.discount, self.is_signal = network, discount, is_signal

    @torch.no_grad()
    def evaluate(self, observations: Leaves, actions: Leaves, next_observations: Leaves) -> np.ndarray:
        for path, leaf in leaves(self.observation_space).items():
            if not isinstance(leaf, Box):
                check_values(leaf, observations[path], "observations")
        inputs = self.network.inputs(observations, actions, next_observations)
        return _numbers(self.network(inputs) + self.network.offset)

    @torch.no_grad()
    def on_ending(self, final_observations: Leaves) -> np.ndarray:
        """The absorbing state pays for ever, but less after an ending in a place where the expert never is."""
        network = self.network
        if not network.absorbs:
            return np.zeros(row_count(final_observations))
        there = network(network.inputs(final_observations, None, final_observations))
        # From a logit of −1 on, the ending pays less and less, until it is worse than any way of going on.
        paid = (network.absorbing + 4 * (there + 1).clamp(max=0)).maximum(
            network.absorbing.minimum(there - 1)
        )
        return _numbers(paid) / (1 - self.discount)

    def describe(self) -> tuple[Spec, Arrays]:
        spec = {
            "reads": self.reads,
            "hidden": self.network.hidden,
            "discount": self.discount,
            "is_signal": self.is_signal,
        }
        return spec, weights_of(self.network)

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        form = schema.observation_space, schema.action_space, spec["reads"], spec["hidden"]
        return cls(with_weights(lambda: RewardNetwork(*form), arrays), spec["discount"], spec["is_signal"])


def _numbers(outputs: Tensor) -> np.ndarray:
    return outputs.double().cpu().numpy()
