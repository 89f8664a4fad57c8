"""Adversarial inverse RL (Fu et al., 2018): the discriminator's logit is g(s) + γ h(s′) − h(s) − log π(a | s).

The potential h takes up whatever is owed to the dynamics, which leaves g as a reward to use elsewhere.
"""

import torch
from torch import Tensor, nn

from irlkit.algorithms.adversarial.discriminator import Adversarial, AdversarialOptions
from irlkit.algorithms.base import Problem
from irlkit.data.spaces import concatenate
from irlkit.models.encoder import as_tensors
from irlkit.models.networks import mlp
from irlkit.models.neural_reward import NeuralReward
from irlkit.models.reward import Reads, Reward
from irlkit.solvers.base import Steps


class Options(AdversarialOptions):
    reads: Reads = "s"
    """What the reward depends on. Only one of the state alone carries over to other dynamics."""
    logpi: float = 0.0
    shaping: float = 1.0


def fit(problem: Problem, options: Options) -> "Airl":
    return Airl(problem, options, options.reads)


class Airl(Adversarial):
    is_signal = False

    def _more_networks(self) -> list[nn.Module]:
        self._potential = mlp(self.network.encoder.size, self.network.hidden, 1, "tanh")
        return [self._potential]

    def _logits(self, shown: Steps, own: Steps) -> tuple[Tensor, list[Tensor]]:
        inputs, device = self.inputs_of(shown, own), self.learner.device
        after = self.network.encoder(
            as_tensors(concatenate([shown.next_observations, own.next_observations]), device)
        )
        goes_on = (
            self.learner.tensor(1.0 - torch.from_numpy(shown.terminated).float()),
            self.learner.tensor(1.0 - torch.from_numpy(own.terminated).float()),
        )
        before = inputs[:, : after.shape[1]].detach()
        shaping = (
            self.solver.discount * torch.cat(goes_on) * self._potential(after)[:, 0]
            - self._potential(before)[:, 0]
        )
        logits = self.network(inputs) + self._options.shaping * shaping
        if self._options.logpi:
            net = self.learner.network
            with torch.no_grad():
                lp = torch.cat(
                    [
                        net.log_prob(
                            self.learner.features(b.observations), net.targets(as_tensors(b.actions))
                        )
                        for b in (shown, own)
                    ]
                )
            logits = logits - self._options.logpi * lp.clamp(min=-10)
        return logits, [inputs]

    def _learners_reward(self) -> Reward:
        return NeuralReward(self.network, self.solver.discount, is_signal=False)
