"""What the policy-gradient learners share: advantages from a fresh rollout, and careful fine-tuning."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Space
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from stable_baselines3.common.running_mean_std import RunningMeanStd
from torch import Tensor

from irlkit.data.availability import MASK, with_mask
from irlkit.data.batch import Batch
from irlkit.data.spaces import Leaves
from irlkit.models.critic import Critic
from irlkit.models.encoder import Tensors, as_tensors
from irlkit.models.networks import Activation
from irlkit.models.reward import Reward, relabel
from irlkit.rl.histories import Histories
from irlkit.rl.learner import Learner, LearnerOptions, Metrics
from irlkit.stateful import Stateful

_STALLED_EXPLORATION = 0.6
"""Enough to leave a local optimum, and not so much that the policy forgets what it knows."""
_STATE = "state"
"""Among a rollout's extras: the memory before each step."""


class OnPolicyOptions(LearnerOptions):
    activation: Activation = "tanh"
    """The activation function of the hidden layers."""
    rollout_steps: PositiveInt = 2048
    """Steps that are collected, over all the copies, before each update."""
    entropy: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    warm_up: NonNegativeInt = 8192
    """When fine-tuning: steps in which only the critic learns. The policy's rate then rises over twice as many."""
    fine_tuning_rate: PositiveFloat = 0.04
    """When fine-tuning: the policy's share of the learning rate."""
    exploration: float = Field(default=0.15, gt=0, lt=1)
    """When fine-tuning: the least noise, as a share of half the actions' range or of the greatest entropy."""

    @property
    def steps_per_rollout(self) -> int:
        return self.rollout_steps


def generalised_advantages(td_errors: np.ndarray, episodes: np.ndarray, decay: float) -> np.ndarray:
    """Aₜ = δₜ + γλ Aₜ₊₁ within each episode (Schulman et al., 2016), where `decay` is γλ."""
    advantages, following = [], dict.fromkeys(episodes.tolist(), 0.0)
    for td_error, episode in zip(td_errors[::-1].tolist(), episodes[::-1].tolist(), strict=True):
        following[episode] = td_error + decay * following[episode]
        advantages.append(following[episode])
    return np.array(advantages[::-1])


@dataclass(frozen=True, eq=False)
class Rollout:
    """A batch as the policy gradient needs it."""

    inputs: Tensor
    samples: Tensors
    """The sampled actions, in the network's units and before any clipping; and last their mask, if there is one."""
    values: Tensor
    advantages: Tensor
    episodes: np.ndarray
    states: Tensor | None
    """The memory before each step, where the policy has one."""

    @property
    def returns(self) -> Tensor:
        return self.values + self.advantages

    def histories(self, sequences: list[np.ndarray]) -> tuple[Tensor, Histories]:
        """The rows of some sequences end to end, and their histories. Each starts from the state that acted."""
        assert self.states is not None
        rows, lengths = np.concatenate(sequences), np.array([len(each) for each in sequences])
        is_step = np.arange(lengths.max()) < lengths[:, None]
        padded = np.zeros(is_step.shape, int)
        padded[is_step] = rows
        sequence, time = np.nonzero(is_step)
        histories = Histories(self.inputs[padded], (sequence, time), self.states[padded[:, 0]])
        return torch.from_numpy(rows).to(self.inputs.device), histories


class RewardNormaliser(Stateful):
    """Divides rewards by the running deviation of their discounted sums, so that their unit does not matter."""

    def __init__(self, discount: float) -> None:
        self._discount = discount
        self._sums: dict[int, float] = {}
        self._moments = [0.0, 0.0, 0.0]

    @property
    def scale(self) -> float:
        mean, variance, _ = self._moments
        return math.sqrt(variance) or abs(mean) or 1.0

    def __call__(self, rewards: np.ndarray, episodes: np.ndarray) -> np.ndarray:
        self._sums = {episode: self._sums.get(episode, 0.0) for episode in np.unique(episodes).tolist()}
        sums = []
        for reward, episode in zip(rewards.tolist(), episodes.tolist(), strict=True):
            self._sums[episode] = self._discount * self._sums[episode] + reward
            sums.append(self._sums[episode])
        running = RunningMeanStd()
        running.mean, running.var, running.count = self._moments  # type: ignore[assignment]
        running.update(np.array(sums))
        self._moments = [float(running.mean), float(running.var), running.count]
        return rewards / self.scale


