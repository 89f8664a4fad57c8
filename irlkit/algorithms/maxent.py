"""Maximum-entropy inverse RL: the reward under which the demonstrated actions are likeliest.

    maximise  Σ log π_θ(a | s) − l2 · ‖θ‖² / 2,   where π_θ is soft-optimal for the reward r_θ.

The papers match feature counts over a fixed horizon. That is the same thing for whole episodes of equal
length in a deterministic world, and is biased otherwise; the likelihood is right however episodes end.
It is also Rust's (1987) estimator, which is where the standard errors come from.
"""

from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from irlkit.algorithms.find_model import ModelOptions
from irlkit.algorithms.likelihood.causal import Discounted, FiniteHorizon
from irlkit.algorithms.likelihood.choices import ChoiceModel, Choices
from irlkit.algorithms.likelihood.estimation import Estimator
from irlkit.algorithms.likelihood.families import Linear, Neural
from irlkit.algorithms.likelihood.paths import Paths
from irlkit.algorithms.tabular_problem import TabularProblem, place, require_discounting
from irlkit.errors import IrlkitError
from irlkit.progress import progress_bar
from irlkit.tabular.index import has_destination
from irlkit.tabular.indexed import states_in
from irlkit.tabular.reward import TabularReward
from irlkit.tabular.routes import successors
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


def fit(problem: Problem, options: Options) -> Result:
    if options.model == "paths" and (options.horizon or options.hidden or options.discount not in (None, 1)):
        raise IrlkitError("The path model is linear and undiscounted, with no horizon.")
    if options.discount is None and (options.horizon or options.model == "paths"):
        options = options.model_copy(update={"discount": 1.0})
    setting = place(problem, options, trips=options.model == "paths")
    model, context = _choice_model(setting, options)
    steps = setting.steps
    choices = Choices.tally(context, steps.state, steps.action, steps.view.episode)
    chance = float(-np.log(setting.mdp.available.sum(1)[steps.state]).mean())
    if chance == 0:
        raise IrlkitError(
            "The expert never had a choice: each visited state has one action. No reward follows from that."
        )

    features = setting.features
    family = Neural(features, options.hidden, problem.rng) if options.hidden else Linear(features)
    with progress_bar("Maximising the likelihood", None) as advance:
        estimator = Estimator(model, family, options.max_iterations, advance)
        form, optimum, diagnostics = estimator.estimate(choices, options.l2, options.holdout, problem.rng)
    reward = TabularReward.over(setting.features, setting.index, form)
    diagnostics["log_likelihood_of_chance"] = chance
    if diagnostics["log_likelihood_per_step"] < chance - 0.01:
        diagnostics["notes"].append(
            "This reward explains the choices worse than guessing does, so do not rely on it. Where episodes can "
            "end, the features need one for being alive (add +step); otherwise try other features."
        )
    return setting.result(optimum.solution.policy(setting.index), reward, estimator.metrics, diagnostics)


def _choice_model(setting: TabularProblem, options: Options) -> tuple[ChoiceModel, np.ndarray]:
    """The model, and the context of each step's choice."""
    time = setting.steps.view.time
    if options.model == "paths":
        destinations = _destinations(setting)
        return Paths(setting.mdp, setting.steps.state, destinations), destinations
    if options.horizon is None:
        return Discounted(setting.mdp, require_discounting(setting).discount), np.zeros_like(time)
    if time.max() >= options.horizon:
        raise IrlkitError(
            f"An episode has {time.max() + 1:,} steps, more than the horizon of {options.horizon:,}."
        )
    return FiniteHorizon(setting.mdp, setting.discount, options.horizon), time


def _destinations(setting: TabularProblem) -> np.ndarray:
    """As observed, or else where each trip's last action leads."""
    view, mdp = setting.steps.view, setting.mdp
    if has_destination(view.demos.observation_space):
        destinations = states_in(setting.index, view, view.obs, "/1")
    else:
        last = setting.last_steps
        destinations = successors(mdp)[last.state, last.done][
            np.searchsorted(last.view.episode, view.episode)
        ]
    if (early := np.flatnonzero(setting.steps.state == destinations)).size:
        raise IrlkitError(
            f"Trip {view.episode[early[0]]} is at its destination, {mdp.state_name(destinations[early[0]])}, "
            "before it ends, which the path model rules out. Split it in two, or drop it with `irlkit filter`."
        )
    return destinations
