"""Tables that are not demonstrations, such as models and features, read with the same tolerance."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from irlkit.data.tables.cells import CellReader, Column
from irlkit.data.tables.conventions import IDENTIFIER, matches
from irlkit.data.tables.files import read_table
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.table import Table
from irlkit.errors import IrlkitError, listing, warn


class PlainTable:
    """Columns by conventional name, with no cell missing."""

    def __init__(self, source: Any) -> None:
        options = ImportOptions()
        table = (
            Table.of_dataframe(source)
            if isinstance(source, pd.DataFrame)
            else read_table(Path(source), options)
        )
        if not len(table):
            raise IrlkitError("The table has no rows of data.")
        self._reader, self._names, self.place = CellReader(table, options), list(table.columns), table.place
        self._found: dict[str, str] = {}

    def find(self, pattern: str) -> str | None:
        """The matching column; of several, the one with the most telling (longest) name."""
        free = [name for name in self._names if name not in self._found.values() and matches(pattern, name)]
        if pattern not in self._found and free:
            self._found[pattern] = max(free, key=len)
        return self._found.get(pattern)

    def required(self, pattern: str, example: str) -> str:
        if (name := self.find(pattern)) is None:
            raise IrlkitError(f"The table needs a column called {example}. It has {listing(self._names)}.")
        return name

    def labels(self, name: str) -> np.ndarray:
        """Text or integers."""
        column = self._whole(self._reader.values(name))
        if column.labels is not None:
            return column.labels[column.values]
        if (fractions := np.flatnonzero(column.values % 1)).size:
            raise self._reader.bad_cell(name, fractions[0], "is neither a whole number nor a label")
        return column.values.astype(np.int64)

    def sorted_labels(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return np.unique(self.labels(name), return_inverse=True)

    def numbers(self, name: str) -> np.ndarray:
        return self._whole(self._reader.numbers(name)).values

    def flags(self, name: str) -> np.ndarray:
        return self._reader.flags(name)

    def remaining_numbers(self) -> dict[str, np.ndarray]:
        """The numeric columns that have no other part to play, ids aside."""
        rest = [name for name in self._names if name not in self._found.values()]
        usable = [
            name
            for name in rest
            if not matches(IDENTIFIER, name) and self._reader.values(name).labels is None
        ]
        if skipped := [name for name in rest if name not in usable and not name.startswith("unnamed ")]:
            warn(f"Left out the column(s) {listing(skipped)}: text and ids are not features.")
        return {name: self.numbers(name).astype(float) for name in usable}

    def _whole(self, column: Column) -> Column:
        if column.missing.any():
            raise IrlkitError(
                f"In column {column.name!r}, {self.place(int(column.missing.argmax()))}, a value is missing."
            )
        return column
