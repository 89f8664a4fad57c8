"""From any source of demonstrations to the reader that takes it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from gymnasium.spaces import Box, Space

from irlkit.data.demos import Demos
from irlkit.data.formats import lerobot, minari
from irlkit.data.formats.arrays import is_zarr_folder, npy_tree, open_tree
from irlkit.data.formats.layouts import ArrayReader
from irlkit.data.formats.names import action_names, find, obs_names
from irlkit.data.formats.options import SourceOptions
from irlkit.data.formats.pictures import is_picture, reshaped_column
from irlkit.data.formats.resets import with_true_ends
from irlkit.data.formats.trees import tree_of
from irlkit.data.hdf5 import reporting_damage
from irlkit.data.layout import is_demos_file
from irlkit.data.spaces import key_paths, leaves, shape_of, with_leaves
from irlkit.data.store import load_demos
from irlkit.data.tables.conventions import natural_order
from irlkit.data.tables.files import load_table
from irlkit.data.tables.importing import import_table
from irlkit.data.tables.table import Table, is_arrow
from irlkit.errors import IrlkitError, listing, warn
from irlkit.files import PathLike

Source: TypeAlias = PathLike | pd.DataFrame | Mapping[str, Any] | list[Any]

# In a folder, the files with the first kind of ending that occurs are read.
_SUFFIXES = (
    ".csv .tsv .tab .parquet .pq .xlsx .xls .ods .jsonl .ndjson .gz .npz .h5 .hdf5 .mat .zarr",
    ".txt .dat .json",
)
_FOR_ANY_SOURCE = ("obs", "ignore", "crop", "resize", "state_after_action")


def read_source(source: Source, options: SourceOptions, time_limit: int | None) -> Demos:
    """Read a path, a DataFrame, or arrays. `time_limit` is the environment's, for formats that do not mark it."""
    if isinstance(source, str | os.PathLike):
        demos = _read_path(Path(source), options, time_limit)
    else:
        demos = _read_python(source, options, time_limit)
    if (options.crop or options.resize) and not any(
        len(shape_of(leaf)) > 1 for leaf in leaves(demos.observation_space).values()
    ):
        raise IrlkitError(f"--crop and --resize are for pictures, and {demos.observation_space} has none.")
    return demos


def _read_python(source: Any, options: SourceOptions, time_limit: int | None) -> Demos:
    first = source[0] if isinstance(source, list | tuple) and source else source
    if isinstance(first, pd.DataFrame):
        table = (
            Table.of_dataframe(source)
            if first is source
            else Table.concatenate({str(i): Table.of_dataframe(part) for i, part in enumerate(source)})
        )
        return _read_table(table, options, time_limit)
    if not isinstance(first, Mapping):
        raise IrlkitError(
            f"Cannot import a {type(source).__name__}. Give a path, a DataFrame or a dict of arrays."
        )
    reader = ArrayReader(options, "the arrays")
    reader.add(tree_of(source), of_records=first is not source)
    return reader.demos(time_limit, from_python=True)


def _read_path(path: Path, options: SourceOptions, time_limit: int | None) -> Demos:
    if not path.exists():
        raise IrlkitError(f"{path} does not exist.")
    with reporting_damage(path):
        if folder := minari.data_folder(path):
            return _as_asked(minari.read(folder, options), options, path)
        if is_demos_file(path):
            return _as_asked(load_demos(path), options, path)
        if lerobot.is_folder(path):
            options.refuse("a LeRobot data set", "split", "episode", "axes", "autoreset")
            return lerobot.read(path, options)
    options = replace(options, pictures=options.pictures or (path if path.is_dir() else path.parent))
    reader = ArrayReader(options, path.name)
    tables: dict[str, Table] = {}

    def read(file: Path, name: str) -> bool:
        with _naming(file), reporting_damage(file), open_tree(file) as tree:
            if tree is not None:
                reader.add(tree, name)
            elif file.is_file():
                tables[name] = load_table(file, options)
        return tree is not None or file.is_file()

    if not read(path, ""):
        for file in (files := _files_in(path)):
            read(file, file.name)
        if not files:
            with reporting_damage(path):
                reader.add(npy_tree(path))
    if tables and len(reader):
        raise IrlkitError(
            f"{path} holds both files of arrays and tables ({listing(tables)}). Import them apart."
        )
    if not tables:
        with reporting_damage(path):
            return reader.demos(time_limit)
    if "" not in tables:
        if empty := [name for name, table in tables.items() if not len(table)]:
            warn(f"Skipped the empty {listing(empty)}.")
        tables = {
            "": Table.concatenate({name: tables[name] for name in tables if name not in empty} or tables)
        }
    return _read_table(tables[""], options, time_limit)


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except IrlkitError as error:
        if file.name in str(error):
            raise
        raise IrlkitError(f"{file}: {error}") from None


def _read_table(table: Table, options: SourceOptions, time_limit: int | None) -> Demos:
    if not _has_a_row_an_episode(table, options):
        options.refuse("a table with a row a step", "split")
        demos = import_table(table, options)
        return demos if table.schema and not options.autoreset else with_true_ends(demos, options)
    reader = ArrayReader(options, "the table")
    columns = {name: cells.to_pylist() if is_arrow(cells) else cells for name, cells in table.columns.items()}
    reader.add(tree_of(columns), of_records=True)
    return reader.demos(time_limit)


