"""Guided cost learning (Finn et al., 2016): maximum-entropy inverse RL, with Z estimated from a policy's samples.

The demonstrations are taken to come from p(τ) = exp(R(τ)) / Z, where R sums the reward, which is minus the paper's
cost. Each step improves the reward's likelihood and then the policy, whose samples move to where Z has its mass.

Here τ is a short stretch of an episode. Over a whole one, a single sample would take all the importance weight.
"""

import math
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from gymnasium.spaces import Box
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from irlkit.algorithms.discriminator import Discriminator, gradient_variance
from irlkit.algorithms.imitation import ImitationSetup
from irlkit.algorithms.reward_recovery import RecoveryOptions, RewardSelection
from irlkit.data.batch import Batch
from irlkit.data.spaces import leaves
from irlkit.models.encoder import as_tensors
from irlkit.models.reward import relabel
from irlkit.rl.collector import Collector
from irlkit.rl.learner import Learner
from irlkit.stateful import Stateful
from irlkit.training.algorithm import Algorithm, Metrics, Problem, Result

_MOST_SAMPLES, _MOST_NUMBERS = 20_000, 2**24


class GCLOptions(RecoveryOptions):
    solver: Literal["ppo", "a2c", "reinforce"] | None = None
    """By default ppo. The importance weights need the density of the policy that acted."""
    length: PositiveInt = 4
    """Steps in a stretch, which is what counts as one trajectory."""
    batch_size: PositiveInt = 128
    """Stretches of each side in one update of the reward."""
    gradient_penalty: NonNegativeFloat = 1.0
    """The weight of the variance of the reward's gradient, which keeps it smooth."""
    temperature: NonNegativeFloat | None = None
    """The weight of log π beside the reward, in the policy's entropy bonus and in the importance weights. By default
    the paper's 1, or 0.1 for continuous actions."""


def gcl_loss(expert_returns: Tensor, sample_returns: Tensor, sample_log_q: Tensor) -> Tensor:
    """−E_expert[R(τ)] + log Z, where Z = mean_j exp(R(τ_j)) / q(τ_j).

    The demonstrations join the samples, since the loss would otherwise have no floor. Their density is unknown, and is
    taken to be that of a typical sample.
    """
    log_weights = torch.cat([sample_returns - sample_log_q, expert_returns - sample_log_q.mean()])
    log_z = log_weights.logsumexp(0) - math.log(len(log_weights))
    return log_z - expert_returns.mean()


def stretches(episodes: np.ndarray, length: int) -> np.ndarray:
    """For each row, the `length` rows of its episode from there on. Past the episode's end, its last row repeats."""
    order = np.argsort(episodes, kind="stable")
    last = np.searchsorted(episodes[order], episodes[order], side="right") - 1
    return order[np.minimum(np.arange(len(order))[:, None] + np.arange(length), last[:, None])]


class Samples(Stateful):
    """An even sample of the stretches of every policy so far, each with its log-density under the one that drew it."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self.inputs, self.log_q, self._keys = rng, torch.empty(0), torch.empty(0), np.empty(0)

    def add(self, inputs: Tensor, log_q: Tensor) -> None:
        keys = np.concatenate([self._keys, self.rng.random(len(inputs))])
        kept = np.argsort(keys)[: min(_MOST_SAMPLES, max(_MOST_NUMBERS // inputs[0].numel(), 1))]
        self.inputs = torch.cat([self.inputs, inputs.cpu()])[kept]
        self.log_q = torch.cat([self.log_q, log_q.cpu()])[kept]
        self._keys = keys[kept]

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        rows = self.rng.integers(len(self._keys), size=count)
        return self.inputs[rows], self.log_q[rows]


class GCL(Algorithm):
    Options = GCLOptions
    options: GCLOptions
    selection: RewardSelection
    collector: Collector
    transient = ("_expert_stretches",)

    def __init__(self, problem: Problem, options: GCLOptions) -> None:
        super().__init__(options)
        self.setup = ImitationSetup(problem, options)
        self.collector = self.setup.collector
        # It holds the reward's network, and values endings. Its own loss is not used.
        self.discriminator = D = Discriminator(self.setup, options, is_signal=False)
        self.selection = RewardSelection(self.setup, D, options)
        self.samples = Samples(self.rng)
        # Noise beyond an action's bounds is free entropy, so at 1 a Gaussian would widen without limit.
        is_continuous = any(isinstance(leaf, Box) for leaf in leaves(self.collector.spaces[1]).values())
        self.temperature = (
            (0.1 if is_continuous else 1.0) if options.temperature is None else options.temperature
        )
        self._expert_stretches = stretches(D.expert.episode, options.length)

    @property
    def learner(self) -> Learner:  # type: ignore[override]
        return self.selection.learner

    def step(self) -> Metrics:
        D, options, metrics = self.discriminator, self.options, {}
        rollout = self.collector.collect(self.learner, self.learner.options.steps_per_rollout)
        # Untempered, the widest Gaussian's samples take all the weight, and a trapped learner's teach nothing.
        log_probs = self.temperature * self._log_probs(rollout)
        if updates := D.add(rollout):
            rows = stretches(rollout.episodes, options.length)[:: options.length]
            self.samples.add(D.inputs(rollout)[rows], log_probs[rows].sum(1))
            for _ in range(updates):
                sample_inputs, log_q = self.samples.sample(D.batch_size)
                inputs = torch.cat([self._expert_inputs(), sample_inputs.to(D.device).flatten(0, 1)])
                rewards = D.network(inputs.requires_grad_())
                expert_returns, sample_returns = rewards.view(2, -1, options.length).sum(2)
                loss = gcl_loss(expert_returns, sample_returns, log_q.to(D.device))
                # The likelihood ignores a constant, which would decide whether to end an episode. So it is held at 0.
                loss = loss + rewards.mean().square()
                metrics = {"reward_loss": D.minimize(loss, gradient_variance(rewards, inputs))}
            D.update_absorbing_state()
        # A learner that tests the reward gets no bonus, since a later user's would not.
        entropy_bonus = 0.0 if self.selection.is_testing else (log_probs.mean() - log_probs).numpy()
        soft_rewards = relabel(rollout, self.selection.reward, self.learner.discount) + entropy_bonus
        return self.learner.update(replace(rollout, rewards=soft_rewards), self.selection.progress) | metrics

    def result(self) -> Result:
        return self.selection.completed(super().result())

    def _expert_inputs(self) -> Tensor:
        D = self.discriminator
        rows = self.rng.choice(self._expert_stretches, D.batch_size).ravel()
        return D.inputs(D.expert[rows].batch())

    @torch.no_grad()
    def _log_probs(self, rollout: Batch) -> Tensor:
        network, device = self.learner.network, self.learner.device
        features = network.encoder(as_tensors(rollout.obs, device))
        return network.log_prob(features, as_tensors(rollout.extras, device)).cpu()
