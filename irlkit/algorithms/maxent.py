"""Maximum-entropy inverse RL: the reward under which the demonstrated actions are likeliest.

    maximise  Σ log π_θ(a | s) − l2 · ‖θ‖² / 2,   where π_θ is soft-optimal for the reward r_θ.

The papers match feature counts over a fixed horizon. That is the same thing for whole episodes of equal
length in a deterministic world, and is biased otherwise; the likelihood is right however episodes end.
It is also Rust's (1987) estimator, which is where the standard errors come from.

likelihood/causal.py has the log-likelihood and its derivatives, and likelihood/estimation.py the optimiser.
"""

from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from irlkit.algorithms.likelihood.causal import ChoiceModel, Choices, Discounted, FiniteHorizon
from irlkit.algorithms.likelihood.estimation import Estimator, Linear, Neural
from irlkit.algorithms.likelihood.paths import Paths
from irlkit.algorithms.tabular_problem import (
    PAIRS_NEED_PATHS,
    ModelOptions,
    TabularProblem,
    require_discounting,
    tabular_problem,
)
from irlkit.data.demos import Demos
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError
from irlkit.progress import progress_bar
from irlkit.tabular.index import has_destination
from irlkit.tabular.indexed import destinations
from irlkit.tabular.reward import TabularReward
from irlkit.training.algorithm import Problem, Result


class Options(ModelOptions):
    model: Literal["causal", "paths"] = "causal"
    """causal suits any dynamics. paths is for trips through a graph, each with its own destination."""
    horizon: PositiveInt | None = None
    """For an expert who knows that episodes stop after this many steps. The discount is then 1 by default."""
    hidden: tuple[PositiveInt, ...] = ()
    """Widths of hidden layers, for a neural reward, like 32 32. By default the reward is linear."""
    l2: NonNegativeFloat | None = None
    """The penalty on weights, each times its feature's range. By default 0 for a few features that the
    data pin down, and otherwise chosen from the data."""
    holdout: float = Field(default=0.2, ge=0, lt=1)
    """The share of episodes held out to judge the fit. The final weights use them all."""
    max_iterations: PositiveInt | None = None
    """A ceiling on each optimisation: by default 100 Newton steps, or 1,000 of L-BFGS for many parameters."""

    def check(self, demos: Demos, task: Task | None) -> None:
        if self.model == "paths" and (self.horizon or self.hidden or self.discount not in (None, 1)):
            raise IrlkitError("The path model is linear and undiscounted, with no horizon.")
        if self.model != "paths" and has_destination(demos.observation_space):
            raise IrlkitError(PAIRS_NEED_PATHS)
        if self.model == "causal" and self.discount == 1 and not self.horizon:
            raise IrlkitError("Without --horizon, maxent needs a discount below 1.")
        super().check(demos, task)


def fit(problem: Problem, options: Options) -> Result:
    if options.discount is None and (options.horizon or options.model == "paths"):
        options = options.model_copy(update={"discount": 1.0})
    tabular = tabular_problem(problem, options, trips=options.model == "paths")
    model, context = _choice_model(tabular, options)
    steps = tabular.steps
    choices = Choices.tally(context, steps.state, steps.action, steps.view.episode)
    chance = float(-np.log(tabular.mdp.available.sum(1)[steps.state]).mean())
    if chance == 0:
        raise IrlkitError(
            "The expert never had a choice: each visited state has one action. No reward follows from that."
        )

    features = tabular.features
    family = Neural(features, options.hidden, problem.rng) if options.hidden else Linear(features)
    with progress_bar("Maximising the likelihood", None) as advance:
        estimator = Estimator(model, family, options.max_iterations, advance)
        form, optimum, diagnostics = estimator.estimate(choices, options.l2, options.holdout, problem.rng)
    reward = TabularReward.over(tabular.features, tabular.index, form)
    diagnostics["log_likelihood_of_chance"] = chance
    if diagnostics["log_likelihood_per_step"] < chance - 0.01:
        diagnostics["notes"].append(
            "This reward explains the choices worse than guessing does, so do not rely on it. Where episodes can "
            "end, the features need one for being alive (add +step); otherwise try other features."
        )
    return tabular.result(optimum.solution.policy(tabular.index), reward, estimator.metrics, diagnostics)


def _choice_model(tabular: TabularProblem, options: Options) -> tuple[ChoiceModel, np.ndarray]:
    """Return the model of choice, and each step's context in it: its destination, its time, or 0."""
    mdp, steps = tabular.mdp, tabular.steps
    if options.model == "paths":
        targets = destinations(steps, mdp, tabular.index)
        if (early := np.flatnonzero(steps.state == targets)).size:
            raise IrlkitError(
                f"Trip {steps.view.episode[early[0]]} is at its destination, {mdp.state_name(targets[early[0]])}, "
                "before it ends, which the path model rules out. Split it in two, or drop it with `irlkit filter`."
            )
        return Paths(mdp, steps.state, targets), targets
    if options.horizon:
        # Only the model tells which steps are choices, so `check` cannot count them.
        if (longest := steps.view.time.max() + 1) > options.horizon:
            raise IrlkitError(
                f"An episode has {longest:,} steps, more than the horizon of {options.horizon:,}."
            )
        return FiniteHorizon(mdp, tabular.discount, options.horizon), steps.view.time
    return Discounted(mdp, require_discounting(tabular).discount), np.zeros_like(steps.state)
