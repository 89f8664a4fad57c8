"""REINFORCE with a baseline (Williams, 1992): ascend Σ (Gₜ − b(sₜ)) ∇ log π(aₜ | sₜ), once for each rollout.

Gₜ is the sampled return. Only where a time limit or the rollout's end cuts an episode off does the baseline
stand in for the rest. The baseline is fitted after the policy's step, so it never depends on the actions.
"""

import copy

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from irlkit.models.networks import mlp
from irlkit.rl.on_policy import OnPolicyOptions, OnPolicySolver, Rollout

_BASELINE_UPDATES, _BASELINE_BATCH = 16, 256


class ReinforceOptions(OnPolicyOptions):
    learning_rate: PositiveFloat = 5e-3
    """The step size at the start."""


def returns_to_go(rewards: np.ndarray, ended: np.ndarray, beyond: np.ndarray, discount: float) -> np.ndarray:
    """Gₜ = rₜ + γ Gₜ₊₁ within each episode, for arrays of (time, environment)."""
    returns = np.empty(rewards.shape)
    for time in reversed(range(len(rewards))):
        returns[time] = beyond = rewards[time] + discount * beyond * ~ended[time]
    return returns


class Reinforce(OnPolicySolver):
    remembered = "_baseline _optimiser"
    Options = ReinforceOptions

    def _build(self) -> None:
        network = self.network
        self._encoder = copy.deepcopy(network.encoder)
        self._body = mlp(network.encoder.size, network.hidden, 1, network.activation)
        self._baseline = nn.ModuleList([self._encoder, self._body]).to(self.device)
        groups = [{"params": part.parameters()} for part in (network, self._baseline)]
        self._optimiser = torch.optim.Adam(groups, fused=True)
        self.follow_schedule(self._optimiser, self.actor_share)

    def _statistics_set(self) -> None:
        self._encoder.load_state_dict(self.network.encoder.state_dict())

    def _values(self, packed: Tensor) -> Tensor:
        return self._body(self._encoder.convolve(packed))[:, 0]

    def _learn(self, rollout: Rollout) -> dict[str, float]:
        beyond = rollout.last_values.cpu().numpy()
        returns = self.tensor(returns_to_go(rollout.rewards, rollout.ended, beyond, self.discount).ravel())
        advantages = returns - self.tensor(rollout.values.ravel())
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        log_prob = self.network.log_prob(self.network.encoder.convolve(rollout.packed), rollout.choices)
        # −log π is a sample of the entropy, and enters as one more reward.
        self._step(-((advantages - self.options.entropy * log_prob.detach()) * log_prob).mean())
        for rows in self.rng.integers(len(returns), size=(_BASELINE_UPDATES, _BASELINE_BATCH)):
            self._step(loss := functional.mse_loss(self._values(rollout.packed[rows]), returns[rows]))
        return {"value_loss": loss.item(), "entropy": -log_prob.mean().item()}

    def _step(self, loss: Tensor) -> None:
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()
