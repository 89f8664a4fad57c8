"""Soft Q imitation learning (Reddy et al., 2020): the expert's steps earn 1 and the policy's 0.

It is the baseline with no discriminator, and half of each batch is the expert's. A demonstrated termination leads
to an absorbing state, which goes on earning 1. With discrete actions the solver is dqn, whose maximum is hard where
the paper's is soft.
"""

from dataclasses import replace

import numpy as np
from gymnasium.spaces import Discrete, Space

from irlkit.algorithms.imitation import ImitationOptions, ImitationSetup
from irlkit.data.demos import Demos
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError
from irlkit.rl import SOLVERS, DeepSolverName, SolverSpec
from irlkit.rl.collector import Collector
from irlkit.rl.learner import Learner, LearnerOptions
from irlkit.training.algorithm import Algorithm, Metrics, Problem, Result


class SQILOptions(ImitationOptions):
    solver: DeepSolverName | None = None
    """An off-policy solver. By default dqn for a discrete action, else sac."""
    clone: bool = False
    """Start from behaviour cloning."""

    def check(self, demos: Demos, task: Task | None) -> None:
        super().check(demos, task)
        if not demos.transitions().with_known_outcome():
            raise IrlkitError(
                "sqil needs steps whose next observation is known, and there are none. Use gail."
            )

    def solver_for(self, action_space: Space) -> SolverSpec:
        solver = SOLVERS[self.solver or ("dqn" if isinstance(action_space, Discrete) else "sac")]
        if solver.family != "off-policy":
            raise IrlkitError(
                f"sqil replays the demonstrations, which {solver.name} cannot do. Use dqn or sac."
            )
        if not self.solver and not solver.actions.allows(action_space):
            raise IrlkitError(
                f"sqil needs one discrete action, or continuous ones with bounds, not {action_space}. Use gail."
            )
        solver.check_actions(action_space)
        return solver

    def learner_options(self, solver: SolverSpec) -> LearnerOptions:
        """Priorities would upset the half-and-half batches, so they are off unless asked for."""
        options = super().learner_options(solver)
        if hasattr(options, "prioritised") and "prioritised" not in self.solver_options:
            return options.model_copy(update={"prioritised": False})
        return options


class SQIL(Algorithm):
    Options = SQILOptions
    learner: Learner
    collector: Collector

    def __init__(self, problem: Problem, options: SQILOptions) -> None:
        super().__init__(options)
        self.setup = ImitationSetup(problem, options)
        self.collector = self.setup.collector
        demos, discount = self.setup.expert.demos, self.setup.learner_options.discount
        rewards = 1 + demos.transitions().terminated * discount / (1 - discount)
        expert = replace(
            self.setup.expert, demos=replace(demos, columns={**demos.columns, "rewards": rewards})
        )
        self.learner = self.setup.learner(None, warm_start=True, demos=expert, demo_share=0.5)
        self.selection = self.setup.selection(self.learner)

    def step(self) -> Metrics:
        rollout = self.collector.collect(self.learner, self.learner.options.steps_per_rollout)
        return self.learner.update(replace(rollout, rewards=np.zeros(len(rollout))), self.collector.progress)

    def result(self) -> Result:
        return self.setup.completed(super().result())
