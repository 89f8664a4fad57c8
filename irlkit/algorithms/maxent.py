"""Maximum-entropy inverse RL: the reward under which the demonstrated actions are likeliest.

    maximise  Σ log π_θ(a | s) − l2 · ‖θ‖² / 2,   where π_θ is soft-optimal for the reward r_θ.

The papers match feature counts over a fixed horizon. That is the same thing for whole episodes of equal
length in a deterministic world, and is biased otherwise; the likelihood is right however episodes end.
It is also Rust's (1987) estimator, which is where the standard errors come from.

Three files hold the method, in this order:

1. `fit_on_table` here counts the demonstrated choices, and calls the optimiser.
2. likelihood/estimation.py has the loop, `newton`: plan for r_θ, take the gradient, and update θ.
3. likelihood/causal.py has the log-likelihood, the expected visits and the gradient.

The other files in likelihood/ are variants and additions, among which `fit` chooses.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from irlkit.algorithms.likelihood.causal import (
    ChoiceModel,
    Choices,
    Discounted,
    FiniteHorizon,
    TabularSolution,
    WithKnownReward,
)
from irlkit.algorithms.likelihood.discount import with_checked_discount, with_estimated_discount
from irlkit.algorithms.likelihood.estimation import Estimator, Linear, Neural, per_step
from irlkit.algorithms.likelihood.on_controls import fit_on_controls
from irlkit.algorithms.likelihood.on_rows import fit_on_rows
from irlkit.algorithms.likelihood.on_table import (
    TableSelection,
    dynamics_covariance,
    notes_on_unknown_outcomes,
)
from irlkit.algorithms.likelihood.options import Options, choose_rows
from irlkit.algorithms.likelihood.paths import Paths
from irlkit.algorithms.likelihood.trips import PILOT_DESTINATIONS, TripEstimator
from irlkit.algorithms.likelihood.type_fits import row_fitter, table_fitter
from irlkit.algorithms.likelihood.types import fit_types
from irlkit.algorithms.likelihood.weighting import is_column, sampling_weights, split_fixed
from irlkit.algorithms.likelihood.with_attributes import has_attributes, with_attributes
from irlkit.algorithms.model_sources import default_discount
from irlkit.algorithms.needs import has_continuous_actions
from irlkit.algorithms.tabular_problem import (
    POLYNOMIAL_NOTE,
    TabularProblem,
    require_discounting,
    tabular_problem,
)
from irlkit.errors import IrlkitError
from irlkit.models.reward_forms import LinearForm
from irlkit.progress import Advance, progress_bar
from irlkit.tabular.indexed import destinations
from irlkit.tabular.reward import TabularReward
from irlkit.training.algorithm import Problem, Result


def fit_on_table(
    tabular: TabularProblem, options: Options, rng: np.random.Generator, advance: Advance
) -> Result:
    """Fit without the held-out episodes, to choose the penalty and the features, and then with all."""
    steps, features = tabular.steps, tabular.features
    model, context = choice_model(tabular, options)
    weights = sampling_weights(options.sampling_weights, steps.view)
    choices = Choices.tally(context, steps.state, steps.action, steps.view.episode, weights)
    chance = -float(np.average(np.log(tabular.mdp.available.sum(1)[steps.state]), weights=weights))
    if chance == 0:
        raise IrlkitError(
            "The expert never had a choice: each visited state has one action. No reward can be estimated."
        )
    if options.fixed:
        free, fixed = split_fixed(features.names, options.fixed)
        model, features = WithKnownReward(model, features.reward(fixed)), features.subset(free)
    family = Neural(features, options.hidden, rng) if options.hidden else Linear(features)
    splits = options.holdout and choices.episodes > 1
    training, held_out = choices.split(options.holdout, rng) if splits else (choices, None)
    estimator = Estimator(model, options.max_iterations, advance)
    if options.model == "paths" and len(np.unique(context)) > 3 * PILOT_DESTINATIONS:
        estimator = TripEstimator(model, options.max_iterations, advance, all_choices=choices)
    selection = TableSelection(estimator, tabular, options, chance)

    dense = estimator.fit(family, training, held_out, options.l2)
    optimum = selection.select(dense, training, held_out)
    scores = {"log_likelihood_of_chance": chance}
    if held_out:
        scores["held_out_log_likelihood"] = per_step(optimum.solution, held_out)
        estimator.stage = "final"
        optimum = selection.select(estimator.refit(dense, choices), choices)

    form, diagnostics = estimator.conclude(optimum, choices, dynamics_covariance(tabular, optimum, choices))
    diagnostics["notes"] += notes_on_unknown_outcomes(tabular)
    diagnostics |= scores
    if isinstance(form, LinearForm) and selection.selected:
        diagnostics["selected"] = form.names
        tabular, form = selection.among_all(form)
    if isinstance(form, LinearForm) and options.fixed:
        form = form.among(tabular.features.names, options.fixed)
    policy = cast(TabularSolution, optimum.solution).policy(tabular.index)
    reward = TabularReward.over(tabular.features, tabular.index, form)
    result = _with_visits(tabular.result(policy, reward, estimator.metrics, diagnostics), tabular, weights)
    return replace(result, resolved=result.resolved | selection.resolved)


def choice_model(tabular: TabularProblem, options: Options) -> tuple[ChoiceModel, np.ndarray]:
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


def _with_visits(result: Result, tabular: TabularProblem, weights: np.ndarray | None) -> Result:
    """Note in the result's model how often the demonstrations visit each state and start in it, for what-ifs."""
    mdp, steps = tabular.mdp, tabular.steps
    visits, starts = np.bincount(steps.state, weights, mdp.n_states), tabular.initial
    if weights is not None and mdp.initial is None:
        is_first = np.diff(steps.view.episode, prepend=-1) > 0
        starts = np.bincount(steps.state, weights * is_first, mdp.n_states)
    return replace(result, model=result.model and replace(result.model, visits=visits, starts=starts))


