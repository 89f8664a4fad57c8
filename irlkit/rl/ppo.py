"""PPO and A2C."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Space
from pydantic import Field, PositiveFloat, PositiveInt
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.buffers import RolloutBuffer
from torch import Tensor, nn

from irlkit.models.heads import CategoricalHead, GaussianHead
from irlkit.models.networks import copy_weights, linear_layers
from irlkit.rl.on_policy import OnPolicyOptions, OnPolicySolver, Rollout
from irlkit.rl.sb3 import logged, model_like, share_statistics, training


class GaeOptions(OnPolicyOptions):
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    """λ of the generalised advantage estimate."""
    critic_rate: PositiveFloat = 5.0
    """The critic's learning rate, as a multiple of the policy's."""


class PpoOptions(GaeOptions):
    batch_size: int = Field(default=512, gt=1)
    """Steps in one update."""
    epochs: PositiveInt = 8
    """Passes over each rollout."""
    clip_range: PositiveFloat = 0.2
    """How far an update is paid for changing an action's probability."""
    target_kl: PositiveFloat = 0.03
    """The passes stop once the policy has moved half as far again as this."""


class A2cOptions(GaeOptions):
    rollout_steps: PositiveInt = 128
    """Steps that are collected, over all the copies, before each update."""


class ActorCritic(OnPolicySolver):
    remembered = "_policy _optimiser"
    options: GaeOptions

    def _build(self) -> None:
        heads = list(self.network.heads.values())
        self._gaussians = [head for head in heads if isinstance(head, GaussianHead)]
        counts = [count for head in heads if isinstance(head, CategoricalHead) for count in head.counts]
        space: Space = Box(-1, 1, (sum(head.size for head in heads),))
        if counts:
            space = MultiDiscrete(counts) if len(counts) > 1 else Discrete(counts[0])
        self._model = self._new_model(space, gamma=self.discount, ent_coef=self.options.entropy)
        self._policy = policy = self._model.policy
        self._actor = [
            policy.pi_features_extractor,
            *linear_layers(policy.mlp_extractor.policy_net),
            policy.action_net,
        ]
        if not self.is_fine_tuning:  # SB3's own initial weights are the ones that it was tuned with.
            self._take_weights()
        self._give_weights()
        critic = nn.ModuleList(
            [policy.vf_features_extractor, policy.mlp_extractor.value_net, policy.value_net]
        )
        actor = [weights for weights in policy.parameters() if weights not in set(critic.parameters())]
        groups: list[dict[str, Any]] = [{"params": actor}, {"params": critic.parameters()}]
        self._optimiser = policy.optimizer = torch.optim.Adam(groups, eps=1e-5, fused=True)
        self.follow_schedule(self._optimiser, self.actor_share, lambda: self.options.critic_rate)

    @abstractmethod
    def _new_model(self, action_space: Space, **settings: Any) -> PPO | A2C: ...

    def _give_weights(self) -> None:
        copy_weights(self.network.stages, self._actor)
        if self._gaussians:
            self._policy.log_std.data.copy_(torch.cat([head.log_std.data for head in self._gaussians]))

    def _take_weights(self) -> None:
        copy_weights(self._actor, self.network.stages)
        if self._gaussians:
            shares = self._policy.log_std.data.split([head.size for head in self._gaussians])
            for head, share in zip(self._gaussians, shares, strict=True):
                head.log_std.data.copy_(share)

    def _statistics_set(self) -> None:
        share_statistics(self._model, self.network.encoder)

    def _values(self, packed: Tensor) -> Tensor:
        return self._policy.predict_values(packed)[:, 0]

    def _learn(self, rollout: Rollout) -> dict[str, float]:
        model, shape = self._model, rollout.rewards.shape
        buffer = model.rollout_buffer = RolloutBuffer(
            shape[0],
            model.observation_space,
            model.action_space,
            self.device,
            self.options.gae_lambda,
            self.discount,
            shape[1],
        )
        with torch.no_grad():
            log_probs = self.network.log_prob(self.network.encoder.convolve(rollout.packed), rollout.choices)
        buffer.observations = rollout.packed.cpu().numpy().reshape(*shape, -1)
        buffer.actions[:] = torch.cat(list(rollout.choices.values()), 1).cpu().numpy().reshape(*shape, -1)
        buffer.log_probs[:] = log_probs.cpu().numpy().reshape(shape)
        buffer.rewards[:], buffer.values[:], buffer.episode_starts[1:] = (
            rollout.rewards,
            rollout.values,
            rollout.ended[:-1],
        )
        buffer.compute_returns_and_advantage(rollout.last_values, rollout.ended[-1])
        buffer.full = True
        with training(self.rng), np.errstate(invalid="ignore"):
            model.train()
        self._take_weights()
        return logged(model, value_loss="value_loss", kl="approx_kl") | {"entropy": -log_probs.mean().item()}


class Ppo(ActorCritic):
    Options = PpoOptions
    options: PpoOptions

    def _new_model(self, action_space: Space, **settings: Any) -> PPO:
        options = self.options
        settings |= {
            "n_steps": options.batch_size,
            "batch_size": options.batch_size,
            "n_epochs": options.epochs,
        }
        settings |= {"clip_range": options.clip_range, "target_kl": options.target_kl}
        return model_like(PPO, self.network, action_space, self.device, **settings)


class A2c(ActorCritic):
    Options = A2cOptions

    def _new_model(self, action_space: Space, **settings: Any) -> A2C:
        return model_like(A2C, self.network, action_space, self.device, use_rms_prop=False, **settings)
