"""Next-observation columns: they give each episode's final observation, and show where episodes break."""

from dataclasses import replace

import numpy as np

from irlkit.data.frames import concatenate_rows
from irlkit.data.spaces import Categories
from irlkit.data.tables.boundaries import Layout
from irlkit.data.tables.cells import CellReader, Column
from irlkit.data.tables.roles import Roles
from irlkit.errors import IrlkitError, warn


def stacked_with_next(reader: CellReader, roles: Roles) -> list[Column]:
    """Each observation column with its next-observation column below it, so row i is followed by row N + i."""
    pairs = zip(roles.obs, roles.next_obs, strict=True)
    return [_stacked(reader.values(name), reader.values(next_name)) for name, next_name in pairs]


def split_at_jumps(reader: CellReader, stacked: list[Column], layout: Layout) -> Layout:
    """Start an episode wherever a row's observation is not the next observation of the row before."""
    rows = layout.table_rows()
    promised, jumps = rows[:-1] + len(reader.table), np.zeros(len(rows), bool)
    for column in stacked:
        jumps[1:] |= _differ(column.values[rows[1:]], column.values[promised]) & ~column.missing[promised]
    jumps &= ~layout.first & layout.acts
    if jumps.any():
        warn(
            f"Started a new episode at {np.count_nonzero(jumps):,} row(s) whose observation is not the next "
            f"observation of the row before, first at {reader.table.place(int(rows[jumps.argmax()]))}."
        )
    return replace(layout, first=layout.first | jumps)


def rows_with_finals(
    reader: CellReader, stacked: list[Column], layout: Layout
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of the stacked columns with each final observation in place, and which episodes gain one."""
    rows, last = layout.table_rows(), layout.lasts
    finals = rows[last] + len(reader.table)
    gains = layout.acts[last] & ~np.any([column.missing[finals] for column in stacked], 0)
    return np.insert(rows, last[gains] + 1, finals[gains]), gains


def _stacked(now: Column, then: Column) -> Column:
    missing = np.concatenate([now.missing, then.missing])
    then = now if then.missing.all() else then
    if (now.labels is None) != (then.labels is None) or now.values.shape != then.values.shape:
        raise IrlkitError(f"The columns {now.name!r} and {then.name!r} hold different kinds of value.")
    if now.labels is None or then.labels is None:
        return Column(now.name, concatenate_rows([now.values, then.values]), missing)
    labels = np.array(sorted({*now.labels, *then.labels}, key=lambda label: (label.casefold(), label)))
    values = [Categories(labels).codes(each.labels)[each.values] for each in (now, then)]
    return Column(now.name, np.concatenate(values), missing, labels)


def _differ(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """By row. Floats may differ by what a change of precision does."""
    unlike = ours != theirs
    if ours.dtype.kind == "f":
        unlike[unlike] = ~np.isclose(ours[unlike], theirs[unlike], rtol=1e-5, atol=1e-7)
    return np.asarray(unlike.any(tuple(range(1, unlike.ndim))))
