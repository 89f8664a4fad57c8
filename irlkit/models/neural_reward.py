"""A reward that is a network."""

import copy
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Space
from torch import Tensor, nn

from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, check_values, clipped, leaves, row_count
from irlkit.models.encoder import Encoder, UserNetwork, as_tensors
from irlkit.models.networks import linear_layers, mlp, seeded, weights_of, with_weights
from irlkit.models.reward import Reads, Reward
from irlkit.models.stored import Arrays, Spec

MAX_ABSORBING_LOGIT = 3.0
"""A bound is needed, since one side may never terminate at all."""
ENDINGS_KEPT = 128


def novelty(points: Tensor, known: Tensor, spacing: Tensor) -> Tensor:
    """From 0 to 1 for each point, by its distance from the nearest known one. At `spacing` it is a half."""
    distances = torch.cdist(points, known, compute_mode="donot_use_mm_for_euclid_dist").amin(1)
    return distances**2 / (distances**2 + spacing**2 + 1e-6)


def spacing_of(points: Tensor) -> Tensor:
    """The root mean square of the distances between the points."""
    return (2 * points.var(0, correction=0).sum()).sqrt()


def input_space(observation_space: Space, action_space: Space, reads: Reads) -> Dict:
    """What a reward reads, as the user's own network gets it."""
    parts = {
        "s": ("obs", observation_space),
        "a": ("action", action_space),
        "s'": ("next_obs", observation_space),
    }
    return Dict([parts[name] for name in reads.split(",")])