def fit(problem: Problem, options: Options) -> Result:
    """Choose the variant that suits the data and the options, and fit it."""
    if has_continuous_actions(problem.demos) and options.mdp is None:
        with progress_bar("Maximising the local likelihood", None) as advance:
            return fit_on_controls(problem, options, advance)
    if options.switching and options.types is None:
        options = options.model_copy(update={"types": "auto"})
    if options.discount is None and (options.horizon or options.model == "paths"):
        options = options.model_copy(update={"discount": 1.0})
    on_rows, reason = choose_rows(options, problem.demos, problem.task)
    with progress_bar("Maximising the likelihood", None) as advance:
        fit_with = _fitter(problem, options, on_rows, advance)
        if options.estimate_discount:
            result = with_estimated_discount(fit_with, options)
        elif options.guesses_discount and problem.task is None:
            result = with_checked_discount(fit_with, options)
        else:
            result = fit_with(options)
    if is_column(options.sampling_weights):
        result.diagnostics["weighted_by_column"] = True
        result.resolved["sampling_weights"] = options.sampling_weights
    about = {"model": result.diagnostics["model"], "why": reason, "discount": result.resolved["discount"]}
    diagnostics = about | result.diagnostics
    if isinstance(options.features, str) and "polynomial" in options.features and on_rows:
        diagnostics["notes"].append(POLYNOMIAL_NOTE)
    if diagnostics["log_likelihood_per_step"] < diagnostics["log_likelihood_of_chance"] - 0.01:
        diagnostics["notes"].append(
            "This reward explains the choices worse than guessing does, so do not rely on it. Where episodes can "
            "end, the features need a constant for each step (add +step); otherwise try other features."
        )
    return replace(result, diagnostics=diagnostics)


def _fitter(
    problem: Problem, options: Options, on_rows: bool, advance: Advance
) -> Callable[[Options], Result]:
    """Set the problem up once, for fits that may differ in their discount."""
    if has_attributes(options, problem.demos):
        return with_attributes(problem, options, partial(_fitter, on_rows=False, advance=advance))
    if on_rows:
        return partial(_fit_rows, problem, advance=advance)
    trips = options.model == "paths"
    tabular = tabular_problem(problem, options, trips=trips, seen_only=trips or options.available == "seen")

    def fit_with(each: Options) -> Result:
        if each.has_types:
            fit_one = partial(fit_on_table, rng=problem.rng, advance=advance)
            fitter, single = table_fitter(tabular, *choice_model(tabular, each), each, fit_one)
            return fit_types(fitter, single, each, problem.rng, advance)
        model = tabular.model if each.discount is None else replace(tabular.model, discount=each.discount)
        return fit_on_table(replace(tabular, model=model), each, problem.rng, advance)

    return fit_with


def _fit_rows(problem: Problem, options: Options, advance: Advance) -> Result:
    discount = default_discount(problem.task) if options.discount is None else options.discount
    if options.has_types:
        return fit_types(*row_fitter(problem, options, discount, advance), options, problem.rng, advance)
    return fit_on_rows(problem, options, discount, advance)
