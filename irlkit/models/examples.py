"""Demonstrated steps as a network's inputs and targets."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from irlkit.data.spaces import scalar_count
from irlkit.data.transitions import Transitions
from irlkit.models.encoder import Tensors, as_tensors, has_images
from irlkit.models.neural_policy import PolicyNetwork

_CACHED_NUMBERS = 2**27
_NUMBERS_AT_ONCE = 2**23


def sample_of(transitions: Transitions, rng: np.random.Generator) -> Transitions:
    """As many of the steps as are quick to read: enough for statistics and checks."""
    numbers = scalar_count(transitions.demos.observation_space)
    count = int(np.clip(2 * _NUMBERS_AT_ONCE // numbers, 128, 50_000))
    if len(transitions) <= count:
        return transitions
    return transitions[np.sort(rng.choice(len(transitions), count, replace=False))]


class Examples:
    """Vectors are encoded once and kept on the device. Images, and data too large for that, are read by batch."""

    def __init__(self, network: PolicyNetwork, transitions: Transitions, device: torch.device) -> None:
        self._network, self._transitions, self._device = network, transitions, device
        self._images = has_images(network.observation_space)
        self._cache: tuple[Tensor, Tensors] | None = None
        if not self._images and len(transitions) * network.encoder.size <= _CACHED_NUMBERS:
            features, targets = zip(*self._in_order(), strict=True)
            self._cache = (
                torch.cat(features),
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
        return self._in_order()

    def _in_order(self) -> Iterator[tuple[Tensor, Tensors]]:
        size = 64 if self._images else max(1, _NUMBERS_AT_ONCE // max(256, self._network.encoder.size))
        for start in range(0, len(self._transitions), size):
            yield self._batch(np.arange(start, min(start + size, len(self._transitions))))

    def _batch(self, rows: np.ndarray) -> tuple[Tensor, Tensors]:
        if self._cache is None:
            batch = self._transitions[rows]
            features = self._network.encoder(as_tensors(batch.obs, self._device))
            return features, self._network.targets(as_tensors(batch.expert_acts, self._device))
        features, targets = self._cache
        index = torch.from_numpy(rows).to(self._device)
        return features.index_select(0, index), {
            path: t.index_select(0, index) for path, t in targets.items()
        }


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
        self._state = network.blank_state(0)

    def random_batch(self, size: int, rng: np.random.Generator) -> tuple[Tensor, Tensors]:
        if not len(self._next):
            lanes = max(_FEWEST_LANES, 2 * size // self._window)
            self._next, self._end, self._state = (
                np.zeros(lanes, int),
                np.zeros(lanes, int),
                self._network.blank_state(lanes),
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
            state, length = self._network.blank_state(len(starts)), max(self._window, at_once // len(starts))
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
        features, state = self._network.recall(features.unflatten(0, (-1, length)), state)
        scored = torch.from_numpy(np.flatnonzero(inside & self._is_scored[rows])).to(self._device)
        return features.flatten(0, 1)[scored], {path: each[scored] for path, each in targets.items()}, state