class RewardNetwork(nn.Module):
    offset: Tensor
    """Added to every output."""
    absorbs: Tensor
    """Whether a termination leads to an absorbing state. If not, ending is worth nothing."""
    absorbing: Tensor
    """The output in that state."""
    endings: Tensor
    """Where demonstrations terminated, encoded."""
    approaches: Tensor | None
    """Where they were one step earlier, encoded. Runs of format 1 lack this."""
    spacing: Tensor
    """The usual distance between two demonstrated observations, encoded."""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        reads: Reads,
        hidden: Sequence[int],
        user_network: UserNetwork | None = None,
        has_approaches: bool = True,
        effort_cost: float = 0.0,
    ) -> None:
        """Each continuous action that is read lowers the output by `effort_cost` times its standardised square."""
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.reads, self.hidden = reads, tuple(hidden)
        # Convolutions that learned would tell the two sides apart by memorising the demonstrated pictures.
        self.encoder = Encoder(observation_space).requires_grad_(False)
        self.action_encoder = Encoder(action_space) if "a" in reads else None
        self.user_network = user_network
        state_size = sum(self.encoder.input_sizes) if user_network else self.encoder.size
        self.input_size = state_size * reads.count("s") + (
            self.action_encoder.size if self.action_encoder else 0
        )
        self.body = mlp(user_network.size if user_network else self.input_size, hidden, 1, "tanh")
        numbers = self.action_encoder.vector_columns if self.action_encoder else []
        self.action_columns = [state_size + column for column in numbers]
        """Where the continuous actions lie among the inputs."""
        self.effort_cost = effort_cost if numbers else 0.0
        self.register_buffer("endings", torch.zeros(ENDINGS_KEPT, self.encoder.size))
        self.register_buffer("approaches", torch.zeros_like(self.endings) if has_approaches else None)
        self.register_buffer("spacing", torch.ones(()))
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("absorbs", torch.tensor(False))
        self.register_buffer("absorbing", torch.zeros(()))

    def adapt(self, obs: Leaves, actions: Leaves) -> None:
        """Standardise the inputs by a sample."""
        self.encoder.adapt_untrained(as_tensors(obs))
        if self.action_encoder:
            self.action_encoder.adapt(as_tensors(actions))

    def track(self, obs: Leaves, actions: Leaves, share: float) -> None:
        """Standardise the inputs by a mixture in which this sample has that share."""
        self.encoder.track(as_tensors(obs, self.offset.device), share)
        if self.action_encoder:
            self.action_encoder.track(as_tensors(actions, self.offset.device), share)

    def encode(self, obs: Leaves) -> Tensor:
        return self.encoder(as_tensors(obs, self.offset.device))

    def inputs(self, obs: Leaves, actions: Leaves, next_obs: Leaves) -> Tensor:
        """What the trained layers get: the parts that are read, side by side."""
        parts = [(self.encoder, obs)]
        if self.action_encoder:
            parts.append((self.action_encoder, clipped(self.action_space, actions)))
        if "s'" in self.reads:
            parts.append((self.encoder, next_obs))
        encode = Encoder.standardise if self.user_network else Encoder.forward
        return torch.cat(
            [encode(encoder, as_tensors(values, self.offset.device)) for encoder, values in parts], 1
        )

    @torch.no_grad()
    def failure(self, final_obs: Leaves, obs: Leaves | None) -> Tensor:
        """From 0 for a termination like the expert's to 1 for one unlike it.

        A crash can come to rest just as a landing does, so the observation before it counts too.
        """
        unlike = novelty(self.encode(final_obs), self.endings, self.spacing)
        if obs is not None and self.approaches is not None:
            unlike = unlike.maximum(novelty(self.encode(obs), self.approaches, self.spacing))
        return (2 * unlike - 0.2).clamp(0, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.body(self.user_network(inputs) if self.user_network else inputs)[:, 0]
        if not self.effort_cost:
            return outputs
        # It is not learned, so it is hidden from the gradient penalty.
        return outputs - self.effort_cost * inputs[:, self.action_columns].detach().square().sum(1)


class NeuralReward(Reward):
    """A discriminator's logit, log D − log(1 − D), or the part of it that is not shaping."""

    kind: ClassVar[str] = "neural-reward"

    def __init__(self, network: RewardNetwork, discount: float, is_signal: bool) -> None:
        super().__init__(network.observation_space, network.action_space, network.reads)
        self.network, self.discount, self.is_signal = network, discount, is_signal

    def snapshot(self) -> Self:
        """A reward that further training of the network leaves as it is."""
        return type(self)(copy.deepcopy(self.network).cpu(), self.discount, self.is_signal)

    @torch.no_grad()
    def evaluate(self, observations: Leaves, actions: Leaves, next_observations: Leaves) -> np.ndarray:
        for path, leaf in leaves(self.observation_space).items():
            if not isinstance(leaf, Box):
                check_values(leaf, observations[path], "observations")
        inputs = self.network.inputs(observations, actions, next_observations)
        return _as_array(self.network(inputs) + self.network.offset)

    def on_ending(self, final_observations: Leaves) -> np.ndarray:
        return self.ending_values(final_observations, self.discount)

    @torch.no_grad()
    def ending_values(
        self, final_observations: Leaves, discount: float, obs: Leaves | None = None
    ) -> np.ndarray:
        """The discounted sum of the absorbing state's reward, which is low after an ending unlike the expert's."""
        network = self.network
        if not network.absorbs:
            return np.zeros(row_count(final_observations))
        failure = network.failure(final_observations, obs)
        rewards = (1 - failure) * network.absorbing - failure * MAX_ABSORBING_LOGIT
        return _as_array(rewards) / (1 - self.discount)

    def untrained(self, rng: np.random.Generator) -> "NeuralReward":
        network = copy.deepcopy(self.network)
        network.absorbs.fill_(False)
        network.offset.zero_()
        network.effort_cost = 0.0
        with seeded(int(rng.integers(2**31))):
            network.body = mlp(linear_layers(network.body)[0].in_features, network.hidden, 1, "tanh")
            if network.user_network:
                space = input_space(self.observation_space, self.action_space, self.reads)
                network.user_network = UserNetwork(network.user_network.make, space)
        return NeuralReward(network, self.discount, is_signal=False)

    def describe(self) -> tuple[Spec, Arrays]:
        network = self.network
        spec: Spec = {"reads": self.reads, "hidden": network.hidden, "effort_cost": network.effort_cost}
        spec |= {"discount": self.discount, "is_signal": self.is_signal}
        if network.user_network:
            spec["network"] = network.user_network.name
        return spec, weights_of(network)

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        form = (schema.observation_space, schema.action_space, spec["reads"])
        user_network = UserNetwork.restored(spec, input_space(*form))
        parts = (user_network, "approaches" in arrays, spec.get("effort_cost", 0.0))
        network = with_weights(lambda: RewardNetwork(*form, spec["hidden"], *parts), arrays)
        return cls(network, spec["discount"], spec["is_signal"])


def _as_array(outputs: Tensor) -> np.ndarray:
    return outputs.double().cpu().numpy()
