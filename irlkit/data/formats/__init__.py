"""Other tools' demonstrations, one file a format, recognised from their contents. Nothing is unpickled."""

import zipfile
from pathlib import Path

import h5py

from irlkit.data.demos import Demos
from irlkit.data.formats import arrays, imitation, lerobot, minari, robomimic
from irlkit.data.hdf5 import open_hdf5, reporting_damage
from irlkit.data.layout import FORMAT
from irlkit.data.store import load_demos
from irlkit.data.tables.conventions import natural_order
from irlkit.data.tables.files import read_table
from irlkit.data.tables.importing import import_table
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.table import Table
from irlkit.errors import IrlkitError, listing, warn

_TABLE_SUFFIXES = {
    ".csv",
    ".tsv",
    ".tab",
    ".parquet",
    ".pq",
    ".xlsx",
    ".xls",
    ".ods",
    ".jsonl",
    ".ndjson",
    ".npz",
}


def read_source(path: Path, options: ImportOptions, time_limit: int | None) -> Demos:
    """`time_limit` is the environment's, for formats that do not mark it."""
    if not path.exists():
        raise IrlkitError(f"{path} does not exist.")
    with reporting_damage(path):
        if (demos := _read_whole_episodes(path, options, time_limit)) is not None:
            if options.state_after_action:
                raise IrlkitError(
                    f"--state-after-action is for tables. {path} is in a format that already pairs each action "
                    "with the state before it."
                )
            return demos
        if path.is_dir() and lerobot.is_folder(path):
            return lerobot.read_folder(path, options)
        if h5py.is_hdf5(path):
            with open_hdf5(path) as file:
                return arrays.read_d4rl(file, options, time_limit)
    return import_table(_read_folder(path, options) if path.is_dir() else _read_file(path, options), options)


def _read_whole_episodes(path: Path, options: ImportOptions, time_limit: int | None) -> Demos | None:
    """None for the formats that hold a row a step."""
    if folder := minari.data_folder(path):
        return minari.read(folder, options)
    if path.is_dir():
        return imitation.read_folder(path, options, time_limit) if imitation.is_folder(path) else None
    if h5py.is_hdf5(path):
        with open_hdf5(path) as file:
            if str(file.attrs.get("format")) == FORMAT:
                return load_demos(path)
            return robomimic.read(file, options) if robomimic.is_file(file) else None
    if "indices.npy" in _zipped_names(path):
        return imitation.read_npz(arrays.read_npz(path), options, time_limit)
    return None


def _zipped_names(path: Path) -> list[str]:
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def _read_file(path: Path, options: ImportOptions) -> Table:
    with reporting_damage(path):
        if any(name.endswith(".npy") for name in _zipped_names(path)):
            return arrays.table_of(arrays.read_npz(path), path.name)
    return read_table(path, options)


def _read_folder(folder: Path, options: ImportOptions) -> Table:
    """A file an episode."""
    entries = sorted(
        (path for path in folder.iterdir() if not path.name.startswith((".", "~$"))),
        key=lambda path: natural_order(path.name),
    )
    files = [path for path in entries if path.is_file() and path.suffix.lower() in _TABLE_SUFFIXES]
    files = files or [path for path in entries if path.is_file() and path.suffix.lower() in (".txt", ".json")]
    if not files:
        raise IrlkitError(f"{folder} holds no tables, and is not a Minari, LeRobot or imitation folder.")
    tables = {path.name: table for path in files if len(table := _read_file(path, options))}
    if skipped := [path.name for path in entries if path.name not in tables]:
        warn(f"Skipped what is empty or not named like a table: {listing(skipped)}.")
    return Table.concatenate(tables) if tables else Table({}, str)
