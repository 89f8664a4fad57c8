"""Features of (observation, action) that need no table: z(s, a) = x(s) · T_a.

The inputs x come from inputs.py. The loadings T say which input is which feature for each action.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
from scipy.linalg import block_diag

from irlkit.data.schema import Schema
from irlkit.data.spaces import (
    Label,
    Leaves,
    row_count,
    take,
)
from irlkit.envs.user_code import import_object
from irlkit.errors import IrlkitError
from irlkit.models.feature_specs import (
    BY_ACTION,
    Parts,
    is_file,
    is_named,
    readable_names,
)
from irlkit.models.formulas import find_levels
from irlkit.models.stored import Arrays, Spec, nested, part
from irlkit.rows.basis import blocks, storage
from irlkit.rows.inputs import (
    Columns,
    FormulaInputs,
    FunctionInputs,
    Inputs,
    NamedInputs,
    action_indices,
    action_labels,
    call_on_rows,
    check_count,
    ranges,
    restored_inputs,
)

_SAMPLE = 20_000


@dataclass(frozen=True, eq=False)
class RowFeatures:
    columns: Columns
    inputs: tuple[Inputs, ...]
    loadings: np.ndarray
    """(inputs, actions, features)."""
    names: list[str]
    scale: np.ndarray
    """Each feature's typical range, for making them comparable."""

    @classmethod
    def fit(
        cls, source: Any, schema: Schema, obs: Leaves, per_action: bool = False
    ) -> tuple["RowFeatures", np.ndarray]:
        """Build features from names or a formula, a function or `file.py:function`. Also return the inputs of `obs`."""
        if isinstance(source, RowFeatures):
            return source, source.inputs_of(obs)
        columns, labels = Columns(schema), action_labels(schema)
        some = slice(None, None, -(-row_count(obs) // _SAMPLE))
        is_text = isinstance(source, str | os.PathLike)
        given = _parts_of(os.fspath(source), schema) if is_text else Parts([], "", [])
        functions, named = list(map(import_object, given.outside)) if is_text else [source], given.named
        parts = [_of_function(function, columns, obs, labels, some) for function in functions]
        if given.formula:
            parts.append(_of_formula(columns, given.formula, obs))
        if named:
            box = ranges(columns(take(obs, rows)) for rows in blocks(row_count(obs)))
            parts.append(_of_names(NamedInputs(columns, "+".join(named), box), obs, labels))
        inputs, names, blocks_of_loadings, tables = zip(*parts, strict=True)
        loadings = np.stack(
            [block_diag(*(each[:, a] for each in blocks_of_loadings)) for a in range(len(labels))], 1
        )
        x, flat_names = tables[0] if len(tables) == 1 else np.hstack(tables), list(chain.from_iterable(names))
        if per_action:
            flat_names, loadings = _for_each_action(flat_names, loadings, labels, first=0)
        return cls(columns, inputs, loadings, flat_names, _typical_ranges(x[some], loadings)), x

    def __len__(self) -> int:
        return len(self.names)

    def __call__(self, obs: Leaves, actions: Leaves) -> np.ndarray:
        """Return the (N, K) features of a batch."""
        x = self.inputs_of(obs)
        chosen = action_indices(self.columns.schema.action_space, actions, row_count(obs))
        values = np.empty((len(x), len(self)))
        for action in np.unique(chosen):
            values[chosen == action] = x[chosen == action] @ self.loadings[:, action]
        return values

    def inputs_of(self, obs: Leaves) -> np.ndarray:
        return _in_blocks(
            lambda some: np.hstack([each(some) for each in self.inputs]), obs, len(self.loadings)
        )

    @property
    def reads_action(self) -> bool:
        return bool(np.ptp(self.loadings, axis=1).any())

    def subset(self, indices: np.ndarray) -> Self:
        names = [self.names[k] for k in indices]
        return replace(self, loadings=self.loadings[..., indices], names=names, scale=self.scale[indices])

    def describe(self) -> tuple[Spec, Arrays]:
        specs, arrays = [], {"loadings": self.loadings, "scale": self.scale}
        for i, (spec, own) in enumerate(each.describe() for each in self.inputs):
            specs.append(spec)
            arrays |= nested(str(i), own)
        return {"inputs": specs, "names": self.names}, arrays

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        columns = Columns(schema)
        inputs = tuple(
            restored_inputs(columns, each, part(str(i), arrays)) for i, each in enumerate(spec["inputs"])
        )
        return cls(columns, inputs, arrays["loadings"], spec["names"], arrays["scale"])


def works_on_rows(source: object, schema: Schema) -> bool:
    """Whether these features can be computed from a row, as arrays and tables of states cannot."""
    if isinstance(source, str | os.PathLike):
        return not any(map(is_file, _parts_of(os.fspath(source), schema).outside))
    return source is None or callable(source)


def _parts_of(text: str, schema: Schema) -> Parts:
    parts = Parts.of(text, readable_names(schema), always_formula=True)
    is_plain = not parts.formula or is_named(parts.formula, schema.observation_columns)
    return Parts.of(text, schema.observation_columns) if is_plain else parts


def _in_blocks(inputs: Callable[[Leaves], np.ndarray], obs: Leaves, width: int) -> np.ndarray:
    x = storage(row_count(obs), width)
    for rows in blocks(len(x)):
        x[rows] = inputs(take(obs, rows))
    if not np.isfinite(x.sum()):
        raise IrlkitError("The features hold a value that is not a finite number.")
    return x


def _of_function(
    function: Callable[..., object], columns: Columns, obs: Leaves, labels: list[Label], sample: slice
) -> tuple[Inputs, list[str], np.ndarray, np.ndarray]:
    """Return a function's inputs, its features' names and loadings, and the inputs of `obs`."""
    names, x = call_on_rows(function, columns.schema, obs, None)
    identity = np.eye(x.shape[1]).reshape(x.shape[1], -1, len(names))
    loadings = np.repeat(identity, len(labels) // identity.shape[1], 1)
    return FunctionInputs(columns, function, names, take(obs, sample)), names, loadings, x


def _of_names(
    inputs: NamedInputs, obs: Leaves, labels: list[Label]
) -> tuple[Inputs, list[str], np.ndarray, np.ndarray]:
    """Return named inputs, their features' names and loadings, and the inputs of `obs`."""
    check_count(width := sum(len(names) for _, (names, _) in inputs.parts))
    identity, start = np.repeat(np.eye(width)[:, None], len(labels), 1), 0
    features: dict[str, np.ndarray] = {}
    for text, (names, _) in inputs.parts:
        loadings = identity[..., start : start + len(names)]
        start += len(names)
        if text == "action" or text.endswith(BY_ACTION):
            names, loadings = _for_each_action(names, loadings, labels, first=1)
        features |= zip(names, np.moveaxis(loadings, 2, 0), strict=True)
    check_count(len(features))
    return inputs, list(features), np.stack(list(features.values()), 2), _in_blocks(inputs, obs, width)


def _of_formula(columns: Columns, text: str, obs: Leaves) -> tuple[Inputs, list[str], np.ndarray, np.ndarray]:
    """Return a formula's inputs, its features' names and loadings, and the inputs of `obs`."""
    variables = columns.variables(obs)
    # The levels in C() must come from every row, and the first few then show the layout.
    inputs = FormulaInputs(columns, text, find_levels(text, variables))
    features, actions = inputs.features(take(obs, slice(1))), len(variables.levels["action"])
    own = [
        (np.eye(actions) if each.values.shape[1] > 1 else np.ones((1, actions))) * each.pattern
        for each in features
    ]
    loadings = np.stack([block_diag(*(each[:, [a]] for each in own)) for a in range(actions)], 1)
    return inputs, [each.name for each in features], loadings, _in_blocks(inputs, obs, len(loadings))


def _for_each_action(
    names: list[str], loadings: np.ndarray, labels: list[Label], first: int
) -> tuple[list[str], np.ndarray]:
    """Give each action from the `first` on its own copy of each feature."""
    check_count(len(names) * (len(labels) - first))
    copies = loadings[..., None] * np.eye(len(labels))[:, None, first:]
    names = [f"{name}: {label}" for name in names for label in labels[first:]]
    return names, copies.reshape(*copies.shape[:2], -1)


def _typical_ranges(x: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Return each feature's range over the middle 98% of rows, so that outliers do not set its scale."""
    middle, whole = (
        np.ptp(np.tensordot(np.quantile(x, [tail, 1 - tail], 0), loadings, 1), (0, 1)) for tail in (0.01, 0)
    )
    size = np.tensordot(np.abs(x).max(0), loadings, 1).max(0)
    return np.select([middle > 1e-9 * size, whole > 1e-9 * size, size > 0], [middle, whole, size], 1.0)
