"""New rows for a policy or a reward that was learned from a table. Their columns are matched by name."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from gymnasium.spaces import Dict, Space

from irlkit.data.labels import action_labels
from irlkit.data.schema import Schema
from irlkit.data.spaces import Categories, Leaves, as_batch, scalar_count, take
from irlkit.data.tables.cells import FILL_IT_IN, CellReader
from irlkit.data.tables.conventions import IDENTIFIER, matches, next_names, normalised
from irlkit.data.tables.files import load_table
from irlkit.data.tables.options import FILE_OPTIONS, ImportOptions, Reading
from irlkit.data.tables.roles import select
from irlkit.data.tables.space_inference import arrange, kinds_of
from irlkit.data.tables.table import Table, is_arrow, is_blank
from irlkit.errors import IrlkitError
from irlkit.files import PathLike

_BLOCK_ROWS = 2048


class NewRows:
    """The observations in a table, read as the demonstrations' own were unless the options say otherwise."""

    def __init__(self, source: pd.DataFrame | PathLike, schema: Schema, options: ImportOptions) -> None:
        options = replace(options, obs=options.obs or schema.observation_columns)
        if isinstance(source, pd.DataFrame):
            table, self._index = Table.of_dataframe(source), source.index
        else:
            table = _load(Path(source), Reading(**schema.reading), options)
            self._index = _ids(table, schema, options)
        self._obs, self._complete = _values(table, schema, schema.observation_space, options)

    def blocks(self) -> Iterator[Leaves]:
        """Yield the observations a block at a time, since a model may spread each over all its states."""
        for start in range(0, len(self._complete), _BLOCK_ROWS):
            yield take(self._obs, slice(start, start + _BLOCK_ROWS))

    def answers(self, columns: Mapping[str, np.ndarray]) -> pd.DataFrame:
        """Put each observation's answer under its row's index or ids. A row that was skipped gets none."""
        frame = pd.DataFrame(columns, index=self._complete)
        if len(frame) < len(self._index):
            frame = frame.convert_dtypes(convert_floating=False).reindex(range(len(self._index)))
        return frame.set_axis(self._index)


def batch_by_name(
    value: object, space: Space, schema: Schema | None, role: str = "obs"
) -> tuple[Leaves, bool]:
    """Flatten one value or a batch of "obs", "action" or "next_obs", and say whether it was one.

    A DataFrame, a row of one and a dict are matched by the schema's names.
    """
    is_row = isinstance(value, pd.Series) and value.index.inferred_type == "string"
    single = is_row and scalar_count(space) > 1
    if isinstance(value, Mapping) and not isinstance(space, Dict):
        single = all(np.ndim(each) == 0 for each in value.values())
    elif (
        isinstance(space, Categories)
        and space.labels.dtype.kind == "U"
        and not isinstance(value, pd.DataFrame)
    ):
        return as_batch(space, np.asarray(value).astype(str))  # The label 2, and not the third one.
    elif not (single or isinstance(value, pd.DataFrame)):
        return as_batch(space, value)
    frame, schema = pd.DataFrame([value] if single else value), schema or Schema(space, space)
    names = schema.action_columns if role == "action" else schema.observation_columns
    if frame.columns.inferred_type == "integer" and not set(names) <= set(map(str, frame)):
        return as_batch(space, frame.to_numpy())  # Its columns have no names.
    if role == "next_obs":
        present = {normalised(str(name)) for name in frame}
        names = [next((each for each in next_names(name) if each in present), name) for name in names]
    if role == "action" and names[0] in frame:
        frame = frame.assign(**{names[0]: frame[names[0]].astype(object).replace(action_labels(schema))})
    return _values(Table.of_dataframe(frame), schema, space, ImportOptions(obs=names))[0], single


def _load(path: Path, reading: Reading, options: ImportOptions) -> Table:
    """Read a file in the layout of the imported one if it has the columns that way, and otherwise as it comes."""
    table = None
    if layout := {name: reading.options[name] for name in FILE_OPTIONS if name in reading.options}:
        with suppress(IrlkitError):
            laid_out = load_table(path, replace(options, **layout | options.stated(*FILE_OPTIONS)))
            table = laid_out if _columns(laid_out, options.obs) else None
    table = table or load_table(path, options)
    empty = table.empty_rows()
    return table.without(empty[empty == np.arange(len(table) - len(empty), len(table))])  # Those at the end.


def _columns(table: Table, names: Sequence[str]) -> list[str]:
    """Find the columns by name. One column of vectors, `obs`, stands for `obs_0`, `obs_1` and so on."""
    stems = {name: name.rpartition("_")[0] for name in names if name not in table.columns}
    return select(list(table.columns), [stems[n] if stems.get(n) in table.columns else n for n in names])


def _values(table: Table, schema: Schema, space: Space, options: ImportOptions) -> tuple[Leaves, np.ndarray]:
    """Read the columns `options.obs` as values of the space, and say which rows those are of."""
    if not len(table):
        raise IrlkitError("The table has no rows of data.")
    reading, names = Reading(**schema.reading), _columns(table, options.obs)
    missing = (*options.missing, *reading.options.get("missing", ()))
    reader = CellReader(table, replace(options, missing=missing, keep_case=True), names)
    reader.decimal, reader.kinds = reading.decimal, kinds_of(names, space)
    units = {normalised(name): unit for name, unit in reading.units.items()}
    incomplete = np.zeros(len(table), bool)
    for name in names:
        gaps = reader.values(name).missing
        if options.on_missing == "previous" and gaps.any():
            episode = _present(table, options.episode or reading.columns.get("episode", []))
            first = np.any([np.diff(reader.ids(each)[0], prepend=-1) for each in episode] or [gaps < 0], 0)
            gaps = reader.repeat_previous(name, np.arange(len(table)), gaps, first)
        incomplete |= gaps
        if options.on_missing != "skip-episode" or incomplete.all():
            reader.refuse(name, gaps, "is missing", FILL_IT_IN)
        if (unit := units.get(normalised(name))) and reader.units.get(name, unit) != unit:
            reader.refuse(name, ~gaps, f"is not in {unit!r}, as the demonstrations were", "Convert it.")
    rows = np.flatnonzero(~incomplete)
    return arrange([reader.values(name).take(rows) for name in names], space, "obs"), rows


def _present(table: Table, names: Sequence[str]) -> list[str]:
    return [name for name in table.columns if normalised(name) in map(normalised, names)]


def _ids(table: Table, schema: Schema, options: ImportOptions) -> pd.Index:
    """Index the rows by the stated episode and time columns, or by the imported ones and any named like ids."""
    roles, reader = Reading(**schema.reading).columns, CellReader(table, options, [])
    keys = _present(table, [*roles.get("episode", ["episode"]), *roles.get("time", [])])
    taken = _present(table, [*options.obs, *schema.action_columns])
    usable = {name: cells for name, cells in table.columns.items() if name not in taken and is_arrow(cells)}
    names = [
        n
        for n, cells in usable.items()
        if (n in keys or matches(IDENTIFIER, n)) and not is_blank(cells).all()
    ]
    ids = pd.DataFrame(index=range(len(table)))
    for name in select(list(table.columns), [*options.episode, *options.time]) or names:
        codes, texts = reader.texts(name)
        numbers = pd.to_numeric(pd.Series(texts), errors="coerce")
        is_lossless = [str(number).removesuffix(".0") for number in numbers] == texts
        ids[name] = np.array(numbers if is_lossless else texts)[codes]
    return ids.set_index(list(ids)).index if len(ids.columns) else ids.index
