"""The inputs x(s) of features on rows: the observation's columns, and named maps, formulas or functions of them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from irlkit.data.availability import MASK
from irlkit.data.dataframe import scalar_columns
from irlkit.data.schema import Schema
from irlkit.data.spaces import (
    Categories,
    Label,
    Leaves,
    category_ranges,
    check_values,
    discrete_values,
    leaves,
    row_count,
    scalar_count,
    take,
    unflatten,
)
from irlkit.errors import IrlkitError, listing, warn
from irlkit.models.feature_specs import (
    BY_ACTION,
    call_features,
    each_value,
    takes_an_action,
)
from irlkit.models.features import KINDS, FeatureMap, dense
from irlkit.models.formulas import Feature, Variables, evaluate_formula, split_sum
from irlkit.models.stored import Arrays, Spec, nested, part
from irlkit.rows.basis import Basis, blocks, storage

MAX_ROW_FEATURES = 1000
_MAX_APPROXIMATION_TERMS = 400


@dataclass(frozen=True, eq=False)
class Columns:
    """An observation as a row of numbers. Text is given by its position among the labels."""

    schema: Schema

    @cached_property
    def names(self) -> list[str]:
        return self.schema.observation_columns

    @cached_property
    def levels(self) -> list[np.ndarray | None]:
        """The values of each discrete column, or None for a continuous one."""
        levels: list[np.ndarray | None] = []
        for leaf in leaves(self.schema.observation_space).values():
            if isinstance(leaf, Box):
                levels += [None] * leaf.low.size
            elif isinstance(leaf, Discrete):
                levels.append(discrete_values(leaf))
            else:
                levels += [
                    np.arange(start, start + n) for start, n in zip(*category_ranges(leaf), strict=True)
                ]
        return levels

    @cached_property
    def is_text(self) -> np.ndarray:
        return np.array([each is not None and each.dtype.kind == "U" for each in self.levels])

    @property
    def has_masks(self) -> bool:
        """Whether the log was imported with columns that say which actions are available."""
        return bool(self.schema.reading.get("columns", {}).get("available"))

    def __call__(self, obs: Leaves) -> np.ndarray:
        parts = []
        for path, leaf in leaves(self.schema.observation_space).items():
            values = unflatten(leaf, obs, path)
            parts.append((obs[path] if values.dtype.kind == "U" else values).reshape(len(values), -1))
        return np.hstack(parts, dtype=float)

    def with_values(self, obs: Leaves, changed: Mapping[str, np.ndarray]) -> Leaves:
        """Return the observations with new values in some columns, given as users write them."""
        result, start = dict(obs), 0
        for path, leaf in leaves(self.schema.observation_space).items():
            names = self.names[start : (start := start + scalar_count(leaf))]
            for name in changed.keys() & set(names):
                if (changed[name].dtype.kind == "U") != (is_text := self.is_text[self.names.index(name)]):
                    kind = "text" if is_text else "numbers, with 1 for yes and 0 for no"
                    raise IrlkitError(f"The column {name} holds {kind}, and so must its new value.")
                if isinstance(leaf, Categories):
                    result[path] = leaf.codes(changed[name])
                else:
                    result[path] = result[path].astype(float, order="C")
                    result[path].reshape(len(obs[path]), -1)[:, names.index(name)] = changed[name]
        return result

    def variables(self, obs: Leaves) -> Variables:
        """Return what a formula can read: the columns, with text as text, and `step` and `action`."""
        columns = scalar_columns(self.schema.observation_space, obs)
        labels = action_labels(self.schema)
        values = {"step": np.ones((row_count(obs), 1))}
        values |= {name: column[:, None] for name, column in zip(self.names, columns, strict=True)}
        levels = {self.names[j]: np.asarray(self.levels[j]).tolist() for j in np.flatnonzero(self.is_text)}
        return Variables(values | {"action": np.array(labels)}, levels | {"action": labels})


Part = tuple[list[str], Callable[[np.ndarray], np.ndarray]]
"""Some inputs' names, and the function that computes them from the columns."""


