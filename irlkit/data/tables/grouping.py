"""Which rows belong together, by file and id, and in what order."""

from typing import Any

import numpy as np

from irlkit.data.tables.cells import CellReader
from irlkit.data.tables.conventions import DOUBTFUL_TIME, matches
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.roles import Roles
from irlkit.data.tables.times import is_time_of_day, order_by_time, readings_of_time
from irlkit.errors import IrlkitError, warn


def group_rows(reader: CellReader, roles: Roles) -> tuple[np.ndarray, list[str]]:
    """Each row's group, and the groups' names."""
    table = reader.table
    keys = [] if table.source is None else [(table.source, list(table.source_names))]
    keys += [reader.ids(name) for name in roles.episode]
    group, names = keys[0] if keys else (np.zeros(len(table), np.int64), [""])
    for ids, inner in keys[1:]:
        pairs, group = np.unique(group * len(inner) + ids, return_inverse=True)
        names = [f"{names[pair // len(inner)]}: {inner[pair % len(inner)]}" for pair in pairs]
    return group, names


def order_rows(
    reader: CellReader, roles: Roles, options: ImportOptions, group: np.ndarray, may_start: np.ndarray
) -> tuple[Any, np.ndarray]:
    """The rows in order (a slice if they are already), and those where a clock starts an episode afresh.

    `may_start` marks the rows where flags allow a new episode.
    """
    no_restarts = np.zeros(len(group), bool)
    if not roles.time:
        return order_by_time("", group, []), no_restarts
    readings = readings_of_time(reader, roles.time, options.date_format)
    times, guessed = readings[0], options.time is None
    if not roles.episode:
        backwards = np.append(False, (times[1:] < times[:-1]) & (group[1:] == group[:-1]))
        # A clock that starts again with each episode says nothing about their order.
        if not (backwards & ~may_start).any():
            return order_by_time("", group, []), no_restarts
        if (times[backwards] == times[0]).all() and times[0] == times.min():
            warn(f"Started a new episode wherever {roles.time!r} starts again.")
            return order_by_time("", group, []), backwards

    order = order_by_time(roles.time, group, readings)
    within = np.diff(group[order]) == 0
    if guessed and not isinstance(order, slice) and (np.diff(order)[within] < 0).any():
        # Months wrap round, clocks pass midnight, and T may be a temperature. Even steps rule those out.
        ticks = np.diff(times[order])[within]
        if (matches(DOUBTFUL_TIME, roles.time) or is_time_of_day(reader, roles.time)) and not np.allclose(
            ticks, ticks[0]
        ):
            raise IrlkitError(
                f"Column {roles.time!r} is named like a time, but the rows are not in its order. To sort by it, add "
                f"--time {roles.time}; otherwise list it with --obs, or add --ignore {roles.time}."
            )
        warn(f"Sorted each episode's rows by {roles.time!r}.")
    return order, no_restarts
