"""Inferring a space from columns, and arranging columns as the arrays of a space."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Space

from irlkit.data.frames import Frames
from irlkit.data.labels import respelled
from irlkit.data.limits import check_value_size
from irlkit.data.spaces import (
    Categories,
    category_ranges,
    discrete_space,
    discrete_values,
    leaves,
    scalar_count,
    shape_of,
)
from irlkit.data.tables.cells import CellReader, Column, Selection
from irlkit.data.tables.table import Cells
from irlkit.errors import IrlkitError, listing, warn

MOST_CHOICES = 100
"""Integer actions with more distinct values than this are taken for quantities."""

Complaint = Callable[[str, int, str], IrlkitError]
"""Makes the error for a column's name, a row of the given columns, and a problem."""


def complaint(reader: CellReader, rows: Selection) -> Complaint:
    """Make the `Complaint` for columns that hold these rows of the reader's table, or of its next observations."""

    def complain(name: str, row: int, problem: str) -> IrlkitError:
        name = name if name in reader.table.columns else name.rpartition("_")[0]
        row = row if isinstance(rows, slice) else rows[row] % len(reader.table)
        return reader.bad_cell(name, row, problem, "Correct it.")

    return complain


def expect_kinds(reader: CellReader, names: Sequence[str], given: Space | str | None) -> None:
    """Tell the reader whether the columns hold labels or numbers, as far as their space or its kind is given."""
    if isinstance(given, Space):
        known = text_labels(given) if len(names) == scalar_count(given) else [[]] * len(names)
        reader.kinds |= {
            name: "labels" if each else "continuous" for name, each in zip(names, known, strict=True)
        }
    elif given:
        reader.kinds |= dict.fromkeys(names, given)


def text_labels(space: Space) -> list[list[str]]:
    """List the text labels of each scalar of a space. A number has none."""
    labels = [
        getattr(leaf, "labels", np.zeros(0))
        for leaf in leaves(space).values()
        for _ in range(scalar_count(leaf))
    ]
    return [list(map(str, each)) if each.dtype.kind == "U" else [] for each in labels]


def infer_space(columns: Sequence[Column], role: str, kind: str | None, most_values: float) -> Space:
    """Infer the space of the observations or the actions.

    Text is discrete. So are integers that are the whole observation or the whole action, and a switch, such as a
    gripper, beside continuous actions. Floats never are.
    """
    if role == "obs":
        columns = [_yes_no_as_numbers(column) for column in columns]
    if kind == "discrete":
        columns = [_as_integers(column) for column in columns]
    elif kind == "continuous" and (text := [column.name for column in columns if column.labels is not None]):
        raise IrlkitError(f"The {role} cannot be continuous, since {listing(text)} holds text.")
    integers = all(column.is_integer and column.values.ndim <= 1 + (role == "action") for column in columns)
    choices = integers and (role == "action" or len(columns) == 1)
    discrete = kind == "discrete" or (
        kind is None and choices and all(_are_choices(column.values, most_values) for column in columns)
    )
    if kind is None and role == "action" and not discrete and all(map(_is_whole, columns)):
        warn(
            "The actions are whole numbers, but were taken as continuous. For choices, add --action-space discrete."
        )
    switches = [role == "action" and kind is None and not choices and _is_switch(each) for each in columns]
    parts = {
        each.name: _leaf(each, discrete or switch) for each, switch in zip(columns, switches, strict=True)
    }
    if all(column.key for column in columns):
        return _nested([(column.key or (), parts[column.name]) for column in columns])
    first, scalars = next(iter(parts.values())), all(column.values.ndim == 1 for column in columns)
    if scalars and all(isinstance(part, Box) for part in parts.values()):
        return Box(
            -np.inf, np.inf, (len(parts),), np.result_type(*(part.dtype for part in parts.values())).type
        )
    if len(parts) == 1:
        return first
    if scalars and all(type(part) is Discrete for part in parts.values()):
        start, count = np.array([category_ranges(part) for part in parts.values()])[..., 0].T
        return MultiDiscrete(count, start=start)
    return Dict(list(parts.items()))


