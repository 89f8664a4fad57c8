"""DDPG from demonstrations (Večerík et al., 2017): an off-policy actor-critic whose replay keeps the demonstrations.

Their rewards show the critic what exploration alone would never find. No loss pulls the policy towards the
expert, so it can do better.
"""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from irlkit.algorithms.logged_steps import require_outcomes, rewarded, with_likely_endings
from irlkit.algorithms.reinforcement import DeepRL
from irlkit.algorithms.warm_start import learner_from_demos
from irlkit.data.demos import Demos
from irlkit.envs.task import Task
from irlkit.rl import SOLVERS
from irlkit.rl.collector import Collector
from irlkit.rl.sac import ActorCriticOptions
from irlkit.training.algorithm import FitOptions, Problem
from irlkit.training.selection import SelectionOptions


class DDPGfDOptions(FitOptions, ActorCriticOptions, SelectionOptions):
    steps: NonNegativeInt = 20_000
    """A ceiling on environment steps, all of them counted."""
    solver: Literal["sac", "td3", "ddpg"] = "sac"
    """The actor-critic."""
    demo_share: float = Field(default=0.5, gt=0, lt=1)
    """The share of each batch that is demonstrated."""
    clone: bool = True
    """Start from behaviour cloning."""
    layer_norm: bool = True
    """Normalise the critics' hidden layers, which bounds their values for actions that were never tried."""
    discount: float = Field(default=0.99, ge=0, lt=1)
    """The discount factor γ."""
    n_step: PositiveInt = 5
    """Rewards that are summed before bootstrapping."""
    fine_tuning_rate: float = Field(default=0.2, gt=0)
    """After cloning: the policy's share of the learning rate."""

    def check(self, demos: Demos, task: Task | None) -> None:
        require_outcomes(rewarded(demos.transitions()))


class DDPGfD(DeepRL):
    Options = DDPGfDOptions

    def __init__(self, problem: Problem, options: DDPGfDOptions) -> None:
        assert problem.task
        collector = Collector(problem.task, options.steps, options.seed, options.envs, options.processes)
        solver, learner_options = SOLVERS[options.solver], options.within(options.steps)
        demos = with_likely_endings(problem.transitions)
        replay: dict[str, Any] = {"demos": rewarded(demos), "demo_share": options.demo_share}
        if options.clone:
            learner = learner_from_demos(
                demos, solver, learner_options, options, None, problem.resumes, **replay
            )
        else:
            learner = solver.learner(
                *collector.spaces, learner_options, seed=options.seed, device=options.device, **replay
            )
        super().__init__(collector, learner, None, options, options.keep)
