"""Where a table's episodes begin and end."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from irlkit.data.tables.cells import CellReader
from irlkit.data.tables.conventions import ANY_ENDING, matches
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.roles import Roles
from irlkit.data.tables.times import order_by_time, readings_of_time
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

    group, group_names = _groups(reader, roles)
    terminated, truncated, start = flags(roles.terminated), flags(roles.truncated), flags(roles.start)
    if roles.terminated and matches(ANY_ENDING, roles.terminated):
        terminated = terminated & ~truncated
    order = _order(reader, roles, group, options, by_flags=bool((terminated | truncated | start).any()))
    group, terminated, truncated, start = (each[order] for each in (group, terminated, truncated, start))
    idle = (
        np.all([reader.values(name).missing for name in roles.action], 0)[order]
        if roles.action
        else start & False
    )

    ends, first = terminated | truncated, start.copy()
    first[0] = True
    first[1:] |= group[1:] != group[:-1]
    if options.state_after_action:
        first[1:] |= ends[:-1]
        acts = ~(idle & first)
    else:
        # An empty action closes an episode if it stands on the flagged row, just after it, or last.
        follows_end = np.append(False, ends[:-1] & ~idle[:-1]) & ~first
        acts = ~(idle & (ends | follows_end | np.append(first[1:], True)))
        first[1:] |= (ends[:-1] & (acts[1:] | ~acts[:-1])) | ~acts[:-1]
    layout = Layout(order, group, group_names, first, acts, terminated, truncated)
    if roles.episode:
        _check_flags_within_ids(reader, roles, layout)
    return _cut_by_length(layout, options.episode_length) if options.episode_length else layout


def _groups(reader: CellReader, roles: Roles) -> tuple[np.ndarray, list[str]]:
    table = reader.table
    if not roles.episode:
        return (
            (np.zeros(len(table), np.int64), [""])
            if table.source is None
            else (table.source, list(table.source_names))
        )
    ids, names = reader.ids(roles.episode)
    if table.source is None:
        return ids, names
    pairs, group = np.unique(table.source * len(names) + ids, return_inverse=True)
    return group, [f"{table.source_names[pair // len(names)]}: {names[pair % len(names)]}" for pair in pairs]


def _order(
    reader: CellReader, roles: Roles, group: np.ndarray, options: ImportOptions, by_flags: bool
) -> Any:
    readings = readings_of_time(reader, roles.time, options.date_format) if roles.time else []
    # Where only flags part the episodes, a time that starts again with each of them says nothing about order.
    if by_flags and readings and not roles.episode:
        ended = np.any(
            [reader.flags(name) for name in (roles.terminated, roles.truncated) if name] or [group < 0], 0
        )
        restarts = np.diff(readings[0].astype(float)) < 0
        explained = (
            ended[:-1]
            | np.append(False, ended[:-2])
            | (reader.flags(roles.start)[1:] if roles.start else False)
        )
        if (explained | (np.diff(group) != 0))[restarts].all():
            readings = []
    return order_by_time(roles.time or "", group, readings)


def _check_flags_within_ids(reader: CellReader, roles: Roles, layout: Layout) -> None:
    ends = (layout.terminated | layout.truncated) & layout.acts
    inside = layout.first & np.append(False, layout.group[1:] == layout.group[:-1])
    if (stuck := np.flatnonzero(inside[1:] & ends[1:] & ends[:-1])).size:
        raise IrlkitError(
            f"The end flag is still set at {reader.table.place(int(layout.table_rows()[stuck[0] + 1]))}, after its "
            f"episode ended. Delete the rows past the end, or add --ignore {roles.terminated or roles.truncated}."
        )
    if inside.any():
        warn(f"End flags split the ids of {roles.episode!r} in {np.count_nonzero(inside):,} more place(s).")


def _cut_by_length(layout: Layout, length: int) -> Layout:
    rows = np.arange(len(layout.first))
    elapsed = rows - np.maximum.accumulate(np.where(layout.first, rows, 0))
    at_limit = (elapsed % length == length - 1) & layout.acts
    first = layout.first | ((elapsed % length == 0) & layout.acts)
    return replace(layout, first=first, truncated=layout.truncated | (at_limit & ~layout.terminated))
