"""Ordering rows by a column of numbers or dates."""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from irlkit.data.tables.cells import CellReader
from irlkit.data.tables.header import looks_numeric
from irlkit.data.tables.table import is_arrow, is_blank, is_text
from irlkit.errors import IrlkitError


def readings_of_time(reader: CellReader, name: str, date_format: str | None) -> list[np.ndarray]:
    """The column as sortable numbers. There are two readings where day and month could be swapped."""
    cells = reader.table.columns[name]
    if not is_arrow(cells):
        raise IrlkitError(f"Column {name!r} holds vectors, not times.")
    if (
        pa.types.is_temporal(cells.type)
        or date_format
        or (is_text(cells) and not _is_number(cells[0].as_py()))
    ):
        if (blank := is_blank(cells)).any():
            raise reader.bad_cell(name, int(blank.argmax()), "is missing")
        if pa.types.is_temporal(cells.type):
            return [np.asarray(cells.cast(pa.int32() if cells.type.bit_width == 32 else pa.int64()))]
        return _dates(reader, name, cells.cast(pa.string()), date_format)
    column = reader.numbers(name)
    if column.missing.any():
        raise reader.bad_cell(name, int(column.missing.argmax()), "is missing")
    return [column.values]


def is_time_of_day(reader: CellReader, name: str) -> bool:
    cells = reader.table.columns[name]
    return re.match(r"\s*\d\d?:\d\d", str(cells[0])) is not None


def _is_number(text: str | None) -> bool:
    return text is None or (looks_numeric(text) and text.count(".") < 2)


def _dates(reader: CellReader, name: str, cells: Any, date_format: str | None) -> list[np.ndarray]:
    codes, texts = pd.factorize(cells.to_pandas().str.strip())
    with warnings.catch_warnings(action="ignore"):
        for attempt in _attempts(texts[0], date_format):
            parsed = [pd.to_datetime(texts, errors="coerce", utc=True, **options) for options in attempt]
            if whole := [dates.asi8[codes] for dates in parsed if not dates.hasnans]:
                return whole
    row = int(np.argmax(parsed[0].isna()[codes]))
    raise IrlkitError(
        f"In column {name!r}, {reader.table.place(row)}, {texts[codes[row]]!r} is not a time. Correct it, give "
        f"--date-format, or keep the rows in their order with --ignore {name}."
    )


def _attempts(example: str, date_format: str | None) -> list[list[dict[str, Any]]]:
    """Ways to parse, from the strictest. Those in one list are rivals."""
    if date_format:
        return [[{"format": date_format}]]
    guesses = {guess_datetime_format(example, dayfirst=dayfirst) for dayfirst in (False, True)}
    # No one writes the year, the day and then the month.
    formats = sorted(each for each in guesses if each and not re.match("%Y.%d", each))
    return [
        [{"format": "ISO8601"}],
        [{"format": each} for each in formats],
        [{"format": "mixed", "dayfirst": dayfirst} for dayfirst in (False, True)],
    ]


def order_by_time(name: str, group: np.ndarray, readings: list[np.ndarray]) -> np.ndarray | slice:
    """The rows by group and then by time; a slice where they are in that order already."""
    grouped: Any = slice(None) if (group[1:] >= group[:-1]).all() else np.argsort(group, kind="stable")
    same_group = group[grouped][1:] == group[grouped][:-1]
    if not readings or any(not (same_group & (t[grouped][1:] < t[grouped][:-1])).any() for t in readings):
        return grouped
    order, *others = (np.lexsort((times, group)) for times in readings)
    if any((other != order).any() for other in others):
        raise IrlkitError(
            f"The dates in column {name!r} could be day-first or month-first, and the order of the rows depends "
            "on it. Say which with --date-format, like '%d/%m/%Y'."
        )
    if (same_group & (np.diff(readings[0][order]) == 0)).any():
        raise IrlkitError(
            f"Column {name!r} both repeats a time and runs backwards within an episode, so it cannot order the "
            f"rows. Name the episodes' column with --episode, or keep the rows in their order with --ignore {name}."
        )
    return order
