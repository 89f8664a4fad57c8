"""Finding a policy's representation from the demonstrations: angles, position targets and two-valued actions."""

import math
from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box, Space
from scipy.spatial import KDTree

from irlkit.data.demos import Demos
from irlkit.data.schema import Schema, numbered
from irlkit.data.spaces import leaves, scalar_count, take
from irlkit.errors import IrlkitError, unknown
from irlkit.models.pictures import is_image
from irlkit.models.representation import ActionColumn, Column, Representation
from irlkit.options import BaseOptions

_MOST_STEPS, _MOST_COLUMNS = 20_000, 512
_WINDOWS = ((-math.pi, 2 * math.pi), (0.0, 2 * math.pi), (-180.0, 360.0), (0.0, 360.0))
"""Where an angle's range may start, and its period."""
_NONE = ("none",)


class RepresentationOptions(BaseOptions):
    angles: tuple[str, ...] | None = None
    """The columns that are angles, in radians or degrees; or none. By default those that are seen to wrap."""
    relative: tuple[str, ...] | None = None
    """Actions to predict relative to an observed column, as action=column; or none. By default, position targets."""
    snap: bool = True
    """Where a continuous action has only two values in the demonstrations, give only those."""

    def check_columns(self, schema: Schema) -> None:
        _chosen(self, schema)


def find_representation(demos: Demos, options: RepresentationOptions) -> Representation:
    """The representation that the options name, with whatever they leave open found from the demonstrations."""
    schema = demos.schema
    angles, anchors = _chosen(options, schema)
    obs_columns, action_columns = _columns_of(schema)
    steps = demos.transitions()
    every = _matrix(steps.expert_acts, action_columns)
    if len(steps) > _MOST_STEPS:
        steps = steps[np.sort(np.random.default_rng(0).choice(len(steps), _MOST_STEPS, replace=False))]
    stored = {path: demos.leaves("observations")[path] for path, _ in obs_columns.values()}
    obs, next_obs = (_matrix(take(stored, rows), obs_columns, len(steps)) for rows in steps.observation_rows)
    actions, next_actions = every[steps.steps], every[steps.steps + ~steps.is_last]
    has_next = steps.has_next

    def window(name: str, values: np.ndarray, *pairs: np.ndarray) -> tuple[float, float] | None:
        if angles is not None:
            return _window_around(values) if name in angles else None
        return next(filter(None, (_window_if_it_wraps(values, changes) for changes in pairs)), None)

    found = Representation()
    for i, (name, column) in enumerate(obs_columns.items()):
        if its := window(name, obs[:, i], (next_obs - obs)[has_next, i]):
            found.obs_angles.append((column, its[1]))
    neighbours = _nearest_others(obs)
    for j, (name, column) in enumerate(action_columns.items()):
        values = actions[:, j]
        each = ActionColumn(column=column)
        each.window = window(
            name, values, next_actions[:, j] - values, values[neighbours] - values[: len(neighbours)]
        )
        if options.snap and not each.window:
            each.levels = _two_levels(every[:, j])
        if anchors is not None:
            each.relative_to = obs_columns.get(anchors.get(name, ""))
        elif not each.levels:
            found_at = _follower(values[has_next], obs[has_next], next_obs[has_next], each.window)
            each.relative_to = None if found_at is None else list(obs_columns.values())[found_at]
        if each.window or each.levels or each.relative_to:
            found.actions.append(each)
    return found


def describe(representation: Representation, schema: Schema) -> dict[str, list[str]]:
    """What was found, in the words of the options that would override it."""
    obs_names, action_names = (
        {column: name for name, column in each.items()} for each in _columns_of(schema)
    )
    actions = [(action_names[each.column], each) for each in representation.actions]
    found = {
        "angles": [obs_names[column] for column, _ in representation.obs_angles]
        + [name for name, each in actions if each.window],
        "relative": [f"{name}={obs_names[each.relative_to]}" for name, each in actions if each.relative_to],
        "two_valued": [name for name, each in actions if each.levels],
    }
    return {kind: names for kind, names in found.items() if names}


