"""What the cells of a column mean: numbers, flags or labels, however they are spelled."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from irlkit.data.frames import Frames, select_rows
from irlkit.data.labels import label_key
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.table import Table, as_array, is_arrow, is_text, unescape
from irlkit.errors import IrlkitError, listing, warn

_MISSING = ["", "na", "n/a", "nan", "#n/a", "null", "<na>", "nat"]
_TRUE, _FALSE = ["true", "yes", "wahr", "vrai"], ["false", "no", "falsch", "faux"]
_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)$"
_WITH_UNIT = r"^([$€£] ?[-+]?[\d.,]+|[-+]?[\d.,]*\d[.,]\d+ ?[^\d\s.,]{1,5}|[-+]?\d+( ?%| [a-z°/]{1,3}))$"
_NUMERAL = r"^[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?$"


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    values: Any
    """Numbers, a row each; where there are `labels`, positions among them. Meaningless where `missing`."""
    missing: np.ndarray
    labels: np.ndarray | None = None

    @property
    def is_integer(self) -> bool:
        return self.labels is None and self.values.dtype.kind in "iub"

    def take(self, rows: Any) -> Self:
        if isinstance(rows, slice):
            return self
        return replace(self, values=select_rows(self.values, rows), missing=self.missing[rows])


class CellReader:
    """Reads each column of a table when it is first wanted, so that unused ones cannot fail the import."""

    def __init__(self, table: Table, options: ImportOptions) -> None:
        self.table, self._options = table, options
        self._read: dict[str, Column] = {}

    def values(self, name: str) -> Column:
        """Numbers if most cells are numbers, and otherwise labels."""
        if name not in self._read:
            self._read[name] = self._checked(self._values(name))
        return self._read[name]

    def numbers(self, name: str) -> Column:
        column = self.values(name)
        if column.labels is not None and not column.missing.all():
            raise self.bad_cell(name, int(np.argmin(column.missing)), "is not a number")
        return column

    def flags(self, name: str) -> np.ndarray:
        """An empty cell is false."""
        column = self.values(name)
        if column.values.ndim > 1:
            raise IrlkitError(f"Column {name!r} holds vectors, not flags.")
        values = column.values
        if column.labels is not None:
            meaning = dict.fromkeys([*_TRUE, "t", "y", "x", "1"], 1) | dict.fromkeys(
                [*_FALSE, "f", "n", "0"], 0
            )
            values = np.array([meaning.get(label.casefold(), 2) for label in column.labels])[values]
        if (odd := np.flatnonzero((values != 0) & (values != 1) & ~column.missing)).size:
            raise self.bad_cell(name, odd[0], "is not a flag (1 or 0, true or false, yes or no)")
        return (values == 1) & ~column.missing

    def ids(self, name: str) -> tuple[np.ndarray, list[str]]:
        """Each row's id, numbered in order of appearance, and the ids' own names."""
        cells = self.table.columns[name]
        if not is_arrow(cells) or pa.types.is_nested(cells.type):
            raise IrlkitError(f"Column {name!r} holds vectors, not ids.")
        codes, texts = _encoded(cells, self.table.escaped)
        keys = [text.removesuffix(".0") if text[:-2].isdigit() else text for text in texts]
        if absent := [code for code, key in enumerate(keys) if key.casefold() in self._markers]:
            raise self.bad_cell(name, int(np.argmax(np.isin(codes, absent))), "is missing")
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        spellings: dict[str, str] = {}
        for key in () if self._options.keep_case else numbers:
            if (other := spellings.setdefault(key.casefold(), key)) != key:
                raise IrlkitError(
                    f"Column {name!r} has the ids {other!r} and {key!r}. If they are one, spell them alike; "
                    "if they are two, add --keep-case."
                )
        return np.array([numbers[key] for key in keys], np.int64)[codes], list(numbers)

    def correct(self, column: Column) -> None:
        self._read[column.name] = column

    def repeat_previous(self, name: str, rows: np.ndarray, gaps: np.ndarray, first: np.ndarray) -> np.ndarray:
        """Fill the `gaps` among `rows` from earlier in their episode, and return those that cannot be."""
        source = np.maximum.accumulate(np.where(gaps & ~first, 0, np.arange(len(rows))))
        filled = gaps & ~gaps[source]
        lookup = np.arange(len(self.table))
        lookup[rows[filled]] = rows[source[filled]]
        self.correct(self.values(name).take(lookup))
        if filled.any():
            warn(
                f"In column {name!r}, filled {np.count_nonzero(filled):,} missing value(s) with the previous one."
            )
        return gaps & ~filled

    def bad_cell(self, name: str, row: int, problem: str) -> IrlkitError:
        cells = self.table.columns[name]
        shown = (
            f" {text!r:.40}"
            if is_arrow(cells) and cells[int(row)].is_valid and (text := str(cells[int(row)]).strip())
            else ""
        )
        remedy = "Correct it or, if it marks a missing value, name it with --missing."
        if problem == "is missing":
            remedy = "Fill it in, or choose --on-missing previous or skip-episode."
        elif problem.startswith("is not in"):
            remedy = "Number the values as that space does."
        return IrlkitError(
            f"In column {name!r}, {self.table.place(int(row))}, the value{shown} {problem}. {remedy}"
        )

    @cached_property
    def _markers(self) -> list[str]:
        return _MISSING + [marker.strip().casefold() for marker in self._options.missing]

    def _values(self, name: str) -> Column:
        cells = self.table.columns[name]
        if not is_arrow(cells):
            return Column(name, cells, np.zeros(len(cells), bool))
        if pa.types.is_nested(cells.type):
            raise self._uneven(name, cells)
        if pa.types.is_decimal(cells.type) or pa.types.is_null(cells.type):
            cells = cells.cast(pa.float64())
        if pa.types.is_temporal(cells.type) or not (is_text(cells) or pa.types.is_primitive(cells.type)):
            raise IrlkitError(
                f"Column {name!r} holds {cells.type}, not numbers or labels. Leave it out with --ignore."
            )
        if not is_text(cells):
            return _numeric_column(name, cells)
        # With decimal commas about, "1.234" needs a closer look.
        if self._decimal != "," and (numbers := _cast(cells)) is not None:
            return _numeric_column(name, numbers)
        return self._from_text(name, cells)

    def _from_text(self, name: str, cells: Any) -> Column:
        text = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
        text = pc.if_else(pc.is_in(text, pa.array(self._markers)), None, text)
        present = len(text) - text.null_count
        if pc.any(pc.starts_with(text, "[")).as_py():
            return self._from_brackets(name, text)
        is_true, is_false = (pc.is_in(text, pa.array(words)) for words in (_TRUE, _FALSE))
        if pc.any(pc.is_in(text, pa.array(["true", "false"]))).as_py():
            text = pc.if_else(is_true, "1", pc.if_else(is_false, "0", text))
        if (numbers := _cast(numerals := self._with_decimal_point(text))) is not None:
            return _numeric_column(name, numbers)
        numerals = self._with_decimal_point(_plain_digits(text))
        valid = pc.match_substring_regex(numerals, _NUMBER)
        count = pc.sum(valid).as_py()
        # Measurements with their unit, like "12.5 kg", are bad numbers rather than labels.
        if 2 * max(count, pc.sum(pc.match_substring_regex(text, _WITH_UNIT)).as_py()) < present:
            return self._labelled(name, cells)
        numerals = pc.if_else(pc.equal(numerals, "none"), None, pc.utf8_ltrim(numerals, "+"))
        if count < len(numerals) - numerals.null_count:
            row = pc.index(pc.and_(pc.invert(valid), pc.is_valid(numerals)), True).as_py()
            raise self.bad_cell(name, row, "is not a number")
        return _numeric_column(name, _cast(numerals))

    def _from_brackets(self, name: str, text: Any) -> Column:
        """Vectors written into one cell, as pandas saves a column of arrays."""
        lists = pc.split_pattern_regex(pc.utf8_trim(text, "[] \n"), r"[\s,\[\]]+")
        for kind in (pa.int64(), pa.float64()):
            try:
                array = as_array(lists.cast(pa.list_(kind)))
            except pa.ArrowInvalid:
                continue
            if array is None:
                raise self._uneven(name, lists)
            return Column(name, array[:, 0] if array.shape[1] == 1 else array, np.zeros(len(array), bool))
        return self._labelled(name, self.table.columns[name])

    def _uneven(self, name: str, lists: Any) -> IrlkitError:
        sizes = np.asarray(pc.fill_null(pc.list_value_length(lists), 0))
        if (odd := np.flatnonzero((sizes != sizes[0]) & (sizes > 0))).size:
            return self.bad_cell(name, odd[0], f"has {sizes[odd[0]]} entries where the first has {sizes[0]}")
        return IrlkitError(f"Column {name!r} holds lists that are not all numbers of one shape.")

    def _labelled(self, name: str, cells: Any) -> Column:
        codes, texts = _encoded(cells, self.table.escaped)
        keys = texts if self._options.keep_case else [label_key(text) for text in texts]
        spelling: dict[str, str] = {}
        for code in np.argsort(-np.bincount(codes), kind="stable"):  # The commonest spelling stands for all.
            if texts[code].casefold() not in self._markers:
                spelling.setdefault(keys[code], texts[code])
        if merged := [text for key, text in zip(keys, texts, strict=True) if spelling.get(key, text) != text]:
            warn(
                f"In column {name!r}, took {listing(merged)} for other spellings. To keep them apart, add --keep-case."
            )
        ordered = sorted(spelling, key=lambda key: (key.casefold(), key))
        position = {key: index for index, key in enumerate(ordered)}
        values = np.array([position.get(key, -1) for key in keys], np.int64)[codes]
        return Column(
            name, np.maximum(values, 0), values < 0, np.array([spelling[key] for key in ordered] or [""])
        )

    def _checked(self, column: Column) -> Column:
        values = column.values
        if column.labels is not None or isinstance(values, Frames):
            return column
        if values.dtype.kind not in "iufb":
            raise IrlkitError(f"Column {column.name!r} holds {values.dtype}, not numbers.")
        markers = [_cast(pa.array([marker.replace(",", ".")])) for marker in self._options.missing]
        numbers = [marker[0].as_py() for marker in markers if marker is not None]
        if not numbers and np.isfinite(values).all():
            return column
        unusable = np.isin(values, numbers)
        if values.dtype.kind == "f":
            unusable |= np.isnan(values)
            if (infinite := np.argwhere(np.isinf(values) & ~unusable)).size:
                raise self.bad_cell(column.name, infinite[0, 0], "is infinite")
        return replace(column, missing=column.missing | unusable.reshape(len(values), -1).any(1))

    @cached_property
    def _decimal(self) -> str | None:
        """The table's decimal mark; None if it has no commas in numbers. "1,234" alone could be either."""
        if self._options.decimal:
            return self._options.decimal
        doubtful, points = None, False
        for name, cells in self.table.columns.items():
            if not is_text(cells):
                continue
            # A spread of rows stands for the table; a stray comma elsewhere is reported as a bad cell.
            sample = cells.take(np.arange(0, len(cells), max(1, len(cells) // 5000)))
            text = _plain_digits(pc.utf8_lower(pc.utf8_trim_whitespace(sample)))
            numerals = text.filter(pc.match_substring_regex(text, _NUMERAL))
            if _any(numerals, r"^[-+]?(\d*|\d{1,3}(\.\d{3})+),\d+(e.*)?$", unless=_grouped(",")):
                return ","
            points = points or _any(numerals, r"^[^.]*\.\d*(e.*)?$", unless=_grouped(r"\."))
            if _any(numerals, _grouped(",")):
                doubtful = doubtful or (name, numerals.filter(pc.match_substring(numerals, ","))[0].as_py())
        if doubtful and not points:
            raise IrlkitError(
                f"In column {doubtful[0]!r}, the comma in {doubtful[1]!r} could mark decimals or thousands. "
                "Say which mark is the decimal one, with --decimal , or --decimal ."
            )
        return "." if points else None

    def _with_decimal_point(self, text: Any) -> Any:
        if self._decimal == ",":
            if _any(text, r"^[^,]*\.[^,]*$", unless=_grouped(r"\.")):  # A column that was typed with points.
                return pc.replace_substring(text, ",", ".")
            return pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
        if not pc.any(pc.match_substring(text, ",")).as_py():
            return text
        grouped = pc.match_substring_regex(text, r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$")
        return pc.if_else(grouped, pc.replace_substring(text, ",", ""), text)


def _grouped(mark: str) -> str:
    return rf"^[-+]?[1-9]\d{{0,2}}({mark}\d{{3}})+$"


def _any(text: Any, pattern: str, unless: str | None = None) -> bool:
    found = text.filter(pc.match_substring_regex(text, pattern))
    return len(found) > (
        pc.sum(pc.match_substring_regex(found, unless), min_count=0).as_py() if unless else 0
    )


def _plain_digits(text: Any) -> Any:
    """Without a typographic minus, or spaces and apostrophes between thousands."""
    text = pc.replace_substring(text, "−", "-")
    return pc.replace_substring_regex(text, "(\\d)[ '’\u00a0\u202f](\\d{3})", r"\1\2")


def _cast(text: Any) -> Any:
    """Integers if every cell is written as one, else floats, else None."""
    blank = pc.equal(text, "")
    if pc.any(blank).as_py():
        text = pc.if_else(blank, None, text)
    for kind in (pa.int64(), pa.float64()):
        try:
            text[:100].cast(kind)  # Failing early is much cheaper.
            return text.cast(kind)
        except pa.ArrowInvalid:
            continue
    return None


def _numeric_column(name: str, cells: Any) -> Column:
    if pa.types.is_boolean(cells.type):
        cells = cells.cast(pa.int64())
    return Column(
        name, np.asarray(pc.fill_null(cells, 0) if cells.null_count else cells), np.asarray(cells.is_null())
    )


def _encoded(cells: Any, escaped: bool) -> tuple[np.ndarray, list[str]]:
    """Each cell's position among the distinct ones, and those as tidy text."""
    distinct = pc.unique(cells)
    texts = ["" if value is None else " ".join(str(value).split()) for value in distinct.to_pylist()]
    return np.asarray(pc.index_in(cells, distinct)), [*map(unescape, texts)] if escaped else texts
