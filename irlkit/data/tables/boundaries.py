"""Where a table's episodes begin and end."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from irlkit.data.tables.cells import CellReader
from irlkit.data.tables.conventions import ANY_ENDING, matches
from irlkit.data.tables.grouping import group_rows, order_rows
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.roles import Roles
from irlkit.errors import IrlkitError, warn


@dataclass(frozen=True, eq=False)
class Layout:
    """The table's rows in episode order. Each array has an entry for each of those rows."""

    order: Any
    """The rows of the table; a slice if they are all there, in order."""
    group: np.ndarray
    group_names: list[str]
    first: np.ndarray
    """Whether the row starts an episode."""
    acts: np.ndarray
    """False for a row that only carries an observation: an episode's last or, if states follow actions, first."""
    terminated: np.ndarray
    truncated: np.ndarray

    @cached_property
    def starts(self) -> np.ndarray:
        return np.flatnonzero(self.first)

    @property
    def lasts(self) -> np.ndarray:
        return np.append(self.starts[1:], len(self.first)) - 1

    def any_in_episode(self, flags: np.ndarray) -> np.ndarray:
        return np.logical_or.reduceat(flags, self.starts)

    def for_each_row(self, per_episode: np.ndarray) -> np.ndarray:
        return np.repeat(per_episode, self.lasts + 1 - self.starts)

    def table_rows(self) -> np.ndarray:
        return np.arange(len(self.first)) if isinstance(self.order, slice) else self.order

    def keep(self, rows: np.ndarray) -> Self:
        """Only the rows of a mask, which covers whole episodes."""
        arrays = {
            name: getattr(self, name)[rows] for name in ("group", "first", "acts", "terminated", "truncated")
        }
        return replace(self, order=self.table_rows()[rows], **arrays)


def find_episodes(reader: CellReader, roles: Roles, options: ImportOptions) -> Layout:
    size = len(reader.table)

    def flags(name: str | None) -> np.ndarray:
        return reader.flags(name) if name else np.zeros(size, bool)

    terminated, truncated, start = flags(roles.terminated), flags(roles.truncated), flags(roles.start)
    if roles.terminated and matches(ANY_ENDING, roles.terminated):
        terminated = terminated & ~truncated
    ends = terminated | truncated
    idle = np.all([reader.values(name).missing for name in roles.action] or [flags(None)], 0)
    group, group_names = group_rows(reader, roles)
    order, restarts = order_rows(reader, roles, options, group, start | _shifted(ends | idle))
    group, terminated, truncated, ends, idle = (
        each[order] for each in (group, terminated, truncated, ends, idle)
    )

    first = (start | restarts)[order]
    first[0] = True
    first[1:] |= group[1:] != group[:-1]
    if options.state_after_action:
        first |= _shifted(ends)
        acts = ~(idle & first)
    else:
        # An empty action closes an episode if it stands on the flagged row, just after it, or last.
        closes = ends | (_shifted(ends & ~idle) & ~first) | np.append(first[1:], True)
        if idle[-1] and not (roles.episode or ends.any() or first[1:].any()) and idle[:-1].any():
            warn("Nothing else marks episodes, so each row with an empty action was taken to close one.")
            closes = idle
        acts = ~(idle & closes)
        first |= _shifted(~acts) | (_shifted(ends) & acts)
    layout = Layout(order, group, group_names, first, acts, terminated, truncated)
    if roles.episode:
        _check_flags_within_ids(reader, roles, layout)
    return _cut_by_length(layout, options.episode_length) if options.episode_length else layout


def _shifted(flags: np.ndarray) -> np.ndarray:
    """For each row, the flag of the row before."""
    return np.append(False, flags[:-1])


def _check_flags_within_ids(reader: CellReader, roles: Roles, layout: Layout) -> None:
    ends = (layout.terminated | layout.truncated) & layout.acts
    inside = layout.first & np.append(False, layout.group[1:] == layout.group[:-1])
    if (stuck := np.flatnonzero(inside[1:] & ends[1:] & ends[:-1])).size:
        raise IrlkitError(
            f"The end flag is still set at {reader.table.place(int(layout.table_rows()[stuck[0] + 1]))}, after its "
            f"episode ended. Delete the rows past the end, or add --ignore {roles.terminated or roles.truncated}."
        )
    if inside.any():
        warn(
            f"End flags split the ids of {roles.episode[-1]!r} in {np.count_nonzero(inside):,} more place(s)."
        )


def _cut_by_length(layout: Layout, length: int) -> Layout:
    rows = np.arange(len(layout.first))
    elapsed = rows - np.maximum.accumulate(np.where(layout.first, rows, 0))
    at_limit = (elapsed % length == length - 1) & layout.acts
    first = layout.first | ((elapsed % length == 0) & layout.acts)
    return replace(layout, first=first, truncated=layout.truncated | (at_limit & ~layout.terminated))
