"""Adversarial inverse RL (Fu et al., 2018): the discriminator's logit is g(s) + γ h(s′) − h(s).

The potential h takes up what is owed to the dynamics, which leaves g as a reward to use elsewhere. To make
sure that a fresh agent can learn from g, the learner is one: it starts untrained, is paid g alone, and the
discriminator never forgets its early steps. The clone only competes to be the returned policy.

The paper also subtracts log π(a | s). That is an option here, since it blurred the reward in trials, as
Orsini et al. (2021) found too.
"""

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from irlkit.algorithms.adversarial.discriminator import Adversarial, AdversarialOptions
from irlkit.data.batch import Batch
from irlkit.errors import IrlkitError
from irlkit.models.encoder import as_tensors
from irlkit.models.networks import mlp
from irlkit.models.reward import Reads
from irlkit.training.algorithm import Problem

_COST_OF_A_STEADY_SLOPE = 0.02
_LEAST_LOG_PROB = -10.0
"""An old or demonstrated action can be all but impossible under the present policy."""


class Options(AdversarialOptions):
    reads: Reads = "s"
    """What the reward depends on. Only one of the state alone carries over to other dynamics."""
    gradient_penalty: NonNegativeFloat = 0.3
    """The weight of the variance of the reward's slope, which keeps it smooth."""
    subtract_log_prob: bool = False
    """Take log π(a | s) off the logit, as in the paper."""


def fit(problem: Problem, options: Options) -> "Airl":
    if options.subtract_log_prob and (
        options.solver in ("dqn", "drqn", "td3", "ddpg") or not problem.demos.has_actions
    ):
        raise IrlkitError(
            "--subtract-log-prob needs demonstrated actions, and a solver that gives them a probability: ppo or sac."
        )
    return Airl(problem, options, options.reads)


class Airl(Adversarial):
    is_signal = False
    options: Options

    def _more_networks(self) -> list[nn.Module]:
        self._potential = mlp(self.network.encoder.size, self.network.hidden, 1, "tanh")
        return [self._potential]

    def _logits(self, steps: Batch, inputs: Tensor) -> Tensor:
        after = self.network.encoder(as_tensors(steps.next_obs, self.learner.device))
        before = inputs[:, : after.shape[1]].detach()  # Only g's slope is penalised.
        # The absorbing state's potential is 0.
        ahead = (
            self.learner.tensor(np.where(steps.terminated, 0, self.solver.discount))
            * self._potential(after)[:, 0]
        )
        logits = self.network(inputs) + ahead - self._potential(before)[:, 0]
        return logits - self._log_prob(steps) if self.options.subtract_log_prob else logits

    def _roughness(self, slopes: Tensor) -> Tensor:
        """A steady slope is all but free. It leads a fresh agent on, where bumps would trap it."""
        return slopes.var(0).sum() + _COST_OF_A_STEADY_SLOPE * slopes.mean(0).square().sum()

    @torch.no_grad()
    def _log_prob(self, steps: Batch) -> Tensor:
        policy = self.learner.network
        choices = policy.targets(as_tensors(steps.actions, self.learner.device))
        return policy.log_prob(self.learner.features(steps.obs), choices).clamp(min=_LEAST_LOG_PROB)
