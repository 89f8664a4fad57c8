"""Critic: the value network that goes with a policy's."""

import copy

import torch
from torch import Tensor, nn

from irlkit.models.networks import linear_layers, mlp
from irlkit.models.neural_policy import PolicyNetwork


class Critic(nn.Module):
    """State values or, given actions, action values: one or more networks of a policy's shape on a shared encoder."""

    def __init__(
        self, policy: PolicyNetwork, action_size: int = 0, count: int = 1, layer_norm: bool = False
    ) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(policy.encoder)
        inputs = self.encoder.size + action_size
        self.heads = nn.ModuleList(
            mlp(inputs, policy.hidden, 1, policy.activation, layer_norm) for _ in range(count)
        )

    @property
    def layers(self) -> list[nn.Linear]:
        return linear_layers(self.heads)

    def forward(self, inputs: Tensor, actions: Tensor | None = None) -> tuple[Tensor, ...]:
        """Each network's values, of shape (N, 1), from standardised observations."""
        features = self.encoder.extract(inputs)
        features = features if actions is None else torch.cat([features, actions], 1)
        return tuple(head(features) for head in self.heads)
