"""Generative adversarial imitation (Ho and Ermon, 2016): reward the policy for passing as the expert.

With D = P(expert | s, a), the reward is log D − log(1 − D). The paper's −log(1 − D) is flat where the policy is
far from the expert, and always positive, so it favours surviving. Also beyond the paper: a cloned start, an
absorbing state, a gradient penalty, and returning the policy that is nearest to the demonstrations.

D measures how this policy differs from the expert just now, so it is saved as a training signal. For a reward
that can be used elsewhere, see airl.
"""

from dataclasses import replace

from torch import Tensor

from irlkit.algorithms.discriminator import AdversarialOptions, Discriminator, input_grads
from irlkit.algorithms.imitation import ImitationSetup
from irlkit.rl.collector import Collector
from irlkit.rl.learner import Learner
from irlkit.training.algorithm import Algorithm, Metrics, Problem, Result


def gradient_penalty(logits: Tensor, inputs: Tensor) -> Tensor:
    """The mean of (∂ logit / ∂ input)².

    It is a mean over the inputs too, so that few inputs are each held smoother. Otherwise the policy would be
    rewarded for lingering on the demonstrated path.
    """
    return input_grads(logits, inputs).square().mean()


class GAIL(Algorithm):
    Options = AdversarialOptions
    learner: Learner
    collector: Collector

    def __init__(self, problem: Problem, options: AdversarialOptions) -> None:
        super().__init__(options)
        self.setup = ImitationSetup(problem, options)
        self.collector = self.setup.collector
        self.discriminator = D = Discriminator(self.setup, options, is_signal=True)
        self.learner = self.setup.learner(D.reward, warm_start=True, **D.replay)
        self.selection = self.setup.selection(self.learner)

    def step(self) -> Metrics:
        D, metrics = self.discriminator, {}
        rollout = self.collector.collect(self.learner, self.learner.options.steps_per_rollout)
        if updates := D.add(rollout):
            for _ in range(updates):
                _, inputs = D.sample()
                logits = D.network(inputs)
                metrics = D.update(logits, gradient_penalty(logits, inputs))
            D.update_absorbing_state()
        return self.learner.update(rollout, self.collector.progress, D.reward) | metrics

    def result(self) -> Result:
        result = self.setup.completed(super().result())
        diagnostics = result.diagnostics | {"reward": "a training signal, not a recovered reward"}
        return replace(result, reward=self.discriminator.reward.snapshot(), diagnostics=diagnostics)
