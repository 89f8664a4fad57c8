"""New rows for a policy or a reward that was learned from a table. Their columns are matched by name."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from gymnasium.spaces import Dict, Discrete, Space

from irlkit.data.availability import checked_masks, with_mask
from irlkit.data.labels import action_labels, with_action_labels
from irlkit.data.schema import Schema
from irlkit.data.spaces import (
    Categories,
    Leaves,
    as_batch,
    concatenate,
    discrete_values,
    in_blocks,
    row_count,
    scalar_count,
    take,
)
from irlkit.data.tables.alternatives import Decisions
from irlkit.data.tables.availability import read_masks
from irlkit.data.tables.boundaries import find_episodes
from irlkit.data.tables.cameras import with_cameras
from irlkit.data.tables.cells import FILL_IT_IN, CellReader
from irlkit.data.tables.conventions import IDENTIFIER, matches, next_names, normalised, role_of
from irlkit.data.tables.files import load_table
from irlkit.data.tables.options import FILE_OPTIONS, ImportOptions, Reading
from irlkit.data.tables.roles import assign_roles, select
from irlkit.data.tables.space_inference import arrange, kinds_of, text_leaves_of
from irlkit.data.tables.table import Table, is_arrow, is_blank
from irlkit.errors import IrlkitError, listing, warn
from irlkit.files import PathLike

_KEYS = ("episode", "time")


class NewRows:
    """The observations in a table, read as the demonstrations' own were unless the options say otherwise."""

    def __init__(self, source: pd.DataFrame | PathLike, schema: Schema, options: ImportOptions) -> None:
        options = replace(options, obs=options.obs or _obs_columns(schema))
        if isinstance(source, pd.DataFrame):
            table, index = Table.of_dataframe(source), source.index
        else:
            options = replace(options, pictures=options.pictures or Path(source).parent)
            table, index = _load(Path(source), Reading(**schema.reading), options), None
        if wide := _with_a_row_a_decision(table, schema, options):
            table, options, index = wide, replace(options, available=()), None
        self._index = _ids(table, schema, options) if index is None else index
        self._reader = _reader(table, schema, schema.observation_space, options)
        obs, self._complete = _values(self._reader, schema, schema.observation_space)
        masks = _masks(self._reader, schema, self._complete)
        if masks is None and (names := Reading(**schema.reading).columns.get("available")):
            warn(f"These rows lack the column(s) {listing(names)}, so every action counts as available.")
        self._obs = with_mask(obs, masks)

    def blocks(self) -> list[Leaves]:
        return in_blocks(self._obs)

    def actions(self, act: Callable[..., tuple[Leaves, object]], has_memory: bool) -> Leaves:
        """Give each observation to a policy's `act`. One that keeps a state is led through each episode in order."""
        is_stateful = act(take(self._obs, slice(1)), None, np.ones(1, bool), True)[1] is not None
        episodes = _episodes(self._reader) if is_stateful else None
        if has_memory and episodes is None:
            raise IrlkitError("This policy has a memory. Name the column of episode ids with --episode.")
        if episodes is None:
            return concatenate([act(o, None, np.ones(row_count(o), bool), True)[0] for o in self.blocks()])
        rows, first = episodes
        kept = np.isin(rows, self._complete)
        starts = np.flatnonzero((first | ~np.roll(kept, 1))[kept])  # A skipped row breaks its episode.
        rows, lengths = np.searchsorted(self._complete, rows[kept]), np.diff(starts, append=kept.sum())
        answered, actions = [], []
        for batch in np.array_split(np.argsort(lengths), -(-len(starts) // 64)):
            state = None
            for time in range(lengths[batch].max()):  # An episode that has ended repeats its last row.
                now, live = rows[starts[batch] + np.minimum(time, lengths[batch] - 1)], time < lengths[batch]
                chosen, state = act(take(self._obs, now), state, np.full(len(now), time == 0), True)
                answered.append(now[live])
                actions.append(take(chosen, live))
        return take(concatenate(actions), np.argsort(np.concatenate(answered)))

    def answers(self, columns: Mapping[str, np.ndarray]) -> pd.DataFrame:
        """Put each observation's answer under its row's index or ids. A row that was skipped gets none."""
        frame = pd.DataFrame(columns, index=self._complete)
        if len(frame) < len(self._index):  # Integers stay integers beside the gaps.
            frame = frame.astype(dict.fromkeys(frame.select_dtypes("integer"), "Int64"))
        return frame.reindex(range(len(self._index))).set_axis(self._index)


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
    names = schema.action_columns if role == "action" else _obs_columns(schema)
    if frame.columns.inferred_type == "integer" and not set(names) <= set(map(str, frame)):
        return as_batch(space, frame.to_numpy())  # Its columns have no names.
    if role == "next_obs":
        present = {normalised(str(name)) for name in frame}
        names = [next((each for each in next_names(name) if each in present), name) for name in names]
    if role == "action" and names[0] in frame:
        frame = frame.assign(**{names[0]: frame[names[0]].astype(object).replace(action_labels(schema))})
    reader = _reader(Table.of_dataframe(frame), schema, space, ImportOptions(obs=names))
    values, rows = _values(reader, schema, space)
    return with_mask(values, _masks(reader, schema, rows) if role == "obs" else None), single


def _obs_columns(schema: Schema) -> list[str]:
    """Name the observation's columns. A picture has no name for each number, only its imported column's."""
    imported = not schema.observation_names and Reading(**schema.reading).columns.get("obs")
    return imported or schema.observation_columns


def _load(path: Path, reading: Reading, options: ImportOptions) -> Table:
    """Read a file in the layout of the imported one if it has the columns that way, and otherwise as it comes."""
    layout, table = {name: value for name, value in reading.options.items() if name in FILE_OPTIONS}, None
    alternative = [options.alternative or reading.options.get("alternative", "")]
    with suppress(IrlkitError):
        laid_out = load_table(path, replace(options, **layout | options.stated(*FILE_OPTIONS)))
        table = laid_out if _columns(laid_out, _present(laid_out, alternative) or options.obs) else None
    table = table or load_table(path, options)
    empty = table.empty_rows()
    return table.without(empty[empty == np.arange(len(table) - len(empty), len(table))])  # Those at the end.


def _with_a_row_a_decision(table: Table, schema: Schema, options: ImportOptions) -> Table | None:
    """Reshape a table in long format. Return None for one that has the observation's columns already."""
    reading = Reading(**schema.reading)
    alternative = options.alternative or reading.options.get("alternative")
    shared = _present(table, options.obs)  # In long format, those that are the same for every alternative.
    is_wide = len(shared) == len(options.obs)
    if not (options.alternative or (_present(table, [alternative or ""]) and not is_wide)):
        return None
    if not isinstance(schema.action_space, Discrete):
        raise IrlkitError("--alternative is for a policy with one discrete action.")
    keys = [name for key in _KEYS for name in _key_columns(table, reading, options, key)]
    available = options.available or _present(table, reading.options.get("available", []))
    labels = list(map(str, with_action_labels(schema, discrete_values(schema.action_space))))
    options = replace(options, alternative=alternative, available=available)
    decisions = Decisions.of(table.with_data(), keys, options, labels)
    obs_names = set(map(normalised, options.obs))
    attributes = [name for name in table.columns if normalised(decisions.names_of(name)[0]) in obs_names]
    if varying := list(filter(decisions.varies, shared)):
        raise IrlkitError(
            f"{varying[0]!r} differs between a decision's alternatives, and in the imported table it did not."
        )
    return decisions.wide(attributes, decisions.rows.max(1), with_masks="available" in reading.columns)


def _key_columns(table: Table, reading: Reading, options: ImportOptions, key: str) -> list[str]:
    """Find the columns of the "episode" or the "time": the stated ones, or else the imported ones."""
    return select(list(table.columns), getattr(options, key)) or _present(table, reading.columns.get(key, []))


def _columns(table: Table, names: Sequence[str]) -> list[str]:
    """Find the columns by name. One column of vectors, `obs`, stands for `obs_0`, `obs_1` and so on."""
    stems = {name: name.rpartition("_")[0] for name in names if re.search(r"_\d+$", name)}
    stems = {n: stem for n, stem in stems.items() if n not in table.columns and stem in table.columns}
    return select(list(table.columns), [stems.get(name, name) for name in names])


def _reader(table: Table, schema: Schema, space: Space, options: ImportOptions) -> CellReader:
    """Make the reader of the columns `options.obs`, with what the demonstrations remember of their own table."""
    table.with_data()  # Refuses a table without any.
    reading, names = Reading(**schema.reading), _columns(table, options.obs)
    markers: dict[str, Any] = {
        n: (*getattr(options, n), *reading.options.get(n, ())) for n in ("missing", "not_missing")
    }
    episode, time = (_key_columns(table, reading, options, key) for key in _KEYS)
    options = replace(options, obs=names, episode=episode, time=time, keep_case=True, **markers)
    sizes: dict[str, Any] = {
        name: getattr(options, name) or reading.options.get(name, ()) for name in ("crop", "resize")
    }
    reader = CellReader(with_cameras(table, replace(options, **sizes)), options, names)
    reader.numerals.decimal, reader.kinds = reading.decimal, kinds_of(names, space)
    reader.text_leaves = text_leaves_of(names, table.keys, space)
    return reader


def _episodes(reader: CellReader) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the rows in episode order and which of them start one, or None if nothing marks episodes."""
    roles = assign_roles(list(reader.table.columns), replace(reader.options, action=(), no_actions=True))
    if not (roles.episode or roles.time or roles.terminated or roles.truncated or roles.start):
        return None
    episodes = find_episodes(reader, roles)
    return episodes.table_rows(), episodes.first


def _values(reader: CellReader, schema: Schema, space: Space) -> tuple[Leaves, np.ndarray]:
    """Read the reader's columns as values of the space, and say which rows those are of."""
    options, names, size = reader.options, reader.options.obs, len(reader.table)
    units = {normalised(name): unit for name, unit in Reading(**schema.reading).units.items()}
    imported = _obs_columns(schema) if len(_obs_columns(schema)) == len(names) else names
    incomplete = np.zeros(size, bool)
    for name, old_name in zip(names, imported, strict=True):
        if options.on_missing == "previous" and reader.values(name).missing.any():
            rows, first = _episodes(reader) or (np.arange(size), np.arange(size) == 0)
            reader.repeat_previous(name, rows, reader.values(name).missing[rows], first)
        gaps = reader.values(name).missing
        incomplete |= gaps
        if options.on_missing != "skip-episode" or incomplete.all():
            reader.values(name).refuse(gaps, "is missing", FILL_IT_IN)
        _check_unit(reader, name, units.get(normalised(old_name)))
    rows = np.flatnonzero(~incomplete)
    return arrange([reader.values(name).take(rows) for name in names], space, "obs"), rows


def _check_unit(reader: CellReader, name: str, unit: str | None) -> None:
    """Refuse another unit than the demonstrations had. Without a sign, percentages and fractions look alike."""
    column, new_unit = reader.values(name), reader.numerals.units.get(name)
    present = ~column.missing
    if new_unit and new_unit != unit and (unit or new_unit == "%"):
        had = f"was in {unit!r}" if unit else "had bare numbers"
        column.refuse(present, f"is in {new_unit!r}, but the imported column {had}", "Convert it.")
    if unit == "%" and not new_unit and column.labels is None and (abs(column.values[present]) <= 1).all():
        problem = "may be a fraction, and the imported column was in %"
        column.refuse(present & (column.values != 0), problem, "Add the % sign.")


def _masks(reader: CellReader, schema: Schema, rows: np.ndarray) -> np.ndarray | None:
    """Read which actions are available: from the stated columns, the imported ones, or those of an export."""
    reading, table = Reading(**schema.reading), reader.table
    names = reader.options.available or reading.columns.get("available", [])
    if not (reader.options.available or _present(table, names)):
        names = [name for name in table.columns if role_of(name) == "available"]
    if not names:
        return None
    labels = reading.options.get("action_labels", ())
    reader.options = replace(reader.options, action_labels=labels, action_space=schema.action_space)
    masks = read_masks(reader, select(list(table.columns), names), rows, schema.action_space)
    return checked_masks(schema.action_space, masks, len(rows))


def _present(table: Table, names: Sequence[str]) -> list[str]:
    spelled = set(map(normalised, names))
    return [name for name in table.columns if normalised(name) in spelled]


def _ids(table: Table, schema: Schema, options: ImportOptions) -> pd.Index:
    """Index the rows by the stated episode and time columns, or by the imported ones and any named like ids."""
    roles, reader = Reading(**schema.reading).columns, CellReader(table, options, [])
    keys = _present(table, [*roles.get("episode", ["episode"]), *roles.get("time", [])])
    taken = _present(table, [*options.obs, *schema.action_columns])
    names = [n for n in table.columns if n not in taken and (n in keys or matches(IDENTIFIER, n))]
    names = [n for n in names if is_arrow(table.columns[n]) and not is_blank(table.columns[n]).all()]
    ids = pd.DataFrame(index=range(len(table)))
    for name in select(list(table.columns), [*options.episode, *options.time]) or names:
        codes, texts = reader.texts(name)
        numbers = pd.to_numeric(pd.Series(texts), errors="coerce")
        is_lossless = [str(number).removesuffix(".0") for number in numbers] == texts
        ids[name] = np.array(numbers if is_lossless else texts)[codes]
    return ids.set_index(list(ids)).index if len(ids.columns) else ids.index
