"""Telling ids and counters from features by their values, where their names do not tell."""

import shlex
from dataclasses import replace

import numpy as np

from irlkit.data.tables.cells import CellReader, Column
from irlkit.data.tables.conventions import IDENTIFIER, matches
from irlkit.data.tables.roles import Roles
from irlkit.data.tables.table import is_arrow
from irlkit.data.tables.times import readings_of_time
from irlkit.errors import IrlkitError, warn

_ENOUGH_ROWS = 8  # Fewer can look like anything by chance.


def with_episode_column(reader: CellReader, roles: Roles, date_format: str | None) -> Roles:
    """Where nothing marks episodes, look for a column that changes just where the time starts again."""
    table = reader.table
    if len(roles.episode) == 1 and not roles.time:
        return _with_outer_id(reader, roles)
    if roles.episode or roles.terminated or roles.truncated or roles.start or table.source is not None:
        return roles
    guessed = roles.obs if roles.obs_guessed and len(roles.obs) > 1 else []
    candidates = [name for name in table.columns if name in guessed or name in roles.unused]
    candidates = [name for name in candidates if is_arrow(table.columns[name])]
    if roles.time:
        restarts = np.diff(readings_of_time(reader, roles.time, date_format)[0].astype(float)) < 0
        for name in candidates if restarts.any() else ():
            if np.array_equal(_changes(reader, name), restarts):
                warn(
                    f"Took {name!r} for the episode id, since it changes just where {roles.time!r} starts again."
                )
                return _without(replace(roles, episode=[name]), [name], note=False)
    for name in candidates:
        if matches(IDENTIFIER, name) or (name == next(iter(table.columns)) and name in guessed):
            runs = 1 + np.count_nonzero(_changes(reader, name))
            if 1 < runs <= len(table) / 4 and runs == len(table.columns[name].unique()):
                raise IrlkitError(
                    f"Column {name!r} looks like an id. If it marks episodes, add --episode {shlex.quote(name)}; "
                    "if it is a feature, list the features with --obs; "
                    f"otherwise add --ignore {shlex.quote(name)}."
                )
    return roles


def _with_outer_id(reader: CellReader, roles: Roles) -> Roles:
    """Episode numbers that start again for each seed or subject make an id only together with that."""
    names, episode = list(reader.table.columns), roles.episode[0]
    outer = [*names[: names.index(episode)], *([roles.seed] if roles.seed else [])]
    outer = [name for name in outer if is_arrow(reader.table.columns[name]) and name not in roles.action]
    for name in (name for name in outer if name not in roles.obs or roles.obs_guessed):
        if _reuses_ids(reader, name, episode):
            warn(
                f"The ids in {episode!r} are used again for each {name!r}, so the two together mark an episode."
            )
            return _without(replace(roles, episode=[name, episode]), [name], note=False)
    return roles


def _reuses_ids(reader: CellReader, outer: str, inner: str) -> bool:
    """Whether `outer` comes in blocks of whole episodes, and an id recurs in different blocks but in no one."""
    outer_changes, starts = _changes(reader, outer), np.append(True, _changes(reader, inner))
    blocks = 1 + np.count_nonzero(outer_changes)
    if blocks == 1 or blocks != len(reader.table.columns[outer].unique()) or 2 * starts.sum() > len(starts):
        return False
    pairs = np.column_stack([reader.ids(name)[0][starts] for name in (outer, inner)])
    whole_episodes = not (outer_changes & ~starts[1:]).any()
    return whole_episodes and len(np.unique(pairs, axis=0)) == len(pairs) > len(np.unique(pairs[:, 1]))


def without_bookkeeping(
    reader: CellReader, roles: Roles, order: np.ndarray | slice, first: np.ndarray
) -> Roles:
    """Take row numbers, step counters, episode numbers and free text out of a guessed observation."""
    if not roles.obs_guessed:
        return roles
    suspects = [name for name in roles.obs if _is_bookkeeping(reader.values(name), order, first)]
    return _without(roles, suspects, note=True) if len(suspects) < len(roles.obs) else roles


def _is_bookkeeping(column: Column, order: np.ndarray | slice, first: np.ndarray) -> bool:
    if column.missing.all():
        return True
    if len(first) < _ENOUGH_ROWS or column.values.ndim > 1 or column.values.dtype.kind == "f":
        return False
    if column.labels is not None and len(column.labels) == np.count_nonzero(~column.missing):
        return True
    steps = np.diff(column.values[order])
    within = steps[~first[1:]]
    if column.labels is None and (
        (np.diff(column.values) == 1).all() or (within.size and (within == 1).all())
    ):
        return True
    episodes = np.count_nonzero(first)
    return bool(
        within.size and not within.any() and 2 < episodes == len(np.unique(column.values[order][first]))
    )


def _changes(reader: CellReader, name: str) -> np.ndarray:
    cells = np.asarray(reader.table.columns[name])
    return cells[1:] != cells[:-1]


def _without(roles: Roles, names: list[str], note: bool) -> Roles:
    kept = [position for position, name in enumerate(roles.obs) if name not in names]
    return replace(
        roles,
        obs=[roles.obs[position] for position in kept],
        next_obs=[roles.next_obs[position] for position in kept] if roles.next_obs else [],
        unused=[*roles.unused, *names] if note else [name for name in roles.unused if name not in names],
    )
