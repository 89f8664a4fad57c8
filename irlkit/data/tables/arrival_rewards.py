"""Rewards that stand on a row with no action."""

from dataclasses import replace

import numpy as np

from irlkit.data.tables.boundaries import Layout
from irlkit.data.tables.cells import CellReader
from irlkit.errors import warn


def credit_final_rewards(reader: CellReader, name: str, layout: Layout) -> None:
    """Give an episode's closing reward to a step, so that its return is whole."""
    column, rows = reader.values(name), layout.table_rows()
    if column.labels is not None or column.values.ndim > 1:
        return
    values = np.where(column.missing, 0, column.values)
    closing = layout.lasts[~layout.acts[layout.lasts] & (layout.lasts > layout.starts)]
    if not values[rows[closing]].any():
        return
    if len(closing) == len(layout.starts) and not values[rows[layout.starts]].any():
        warn(
            f"Column {name!r} holds each reward on the row that it arrives at, so each was moved up to its action."
        )
        source = np.arange(len(values))
        source[rows[:-1]] = rows[1:]
        reader.correct(column.take(source))
    else:
        warn(f"In column {name!r}, the reward on an episode's final row was added to its last step.")
        values[rows[closing - 1]] += values[rows[closing]]
        reader.correct(replace(column, values=values))