def arrange(columns: Sequence[Column], space: Space, role: str, complain: Complaint) -> dict[str, Cells]:
    """Arrange the columns, in order, as the leaves of the space."""
    parts = leaves(space)
    held, needed = sum(map(_width, columns)), scalar_count(space)
    if held != needed:
        raise IrlkitError(
            f"The {role} space {space} holds {needed} number(s), but the columns "
            f"{listing(column.name for column in columns)} hold {held}. Choose the columns with --{role}."
        )
    waiting, arrays = _by_key(list(columns), space), {}
    for path, leaf in parts.items():
        taken: list[Column] = []
        size = lacking = scalar_count(leaf)
        while lacking > 0:
            if len(parts) > 1 and _width(waiting[0]) > size:
                waiting[:1] = _scalars(waiting[0])
            taken.append(waiting.pop(0))
            lacking -= _width(taken[-1])
        arrays[path] = _leaf_array(taken, leaf, complain)
    return arrays


def scalar_names(columns: Sequence[Column], space: Space) -> tuple[str, ...] | None:
    """Return the user's name for each number, unless there are images among them."""
    if any(column.values.ndim > 2 for column in columns):
        return None
    return (
        tuple(scalar.name for column in _by_key(list(columns), space) for scalar in _scalars(column)) or None
    )


def with_label_order(column: Column, labels: Sequence[str], complain: Complaint) -> Column:
    """Number a column's labels in the order of `labels`."""
    if column.labels is None:
        raise IrlkitError(f"--action-labels goes with text actions, and {column.name!r} holds vectors.")
    position = {label: index for index, label in enumerate(labels)}
    values = np.array([position.get(label, -1) for label in respelled(column.labels, labels)])[column.values]
    if (values < 0).any():
        raise complain(column.name, int(values.argmin()), f"is not among the labels {listing(labels)}")
    return replace(column, values=values, labels=np.array(labels))


def _width(column: Column) -> int:
    return math.prod(column.values.shape[1:])


def _by_key(columns: list[Column], space: Space) -> list[Column]:
    """Put the columns in the order of a Dict's leaves, if each has the keys of one or is named after one."""
    paths = {
        tuple(map(unquote, path.split("/")[1:])): position for position, path in enumerate(leaves(space))
    }
    if all(column.key in paths for column in columns):
        return sorted(columns, key=lambda column: paths[column.key or ()])
    if isinstance(space, Dict):
        keys = {key: position for position, key in enumerate(space.spaces)}

        def position_of(column: Column) -> int | None:
            name = column.name.split(".", 1)[-1]
            return next(
                (keys[key] for key in (column.name, name, name.rsplit("_", 1)[0]) if key in keys), None
            )

        if all(position_of(column) is not None for column in columns):
            return sorted(columns, key=lambda column: position_of(column) or 0)
    return columns


def _nested(parts: list[tuple[tuple[str, ...], Space]]) -> Space:
    """Build nested Dicts from each leaf's keys."""
    if not parts[0][0]:
        return parts[0][1]
    outer = dict.fromkeys(keys[0] for keys, _ in parts)
    return Dict(
        [(key, _nested([(keys[1:], leaf) for keys, leaf in parts if keys[0] == key])) for key in outer]
    )


def _leaf(column: Column, discrete: bool) -> Space:
    values, shape = column.values, column.values.shape[1:]
    check_value_size(shape)
    if column.labels is not None:
        return Categories(column.labels)
    if discrete and shape:
        return MultiDiscrete(np.ptp(values.astype(np.int64), axis=0) + 1, start=values.min(0))
    if discrete:
        return discrete_space(_distinct(values))
    if values.dtype == np.uint8 and len(shape) > 1:
        return Box(0, 255, shape, np.uint8)
    return Box(-np.inf, np.inf, shape, values.dtype.type if values.dtype.kind == "f" else np.float64)


