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

SUREST = 3.0
"""Bounds the absorbing state's logit, since one side may never end at all."""
ENDINGS_KEPT = 128


def strangeness(places: Tensor, known: Tensor, spacing: Tensor) -> Tensor:
    """From 0 to 1 for each place, by its distance from the nearest known one. At `spacing` it is a half."""
    gaps = torch.cdist(places, known, compute_mode="donot_use_mm_for_euclid_dist").amin(1)
    return gaps**2 / (gaps**2 + spacing**2 + 1e-6)


def spacing_of(points: Tensor) -> Tensor:
    """The root mean square of the distances between them."""
    return (2 * points.var(0, correction=0).sum()).sqrt()


class RewardNetwork(nn.Module):
    offset: Tensor
    """Added to every output."""
    absorbing: Tensor
    """The output in the state that follows a termination."""
    endings: Tensor
    """Where demonstrations terminated, encoded."""
    spacing: Tensor
    """The usual distance between two demonstrated observations, encoded."""
    absorbs: Tensor
    """Whether there is an absorbing state. If not, ending is worth nothing."""

    def __init__(
        self, observation_space: Space, action_space: Space, reads: Reads, hidden: Sequence[int]
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.reads, self.hidden = reads, tuple(hidden)
        parts = reads.split(",")
        # Convolutions that learned would tell the two sides apart by memorising the demonstrated pictures.
        self.encoder = Encoder(observation_space).requires_grad_(False)
        self.action_encoder = Encoder(action_space) if "a" in parts else None
        self._reads_next = "s'" in parts
        size = self.encoder.size * (1 + self._reads_next) + (
            self.action_encoder.size if self.action_encoder else 0
        )
        self.body = mlp(size, hidden, 1, "tanh")
        self.register_buffer("endings", torch.zeros(ENDINGS_KEPT, self.encoder.size))
        self.register_buffer("spacing", torch.ones(()))
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("absorbs", torch.tensor(False))
        self.register_buffer("absorbing", torch.zeros(()))

    def adapt(self, observations: Leaves, actions: Leaves) -> None:
        self.encoder.adapt_untrained(as_tensors(observations))
        if self.action_encoder:
            self.action_encoder.adapt(as_tensors(actions))

    def inputs(self, observations: Leaves, actions: Leaves, next_observations: Leaves) -> Tensor:
        device = self.offset.device
        parts = [self.encoder(as_tensors(observations, device))]
        if self.action_encoder:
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
        """The absorbing state pays for ever, but badly after an ending in a place unlike the expert's."""
        network = self.network
        if not network.absorbs:
            return np.zeros(row_count(final_observations))
        places = network.encoder(as_tensors(final_observations, network.offset.device))
        failure = (2 * strangeness(places, network.endings, network.spacing) - 0.2).clamp(0, 1)
        paid = (1 - failure) * network.absorbing - failure * SUREST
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
