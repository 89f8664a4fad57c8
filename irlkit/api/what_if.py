"""what_if: what a fitted reward predicts in a changed world, beside the baseline."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from irlkit.algorithms.likelihood.weighting import sampling_weights
from irlkit.api.replan import features_in, given_model, reward_with_features
from irlkit.data.demos import Demos
from irlkit.data.spaces import Label
from irlkit.data.store import as_demos
from irlkit.envs.mdp import TabularMDP
from irlkit.errors import IrlkitError, listing, spell_options, unknown, warn
from irlkit.files import PathLike
from irlkit.models.expressions import Expression
from irlkit.models.feature_sources import own_features
from irlkit.models.features import Features
from irlkit.models.formulas import split_sum
from irlkit.models.reward_forms import Form, LinearForm
from irlkit.rows.dynamics import LoggedDynamics
from irlkit.rows.inputs import action_labels
from irlkit.rows.logs import Rows
from irlkit.rows.reward import AnchoredReward, LinearRowReward, RowReward
from irlkit.runs.attributes import in_one_table
from irlkit.runs.contents import features_of
from irlkit.runs.probabilities import in_spaces_of
from irlkit.runs.run import Run, as_run
from irlkit.scenarios.changes import changed_features, closed
from irlkit.scenarios.in_model import (
    RouteWorld,
    TableWorld,
    read_trips,
    reindex_counts,
    shared_among_groups,
    state_labels,
    trips_between,
)
from irlkit.scenarios.on_rows import ChangedReward, JackknifedWorld, RowWorld
from irlkit.scenarios.outcomes import Contrast, WhatIf, World, along, compare, jackknife_groups
from irlkit.tabular.attributes import AttributeReward
from irlkit.tabular.estimate import estimate_mdp
from irlkit.tabular.indexed import IndexedTransitions, destinations
from irlkit.tabular.reward import TabularReward

Worlds = Callable[[float], list[tuple[World, World]]]
"""Gives the baseline and the scenario for a value of x, and then the same under each jackknifed model."""


@dataclass(frozen=True)
class _Scenario:
    changes: Mapping[str, str]
    without: list[str]
    features: Any
    mdp: Any
    demos: Demos | PathLike | None

    def expressions(self, names: Iterable[str]) -> dict[str, Expression]:
        return {name: Expression(text, list(names)) for name, text in self.changes.items()}


def what_if(
    run: Run | PathLike,
    change: Mapping[str, str | float] | None = None,
    *,
    without: Sequence[Label] = (),
    features: object = None,
    mdp: object = None,
    demos: Demos | PathLike | None = None,
    trips: pd.DataFrame | PathLike | None = None,
    population: Demos | PathLike | None = None,
    money: str | None = None,
    over: Iterable[float] | None = None,
    errors: str = "sandwich",
) -> WhatIf:
    """Predict choices, frequencies, flows and welfare in a changed world, beside the baseline and with intervals.

    Args:
        run: A run of maxent, or its folder.
        change: New values for columns or features, as arithmetic on the old: {"fare": "1.1 * fare"}.
        without: Actions that are no longer on offer. In a model, (state, action) takes one from one state.
        features: Or the changed world's features as a whole, in any form that `fit` takes.
        mdp: Changed dynamics, for a fit in a table.
        demos: Logs that show changed dynamics, for a fit on rows.
        trips: For the path model, a table of origin, destination and trips. By default the demonstrated trips.
        population: The demonstrations whose situations are asked about. By default the run's own.
        money: The feature in whose units welfare is measured. By default it is in units of the reward.
        over: Values of a variable `x` in `change`, for a curve.
        errors: sandwich, hessian or opg.
    """
    run = as_run(run)
    is_soft = run.policy is not None and run.policy.is_soft
    if not (is_soft and isinstance(run.reward, TabularReward | RowReward | AttributeReward)):
        raise IrlkitError(
            "A what-if needs a run of maxent with a single reward. Of several types, take one: run.types[k]. "
            "For other methods, use `irlkit replan`."
        )
    form: Form = run.reward.logits if isinstance(run.reward, AnchoredReward) else run.reward.form  # type: ignore[union-attr]
    if money is not None:
        if not isinstance(form, LinearForm) or money not in form.names:
            raise unknown("feature", money, form.names if isinstance(form, LinearForm) else ())
        if not form.weights[form.names.index(money)]:
            raise IrlkitError(f"The weight of {money} is 0, so it cannot measure welfare.")
    if trips is not None and run.config["model"] != "paths":
        raise IrlkitError("An origin–destination table goes with a fit of --model paths.")
    actions = [without] if isinstance(without, str | int) else without
    scenario = _Scenario(
        {name: str(value) for name, value in (change or {}).items()},
        [" > ".join(map(str, each)) if isinstance(each, tuple | list) else str(each) for each in actions],
        features,
        mdp,
        demos,
    )
    values = [np.nan] if over is None else list(map(float, over))
    if over is not None and not (
        values and any("x" in each.names for each in scenario.expressions(form.names).values())
    ):
        raise IrlkitError("`over` takes values of x, which a change must then read, as in price = price * x.")
    notes = _notes(run, form, scenario)
    if isinstance(run.reward, RowReward):
        worlds = _on_rows(run, run.reward, form, scenario, population)
    else:
        worlds = _in_model(run, form, scenario, trips, population, notes)
    results = {}
    for x in values:
        whole, *jackknife = (Contrast(*pair, money) for pair in worlds(x))
        results[x] = compare(whole, form, run.config["discount"], errors, jackknife)
    result = next(iter(results.values())) if over is None else along(results)
    if "long_run" in result.tables and result.long_run["change"].isna().any():
        notes.append(
            "The logs do not reach far enough to tell this policy's long run. Fit with a model (--mdp)."
        )
    notes = [spell_options(note) for note in notes + result.notes]
    for note in notes:
        warn(note)
    return replace(result, notes=notes)


def _needed_logs(run: Run, given: Demos | PathLike | None) -> Demos:
    if (logs := run.fitted_demos() if given is None else as_demos(given)) is None:
        raise IrlkitError(
            "This what-if is worked out on logs, and the run's own are not at hand. Give --population."
        )
    return logs


def _on_rows(
    run: Run, reward: RowReward, form: Form, scenario: _Scenario, population: Demos | PathLike | None
) -> Worlds:
    if scenario.mdp is not None:
        raise IrlkitError("This run has no table. Show changed dynamics by logs of them, with --demos.")
    logs = _needed_logs(run, population)
    discount, horizon = run.config["discount"], run.config["horizon"]
    view = in_spaces_of(run, logs).transitions()
    rows = Rows.of(view, horizon, _sampling_weights(run, logs))
    before = LoggedDynamics(view, discount, horizon, rows.sampling_weight) if discount else None
    after = before
    if scenario.demos is not None and discount:
        changed_logs = as_demos(scenario.demos)
        weights = _sampling_weights(run, changed_logs)
        after = LoggedDynamics(in_spaces_of(run, changed_logs).transitions(), discount, horizon, weights)
    labels = [str(label) for label in action_labels(run.schema)]
    for action in set(scenario.without) - set(labels):
        raise unknown("action", action, labels)
    is_kept = ~np.isin(labels, scenario.without)
    changed = reward_with_features(run, reward, scenario.features, rows.obs)
    if isinstance(changed, LinearRowReward):
        order = pd.Index(changed.form.names).get_indexer(pd.Index(form.names))
        if (order < 0).any():
            raise IrlkitError(f"The changed features must include all of {listing(form.names)}.")
        changed = LinearRowReward(changed.features.subset(order), changed.form.among(form.names))
    changes = scenario.expressions([*run.schema.observation_columns, *form.names])

    def world(
        rows: Rows,
        dynamics: LoggedDynamics | None,
        reward: RowReward,
        changes: Mapping[str, Expression],
        x: float,
    ) -> RowWorld:
        future = (dynamics, ChangedReward(reward, dynamics.rows.obs, changes, x)) if dynamics else None
        return RowWorld(rows, ChangedReward(reward, rows.obs, changes, x), form, future)

    baseline = world(rows, before, reward, {}, 0)
    rows, after = rows.offering(is_kept), after and after.offering(is_kept)
    groups = np.unique(jackknife_groups(rows.episode)) if discount else ()

    def worlds(x: float) -> list[tuple[World, World]]:
        pair = baseline, world(rows, after, changed, changes, x)
        return [pair, *((JackknifedWorld(pair[0], k), JackknifedWorld(pair[1], k)) for k in groups)]

    return worlds


def _sampling_weights(run: Run, logs: Demos) -> np.ndarray | None:
    if (source := run.config.get("sampling_weights")) is None:
        return None
    if not run.diagnostics.get("weighted_by_column"):
        warn("The run does not hold its sampling weights, so shares and welfare count every decision alike.")
        return None
    return sampling_weights(source, logs.transitions())


def _in_model(
    run: Run,
    form: Form,
    scenario: _Scenario,
    trips: object,
    population: Demos | PathLike | None,
    notes: list[str],
) -> Worlds:
    is_routing, logs = run.config["model"] == "paths", None
    has_attributes = isinstance(run.reward, AttributeReward)
    if population is not None or has_attributes or (is_routing and trips is None):
        logs = _needed_logs(run, population)
    weights = None if logs is None else _sampling_weights(run, logs)
    given = None if scenario.mdp is None else given_model(run, scenario.mdp, None)
    if isinstance(reward := run.reward, AttributeReward) and logs is not None:
        run, logs, groups = in_one_table(run, logs)
        given = given and replace(reward.model, mdp=given).stacked(groups)
    model, own = run.model, features_of(run)
    if model is None or own is None or (logs is None and model.visits is None):
        raise IrlkitError(
            "This run does not hold its model: it is too large, or from an earlier irlkit. "
            "Use `irlkit replan`, or fit again."
        )
    if scenario.demos is not None:
        raise IrlkitError("This run has a table. Give changed dynamics as a model, with --mdp.")
    own, demand = own.named(form.names), None if trips is None else read_trips(trips)
    visits, starts = np.asarray(model.visits), np.asarray(model.starts)
    if logs is not None:
        steps = IndexedTransitions.of(logs.transitions(), model.mdp, model.index)
        steps = steps[~model.mdp.is_terminal[steps.state]]
        counts = np.ones(len(steps.state)) if weights is None else weights[steps.view.steps]
        first = np.diff(steps.view.episode, prepend=-1) > 0
        visits, starts = (
            np.bincount(steps.state, each, model.mdp.n_states) for each in (counts, counts * first)
        )
        if is_routing and demand is None:
            ends = steps.state[first], destinations(steps, model.mdp, model.index)[first]
            demand = trips_between(model.mdp, *ends, counts[first])
    if demand is not None and "group" not in demand:
        demand = shared_among_groups(demand, model.mdp, starts)

    def world(mdp: TabularMDP, features: Features) -> World:
        if demand is not None:
            return RouteWorld(mdp, features, form, demand)
        visit_counts, initial = (reindex_counts(each, model.mdp, mdp) for each in (visits, starts))
        return TableWorld(mdp, features, form, visit_counts, initial / initial.sum(), run.config["horizon"])

    mdp, axes = given or model.mdp, tuple(run.schema.observation_columns)
    features = (
        own
        if given is None and scenario.features is None
        else _features_in(run, form, mdp, scenario.features)
    )
    text = None if scenario.features is not None else _formula_of(run, mdp, axes)
    models = [model.mdp, *(() if is_routing else _jackknifed(run, notes))]
    baselines = [world(each, own) for each in models]
    changed = [closed(given or each, scenario.without, is_routing) for each in models]

    def worlds(x: float) -> list[tuple[World, World]]:
        altered = changed_features(mdp, features, scenario.changes, x, text, axes, run.config["per_action"])
        return [(baseline, world(each, altered)) for baseline, each in zip(baselines, changed, strict=True)]

    return worlds


def _features_in(run: Run, form: Form, mdp: TabularMDP, source: object) -> Features:
    """Build the run's features in another model or, over the same states and actions, keep them as they are."""
    assert run.model
    if (built := features_in(run, form.names, mdp, source)) is not None:
        return built
    if mdp.features is not None and run.config["features"] is None:
        raise IrlkitError(f"The changed model needs all of the features {listing(form.names)}.")
    old, own = run.model.mdp, features_of(run)
    assert own is not None
    if not (
        state_labels(old).equals(state_labels(mdp)) and np.array_equal(old.action_labels, mdp.action_labels)
    ):
        raise IrlkitError(
            "The changed model has other states or actions. Give its features, to carry the reward over."
        )
    return own.named(form.names)