def _leaf_array(columns: list[Column], leaf: Space, complain: Complaint) -> Cells:
    if not isinstance(leaf, Categories):
        columns = [_yes_no_as_numbers(column) for column in columns]
    if len(columns) == 1 and isinstance(frames := columns[0].values, Frames):
        if (frames.row_shape, frames.dtype) != (leaf.shape, leaf.dtype):
            raise IrlkitError(
                f"The pictures in {columns[0].name!r} are {frames.row_shape}, which is not {leaf}."
            )
        return frames
    if isinstance(leaf, Discrete):
        return _stored_choices(columns[0], leaf, complain)
    if text := [column.name for column in columns if column.labels is not None]:
        raise complain(text[0], 0, f"is not a number, as {leaf} needs")
    rows = len(columns[0].values)
    blocks = [column.values.reshape(rows, -1) for column in columns]
    if not isinstance(leaf, Box):
        start, count = category_ranges(leaf)
        for scalar, low, size in zip([s for c in columns for s in _scalars(c)], start, count, strict=True):
            _stored_choices(scalar, Discrete(size, start=low), complain)
    array = np.empty((rows, sum(block.shape[1] for block in blocks)), leaf.dtype)
    # A stretch of rows at a time, which stays in the cache while its columns are filled.
    for row in range(0, rows, 8192):
        stretch = slice(row, row + 8192)
        np.concatenate([block[stretch] for block in blocks], 1, array[stretch], casting="unsafe")
    return array.reshape(rows, *shape_of(leaf))


def _stored_choices(column: Column, leaf: Discrete, complain: Complaint) -> np.ndarray:
    allowed, values = discrete_values(leaf), column.values.reshape(-1)
    if column.labels is not None and allowed.dtype.kind != "U":
        raise IrlkitError(
            f"Column {column.name!r} holds text ({listing(column.labels)}), but the space is {leaf}. For actions, "
            "list the labels in the order of the space's values with --action-labels."
        )
    if (
        column.is_integer
        and type(leaf) is Discrete
        and allowed[0] <= values.min()
        and values.max() <= allowed[-1]
    ):
        return values.astype(leaf.dtype, copy=False)
    known = np.isin(values, allowed) if column.labels is None else np.isin(column.labels, allowed)[values]
    if not known.all():
        raise complain(column.name, int(known.argmin()), f"is not in {leaf}")
    if not isinstance(leaf, Categories):
        return values.astype(leaf.dtype, copy=False)
    if column.labels is None:
        return leaf.codes(values.astype(np.int64))
    return leaf.codes(np.where(np.isin(column.labels, allowed), column.labels, allowed[0]))[values]


def _scalars(column: Column) -> list[Column]:
    if column.values.ndim == 1:
        return [column]
    flat = column.values.reshape(len(column.values), -1)
    return [replace(column, name=f"{column.name}_{i}", values=flat[:, i]) for i in range(flat.shape[1])]


def _are_choices(integers: np.ndarray, most_values: float) -> bool:
    """Whether integers are choices. Quantities take many values or, in a short table, a new one in most rows."""
    return math.isinf(most_values) or len(_distinct(integers)) <= min(most_values, max(10, integers.size / 2))


def _is_switch(column: Column) -> bool:
    values = column.values
    return column.is_integer and values.ndim == 1 and len(values) > 2 and len(_distinct(values)) == 2


def _distinct(integers: np.ndarray) -> np.ndarray:
    if integers.min() < 0 or integers.max() > 10**6:
        return np.unique(integers).astype(np.int64)
    return np.flatnonzero(np.bincount(integers.ravel().astype(np.int64, copy=False)))  # Several times faster.


def _is_whole(column: Column) -> bool:
    return column.labels is None and all(
        (rows[:] % 1 == 0).all() for rows in (column.values[:100], column.values)
    )


def _as_integers(column: Column) -> Column:
    if column.labels is not None:
        return column
    if not _is_whole(column):
        raise IrlkitError(f"Column {column.name!r} cannot be discrete, since it holds fractions.")
    return replace(column, values=column.values[:].astype(np.int64))


def _yes_no_as_numbers(column: Column) -> Column:
    if column.labels is None or not {label.casefold() for label in column.labels} <= {"yes", "no"}:
        return column
    is_yes = np.array([label.casefold() == "yes" for label in column.labels], np.int64)
    return replace(column, values=is_yes[column.values], labels=None)
