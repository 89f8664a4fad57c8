"""Generative adversarial imitation (Ho and Ermon, 2016): the learner is paid −log(1 − D), where D = P(expert | s, a).

Beyond the paper: it starts from a clone, endings lead to an absorbing state, the discriminator has a gradient
penalty, and the policy that is returned is the one most like the demonstrations. Without actions D reads
(s, s′), as in Torabi et al. (2018).

D measures how the learner differs from the expert just now, so it is saved as a training signal. For a reward
that can be used elsewhere, see airl.
"""

from torch import Tensor

from irlkit.algorithms.adversarial.discriminator import Adversarial, AdversarialOptions
from irlkit.algorithms.base import Problem
from irlkit.models.neural_reward import NeuralReward
from irlkit.models.reward import Reads, Reward
from irlkit.solvers.base import Steps


class Options(AdversarialOptions):
    reads: Reads | None = None
    """What the discriminator sees. By default s,a; or s,s' where there are no actions."""


def fit(problem: Problem, options: Options) -> "Gail":
    return Gail(problem, options, options.reads or ("s,a" if problem.demos.has_actions else "s,s'"))


class Gail(Adversarial):
    is_signal = True

    def _logits(self, shown: Steps, own: Steps) -> tuple[Tensor, list[Tensor]]:
        inputs = self.inputs_of(shown, own)
        return self.network(inputs), [inputs]

    def _learners_reward(self) -> Reward:
        return NeuralReward(self.network, self.solver.discount, is_signal=True)
