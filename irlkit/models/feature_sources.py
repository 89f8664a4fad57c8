"""Build a model's features from a name, an array, a table or a function."""

import inspect
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from irlkit.data.hdf5 import reporting_damage
from irlkit.data.labels import respelled
from irlkit.data.tables.plain import PlainTable
from irlkit.envs.mdp import TabularMDP
from irlkit.envs.user_code import import_object
from irlkit.errors import IrlkitError, unknown, user_code_errors
from irlkit.models.features import KINDS, FeatureMap, Features, dense

_NAMED = ("one-hot", "step", "action", *KINDS)


def build_features(
    source: Any, mdp: TabularMDP, axes: tuple[str, ...] = (), per_action: bool = False
) -> Features:
    """Build the features. `axes` names the coordinates, and `per_action` gives each action its own weights."""
    if source is None:
        source = mdp.features
    if source is None:
        source = ("rbf" if mdp.grid else "one-hot") + "+step" * bool(mdp.is_terminal.any())
    features = _build(source, mdp, axes)
    if not np.isfinite(features.matrix.data if sparse.issparse(features.matrix) else features.matrix).all():
        raise IrlkitError("The features hold a value that is not a finite number.")
    return _without_actions_at_the_end(_for_each_action(features, mdp) if per_action else features, mdp)


def is_named(source: str) -> bool:
    """Whether the text names only built-in features, and so no file and no code."""
    return all(re.fullmatch(rf"({'|'.join(_NAMED)})(:[\dx]+)?", part.strip()) for part in source.split("+"))


def check_source(text: str) -> None:
    """Refuse text that names no features, file or code, without building any."""
    for part in [] if Path(text).is_file() else map(str.strip, text.split("+")):
        if Path(part).is_file() or part.partition(":")[0] in _NAMED:
            continue
        if ":" not in part:
            raise unknown("file, or kind of features,", part, _NAMED)
        import_object(part)


def takes_an_action(function: Callable[..., Any]) -> bool:
    """Whether a feature function requires a second argument."""
    return sum(each.default is each.empty for each in inspect.signature(function).parameters.values()) > 1


def _build(source: Any, mdp: TabularMDP, axes: tuple[str, ...]) -> Features:
    if isinstance(source, Features):
        return source
    if isinstance(source, str | os.PathLike):
        return _from_text(os.fspath(source), mdp, axes)
    if isinstance(source, pd.DataFrame):
        return _from_table(source, mdp)
    if isinstance(source, Mapping):
        columns = [
            _from_array(np.asarray(values, float)[..., None], mdp, [str(name)])
            for name, values in source.items()
        ]
        return Features.concatenate(columns)
    return _from_function(source, mdp) if callable(source) else _from_array(source, mdp)


def _from_text(text: str, mdp: TabularMDP, axes: tuple[str, ...]) -> Features:
    if Path(text).is_file():
        if not text.lower().endswith(".npy"):
            return _from_table(text, mdp)
        with reporting_damage(Path(text)):
            return _from_array(np.array(np.load(text, "r")), mdp)
    if "+" in text:
        return Features.concatenate([_from_text(part.strip(), mdp, axes) for part in text.split("+")])
    kind, states, living = text.partition(":")[0], mdp.n_states, ~mdp.is_terminal
    if text == "one-hot":
        return _from_array(
            sparse.eye_array(states, format="csr"), mdp, [f"state {mdp.state_name(s)}" for s in range(states)]
        )
    if text == "step":
        return _from_array(1.0 * living[:, None], mdp, ["step"])
    if text == "action":  # The first action is the baseline.
        indicators = _for_each_action(_from_array(np.ones((states, 1)), mdp, ["action"]), mdp)
        return Features(indicators.matrix[:, 1:], indicators.names[1:], mdp.n_actions, True)
    if kind in KINDS:
        points = _coordinates(mdp)
        low, high = (mdp.grid.low, mdp.grid.high) if mdp.grid else (points.min(0), points.max(0))
        axes = axes if len(axes) == len(low) else tuple(f"x{axis}" for axis in range(len(low)))
        feature_map = FeatureMap.parse(text, low, high, axes)
        return _from_array(feature_map(points), mdp, feature_map.names)
    if ":" in text:
        return _build(import_object(text), mdp, axes)
    raise unknown("file, or kind of features,", text, _NAMED)


def _coordinates(mdp: TabularMDP) -> np.ndarray:
    """Return the coordinates of the observable states."""
    if mdp.grid is not None:
        return mdp.grid.centres
    if mdp.coordinates is not None:
        return mdp.coordinates[: len(_state_values(mdp))]
    if _state_values(mdp).dtype.kind not in "iu":
        raise IrlkitError(
            "These features need positions, and the states are text. Use one-hot, or a table of features."
        )
    return _state_values(mdp)[:, None].astype(float)


def _state_values(mdp: TabularMDP) -> np.ndarray:
    if mdp.grid is not None:
        return mdp.grid.centres
    return np.arange(mdp.n_states) if mdp.states is None else mdp.states


def _action_labels(mdp: TabularMDP) -> np.ndarray:
    return np.broadcast_to(mdp.action_labels, mdp.available.shape)


