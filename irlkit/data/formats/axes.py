"""Where the episodes lie within arrays: along an axis, before padding, or in spans of rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from irlkit.data.formats.arrays import Array, stacked
from irlkit.data.formats.names import has_role
from irlkit.data.formats.options import Axes
from irlkit.data.tables.conventions import matches
from irlkit.errors import IrlkitError, warn

_OF_EPISODES = r"(.*\.)?((episodes?|ep|traj|trajectory|seq|sequence|path|demo)_?)?"
_LENGTHS = _OF_EPISODES + r"(lengths?|lens?)"
_ENDS = _OF_EPISODES + r"(ends|end_(idx|idxs|index|indices))|episode_end"
_STARTS = _OF_EPISODES + r"(starts|start_(idx|idxs|index|indices)|offsets|boundaries)"
_MASK = r"(.*_)?(masks?|valids?|filled|pad|padding|padded)"

_SMALL_ENOUGH_TO_READ_WHOLE = 2**26

Origin = Literal["arrays", "lists", "records"]
"""What gave the first axis. The items of lists are often episodes, and those of a list of dicts nearly always."""


@dataclass(frozen=True)
class Stretch:
    """Arrays with a row a step, of one or more episodes end to end."""

    name: str
    arrays: dict[str, Array]
    lengths: np.ndarray
    """The steps in each episode. Where flags or ids part the episodes, there is one number."""
    is_episode: bool = True
    """False for one environment's log, which may hold any number of episodes."""


def stretches_in(
    name: str, arrays: dict[str, Array], obs: str, lead: str, axes: Axes | None, origin: Origin
) -> Iterator[Stretch]:
    """Split the arrays of one group.

    Args:
        obs: The name of an array of observations.
        lead: The name of an array with exactly a row a step: the actions, if there are any.
    """
    axes = axes or _find_axes(arrays, arrays[obs], arrays[lead], origin)
    if axes == "features,steps":
        arrays = {key: array[...].T if array.ndim == 2 else array for key, array in arrays.items()}
    if axes in ("steps", "features,steps"):
        yield _in_spans(name, arrays, arrays[obs].shape[0], arrays[lead].shape[0])
        return
    axis = int(axes == "steps,envs")
    if arrays[lead].ndim < 2 and (axis or arrays[lead].dtype != object):
        raise IrlkitError(f"--axes {axes} needs two axes, but {lead!r} has the shape {arrays[lead].shape}.")
    count = arrays[lead].shape[axis]
    arrays = {key: a[...] if a.size < _SMALL_ENOUGH_TO_READ_WHOLE else a for key, a in arrays.items()}
    spans = _real_steps(arrays, obs, lead, axis)
    for index in range(count):
        piece = {key: _item(array, axis, index, count) for key, array in arrays.items()}
        steps = len(piece[lead]) if piece[lead].ndim else 0
        if spans is not None:
            piece = {key: _cut(array, steps, *spans[index]) for key, array in piece.items()}
            steps = len(piece[lead])
        label = ": ".join(filter(None, [name, f"env {index}" if axis else str(index)]))
        yield Stretch(label, piece, np.array([steps]), is_episode=not axis or spans is not None)


def _item(array: Array, axis: int, index: int, count: int) -> Array:
    """Take one episode's part of an array, or all of one that the episodes share."""
    if array.ndim > axis and array.shape[axis] == count:
        return stacked(array[:, index] if axis else array[index])
    return stacked(array[index]) if array.shape == (count,) else array


def _cut(array: Array, steps: int, start: int, stop: int) -> Array:
    extra = array.shape[0] - steps if array.ndim else None
    return array[start : stop + extra] if extra is not None and extra in (0, 1) else array


def _find_axes(arrays: dict[str, Array], obs: Array, lead: Array, origin: Origin) -> Axes:
    if lead.dtype == object and lead.size and all(np.ndim(stacked(item)) for item in lead[...].flat):
        return "episodes,steps"
    scalars = [array for name, array in arrays.items() if has_role(name, "reward", "terminated", "truncated")]
    is_wide = obs.ndim == 2 and obs.shape[1] > obs.shape[0] and _is_paired(obs.shape[1], lead.shape[-1])
    has_long_scalars = any(array.shape == lead.shape[-1:] != lead.shape[:1] for array in scalars)
    if is_wide and (has_long_scalars or not _is_paired(obs.shape[0], lead.shape[0])):
        return "features,steps"
    if min(obs.ndim, lead.ndim) < 2 or not _is_paired(obs.shape[1], lead.shape[1]):
        return "steps"
    rows, columns = lead.shape[:2]
    scalars += [array for name, array in arrays.items() if _marks(_MASK, name) and array.shape == lead.shape]
    if any(array.shape[:2] == (rows, columns) for array in scalars if columns > 1):
        return _order_of_axes(arrays, obs, lead, origin != "arrays")
    is_flat = any(has_role(name, "reward") and array.shape == (rows,) for name, array in arrays.items())
    ids = [
        array[...] for name, array in arrays.items() if has_role(name, "episode") and array.shape == (rows,)
    ]
    is_flat |= any(len(set(map(str, each))) < rows for each in ids)
    if obs is lead:  # With states alone, only the number of axes can tell.
        has_two = obs.ndim == 5 or (obs.ndim == 3 and (origin != "arrays" or _is_series(obs)))
    elif origin == "arrays":
        is_series = obs.ndim == 5 or lead.ndim > 2 or (obs.ndim == 3 and obs.dtype.kind == "f") or columns > 8
        has_two = obs.ndim > 2 and is_series and not is_flat
    else:
        has_two = not is_flat and (origin == "records" or obs.ndim > 2 or obs.dtype.kind != "f")
    if has_two or _lengths(arrays, rows, columns) is not None:
        return _order_of_axes(arrays, obs, lead, origin != "arrays")
    if obs.ndim == 2 and obs is not lead and columns > max(rows, 32) and not is_flat:
        raise IrlkitError(
            f"Cannot tell which axis counts the steps in arrays of the shapes {obs.shape} and {lead.shape}. Add "
            "--axes features,steps or --axes episodes,steps if it is the second, and --axes steps if the first."
        )
    return "steps"


