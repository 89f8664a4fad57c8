"""A policy that is a network: an encoder, a multilayer perceptron, and a head for each part of the action."""

import copy
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn

from irlkit.data.availability import MASK, mask_width
from irlkit.data.batch import Batch
from irlkit.data.schema import Schema
from irlkit.data.spaces import BLOCK_ROWS, Leaves, check_values, concatenate, in_blocks, leaves
from irlkit.data.text import has_choices
from irlkit.data.transitions import Transitions
from irlkit.errors import IrlkitError
from irlkit.models.encoder import Encoder, Tensors, UserNetwork, as_tensors, sample_of
from irlkit.models.flow_head import TIME, FlowHead, TwoPassHead
from irlkit.models.heads import Head, MixtureHead, Style, as_actions, head_for
from irlkit.models.masks import KnownMasks, masked
from irlkit.models.network_options import NetworkOptions
from irlkit.models.networks import (
    Activation,
    MemoryKind,
    PolicyModule,
    linear_layers,
    memory_of,
    mlp,
    weights_of,
    with_weights,
)
from irlkit.models.pictures import CameraEncoder
from irlkit.models.policy import Policy
from irlkit.models.representation import ActionCodec, Representation
from irlkit.models.stored import Arrays, Spec
from irlkit.models.text import Relevance, TextForm

