"""REINFORCE with a baseline (Williams, 1992): ascend Σ (Gₜ − b(sₜ)) ∇ log π(aₜ | sₜ), once for each rollout.

Gₜ is the sampled return. Only where a time limit or the rollout's end cuts an episode off does the baseline
stand in for the rest. The baseline is fitted after the policy's step, so it never depends on the actions.
"""

from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional

from irlkit.models.networks import minimize
from irlkit.rl.learner import Metrics
from irlkit.rl.on_policy import OnPolicyLearner, OnPolicyOptions, Rollout

_BASELINE_UPDATES, _BASELINE_BATCH = 16, 256


class ReinforceOptions(OnPolicyOptions):
    learning_rate: PositiveFloat = 5e-3
    """The learning rate at the start."""


def policy_gradient_loss(log_probs: Tensor, advantages: Tensor, entropy_weight: float) -> Tensor:
    """−E[(A − α log π) log π], on standardised advantages. −log π is a sample of the entropy."""
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    return -((advantages - entropy_weight * log_probs.detach()) * log_probs).mean()


class Reinforce(OnPolicyLearner):
    Options = ReinforceOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        groups = [{"params": part.to(self.device).parameters()} for part in (self.network, self.critic)]
        self.optimizer = torch.optim.Adam(groups, fused=True)
        self.follow_schedule(self.optimizer, self.actor_rate)

    def _train(self, rollout: Rollout) -> Metrics:
        log_probs = self.network.log_prob(self.network.encoder.extract(rollout.inputs), rollout.samples)
        minimize(self.optimizer, policy_gradient_loss(log_probs, rollout.advantages, self.options.entropy))
        returns = rollout.returns
        for rows in self.rng.integers(len(returns), size=(_BASELINE_UPDATES, _BASELINE_BATCH)):
            value_loss = functional.mse_loss(self.critic(rollout.inputs[rows])[0][:, 0], returns[rows])
            minimize(self.optimizer, value_loss)
        return {"value_loss": value_loss.item(), "entropy": -log_probs.mean().item()}