def _from_array(values: Any, mdp: TabularMDP, names: list[str] | None = None) -> Features:
    values = values if sparse.issparse(values) else np.asarray(values, float)
    shape, (states, actions) = values.shape, mdp.available.shape
    if len(shape) == 3 and shape[1] == actions:
        values = values.reshape(-1, shape[2])
    per_action = len(shape) == 3 or (shape[:1] == (states * actions,) and actions > 1)
    rows = np.array([states, len(_state_values(mdp))]) * (actions if per_action else 1)
    if values.ndim != 2 or values.shape[0] not in rows or not values.shape[1]:
        raise IrlkitError(f"The features have shape {shape}, not ({states}, K) or ({states}, {actions}, K).")
    values = sparse.csr_array(values, dtype=float) if sparse.issparse(values) else values
    return Features(
        _padded(values, rows[0]), names or [f"feature {k}" for k in range(shape[-1])], actions, per_action
    )


def _padded(matrix: Any, rows: int) -> Any:
    extra = rows - matrix.shape[0], matrix.shape[1]
    if not extra[0]:
        return matrix
    return (
        sparse.vstack([matrix, sparse.csr_array(extra)], "csr")
        if sparse.issparse(matrix)
        else np.vstack([matrix, np.zeros(extra)])
    )


def _from_function(function: Callable[..., Any], mdp: TabularMDP) -> Features:
    """Call `function(state)` or `function(state, action)`, which gives a dict of named numbers or a vector."""
    per_action = takes_an_action(function)
    states = _state_values(mdp)
    named = list(states) if states.ndim > 1 else states.tolist()
    with user_code_errors("the feature function"):
        if not per_action:
            rows = [function(state) for state in named]
        else:
            labels, available = _action_labels(mdp).tolist(), mdp.available
            rows = [
                function(state, a) if available[s, i] else None
                for s, state in enumerate(named)
                for i, a in enumerate(labels[s])
            ]
    present = [row if isinstance(row, Mapping) else np.atleast_1d(row) for row in rows if row is not None]
    frame = pd.DataFrame(present)
    if isinstance(present[0], Mapping):  # A name that is left out counts as 0.
        frame = pd.DataFrame([dict.fromkeys(frame.columns, 0.0) | dict(row) for row in present])
    values = np.zeros((len(rows), frame.shape[1]))
    values[[row is not None for row in rows]] = frame.to_numpy(float)
    names = [str(name) for name in frame.columns] if isinstance(present[0], Mapping) else None
    return _from_array(values.reshape(len(named), mdp.n_actions, -1) if per_action else values, mdp, names)


def _from_table(source: Any, mdp: TabularMDP) -> Features:
    """Read a table with a `state` column, perhaps an `action` column, and a column for each feature."""
    table = PlainTable(source)
    state, action = table.find("state|node"), table.find("action|decision|choice")
    columns = table.remaining_numbers()
    if not columns:
        raise IrlkitError("The table of features has no numeric column.")
    values = np.column_stack(list(columns.values()))
    if state is None:
        return _from_array(values, mdp, list(columns))
    states = _state_values(mdp).astype(str)
    given, required = [table.labels(state).astype(str)], [np.repeat(states, mdp.n_actions if action else 1)]
    needed = ~mdp.is_terminal[: len(states)]
    if action:
        given.append(table.labels(action).astype(str))
        required.append(_action_labels(mdp)[: len(states)].astype(str).ravel())
        needed = (mdp.available[: len(states)] & needed[:, None]).ravel()
    index = pd.MultiIndex.from_arrays(
        [respelled(labels, np.unique(known)) for labels, known in zip(given, required, strict=True)]
    )
    if index.has_duplicates:
        raise IrlkitError(f"The table of features lists {', '.join(index[index.duplicated()][0])} twice.")
    rows = index.get_indexer(pd.MultiIndex.from_arrays(required))
    if (absent := np.flatnonzero((rows < 0) & needed)).size:
        raise IrlkitError(
            f"The table of features has no row for {', '.join(each[absent[0]] for each in required)}."
        )
    values = values[rows] * (rows >= 0)[:, None]
    return _from_array(
        values.reshape(len(states), mdp.n_actions, -1) if action else values, mdp, list(columns)
    )


def _for_each_action(features: Features, mdp: TabularMDP) -> Features:
    labels, action = np.unique(_action_labels(mdp), return_inverse=True)
    entries = sparse.coo_array(features.by_pair())
    columns = entries.col * len(labels) + action.ravel()[entries.row]
    matrix = sparse.csr_array(
        (entries.data, (entries.row, columns)), (entries.shape[0], len(features) * len(labels))
    )
    return Features(
        matrix, [f"{name}: {label}" for name in features.names for label in labels], mdp.n_actions, True
    )


def _without_actions_at_the_end(features: Features, mdp: TabularMDP) -> Features:
    """Zero the features that depend on the action in terminal states, where no action is taken."""
    if not (features.per_action and mdp.is_terminal.any()):
        return features
    at_terminal = features.of_states(mdp.terminal)
    surplus = (at_terminal * (np.ptp(at_terminal, axis=1, keepdims=True) > 0)).reshape(-1, len(features))
    rows = (mdp.terminal[:, None] * mdp.n_actions + np.arange(mdp.n_actions)).ravel()
    placed = sparse.eye_array(features.matrix.shape[0], format="csc")[:, rows] @ sparse.csr_array(surplus)
    matrix = (
        sparse.csr_array(features.matrix - placed)
        if sparse.issparse(features.matrix)
        else features.matrix - dense(placed)
    )
    return Features(matrix, features.names, mdp.n_actions, True)
