"""The set-up that bc, flow and dagger share: their options, and the network and examples that follow from them."""

import copy
import os
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from irlkit.algorithms.representing import RepresentationOptions, describe, find_representation
from irlkit.data.demos import Demos
from irlkit.data.spaces import BLOCK_ROWS, category_ranges, leaves, mismatch_either_way
from irlkit.data.text import TextLeaf
from irlkit.data.transitions import Transitions
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError
from irlkit.models.chunks import ChunkedPolicy, in_chunks
from irlkit.models.encoder import as_tensors, has_images, sample_of
from irlkit.models.examples import Examples, changes_in, examples_for
from irlkit.models.heads import Style
from irlkit.models.network_options import NetworkOptions
from irlkit.models.networks import Change, Lstm, choose_device, is_heavy
from irlkit.models.neural_policy import NeuralPolicy, PolicyNetwork
from irlkit.models.pictures import CameraEncoder
from irlkit.models.policy import Policy
from irlkit.models.representation import Representation
from irlkit.options import Input
from irlkit.runs.run import as_run
from irlkit.training.algorithm import FitOptions

MAX_CATEGORIES = 50_000
"""Each is an input or output of the network."""
_SMALL_WIDTH = 128
"""A perceptron no wider than this bears a high learning rate, and learns several times sooner with it."""


class CloningOptions(NetworkOptions, RepresentationOptions, FitOptions):
    hidden: tuple[PositiveInt, ...] = (128, 128)
    """The widths of the hidden layers."""
    batch_size: PositiveInt | None = None
    """Steps in one update. By default 64 for images, 128 for discrete actions and a small network, and else 256."""
    learning_rate: PositiveFloat | None = None
    """Adam's learning rate. By default 0.01 for a new MLP up to 128 wide with no LSTM, and else 0.002."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay, as in AdamW."""
    max_updates: PositiveInt = 50_000
    """A ceiling on gradient updates."""
    camera: CameraEncoder = "cnn"
    """The image encoder: cnn, or keypoints, whose features are positions."""
    shift: float = Field(default=0.0, ge=0, le=0.25)
    """In training, move each picture at random by up to this share of its size."""

    def head_form(self, action_space: Space) -> tuple[Style, int]:
        """The style of the heads, and the Gaussians in each."""
        return "plain", 1

    def check(self, demos: Demos, task: Task | None) -> None:
        self.check_spaces(demos.observation_space, demos.action_space)
        self.check_columns(demos.schema)

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        for space in (observation_space, action_space):
            for leaf in leaves(space).values():
                if (
                    not isinstance(leaf, Box | TextLeaf)
                    and (count := category_ranges(leaf)[1].sum()) > MAX_CATEGORIES
                ):
                    raise IrlkitError(
                        f"{leaf} has {count:,} values, and cloning takes {MAX_CATEGORIES:,}. If they are quantities, "
                        "import them with --obs-space continuous or --action-space continuous."
                    )


class OfflineCloningOptions(CloningOptions):
    chunk: int | None = Field(default=1, ge=1, le=1000)
    """Predict this many actions at once."""
    execute: PositiveInt | None = None
    """How many actions of a chunk to execute before predicting again. By default half."""
    init: Input = None
    """A run of the same algorithm to continue from. Its network keeps its shape, scales and representation."""
    weights: Input = None
    """How much each episode counts: a text file with a number on each line or, in Python, a sequence."""

    @model_validator(mode="after")
    def _check_chunk(self) -> Self:
        if self.init is None and self.chunk and (self.execute or 1) > self.chunk:
            raise ValueError(f"--execute {self.execute} is more than a chunk holds. Raise --chunk.")
        return self

    def chunk_for(self, representation: Representation, action_space: Space) -> int:
        return self.chunk or 1

    def check(self, demos: Demos, task: Task | None) -> None:
        super().check(demos, task)
        self.episode_weights(demos)
        self.start(demos)

    def episode_weights(self, demos: Demos) -> np.ndarray | None:
        if (given := self.weights) is None:
            return None
        try:
            is_file = isinstance(given, str | os.PathLike)
            weights = np.array(Path(given).read_text("utf-8-sig").split() if is_file else given, float)
        except ValueError as error:
            raise IrlkitError(f"The weights must be numbers, one for each episode: {error}.") from None
        if weights.shape != (len(demos),):
            raise IrlkitError(
                f"There are {weights.size:,} weights for {len(demos):,} episodes. Give one for each."
            )
        if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
            raise IrlkitError("The weights must be finite and not negative, and at least one above zero.")
        return weights

    def start(self, demos: Demos) -> tuple[PolicyNetwork, int, int] | None:
        """The network of `init`, the length of its chunks, and how much of each it carries out."""
        if self.init is None:
            return None
        policy = self.init if isinstance(self.init, Policy) else as_run(self.init).policy
        predictor, chunk, execute = policy.parts if isinstance(policy, ChunkedPolicy) else (policy, 1, 1)
        denoises = self.head_form(demos.action_space)[0] != "plain"
        styles = ("flow", "two-pass") if denoises else ("plain",)
        if not isinstance(predictor, NeuralPolicy) or predictor.network.style not in styles:
            raise IrlkitError(
                f"--init needs a run of {'flow' if denoises else 'bc'}, and this policy is of another kind."
            )
        for name in ("observation_space", "action_space"):
            if problem := mismatch_either_way(getattr(demos, name), getattr(policy, name)):
                raise IrlkitError(f"The policy of --init does not fit these demonstrations: {problem}.")
        return predictor.network, chunk, min(self.execute or execute, chunk)