_NO_OBS: Tensors = {}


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
        user_network: UserNetwork | None = None,
        representation: Representation | None = None,
        camera: CameraEncoder = "cnn",
        text: TextForm | None = None,
    ) -> None:
        """`memory` is its kind and size. With several `components`, continuous actions come from a mixture."""
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.hidden, self.activation, self.style = tuple(hidden), activation, style
        self.components, self.camera, self.text = components, camera, text or TextForm()
        self.has_choices = has_choices(observation_space, action_space)
        if user_network and (self.has_choices or self.text != TextForm()):
            raise IrlkitError(
                "--network does not go with a list of choices, nor with --text, --vocabulary or --max-words."
            )
        self.representation = representation = (representation or Representation()).model_copy(deep=True)
        if user_network:  # It is promised the space's own shapes.
            representation.obs_angles = []
        self._action_leaves = leaves(action_space)
        self.codecs = {
            path: ActionCodec(leaf, columns)
            for path, leaf in self._action_leaves.items()
            if (columns := [each for each in representation.actions if each.column[0] == path])
            and isinstance(leaf, Box)
        }
        self.codec_modules = nn.ModuleList(self.codecs.values())
        self.heads = {
            path: self._new_head(self.codecs[path].space if path in self.codecs else leaf)
            for path, leaf in self._action_leaves.items()
        }
        self.head_modules = nn.ModuleList(self.heads.values())
        choices = mask_width(action_space) if self.has_choices else 0
        self.encoder = Encoder(
            observation_space, user_network, representation.obs_angles, camera, self.text, choices
        )
        self.masks = KnownMasks(observation_space, self.has_choices)
        self.memory_form, self.memory = (
            memory,
            memory_of(memory, self.encoder.size, self.encoder.vector_columns),
        )
        inputs = self.encoder.size + (self.memory.size if self.memory else 0)
        # A denoising head holds the hidden layers itself.
        shared = () if all(isinstance(head, FlowHead) for head in self.heads.values()) else hidden
        if self.encoder.choice_columns:
            self.body = nn.Sequential(Relevance(inputs, self.encoder.choice_columns, hidden, activation))
        else:
            self.body = mlp(inputs, shared, sum(head.size for head in self.heads.values()), activation)

    def _new_head(self, leaf: Space) -> Head:
        if isinstance(leaf, Box) and self.style in ("flow", "two-pass"):
            return (FlowHead if self.style == "flow" else TwoPassHead)(leaf, self.hidden, self.activation)
        if isinstance(leaf, Box) and self.components > 1:
            return MixtureHead(leaf, self.components)
        return head_for(leaf, self.style)

    @classmethod
    def from_options(
        cls,
        observation_space: Space,
        action_space: Space,
        options: NetworkOptions,
        style: Style = "plain",
        **form: Any,
    ) -> Self:
        shape = (options.hidden, options.activation, style, options.memory_form)
        user_network = UserNetwork.of(options.network, observation_space)
        return cls(
            observation_space, action_space, *shape, user_network=user_network, text=options.text_form, **form
        )

    @classmethod
    def for_demos(
        cls,
        transitions: Transitions,
        options: NetworkOptions,
        rng: np.random.Generator,
        style: Style = "plain",
        **form: Any,
    ) -> Self:
        """An untrained network whose inputs and outputs are standardised by the demonstrated steps."""
        demos, sample = transitions.demos, sample_of(transitions, rng)
        network = cls.from_options(demos.observation_space, demos.action_space, options, style, **form)
        network.encoder.adapt(obs := as_tensors(sample.obs))
        for path, actions in network._encoded(as_tensors(sample.expert_acts), obs).items():
            network.heads[path].adapt(actions)
        return network

    def stop_snapping(self) -> None:
        """Let actions that had only two values take any."""
        for codec in self.codecs.values():
            codec.has_levels.fill_(False)
        kept = [each for each in self.representation.actions if each.window or each.relative_to]
        self.representation.actions = [each.model_copy(update={"levels": None}) for each in kept]

    @property
    def layers(self) -> list[nn.Linear]:
        return linear_layers(self.body)

    def initial_state(self, episodes: int) -> Tensor:
        assert self.memory
        return self.layers[0].weight.new_zeros(episodes, self.memory.state_size)

    def unroll(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Join each of the features (episodes, time, size) to the memory's output, and return its new state too."""
        assert self.memory
        outputs, state = self.memory(features, state)
        return torch.cat([features, outputs], 2), state

    def features(
        self, obs: Tensors, state: Tensor | None, starts: np.ndarray
    ) -> tuple[Tensor, Tensor | None]:
        """The features of one step of each episode, and the memory's new state where there is one."""
        features = self.encoder(obs)
        if self.memory is None:
            return features, None
        initial = self.initial_state(len(features))
        if state is None:
            state = initial
        if state.shape != initial.shape:
            raise IrlkitError(
                f"The state has shape {tuple(state.shape)}, and these observations need {tuple(initial.shape)}. "
                "Pass back the one that `predict` returned, or None to start an episode."
            )
        state = torch.where(torch.tensor(starts, device=initial.device)[:, None], initial, state)
        features, state = self.unroll(features[:, None], state)
        return features[:, 0], state

    def outputs(self, features: Tensor, mask: Tensor | None = None) -> Tensors:
        """Each head's share of the last layer. The logits of actions that `mask` rules out are lowered."""
        return self._split(masked(self.body(features), mask), [head.size for head in self.heads.values()])

    def split_actions(self, actions: Tensor) -> Tensors:
        """Each head's columns of a matrix of actions. Any further columns are their mask."""
        sizes = [head.numbers for head in self.heads.values()]
        if actions.shape[1] == sum(sizes):
            return self._split(actions, sizes)
        return self._split(actions[:, : sum(sizes)], sizes) | {MASK: actions[:, sum(sizes) :] > 0}

    def targets(self, actions: Tensors, obs: Tensors = _NO_OBS) -> Tensors:
        """Actions in the network's units, with any mask in `obs`. That is also needed for actions relative to it."""
        targets = {path: self.heads[path].targets(each) for path, each in self._encoded(actions, obs).items()}
        return targets | {MASK: obs[MASK]} if MASK in obs else targets

    def sample(
        self,
        features: Tensor,
        rng: np.random.Generator | None,
        mask: Tensor | None = None,
        time: Tensor | None = None,
    ) -> Tensors:
        """Sampled actions or, without `rng`, deterministic ones: in the network's units, and before any clipping."""
        samples = {}
        for path, outputs in self.outputs(features, mask).items():
            head = self.heads[path]
            if isinstance(head, FlowHead) and rng is None and time is not None:
                samples[path] = head.sample_at(outputs, time)
            else:
                samples[path] = head.sample(outputs, rng)
        return samples

    def log_prob(self, features: Tensor, samples: Tensors) -> Tensor:
        outputs = self.outputs(features, samples.get(MASK))
        return _total([self.heads[path].log_prob(out, samples[path]) for path, out in outputs.items()])

    def entropy(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        return _total([self.heads[path].entropy(out) for path, out in self.outputs(features, mask).items()])

    def loss(self, batch: Batch) -> Tensor:
        """The behaviour-cloning loss on a batch, for a network without memory."""
        device = self.layers[0].weight.device
        obs = as_tensors(batch.obs, device)
        return cloning_loss(self, self.encoder(obs), self.targets(as_tensors(batch.actions, device), obs))

    def decoded(self, samples: Tensors, obs: Tensors = _NO_OBS) -> Tensors:
        """Samples in the environment's units."""
        actions = {path: head.actions(samples[path]) for path, head in self.heads.items()}
        return actions | {path: codec.decode(actions[path], obs) for path, codec in self.codecs.items()}

    def actions(self, samples: Tensors, obs: Tensors = _NO_OBS) -> Leaves:
        """Samples as the environment takes them."""
        return {
            path: as_actions(each, self._action_leaves[path])
            for path, each in self.decoded(samples, obs).items()
        }

    def forward(self, obs: Tensors) -> Tensors:
        """The likeliest actions."""
        return self.decoded(self.sample(self.encoder(obs), None, self.masks(obs)), obs)

    def _encoded(self, actions: Tensors, obs: Tensors) -> Tensors:
        encoded = {path: codec.encode(actions[path], obs) for path, codec in self.codecs.items()}
        return {path: encoded.get(path, actions[path]) for path in self.heads}

    def _split(self, matrix: Tensor, sizes: list[int]) -> Tensors:
        return dict(zip(self.heads, matrix.split(sizes, 1) if len(sizes) > 1 else [matrix], strict=True))


def cloning_loss(network: PolicyNetwork, features: Tensor, targets: Tensors) -> Tensor:
    """−log π(a | s): cross-entropy for discrete actions, and for continuous ones the Gaussian's squared error."""
    outputs = network.outputs(features, targets.get(MASK))
    return _total([network.heads[path].loss(out, targets[path]) for path, out in outputs.items()])


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


class NetworkStep(PolicyModule):
    def __init__(self, network: PolicyNetwork) -> None:
        super().__init__()
        self.network = network
        self.state_size = network.memory.state_size if network.memory else 0

    def forward(self, obs: Tensors, state: Tensor) -> tuple[Tensors, Tensor]:
        network = self.network
        features = network.encoder(obs)
        if network.memory:
            features, state = network.unroll(features[:, None], state)
            features = features[:, 0]
        return network.decoded(network.sample(features, None, network.masks(obs), obs.get(TIME)), obs), state


class NeuralPolicy(Policy):
    kind: ClassVar[str] = "neural"

    def __init__(self, network: PolicyNetwork) -> None:
        super().__init__(network.observation_space, network.action_space)
        self.network, self.has_memory = network, network.memory is not None
        self.needs_masks = network.masks.is_incomplete
        self._observation_leaves = leaves(self.observation_space)

    @property
    def user_code(self) -> Spec:
        """What `restore` needs that a run does not store."""
        user_network = self.network.encoder.user_network
        return {"network": user_network.make} if user_network else {}

    @classmethod
    def snapshot(cls, network: PolicyNetwork) -> Self:
        """A policy that further training of the network leaves as it is."""
        return cls(copy.deepcopy(network).cpu())

    def act(self, obs: Leaves, state: Any, starts: np.ndarray, deterministic: bool) -> tuple[Leaves, Any]:
        if len(starts) > BLOCK_ROWS and not self.has_memory:
            blocks = [self.act(block, None, starts[:0], deterministic)[0] for block in in_blocks(obs)]
            return concatenate(blocks), None
        for path, leaf in self._observation_leaves.items():
            check_values(leaf, obs[path], "observations")
        with torch.inference_mode():
            tensors = as_tensors(obs)
            features, state = self._features(tensors, state, starts)
            samples = self.network.sample(
                features, None if deterministic else self.rng, self.network.masks(tensors), tensors.get(TIME)
            )
            return self.network.actions(samples, tensors), state

    @torch.inference_mode()
    def observe(self, obs: Leaves, state: Any, starts: np.ndarray) -> Any:
        """Return the memory's state after a step at which no action is wanted."""
        return self._features(as_tensors(obs), state, starts)[1]

    @torch.inference_mode()
    def log_prob(self, obs: Leaves, actions: Leaves) -> np.ndarray | None:
        """Of continuous actions, the density is over the network's standardised units."""
        network, tensors = self.network, as_tensors(obs)
        if self.has_memory or network.style not in ("plain", "squashed"):
            return None
        return network.log_prob(
            network.encoder(tensors), network.targets(as_tensors(actions), tensors)
        ).numpy()

    def _features(self, obs: Tensors, state: Any, starts: np.ndarray) -> tuple[Tensor, np.ndarray | None]:
        memory = torch.tensor(state, dtype=torch.float32) if self.has_memory and state is not None else None
        features, memory = self.network.features(obs, memory, starts)
        return features, None if memory is None else memory.numpy()

    def as_module(self) -> PolicyModule:
        return NetworkStep(self.network)

    def describe(self) -> tuple[Spec, Arrays]:
        network = self.network
        spec: Spec = {"hidden": network.hidden, "activation": network.activation, "style": network.style}
        spec |= {"memory": network.memory_form, "components": network.components}
        if network.representation:
            spec["representation"] = network.representation.model_dump(mode="json", exclude_none=True)
        if network.camera != "cnn":
            spec["camera"] = network.camera
        if network.encoder.texts:
            spec["text"] = asdict(network.text)
        if network.encoder.user_network:
            spec["network"] = network.encoder.user_network.name
        return spec, weights_of(network)

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        spaces = (schema.observation_space, schema.action_space)
        form = [spec[name] for name in ("hidden", "activation", "style", "memory", "components")]
        user_network = UserNetwork.restored(spec, schema.observation_space)
        representation, camera = Representation(**spec.get("representation", {})), spec.get("camera", "cnn")
        form += [user_network, representation, camera, TextForm(**spec.get("text", {}))]
        return cls(with_weights(lambda: PolicyNetwork(*spaces, *form), arrays))