def _has_a_row_an_episode(table: Table, options: SourceOptions) -> bool:
    """Whether the first row's observation and action are both series of steps."""
    if not len(table) or not any(
        not is_arrow(c) or pa.types.is_nested(c.type) for c in table.columns.values()
    ):
        return False
    found = [names(table.columns, options) for names in (obs_names, action_names)]
    if not all(found):
        return False
    obs, actions = (table.columns[names[0]] for names in found)
    if is_arrow(actions):  # Lists of equal length would be an array.
        return pa.types.is_nested(actions.type) and is_arrow(obs) and pa.types.is_nested(obs.type)
    is_series = not is_arrow(obs) and (obs.ndim == 5 or (obs.ndim == 3 and obs.dtype.kind == "f"))
    return is_series and actions.ndim > 1 and obs.shape[1] - actions.shape[1] in (0, 1)


def _files_in(folder: Path) -> list[Path]:
    """List the files of a folder that has one for each episode. A folder of .npy files gives none."""
    entries = sorted(
        (path for path in folder.iterdir() if not path.name.startswith((".", "~$"))),
        key=lambda path: natural_order(path.name),
    )
    candidates = [path for path in entries if path.is_file() or is_zarr_folder(path)]
    with reporting_damage(folder):
        own = [path for path in candidates if path.suffix.lower() in (".h5", ".hdf5") and is_demos_file(path)]
    if own and own == candidates:
        raise IrlkitError(f"{folder} holds irlkit's own files. Join them with `irlkit merge`.")
    candidates = [path for path in candidates if path not in own]
    files, last_resort = ([p for p in candidates if p.suffix.lower() in kind.split()] for kind in _SUFFIXES)
    if not files and any(folder.rglob("[!.]*.npy")):
        return []
    if not (files := files or last_resort):
        raise IrlkitError(
            f"{folder} holds no tables or arrays, and is not a Minari, LeRobot or imitation folder."
        )
    if skipped := sorted({path.name for path in entries} - {path.name for path in files}):
        warn(f"Skipped what is irlkit's own, or not named like a table or arrays: {listing(skipped)}.")
    return files


def _as_asked(demos: Demos, options: SourceOptions, path: Path) -> Demos:
    """Apply the options to a format that holds whole episodes and their spaces."""
    if options.state_after_action:
        raise IrlkitError(
            f"{path} already pairs each action with the state before it, so --state-after-action does not apply."
        )
    unusable = [
        name
        for name, value in vars(options).items()
        if name not in _FOR_ANY_SOURCE and not isinstance(value, Space)
    ]
    options.refuse(f"{path.name}, which holds whole episodes and their spaces", *unusable)
    space, names = demos.observation_space, demos.schema.observation_names
    is_vector = isinstance(space, Box) and len(space.shape) == 1
    parts = (
        [f"observations.{name}" for name in demos.schema.observation_columns]
        if is_vector
        else [".".join(map(str, ("observations", *keys))) for keys in key_paths(space)]
    )
    ignored = find([*parts, "rewards", "infos"], options.ignore)
    chosen = [name for name in (find(parts, options.obs) if options.obs else parts) if name not in ignored]
    if not chosen:
        raise IrlkitError(f"No part of the observation is left. Choose from {listing(parts)} with --obs.")
    columns = {name: column for name, column in demos.columns.items() if not name.startswith("observations")}
    table = demos.table.copy()
    if "rewards" in ignored:
        columns.pop("rewards", None)
        table["has_rewards"] = False
    if isinstance(space, Box) and is_vector:
        kept = [parts.index(name) for name in chosen]
        space = Box(space.low[kept], space.high[kept], dtype=space.low.dtype.type)
        names = names and tuple(names[position] for position in kept)
        columns["observations"] = demos.columns["observations"][:][:, kept]
    else:
        changed: dict[str, Any] = {}
        arrays = []
        for name, (leaf_path, leaf) in zip(parts, leaves(space).items(), strict=True):
            column = demos.columns[f"observations{leaf_path}"]
            if (
                name in chosen
                and isinstance(leaf, Box)
                and is_picture(leaf.shape)
                and (options.box or options.size)
            ):
                column = reshaped_column(column, options)
                leaf = Box(np.min(leaf.low), np.max(leaf.high), column.shape[1:], column.dtype.type)
            changed[leaf_path] = leaf if name in chosen else None
            arrays += [column] if name in chosen else []
        space = with_leaves(space, changed)
        if options.obs and len(arrays) == 1:
            (space,) = leaves(space).values()
        columns |= {f"observations{each}": column for each, column in zip(leaves(space), arrays, strict=True)}
    schema = demos.schema
    if space != schema.observation_space:  # The environment's observations are no longer these.
        schema = replace(
            schema, observation_space=space, observation_names=names if is_vector else None, task=None
        )
    return replace(demos, schema=replace(schema, reading={}), table=table, columns=columns)
