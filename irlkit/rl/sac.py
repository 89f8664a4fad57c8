"""SAC (Haarnoja et al., 2018), TD3 (Fujimoto et al., 2018) and DDPG, with Stable-Baselines3's updates."""

import copy
import math
from abc import abstractmethod
from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN
from torch import Tensor, nn

from irlkit.data.spaces import Leaves, row_count
from irlkit.models.critic import Critic
from irlkit.models.encoder import as_tensors
from irlkit.models.neural_policy import PolicyNetwork
from irlkit.models.reward import Reward
from irlkit.rl.buffer import NStep
from irlkit.rl.learner import Metrics
from irlkit.rl.off_policy import OffPolicyLearner, OffPolicyOptions
from irlkit.rl.sb3 import ThinPolicy, logged, model_around

_CRITIC_WARM_UP = 1000
"""When fine-tuning: updates in which only the critic learns. The actor then eases in over twice as many."""


class ActorCriticOptions(OffPolicyOptions):
    learning_rate: PositiveFloat = 2e-3
    """The learning rate at the start."""
    discount: float = Field(default=0.98, ge=0, lt=1)
    """The discount factor γ."""
    steps_per_update: PositiveFloat = 2.0
    """Environment steps for each gradient update."""
    tau: float = Field(default=0.02, gt=0, le=1)
    """How far the target networks move in each update."""
    fine_tuning_rate: PositiveFloat = 0.02
    """When fine-tuning: the policy's share of the learning rate."""
    noise: NonNegativeFloat = 0.2
    """Exploration noise, as a share of half the actions' range. SAC learns its own, and starts here after cloning."""
    layer_norm: bool = False
    """Normalise the critics' hidden layers, which bounds their values for actions that were never tried."""


class OffPolicyActorCritic(OffPolicyLearner):
    options: ActorCriticOptions

    def actor_rate(self) -> float:
        """The actor's share of the learning rate. An untrained critic's gradients would ruin a trained policy."""
        if not self.is_fine_tuning:
            return 1.0
        return self.options.fine_tuning_rate * float(np.clip((self.updates / _CRITIC_WARM_UP - 1) / 2, 0, 1))