@dataclass(frozen=True, eq=False)
class NamedInputs:
    columns: Columns
    text: str
    box: np.ndarray
    """The least and the greatest value of each column in the demonstrations."""

    @property
    def parts(self) -> list[tuple[str, Part]]:
        texts = split_sum(self.text, self.columns.names)
        return [(text, self._part(text.removesuffix(BY_ACTION))) for text in texts]

    def __call__(self, obs: Leaves) -> np.ndarray:
        x = self.columns(obs)
        return np.hstack([compute(x) for _, (_, compute) in self.parts], dtype=float)

    def describe(self) -> tuple[Spec, Arrays]:
        return {"named": self.text}, {"box": self.box}

    def _part(self, text: str) -> Part:
        columns, numeric = self.columns, np.flatnonzero(~self.columns.is_text)
        if text in ("step", "action"):
            return [text], lambda x: np.ones((len(x), 1))
        if text in columns.names:
            return self._plain([columns.names.index(text)])
        if text == "columns":
            return self._plain(list(range(len(columns.names))))
        if text == "one-hot" and (
            discrete := [j for j, each in enumerate(columns.levels) if each is not None]
        ):
            return self._indicators(discrete, first=0)
        if text.partition(":")[0] in KINDS and numeric.size:
            low, high = self.box[:, numeric]
            feature_map = FeatureMap.parse(text, low, high, tuple(columns.names[j] for j in numeric))
            return feature_map.names, lambda x: dense(feature_map(x[:, numeric]))
        raise IrlkitError(f"The features {text!r} do not apply to the columns {listing(columns.names)}.")

    def _plain(self, chosen: list[int]) -> Part:
        """Take numbers in their own units, and text as an indicator of each label but the first."""
        numeric = [j for j in chosen if not self.columns.is_text[j]]
        labels, indicators = self._indicators([j for j in chosen if self.columns.is_text[j]], first=1)
        names = [self.columns.names[j] for j in numeric] + labels
        return names, lambda x: np.hstack([x[:, numeric], indicators(x)])

    def _indicators(self, chosen: list[int], first: int) -> Part:
        entries = [
            (f"{self.columns.names[j]}={level}", j, position if self.columns.is_text[j] else level)
            for j in chosen
            for position, level in list(enumerate(np.asarray(self.columns.levels[j])))[first:]
        ]
        column, value = ([entry[i] for entry in entries] for i in (1, 2))
        return [entry[0] for entry in entries], lambda x: x[:, column] == np.array(value)


@dataclass(frozen=True, eq=False)
class FormulaInputs:
    columns: Columns
    text: str
    levels: dict[str, list[Label]]
    """The values that each discrete variable had in the demonstrations."""

    def features(self, obs: Leaves) -> list[Feature]:
        # Without the rows' masks, there is no telling which actions need a finite value.
        used = obs.get(MASK, not self.columns.has_masks)
        variables = self.columns.variables(obs)
        return evaluate_formula(self.text, Variables(variables.values, self.levels, used))

    def __call__(self, obs: Leaves) -> np.ndarray:
        rows = row_count(obs)
        return np.hstack(
            [np.broadcast_to(each.values, (rows, each.values.shape[1])) for each in self.features(obs)]
        )

    def describe(self) -> tuple[Spec, Arrays]:
        return {"formula": self.text, "levels": self.levels}, {}


@dataclass(frozen=True, eq=False)
class FunctionInputs:
    """The user's function, called for each action if it reads one."""

    columns: Columns
    function: Callable[..., Any]
    names: list[str]
    sample: Leaves
    """Demonstrated observations, on which an approximation of the function is fitted."""

    def __call__(self, obs: Leaves) -> np.ndarray:
        return call_on_rows(self.function, self.columns.schema, obs, self.names)[1]

    def describe(self) -> tuple[Spec, Arrays]:
        return self.approximation.describe()

    @cached_property
    def approximation(self) -> "StoredInputs":
        """A regression of the function on the columns, which a run can store although it stores no code."""
        x, targets = self.columns(self.sample), self(self.sample)
        basis = Basis.constant(x, self.columns.is_text, targets)
        for _ in range(12):
            size = len(basis)
            if len(basis := basis.grown(x, targets, None, min(100, _MAX_APPROXIMATION_TERMS - size))) == size:
                break
        design = basis(x)
        coefficients = np.linalg.lstsq(design, targets)[0]
        errors = (design @ coefficients - targets).std(0) / (
            targets.std(0) + 1e-6 * np.abs(targets).max(0) + 1e-300
        )
        return StoredInputs(self.columns, basis, coefficients, float(errors.max()))


