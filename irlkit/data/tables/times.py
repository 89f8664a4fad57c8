"""A table's clock: the order that it gives the rows, and where it starts again or skips."""

import re
import shlex
import warnings
from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from irlkit.data.tables.cells import CellReader, Selection
from irlkit.data.tables.conventions import STEP_COUNTER, TIMESTAMP, matches
from irlkit.data.tables.table import is_arrow, is_blank, is_text
from irlkit.errors import IrlkitError, warn

_LONGEST_PAUSE = 5
"""In ticks of a regular clock. A long weekend in daily data is no gap."""


class Clock:
    """One or more columns of times, as sortable numbers."""

    def __init__(self, reader: CellReader, names: Sequence[str]) -> None:
        self.name, self._stated = shlex.join(names), bool(reader.options.time)
        self._holds_dates = all(_holds_dates(reader, name) for name in names)
        self._time_of_day = is_time_of_day(reader, names[0])
        self.readings = [self._joined(each) for each in product(*(_readings(reader, name) for name in names))]
        """There are two where the day and the month could be swapped."""

    def restarts(self, order: Selection) -> np.ndarray:
        """Find the rows, in `order`, at which the clock goes back."""
        times = self.readings[0][order]
        return np.append(False, times[1:] < times[:-1])

    def runs_forward(self, order: Selection, first: np.ndarray) -> list[np.ndarray]:
        """Return the readings that never decrease within an episode."""
        ordered = (times[order] for times in self.readings)
        return [times for times in ordered if ((times[1:] >= times[:-1]) | first[1:]).all()]

    def order(self, group: np.ndarray) -> np.ndarray:
        """Sort the rows by group and then by time. A guessed column must plainly be a clock."""
        order, *others = (np.lexsort((times, group)) for times in self.readings)
        if any((other != order).any() for other in others):
            raise IrlkitError(
                f"The dates in {self.name} could be day-first or month-first, and the order of the rows "
                "depends on it. Say which with --date-format, like '%d/%m/%Y'."
            )
        ticks = np.diff(self.readings[0][order])[np.diff(group[order]) == 0]
        # Months wrap round, clocks pass midnight, and a time may be a duration. Dates and even ticks rule those out.
        doubtful = self._time_of_day or not (self._holds_dates or matches(TIMESTAMP, self.name))
        if not ticks.all() or (doubtful and not self._stated and not np.allclose(ticks, ticks[0])):
            remedy = f"--time {self.name}" if ticks.all() else "--episode or a finer --time, as it repeats"
            raise IrlkitError(
                f"Column {self.name!r} is taken for the time, but the rows are not in its order. To sort by it, "
                f"add {remedy}. If it is a feature, list the features with --obs; if neither, --ignore it."
            )
        if not self._stated:
            warn(f"Sorted each episode's rows by {self.name!r}.")
        return order

    def gaps(self, order: Selection, first: np.ndarray) -> np.ndarray:
        """Find the rows, in `order`, before which a regular clock skips some steps."""
        readings, skips = self.runs_forward(order, first), np.zeros(len(first), bool)
        # Calendars that are written as numbers, like 202412, skip by themselves.
        is_calendar = matches("date|period|month", self.name) and not self._holds_dates
        if is_calendar or not readings or first[1:].all():
            return skips
        skips[1:] = ~first[1:]
        for times in readings:
            ticks = np.diff(times)
            usual = np.median(within := ticks[~first[1:]])
            is_regular = usual > 0 and np.mean(np.abs(within - usual) <= usual / 2) >= 0.75
            longest = 1.5 if matches(STEP_COUNTER, self.name) else _LONGEST_PAUSE
            skips[1:] &= is_regular and ticks > longest * usual
        return skips

    def _joined(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """A date and a time of day add up. Numbers, like a year and a month, give a rank."""
        if len(parts) == 1 or self._holds_dates:
            return sum(parts[1:], parts[0])
        return np.unique(np.column_stack(parts), axis=0, return_inverse=True)[1]


def is_time_of_day(reader: CellReader, name: str) -> bool:
    return re.match(r"\s*\d\d?:\d\d", str(reader.table.columns[name][0])) is not None


def _holds_dates(reader: CellReader, name: str) -> bool:
    cells = reader.table.columns[name]
    if is_arrow(cells) and (pa.types.is_temporal(cells.type) or reader.options.date_format):
        return True
    return is_text(cells) and bool(re.search(r"\d[-/:]\d|\.\d\d?\.|[a-zA-Z]{3}\W*\d|\dT\d", str(cells[0])))


def _readings(reader: CellReader, name: str) -> list[np.ndarray]:
    cells = reader.table.columns[name]
    remedy = f"Correct it, give --date-format, or keep the rows in their order with --ignore {name}."
    if not _holds_dates(reader, name):
        reader.table.refuse(name, reader.numbers(name).missing, "is missing", remedy)
        return [reader.numbers(name).values]
    reader.table.refuse(name, is_blank(cells), "is missing", remedy)
    if pa.types.is_duration(cells.type) or pa.types.is_timestamp(cells.type):
        return [pd.Index(cells.to_pandas()).as_unit("us").asi8]
    codes, texts = pd.factorize(cells.cast(pa.string()).to_pandas().str.strip())
    beside_date = is_time_of_day(reader, name) and len(reader.options.time) != 1
    stated = None if beside_date or pa.types.is_temporal(cells.type) else reader.options.date_format
    parse = partial(pd.to_datetime, texts, errors="coerce", utc=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = [parse(format=stated or each, dayfirst=first) for each, first in _formats(texts[0])]
    except (ValueError, OverflowError, re.error) as error:
        raise IrlkitError(f"Cannot read the dates in column {name!r}: {error}. {remedy}") from None
    reader.table.refuse(
        name, min((dates.isna()[codes] for dates in parsed), key=np.sum), "is not a time", remedy
    )
    return [dates.as_unit("us").asi8[codes] for dates in parsed if not dates.hasnans]


def _formats(example: str) -> list[tuple[str, bool]]:
    """List the formats that a column may have, each with whether the day comes first."""
    if re.match(r"\d{4}[-/.]?\d", example):
        return [("ISO8601", False)]
    if not re.match(r"\d\d?[-/.]\d", example):  # The month is a word, or there is none.
        return [("mixed", False)]
    return [(guess_datetime_format(example, dayfirst) or "mixed", dayfirst) for dayfirst in (False, True)]
