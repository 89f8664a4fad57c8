"""Heads that draw continuous actions by iterative denoising, so that they can follow any distribution of them."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.nn import functional

from irlkit.models.heads import GaussianHead
from irlkit.models.networks import ACTIVATIONS, Activation, mlp

TIME = "#time"
"""The key under which a batch of observations may carry each row's step in its episode."""
EULER_STEPS = 10
_FIXED_DRAWS = 61
_SECOND_PASS_TIME = 0.9


class FlowHead(GaussianHead):
    """Flow matching (Lipman et al., 2023): v(s, x, t) carries Gaussian noise at t = 0 to an action at t = 1.

    Its outputs are the observation's share of the first layer of v, so they are computed once for all the steps.
    """

    fixed_noise: Tensor

    def __init__(self, leaf: Box, hidden: Sequence[int], activation: Activation) -> None:
        super().__init__(leaf)
        self.size = hidden[0]
        self.register_buffer("fixed_noise", torch.randn(_FIXED_DRAWS, self.numbers))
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
        """From sampled noise or, without `rng`, from the noise's mean."""
        noise = outputs.new_zeros(outputs.shape[0], self.numbers)
        return self.denoise(
            outputs, noise if rng is None else torch.from_numpy(rng.standard_normal(noise.shape)).to(noise)
        )

    def sample_at(self, outputs: Tensor, time: Tensor) -> Tensor:
        """From a fixed sequence of noise, so that it repeats. From the mean it would stay wherever people paused."""
        return self.denoise(outputs, self.fixed_noise[time.long() % _FIXED_DRAWS])

    def denoise(self, outputs: Tensor, x: Tensor) -> Tensor:
        """Follow v from the noise by Euler's method."""
        for step in range(EULER_STEPS):
            x = x + self.field(outputs, x, torch.full_like(x[:, :1], step / EULER_STEPS)) / EULER_STEPS
        return x

    def calibrate(self, outputs: Tensor, targets: Tensor) -> None:
        """The field already holds the spread."""


class TwoPassHead(FlowHead):
    """The minimal iterative policy of "Much ado about noising": predict the action, and refine it once."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """‖(f(s, 0, 0) − a) / t‖² + ‖(f(s, a + (1 − t) ε, t) − a) / (1 − t)‖², at t = 0.9."""
        t, zero = _SECOND_PASS_TIME, torch.zeros_like(targets)
        first = self.field(outputs, zero, zero[:, :1])
        second = self.field(outputs, targets + (1 - t) * torch.randn_like(targets), zero[:, :1] + t)
        return (
            functional.mse_loss(first, targets) / t**2 + functional.mse_loss(second, targets) / (1 - t) ** 2
        )

    def denoise(self, outputs: Tensor, x: Tensor) -> Tensor:
        zero = torch.zeros_like(x)
        return self.field(outputs, self.field(outputs, zero, zero[:, :1]), zero[:, :1] + _SECOND_PASS_TIME)