def _is_paired(obs_rows: int, steps: int) -> bool:
    return obs_rows - steps in (0, 1)


def _is_series(states: Array) -> bool:
    """Whether three axes of states are better taken for episodes of vectors than for a matrix a step."""
    return states.dtype.kind == "f" and states.shape[1] > 2 * states.shape[2]


def _order_of_axes(arrays: dict[str, Array], obs: Array, lead: Array, from_lists: bool) -> Axes:
    """Decide whether time runs along the first of two axes or the second."""
    rows, columns = lead.shape[:2]
    if obs.shape[1] > columns or _lengths(arrays, rows, columns) is not None:
        return "episodes,steps"
    if (
        obs.shape[0] > rows
        or _lengths(arrays, columns, rows) is not None
        or (columns == 1 and not from_lists)
    ):
        return "steps,envs"
    ordered = [_is_ordered(obs, axis) for axis in (0, 1)]
    if ordered[0] != ordered[1]:
        return "steps,envs" if ordered[0] else "episodes,steps"
    ends = _end_flags(arrays, (rows, columns))
    for mask in (a[...] for name, a in arrays.items() if _marks(_MASK, name) and a.shape == ends.shape):
        ends |= mask != mask[0, 0]
    stay_set = [not (ends[:-1] & ~ends[1:]).any(), not (ends[:, :-1] & ~ends[:, 1:]).any()]
    if stay_set[0] and not stay_set[1]:
        return "steps,envs"
    if not (stay_set[1] or from_lists):
        raise IrlkitError(
            f"Cannot tell which of the first two axes of {obs.shape} counts the steps. Add --axes steps,envs or "
            "--axes episodes,steps."
        )
    if not (ends.any() or from_lists):
        warn(f"Took the arrays for {rows:,} episodes of {columns:,} steps. Otherwise, add --axes steps,envs.")
    return "episodes,steps"


