"""Reading table files of every kind, told apart by their contents."""

import csv
import gzip
import io
import json
import math
import re
import zipfile
import zlib
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from bs4.dammit import UnicodeDammit
from pyarrow import csv as arrow_csv
from pyarrow import parquet
from python_calamine import CalamineError, CalamineWorkbook

from irlkit.data.hdf5 import reporting_damage
from irlkit.data.limits import MAX_SHEET_CELLS, check_expansion, check_zip
from irlkit.data.schema import Schema
from irlkit.data.tables.header_footer import (
    SAMPLE_ROWS,
    Rows,
    column_names,
    header_position,
    without_extra_rows,
)
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.table import SCHEMA_KEY, Cells, Table, cell_text, unescape
from irlkit.errors import IrlkitError, listing, unknown, warn

# Between equals the first wins, so that decimal commas are not taken for separators. " " is any run of blanks.
_SEPARATORS = "\t;,| "
_SAMPLE_BYTES = 2**22
_REFUSED = {
    rb"\x80[\x02-\x05]": "is a pickle, and opening one can run code. If you trust it, load it in Python and use "
    "irlkit.Demos.from_arrays.",
    rb"\x93NUMPY": "is one array. Save named ones together: numpy.savez(path, obs=..., actions=...).",
    rb"BZh\d1|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc": "is compressed, and not with gzip. Unpack it first.",
}


