"""Adversarial inverse RL (Fu et al., 2018): the discriminator's logit is f = g(s) + γ h(s′) − h(s).

The potential h takes up what is owed to the dynamics, which leaves g as a reward to use elsewhere. To make
sure that a fresh agent can learn from g, the learner is one: it starts untrained and is rewarded by g alone, and the
discriminator keeps its early steps. The behaviour-cloned policy is only a candidate in model selection, and
reward_recovery.py mends g with further learners.

The paper also subtracts log π(a | s). That is an option here, since it blurred the reward in our experiments, as
Orsini et al. (2021) found too.
"""

from dataclasses import replace

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from irlkit.algorithms.discriminator import Discriminator, gradient_variance
from irlkit.algorithms.imitation import ImitationSetup
from irlkit.algorithms.reward_recovery import RecoveryOptions, RewardSelection
from irlkit.data.batch import Batch
from irlkit.data.demos import Demos
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError
from irlkit.models.encoder import as_tensors
from irlkit.models.networks import mlp
from irlkit.rl.collector import Collector
from irlkit.rl.learner import Learner
from irlkit.training.algorithm import Algorithm, Metrics, Problem, Result

_MIN_LOG_PROB = -10.0
"""An old or demonstrated action can be all but impossible under the present policy."""


class AIRLOptions(RecoveryOptions):
    gradient_penalty: NonNegativeFloat = 0.3
    """The weight of the variance of the reward's gradient, which keeps it smooth."""
    subtract_log_prob: bool = False
    """Take log π(a | s) off the logit, as in the paper."""

    def needs_next_obs(self, demos: Demos) -> bool:
        return True

    def check(self, demos: Demos, task: Task | None) -> None:
        super().check(demos, task)
        assert task is not None
        if self.subtract_log_prob and (
            not self.solver_for(task.spaces[1]).has_density
            or "memory" in self.solver_options
            or not demos.has_actions
        ):
            raise IrlkitError(
                "--subtract-log-prob needs demonstrated actions, and a solver with a density and no memory: ppo or sac."
            )


def shaped_reward(g: Tensor, h: Tensor, next_h: Tensor, terminated: Tensor, discount: float) -> Tensor:
    """f = g + γ h(s′) − h(s), where the absorbing state's potential is 0."""
    return g + discount * next_h * ~terminated - h


class AIRL(Algorithm):
    Options = AIRLOptions
    options: AIRLOptions
    selection: RewardSelection
    collector: Collector

    def __init__(self, problem: Problem, options: AIRLOptions) -> None:
        super().__init__(options)
        self.setup = ImitationSetup(problem, options)
        self.collector = self.setup.collector
        self.discriminator = D = Discriminator(self.setup, options, is_signal=False)
        self.potential = mlp(D.network.encoder.size, options.hidden, 1, "tanh")
        D.also_train(self.potential)
        self.selection = RewardSelection(self.setup, D, options)

    @property
    def learner(self) -> Learner:  # type: ignore[override]
        return self.selection.learner

    def step(self) -> Metrics:
        D, metrics = self.discriminator, {}
        rollout = self.collector.collect(self.learner, self.learner.options.steps_per_rollout)
        if updates := D.add(rollout):
            for _ in range(updates):
                batch, inputs = D.sample()
                g = D.network(inputs)
                h, next_h = (
                    self.potential(D.network.encode(obs))[:, 0] for obs in (batch.obs, batch.next_obs)
                )
                f = shaped_reward(
                    g, h, next_h, torch.from_numpy(batch.terminated).to(D.device), D.reward.discount
                )
                logits = f - self._log_prob(batch).to(D.device) if self.options.subtract_log_prob else f
                metrics = D.update(logits, gradient_variance(g, inputs))
            D.update_absorbing_state()
        return self.learner.update(rollout, self.selection.progress, self.selection.reward) | metrics

    def result(self) -> Result:
        result = self.selection.completed(super().result())
        diagnostics = result.diagnostics | {"reward": "g, without the shaping"}
        return replace(result, diagnostics=diagnostics)

    @torch.no_grad()
    def _log_prob(self, batch: Batch) -> Tensor:
        network, device = self.learner.network, self.learner.device
        obs = as_tensors(batch.obs, device)
        targets = network.targets(as_tensors(batch.actions, device), obs)
        return network.log_prob(network.encoder(obs), targets).clamp(min=_MIN_LOG_PROB)
