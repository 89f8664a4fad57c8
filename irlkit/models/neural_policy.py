"""A policy that is a network: an encoder, a perceptron, and a head for each part of the action."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn

from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, check_values, leaves
from irlkit.errors import IrlkitError
from irlkit.models.encoder import Encoder, Tensors, as_tensors
from irlkit.models.heads import MixtureHead, Style, as_actions, head_for
from irlkit.models.networks import (
    Activation,
    MemoryKind,
    linear_layers,
    memory_of,
    mlp,
    weights_of,
    with_weights,
)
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
        memory: tuple[MemoryKind, int] | None = None,
        components: int = 1,
    ) -> None:
        """`memory` is its kind and size. With several `components`, continuous actions come from a mixture."""
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.hidden, self.activation, self.style = tuple(hidden), activation, style
        self._action_leaves = leaves(action_space)
        self.memory_form, self.components = memory, components
        self.heads = {
            path: MixtureHead(leaf, components)
            if components > 1 and isinstance(leaf, Box)
            else head_for(leaf, style)
            for path, leaf in self._action_leaves.items()
        }
        self.head_modules = nn.ModuleList(self.heads.values())
        self.encoder = Encoder(observation_space)
        self.memory = memory_of(memory[0], self.encoder.size, memory[1]) if memory else None
        inputs = self.encoder.size + (self.memory.size if self.memory else 0)
        self.body = mlp(inputs, hidden, sum(head.size for head in self.heads.values()), activation)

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

    def blank_state(self, episodes: int) -> Tensor:
        return self.layers[0].weight.new_zeros(episodes, self.memory.state_size if self.memory else 0)

    def recall(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Encoded observations (episodes, time, size), each joined by what the memory has of those before it."""
        assert self.memory
        recalled, state = self.memory(features, state)
        return torch.cat([features, recalled], 2), state

    def read(
        self, observations: Tensors, state: Tensor | None, starts: np.ndarray
    ) -> tuple[Tensor, Tensor | None]:
        """What `outputs` takes, for one step of each episode; and the state, where there is a memory."""
        features = self.encoder(observations)
        if self.memory is None:
            return features, None
        blank = self.blank_state(len(features))
        if state is not None and state.shape != blank.shape:
            raise IrlkitError(
                f"The state has shape {tuple(state.shape)}, and these observations need {tuple(blank.shape)}. "
                "Pass back the one that `predict` returned, or None to start afresh."
            )
        state = (
            blank
            if state is None
            else torch.where(torch.tensor(starts, device=blank.device)[:, None], blank, state)
        )
        features, state = self.recall(features[:, None], state)
        return features[:, 0], state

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
        self.network, self.has_memory = network, network.memory is not None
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
            before = (
                torch.tensor(state, dtype=torch.float32) if self.has_memory and state is not None else None
            )
            features, after = self.network.read(as_tensors(observations), before, starts)
            choices = self.network.choose(features, None if deterministic else self.rng)
            return self.network.actions(choices), None if after is None else after.numpy()

    def describe(self) -> tuple[Spec, Arrays]:
        network = self.network
        spec: Spec = {"hidden": network.hidden, "activation": network.activation, "style": network.style}
        spec |= {"memory": network.memory_form, "components": network.components}
        return spec, weights_of(network)

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        form = (
            spec["hidden"],
            spec["activation"],
            spec.get("style", "plain"),
            spec.get("memory"),
            spec.get("components", 1),
        )
        return cls(
            with_weights(lambda: PolicyNetwork(schema.observation_space, schema.action_space, *form), arrays)
        )
