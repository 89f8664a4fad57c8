"""A policy that is a network: an encoder, a perceptron, and a head for each part of the action."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium.spaces import Space
from torch import Tensor, nn

from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, check_values, leaves
from irlkit.models.encoder import Encoder, Tensors, as_tensors
from irlkit.models.heads import Style, as_actions, head_for
from irlkit.models.networks import Activation, linear_layers, mlp, weights_of, with_weights
from irlkit.models.policy import Policy
from irlkit.models.stored import Arrays, Spec


class PolicyNetwork(nn.Module):
    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        hidden: Sequence[int],
        activation: Activation,
        style: Style = "plain",
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.hidden, self.activation, self.style = tuple(hidden), activation, style
        self._action_leaves = leaves(action_space)
        self.heads = {path: head_for(leaf, style) for path, leaf in self._action_leaves.items()}
        self.head_modules = nn.ModuleList(self.heads.values())
        self.encoder = Encoder(observation_space)
        self.body = mlp(self.encoder.size, hidden, sum(head.size for head in self.heads.values()), activation)

    @property
    def layers(self) -> list[nn.Linear]:
        return linear_layers(self.body)

    @property
    def stages(self) -> list[nn.Module]:
        """What holds weights, from the observation to the heads."""
        return [self.encoder, *self.layers]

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

    def choose(self, features: Tensor, rng: np.random.Generator | None) -> Tensors:
        """Actions in the units of `targets`, before any clipping."""
        return {
            path: self.heads[path].choose(outputs, rng) for path, outputs in self.outputs(features).items()
        }

    def log_prob(self, features: Tensor, choices: Tensors) -> Tensor:
        outputs = self.outputs(features)
        return torch.stack(
            [head.log_prob(outputs[path], choices[path]) for path, head in self.heads.items()]
        ).sum(0)

    def actions(self, choices: Tensors) -> Leaves:
        """What the environment is given."""
        return {
            path: as_actions(self.heads[path].actions(choices[path]), leaf)
            for path, leaf in self._action_leaves.items()
        }

    def forward(self, observations: Tensors) -> Tensors:
        """The likeliest actions."""
        outputs = self.outputs(self.encoder(observations))
        return {path: head(outputs[path]) for path, head in self.heads.items()}


class NeuralPolicy(Policy):
    kind: ClassVar[str] = "neural"

    def __init__(self, network: PolicyNetwork) -> None:
        super().__init__(network.observation_space, network.action_space)
        self.network = network
        self._observation_leaves = leaves(self.observation_space)

    @classmethod
    def snapshot(cls, network: PolicyNetwork) -> Self:
        """A policy that further training of the network leaves as it is."""
        return cls(copy.deepcopy(network).cpu())

    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        for path, leaf in self._observation_leaves.items():
            check_values(leaf, observations[path], "observations")
        with torch.inference_mode():
            features = self.network.encoder(as_tensors(observations))
            return self.network.actions(
                self.network.choose(features, None if deterministic else self.rng)
            ), None

    def describe(self) -> tuple[Spec, Arrays]:
        network = self.network
        spec = {"hidden": network.hidden, "activation": network.activation, "style": network.style}
        return spec, weights_of(network)

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        form = spec["hidden"], spec["activation"], spec.get("style", "plain")
        return cls(
            with_weights(lambda: PolicyNetwork(schema.observation_space, schema.action_space, *form), arrays)
        )
