"""A policy with a value network beside it, which together guide a tree search."""

from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from irlkit.data.availability import MASK
from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves
from irlkit.models.critic import Critic
from irlkit.models.encoder import Tensors, as_tensors
from irlkit.models.networks import spread, weights_of, with_weights
from irlkit.models.neural_policy import NeuralPolicy, PolicyNetwork
from irlkit.models.stored import Arrays, Spec, nested, part


class PolicyValueNetwork(nn.Module):
    """The value is that of the player whose move it is. It starts at zero everywhere."""

    mean: Tensor
    scale: Tensor
    """Of the returns, by which the critic's outputs are standardised."""

    def __init__(self, policy: PolicyNetwork, discount: float, self_play: bool) -> None:
        super().__init__()
        self.policy, self.critic = policy, Critic(policy)
        self.discount, self.self_play = discount, self_play
        for weights in self.critic.layers[-1].parameters():
            nn.init.zeros_(weights)
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, obs: Tensors) -> tuple[Tensor, Tensor]:
        """The logits, and the standardised values."""
        inputs = self.policy.encoder.standardise(obs)
        logits = self.policy.outputs(self.policy.encoder.extract(inputs), obs.get(MASK))[""]
        return logits, self.critic(inputs)[0][:, 0]

    @torch.inference_mode()
    def evaluate(self, obs: Leaves) -> tuple[np.ndarray, np.ndarray]:
        """The actions' probabilities, and the values in the rewards' own units."""
        logits, values = self(as_tensors(obs, self.mean.device))
        return logits.softmax(1).cpu().numpy(), (self.mean + self.scale * values).cpu().numpy()

    @torch.no_grad()
    def rescale(self, returns: Tensor) -> None:
        """Standardise by these returns from now on, and leave the values as they are (van Hasselt et al., 2016)."""
        (mean, scale), last = spread(returns), self.critic.layers[-1]
        last.weight *= self.scale / scale
        last.bias.copy_((self.mean + self.scale * last.bias - mean) / scale)
        self.mean, self.scale = mean, scale


class PolicyWithValue(NeuralPolicy):
    """Acts by its policy network alone. The planner `mcts` takes it as its guide."""

    kind: ClassVar[str] = "policy-value"

    def __init__(self, guide: PolicyValueNetwork) -> None:
        super().__init__(guide.policy)
        self.guide = guide

    def describe(self) -> tuple[Spec, Arrays]:
        spec, arrays = super().describe()
        value = {
            name: each for name, each in weights_of(self.guide).items() if not name.startswith("policy.")
        }
        spec |= {"discount": self.guide.discount, "self_play": self.guide.self_play}
        return spec, nested("policy", arrays) | value

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        policy = NeuralPolicy.restore(schema, spec, part("policy", arrays)).network
        return cls(
            with_weights(
                lambda: PolicyValueNetwork(policy, float(spec["discount"]), bool(spec["self_play"])), arrays
            )
        )
