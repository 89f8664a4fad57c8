"""PPO (Schulman et al., 2017) and A2C (Mnih et al., 2016), with Stable-Baselines3's updates."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from stable_baselines3.common.type_aliases import RolloutBufferSamples
from torch import Tensor, nn

from irlkit.data.availability import MASK
from irlkit.models.neural_policy import Critic, PolicyNetwork
from irlkit.rl.learner import Metrics
from irlkit.rl.on_policy import OnPolicyLearner, OnPolicyOptions, Rollout
from irlkit.rl.sb3 import ThinPolicy, logged, model_around


class GAEOptions(OnPolicyOptions):
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    """λ of the generalised advantage estimate."""
    critic_rate: PositiveFloat = 5.0
    """The critic's learning rate, as a multiple of the policy's."""


class PPOOptions(GAEOptions):
    batch_size: int = Field(default=512, gt=1)
    """Steps in one update."""
    epochs: PositiveInt = 8
    """Passes over each rollout."""
    clip_range: PositiveFloat = 0.2
    """ε, at which the probability ratio is clipped."""
    target_kl: PositiveFloat = 0.03
    """The passes stop once the KL divergence from the old policy exceeds 1.5 times this."""


class A2COptions(GAEOptions):
    rollout_steps: PositiveInt = 128
    """Steps that are collected, over all the copies, before each update."""


class _ActorCritic(ThinPolicy):
    """SB3 passes the samples of all heads as one matrix."""

    optimizer: torch.optim.Optimizer

    def __init__(self, network: PolicyNetwork, critic: Critic, with_entropy: bool) -> None:
        super().__init__()
        self.network, self.critic, self._with_entropy = network, critic, with_entropy

    def evaluate_actions(self, inputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        network = self.network
        features = network.encoder.extract(inputs)
        samples = network.split_actions(actions)
        log_probs = network.log_prob(features, samples)
        entropy = network.entropy(features, samples.get(MASK)) if self._with_entropy else -log_probs.detach()
        return self.critic(inputs)[0], log_probs, entropy


class _Minibatches:
    """Stands in for SB3's RolloutBuffer."""

    def __init__(self, rollout: Rollout, log_probs: Tensor, rng: np.random.Generator) -> None:
        actions = torch.cat([samples.float() for samples in rollout.samples.values()], 1)
        self._columns = (
            rollout.inputs,
            actions,
            rollout.values,
            log_probs,
            rollout.advantages,
            rollout.returns,
        )
        self._rng = rng
        self.values = rollout.values.cpu().numpy()
        self.returns = rollout.returns.cpu().numpy()

    def get(self, batch_size: int | None) -> Iterator[RolloutBufferSamples]:
        order = torch.from_numpy(self._rng.permutation(len(self.values))).to(self._columns[0].device)
        for rows in order.tensor_split(math.ceil(len(order) / (batch_size or len(order)))):
            yield RolloutBufferSamples(*(column.index_select(0, rows) for column in self._columns))


class ActorCriticLearner(OnPolicyLearner):
    options: GAEOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.is_fine_tuning:
            _initialise_orthogonally([*self.network.encoder.layers, *self.network.layers], last_gain=0.01)
        _initialise_orthogonally([*self.critic.encoder.layers, *self.critic.layers], last_gain=1.0)
        policy = _ActorCritic(self.network, self.critic, self.options.entropy > 0).to(self.device)
        groups = [{"params": part.parameters()} for part in (self.network, self.critic)]
        self.optimizer = policy.optimizer = torch.optim.Adam(groups, eps=1e-5, fused=True)
        self.follow_schedule(self.optimizer, self.actor_rate, lambda: self.options.critic_rate)
        self._model = self._new_model(policy)

    @property
    def gae_lambda(self) -> float:
        return self.options.gae_lambda

    def _train(self, rollout: Rollout) -> Metrics:
        with torch.no_grad():
            log_probs = self.network.log_prob(self.network.encoder.extract(rollout.inputs), rollout.samples)
        self._model.rollout_buffer = _Minibatches(rollout, log_probs, self.rng)  # type: ignore[assignment]
        with np.errstate(invalid="ignore"):
            self._model.train()
        return logged(self._model, value_loss="value_loss", kl="approx_kl") | {
            "entropy": -log_probs.mean().item()
        }

    @abstractmethod
    def _new_model(self, policy: _ActorCritic) -> sb3.PPO | sb3.A2C: ...


class PPO(ActorCriticLearner):
    Options = PPOOptions
    options: PPOOptions

    def _new_model(self, policy: _ActorCritic) -> sb3.PPO:
        options = self.options
        return model_around(
            sb3.PPO,
            policy,
            1,
            self.device,
            n_steps=options.batch_size,
            batch_size=options.batch_size,
            n_epochs=options.epochs,
            clip_range=options.clip_range,
            target_kl=options.target_kl,
            ent_coef=options.entropy,
        )


class A2C(ActorCriticLearner):
    Options = A2COptions

    def _new_model(self, policy: _ActorCritic) -> sb3.A2C:
        return model_around(sb3.A2C, policy, 1, self.device, ent_coef=self.options.entropy)


def _initialise_orthogonally(layers: list[nn.Linear | nn.Conv2d], last_gain: float) -> None:
    """The initial weights with which SB3's defaults were tuned."""
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
        nn.init.zeros_(layer.get_parameter("bias"))
