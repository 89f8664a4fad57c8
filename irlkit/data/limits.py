"""Limits on what is read, far above real use, so that a bad file is refused at once."""

import math
import zipfile
from collections.abc import Iterable
from pathlib import Path

from irlkit.errors import IrlkitError

MAX_NESTING = 32
"""Levels of Dict and Tuple in a space."""

MAX_VALUE_SIZE = 2**27
"""Numbers in one observation or action. An 8K colour frame has 10⁸."""

MAX_COLUMNS = 16_384
"""Columns in a table, as in Excel. Wider observations go in one column of vectors."""

MAX_SHEET_CELLS = 10**8

MAX_EXPANSION = 2_000
"""Bytes unpacked for each byte of a file. Deflate reaches 1,032 on nothing but zeros."""

_ALWAYS_ALLOWED_BYTES = 2**26


def check_value_size(shape: Iterable[int]) -> None:
    shape = tuple(shape)
    if math.prod(shape) > MAX_VALUE_SIZE:
        raise IrlkitError(f"One value of shape {shape} is past irlkit's limit of {MAX_VALUE_SIZE:,} numbers.")


def check_expansion(what: str, claimed_bytes: int, stored_bytes: int) -> None:
    if claimed_bytes > max(_ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * stored_bytes):
        raise IrlkitError(
            f"{what} claims {claimed_bytes:,} bytes of data but stores {stored_bytes:,}, which is past "
            f"irlkit's limit of {MAX_EXPANSION:,} to 1. The file is probably damaged."
        )


def check_nesting(what: str, depth: int) -> None:
    if depth > MAX_NESTING:
        raise IrlkitError(f"{what} is nested more than {MAX_NESTING} deep, which is irlkit's limit.")


def check_zip(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        check_expansion(str(path), sum(entry.file_size for entry in archive.infolist()), path.stat().st_size)
