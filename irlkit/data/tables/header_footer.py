"""The rows around a sheet's data: titles, the header and its repeats, units, and totals."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow.compute as pc

from irlkit.data.tables.cells import MISSING
from irlkit.data.tables.conventions import is_conventional, role_of
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.table import Cells, Table, is_blank, is_text
from irlkit.errors import IrlkitError, warn

SAMPLE_ROWS = 200
"""How many of a file's first rows are looked at to find its separator and its header."""

Rows = Sequence[Sequence[str]]

_NUMBER = re.compile(r"[-+−(]?[$€£¥]? ?[.,]?\d[\d.,\u00a0\u202f]*([eE][-+]?\d+)?([-)]| ?[^\d\s_]{1,4})?")
_TOTAL = r"(?i)^ *((.+ )?(sub-?)?totals?|total (for|of) .+|sum|summe|gesamt|average|mean):? *$"


def header_position(rows: Rows, options: ImportOptions) -> int | None:
    """Find the header among a file's first rows. It is -1 if the options say that there is none."""
    if options.header_row is not None:
        return options.header_row - 1 if options.header_row <= len(rows) else None
    named = [*options.episode, *options.obs, *options.action, *options.time, options.reward or ""]
    return _find_header(rows, {name.casefold() for name in named if name})


def column_names(rows: Rows, header: int | None, file: str) -> list[str]:
    """Return the names in the header, with a note of the titles above it."""
    if header == -1 and any(rows):
        return [str(number + 1) for number in range(max(map(len, rows)))]
    if header is None or header < 0 or not rows[header]:
        raise IrlkitError(
            f"Found no row of column names in {file}. Add one above the data, or give its number with "
            "--header-row. With --header-row 0, the columns are called 1, 2, 3 and so on."
        )
    if titles := [" ".join(row).strip() for row in rows[:header] if "".join(row).strip()]:
        warn(f"Skipped {len(titles)} row(s) above the header of {file}, beginning {titles[0]!r:.60}.")
    return list(rows[header])


def without_extra_rows(table: Table, first_rows: Rows, header: list[str], options: ImportOptions) -> Table:
    """Leave out the units below the header, its repeats in files that were joined, and the totals.

    `first_rows` is the text of the table's first rows.
    """
    if not len(table):
        return table
    numeric = _numeric_columns([row for row in first_rows if "".join(row).strip()])
    markers = {*MISSING, *(marker.casefold() for marker in options.missing)}
    units = 0
    while units < min(2, len(first_rows)) and _holds_units(first_rows[units:], numeric, markers):
        units += 1
    totals = [
        _totals(table, name, j in numeric or name in options.episode or role_of(name) == "episode")
        for j, (name, cells) in enumerate(table.columns.items())
        if is_text(cells) and (j == 0 or j not in numeric)
    ]
    extra = {
        "units": np.arange(units),
        "column names": _repeats(list(table.columns.values()), header),
        "totals": np.unique(np.concatenate([np.zeros(0, int), *totals])),
    }
    for kind, rows in extra.items():
        if rows.size:
            warn(f"Left out {rows.size:,} row(s) of {kind}, first {table.place(int(rows[0]))}.")
    return table.without(np.concatenate(list(extra.values())))


def _find_header(rows: Rows, named: Collection[str]) -> int | None:
    """The header is a full row with words above the numbers, and nothing but titles above it."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    counts = sorted(count for count in filled if count)
    if not counts:
        return None
    usual = counts[len(counts) // 2]
    # An index column has no name.
    full = [i for i, row in enumerate(rows) if filled[i] and filled[i] + (not row[0].strip()) >= usual]
    numeric = _numeric_columns([rows[i] for i in full[len(full) // 2 :]])
    candidates: list[int] = []
    for i in full:
        cells = [rows[i][j].strip() for j in numeric if j < len(rows[i])]
        if not numeric or any(cell and not _is_number(cell) for cell in cells):
            candidates.append(i)
        elif candidates:
            break
    data = (i for i, row in enumerate(rows) if i in full and 2 * sum(map(_is_number, row)) > usual)
    last = min(next(data, len(rows)), candidates[0] + 20) if candidates else 0

    def likeness(i: int) -> tuple[int, int, int]:
        """A header holds the names that the user gave, or usual ones that are not also labels below it."""
        cells = [cell.strip().casefold() for cell in rows[i]]
        usual_names = sum(is_conventional(cell) and not _recurs(rows[i:], j) for j, cell in enumerate(cells))
        return sum(cell in named for cell in cells), usual_names, filled[i]

    return max((i for i in candidates if i <= last), key=likeness, default=None)  # Between equals, the first.


def _is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text.strip()) is not None


def _numeric_columns(rows: Rows) -> set[int]:
    counts = np.bincount([j for row in rows for j, cell in enumerate(row) if _is_number(cell)], minlength=1)
    return set(np.flatnonzero(2 * counts > len(rows)).tolist())


def _recurs(rows: Rows, j: int) -> bool:
    """Whether the first row's cell in column `j` is found again in a different row."""
    return any(row[j : j + 1] == rows[0][j : j + 1] and row != rows[0] for row in rows[1:])


def _holds_units(rows: Rows, numeric: set[int], markers: set[str]) -> bool:
    """Whether the first row has words above the numbers, and nothing that could be data elsewhere."""
    filled = {j: cell.strip() for j, cell in enumerate(rows[0]) if cell.strip().casefold() not in markers}
    words = [j for j in filled if j in numeric]
    if not words or any(_is_number(cell) or _recurs(rows, j) for j, cell in filled.items()):
        return False
    return len(words) > 1 or all(cell[0] in "-[(" for j, cell in filled.items() if j not in numeric)


def _repeats(columns: list[Cells], header: list[str]) -> np.ndarray:
    if not all(map(is_text, columns)):
        return np.zeros(0, int)
    rows = np.flatnonzero(pc.equal(columns[0], header[0]))
    for cells, name in zip(columns[1:], header[1:], strict=False):
        rows = rows[np.asarray(pc.equal(cells.take(rows), name))] if rows.size else rows
    return rows


def _totals(table: Table, name: str, holds_no_labels: bool) -> np.ndarray:
    """Find the rows that a column calls totals, unless that is one of its labels, like an "average" rating."""
    cells = table.columns[name]
    words = pc.unique(cells)
    words = words.filter(pc.match_substring_regex(words, _TOTAL))
    if not len(words):
        return np.zeros(0, int)
    rows = np.flatnonzero(pc.is_in(cells, words))
    if holds_no_labels:
        return rows
    says_so = pc.all(pc.match_substring_regex(words, "(?i)(sub-?|grand )total")).as_py()
    says_total = pc.all(pc.match_substring_regex(words, "(?i)total|sum")).as_py()
    closes_table = name == next(iter(table.columns)) and rows[0] == len(table) - 1 and says_total
    gaps = np.sum([is_blank(each.take(rows)) for each in table.columns.values()], 0)
    usual_gaps = sum(2 * is_blank(each).sum() > len(table) for each in table.columns.values())
    return rows if says_so or closes_table or (says_total and (gaps > usual_gaps).all()) else rows[:0]
