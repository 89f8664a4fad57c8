"""What the cells of a column mean: numbers, flags or labels, however they are spelled."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from irlkit.data.frames import Frames, select_rows
from irlkit.data.labels import label_key
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.table import Cells, Table, as_array, is_arrow, is_text, unescape
from irlkit.errors import IrlkitError, listing, warn

Selection = np.ndarray | slice
"""Some rows of a table in some order; a slice if they are all there, in their own."""

MISSING = ["", "na", "n/a", "nan", "#n/a", "null", "<na>", "nat"]
_TRUE, _FALSE = ["true", "yes", "wahr", "vrai"], ["false", "no", "falsch", "faux"]
_MOST_DOSES = 12
"""Whole numbers with a unit, like 10 mg, are labels if they take no more values than this, and those recur."""

# Rewritten in this order before a number is parsed: blanks between thousands, three ways to write a minus, infinity.
_SPELLINGS = [
    (r"\b[ '’](\d{3})\b", r"\1"),
    (r"[−–]", "-"),
    (r"^\((.*)\)$|^([^-]*)-$", r"-\1\2"),
    (r"^([-+]?)inf(inity)?$", r"\11e999"),
]
_QUANTITY = (
    r"^(?P<sign>[-+]?) ?(?P<currency>(?:[a-z]{0,2}\p{Sc}|usd|eur|gbp|chf|jpy)?) ?(?P<late_sign>-?)"
    r"(?P<digits>[\d.,]*\d[.,]?(?:e[-+]?\d+)?) ?(?P<unit>(?:[\pL\pS%‰][\pL\pS%/⁄*·. ]{0,11}[23]?)?)$"
)
_DIGITS = {
    mark: rf"^(\d*[{mark}]?\d*(e[-+]?\d+)?|[1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}}([{mark}]\d*)?)$"
    for mark, group in (".,", ",.")
}
"""The digits of a number under each decimal mark. The other mark parts thousands."""
_DATE = r"\d{1,4}([-/.])\d\d?\1\d{2,4}\b|\d{4}[-/]\d\d\b|\d\d?:\d\d|(\d\d?[ -])?[A-Za-z]{3,9}[ -](\d\d?, )?(19|20)\d\d$"


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    values: Cells
    """Numbers, a row each; where there are `labels`, positions among them. Meaningless where `missing`."""
    missing: np.ndarray
    labels: np.ndarray | None = None
    key: tuple[str, ...] | None = None
    """Where the column is a leaf of a nested Dict, the keys that lead to it."""

    @property
    def is_integer(self) -> bool:
        return self.labels is None and self.values.dtype.kind in "iub"

    @property
    def holds_dates(self) -> bool:
        return self.labels is not None and all(re.match(_DATE, label) for label in self.labels[:100])

    def take(self, rows: Selection) -> Self:
        if isinstance(rows, slice):
            return self
        return replace(self, values=select_rows(self.values, rows), missing=self.missing[rows])


class CellReader:
    """Reads each column of a table when it is first needed, so that an unused one has no effect."""

    def __init__(self, table: Table, options: ImportOptions, in_use: Sequence[str]) -> None:
        self.table, self.options, self._in_use = table, options, in_use
        self.kinds: dict[str, str] = {}
        """Columns known to be "labels", "discrete" or "continuous". That settles cells like 001 and 10 mg."""
        self.units: dict[str, str] = {}
        self.decimal: str | None = options.decimal
        """The decimal mark of numbers that do not show theirs, once it is known."""
        self.usual_decimal: str | None = None
        """The mark to assume if no column in use shows one."""
        self._markers = MISSING + [marker.strip().casefold() for marker in options.missing]
        self._read: dict[str, Column] = {}

    def values(self, name: str) -> Column:
        """Read a column as numbers if most cells are numbers, and otherwise as labels."""
        if name not in self._read:
            self._read[name] = replace(self._checked(self._values(name)), key=self.table.keys.get(name))
        return self._read[name]

    def numbers(self, name: str) -> Column:
        self.kinds[name] = "continuous"
        column = self.values(name)
        if column.labels is not None and not column.missing.all():
            raise self.bad_cell(name, int(np.argmin(column.missing)), "is not a number")
        return column

    def flags(self, name: str) -> np.ndarray:
        """Read a column as true or false. An empty cell is false."""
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
        """Return each row's id, numbered in order of appearance, and the ids' own names."""
        codes, keys = self.texts(name)
        if absent := [code for code, key in enumerate(keys) if key.casefold() in self._markers]:
            raise self.bad_cell(name, int(np.argmax(np.isin(codes, absent))), "is missing")
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        spellings: dict[str, str] = {}
        for key in () if self.options.keep_case else numbers:
            if (other := spellings.setdefault(key.casefold(), key)) != key:
                raise IrlkitError(
                    f"Column {name!r} has the ids {other!r} and {key!r}. If they are one, spell them alike; "
                    "if they are two, add --keep-case."
                )
        return np.array([numbers[key] for key in keys], np.int64)[codes], list(numbers)

    def labels(self, name: str) -> Column:
        """Read a column as labels, whatever they look like. The commonest spelling of each stands for all."""
        codes, texts = self.texts(name)
        keys = texts if self.options.keep_case else [label_key(text) for text in texts]
        spelling: dict[str, str] = {}
        for code in np.argsort(-np.bincount(codes), kind="stable"):
            if texts[code].casefold() not in self._markers:
                spelling.setdefault(keys[code], texts[code])
        if merged := [text for key, text in zip(keys, texts, strict=True) if spelling.get(key, text) != text]:
            warn(
                f"In column {name!r}, took {listing(merged)} for other spellings. To keep them apart, add --keep-case."
            )
        ordered = sorted(spelling, key=lambda key: (key.casefold(), key))
        position = {key: index for index, key in enumerate(ordered)}
        values = np.array([position.get(key, -1) for key in keys], np.int64)[codes]
        labels = np.array([spelling[key] for key in ordered] or [""])
        return Column(name, np.maximum(values, 0), values < 0, labels)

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

    def bad_cell(self, name: str, row: int, problem: str, remedy: str | None = None) -> IrlkitError:
        cells = self.table.columns[name]
        text = str(cells[int(row)]).strip() if is_arrow(cells) and cells[int(row)].is_valid else ""
        if remedy is None and problem == "is missing":
            remedy = "Fill it in, or choose --on-missing previous or skip-episode."
        remedy = remedy or "Correct it or, if it marks a missing value, name it with --missing."
        value = f"value {text!r:.40}" if text else "value"
        return IrlkitError(
            f"In column {name!r}, {self.table.place(int(row))}, the {value} {problem}. {remedy}"
        )

    def _values(self, name: str) -> Column:
        cells = self.table.columns[name]
        if not is_arrow(cells):
            return Column(name, cells, np.zeros(len(cells), bool))
        if pa.types.is_nested(cells.type):
            raise self._uneven(name, cells)
        if self.kinds.get(name) == "labels":
            return self.labels(name)
        if pa.types.is_decimal(cells.type) or pa.types.is_null(cells.type):
            cells = cells.cast(pa.float64())
        if pa.types.is_temporal(cells.type) or not (is_text(cells) or pa.types.is_primitive(cells.type)):
            raise IrlkitError(
                f"Column {name!r} holds {cells.type}, not numbers or labels. Leave it out with --ignore."
            )
        if (numbers := self._bare_numbers(name, cells) if is_text(cells) else cells) is not None:
            return _numeric_column(name, numbers)
        codes, distinct = _encoded(cells)
        text = self._tidy(distinct)
        if pc.any(pc.starts_with(text, "[")).as_py():
            return self._vectors(name, text.take(codes))
        if (numbers := self._bare_numbers(name, text)) is None:
            numbers = self._quantities(name, text, codes)
        return self.labels(name) if numbers is None else _numeric_column(name, numbers).take(codes)

    def _tidy(self, cells: Cells) -> Cells:
        """Trim and lower the text, with null for missing values, and 1 and 0 for true and false."""
        text = pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_normalize(cells, "NFKC")))
        text = pc.if_else(pc.is_in(text, pa.array(self._markers)), None, text)
        if pc.any(pc.is_in(text, pa.array(["true", "false"]))).as_py():
            is_true, is_false = (pc.is_in(text, pa.array(words)) for words in (_TRUE, _FALSE))
            text = pc.if_else(is_true, "1", pc.if_else(is_false, "0", text))
        return text

    def _bare_numbers(self, name: str, text: Cells) -> Cells | None:
        """Convert text that holds nothing but digits, signs and decimal marks. This is the fast, usual case."""
        head = _cast(pc.replace_substring(text[:100], ",", "."))
        if head is not None and pa.types.is_integer(head.type) and (integers := _cast(text, [pa.int64()])):
            padded = pc.and_(pc.starts_with(text, "0"), pc.greater(pc.binary_length(text), 1))
            return None if pc.any(padded).as_py() else integers
        if head is None or self._decimal_of(name) == ".":
            return head and _cast(text, [pa.float64()])
        has_points = pc.any(pc.match_substring(text, ".")).as_py()
        return None if has_points else _cast(pc.replace_substring(text, ",", "."), [pa.float64()])

    def _quantities(self, name: str, text: Cells, codes: np.ndarray) -> Cells | None:
        """Convert distinct cells with thousands marks, a unit or a currency. Return None if they are labels."""
        sign, digits, units = _parts_of_numbers(text)
        counts, present = np.bincount(codes), np.asarray(text.is_valid())
        is_number = np.asarray(digits.is_valid())
        if not is_number.any():
            return None
        unit_codes, distinct_units = _encoded(units)
        commonest = np.bincount(unit_codes, counts * is_number).argmax()
        unit, kind = distinct_units[commonest].as_py(), self.kinds.get(name)
        has_unit = is_number & (unit_codes == commonest)
        if 2 * counts[has_unit].sum() < counts[present].sum() and (
            kind != "continuous" or not is_number.all()
        ):
            return None
        is_whole = not pc.any(pc.match_substring_regex(digits, "[.,]")).as_py()
        is_code = is_whole and not unit and pc.any(pc.match_substring_regex(digits, r"^0\d")).as_py()
        is_dose = is_whole and unit[:1].isalpha() and present.sum() <= min(_MOST_DOSES, len(codes) / 2)
        is_choice = kind == "discrete" and (
            unit or (is_number[present].all() and not has_unit[present].all())
        )
        if kind != "continuous" and (is_code or is_dose or is_choice):
            return None

        mark = self._decimal_of(name)
        present = present & ~np.asarray(pc.fill_null(pc.equal(text, "none"), False))
        is_valid = np.asarray(pc.fill_null(pc.match_substring_regex(digits, _DIGITS[mark]), False))
        if (bad := present & ~is_valid).any():
            under = f" with {mark!r} as the --decimal mark" if is_number[bad].all() else ""
            raise self.bad_cell(name, int(bad[codes].argmax()), f"is not a number{under}")
        plain = pc.replace_substring(pc.replace_substring(digits, ",."[mark == ","], ""), ",", ".")
        numbers: Cells = _cast(pc.binary_join_element_wise(sign, plain, ""))
        if (bad := present & ~has_unit & (numbers.to_numpy(zero_copy_only=False) != 0)).any():
            problem = f"is not in {unit!r}, as the others are" if unit else "is not a number"
            raise self.bad_cell(name, int(bad[codes].argmax()), problem)
        if unit:
            self.units[name] = unit
            warn(f"Read column {name!r} as numbers, without their {unit!r}.")
        return numbers

    def _decimal_of(self, name: str) -> str:
        """Settle a column's decimal mark: as stated, as its cells show, or as the other columns in use do."""
        if self.options.decimal:
            return self.options.decimal
        mark, example = self._shown_decimal(name)
        if mark or example is None:
            self.decimal = self.decimal or mark
            return mark or "."
        marks = {self._shown_decimal(other)[0] for other in self._in_use} - {None} or {self.usual_decimal}
        # Files with semicolons mostly have decimal commas, and those with commas decimal points.
        if marks == {None} and "." in example and self.table.separator != ";":
            return "."
        if marks == {"."} or (marks == {","} and self.table.separator != ","):
            self.decimal = "." if marks == {"."} else ","
            return self.decimal
        raise IrlkitError(
            f"In column {name!r}, the mark in {example!r} could part decimals or thousands. Say which mark is "
            "the decimal one, with --decimal . or --decimal ,"
        )

    def _shown_decimal(self, name: str) -> tuple[str | None, str | None]:
        """Return the decimal mark that a column shows, or else any number, like 1,250, that could have either."""
        cells, marked = self.table.columns[name], []
        for size in (1000, len(cells)) if is_text(cells) else ():
            text = self._tidy(pc.unique(cells[:size])).drop_null()
            digits = _parts_of_numbers(text)[1].drop_null()
            if 2 * len(digits) < len(text) - 2:
                break
            marked = digits.filter(pc.match_substring_regex(digits, "[.,]"))
            point, comma = (np.asarray(pc.match_substring_regex(marked, _DIGITS[mark])) for mark in ".,")
            if (point != comma).any():
                return ".,"[int(comma.sum() > point.sum())], None
            marked = marked.filter(point)
        return None, marked[0].as_py() if len(marked) else None

    def _vectors(self, name: str, text: Cells) -> Column:
        """Read vectors that are written into one cell, as pandas saves a column of arrays."""
        lists = pc.split_pattern_regex(pc.utf8_trim(text, "[] \n"), r"[\s,\[\]]+")
        if (numbers := _cast(lists, [pa.list_(pa.int64()), pa.list_(pa.float64())])) is None:
            return self.labels(name)
        if (array := as_array(numbers)) is None:
            raise self._uneven(name, lists)
        return Column(name, array[:, 0] if array.shape[1] == 1 else array, np.zeros(len(array), bool))

    def _uneven(self, name: str, lists: Cells) -> IrlkitError:
        sizes = np.asarray(pc.fill_null(pc.list_value_length(lists), 0))
        if (odd := np.flatnonzero((sizes != sizes[0]) & (sizes > 0))).size:
            return self.bad_cell(name, odd[0], f"has {sizes[odd[0]]} entries where the first has {sizes[0]}")
        return IrlkitError(f"Column {name!r} holds lists that are not all numbers of one shape.")

    def texts(self, name: str) -> tuple[np.ndarray, list[str]]:
        """Return each cell's position among the distinct ones, and those as tidy text. 12.0 is 12."""
        cells = self.table.columns[name]
        if not is_arrow(cells) or pa.types.is_nested(cells.type):
            raise IrlkitError(f"Column {name!r} holds vectors, not ids or labels.")
        codes, distinct = _encoded(cells)
        texts = ["" if value is None else " ".join(str(value).split()) for value in distinct.to_pylist()]
        texts = [text.removesuffix(".0") if text[:-2].isdigit() else text for text in texts]
        return codes, [*map(unescape, texts)] if self.table.separator else texts

    def _checked(self, column: Column) -> Column:
        """Mark NaN and the numeric markers as missing, and refuse infinities."""
        values = column.values
        if column.labels is not None or isinstance(values, Frames):
            return column
        if values.dtype.kind not in "iufb":
            raise IrlkitError(f"Column {column.name!r} holds {values.dtype}, not numbers.")
        markers = [_cast(pa.array([marker.replace(",", ".")])) for marker in self.options.missing]
        numbers = [marker[0].as_py() for marker in markers if marker is not None]
        if not numbers and np.isfinite(values).all():
            return column
        unusable = np.isin(values, np.array(numbers, values.dtype if values.dtype.kind == "f" else None))
        if values.dtype.kind == "f":
            unusable |= np.isnan(values)
            if (infinite := np.argwhere(np.isinf(values) & ~unusable)).size:
                raise self.bad_cell(column.name, infinite[0, 0], "is infinite")
        return replace(column, missing=column.missing | unusable.reshape(len(values), -1).any(1))


