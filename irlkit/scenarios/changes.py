"""Changes to a model: actions that are taken away, and new values of columns or features."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from irlkit.envs.mdp import TabularMDP
from irlkit.errors import IrlkitError, listing, unknown
from irlkit.models.expressions import Expression
from irlkit.models.feature_sources import build_features, formula_features, model_variables
from irlkit.models.feature_specs import Parts
from irlkit.models.features import Features, dense
from irlkit.models.formulas import Variables
from irlkit.scenarios.in_model import state_labels
from irlkit.scenarios.outcomes import numeric, with_x


def closed(mdp: TabularMDP, without: list[str], is_routing: bool) -> TabularMDP:
    """Take actions away, each written as its label, or as `state > action`."""
    if not without:
        return mdp
    actions = np.broadcast_to(mdp.action_labels, mdp.available.shape).astype(str)
    states, is_closed = state_labels(mdp).astype(str).to_numpy(), np.zeros(actions.shape, bool)
    for text in without:
        state, _, action = (each.strip() for each in text.rpartition(">"))
        found = (actions == text) | ((actions == action) & (states == state)[:, None])
        if not (found & mdp.available).any():
            raise IrlkitError(
                f"The model has no action {text!r}. Give an action's label, or `state > action`."
            )
        is_closed |= found
    is_stuck = ~(mdp.available & ~is_closed).any(1)
    if is_stuck.any() and not is_routing:
        raise IrlkitError(f"That would leave the state {states[is_stuck][0]} with no action at all.")
    return mdp.offering(~is_closed)


def changed_features(
    mdp: TabularMDP,
    features: Features,
    texts: Mapping[str, str],
    x: float,
    text: str | None,
    axes: tuple[str, ...],
    per_action: bool,
) -> Features:
    """Recompute the features of the formula `text` that read a changed column, and then change features themselves."""
    if not texts:
        return features
    variables = model_variables(mdp, axes)
    changes = {name: Expression(each, [*variables.values, *features.names]) for name, each in texts.items()}
    columns = changes.keys() & variables.values.keys() - {"step", "action"} if text else set()
    for name in changes.keys() - columns - set(features.names):
        raise unknown("column or feature to change called", name, [*features.names, *(axes if text else ())])
    rows = len(variables.values["step"])
    table = dense(features.by_pair()).reshape(*mdp.available.shape, -1).copy()
    readable = {name: table[:rows, :, k].copy() for k, name in enumerate(features.names)}
    readable |= {
        name: values for name, values in variables.values.items() if name in columns or name not in readable
    }
    new = {
        name: Variables(with_x(readable, x), variables.levels).evaluate(each)
        for name, each in changes.items()
    }
    if text and columns:
        parts = Parts.of(text, variables.names, always_formula=True)
        if maps := [name for name in parts.named if name != "one-hot"]:
            raise IrlkitError(
                f"The features {listing(maps)} cannot follow a changed column. Fit with the columns named."
            )
        values = {name: new[name] + np.zeros((rows, 1), new[name].dtype) for name in columns}
        built = formula_features(
            parts.formula, replace(variables, values=dict(variables.values) | values), mdp
        )
        built = build_features(built, mdp, axes, per_action)
        for name in set(built.names) & set(features.names):
            table[..., features.names.index(name)] = dense(built.named([name]).by_pair()).reshape(
                table.shape[:2]
            )
    for name in changes.keys() - columns:
        k = features.names.index(name)
        # A terminal state takes no action, so it keeps the value 0 of a feature that actions have.
        is_changed = ~(mdp.is_terminal[:rows, None] & (table[:rows, :, k] == 0))
        table[:rows, :, k] = np.where(is_changed, numeric(new[name], name), 0)
    if not np.isfinite(table).all():
        raise IrlkitError("A changed feature is not a finite number in every state.")
    return Features(table.reshape(-1, len(features)), features.names, mdp.n_actions, per_action=True)
