"""New rows for a policy or a reward that was learned from a table. Their columns are matched by name."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from gymnasium.spaces import Dict, Space

from irlkit.data.labels import action_labels, respelled
from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, as_batch, scalar_count, take
from irlkit.data.tables.cells import CellReader, Column
from irlkit.data.tables.conventions import IDENTIFIER, matches, next_names, normalised
from irlkit.data.tables.files import load_table
from irlkit.data.tables.options import FILE_OPTIONS, ImportOptions, Reading
from irlkit.data.tables.roles import select
from irlkit.data.tables.space_inference import arrange, complaint, expect_kinds, text_labels
from irlkit.data.tables.table import Table, is_arrow, is_blank
from irlkit.errors import IrlkitError
from irlkit.files import PathLike

BLOCK_ROWS = 2048


@dataclass(frozen=True, eq=False)
class NewRows:
    """The observations in a table's rows, and how to put answers back beside them."""

    obs: Leaves
    complete: np.ndarray
    """The rows that `obs` holds. The others have missing values, and get an empty answer."""
    index: pd.Index
    """Of all the rows: a DataFrame's own, or a file's id columns."""

    @classmethod
    def read(cls, source: pd.DataFrame | PathLike, schema: Schema, options: ImportOptions) -> "NewRows":
        """Read a table as the demonstrations' own was read, unless the options say otherwise."""
        names = options.obs or schema.observation_columns
        if isinstance(source, pd.DataFrame):
            table = Table.of_dataframe(source)
        else:
            table = _load(Path(source), names, Reading(**schema.reading), options)
        obs, complete = _values(table, schema, schema.observation_space, names, options)
        index = source.index if isinstance(source, pd.DataFrame) else _ids(table, schema, names, options)
        return cls(obs, complete, index)

    def blocks(self) -> Iterator[Leaves]:
        """Yield the observations a block at a time, since a model may spread each over all its states."""
        return (
            take(self.obs, slice(start, start + BLOCK_ROWS))
            for start in range(0, len(self.complete), BLOCK_ROWS)
        )

    def answers(self, columns: Mapping[str, np.ndarray]) -> pd.DataFrame:
        """Put an answer for each of `obs` under its row's index."""
        frame = pd.DataFrame(columns, index=self.complete)
        if len(frame) < len(self.index):
            frame = frame.convert_dtypes(convert_floating=False).reindex(range(len(self.index)))
        return frame.set_axis(self.index)


def batch_by_name(
    value: object, space: Space, schema: Schema | None, role: str = "obs"
) -> tuple[Leaves, bool]:
    """Flatten one value or a batch, and say whether it was one. Named values are matched by their names.

    `role` is "obs", "action" or "next_obs". Without a schema, no names are known.
    """
    is_row = (
        isinstance(value, pd.Series) and value.index.inferred_type == "string" and scalar_count(space) > 1
    )
    is_record = isinstance(value, Mapping) and not isinstance(space, Dict)
    if schema is None or not (is_row or is_record or isinstance(value, pd.DataFrame)):
        return as_batch(space, value)
    single = is_row or (isinstance(value, Mapping) and all(np.ndim(each) == 0 for each in value.values()))
    frame = pd.DataFrame([dict(value)] if single else value)  # type: ignore[call-overload]
    names = schema.action_columns if role == "action" else schema.observation_columns
    if frame.columns.inferred_type == "integer" and not set(names) <= set(map(str, frame)):
        return as_batch(space, frame.to_numpy())  # Its columns have no names.
    if role == "next_obs":
        columns = {normalised(str(name)): str(name) for name in frame}
        names = [
            next((columns[each] for each in next_names(name) if each in columns), name) for name in names
        ]
    if role == "action" and (labels := action_labels(schema)) and names[0] in frame:
        frame = frame.assign(**{names[0]: frame[names[0]].map(lambda label: labels.get(label, label))})
    return _values(Table.of_dataframe(frame), schema, space, names, ImportOptions())[0], single


def _load(path: Path, names: Sequence[str], reading: Reading, options: ImportOptions) -> Table:
    """Read a file in the layout of the imported one if it has the columns that way, and otherwise as it comes."""
    options = replace(options, obs=names)
    if layout := {name: reading.options[name] for name in FILE_OPTIONS if name in reading.options}:
        with suppress(IrlkitError):
            table = load_table(path, replace(options, **layout | options.stated(*FILE_OPTIONS)))
            _columns(table, names)
            return table
    return load_table(path, options)


