"""Reading the columns that say which actions were available."""

import re
from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Discrete, Space

from irlkit.data.availability import flag_labels, is_available, mask_width
from irlkit.data.labels import label_key
from irlkit.data.spaces import Categories, discrete_space, discrete_values
from irlkit.data.tables.cells import CellReader, Column, Selection
from irlkit.errors import IrlkitError, listing

_WORD = re.compile(r"[^\W\d_]+|(?<![^\W_])-\d+|\d+")


def with_unchosen_actions(space: Space, names: Sequence[str]) -> Space:
    """Add the actions that were never taken, where the columns are named after the actions and show more of them."""
    if not isinstance(space, Discrete) or len(names) <= space.n:
        return space
    labels, stems = discrete_values(space), _stems(names)
    known = {_key(str(label)) for label in labels}
    more = [stem for stem in stems if _key(stem) not in known]
    if len(more) + len(labels) != len(names):
        return space
    if labels.dtype.kind == "U":
        return Categories(sorted([*labels.tolist(), *more], key=str.casefold))
    if all(stem.removeprefix("-").isdecimal() for stem in more):
        return discrete_space(np.union1d(labels, list(map(int, more))))
    return space


def read_masks(reader: CellReader, names: Sequence[str], rows: Selection, space: Space) -> np.ndarray:
    """Read a mask for each of the rows: from a column for each action, or from one column of vectors."""
    if not (width := mask_width(space)):
        raise IrlkitError(
            f"--available is for discrete actions, and these are {space}. If they are choices, add "
            "--action-space discrete."
        )
    if len(names) == 1 and (column := reader.values(names[0]).take(rows)).values.ndim == 2:
        column.refuse(column.missing, "is missing", "Fill it in.")
        masks = column.values[:] != 0
    else:
        ordered = _in_order_of_actions(reader, names, space) if len(names) == width else names
        for name in ordered:
            column = reader.values(name).take(rows)
            column.refuse(column.missing, "is missing", "Write 1 if the action was available, and 0 if not.")
        masks = np.column_stack([reader.flags(name)[rows] for name in ordered])
    if masks.shape[1] != width:
        raise IrlkitError(
            f"--available needs a column for each of the {width} actions ({listing(flag_labels(space))}), and "
            f"has {masks.shape[1]}. If an action is never taken, list them all with --action-labels."
        )
    return masks


def check_choices(column: Column, space: Space, masks: np.ndarray, actions: np.ndarray) -> None:
    """Refuse a row whose action is not available in it."""
    column.refuse(
        ~is_available(space, masks, actions),
        "is marked as not available in its row",
        f"Correct the row, or list the columns of --available in the order {listing(flag_labels(space))}.",
    )


def _in_order_of_actions(reader: CellReader, names: Sequence[str], space: Space) -> Sequence[str]:
    """Match the columns to the actions by name, or else keep their order if the actions have one."""
    labels = reader.options.action_labels or [str(label) for label in flag_labels(space)]
    words = {name: f" {_key(name)} " for name in names}
    by_stem = dict(zip(map(_key, _stems(names)), names, strict=True))
    matched = []
    for key in map(_key, labels):
        matched += [by_stem[key]] if key in by_stem else [name for name in names if f" {key} " in words[name]]
    if len(matched) == len(set(matched)) == len(names):
        return matched
    is_ordered = reader.options.action_labels or isinstance(reader.options.action_space, Space)
    if not is_ordered and flag_labels(space).dtype.kind == "U":
        raise IrlkitError(
            f"Cannot tell which of {listing(names)} goes with which of the actions {listing(labels)}. "
            "List the actions in the columns' order with --action-labels."
        )
    return names


def _stems(names: Sequence[str]) -> list[str]:
    """Strip the words that all the names start or end with, so that car_av and bus_av give car and bus."""
    words = [list(_WORD.finditer(name)) or list(re.finditer(".+", name)) for name in names]
    for end in (0, -1):
        while min(map(len, words)) > 1 and len({each[end][0].casefold() for each in words}) == 1:
            for each in words:
                del each[end]
    return [name[each[0].start() : each[-1].end()] for name, each in zip(names, words, strict=True)]


def _key(text: str) -> str:
    return " ".join(_WORD.findall(label_key(text)))
