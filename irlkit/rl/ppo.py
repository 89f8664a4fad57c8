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
from irlkit.data.batch import Batch
from irlkit.models.critic import Critic
from irlkit.models.network_options import MemoryOptions
from irlkit.models.neural_policy import PolicyNetwork
from irlkit.models.reward import Reward
from irlkit.rl.auxiliary import AuxiliaryOptions, AuxiliaryTasks
from irlkit.rl.histories import Histories, amplify_inputs, cut_into_sequences
from irlkit.rl.learner import Metrics
from irlkit.rl.on_policy import OnPolicyLearner, OnPolicyOptions, Rollout
from irlkit.rl.sb3 import ThinPolicy, logged, model_around


class GAEOptions(AuxiliaryOptions, OnPolicyOptions, MemoryOptions):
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

    def evaluate_actions(self, inputs: Tensor | Histories, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        network, recalled = self.network, None
        if isinstance(inputs, Histories):
            features = inputs.features(network)
            inputs, recalled = inputs.inputs[inputs.steps], features[:, network.encoder.size :]
        else:
            features = network.encoder.extract(inputs)
        samples = network.split_actions(actions)
        log_probs = network.log_prob(features, samples)
        entropy = network.entropy(features, samples.get(MASK)) if self._with_entropy else -log_probs.detach()
        return self.critic(inputs, recalled)[0], log_probs, entropy


class _Minibatches:
    """Stands in for SB3's RolloutBuffer."""

    def __init__(
        self,
        rollout: Rollout,
        log_probs: Tensor,
        rng: np.random.Generator,
        sequences: list[np.ndarray] | None,
    ) -> None:
        """For a policy with a memory, `sequences` has the rows that stay together."""
        actions = torch.cat([samples.float() for samples in rollout.samples.values()], 1)
        self._columns = (actions, rollout.values, log_probs, rollout.advantages, rollout.returns)
        self._rollout, self._rng, self._sequences = rollout, rng, sequences
        self.values = rollout.values.cpu().numpy()
        self.returns = rollout.returns.cpu().numpy()

    def get(self, batch_size: int | None) -> Iterator[RolloutBufferSamples]:
        count = math.ceil(len(self.values) / (batch_size or len(self.values)))
        for rows, inputs in self._shuffled(count):
            yield RolloutBufferSamples(inputs, *(column.index_select(0, rows) for column in self._columns))

    def _shuffled(self, count: int) -> Iterator[tuple[Tensor, Any]]:
        """The rows of each minibatch, and what `evaluate_actions` is to get for them."""
        inputs, sequences = self._rollout.inputs, self._sequences
        if sequences is None:
            for rows in (
                torch.from_numpy(self._rng.permutation(len(inputs))).to(inputs.device).tensor_split(count)
            ):
                yield rows, inputs.index_select(0, rows)
        else:
            for chosen in np.array_split(self._rng.permutation(len(sequences)), min(count, len(sequences))):
                yield self._rollout.histories([sequences[index] for index in chosen])


class ActorCriticLearner(OnPolicyLearner):
    options: GAEOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.is_fine_tuning:
            _initialise_orthogonally([*self.network.encoder.layers, *self.network.layers], last_gain=0.01)
            amplify_inputs(self.network.memory)
        _initialise_orthogonally([*self.critic.encoder.layers, *self.critic.layers], last_gain=1.0)
        critics_own: nn.Module = self.critic
        if self.options.auxiliary_tasks:  # Both gain from the one encoder that the tasks train.
            self.critic.encoder, critics_own = self.network.encoder, self.critic.heads
        policy = _ActorCritic(self.network, self.critic, self.options.entropy > 0).to(self.device)
        groups = [{"params": part.parameters()} for part in (self.network, critics_own)]
        self.optimizer = policy.optimizer = torch.optim.Adam(groups, eps=1e-5, fused=True)
        self.follow_schedule(self.optimizer, self.actor_rate, lambda: self.options.critic_rate)
        self._model = self._new_model(policy)
        self.auxiliary = AuxiliaryTasks(self, self.options) if self.options.auxiliary_tasks else None

    @property
    def gae_lambda(self) -> float:
        return self.options.gae_lambda

    def update(self, batch: Batch, progress: float, reward: Reward | None = None) -> Metrics:
        metrics = super().update(batch, progress, reward)
        # Only now, so that the policy's update saw the very encoder that acted.
        return metrics | self.auxiliary.update(batch, reward) if self.auxiliary else metrics

    def _train(self, rollout: Rollout) -> Metrics:
        network, sequences = self.network, None
        with torch.no_grad():
            if network.memory:
                sequences = cut_into_sequences(rollout.episodes, self.options.sequence_length)
                rows, histories = rollout.histories(sequences)
                features = histories.features(network)[rows.argsort()]
            else:
                features = network.encoder.extract(rollout.inputs)
            log_probs = network.log_prob(features, rollout.samples)
        self._model.rollout_buffer = _Minibatches(rollout, log_probs, self.rng, sequences)  # type: ignore[assignment]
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