def _parts_of_numbers(text: Cells) -> tuple[Cells, Cells, Cells]:
    """Split tidy text into a sign, digits and a unit or currency. They are null where it is not a number."""
    text = text.cast(pa.string())
    for pattern, replacement in _SPELLINGS:
        text = pc.replace_substring_regex(text, pattern, replacement)
    sign, currency, late_sign, digits, unit = pc.extract_regex(text, _QUANTITY).flatten()
    is_negative = pc.or_(pc.equal(sign, "-"), pc.equal(late_sign, "-"))
    singular = pc.replace_substring_regex(unit, r"(\pL\pL)s$", r"\1")
    return pc.if_else(is_negative, "-", ""), digits, pc.binary_join_element_wise(currency, singular, "")


def _cast(text: Cells, kinds: Sequence[pa.DataType] = (pa.int64(), pa.float64())) -> Cells | None:
    """Convert text to the first of the types that all of it fits, if any."""
    for kind in kinds:
        try:
            return text.cast(kind)
        except pa.ArrowInvalid:
            continue
    return None


def _numeric_column(name: str, cells: Cells) -> Column:
    if pa.types.is_boolean(cells.type):
        cells = cells.cast(pa.int64())
    values = np.asarray(pc.fill_null(cells, 0) if cells.null_count else cells)
    return Column(
        name, values, np.asarray(cells.is_null()) if cells.null_count else np.zeros(len(cells), bool)
    )


def _encoded(cells: Cells) -> tuple[np.ndarray, pa.Array]:
    """Return each cell's position among the distinct ones, and those."""
    distinct = pc.unique(cells)
    return np.asarray(pc.index_in(cells, distinct)), distinct
