"""CSV and its relatives, as people save them."""

import csv
import io
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pyarrow as pa
from bs4.dammit import UnicodeDammit
from pyarrow import csv as arrow_csv

from irlkit.data.tables.conventions import CONVENTIONS, matches
from irlkit.data.tables.furniture import header_position, no_header, note_title, without_furniture
from irlkit.data.tables.header import SAMPLE_ROWS
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.table import Table
from irlkit.errors import IrlkitError

# Between equals the first wins, so that decimal commas are not taken for separators.
_SEPARATORS = "\t;,| "
_SAMPLE_CHARACTERS = 2**22


def read_text(path: Path, encoding: str | None) -> str:
    named = [encoding] if encoding else []
    return (
        UnicodeDammit(path.read_bytes(), named, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    )


def read_delimited(path: Path, text: str, options: ImportOptions) -> Table:
    separator = (options.separator or "").replace("\\t", "\t")
    if len(separator) > 1:
        raise IrlkitError(f"The separator must be one character, not {separator!r}.")
    samples = {each: _first_rows(text, each) for each in separator or _SEPARATORS}
    headers = {each: header_position(rows, options) for each, rows in samples.items()}
    separator = max(samples, key=lambda each: _agreement(samples[each], headers[each], each))
    rows, header = samples[separator], headers[separator]
    if header is None or (len(rows[header]) == 1 and "," in rows[header][0]):
        raise no_header(path)
    note_title(path, rows[:header])
    names = [name.lstrip("# ") or name for name in rows[header]]
    if separator == " " and names[0] == "#":  # As numpy.savetxt writes a header.
        names = names[1:]
    columns = None
    # The ids 1.1 and 1.10 differ only as text.
    ids = [
        name.casefold() in map(str.casefold, options.episode)
        or matches("|".join(CONVENTIONS["episode"]), name)
        for name in names
    ]
    plain = _plain_types(rows[header + 1 :], len(names))
    plain = [
        pa.string() if is_id and kind == pa.float64() else kind
        for is_id, kind in zip(ids, plain, strict=True)
    ]
    # From the fastest way to the most forgiving.
    for types in (plain, [pa.string()] * len(names)):
        with suppress(pa.ArrowInvalid):
            columns = columns or _regular_cells(path, text, separator, header + 1, types)
    columns = columns or _ragged_cells(path, text, separator, header + 1, len(names))
    table = Table.of(
        list(zip(names, columns, strict=True)),
        lambda row: f"row {row + header + 2} of {path.name}",
        escaped=True,
    )
    return without_furniture(table, rows[header])


def _first_rows(text: str, separator: str) -> list[list[str]]:
    lines = io.StringIO(text[:_SAMPLE_CHARACTERS], newline="")
    try:
        return list(islice(csv.reader(lines, delimiter=separator, skipinitialspace=True), SAMPLE_ROWS))
    except csv.Error:
        return []


def _agreement(rows: list[list[str]], header: int | None, separator: str) -> tuple[bool, bool, float]:
    """How well a separator explains the file: several named columns, and rows as wide as the header."""
    if header is None:
        return False, separator != " ", 0.0
    width, body = len(rows[header]), [row for row in rows[header + 1 :] if "".join(row).strip()]
    share = sum(abs(len(row) - width) <= (separator == " ") for row in body) / max(len(body), 1)
    return width > 1 and (separator != " " or share > 0.9), separator != " ", round(share, 1)


def _plain_types(rows: list[list[str]], width: int) -> list[pa.DataType]:
    """Numeric types for the columns that start with plainly written numbers; text for the rest."""
    columns = [" ".join(row[j] for row in rows if j < len(row) and row[j]) + " " for j in range(width)]
    if any(re.search(r"\d,\d", column) for column in columns):
        return [pa.string()] * width
    kinds = {
        pa.int64(): r"(-?(0|[1-9]\d{0,14}) )+",
        pa.float64(): r"(-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)? )+",
    }
    return [
        next((kind for kind, cells in kinds.items() if re.fullmatch(cells, each)), pa.string())
        for each in columns
    ]


def _regular_cells(
    path: Path, text: str, separator: str, skip: int, types: list[pa.DataType]
) -> list[pa.ChunkedArray]:
    """For rows that are all as wide as the header."""
    if separator == " " or f'{separator} "' in text[:_SAMPLE_CHARACTERS]:
        raise pa.ArrowInvalid("padded with spaces")
    lines = io.StringIO(text[:_SAMPLE_CHARACTERS], newline="")
    above = "".join(islice(lines, _lines_in(text, separator, skip)))
    # An ASCII file is its own UTF-8, which spares a large table a whole copy.
    as_stored = text.isascii() and len(text) == path.stat().st_size
    content = pa.memory_map(str(path)).read_buffer() if as_stored else pa.py_buffer(text.encode())
    names = [str(position) for position in range(len(types))]
    return arrow_csv.read_csv(
        pa.BufferReader(content.slice(len(above.encode()))),
        arrow_csv.ReadOptions(column_names=names, block_size=2**22),
        arrow_csv.ParseOptions(
            delimiter=separator, newlines_in_values=text.find('"', len(above)) >= 0, ignore_empty_lines=False
        ),
        arrow_csv.ConvertOptions(
            column_types=dict(zip(names, types, strict=True)), null_values=[""], check_utf8=False
        ),
    ).columns


def _lines_in(text: str, separator: str, rows: int) -> int:
    """A quoted cell can span lines."""
    reader = csv.reader(io.StringIO(text[:_SAMPLE_CHARACTERS], newline=""), delimiter=separator)
    for _ in islice(reader, rows):
        pass
    return reader.line_num


def _ragged_cells(path: Path, text: str, separator: str, skip: int, width: int) -> list[pa.Array]:
    """Short rows are padded, and empty cells past the last column are dropped."""
    rows: list[list[str]] = []
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for number, row in enumerate(islice(reader, skip, None), start=skip + 1):
            if "".join(row[width:]).strip():
                raise IrlkitError(
                    f"Row {number} of {path.name} has {len(row)} cells, but the header names {width}. Quote any "
                    f"cell that holds a {separator!r}, or name the extra column."
                )
            rows.append(row[:width] + [""] * (width - len(row)))
    except csv.Error as error:
        raise IrlkitError(f"Cannot read row {skip + len(rows) + 1} of {path.name}: {error}.") from None
    return [pa.array([row[column] for row in rows], pa.string()) for column in range(width)]
