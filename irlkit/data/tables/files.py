"""Table files of every kind, told apart by their contents."""

import io
import json
import math
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from python_calamine import CalamineError, CalamineWorkbook

from irlkit.data.hdf5 import reporting_damage
from irlkit.data.limits import MAX_SHEET_CELLS, check_expansion, check_zip
from irlkit.data.schema import Schema
from irlkit.data.tables.delimited import read_delimited, read_text
from irlkit.data.tables.furniture import header_position, no_header, note_title, without_furniture
from irlkit.data.tables.header import SAMPLE_ROWS
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.table import SCHEMA_KEY, Table
from irlkit.errors import IrlkitError, listing, unknown, warn


def read_table(path: Path, options: ImportOptions) -> Table:
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(b"PAR1"):
        return from_arrow(read_parquet(path), path)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return _read_workbook(path, options)
    if re.match(rb"\x80[\x02-\x05]", start):
        raise IrlkitError(
            f"{path} is a pickle, and opening one can run code. If you trust it, load it in Python and use "
            "irlkit.Demos.from_arrays."
        )
    if start.startswith(b"\x93NUMPY"):
        raise IrlkitError(
            f"{path} is one array. Save named ones together: numpy.savez(path, obs=..., actions=...)."
        )
    if start.startswith(b"\x1f\x8b"):
        raise IrlkitError(f"{path} is compressed with gzip. Unpack it first.")
    text = read_text(path, options.encoding)
    if "\0" in text[:1000]:
        raise IrlkitError(f"{path} is neither text nor in a format that irlkit knows.")
    if not re.search(r"\S", text):
        raise IrlkitError(f"{path} is empty.")
    return _read_json(path, text) if re.match(r"\s*(\[\s*)?\{", text) else read_delimited(path, text, options)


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


def from_arrow(table: pa.Table, path: Path) -> Table:
    columns = list(zip(table.column_names, table.columns, strict=True))
    read = Table.of(columns, lambda row: f"row {row + 1} of {path.name}")
    if (stored := (table.schema.metadata or {}).get(SCHEMA_KEY)) is None:
        return read
    with reporting_damage(path):
        return replace(read, schema=Schema.from_json(json.loads(stored)))


def _read_json(path: Path, text: str) -> Table:
    """JSON Lines, or one array of records."""
    is_array = text.lstrip().startswith("[")
    lines = (
        [(1, text)]
        if is_array
        else [(n, line) for n, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip()]
    )
    records: list[Any] = []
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
    rows = [
        [_cell_text(cell) for cell in row]
        for sheet in sheets
        for row in sheet.to_python(skip_empty_area=False)
    ]
    header = header_position(rows[:SAMPLE_ROWS], options)
    if header is None:
        raise no_header(path)
    note_title(path, rows[:header])
    columns = [
        (name, pa.array([row[j] for row in rows[header + 1 :]], pa.string()))
        for j, name in enumerate(rows[header])
    ]
    return without_furniture(
        Table.of(columns, lambda row: f"row {row + header + 2} of {path.name}"), rows[header]
    )


def _cell_text(cell: Any) -> str:
    """As the sheet would be saved to CSV, so that both are read alike. A sheet has no integers of its own."""
    return (
        str(int(cell)) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53 else str(cell)
    )


def _check_sheet_sizes(path: Path) -> None:
    """A sheet is read as one rectangle, which a single far-off cell can make enormous."""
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
