"""Soft Q imitation learning (Reddy et al., 2020): demonstrated steps pay 1, the learner's 0, in batches half of each.

It is the baseline with no discriminator. A demonstrated termination leads to an absorbing state, which goes on
paying 1. With discrete actions the solver is dqn, whose maximum is hard where the paper's is soft.
"""

from typing import Literal

from gymnasium.spaces import Discrete, Space

from irlkit.algorithms.adversarial.core import Imitation, ImitationOptions, open_learner, with_likely_endings
from irlkit.errors import IrlkitError
from irlkit.models.reward import ConstantReward
from irlkit.rl import SOLVERS
from irlkit.rl.off_policy import OffPolicySolver
from irlkit.training.algorithm import Problem


class Options(ImitationOptions):
    solver: Literal["dqn", "sac", "td3", "ddpg"] | None = None
    """By default dqn for a discrete action, else sac."""
    clone: bool = False
    """Start from behaviour cloning."""

    def _usual_solver(self, actions: Space) -> str:
        if not SOLVERS["sac"].actions.allows(actions) and not isinstance(actions, Discrete):
            raise IrlkitError(
                f"sqil needs one discrete action, or continuous ones with bounds, not {actions}. Use gail."
            )
        return "dqn" if isinstance(actions, Discrete) else "sac"


def fit(problem: Problem, options: Options) -> Imitation:
    problem = with_likely_endings(problem)
    demos, shown = problem.demos, problem.transitions
    shown = shown.with_known_outcome()
    if not len(shown):
        raise IrlkitError("sqil needs steps whose next observation is known, and there are none. Use gail.")
    name = options.solver_for(problem.task)[0].name
    evenly = {"prioritised": False} if name == "dqn" else {}
    options = options.model_copy(update={"solver": name, "solver_options": evenly | options.solver_options})
    imitation = Imitation(*open_learner(problem, options))
    solver = imitation.learner
    assert isinstance(solver, OffPolicySolver)
    solver.demo_share, imitation.reward = (
        0.5,
        ConstantReward(demos.observation_space, demos.action_space, 0.0),
    )
    solver.replay.set_demonstrated_rewards(1 + shown.terminated * solver.discount / (1 - solver.discount))
    return imitation