@dataclass(frozen=True, eq=False)
class StoredInputs:
    """The approximation of a function in a loaded run. It is exact for sums and products of columns."""

    columns: Columns
    basis: Basis
    coefficients: np.ndarray
    error: float
    """The largest root-mean-square error of any feature, as a share of its standard deviation."""

    def __call__(self, obs: Leaves) -> np.ndarray:
        if self.error > 1e-3:
            warn(
                f"A run stores no code, so its feature function is approximated here, to {self.error:.1%} of a "
                "feature's spread. For exact values, give it to `irlkit replan RUN --features file.py:function`."
            )
        return self.basis(self.columns(obs)) @ self.coefficients

    def describe(self) -> tuple[Spec, Arrays]:
        return {"error": self.error}, {
            "coefficients": self.coefficients,
            **nested("basis", self.basis.describe()),
        }


Inputs = NamedInputs | FormulaInputs | FunctionInputs | StoredInputs


def restored_inputs(columns: Columns, spec: Spec, arrays: Arrays) -> Inputs:
    if "named" in spec:
        return NamedInputs(columns, spec["named"], arrays["box"])
    if "formula" in spec:
        return FormulaInputs(columns, spec["formula"], spec["levels"])
    return StoredInputs(columns, Basis(**part("basis", arrays)), arrays["coefficients"], spec["error"])


def action_indices(space: Space, actions: Leaves, count: int) -> np.ndarray:
    """Return each action's position in its space, or zeros if no actions are given."""
    assert isinstance(space, Discrete)
    if not actions:
        return np.zeros(count, int)
    check_values(space, actions[""], "actions")
    return actions[""].astype(np.int64) - space.start


def action_labels(schema: Schema) -> list[Label]:
    assert isinstance(schema.action_space, Discrete)
    return discrete_values(schema.action_space).tolist()


def call_on_rows(
    function: Callable[..., object], schema: Schema, obs: Leaves, names: list[str] | None
) -> tuple[list[str], np.ndarray]:
    """Call the user's function on each observation, for each action if it reads one. Return the names and values."""
    actions = [[label] for label in action_labels(schema)] if takes_an_action(function) else [[]]
    results = []
    for rows in blocks(row_count(obs)):
        states = each_value(schema.observation_space, take(obs, rows))
        for a, action in enumerate(actions):
            arguments = [states, *([label] * len(states) for label in action)]
            results.append((rows, a, *call_features(function, arguments, names)))
            check_count(len(results[-1][2]) or 1)
    position = {name: k for k, name in enumerate(dict.fromkeys(name for each in results for name in each[2]))}
    check_count(len(position))
    x = storage(row_count(obs), len(actions) * len(position)).reshape(-1, len(actions), len(position))
    while results:  # Each block is freed as it is copied.
        rows, a, given, values = results.pop()
        x[rows, a, [position[name] for name in given]] = values
    return list(position), x.reshape(len(x), -1)


def check_count(features: int) -> None:
    if not 0 < features <= MAX_ROW_FEATURES:
        raise IrlkitError(
            f"That makes {features:,} features, and a fit on rows takes 1 to {MAX_ROW_FEATURES:,}. Choose others."
        )


def ranges(tables: Iterable[np.ndarray]) -> np.ndarray:
    """Return the least and the greatest value of each column, over blocks of rows."""
    extremes = np.vstack([(x.min(0), x.max(0)) for x in tables])
    return np.array([extremes.min(0), extremes.max(0)])
