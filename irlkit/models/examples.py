"""Demonstrated steps as a network's features and targets, one by one or in sequences."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from irlkit.data.transitions import Transitions
from irlkit.models.encoder import Tensors, as_tensors, has_images, sample_of
from irlkit.models.neural_policy import PolicyNetwork

_CACHED_NUMBERS = 2**27
_NUMBERS_AT_ONCE = 2**23


def sample_for(network: PolicyNetwork, transitions: Transitions, rng: np.random.Generator) -> Transitions:
    """A sample that is quick to evaluate. For a network with memory, it is of whole episodes."""
    sample = sample_of(transitions, rng)
    if network.memory is None or sample is transitions:
        return sample
    episodes = rng.permutation(np.unique(transitions.episode))
    count = max(1, len(episodes) * len(sample) // len(transitions))
    return transitions[np.isin(transitions.episode, episodes[:count])]


def examples_for(
    network: PolicyNetwork, transitions: Transitions, device: torch.device, window: int
) -> "Examples":
    if network.memory is None:
        return Examples(network, transitions, device)
    return Sequences(network, transitions, device, window)


class Examples:
    """Vectors are standardised once and kept on the device. Images, and data too large for that, are read by batch."""

    def __init__(self, network: PolicyNetwork, transitions: Transitions, device: torch.device) -> None:
        self._network, self._transitions, self._device = network, transitions, device
        self._images = has_images(network.observation_space)
        self._cache: tuple[Tensor, Tensors] | None = None
        if not self._images and len(transitions) * sum(network.encoder.input_sizes) <= _CACHED_NUMBERS:
            inputs, targets = zip(*map(self._read_rows, self._blocks()), strict=True)
            self._cache = (
                torch.cat(inputs),
                {path: torch.cat([t[path] for t in targets]) for path in targets[0]},
            )

    def random_batch(self, size: int, rng: np.random.Generator) -> tuple[Tensor, Tensors]:
        steps = len(self._transitions)
        return self._batch(rng.integers(steps, size=size) if size < steps else np.arange(steps))

    @torch.no_grad()
    def predictions(self) -> dict[str, tuple[Tensor, Tensor]]:
        """For each head, its outputs and its targets on all the examples."""
        batches = [(self._network.outputs(features), targets) for features, targets in self.batches()]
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

    def _read_rows(self, rows: np.ndarray) -> tuple[Tensor, Tensors]:
        steps = self._transitions[rows]
        inputs = self._network.encoder.standardise(as_tensors(steps.obs, self._device))
        return inputs, self._network.targets(as_tensors(steps.expert_acts, self._device))

    def _batch(self, rows: np.ndarray) -> tuple[Tensor, Tensors]:
        if self._cache is None:
            inputs, targets = self._read_rows(rows)
        else:
            index = torch.from_numpy(rows).to(self._device)
            inputs = self._cache[0].index_select(0, index)
            targets = {path: column.index_select(0, index) for path, column in self._cache[1].items()}
        return self._network.encoder.extract(inputs), targets


_FEWEST_LANES = 8
_STEPS_AT_ONCE, _IMAGES_AT_ONCE = 16_384, 256


class Sequences(Examples):
    """Truncated backpropagation through time.

    Each of several lanes reads its way through one episode after another, a window for each batch, and carries
    its state on. So the network trains on the very states that it will have when it acts. It sees every step,
    and is scored on those of `transitions`.
    """

    def __init__(
        self, network: PolicyNetwork, transitions: Transitions, device: torch.device, window: int
    ) -> None:
        episodes = np.unique(transitions.episode)
        every = transitions.demos.transitions()
        every = every[np.isin(every.episode, episodes)]
        super().__init__(network, every, device)
        self._is_scored = np.isin(every.steps, transitions.steps)
        self._starts = np.flatnonzero(every.time == 0)
        self._ends = np.append(self._starts[1:], len(every))
        self._window = int(min(window, (self._ends - self._starts).max()))
        self._next = self._end = np.zeros(0, int)
        self._state = network.initial_state(0)

    def random_batch(self, size: int, rng: np.random.Generator) -> tuple[Tensor, Tensors]:
        if not len(self._next):
            lanes = max(_FEWEST_LANES, 2 * size // self._window)
            self._next, self._end, self._state = (
                np.zeros(lanes, int),
                np.zeros(lanes, int),
                self._network.initial_state(lanes),
            )
        while True:
            fresh = self._next >= self._end
            episodes = rng.integers(len(self._starts), size=fresh.sum())
            self._next[fresh], self._end[fresh] = self._starts[episodes], self._ends[episodes]
            state = self._state * torch.from_numpy(~fresh).to(self._device)[:, None]
            # Windows vary in length, so that their edges do not always part the same cause from its effect.
            length = (
                self._window
                if rng.random() < 0.75
                else int(rng.integers(self._window // 2, self._window)) + 1
            )
            features, targets, after = self._read(self._next, self._end, length, state)
            self._next, self._state = self._next + length, after.detach()
            if len(features):
                return features, targets

    def batches(self) -> Iterator[tuple[Tensor, Tensors]]:
        at_once = _IMAGES_AT_ONCE if has_images(self._network.observation_space) else _STEPS_AT_ONCE
        lanes = max(1, at_once // self._window)
        for first in range(0, len(self._starts), lanes):
            starts, ends = self._starts[first : first + lanes], self._ends[first : first + lanes]
            state, length = (
                self._network.initial_state(len(starts)),
                max(self._window, at_once // len(starts)),
            )
            length = min(length, (ends - starts).max())
            for time in range(0, (ends - starts).max(), length):
                features, targets, state = self._read(starts + time, ends, length, state)
                yield features, targets

    def _read(
        self, firsts: np.ndarray, ends: np.ndarray, length: int, state: Tensor
    ) -> tuple[Tensor, Tensors, Tensor]:
        rows = firsts[:, None] + np.arange(length)
        inside, rows = (rows < ends[:, None]).ravel(), np.minimum(rows, ends[:, None] - 1).ravel()
        features, targets = self._batch(rows)
        features, state = self._network.unroll(features.unflatten(0, (-1, length)), state)
        scored = torch.from_numpy(np.flatnonzero(inside & self._is_scored[rows])).to(self._device)
        return features.flatten(0, 1)[scored], {path: each[scored] for path, each in targets.items()}, state
