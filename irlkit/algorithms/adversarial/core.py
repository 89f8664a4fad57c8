"""The learner: a solver that starts from a clone, and whose policies are judged by their likeness to the expert."""

from dataclasses import replace
from typing import Any

from gymnasium.spaces import Space
from pydantic import NonNegativeInt, PositiveInt

from irlkit.algorithms.fine_tuning import clone, solver_after_cloning
from irlkit.algorithms.reinforcement import Reinforcement
from irlkit.data.demos import Demos
from irlkit.envs.task import Task
from irlkit.errors import warn
from irlkit.models.neural_policy import NeuralPolicy
from irlkit.rl import SOLVERS, DeepSolverName, SolverKind, usual_deep_solver
from irlkit.rl.base import Budget, Setup
from irlkit.rl.neural import NeuralSolver
from irlkit.rl.off_policy import OffPolicySolver
from irlkit.training.algorithm import FitOptions, Problem, Result, SolverChoice
from irlkit.training.selection import TrialOptions
from irlkit.training.trajectory_distance import LikenessTrials

# The reward keeps moving, so the step size does not fall to nothing.
_FOR_ALL = {"final_rate": 0.5}
_SOLVER_DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": {"activation": "relu", "fine_tuning_rate": 0.7, "exploration": 0.2},
    **{
        name: {
            "learning_rate": 1e-3,
            "fine_tuning_rate": 0.7,
            "steps_per_update": 2,
            "hidden": (128, 128),
            "discount": 0.97,
        }
        for name in ("sac", "td3", "ddpg")
    },
}
_DEMO_SHARE = 0.25
"""Of an off-policy solver's batches. The expert's steps show the critic where the reward is."""
_STEPS = {"on-policy": 1_000_000, "off-policy": 150_000}
_PATIENCE = {"on-policy": 200_000, "off-policy": 60_000}


class ImitationOptions(FitOptions, SolverChoice, TrialOptions):
    solver: DeepSolverName | None = None
    """By default ppo, which takes the least time. sac, td3 and dqn take the fewest steps."""
    steps: NonNegativeInt | None = None
    """A ceiling on environment steps, all of them counted. By default a million, or 150,000 off-policy."""
    clone: bool = True
    """Start from behaviour cloning, where the demonstrations have actions."""
    patience: PositiveInt | None = None
    """Stop after this many steps without progress, or fewer once near: by default 200,000, or 60,000 off-policy."""

    def check(self, demos: Demos, task: Task | None) -> None:
        self.solver_for(task)

    def solver_for(self, task: Task | None) -> tuple[SolverKind, Any]:
        """And its options."""
        assert task is not None
        with task.make() as env:
            actions = env.action_space
        kind = SOLVERS[self.solver or self._usual_solver(actions)]
        kind.check_actions(actions)
        return kind, kind.implementation.Options.checked(
            _FOR_ALL | _SOLVER_DEFAULTS.get(kind.name, {}) | self.solver_options
        )

    def _usual_solver(self, actions: Space) -> str:
        return usual_deep_solver(actions)


class Imitation(Reinforcement):
    def __init__(self, kind: SolverKind, learner: NeuralSolver, trials: LikenessTrials) -> None:
        super().__init__(learner, None, trials)
        self._kind, self.learner = kind, learner

    def result(self) -> Result:
        return replace(super().result(), resolved={"solver": self._kind.name, "steps": self.budget.total})


def with_likely_endings(problem: Problem) -> Problem:
    """A log without flags does not say why its episodes stop, and here that decides whether ending is good."""
    table = problem.demos.table.copy()
    unknown = ~(table["terminated"] | table["truncated"] | table["partial"])
    if not unknown.any():
        return problem
    if terminated := len(set(table["length"][unknown])) > 1:
        table["terminated"] |= unknown
    reading = (
        "differ in length, so they are taken to have terminated"
        if terminated
        else "are taken to have been cut off"
    )
    warn(
        f"{unknown.sum():,} episode(s) have no mark of how they ended. They {reading}. "
        "To say, import with --terminated or --truncated."
    )
    demos = replace(problem.demos, table=table)
    return replace(problem, demos=demos, transitions=replace(problem.transitions, demos=demos))


def open_learner(
    problem: Problem,
    options: ImitationOptions,
    *,
    starts_cold: bool = False,
) -> tuple[SolverKind, NeuralSolver, LikenessTrials]:
    """If it `starts_cold`, the clone is only its rival."""
    assert problem.task is not None
    kind, settings = options.solver_for(problem.task)
    budget = Budget(_STEPS[kind.family] if options.steps is None else options.steps)
    shown = problem.transitions
    replayed = shown.with_known_outcome() if problem.demos.has_actions else None
    setup = Setup(problem.task, budget, options.seed, options.device, resumes=problem.resumes, demos=replayed)
    clones = options.clone and problem.demos.has_actions
    solver = (
        solver_after_cloning(shown, kind, setup, settings)
        if clones and not starts_cold
        else kind.implementation(setup, settings)
    )
    if isinstance(solver, OffPolicySolver) and replayed:
        solver.demo_share = _DEMO_SHARE
    trials = LikenessTrials(setup, solver, shown, options, options.patience or _PATIENCE[kind.family])
    if clones and starts_cold and trials.seeds:
        trials.rival = NeuralPolicy(clone(shown, setup, settings, "plain"))
    return kind, solver, trials
