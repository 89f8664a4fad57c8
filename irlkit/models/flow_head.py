"""Heads that draw continuous actions by iterative denoising, so that they can follow any distribution of them."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.nn import functional

from irlkit.models.heads import GaussianHead
from irlkit.models.networks import ACTIVATIONS, Activation, mlp

EULER_STEPS = 10
_SECOND_PASS_TIME = 0.9


class FlowHead(GaussianHead):
    """Flow matching (Lipman et al., 2023): v(s, x, t) carries Gaussian noise at t = 0 to an action at t = 1.

    Its outputs are the observation's share of the first layer of v, so they are computed once for all the steps.
    """

    def __init__(self, leaf: Box, hidden: Sequence[int], activation: Activation) -> None:
        super().__init__(leaf)
        self.size = hidden[0]
        self.noisy_action = nn.Linear(self.numbers + 1, self.size, bias=False)
        self.layers = nn.Sequential(
            ACTIVATIONS[activation](), *mlp(self.size, hidden[1:], self.numbers, activation)
        )

    def field(self, outputs: Tensor, x: Tensor, t: Tensor) -> Tensor:
        return self.layers(outputs + self.noisy_action(torch.cat([x, 4 * t - 2], 1)))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """‖v(s, (1 − t) ε + t a, t) − (a − ε)‖², for ε ~ N(0, I) and t ~ U(0, 1)."""
        noise, t = torch.randn_like(targets), torch.rand_like(targets[:, :1])
        return functional.mse_loss(self.field(outputs, (1 - t) * noise + t * targets, t), targets - noise)

    def sample(self, outputs: Tensor, rng: np.random.Generator | None) -> Tensor:
        """Follow v by Euler's method, from sampled noise or, without `rng`, from the noise's mean."""
        x = outputs.new_zeros(outputs.shape[0], self.numbers)
        if rng is not None:
            x = torch.from_numpy(rng.standard_normal(x.shape)).to(x)
        for step in range(EULER_STEPS):
            x = x + self.field(outputs, x, torch.full_like(x[:, :1], step / EULER_STEPS)) / EULER_STEPS
        return x

    def calibrate(self, outputs: Tensor, targets: Tensor) -> None:
        """The field already holds the spread."""


class TwoPassHead(FlowHead):
    """The minimal iterative policy (Pan et al., 2025): predict the action, and then refine that prediction once."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """‖(f(s, 0, 0) − a) / t‖² + ‖(f(s, a + (1 − t) ε, t) − a) / (1 − t)‖², at t = 0.9."""
        t, zero = _SECOND_PASS_TIME, torch.zeros_like(targets)
        first = self.field(outputs, zero, zero[:, :1])
        second = self.field(outputs, targets + (1 - t) * torch.randn_like(targets), zero[:, :1] + t)
        return (
            functional.mse_loss(first, targets) / t**2 + functional.mse_loss(second, targets) / (1 - t) ** 2
        )

    def sample(self, outputs: Tensor, rng: np.random.Generator | None) -> Tensor:
        zero = outputs.new_zeros(outputs.shape[0], self.numbers)
        return self.field(outputs, self.field(outputs, zero, zero[:, :1]), zero[:, :1] + _SECOND_PASS_TIME)