class Actor(nn.Module):
    """The policy network, giving actions from −1 to 1."""

    optimizer: torch.optim.Optimizer

    def __init__(self, network: PolicyNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network.body(self.network.encoder.extract(inputs)).tanh()


class _GaussianActor(Actor):
    """Adds a deviation that depends on the state. It serves only in training, so it is no part of the policy."""

    def __init__(self, network: PolicyNetwork) -> None:
        super().__init__(network)
        self.log_std = nn.Linear(network.layers[-1].in_features, network.layers[-1].out_features)

    def mean_and_log_std(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        *hidden_layers, last = self.network.body
        latent = self.network.encoder.extract(inputs)
        for layer in hidden_layers:
            latent = layer(latent)
        return last(latent), self.log_std(latent).clamp(LOG_STD_MIN, LOG_STD_MAX)

    def action_log_prob(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """a = tanh(μ + σε), and its log-density."""
        mean, log_std = self.mean_and_log_std(inputs)
        noise = torch.randn_like(mean)
        actions = (mean + log_std.exp() * noise).tanh()
        log_density = -(noise**2 + math.log(2 * math.pi)) / 2 - log_std
        return actions, (log_density - (1 - actions**2 + 1e-6).log()).sum(1)


class _QCritic(Critic):
    optimizer: torch.optim.Optimizer

    def q1_forward(self, inputs: Tensor, actions: Tensor) -> Tensor:
        return self.heads[0](torch.cat([self.encoder.extract(inputs).detach(), actions], 1))


class ReplayedActorCritic(OffPolicyActorCritic):
    style = "squashed"
    Options = ActorCriticOptions
    actor: Actor
    _model: sb3.SAC | sb3.TD3
    _reward: Reward | None
    transient = ("_reward",)

    def _build(self, kind: type[sb3.SAC | sb3.TD3], actor: Actor, critics: int, **kwargs: Any) -> None:
        """Make the critics, the targets and the optimizers, and hand them to SB3."""
        self.action_size = self.network.layers[-1].out_features
        policy = ThinPolicy()
        self.actor = policy.actor = actor
        self.critic = policy.critic = self._new_critic(critics)
        self.critic_target = policy.critic_target = copy.deepcopy(self.critic)
        if issubclass(kind, sb3.TD3):
            self.actor_target = policy.actor_target = copy.deepcopy(actor)
        policy.to(self.device)
        self.actor_optimizer = actor.optimizer = torch.optim.Adam(actor.parameters(), fused=True)
        self.critic_optimizer = self.critic.optimizer = torch.optim.Adam(self.critic.parameters(), fused=True)
        self.follow_schedule(self.actor_optimizer, self.actor_rate)
        self.follow_schedule(self.critic_optimizer)
        self._model = model_around(
            kind, policy, self.action_size, self.device, buffer_size=1, tau=self.options.tau, **kwargs
        )
        self._model.replay_buffer = self  # type: ignore[assignment]  # It only calls `sample`.

    @torch.no_grad()
    def act(self, obs: Leaves, starts: np.ndarray) -> tuple[Leaves, Leaves]:
        shape = (row_count(obs), self.action_size)
        if self.updates or self.is_fine_tuning:
            actions = self._explore(obs, starts, self.tensor(self.rng.standard_normal(shape)))
        else:
            actions = self.tensor(self.rng.uniform(-1, 1, shape))
        return self.network.actions(self.network.split_actions(actions)), {}

    def sample(self, batch_size: int, env: object = None) -> ReplayBufferSamples:
        """A minibatch for SB3's update."""
        rows = self.buffer.sample_rows(batch_size, self.rng, self.demo_share)
        (n_step,) = self.n_step_returns(rows, self._reward, self.options.n_step)
        inputs, next_inputs = self.inputs(self.buffer.obs(np.concatenate([rows, n_step.next_rows]))).chunk(2)
        return self._samples(inputs, self._replayed_actions(rows), next_inputs, n_step)

    def _replayed_actions(self, rows: np.ndarray) -> Tensor:
        return torch.cat(
            [*self.network.targets(as_tensors(self.buffer.actions(rows), self.device)).values()], 1
        )

    def _samples(self, inputs: Any, actions: Tensor, next_inputs: Any, n_step: NStep) -> ReplayBufferSamples:
        """The inputs are whatever the actor and the critic take."""
        returns, discounts = self.tensor(np.array([n_step.returns, n_step.discounts]))[..., None]
        dones = torch.zeros_like(returns)  # The discount is 0 after a termination already.
        return ReplayBufferSamples(inputs, actions, next_inputs, dones, returns, discounts)

    def _new_critic(self, count: int) -> Any:
        return _QCritic(self.network, self.action_size, count, self.options.layer_norm)

    def _train(self, updates: int, reward: Reward | None) -> Metrics:
        self._reward = reward
        self._model._n_updates = self.updates  # TD3's delay goes by it, and a resumed model starts at 0.
        self._model.train(updates, self.options.batch_size)
        return logged(self._model, critic_loss="critic_loss", actor_loss="actor_loss", temperature="ent_coef")

    def _set_log_std(self, log_std: Tensor) -> None:
        """Set the noise with which the saved policy samples."""
        for path, share in self.network.split_actions(log_std[None]).items():
            self.network.heads[path].get_parameter("log_std").data.copy_(share[0])

    @abstractmethod
    def _explore(self, obs: Leaves, starts: np.ndarray, noise: Tensor) -> Tensor:
        """Actions from −1 to 1, given standard normal noise."""


class TD3(ReplayedActorCritic):
    _kind: type[sb3.TD3] = sb3.TD3
    _actor_kind = Actor
    _critics = 2

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._build(self._kind, self._actor_kind(self.network), self._critics)
        self._set_log_std(torch.full((self.action_size,), math.log(self.options.noise or 1e-8)))

    def _explore(self, obs: Leaves, starts: np.ndarray, noise: Tensor) -> Tensor:
        return self.actor(self.inputs(obs)) + self.options.noise * noise


class DDPG(TD3):
    _kind = sb3.DDPG
    _critics = 1


class SAC(ReplayedActorCritic):
    actor: _GaussianActor
    _model: sb3.SAC

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        actor = _GaussianActor(self.network)
        if self.is_fine_tuning:
            nn.init.zeros_(actor.log_std.weight)
            nn.init.constant_(actor.log_std.bias, math.log(self.options.noise or 1e-8))
        self._build(sb3.SAC, actor, 2, learning_rate=self.options.learning_rate, ent_coef="auto_0.1")
        self.log_temperature = self._model.log_ent_coef
        self.temperature_optimizer = self._model.ent_coef_optimizer

    def _explore(self, obs: Leaves, starts: np.ndarray, noise: Tensor) -> Tensor:
        mean, log_std = self.actor.mean_and_log_std(self.inputs(obs))
        self._set_log_std(log_std.mean(0))
        return (mean + log_std.exp() * noise).tanh()