def weighted_steps(transitions: Transitions, episode_weights: np.ndarray | None) -> Transitions:
    """The steps of the episodes whose weight is not zero."""
    return transitions if episode_weights is None else transitions[episode_weights[transitions.episode] > 0]


def new_network(
    transitions: Transitions,
    options: CloningOptions,
    representation: Representation,
    rng: np.random.Generator,
) -> PolicyNetwork:
    """An untrained network, standardised by the steps."""
    style, components = options.head_form(transitions.demos.action_space)
    network = PolicyNetwork.for_demos(
        transitions,
        options,
        rng,
        style,
        components=components,
        representation=representation,
        camera=options.camera,
    )
    if isinstance(network.memory, Change):
        scale = changes_in(network, sample_of(transitions, rng)).square().mean(0).sqrt()
        network.memory.scale = torch.where(scale > 0, scale, 1.0)
    return network


class CloningSetup:
    """The steps to clone, in chunks if need be, and the network to fit to them."""

    def __init__(
        self,
        transitions: Transitions,
        options: OfflineCloningOptions,
        rng: np.random.Generator,
        network: PolicyNetwork | None = None,
    ) -> None:
        """A given `network` is trained in place, from whatever weights it has."""
        demos = transitions.demos
        self._options, self._action_space = options, demos.action_space
        self._weights = options.episode_weights(demos)
        transitions = weighted_steps(transitions, self._weights)
        self.chunk = self.execute = 1
        self.diagnostics: dict[str, Any] = {}
        representation = Representation()
        if start := options.start(demos):
            network, self.chunk, self.execute = copy.deepcopy(start[0]), start[1], start[2]
            network.encoder.widen(as_tensors(sample_of(transitions, rng).obs))
        elif network is None:
            representation = find_representation(demos, options)
            self.diagnostics = dict(describe(representation, demos.schema))
            self.chunk = options.chunk_for(representation, demos.action_space)
            self.execute = options.execute or max(1, self.chunk // 2)
        if self.chunk > 1:
            self.diagnostics["chunks"] = f"{self.chunk} actions, of which {self.execute} are carried out"
            transitions = in_chunks(transitions, self.chunk)
            representation = representation.for_chunks(demos.action_space, self.chunk)
        self.transitions = transitions
        self.network = network or new_network(transitions, options, representation, rng)
        if transitions.demos.available is not None:
            for start_row in range(0, len(transitions), BLOCK_ROWS):
                self.network.masks.note(
                    as_tensors(transitions[start_row : start_row + BLOCK_ROWS].masked_obs)
                )
        self.has_images = has_images(demos.observation_space)
        is_small = max(self.network.hidden, default=0) <= _SMALL_WIDTH and not (
            self.has_images or self.network.encoder.user_network
        )
        # Small batches leave continuous actions imprecise on rare steps.
        is_discrete = not any(isinstance(leaf, Box) for leaf in leaves(demos.action_space).values())
        usual_batch = 64 if self.has_images else 128 if is_small and is_discrete else 256
        self.batch_size = options.batch_size or usual_batch
        # At the higher rate, an LSTM now and then never learns to keep anything.
        is_quick = is_small and not (start or isinstance(self.network.memory, Lstm))
        self.learning_rate = options.learning_rate or (1e-2 if is_quick else 2e-3)
        self.is_heavy = is_heavy(self.network, self.batch_size)
        self.device = choose_device(options.device, self.is_heavy)

    def examples(self, transitions: Transitions, window: int = 1) -> Examples:
        training = {"episode_weights": self._weights, "shift": self._options.shift}
        return examples_for(self.network, transitions, self.device, window, **training)

    def policy(self, network: PolicyNetwork) -> Policy:
        policy = NeuralPolicy.snapshot(network)
        return (
            policy if self.chunk == 1 else ChunkedPolicy(policy, self._action_space, self.chunk, self.execute)
        )
