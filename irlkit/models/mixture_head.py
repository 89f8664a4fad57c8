"""A mixture of Gaussians (Bishop, 1994), for continuous actions of which more than one is right."""

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from irlkit.models.heads import GaussianHead

_FIRST_LOG_STD = -0.7
_LEAST_LOG_STD = -2.5
"""Of standardised actions. Without a floor, a component would shrink onto one repeated action."""


class MixtureHead(GaussianHead):
    """Outputs are, for each component, its logit, its means and its log deviations."""

    places: Tensor
    """Where the components' means start."""

    def __init__(self, leaf: Box, components: int) -> None:
        super().__init__(leaf)
        self.size = components * (1 + 2 * self.numbers)
        # Components that start alike stay alike: one broad Gaussian, whose mean is the very thing to avoid.
        spaced = torch.linspace(-1.5, 1.5, components)
        self.register_buffer(
            "places", torch.stack([spaced[torch.randperm(components)] for _ in range(self.numbers)], 1)
        )

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The negative log-likelihood of one number, shifted to be 1 at least, as `StoppingRule` goes by shares."""
        return (
            1 - self.log_prob(outputs, targets).mean() / self.numbers - _LEAST_LOG_STD - np.log(2 * np.pi) / 2
        )

    def log_prob(self, outputs: Tensor, choices: Tensor) -> Tensor:
        log_shares, means, log_stds = self._parts(outputs)
        densities = (
            -(((choices[:, None] - means) / log_stds.exp()) ** 2) / 2 - log_stds - np.log(2 * np.pi) / 2
        )
        return (log_shares + densities.sum(2)).logsumexp(1)

    def calibrate(self, outputs: Tensor, targets: Tensor) -> None:
        """The outputs already hold the spread."""

    def choose(self, outputs: Tensor, rng: np.random.Generator | None) -> Tensor:
        """Without `rng`, the mean of the component that has the most weight for its width, and never a blend.

        Peaks are not compared: with many numbers in an action, the narrowest would win however rare it was.
        """
        log_shares, means, log_stds = self._parts(outputs)
        if rng is None:
            scores = log_shares - log_stds.mean(2)
        else:
            scores = log_shares + torch.from_numpy(rng.gumbel(size=log_shares.shape)).to(outputs)
            means = means + log_stds.exp() * torch.from_numpy(rng.standard_normal(means.shape)).to(outputs)
        return means.gather(1, scores.argmax(1)[:, None, None].expand(-1, 1, self.numbers))[:, 0]

    def _parts(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, means, spreads = outputs.unflatten(1, (-1, 1 + 2 * self.numbers)).split(
            [1, self.numbers, self.numbers], 2
        )
        log_stds = _LEAST_LOG_STD + torch.nn.functional.softplus(spreads + _FIRST_LOG_STD - _LEAST_LOG_STD)
        return logits[..., 0].log_softmax(1), self.places + means, log_stds