def _chosen(options: RepresentationOptions, schema: Schema) -> tuple[set[str] | None, dict[str, str] | None]:
    """The angles and the anchors that the options name. None leaves them to be found."""
    obs_columns, action_columns = _columns_of(schema)
    angles = None if options.angles is None else set(options.angles) - set(_NONE)
    pairs = (
        None
        if options.relative is None
        else [each.partition("=") for each in options.relative if each != "none"]
    )
    if any(not equals for _, equals, _ in pairs or ()):
        raise IrlkitError("Write each of --relative as action=column, or give none.")
    anchors = None if pairs is None else {action: column for action, _, column in pairs}
    for kind, names, known in (
        ("continuous column", angles or (), obs_columns | action_columns),
        ("continuous action", anchors or (), action_columns),
        ("continuous observation", (anchors or {}).values(), obs_columns),
    ):
        for name in set(names) - known.keys():
            raise unknown(kind, name, known)
    return angles, anchors


def _columns_of(schema: Schema) -> tuple[dict[str, Column], dict[str, Column]]:
    return (
        _continuous_columns(schema.observation_space, schema.observation_names, "obs"),
        _continuous_columns(schema.action_space, schema.action_names, "action"),
    )


def _continuous_columns(space: Space, names: Sequence[str] | None, prefix: str) -> dict[str, Column]:
    """By name, the numbers of the leaves that are vectors of floats."""
    columns: dict[str, Column] = {}
    first = 0
    for path, leaf in leaves(space).items():
        size = scalar_count(leaf)
        if (
            isinstance(leaf, Box)
            and leaf.low.dtype.kind == "f"
            and not is_image(leaf)
            and size <= _MOST_COLUMNS
        ):
            own = names[first : first + size] if names else numbered(prefix, path, leaf)
            columns |= {name: (path, index) for index, name in enumerate(own)}
        first += size
    return columns


def _matrix(values: dict[str, np.ndarray], columns: dict[str, Column], rows: int | None = None) -> np.ndarray:
    rows = len(next(iter(values.values()))) if rows is None else rows
    picked = [values[path].reshape(rows, -1)[:, index] for path, index in columns.values()]
    return np.array(picked, float).reshape(len(columns), rows).T


def _nearest_others(obs: np.ndarray) -> np.ndarray:
    """For each of the first rows, the row whose observation is nearest."""
    points = obs[:2000] / (obs.std(0) + 1e-12)
    return KDTree(points).query(points, 2)[1][:, 1] if len(points) > 1 and points.size else np.zeros(0, int)


def _window_around(values: np.ndarray) -> tuple[float, float]:
    """Of a column that the user calls an angle. It is in degrees if it goes beyond a turn in radians."""
    period = 360.0 if np.abs(values).max() > 2.02 * math.pi else 2 * math.pi
    return (-period / 2 if values.min() < 0 else 0.0), period


def _window_if_it_wraps(values: np.ndarray, changes: np.ndarray) -> tuple[float, float] | None:
    """An angle keeps within a turn, comes close to both of its ends, and jumps from one to the other.

    `changes` are between values that should be near each other. A saturating control also visits both ends, but it
    piles up on them.
    """
    low, high = values.min(), values.max()
    if min(np.mean(values == low), np.mean(values == high)) > 0.02 + 1 / len(values):
        return None
    for start, period in _WINDOWS:
        reaches_both_ends = (
            -1e-3 < (low - start) / period < 0.05 and -1e-3 < (start + period - high) / period < 0.05
        )
        turns = np.abs(changes) / period
        if reaches_both_ends and np.sum(turns > 0.8) > np.sum((turns > 0.3) & (turns < 0.7)):
            return start, period
    return None


def _two_levels(values: np.ndarray) -> tuple[float, float] | None:
    low, high = values.min(), values.max()
    counts = np.sum(values == low), np.sum(values == high)
    return (
        (float(low), float(high)) if low < high and sum(counts) == len(values) and min(counts) >= 5 else None
    )


def _follower(
    action: np.ndarray, obs: np.ndarray, next_obs: np.ndarray, window: tuple[float, float] | None
) -> int | None:
    """The observed column that stays near the action and moves towards it, if there is one."""
    if len(action) < 20 or not obs.size:
        return None
    gaps, moves = action[:, None] - obs, next_obs - obs
    spread = action.std()
    if window:
        gaps, moves, around = (
            (each + window[1] / 2) % window[1] - window[1] / 2 for each in (gaps, moves, action - action[0])
        )
        spread = min(spread, around.std())
    i = int(gaps.std(0).argmin())
    gap, move = gaps[:, i] - gaps[:, i].mean(), moves[:, i] - moves[:, i].mean()
    is_near = np.sqrt(np.mean(gaps[:, i] ** 2)) < 0.7 * spread
    return i if is_near and gap @ move > 0.5 * np.linalg.norm(gap) * np.linalg.norm(move) else None
