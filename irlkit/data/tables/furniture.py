"""The rows around a sheet's data: titles, the header, its repeats, and totals."""

import re
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from irlkit.data.tables.header import find_header
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.table import Table, is_text
from irlkit.errors import IrlkitError, warn


def header_position(rows: list[list[str]], options: ImportOptions) -> int | None:
    if options.header_row is None:
        return find_header(rows, options.named_columns)
    return (
        options.header_row - 1 if options.header_row <= len(rows) and rows[options.header_row - 1] else None
    )


def without_furniture(table: Table, header: list[str]) -> Table:
    """Leave out repeats of the header, as in files that were joined, and a row of totals at the foot."""
    if not len(table):
        return table
    columns = list(table.columns.values())
    rows = np.zeros(0, int)
    if all(map(is_text, columns)):
        rows = np.flatnonzero(
            np.all([pc.equal(cells, name) for cells, name in zip(columns, header, strict=True)], 0)
        )
    foot = next((text for cells in columns if (text := str(cells[-1].as_py() or "").strip())), "")
    if (
        re.fullmatch(r"(?i)((grand )?totals?|sum|summe|average):?", foot)
        and foot not in columns[0][:-1].unique().to_pylist()
    ):
        rows = np.append(rows, len(table) - 1)
    if not rows.size:
        return table
    warn(f"Left out {rows.size:,} row(s) of headings or totals, first {table.place(int(rows[0]))}.")
    return table.take(np.delete(np.arange(len(table)), rows))


def no_header(path: Path) -> IrlkitError:
    return IrlkitError(
        f"Found no row of column names in {path}. Add one above the data or, if it is there, give its "
        "number with --header-row."
    )


def note_title(path: Path, rows: list[list[str]]) -> None:
    if titles := [" ".join(row).strip() for row in rows if "".join(row).strip()]:
        warn(f"Skipped {len(titles)} row(s) above the header of {path.name}, beginning {titles[0]!r:.60}.")
