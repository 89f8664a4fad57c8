"""Generative adversarial imitation (Ho and Ermon, 2016): pay the learner for passing as the expert.

With D = P(expert | s, a), the pay is log D − log(1 − D). The paper's −log(1 − D) is flat where the learner is
far from the expert, and always positive, so it favours surviving. Also beyond the paper: a cloned start, an
absorbing state, a gradient penalty, and returning the policy that is most like the demonstrations. Without
actions, D reads (s, s′).

D measures how the learner differs from the expert just now, so it is saved as a training signal. For a reward
that can be used elsewhere, see airl.
"""

from torch import Tensor

from irlkit.algorithms.adversarial.discriminator import Adversarial, AdversarialOptions
from irlkit.data.batch import Batch
from irlkit.models.reward import Reads
from irlkit.training.algorithm import Problem


class Options(AdversarialOptions):
    reads: Reads | None = None
    """What the discriminator sees. By default s,a; or s,s' where there are no actions."""


def fit(problem: Problem, options: Options) -> "Gail":
    return Gail(problem, options, options.reads or ("s,a" if problem.demos.has_actions else "s,s'"))


class Gail(Adversarial):
    is_signal = True

    def _logits(self, steps: Batch, inputs: Tensor) -> Tensor:
        return self.network(inputs)
