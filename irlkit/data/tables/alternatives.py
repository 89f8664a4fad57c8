"""Choice data in long format, which has a row for each alternative of a decision, and a flag on the chosen one."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from gymnasium.spaces import Space

from irlkit.data.spaces import Categories, discrete_space
from irlkit.data.tables.cells import CellReader
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.roles import Roles, assign_roles, select
from irlkit.data.tables.space_inference import MOST_CHOICES
from irlkit.data.tables.table import Cells, Table, encoded, is_arrow
from irlkit.errors import IrlkitError, listing

_ROWS_TO_LOOK_AT = 2000
_ENOUGH_DECISIONS = 20  # Fewer can have one flag each by chance.
_NAME_THE_DECISION = "A decision's rows, and no others, must agree in the columns of --episode and --time."


@dataclass(frozen=True, eq=False)
class Decisions:
    """The rows of a table in long format, by decision and alternative."""

    reader: CellReader
    alternative: str
    offered: list[str]
    """The column of flags where an alternative is available, if there is one."""
    labels: list[str]
    rows: np.ndarray
    """(D, A): the row of each alternative in each decision, or -1 where it is not available."""

    @classmethod
    def of(
        cls, table: Table, keys: Sequence[str], options: ImportOptions, labels: Sequence[str] = ()
    ) -> Self:
        """Group the rows that agree in the `keys`. By default the alternatives are those that occur."""
        names, reader = list(table.columns), CellReader(table, options, [])
        alternative, *others = select(names, [str(options.alternative)])
        if others or len(offered := select(names, options.available)) > 1:
            raise IrlkitError(
                "With a row for each alternative, --alternative and --available take a column each."
            )
        if not keys:
            raise IrlkitError(f"Nothing says which rows make one decision. {_NAME_THE_DECISION}")
        column = reader.labels(alternative)
        column = column.with_labels(labels) if labels else column
        column.refuse(column.missing, "is missing", "Fill it in.")
        labels = np.asarray(column.labels).tolist()
        if len(labels) > MOST_CHOICES:
            raise IrlkitError(
                f"{alternative!r} has {len(labels):,} alternatives, past the limit of {MOST_CHOICES}."
            )
        ids = [reader.ids(name)[0] for name in keys] + ([] if table.source is None else [table.source])
        decision = pd.MultiIndex.from_arrays(ids).factorize()[0]
        is_repeated = pd.Index(decision * len(labels) + column.values).duplicated()
        column.refuse(is_repeated, f"is there twice for one {listing(keys)}", _NAME_THE_DECISION)
        kept = np.flatnonzero(reader.flags(*offered)) if offered else np.arange(len(table))
        rows = np.full((decision.max() + 1, len(labels)), -1)
        rows[decision[kept], column.values[kept]] = kept
        column.refuse(rows.max(1)[decision] < 0, "is not available, nor is any other in its decision")
        return cls(reader, alternative, offered, labels, rows)

    @property
    def space(self) -> Space:
        """Every alternative is an action, even one that nobody chose."""
        are_numbers = all(re.fullmatch(r"0|-?[1-9]\d{0,8}", label) for label in self.labels)
        return discrete_space(np.sort(np.array(self.labels, int))) if are_numbers else Categories(self.labels)

    def varies(self, name: str) -> bool:
        """Whether a column differs between the alternatives of any decision."""
        codes = self.reader.texts(name)[0]
        return bool(((codes[self.rows] != codes[self.rows.max(1), None]) & (self.rows >= 0)).any())

    def chosen(self, flag: str) -> np.ndarray:
        """Return each decision's flagged row, and refuse a decision that has not just one."""
        flags, table = self.reader.flags(flag), self.reader.table
        is_chosen, every_row = flags[self.rows] & (self.rows >= 0), np.arange(len(table))
        table.refuse(
            flag, flags & ~np.isin(every_row, self.rows), "marks an alternative that is not available"
        )
        is_odd = np.isin(every_row, self.rows[is_chosen.sum(1) != 1])
        table.refuse(flag, is_odd, "is in a decision that has not just one choice", _NAME_THE_DECISION)
        return self.rows[is_chosen]

    def names_of(self, attribute: str) -> list[str]:
        return [f"{attribute}_{label}" for label in self.labels]

    def wide(self, attributes: Sequence[str], rows: np.ndarray, with_masks: bool = False) -> Table:
        """Give each attribute a column for each alternative, and take the other columns from one of `rows`."""
        table = self.reader.table
        base = table.take(rows)
        columns = [(name, cells) for name, cells in base.columns.items() if name not in attributes]
        for name in attributes:
            cells = pa.chunked_array(table.columns[name])
            padded = pa.chunked_array([*cells.chunks, pa.array([0]).cast(cells.type)])  # For a row of -1.
            columns += zip(self.names_of(name), map(padded.take, self.rows.T % len(padded)), strict=True)
        if with_masks or (self.rows < 0).any():
            columns += zip(self.names_of("action_available"), map(pa.array, self.rows.T >= 0), strict=True)
        wide = Table.of(columns, lambda row: f"the decision at {base.place(row)}")
        return replace(base, columns=wide.columns, place=wide.place)


