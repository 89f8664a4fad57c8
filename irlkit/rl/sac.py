"""DDPG, TD3 and SAC."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from pydantic import Field, NonNegativeFloat, PositiveFloat
from stable_baselines3 import DDPG, SAC, TD3
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import Tensor, nn

from irlkit.data.spaces import Leaves
from irlkit.models.encoder import as_tensors
from irlkit.models.networks import copy_weights, linear_layers
from irlkit.models.reward import Reward
from irlkit.rl.off_policy import OffPolicyOptions, OffPolicySolver
from irlkit.rl.sb3 import logged, model_like, share_statistics, training
from irlkit.stateful import State

_CRITIC_FIRST = 1000
"""With a trained start: updates in which only the critic learns. The actor then eases in over twice as many."""


class ActorCriticOptions(OffPolicyOptions):
    learning_rate: PositiveFloat = 2e-3
    """The step size at the start."""
    discount: float = Field(default=0.98, ge=0, lt=1)
    """What a reward is worth for each step that it lies ahead."""
    steps_per_update: PositiveFloat = 2.0
    """Environment steps for each gradient update."""
    tau: float = Field(default=0.02, gt=0, le=1)
    """How far the target networks move in each update."""
    fine_tuning_rate: PositiveFloat = 0.02
    """With a trained start: the policy's share of the learning rate."""
    noise: NonNegativeFloat = 0.2
    """Of exploration, as a share of half the actions' range. SAC learns its own, and starts here after cloning."""


class ReplayedActorCritic(OffPolicySolver):
    remembered = "_policy _actor_optimiser _critic_optimiser"
    style = "squashed"
    Options = ActorCriticOptions
    options: ActorCriticOptions

    def _build(self) -> None:
        super()._build()
        self._sizes = [head.size for head in self.network.heads.values()]
        space = Box(-1, 1, (sum(self._sizes),))
        self._model = self._new_model(space, buffer_size=1, tau=self.options.tau)
        self._model.replay_buffer = self  # All that it asks of its buffer is `sample`.
        self._policy = policy = self._model.policy
        if self.is_fine_tuning:
            copy_weights(self.network.stages, self._actor)
        self._actor_optimiser, self._critic_optimiser = policy.actor.optimizer, policy.critic.optimizer
        self.follow_schedule(self._actor_optimiser, self._actor_share)
        self.follow_schedule(self._critic_optimiser)
        self._reward: Reward | None = None

    def sample(self, batch_size: int, env: Any = None) -> ReplayBufferSamples:
        rows = self.replay.sample(batch_size, self.rng, self.demo_share)
        (targets,) = self.targets(rows, self._reward, self.options.n_step)
        now, ahead = self.packed(self.replay.observations(np.concatenate([rows, targets.ahead]))).chunk(2)
        actions = self.network.targets(as_tensors(self.replay.actions(rows), self.device))
        returns, discounts = self.tensor(np.array([targets.returns, targets.discounts]))[..., None]
        no_ends = torch.zeros_like(returns)  # The discounts are 0 there already.
        return ReplayBufferSamples(
            now, torch.cat(list(actions.values()), 1), ahead, no_ends, returns, discounts
        )

    def _actor_share(self) -> float:
        if not self.is_fine_tuning:
            return 1.0
        return self.options.fine_tuning_rate * float(np.clip((self.updates / _CRITIC_FIRST - 1) / 2, 0, 1))

    def _statistics_set(self) -> None:
        share_statistics(self._model, self.network.encoder)

    def _explore(self, observations: Leaves) -> Leaves:
        if self.updates or self.is_fine_tuning:
            choices = self._noisy_choices(self.packed(observations))
        else:
            choices = self.tensor(self.rng.uniform(-1, 1, (self.sampler.count, sum(self._sizes))))
        return self.network.actions(dict(zip(self.network.heads, choices.split(self._sizes, 1), strict=True)))

    def _learn(self, reward: Reward | None, updates: int) -> dict[str, float]:
        self._reward = reward
        with training(self.rng):
            self._model.train(updates, self.options.batch_size)
        copy_weights(self._actor, self.network.stages)
        return logged(self._model, critic_loss="critic_loss", actor_loss="actor_loss", temperature="ent_coef")

    def _set_noise(self, log_std: Tensor) -> None:
        """What the saved policy samples with."""
        for head, share in zip(self.network.heads.values(), log_std.split(self._sizes), strict=True):
            head.get_parameter("log_std").data.copy_(share)

    @abstractmethod
    def _new_model(self, action_space: Box, **settings: Any) -> Any: ...

    @property
    @abstractmethod
    def _actor(self) -> list[nn.Module]:
        """The model's counterparts of the network's `stages`."""

    @abstractmethod
    def _noisy_choices(self, packed: Tensor) -> Tensor: ...


class Td3(ReplayedActorCritic):
    _kind: type[TD3] = TD3

    def _build(self) -> None:
        super()._build()
        copy_weights([self._policy.actor], [self._policy.actor_target])
        self._set_noise(torch.full((sum(self._sizes),), math.log(self.options.noise or 1e-8)))

    def _new_model(self, action_space: Box, **settings: Any) -> TD3:
        return model_like(self._kind, self.network, action_space, self.device, **settings)

    @property
    def _actor(self) -> list[nn.Module]:
        return [self._policy.actor.features_extractor, *linear_layers(self._policy.actor.mu)]

    def _noisy_choices(self, packed: Tensor) -> Tensor:
        choices = self._policy.actor(packed)
        return choices + self.options.noise * torch.randn_like(choices)


class Ddpg(Td3):
    _kind = DDPG


class Sac(ReplayedActorCritic):
    remembered = "_temperature_optimiser"

    def _build(self) -> None:
        super()._build()
        self._temperature_optimiser = self._model.ent_coef_optimizer
        if self.is_fine_tuning:
            spread = self._policy.actor.log_std
            nn.init.zeros_(spread.weight)
            nn.init.constant_(spread.bias, math.log(self.options.noise or 1e-8))

    def state_dict(self) -> State:
        return super().state_dict() | {"log_temperature": self._model.log_ent_coef.data}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._model.log_ent_coef.data.copy_(state["log_temperature"])

    def _new_model(self, action_space: Box, **settings: Any) -> SAC:
        settings |= {"learning_rate": self.options.learning_rate, "ent_coef": "auto_0.1"}
        return model_like(SAC, self.network, action_space, self.device, **settings)

    @property
    def _actor(self) -> list[nn.Module]:
        actor = self._policy.actor
        return [actor.features_extractor, *linear_layers(actor.latent_pi, actor.mu)]

    def _noisy_choices(self, packed: Tensor) -> Tensor:
        mean, log_std, _ = self._policy.actor.get_action_dist_params(packed)
        self._set_noise(log_std.mean(0))
        return (mean + log_std.exp() * torch.randn_like(mean)).tanh()