def _is_ordered(obs: Array, axis: int) -> bool:
    """Whether neighbours along an axis are more alike than other pairs along it, as steps are and episodes not."""
    if obs.dtype.kind not in "biuf" or obs.shape[axis] < 4 or not obs.size:
        return False
    most = 512 if obs.ndim < 4 else 32
    block = np.moveaxis(obs[:most, :8] if axis == 0 else obs[:8, :most], axis, 0)
    block = block.reshape(*block.shape[:2], -1)
    values = np.nan_to_num(block[..., :: 1 + block.shape[2] // 512].astype(float), posinf=0, neginf=0)
    variance = values.var(0, ddof=1).mean(0)
    if not (varies := variance > 0).any():
        return False
    # Von Neumann's ratio is 1 without order, with a standard error of about 1 / sqrt(pairs).
    ratio = np.mean(np.diff(values, axis=0)[..., varies] ** 2 / (2 * variance[varies]))
    return bool(ratio < 1 - max(0.15, 3.5 / np.sqrt(values.shape[0] * values.shape[1])))


def _end_flags(arrays: dict[str, Array], shape: tuple[int, ...]) -> np.ndarray:
    ends = np.zeros(shape, bool)
    for name, array in arrays.items():
        if has_role(name, "terminated", "truncated") and array.shape in (shape, (*shape, 1)):
            ends |= array[...].reshape(shape) == 1
    return ends


def _lengths(arrays: dict[str, Array], count: int, longest: int) -> np.ndarray | None:
    """Find the array that gives the length of each of `count` padded episodes."""
    for array in (array for name, array in arrays.items() if _marks(_LENGTHS, name) and array.size == count):
        lengths = _whole_numbers(array)
        if lengths is not None and lengths.min(initial=0) >= 0 and 1 < lengths.max(initial=0) <= longest:
            return lengths
    return None


def _real_steps(arrays: dict[str, Array], obs: str, lead: str, axis: int) -> np.ndarray | None:
    """Find each padded episode's start and stop, and remove the array that gave them. None without padding."""
    if arrays[lead].ndim < 2:
        return None
    shape = arrays[lead].shape[:2]
    count, longest = shape[axis], shape[1 - axis]
    if (lengths := _lengths(arrays, count, longest)) is not None:
        del arrays[next(name for name in arrays if _marks(_LENGTHS, name))]
        return np.column_stack([np.zeros_like(lengths), lengths])
    for name in [
        name for name in arrays if _marks(_MASK, name) and arrays[name].shape in (shape, (*shape, 1))
    ]:
        mask = np.moveaxis(arrays[name][...].reshape(shape) != 0, axis, 0)
        # A row without padding shows which value means real. A mask that is only 1 - done has none.
        whole = mask[(mask == mask[:, :1]).all(1), 0]
        real = mask == (whole.mean() >= 0.5 if whole.size else "pad" not in name.casefold())
        if (spans := _spans_of(real)) is not None and (whole.size or (~real).sum() > count):
            del arrays[name]
            return spans
    return _before_filler(arrays, arrays[obs], arrays[lead], axis)


def _spans_of(real: np.ndarray) -> np.ndarray | None:
    """Give the start and stop of each row's one run of true values; None if a row has several."""
    starts, sizes = real.argmax(1), real.sum(1)
    positions = np.arange(real.shape[1]) - starts[:, None]
    is_one_run = (real == ((positions >= 0) & (positions < sizes[:, None]))).all()
    return np.column_stack([starts, starts + sizes]) if is_one_run else None


def _before_filler(arrays: dict[str, Array], obs: Array, lead: Array, axis: int) -> np.ndarray | None:
    """Find padding that nothing marks: steps at the end that are all zero or NaN, or that repeat after an end flag."""
    if not (
        isinstance(obs, np.ndarray) and obs.size and lead.size and obs.ndim > 1 and obs.dtype.kind in "iuf"
    ):
        return None
    if obs.shape[0] < (shape := lead.shape[:2])[0] or obs.shape[1] < shape[1]:
        return None
    ends = np.moveaxis(_end_flags(arrays, shape), axis, 0)
    values, actions = (
        np.moveaxis(a[: shape[0], : shape[1]].reshape(*shape, -1), axis, 0) for a in (obs, lead)
    )
    # A lone integer state may well be 0.
    is_blank = ((values == 0) | (values != values)).all(2) & (obs.dtype.kind == "f" or values.shape[2] > 2)
    is_blank &= ((actions == 0) | (actions == -1) | (actions != actions)).all(2)
    filler = np.logical_and.accumulate(is_blank[:, ::-1], 1)[:, ::-1]
    is_over = np.cumsum(ends, 1) - ends > 0
    is_still = np.append(
        (values[:, 1:] == values[:, :-1]).all(2) | filler[:, 1:], np.ones_like(ends[:, :1]), 1
    )
    if is_over[:, :-1].any() and is_still[is_over].all():
        filler |= is_over
    if not filler.any():
        return None
    warn(f"Left out {np.count_nonzero(filler):,} step(s) of padding at the ends of episodes.")
    return _spans_of(~filler)


def _in_spans(name: str, arrays: dict[str, Array], obs_rows: int, steps: int) -> Stretch:
    """Part flat arrays by an array of episode lengths, ends or starts, if there is one."""
    for key, array in arrays.items():
        # `imitation` lists the ends of all but the last episode as `indices`, and keeps final observations.
        is_starts = _marks(_STARTS, key) or (key == "indices" and obs_rows == steps + array.size + 1)
        if not (is_starts or _marks(f"{_LENGTHS}|{_ENDS}", key)) or (marks := _whole_numbers(array)) is None:
            continue
        if len(marks) == steps and not (_marks(_ENDS, key) and marks.max(initial=0) <= 1):
            continue  # It has a value for each step, so it is a column like any other.
        if len(marks) == steps:
            bounds = np.append(np.flatnonzero(marks[:-1]) + 1, steps)
        elif is_starts:  # MATLAB counts from 1.
            bounds = np.append(marks - (key != "indices" and marks[:1].tolist() == [1]), steps)
        elif _marks(_ENDS, key):  # An end is the last row or the one after.
            bounds = marks + (marks[-1:].tolist() == [steps - 1])
        else:
            bounds = np.cumsum(marks)
        lengths = np.diff(bounds, prepend=0)
        if (lengths < 0).any() or lengths.sum() != steps:
            raise IrlkitError(
                f"The episodes that {key!r} marks do not add up to the {steps:,} steps. If it does not mark episodes, "
                f"add --ignore {key}."
            )
        return Stretch(name, {k: each for k, each in arrays.items() if k != key}, lengths[lengths > 0])
    return Stretch(name, arrays, np.array([steps]), is_episode=bool(name))


@lru_cache(maxsize=4096)
def _marks(pattern: str, name: str) -> bool:
    return matches(pattern, name) and not has_role(name, "obs", "action")


def _whole_numbers(array: Array) -> np.ndarray | None:
    if array.dtype.kind not in "biuf" or array.size != max(array.shape, default=1):
        return None
    values = np.ravel(array[...]).astype(float)
    return (
        values.astype(np.int64) if ((np.abs(values) < 2**53) & (values == np.floor(values))).all() else None
    )
