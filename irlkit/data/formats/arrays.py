"""Flat arrays with a row a step: D4RL, the old Stable-Baselines npz, and users' own."""

import math
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.lib import format as npy

from irlkit.data.demos import Demos
from irlkit.data.hdf5 import member
from irlkit.data.limits import check_expansion, check_zip
from irlkit.data.tables.conventions import CONVENTIONS, matches
from irlkit.data.tables.importing import import_table
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.table import Table, holds_episodes
from irlkit.errors import IrlkitError, listing, warn


def read_npz(path: Path) -> dict[str, np.ndarray]:
    check_zip(path)
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            name = entry.filename.removesuffix(".npy")
            with archive.open(entry) as file:
                read_header = (
                    npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
                )
                shape, _, dtype = read_header(file)
                if dtype.hasobject:
                    warn(f"Left out {name!r}, which is pickled: reading it could run code.")
                    continue
                check_expansion(f"In {path}, {name}", math.prod(shape) * dtype.itemsize, entry.compress_size)
                file.seek(0)
                arrays[name] = npy.read_array(file, allow_pickle=False)
    return arrays


def table_of(arrays: Mapping[str, Any], source: str) -> Table:
    """Arrays of N rows. In one episode, the observations may have N + 1."""
    flat = _flattened(arrays)
    for name, array in flat.items():
        if matches(CONVENTIONS["obs"][0], name) and "episode_starts" in flat and array.dtype.kind in "US":
            raise IrlkitError(
                f"In {source}, {name!r} holds the paths of image files, which irlkit does not follow."
            )
    flat.pop("episode_returns", None)  # One value an episode, which the rewards already give.
    sizes = {name: len(array) for name, array in flat.items() if array.ndim}
    seen, done = (
        [name for name in sizes if matches("|".join(CONVENTIONS[role]), name)] for role in ("obs", "action")
    )
    if seen and done and holds_episodes(flat[seen[0]], flat[done[0]]):
        episodes = [{name: flat[name][i] for name in sizes} for i in range(sizes[done[0]])]
        return Table.concatenate({str(i): table_of(each, f"episode {i}") for i, each in enumerate(episodes)})
    rows = sizes[done[0]] if done else max(sizes.values(), default=0)
    columns = {}
    for name, size in sizes.items():
        if size == rows:
            columns[name] = flat[name]
        elif name in seen and size == rows + 1:
            columns |= {name: flat[name][:-1], f"next_{name}": flat[name][1:]}
        elif name in seen:
            raise IrlkitError(
                f"In {source}, {name!r} has {size:,} rows for {rows:,} actions. Give as many, or one more for a "
                "single episode; for several with their final observations, give a list of arrays for each."
            )
    if odd := flat.keys() - columns.keys():
        warn(f"Left out {listing(sorted(odd))}, which do not have a row for each of the {rows:,} steps.")
    return Table.of(list(columns.items()), lambda row: f"index {row} of {source}")


def read_d4rl(file: h5py.File, options: ImportOptions, time_limit: int | None) -> Demos:
    name = Path(file.filename).name
    arrays: dict[str, np.ndarray] = {}
    for key in file:
        if key not in ("infos", "metadata", "virtual"):
            node = member(file, key)
            parts = (
                {f"{key}.{part}": member(node, part) for part in node}
                if isinstance(node, h5py.Group)
                else {key: node}
            )
            arrays |= {label: part[()] for label, part in parts.items() if isinstance(part, h5py.Dataset)}
    if not arrays:
        raise IrlkitError(f"{name} is an HDF5 file, but not in the layout of Minari, D4RL or robomimic.")
    unmarked = "terminals" in arrays and not {"timeouts", "next_observations"} & arrays.keys()
    if unmarked and not (options.episode_length or options.episode or options.truncated):
        if time_limit is None:
            raise IrlkitError(
                f"{name} has no `timeouts`, so it does not show where the time limit ended an episode. Give the "
                "limit with --episode-length, or the environment with --env."
            )
        options = replace(options, episode_length=time_limit)
    return import_table(table_of(arrays, name), options)


def _flattened(arrays: Mapping[str, Any], prefix: str = "") -> dict[str, np.ndarray]:
    flat: dict[str, np.ndarray] = {}
    for name, value in arrays.items():
        if isinstance(value, Mapping):
            flat |= _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            flat[prefix + name] = np.asarray(value)
    return flat
