"""A policy that is a network: an encoder, a perceptron, and a head for each part of the action."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium.spaces import Space
from torch import Tensor, nn

from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, check_values, leaves
from irlkit.models.encoder import Encoder, Tensors, as_tensors
from irlkit.models.heads import as_actions, head_for
from irlkit.models.networks import Activation, mlp, weights_of, with_weights
from irlkit.models.policy import Policy
from irlkit.models.stored import Arrays, Spec


class PolicyNetwork(nn.Module):
    def __init__(
        self, observation_space: Space, action_space: Space, hidden: Sequence[int], activation: Activation
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.hidden, self.activation = tuple(hidden), activation
        self.heads = {path: head_for(leaf) for path, leaf in leaves(action_space).items()}
        self.head_modules = nn.ModuleList(self.heads.values())
        self.encoder = Encoder(observation_space)
        self.body = mlp(self.encoder.size, hidden, sum(head.size for head in self.heads.values()), activation)

    def adapt(self, observations: Tensors, actions: Tensors) -> None:
        """Standardise inputs and outputs by a sample."""
        self.encoder.adapt(observations)
        for path, head in self.heads.items():
            head.adapt(actions[path])

    def outputs(self, features: Tensor) -> Tensors:
        """Each head's share of the last layer, from encoded observations."""
        outputs = self.body(features)
        shares = (
            [outputs] if len(self.heads) == 1 else outputs.split([h.size for h in self.heads.values()], 1)
        )
        return dict(zip(self.heads, shares, strict=True))

    def targets(self, actions: Tensors) -> Tensors:
        return {path: head.targets(actions[path]) for path, head in self.heads.items()}

    def forward(self, observations: Tensors, rng: np.random.Generator | None = None) -> Tensors:
        """The likeliest actions or, given `rng`, sampled ones."""
        outputs = self.outputs(self.encoder(observations))
        return {path: head(outputs[path], rng) for path, head in self.heads.items()}


class NeuralPolicy(Policy):
    kind: ClassVar[str] = "neural"

    def __init__(self, network: PolicyNetwork) -> None:
        super().__init__(network.observation_space, network.action_space)
        self.network = network
        self._observation_leaves, self._action_leaves = (
            leaves(self.observation_space),
            leaves(self.action_space),
        )

    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        for path, leaf in self._observation_leaves.items():
            check_values(leaf, observations[path], "observations")
        with torch.inference_mode():
            actions = self.network(as_tensors(observations), None if deterministic else self.rng)
        return {path: as_actions(actions[path], leaf) for path, leaf in self._action_leaves.items()}, None

    def describe(self) -> tuple[Spec, Arrays]:
        network = self.network
        return {"hidden": network.hidden, "activation": network.activation}, weights_of(network)

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        spaces = schema.observation_space, schema.action_space
        return cls(with_weights(lambda: PolicyNetwork(*spaces, spec["hidden"], spec["activation"]), arrays))