def with_a_row_a_decision(table: Table, options: ImportOptions) -> tuple[Table, ImportOptions]:
    """Reshape a table in long format, and return it with the options that read it."""
    options.refuse("a table with a row for each alternative", "no_actions", "next_obs", "choices")
    roles = assign_roles(
        list(table.columns), replace(options, ignore=[*options.ignore, str(options.alternative)])
    )
    if not options.obs or len(roles.action) > 1:
        raise IrlkitError(
            "With --alternative, name the attributes with --obs, and the one column of flags with --action."
        )
    decisions = Decisions.of(table, roles.episode + roles.time, options, options.action_labels)
    attributes = list(filter(decisions.varies, roles.obs))
    wide = decisions.wide(attributes, decisions.chosen(*roles.action))
    kept = {
        name: cells for name, cells in wide.columns.items() if name not in (*roles.action, *decisions.offered)
    }
    spread = [decisions.names_of(name) if name in attributes else [name] for name in roles.obs]
    return replace(wide, columns=kept), replace(
        options,
        obs=[name for names in spread for name in names],
        action=[decisions.alternative],
        action_space=decisions.space if options.action_space in (None, "discrete") else options.action_space,
        available=(),
    )


def check_for_alternatives(table: Table, roles: Roles) -> None:
    """Ask about a column that runs through its values again and again, with one flagged row each time."""
    if len(roles.action) != 1 or (flags := _first_codes(table.columns[roles.action[0]])).max() != 1:
        return
    for name in roles.unused + (roles.obs if roles.obs_guessed else []):
        codes = _first_codes(table.columns[name])
        starts = np.flatnonzero(np.diff(codes, prepend=np.inf) <= 0)
        if len(starts) <= _ENOUGH_DECISIONS or (np.diff(starts) < 2).any():
            continue
        for is_chosen in (flags == 0, flags == 1):
            rows = np.flatnonzero(is_chosen[: starts[-1]])
            has_one_each = (np.add.reduceat(is_chosen, starts)[:-1] == 1).all()
            # A flag that always ends the run, or always meets one value, belongs to a counter.
            if has_one_each and (rows + 1 != starts[1:]).any() and np.ptp(codes[rows]):
                raise IrlkitError(
                    f"{roles.action[0]!r} flags one row in each run through the values of {name!r}. If the rows are "
                    f"the alternatives of decisions, add --alternative {shlex.quote(name)}. If each row is a decision, "
                    "list that column with --obs or --ignore."
                )


def _first_codes(cells: Cells) -> np.ndarray:
    """Number the first cells by their values, in order of appearance. Vectors all get 0."""
    is_scalar = is_arrow(cells) and not pa.types.is_nested(cells.type)
    return encoded(cells[:_ROWS_TO_LOOK_AT])[0] if is_scalar else np.zeros(1, int)
