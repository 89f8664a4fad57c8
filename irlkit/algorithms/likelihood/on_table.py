"""maxent in a table: fit without the held-out episodes, to choose the penalty and the features, and then with all."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from irlkit.algorithms.likelihood.causal import (
    ChoiceModel,
    Choices,
    Discounted,
    FiniteHorizon,
    TabularSolution,
    WithKnownReward,
    log_likelihood,
)
from irlkit.algorithms.likelihood.estimation import Estimator, Linear, Neural, Optimum, per_step
from irlkit.algorithms.likelihood.on_rows import untold_note
from irlkit.algorithms.likelihood.paths import Paths
from irlkit.algorithms.likelihood.selection import Selection, Selector
from irlkit.algorithms.likelihood.trips import PILOT_DESTINATIONS, TripEstimator
from irlkit.algorithms.likelihood.weighting import sampling_weights, split_fixed
from irlkit.algorithms.tabular_problem import TabularProblem, require_discounting
from irlkit.errors import IrlkitError
from irlkit.models.feature_sources import build_features
from irlkit.models.features import Features
from irlkit.models.reward_forms import LinearForm
from irlkit.progress import Advance
from irlkit.tabular.indexed import destinations
from irlkit.tabular.reward import TabularReward
from irlkit.training.algorithm import Result

if TYPE_CHECKING:
    from irlkit.algorithms.maxent import Options

_MAX_PAIRS_TO_SELECT = 100_000
_MAX_GOALS = 30


def fit_on_table(
    tabular: TabularProblem, options: "Options", rng: np.random.Generator, advance: Advance
) -> Result:
    mdp, steps = tabular.mdp, tabular.steps
    model, context = choice_model(tabular, options)
    weights = sampling_weights(options.sampling_weights, steps.view)
    choices = Choices.tally(context, steps.state, steps.action, steps.view.episode, weights)
    chance = -float(np.average(np.log(mdp.available.sum(1)[steps.state]), weights=weights))
    if chance == 0:
        raise IrlkitError(
            "The expert never had a choice: each visited state has one action. No reward follows from that."
        )
    features = tabular.features
    if options.fixed:
        free, fixed = split_fixed(features.names, options.fixed)
        model, features = WithKnownReward(model, features.reward(fixed)), features.subset(free)
    family = Neural(features, options.hidden, rng) if options.hidden else Linear(features)
    splits = options.holdout and choices.episodes > 1
    training, held_out = choices.split(options.holdout, rng) if splits else (choices, None)
    estimator = Estimator(model, options.max_iterations, advance)
    if options.model == "paths" and len(np.unique(context)) > 3 * PILOT_DESTINATIONS:
        estimator = TripEstimator(model, options.max_iterations, advance, whole=choices)
    selects = _selects(tabular, options)
    selector = _selector(estimator, tabular, options) if selects else None

    def simplified(
        dense: Optimum, choices: Choices, held_out: Choices | None, earlier: Selection | None
    ) -> tuple[Optimum, Selection | None]:
        if not (selector and (selection := selector.simplest(dense, choices, held_out, earlier))):
            return dense, None
        return _plainest(selector, selection, choices, tabular.features, chance), selection

    dense = estimator.fit(family, training, held_out, options.l2)
    optimum, selection = simplified(dense, training, held_out, None)
    scores: dict[str, Any] = {"log_likelihood_of_chance": chance}
    if held_out:
        scores["held_out_log_likelihood"] = per_step(optimum.solution, held_out)
        estimator.stage = "final"
        optimum, selection = simplified(estimator.refit(dense, choices), choices, None, selection)

    form, diagnostics = estimator.conclude(optimum, choices, dynamics_covariance(tabular, optimum, choices))
    if selector and selection:
        assert isinstance(form, LinearForm)
        scores["selected"] = form.names
        if not set(form.names) <= set(tabular.features.names):
            tabular = replace(tabular, features=selector.candidates, has_named_features=False)
        form = _levelled(form.among(tabular.features.names), tabular)
    if options.fixed:
        assert isinstance(form, LinearForm)
        form = form.among(tabular.features.names, options.fixed)
    diagnostics["notes"] += _notes_on_guesses(tabular)
    visits, starts = np.bincount(steps.state, weights, mdp.n_states), tabular.initial
    if weights is not None and mdp.initial is None:
        starts = np.bincount(
            steps.state, weights * (np.diff(steps.view.episode, prepend=-1) > 0), mdp.n_states
        )
    policy = cast(TabularSolution, optimum.solution).policy(tabular.index)
    reward = TabularReward.over(tabular.features, tabular.index, form)
    result = tabular.result(policy, reward, estimator.metrics, diagnostics | scores)
    result = replace(result, model=result.model and replace(result.model, visits=visits, starts=starts))
    # The penalty of a few selected features would not suit a refit, which starts from all of them.
    return replace(
        result, resolved=result.resolved | {"select": selects} | ({"l2": options.l2} if selects else {})
    )


def choice_model(tabular: TabularProblem, options: "Options") -> tuple[ChoiceModel, np.ndarray]:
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


def _selects(tabular: TabularProblem, options: "Options") -> bool:
    """Whether to select features. A model's own features, and a simulator's smooth ones, are all used."""
    if options.select is not None:
        return options.select
    mdp = tabular.mdp
    is_default = mdp.features is None and (mdp.grid is None or tabular.model.estimate is not None)
    return options.selects and is_default and mdp.available.size <= _MAX_PAIRS_TO_SELECT


def _selector(estimator: Estimator, tabular: TabularProblem, options: "Options") -> Selector:
    """Set up the selection of features, with terminal and lasting rewards on an equal footing.

    In logs with no features, the actions and the columns are candidates too.
    """
    if options.features is None and tabular.model.estimate and not options.per_action:
        schema = tabular.steps.view.demos.schema
        is_text = tabular.mdp.states is not None and tabular.mdp.states.dtype.kind == "U"
        source = "action" if is_text else "action+columns+columns:action"
        more = build_features(source, tabular.mdp, tuple(schema.observation_columns))
        tabular = replace(tabular, features=Features.concatenate([tabular.features, more]))
    mdp, names = tabular.mdp, tabular.features.names
    arrivals = mdp.inflow(tabular.counts)[mdp.terminal]
    # A lone terminal state is the same as a cost for each step, which is the plainer way to put it.
    ends = mdp.terminal[np.argsort(-arrivals)[: _MAX_GOALS * (len(arrivals) > 1)]]
    goals = [
        names.index(name)
        for name in ["step", *(f"state {mdp.state_name(end)}" for end in ends)]
        if name in names
    ]

    def covariance_of(selection: Selection, choices: Choices) -> np.ndarray | None:
        return dynamics_covariance(tabular, selection.optimum, choices)

    return Selector(
        estimator,
        replace(tabular.features, units=tabular.units),
        options.l2,
        covariance_of,
        goals=tuple(goals),
    )


def _plainest(
    selector: Selector, selection: Selection, choices: Choices, own: Features, chance: float
) -> Optimum:
    """Fit the selected features, or plainer ones that do about as well."""
    names, indices = selector.candidates.names, selection.indices

    def fitted(indices: np.ndarray, nearby: Optimum | None = None) -> tuple[Optimum, float]:
        family = Linear(selector.candidates.subset(indices))
        optimum = selector.estimator.fit(family, choices, None, selector.l2, nearby)
        return optimum, log_likelihood(optimum.solution, choices) - chance * choices.counts.sum()

    optimum, gain = fitted(indices, selection.optimum)
    # Small errors in estimated dynamics look like a taste for some action, so one must explain a fair share.
    if (
        0 < (is_own := indices < len(own)).sum() < len(indices)
        and (plain := fitted(indices[is_own]))[1] > 0.98 * gain
    ):
        return plain[0]
    # A cost that builds up with a column is nearly the same as a bonus, by that column, for the action that resets it.
    stems = [names[k] if k < len(own) else names[k].rpartition(": ")[0] for k in indices]
    lasting = np.unique(
        [names.index(stem) if stem in names else k for k, stem in zip(indices, stems, strict=True)]
    )
    if set(lasting) != set(indices) and (plain := fitted(lasting))[1] > gain - 2:
        return plain[0]
    return optimum


def _levelled(form: LinearForm, tabular: TabularProblem) -> LinearForm:
    """Take the smallest among equivalent rewards, where a selected `step` trades off against terminal states.

    Adding c to every step and c / (1 − γ) to every ending alters no choice.
    """
    mdp, position = tabular.mdp, {name: k for k, name in enumerate(form.names)}
    names = ["step", *(f"state {mdp.state_name(state)}" for state in mdp.terminal)]
    if tabular.discount == 1 or len(names) == 1 or not set(names) <= position.keys():
        return form
    step, *ends = (position[name] for name in names)
    if not form.weights[step]:
        return form
    direction = np.zeros(len(form.names))
    direction[step], direction[ends] = 1, 1 / (1 - tabular.discount)
    change, reward = (tabular.features.matrix @ each for each in (direction, form.weights))
    shift = direction * (change @ reward) / (change @ change)
    errors = {kind: np.where(direction, np.nan, values) for kind, values in form.std_errors.items()}
    null_space = None if form.null_space is None else np.vstack([form.null_space, direction])
    return replace(form, weights=form.weights - shift, std_errors=errors, null_space=null_space)


def dynamics_covariance(tabular: TabularProblem, optimum: Optimum, choices: Choices) -> np.ndarray | None:
    estimate = tabular.model.estimate
    if estimate is None or not estimate.actions or optimum.derivatives is None or not tabular.discount:
        return None
    if not len(optimum.parameters):
        return None
    assert isinstance(optimum.family, Linear)
    return estimate.covariance(
        cast(TabularSolution, optimum.solution).sensitivities(choices, optimum.family.scaled)
    )


def _notes_on_guesses(tabular: TabularProblem) -> list[str]:
    if tabular.model.estimate is None or not tabular.discount:
        return []
    guessed = [
        model.doubt * model.prior_share[tabular.steps.state].mean() > 0.25
        for model in tabular.model.estimate.actions
    ]
    return [untold_note(tabular.mdp.action_labels[guessed])] if any(guessed) else []
