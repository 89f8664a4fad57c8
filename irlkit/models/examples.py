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
            features = self._network.encoder(as_tensors(batch.observations, self._device))
            return features, self._network.targets(as_tensors(batch.expert_actions, self._device))
        features, targets = self._cache
        index = torch.from_numpy(rows).to(self._device)
        return features.index_select(0, index), {
            path: t.index_select(0, index) for path, t in targets.items()
        }
