"""New rows of a table as observations for a policy that was learned from one."""

from dataclasses import replace

import pandas as pd

from irlkit.data.labels import respelled
from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, leaves
from irlkit.data.tables.cells import CellReader, Column
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.roles import select
from irlkit.data.tables.space_inference import arrange
from irlkit.data.tables.table import Table, is_arrow
from irlkit.errors import IrlkitError


def observations_in(source: pd.DataFrame | Table, schema: Schema) -> Leaves:
    table = Table.of_dataframe(source) if isinstance(source, pd.DataFrame) else source
    if not len(table):
        raise IrlkitError("The table has no rows of data.")
    vectors = {name for name, cells in table.columns.items() if not is_arrow(cells)}
    wanted = [
        stem if (stem := name.rpartition("_")[0]) in vectors else name for name in schema.observation_columns
    ]
    reader = CellReader(table, ImportOptions(keep_case=True))
    columns = [reader.values(name) for name in select(list(table.columns), wanted)]
    for column in columns:
        if column.missing.any():
            raise reader.bad_cell(column.name, int(column.missing.argmax()), "is missing")
    known = [
        str(label)
        for leaf in leaves(schema.observation_space).values()
        for label in getattr(leaf, "labels", ())
    ]
    return arrange(
        [_respelled(column, known) for column in columns], schema.observation_space, "obs", reader.bad_cell
    )


def _respelled(column: Column, known: list[str]) -> Column:
    if column.labels is None:
        return column
    return replace(column, labels=respelled(column.labels, known))