def _formula_of(run: Run, mdp: TabularMDP, axes: tuple[str, ...]) -> str | None:
    """Return a text from which the features that read columns can be computed again, if there is one."""
    assert run.model
    if run.model.formula or run.model.features is None:
        text = run.model.formula or run.config["features"]
    else:  # These are the candidates that a fit from logs selects among.
        text = "columns + columns:action" if "selected" in run.diagnostics and not own_features(mdp) else None
    every = " + ".join(f"`{axis}`" for axis in axes)
    return text and " + ".join(
        f"({every}){part.removeprefix('columns')}" if part in ("columns", "columns:action") else part
        for part in split_sum(text, axes)
    )


def _jackknifed(run: Run, notes: list[str]) -> list[TabularMDP]:
    """Estimate the dynamics again without each tenth of the steps, if they were estimated from the logs."""
    assert run.model
    if run.diagnostics.get("model") != "logs":
        return []
    mdp, models = run.model.mdp, []
    if (logs := run.fitted_demos()) is not None and run.config["available"] == "all":
        view = logs.transitions()
        group = jackknife_groups(view.episode)
        for k in np.unique(group) if group.any() else ():
            again = estimate_mdp(view[group != k], run.config["bins"], grid=mdp.grid).mdp
            if np.array_equal(again.is_terminal, mdp.is_terminal):
                models.append(again.offering(mdp.available))
    if len(models) < 2:
        notes.append(
            "The intervals count the error of the estimated dynamics only through the weights, since the dynamics "
            "could not be estimated again from the run's own logs."
        )
    return models if models[1:] else []


def _notes(run: Run, form: Form, scenario: _Scenario) -> list[str]:
    """Name the assumptions behind this scenario that no choice data can test."""
    notes = []
    if (
        run.config["discount"]
        and run.config["model"] != "paths"
        and (scenario.mdp is not None or scenario.demos is not None)
    ):
        notes.append(
            "Under other dynamics, the answers depend on a normalisation that the data cannot identify. Rewards that "
            "differ by shaping explain the logs equally, and only your features, or the anchor, chose among them."
        )
    if isinstance(form, LinearForm):
        if constants := [name for name in scenario.changes if name.startswith("action: ")]:
            notes.append(
                f"{listing(constants)} is measured against the first action, and holds every cost and taste that the "
                "features leave out. Changing it as a price rests on a normalisation that the data cannot identify."
            )
        if "selected" in run.diagnostics:
            notes.append(
                "The features were selected: the others have no effect here, and the intervals do not allow for that."
            )
    return notes
