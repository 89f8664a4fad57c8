"""Demonstrated steps as a network's features and targets, one by one or in sequences."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from irlkit.data.availability import MASK
from irlkit.data.transitions import Transitions
from irlkit.models.encoder import Tensors, as_tensors, has_images, joined, sample_of
from irlkit.models.networks import Change
from irlkit.models.neural_policy import PolicyNetwork
from irlkit.models.pictures import Pixels

_CACHED_BYTES = 2**29
_NUMBERS_AT_ONCE = 2**23
_HISTORY_DROPOUT = 0.1
"""The share of steps whose change is hidden in training, so that a clone cannot merely repeat its last movement."""


def sample_for(network: PolicyNetwork, transitions: Transitions, rng: np.random.Generator) -> Transitions:
    """A sample that is quick to evaluate. For a network that reads sequences, it is of whole episodes."""
    sample = sample_of(transitions, rng)
    if not _reads_sequences(network) or sample is transitions:
        return sample
    episodes = rng.permutation(np.unique(transitions.episode))
    count = max(1, len(episodes) * len(sample) // len(transitions))
    return transitions[np.isin(transitions.episode, episodes[:count])]


def examples_for(
    network: PolicyNetwork, transitions: Transitions, device: torch.device, window: int = 1, **training: Any
) -> "Examples":
    if _reads_sequences(network):
        return Sequences(network, transitions, device, window, **training)
    return Examples(network, transitions, device, **training)


def changes_in(
    network: PolicyNetwork, transitions: Transitions, device: torch.device | str = "cpu"
) -> Tensor:
    """How far the standardised vectors moved since the step before."""
    rows, stored = transitions.observation_rows[0], transitions.demos.leaves("observations")
    changes = []
    for path, part in network.encoder.vectors.items():
        pair = as_tensors(
            {"now": stored[path][rows], "before": stored[path][rows - (transitions.time > 0)]}, device
        )
        changes.append(part(pair["now"]) - part(pair["before"]))
    return torch.cat(changes, 1)


def _reads_sequences(network: PolicyNetwork) -> bool:
    return network.memory is not None and not isinstance(network.memory, Change)


class Examples:
    """Steps are read and standardised once, and kept on the device. Data too large for that are read by batch."""

    def __init__(
        self,
        network: PolicyNetwork,
        transitions: Transitions,
        device: torch.device,
        episode_weights: np.ndarray | None = None,
        shift: float = 0.0,
    ) -> None:
        """`episode_weights`, and the `shift` of pictures, apply to `random_batch` alone."""
        self._network, self._transitions, self._device = network, transitions, device
        self._images = has_images(network.observation_space)
        self._shift = shift if self._images else 0.0
        self._cumulative = None if episode_weights is None else episode_weights[transitions.episode].cumsum()
        self._changes = None
        if isinstance(network.memory, Change):
            self._changes = changes_in(network, transitions, device) / network.memory.scale
        self._cache = self._read_all()

    def random_batch(self, size: int, rng: np.random.Generator) -> tuple[Tensor, Tensors]:
        steps = len(self._transitions)
        is_whole = size >= steps and self._cumulative is None
        return self._batch(np.arange(steps) if is_whole else self._draw(size, rng), augment=True)

    @torch.no_grad()
    def predictions(self) -> dict[str, tuple[Tensor, Tensor]]:
        """For each head, its outputs and its targets on all the examples."""
        network = self._network
        batches = [
            (network.outputs(features, targets.get(MASK)), targets) for features, targets in self.batches()
        ]
        return {
            path: (
                torch.cat([outputs[path] for outputs, _ in batches]),
                torch.cat([t[path] for _, t in batches]),
            )
            for path in self._network.heads
        }

    def batches(self) -> Iterator[tuple[Tensor, Tensors]]:
        """All the examples, once."""
        return map(self._batch, self._blocks())

    def _blocks(self) -> Iterator[np.ndarray]:
        size = (
            64
            if self._images
            else max(1, _NUMBERS_AT_ONCE // max(256, sum(self._network.encoder.input_sizes)))
        )
        for start in range(0, len(self._transitions), size):
            yield np.arange(start, min(start + size, len(self._transitions)))

    def _draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        if self._cumulative is None:
            return rng.integers(len(self._transitions), size=size)
        return self._cumulative.searchsorted(rng.random(size) * self._cumulative[-1], side="right")

    def _read_rows(self, rows: np.ndarray) -> tuple[Tensor, Tensors]:
        steps = self._transitions[rows]
        obs = as_tensors(steps.masked_obs, self._device)
        targets = self._network.targets(as_tensors(steps.expert_acts, self._device), obs)
        return self._network.encoder.standardise(obs), targets

    def _read_all(self) -> tuple[list[Tensor], Tensors] | None:
        """The inputs of each part of the encoder, with pictures in half precision, and the targets."""
        encoder, steps = self._network.encoder, len(self._transitions)
        types = [torch.half if isinstance(part, Pixels) else torch.float for part in encoder.parts]
        forms = list(zip(encoder.input_sizes, types, strict=True))
        if steps * sum(size * dtype.itemsize for size, dtype in forms) > _CACHED_BYTES:
            return None
        pieces = [torch.empty(steps, size, dtype=dtype, device=self._device) for size, dtype in forms]
        blocks = []
        for rows in self._blocks():
            inputs, targets = self._read_rows(rows)
            for piece, block in zip(pieces, inputs.split(encoder.input_sizes, 1), strict=True):
                piece[rows[0] : rows[-1] + 1] = block
            blocks.append(targets)
        return pieces, {path: torch.cat([block[path] for block in blocks]) for path in blocks[0]}

    def _batch(self, rows: np.ndarray, augment: bool = False) -> tuple[Tensor, Tensors]:
        encoder, index = self._network.encoder, torch.from_numpy(rows).to(self._device)
        if self._cache is None:
            inputs, targets = self._read_rows(rows)
        else:
            inputs = joined([piece.index_select(0, index).float() for piece in self._cache[0]])
            targets = {path: column.index_select(0, index) for path, column in self._cache[1].items()}
        features = encoder.extract(
            encoder.shifted(inputs, self._shift) if augment and self._shift else inputs
        )
        if self._changes is not None:
            changes = self._changes.index_select(0, index)
            is_kept = torch.rand_like(changes[:, :1]) >= _HISTORY_DROPOUT * augment
            features = torch.cat([features, changes * is_kept], 1)
        return features, targets


_FEWEST_LANES = 8
_STEPS_AT_ONCE, _IMAGES_AT_ONCE = 16_384, 256


class Sequences(Examples):
    """Truncated backpropagation through time.

    Each of several lanes reads its way through one episode after another, a window for each batch, and carries
    its state on. So the network trains on the very states that it will have when it acts. It sees every step,
    and is scored on those of `transitions`.
    """

    def __init__(
        self,
        network: PolicyNetwork,
        transitions: Transitions,
        device: torch.device,
        window: int,
        **training: Any,
    ) -> None:
        episodes = np.unique(transitions.episode)
        every = transitions.demos.transitions()
        every = every[np.isin(every.episode, episodes)]
        super().__init__(network, every, device, **training)
        self._is_scored = np.isin(every.steps, transitions.steps)
        self._starts = np.flatnonzero(every.time == 0)
        self._ends = np.append(self._starts[1:], len(every))
        weights = training.get("episode_weights")
        self._probabilities = None if weights is None else weights[episodes] / weights[episodes].sum()
        self._window = int(min(window, (self._ends - self._starts).max()))
        self._next = self._end = np.zeros(0, int)
        self._state = network.initial_state(0)

    def random_batch(self, size: int, rng: np.random.Generator) -> tuple[Tensor, Tensors]:
        if not len(self._next):
            lanes = max(_FEWEST_LANES, 2 * size // self._window)
            self._next = np.zeros(lanes, int)
            self._end = np.zeros(lanes, int)
            self._state = self._network.initial_state(lanes)
        while True:
            fresh = self._next >= self._end
            episodes = rng.choice(len(self._starts), fresh.sum(), p=self._probabilities)
            self._next[fresh], self._end[fresh] = self._starts[episodes], self._ends[episodes]
            state = self._state * torch.from_numpy(~fresh).to(self._device)[:, None]
            # Windows vary in length, so that their edges do not always part the same cause from its effect.
            length = (
                self._window
                if rng.random() < 0.75
                else int(rng.integers(self._window // 2, self._window)) + 1
            )
            features, targets, after = self._read(self._next, self._end, length, state, augment=True)
            self._next, self._state = self._next + length, after.detach()
            if len(features):
                return features, targets

    def batches(self) -> Iterator[tuple[Tensor, Tensors]]:
        at_once = _IMAGES_AT_ONCE if self._images else _STEPS_AT_ONCE
        lanes = max(1, at_once // self._window)
        for first in range(0, len(self._starts), lanes):
            starts, ends = self._starts[first : first + lanes], self._ends[first : first + lanes]
            state = self._network.initial_state(len(starts))
            length = max(self._window, at_once // len(starts))
            length = min(length, (ends - starts).max())
            for time in range(0, (ends - starts).max(), length):
                features, targets, state = self._read(starts + time, ends, length, state)
                yield features, targets

    def _read(
        self, firsts: np.ndarray, ends: np.ndarray, length: int, state: Tensor, augment: bool = False
    ) -> tuple[Tensor, Tensors, Tensor]:
        rows = firsts[:, None] + np.arange(length)
        inside, rows = (rows < ends[:, None]).ravel(), np.minimum(rows, ends[:, None] - 1).ravel()
        features, targets = self._batch(rows, augment)
        features, state = self._network.unroll(features.unflatten(0, (-1, length)), state)
        scored = torch.from_numpy(np.flatnonzero(inside & self._is_scored[rows])).to(self._device)
        return features.flatten(0, 1)[scored], {path: each[scored] for path, each in targets.items()}, state
