"""The methods, one file each, and the catalogue that describes them without importing them."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from irlkit.algorithms import needs
from irlkit.algorithms.needs import Need
from irlkit.data.demos import Demos
from irlkit.errors import unknown
from irlkit.training.algorithm import Algorithm, FitOptions, Problem, Result


@dataclass(frozen=True)
class AlgorithmSpec:
    name: str
    """Also its module, which defines `Options` and `fit`."""
    summary: str
    requires: tuple[Need, ...] = ()

    @property
    def options(self) -> type[FitOptions]:
        return self._module.Options

    def fit(self, problem: Problem, options: FitOptions) -> Result | Algorithm:
        return self._module.fit(problem, options)

    def lacks(self, demos: Demos, given: set[str]) -> list[str]:
        """What is missing, if the options named in `given` are supplied."""
        return [lack for need in self.requires if (lack := need(demos, given))]

    @property
    def _module(self) -> Any:
        return import_module(f"{__name__}.{self.name}")


ALGORITHMS = {
    algorithm.name: algorithm
    for algorithm in (
        AlgorithmSpec(
            "bc", "Behaviour cloning: a policy by supervised learning, with no simulator.", (needs.actions,)
        ),
        AlgorithmSpec(
            "maxent", "Maximum entropy: the likeliest reward, with standard errors.", (needs.a_model,)
        ),
        AlgorithmSpec(
            "lp",
            "Ng and Russell: the reward that makes the expert clearly optimal.",
            (needs.a_model_or_a_simulator,),
        ),
        AlgorithmSpec(
            "apprenticeship",
            "Abbeel and Ng: a policy with the expert's feature counts.",
            (needs.a_model_or_a_simulator,),
        ),
        AlgorithmSpec(
            "dagger",
            "DAgger: cloning, with an expert to ask wherever the learner goes.",
            (needs.actions, needs.a_simulator, needs.an_expert),
        ),
        AlgorithmSpec(
            "gail",
            "Adversarial imitation: a policy from few demonstrations, by practice.",
            (needs.a_simulator,),
        ),
        AlgorithmSpec(
            "airl", "Adversarial inverse RL: a neural reward to train on afresh.", (needs.a_simulator,)
        ),
        AlgorithmSpec(
            "sqil",
            "Soft Q imitation: the baseline with no discriminator.",
            (needs.actions, needs.a_simulator),
        ),
        AlgorithmSpec(
            "dqfd",
            "Deep Q-learning from demonstrations: start at the expert, then do better.",
            (needs.actions, needs.one_discrete_action, needs.rewards, needs.a_simulator),
        ),
    )
}


def find_algorithm(name: str) -> AlgorithmSpec:
    if name not in ALGORITHMS:
        raise unknown("algorithm", name, ALGORITHMS)
    return ALGORITHMS[name]
