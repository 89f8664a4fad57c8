"""Demonstrated episodes as a recurrent network's inputs and targets."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from irlkit.data.transitions import Transitions
from irlkit.models.encoder import Tensors, has_images
from irlkit.models.examples import Examples
from irlkit.models.neural_policy import PolicyNetwork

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