class OnPolicyLearner(Learner):
    options: OnPolicyOptions
    transient = ("_state",)

    def __init__(
        self, observation_space: Space, action_space: Space, options: OnPolicyOptions, **kwargs: Any
    ) -> None:
        super().__init__(observation_space, action_space, options, **kwargs)
        # The critic reads the policy's memory, so that its denser signal teaches the memory what to keep.
        self.critic = Critic(self.network, self.network.memory.size if self.network.memory else 0)
        self._state: Tensor | None = None
        self.normalise_rewards = RewardNormaliser(options.discount)
        self.steps_learned = 0
        self._has_acted = False
        self._exploration_due = options.exploration if self.is_fine_tuning else 0.0

    @property
    def gae_lambda(self) -> float:
        """At 1, the advantage is the sampled return less the critic's value."""
        return 1.0

    @torch.no_grad()
    def act(self, obs: Leaves, starts: np.ndarray) -> tuple[Leaves, Leaves]:
        if not (self._has_acted or self.is_fine_tuning):
            # On raw values the first actions could be so extreme that the update finds them impossible.
            self.network.encoder.centre(as_tensors(obs, self.device))
        self._has_acted = True
        network, tensors = self.network, as_tensors(obs, self.device)
        before = self._state
        features, self._state = network.features(tensors, before, starts)
        samples = network.sample(features, self.rng, tensors.get(MASK))
        extras = {path: each.cpu().numpy() for path, each in samples.items()}
        if self._state is not None:
            state = torch.zeros_like(self._state) if before is None else before
            extras[_STATE] = state.cpu().numpy() * ~starts[:, None]
        return network.actions(samples, tensors), with_mask(extras, obs.get(MASK))

    def update(self, batch: Batch, progress: float, reward: Reward | None = None) -> Metrics:
        self.progress = progress
        is_first = not self.steps_learned
        if is_first:
            self.update_obs_statistics(batch.obs)
        metrics = self._train(self._rollout(batch, reward))
        if not is_first:  # Only now, so that the update saw the very policy that acted.
            self.update_obs_statistics(batch.obs)
        if self._exploration_due:
            self._add_exploration(batch, self._exploration_due)
            self._exploration_due = 0.0
        self.steps_learned += len(batch)
        return metrics

    def expect_new_reward(self) -> None:
        self.normalise_rewards = RewardNormaliser(self.discount)

    def explore_more(self) -> None:
        self._exploration_due = _STALLED_EXPLORATION

    def actor_rate(self) -> float:
        """The policy's share of the learning rate. An untrained critic's advantages would ruin a trained policy."""
        if not self.is_fine_tuning:
            return 1.0
        warm_up = self.options.warm_up
        eased_in = np.clip((self.steps_learned + 1 - warm_up) / (2 * warm_up + 1), 0, 1)
        return self.options.fine_tuning_rate * float(eased_in)

    @torch.no_grad()
    def _rollout(self, batch: Batch, reward: Reward | None) -> Rollout:
        rewards = self.normalise_rewards(relabel(batch, reward, self.discount), batch.episodes)
        inputs, samples = self.inputs(batch.obs), as_tensors(batch.extras, self.device)
        states = samples.pop(_STATE, None)
        values, next_states = self._values(inputs, states)
        next_values = self._values(self.inputs(batch.next_obs), next_states)[0].cpu().numpy()
        # A time limit bootstraps, and a termination does not.
        td_errors = rewards + self.discount * next_values * ~batch.terminated - values.cpu().numpy()
        advantages = generalised_advantages(td_errors, batch.episodes, self.discount * self.gae_lambda)
        return Rollout(inputs, samples, values, self.tensor(advantages), batch.episodes, states)

    def _values(self, inputs: Tensor, states: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The critic's values, and the memory's states once it has read the inputs."""
        recalled = None
        if states is not None:
            features, states = self.network.unroll(self.network.encoder.extract(inputs)[:, None], states)
            recalled = features[:, 0, self.network.encoder.size :]
        return self.critic(inputs, recalled)[0][:, 0], states

    @torch.no_grad()
    def _add_exploration(self, batch: Batch, least: float) -> None:
        """Widen a distribution that is too narrow to explore. Its likeliest actions stay as they are."""
        states, starts = as_tensors(batch.extras, self.device).get(_STATE), np.zeros(len(batch), bool)
        outputs = self.network.outputs(
            self.network.features(as_tensors(batch.obs, self.device), states, starts)[0]
        )
        first = 0
        for path, head in self.network.heads.items():
            factor = head.widen(outputs[path], least)
            for weights in self.network.layers[-1].parameters():
                weights[first : first + head.size] *= factor
            first += head.size

    @abstractmethod
    def _train(self, rollout: Rollout) -> Metrics:
        """Take the gradient steps for one rollout."""