def _columns(table: Table, names: Sequence[str]) -> list[str]:
    """Find the columns by name. One column of vectors, `obs`, stands for `obs_0`, `obs_1` and so on."""
    stems = [name.rpartition("_")[0] for name in names]
    pairs = zip(names, stems, strict=True)
    return select(
        list(table.columns), [n if n in table.columns or s not in table.columns else s for n, s in pairs]
    )


def _values(
    table: Table, schema: Schema, space: Space, patterns: Sequence[str], options: ImportOptions
) -> tuple[Leaves, np.ndarray]:
    """Read the named columns as values of the space, and say which rows they are of."""
    if not len(table):
        raise IrlkitError("The table has no rows of data.")
    reading, names = Reading(**schema.reading), _columns(table, patterns)
    missing = (*options.missing, *reading.options.get("missing", ()))
    reader = CellReader(table, replace(options, missing=missing, keep_case=True), names)
    reader.usual_decimal = reading.decimal
    expect_kinds(reader, names, space)
    incomplete = np.zeros(len(table), bool)
    units = {normalised(name): unit for name, unit in reading.units.items()}
    for name in names:
        gaps = reader.values(name).missing
        if options.on_missing == "previous" and gaps.any():
            episode = _present(table, options.episode or reading.columns.get("episode", []))
            changes = [np.diff(reader.ids(each)[0]) != 0 for each in episode]
            first = np.append(True, np.any([np.zeros(len(table) - 1), *changes], 0))
            gaps = reader.repeat_previous(name, np.arange(len(table)), gaps, first)
        incomplete |= gaps
        if gaps.any() and (options.on_missing != "skip-episode" or incomplete.all()):
            raise reader.bad_cell(name, int(gaps.argmax()), "is missing")
        if (unit := reader.units.get(name)) and unit != units.get(normalised(name), unit):
            raise reader.bad_cell(
                name, 0, f"is not in {units[normalised(name)]!r}, as the demonstrations were", "Convert it."
            )
    rows = np.flatnonzero(~incomplete)
    known = text_labels(space) if len(names) == scalar_count(space) else [[]] * len(names)
    columns = [
        _respelled(reader.values(name), labels, bool(reading.options.get("keep_case"))).take(rows)
        for name, labels in zip(names, known, strict=True)
    ]
    return arrange(columns, space, "obs", complaint(reader, rows)), rows


def _respelled(column: Column, known: Sequence[str], keep_case: bool) -> Column:
    """Spell labels as they were learned. A 1 is the label 001 too, as that is what pandas and Excel make of it."""
    if column.labels is None:
        return column
    padded = {label.lstrip("0") or "0": label for label in known if label.isdigit()} | {
        each: each for each in known
    }
    labels = np.array([padded.get(label, label) for label in column.labels])
    return replace(column, labels=labels if keep_case else respelled(labels, known))


def _present(table: Table, names: Sequence[str]) -> list[str]:
    spelled = set(map(normalised, names))
    return [name for name in table.columns if normalised(name) in spelled]


def _ids(table: Table, schema: Schema, obs: Sequence[str], options: ImportOptions) -> pd.Index:
    """Index the rows by the stated episode and time columns, or by the imported ones and any named like ids."""
    roles = Reading(**schema.reading).columns
    names = select(list(table.columns), [*options.episode, *options.time])
    if not names:
        keys = _present(table, [*roles.get("episode", ["episode"]), *roles.get("time", [])])
        names = [name for name in table.columns if name in keys or matches(IDENTIFIER, name)]
        names = [
            name
            for name in names
            if name not in _present(table, [*obs, *schema.action_columns]) and is_arrow(table.columns[name])
        ]
        names = [name for name in names if not is_blank(table.columns[name]).all()]
    if not names:
        return pd.RangeIndex(len(table))
    reader = CellReader(table, options, [])
    return pd.DataFrame({name: _id_column(*reader.texts(name)) for name in names}).set_index(names).index


def _id_column(codes: np.ndarray, texts: list[str]) -> np.ndarray:
    """Give ids as numbers where nothing is lost by that, and otherwise as text."""
    for kind in (int, float):
        with suppress(ValueError):
            if [str(kind(text)).removesuffix(".0") for text in texts] == texts:
                return np.array(list(map(kind, texts)))[codes]
    return np.array(texts)[codes]
