"""The `imitation` library's npz files and Arrow folders."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from irlkit.data.demos import Demos
from irlkit.data.formats.episodes import demos_of
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.table import as_array
from irlkit.errors import IrlkitError, listing, unknown, warn
from irlkit.files import inside


def read_npz(arrays: dict[str, np.ndarray], options: ImportOptions, time_limit: int | None) -> Demos:
    length = np.diff([0, *arrays["indices"].astype(int), len(arrays["acts"])])
    return _demos(
        arrays["obs"], arrays["acts"], arrays.get("rews"), length, arrays["terminal"], options, time_limit
    )


def is_folder(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )


def read_folder(folder: Path, options: ImportOptions, time_limit: int | None) -> Demos:
    if (folder / "dataset_dict.json").is_file():
        splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
        if options.split is None and len(splits) > 1:
            raise IrlkitError(f"{folder} has the splits {listing(splits)}. Choose one with --split.")
        if options.split not in (None, *splits):
            raise unknown("split", options.split, splits)
        folder = inside(folder, options.split or splits[0])
    shards = json.loads((folder / "state.json").read_bytes())["_data_files"]
    table = pa.concat_tables(
        pa.ipc.open_stream(inside(folder, shard["filename"])).read_all() for shard in shards
    )
    if not {"obs", "acts", "terminal"} <= set(table.column_names):
        raise IrlkitError(
            f"{folder} has the columns {listing(table.column_names)}, which are not imitation's."
        )
    rewards = _steps(table, "rews") if "rews" in table.column_names else None
    length = np.asarray(pc.list_value_length(table["acts"]))
    return _demos(
        _steps(table, "obs"),
        _steps(table, "acts"),
        rewards,
        length,
        np.asarray(table["terminal"]),
        options,
        time_limit,
    )


def _steps(table: pa.Table, name: str) -> np.ndarray:
    if (array := as_array(pc.list_flatten(table[name]))) is None:
        raise IrlkitError(f"The column {name!r} does not hold numbers of one shape.")
    return array


def _demos(
    observations: Any,
    actions: Any,
    rewards: Any,
    length: np.ndarray,
    ended: Any,
    options: ImportOptions,
    time_limit: int | None,
) -> Demos:
    """`terminal` is true at time limits too. Several episodes that end at the greatest length give a limit away."""
    ended = ended.astype(bool)
    at_limit = ended & (length == (time_limit or length.max()))
    at_limit &= bool(time_limit) or np.count_nonzero(at_limit) > 1
    if at_limit.any() and not time_limit:
        warn(
            f"Took the {np.count_nonzero(at_limit):,} episodes of {length.max():,} steps to have met a time limit."
        )
    marks = {
        "terminated": ended & ~at_limit,
        "truncated": at_limit,
        "partial": ~ended,
        "has_final_observation": True,
    }
    return demos_of({"obs": observations}, actions, rewards, length, options, **marks)
