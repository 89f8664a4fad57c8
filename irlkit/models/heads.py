"""From a network's outputs to actions: one head for each leaf of the action space."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn
from torch.nn import functional

from irlkit.data.spaces import category_ranges, shape_of
from irlkit.models.encoder import spread


class GaussianHead(nn.Module):
    """Outputs are the mean action in standardised units. Actions are clipped to the bounds."""

    centre: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    limits: Tensor
    """The bounds, standardised."""
    log_std: Tensor

    def __init__(self, leaf: Box) -> None:
        super().__init__()
        self.size = math.prod(leaf.shape)
        self.whole_numbers = leaf.dtype is not None and leaf.dtype.kind != "f"
        self.register_buffer("low", torch.tensor(leaf.low.astype(np.float64).ravel()))
        self.register_buffer("high", torch.tensor(leaf.high.astype(np.float64).ravel()))
        self.register_buffer("centre", torch.zeros(self.size, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(self.size, dtype=torch.float64))
        self.register_buffer("limits", torch.stack([self.low, self.high]).float())
        self.register_buffer("log_std", torch.zeros(self.size))

    def adapt(self, actions: Tensor) -> None:
        self.centre, self.scale = spread(self._clipped(actions))
        self.limits = self.targets(torch.stack([self.low, self.high]))

    def targets(self, actions: Tensor) -> Tensor:
        """Actions as the simulator would clip them, standardised."""
        return ((self._clipped(actions) - self.centre) / self.scale).float()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Squared error. Overshooting a target that lies on a bound costs nothing: it is clipped back."""
        overshoots = outputs.detach().clamp(self.limits[0], self.limits[1]) == targets
        return functional.mse_loss(torch.where(overshoots, targets, outputs), targets)

    def calibrate(self, outputs: Tensor, targets: Tensor) -> None:
        """The maximum-likelihood spread, for sampling."""
        self.log_std = (self.targets(self(outputs)) - targets).square().mean(0).clamp(min=1e-8).log() / 2

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """For each row, the squared error as a share of the actions' variance."""
        return (self.targets(self(outputs)) - targets).square().mean(1)

    def forward(self, outputs: Tensor, rng: np.random.Generator | None = None) -> Tensor:
        if rng is not None:
            outputs = outputs + self.log_std.exp() * torch.from_numpy(rng.standard_normal(outputs.shape))
        actions = (self.centre + self.scale * outputs).clamp(self.low, self.high)
        return actions.round() if self.whole_numbers else actions

    def _clipped(self, actions: Tensor) -> Tensor:
        return actions.reshape(-1, self.size).double().clamp(self.low, self.high)


class CategoricalHead(nn.Module):
    """Outputs are logits, one block for each discrete scalar of the action."""

    start: Tensor

    def __init__(self, leaf: Space) -> None:
        super().__init__()
        start, count = category_ranges(leaf)
        self.counts, self.size = count.tolist(), int(count.sum())
        self.register_buffer("start", torch.tensor(start))

    def adapt(self, actions: Tensor) -> None:
        """Nothing to learn."""

    def targets(self, actions: Tensor) -> Tensor:
        return actions.reshape(-1, len(self.counts)).long() - self.start

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if len(self.counts) == 1:
            return functional.cross_entropy(outputs, targets[:, 0])
        blocks = zip(outputs.split(self.counts, 1), targets.T, strict=True)
        return torch.stack([functional.cross_entropy(logits, target) for logits, target in blocks]).mean()

    def calibrate(self, outputs: Tensor, targets: Tensor) -> None:
        """The logits already hold the spread."""

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """For each row, the share of wrong choices."""
        return (self.targets(self(outputs)) != targets).float().mean(1)

    def forward(self, outputs: Tensor, rng: np.random.Generator | None = None) -> Tensor:
        if rng is not None:  # The Gumbel-max trick.
            outputs = outputs + torch.from_numpy(rng.gumbel(size=outputs.shape))
        return torch.stack([logits.argmax(1) for logits in outputs.split(self.counts, 1)], 1) + self.start


Head = GaussianHead | CategoricalHead


def head_for(leaf: Space) -> Head:
    return GaussianHead(leaf) if isinstance(leaf, Box) else CategoricalHead(leaf)


def as_actions(values: Tensor, leaf: Space) -> np.ndarray:
    return values.numpy().reshape(-1, *shape_of(leaf)).astype(leaf.dtype)