def load_table(path: Path, options: ImportOptions) -> Table:
    """Read a CSV or its like, JSON, Parquet or a workbook."""
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(b"PAR1"):
        return _from_parquet(path)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return _read_workbook(path, options)
    for signature, problem in _REFUSED.items():
        if re.match(signature, start):
            raise IrlkitError(f"{path} {problem}")
    try:
        data = gzip.decompress(path.read_bytes()) if start.startswith(b"\x1f\x8b") else path.read_bytes()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise IrlkitError(f"{path} is not a whole gzip file; was its writing cut short? ({error})") from None
    if options.encoding or not data.isascii():
        stated = [options.encoding] if options.encoding else []
        text = UnicodeDammit(data, stated, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
        data = text.encode(errors="replace")
    if (nul := data.find(b"\0")) >= 0:
        raise IrlkitError(
            f"{path} has a NUL byte in line {len(data[: nul + 1].splitlines()):,}, so it is damaged, or neither "
            "text nor in a format that irlkit knows. If it is UTF-16, add --encoding utf-16."
        )
    if not re.search(rb"\S", data):
        raise IrlkitError(f"{path} is empty.")
    if re.match(rb"\s*(\[\s*)?\{", data):
        return _read_json(path, data.decode())
    return _read_delimited(path, data, options)


read_table = load_table


def read_parquet(path: Path) -> pa.Table:
    try:
        file = parquet.ParquetFile(path)
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
        claimed = sum(max(chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks)
        check_expansion(str(path), max(claimed, file.metadata.num_rows), path.stat().st_size)
        return file.read()
    except (pa.ArrowException, OSError) as error:
        raise IrlkitError(
            f"{path} is not a whole Parquet file; was its writing cut short? ({error})"
        ) from None


def _from_parquet(path: Path) -> Table:
    table = read_parquet(path)
    columns = list(zip(table.column_names, table.columns, strict=True))
    read = Table.of(columns, lambda row: f"row {row + 1} of {path.name}")
    if (stored := (table.schema.metadata or {}).get(SCHEMA_KEY)) is None:
        return read
    with reporting_damage(path):
        return replace(read, schema=Schema.from_json(json.loads(stored)))


def _read_delimited(path: Path, data: bytes, options: ImportOptions) -> Table:
    separators = (options.separator or "").replace("\\t", "\t")
    if len(separators) > 1 or not separators.isascii() or separators in ("\r", "\n", '"'):
        raise IrlkitError(f"The separator must be one ASCII character, like ; or \\t, not {separators!r}.")
    samples = {each: _split(data[:_SAMPLE_BYTES], each) for each in separators or _SEPARATORS}
    headers = {each: header_position(rows, options) for each, (rows, _) in samples.items()}
    separator = max(samples, key=lambda each: _agreement(samples[each][0], headers[each], each))
    (rows, ends), header = samples[separator], headers[separator]
    if header is not None and header >= 0 and len(rows[header]) == 1 and "," in rows[header][0]:
        header = None  # A row of numbers, read with the wrong separator.
    titles = column_names(rows, header, path.name)
    assert header is not None
    if separator == " " and titles[0] == "#" and len(titles) > 1:  # As numpy.savetxt writes a header.
        del titles[0]
    if header >= 0 and not "".join(map("".join, rows[header + 1 :])).strip():
        _check_quotes([pa.array([title]) for title in titles], separator, header + 1, path)

    data = _unpadded(data, separator)
    lines_above = ends[header] if header >= 0 else 0
    start = sum(map(len, data[:_SAMPLE_BYTES].splitlines(keepends=True)[:lines_above]))
    columns = _parse(pa.py_buffer(data).slice(start), separator, len(titles), header + 2, path)
    if data.find(b'"', start) >= 0:
        _check_quotes(columns, separator, header + 2, path)
    names = [unescape(title.lstrip("# ") or title) for title in titles]
    table = Table.of(
        list(zip(names, columns, strict=True)), lambda row: f"row {row + header + 2} of {path.name}"
    )
    # A blank line is no row. Bare separators amid the data are a row of missing values, which `predict` answers for.
    if (empty := table.empty_rows()).size:
        filler = re.escape(separator.encode()) + b'"'
        bare_row = re.search(
            rb"[\r\n] *[%b][%b ]*[\r\n]" % (filler, filler), data[start - 1 :].rstrip(b'\r\n ",;\t|')
        )
        at_end = empty == len(table) - len(empty) + np.arange(len(empty))
        table = table.without(empty[at_end] if bare_row or len(names) == 1 else empty)
        rows = [row for row in rows[header + 1 :] if bare_row or len(names) == 1 or "".join(row).strip()]
    else:
        rows = rows[header + 1 :]
    return without_extra_rows(replace(table, separator=separator), rows, titles, options)


def _unpadded(data: bytes, separator: str) -> bytes:
    """Remove the blanks that line cells up, where the parser would take them for cells or for part of one."""
    if separator == " ":
        return re.sub(rb"(?m)^ | (?=[\r\n]|\Z)|(?<=\r) ", b"", re.sub(rb"[ \t]+", b" ", data))
    before_quote = re.compile(
        re.escape(separator.encode()) + rb' +"(?=[^\r\n"%b])' % re.escape(separator.encode())
    )
    return (
        before_quote.sub(separator.encode() + b'"', data)
        if before_quote.search(data[:_SAMPLE_BYTES])
        else data
    )


def _split(data: bytes, separator: str) -> tuple[list[list[str]], list[int]]:
    """Split the first rows into cells, and give the line on which each ends."""
    lines = data.splitlines(keepends=True)[: 10 * SAMPLE_ROWS]
    text = _unpadded(b"".join(lines), separator).decode(errors="replace")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
    rows, ends = [], []
    with suppress(csv.Error):  # A very long cell ends the sample.
        for row in islice(reader, SAMPLE_ROWS):
            rows.append(row)
            ends.append(reader.line_num)
    return rows, ends


def _agreement(rows: Rows, header: int | None, separator: str) -> tuple[bool, bool, float]:
    """Score how well a separator explains the file: several columns, and rows as wide as the header."""
    if header is None or not rows:
        return False, separator != " ", 0.0
    width, body = len(rows[max(header, 0)]), [row for row in rows[header + 1 :] if "".join(row).strip()]
    share = sum(abs(len(row) - width) <= (separator == " ") for row in body) / max(len(body), 1)
    return width > 1 and (separator != " " or share > 0.9), separator != " ", round(share, 1)


def _parse(body: pa.Buffer, separator: str, width: int, first_row: int, path: Path) -> list[Cells]:
    """Split all rows into columns of text. Short rows are padded, and empty cells past the last are dropped."""
    names, uneven = [str(position) for position in range(width)], {}

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        uneven[row.number - 1] = row.text
        return "skip"

    def read(handle_uneven: bool) -> pa.Table:
        # Only a single thread can number the rows.
        block_size = min(body.size + 1, 2**30) if handle_uneven else 2**22
        return arrow_csv.read_csv(
            pa.BufferReader(body if body.size else b"\n"),
            arrow_csv.ReadOptions(column_names=names, block_size=block_size, use_threads=not handle_uneven),
            arrow_csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside if handle_uneven else None,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )

    if width > 100:
        lines = np.count_nonzero(np.isin(np.frombuffer(body, np.uint8), (10, 13)))
        check_expansion(str(path), 32 * width * int(lines), body.size)
    with suppress(pa.ArrowInvalid):
        return read(handle_uneven=False).columns
    table = read(handle_uneven=True)
    rows = [
        _padded(text, separator, width, f"Row {row + first_row} of {path.name}")
        for row, text in uneven.items()
    ]
    order = np.argsort(np.append(np.delete(np.arange(len(table) + len(rows)), list(uneven)), list(uneven)))
    return [
        pa.chunked_array([*column.chunks, pa.array([row[j] for row in rows], pa.string())]).take(order)
        for j, column in enumerate(table.columns)
    ]


def _padded(text: str, separator: str, width: int, place: str) -> list[str]:
    try:
        (row,) = csv.reader([text], delimiter=separator, strict=True)
    except csv.Error:
        raise IrlkitError(f"{place} has a quote that is not closed. Close it, or remove it.") from None
    # Between blanks there are no empty cells, so nothing shows which ones a short row lacks.
    if "".join(row[width:]).strip() or (separator == " " and len(row) < width):
        raise IrlkitError(
            f"{place} has {len(row)} cells, but the header names {width}. Quote any cell or name that holds a "
            f"{separator!r}, and give every column a name and every row all its cells."
        )
    return row[:width] + [""] * (width - len(row))


def _check_quotes(columns: list[Cells], separator: str, first_row: int, path: Path) -> None:
    """Refuse a quoted cell that has swallowed rows: it runs on into a line that has cells of its own."""
    for position, cells in enumerate(columns):
        rows = np.flatnonzero(pc.match_substring_regex(cells, r"[\r\n][^\r\n]"))
        for row, text in zip(rows, cells.take(rows).to_pylist(), strict=True):
            further = max(line.count(separator) for line in text.splitlines()[1:])
            if further >= position and text.count(separator) >= len(columns) - 1:
                raise IrlkitError(
                    f"Row {row + first_row} of {path.name} has a quote that is not closed, and so swallows the "
                    f"rows below: {text!r:.60}. Close it, or remove it."
                )


def _read_json(path: Path, text: str) -> Table:
    """Read JSON Lines, or one array of records."""
    is_array = text.lstrip().startswith("[")
    lines = (
        [(1, text)]
        if is_array
        else [(n, line) for n, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip()]
    )
    records: list[dict[str, object]] = []
    for number, line in lines:
        try:
            records += json.loads(line) if is_array else [json.loads(line)]
        except json.JSONDecodeError as error:
            raise IrlkitError(
                f"Line {number + error.lineno - 1} of {path.name} is not JSON: {error.msg}."
            ) from None
        except RecursionError:
            raise IrlkitError(f"Line {number} of {path.name} is nested past irlkit's limit.") from None

    def place(row: int) -> str:
        return f"record {row + 1} of {path.name}" if is_array else f"line {lines[row][0]} of {path.name}"

    for row, record in enumerate(records):
        if not isinstance(record, dict):
            raise IrlkitError(f"Expected an object with a key for each column at {place(row)}.")
    names = dict.fromkeys(name for record in records for name in record)
    check_expansion(str(path), 8 * len(names) * len(records), len(text))
    return Table.of([(name, [record.get(name) for record in records]) for name in names], place)


def _read_workbook(path: Path, options: ImportOptions) -> Table:
    try:
        if zipfile.is_zipfile(path):
            _check_sheet_sizes(path)
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
            if options.sheet is not None and options.sheet not in book.sheet_names:
                raise unknown("sheet", options.sheet, book.sheet_names)
            sheets = [
                book.get_sheet_by_name(name, load_merged_cells=False)
                for name in book.sheet_names
                if options.sheet in (None, name)
            ]
    except (CalamineError, zipfile.BadZipFile) as error:
        raise IrlkitError(
            f"{path} is not a workbook that irlkit can read: {error}. If it is an archive, unpack it."
        ) from None
    sheets = [sheet for sheet in sheets if sheet.height]
    tables = [sheet for sheet in sheets if min(sheet.height, sheet.width) > 1]
    if len(sheets) > len(tables) == 1:
        warn(f"Read the sheet {tables[0].name!r} of {path.name}; the others hold no table.")
        sheets = tables
    if len(sheets) > 1:
        raise IrlkitError(
            f"{path} has several sheets: {listing(s.name for s in sheets)}. Choose one with --sheet."
        )
    grid = [
        [_sheet_value(cell) for cell in row]
        for sheet in sheets
        for row in sheet.to_python(skip_empty_area=False)
    ]
    rows = [["" if cell is None else str(cell) for cell in row] for row in grid[:SAMPLE_ROWS]]
    names = column_names(rows, header := header_position(rows, options), path.name)
    assert header is not None
    columns = [
        _sheet_column([row[j] for row in grid[header + 1 :]], options.decimal) for j in range(len(names))
    ]
    table = Table.of(
        list(zip(names, columns, strict=True)), lambda row: f"row {row + header + 2} of {path.name}"
    )
    return without_extra_rows(table, rows[header + 1 :], names, options)


def _sheet_value(cell: object) -> int | float | str | None:
    """A sheet has no integers of its own, so its whole numbers count as integers."""
    if isinstance(cell, bool) or not isinstance(cell, int | float):
        return str(cell) or None
    return int(cell) if abs(cell) < 2**53 and cell == int(cell) else float(cell)


def _sheet_column(cells: list[int | float | str | None], decimal: str | None) -> Cells:
    """Keep a column of numbers as it is. Write one that also holds text as a CSV file would."""
    if any(cell is not None for cell in cells) and not any(isinstance(cell, str) for cell in cells):
        return pa.array(cells)
    texts = [cell_text(c).replace(".", decimal or ".") if isinstance(c, float) else c for c in cells]
    return pa.array(["" if text is None else str(text) for text in texts], pa.string())


def _check_sheet_sizes(path: Path) -> None:
    """Refuse a sheet with a far-off cell, which would be read as one enormous rectangle."""
    check_zip(path)
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            cells = (
                re.findall(rb"<(?:\w+:)?c [^>]*?\br=.([A-Z]+)(\d+)", archive.read(name))
                if name.endswith(".xml")
                else []
            )
            if cells:
                letters = max((column for column, _ in cells), key=lambda column: (len(column), column))
                width = int(np.polyval([letter - 64.0 for letter in letters[:8]], 26))
                if (size := math.prod([width, max(int(row) for _, row in cells)])) > MAX_SHEET_CELLS:
                    raise IrlkitError(
                        f"A sheet of {path} spans {size:,} cells, past the limit of {MAX_SHEET_CELLS:,}."
                    )
