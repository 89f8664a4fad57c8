"""Finding the row of column names, below whatever title there is."""

import re
from collections.abc import Collection, Sequence

from irlkit.data.tables.conventions import is_conventional

SAMPLE_ROWS = 200

_NUMBER = re.compile(r"[-+−]?[.,]*\d[\d.,]*([eE][-+]?\d+)?")


def looks_numeric(text: str) -> bool:
    return _NUMBER.fullmatch(text.strip()) is not None


def find_header(rows: Sequence[Sequence[str]], named: Collection[str] = ()) -> int | None:
    """The position of the header among a table's first rows; None if there seems to be none."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    counts = sorted(count for count in filled if count)
    if not counts:
        return None
    usual = counts[len(counts) // 2]
    # An index column has no name.
    full = [i for i, row in enumerate(rows) if filled[i] and filled[i] + (not row[0].strip()) >= usual]
    numeric = _numeric_columns([rows[i] for i in full[len(full) // 2 :]])
    candidates = []
    for i in full:
        cells = [rows[i][column].strip() for column in numeric if column < len(rows[i])]
        if not numeric or any(cell and not looks_numeric(cell) for cell in cells):
            candidates.append(i)
        elif candidates:
            break
    candidates = [
        i for i in candidates if i <= candidates[0] + 20 and (i == full[0] or _only_titles(rows[:i], usual))
    ]

    def likeness(i: int) -> tuple[int, int, int]:
        """A header holds the names that the user gave, or usual ones that are not also labels below it."""
        cells = [cell.strip().casefold() for cell in rows[i]]
        usual_names = sum(is_conventional(cell) and not _recurs(rows, i, j) for j, cell in enumerate(cells))
        return sum(cell in named for cell in cells), usual_names, filled[i]

    # Between equals, the first.
    return max(candidates, key=likeness, default=None)


def _recurs(rows: Sequence[Sequence[str]], i: int, j: int) -> bool:
    return any(row[j : j + 1] == rows[i][j : j + 1] and row != rows[i] for row in rows[i + 1 :])


def _only_titles(rows: Sequence[Sequence[str]], width: int) -> bool:
    """Whether none of the rows could be data, which mostly holds numbers."""
    return all(2 * sum(map(looks_numeric, row)) <= width for row in rows)


def _numeric_columns(rows: Sequence[Sequence[str]]) -> list[int]:
    width = max(map(len, rows), default=0)
    return [
        j for j in range(width) if 2 * sum(j < len(row) and looks_numeric(row[j]) for row in rows) > len(rows)
    ]
