"""What maxent adds to the paper's method in a table: a selection of features, and the error of estimated dynamics."""

from dataclasses import replace
from typing import cast

import numpy as np

from irlkit.algorithms.likelihood.causal import (
    Choices,
    TabularSolution,
    log_likelihood,
)
from irlkit.algorithms.likelihood.estimation import Estimator, Linear, Optimum
from irlkit.algorithms.likelihood.on_rows import unknown_outcomes_note
from irlkit.algorithms.likelihood.options import Options
from irlkit.algorithms.likelihood.selection import Selection, Selector
from irlkit.algorithms.tabular_problem import TabularProblem
from irlkit.models.feature_sources import build_features
from irlkit.models.features import Features
from irlkit.models.reward_forms import LinearForm

_MAX_PAIRS_TO_SELECT = 100_000
_MAX_GOALS = 30


class TableSelection:
    """Simplifies a dense fit to a few features, if the options ask for that and a few explain the choices as well."""

    def __init__(
        self, estimator: Estimator, tabular: TabularProblem, options: Options, chance: float
    ) -> None:
        self._tabular, self._chance = tabular, chance
        self._selector = _selector(estimator, tabular, options) if _selects(tabular, options) else None
        self.selected: Selection | None = None
        # The penalty of a few selected features would not suit a refit, which starts from all of them.
        self.resolved = {"select": True, "l2": options.l2} if self._selector else {"select": False}

    def select(self, dense: Optimum, choices: Choices, held_out: Choices | None = None) -> Optimum:
        """Return the fit of the selected features, or else the dense one. A second call starts from the first's."""
        if self._selector is None:
            return dense
        self.selected = self._selector.select(dense, choices, held_out, self.selected)
        if self.selected is None:
            return dense
        return _simplified(self._selector, self.selected, choices, self._tabular.features, self._chance)

    def among_all(self, form: LinearForm) -> tuple[TabularProblem, LinearForm]:
        """Return the problem with every feature that the selected reward needs, and that reward over all of them."""
        assert self._selector
        tabular = self._tabular
        if not set(form.names) <= set(tabular.features.names):
            tabular = replace(tabular, features=self._selector.candidates, has_named_features=False)
        return tabular, _minimum_norm(form.among(tabular.features.names), tabular)


def _selects(tabular: TabularProblem, options: Options) -> bool:
    """Whether to select features. A model's own features, and a simulator's smooth ones, are all used."""
    if options.select is not None:
        return options.select
    mdp = tabular.mdp
    is_default = mdp.features is None and (mdp.grid is None or tabular.model.estimate is not None)
    return options.selects and is_default and mdp.available.size <= _MAX_PAIRS_TO_SELECT


def _selector(estimator: Estimator, tabular: TabularProblem, options: Options) -> Selector:
    """Set up the selection of features, scaled so that terminal and per-step rewards are comparable.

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
    # A lone terminal state is the same as a cost for each step, which is easier to read.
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


def _simplified(
    selector: Selector, selection: Selection, choices: Choices, original: Features, chance: float
) -> Optimum:
    """Fit the selected features, or ones that do not read the action, if those do about as well."""
    names, indices = selector.candidates.names, selection.indices

    def fitted(indices: np.ndarray, nearby: Optimum | None = None) -> tuple[Optimum, float]:
        family = Linear(selector.candidates.subset(indices))
        optimum = selector.estimator.fit(family, choices, None, selector.l2, nearby)
        return optimum, log_likelihood(optimum.solution, choices) - chance * choices.counts.sum()

    optimum, gain = fitted(indices, selection.optimum)
    # Small errors in estimated dynamics look like a taste for some action, so one must explain a fair share.
    if (
        0 < (is_original := indices < len(original)).sum() < len(indices)
        and (plain := fitted(indices[is_original]))[1] > 0.98 * gain
    ):
        return plain[0]
    # A cost that builds up with a column is nearly the same as a bonus, by that column, for the action that resets it.
    stems = [names[k] if k < len(original) else names[k].rpartition(": ")[0] for k in indices]
    without_actions = np.unique(
        [names.index(stem) if stem in names else k for k, stem in zip(indices, stems, strict=True)]
    )
    if set(without_actions) != set(indices) and (plain := fitted(without_actions))[1] > gain - 2:
        return plain[0]
    return optimum


def _minimum_norm(form: LinearForm, tabular: TabularProblem) -> LinearForm:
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
    """Return the covariance that estimated dynamics add to the gradient, or None if the dynamics are known."""
    estimate = tabular.model.estimate
    if estimate is None or not estimate.actions or optimum.derivatives is None or not tabular.discount:
        return None
    if not len(optimum.parameters):
        return None
    assert isinstance(optimum.family, Linear)
    return estimate.covariance(
        cast(TabularSolution, optimum.solution).sensitivities(choices, optimum.family.scaled)
    )


def notes_on_unknown_outcomes(tabular: TabularProblem) -> list[str]:
    """Name the actions whose outcomes the logs leave largely unknown."""
    if tabular.model.estimate is None or not tabular.discount:
        return []
    guessed = [
        model.uncertainty * model.prior_share[tabular.steps.state].mean() > 0.25
        for model in tabular.model.estimate.actions
    ]
    return [unknown_outcomes_note(tabular.mdp.action_labels[guessed])] if any(guessed) else []
