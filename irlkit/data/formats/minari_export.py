"""Writing a Minari data set."""

import json
import re
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Space, Tuple

from irlkit.data.demos import Demos
from irlkit.data.formats.minari import HDF5_FILE, hdf5_name, key_paths
from irlkit.data.hdf5 import new_hdf5
from irlkit.data.schema import space_to_json
from irlkit.data.spaces import Categories, leaves
from irlkit.errors import IrlkitError, warn

_MINARI_VERSION = "0.5.3"  # The oldest that is told not to expect JPEG.


def write(demos: Demos, folder: Path, name: str, env_spec: str | None) -> None:
    usable = demos.lengths + demos.table["has_final_observation"] > 1
    if not usable.any():
        raise IrlkitError("Minari needs each step's next observation, and no episode here has one.")
    _note_compromises(demos)
    (folder / "data").mkdir(parents=True)
    with new_hdf5(folder / "data" / HDF5_FILE) as file:
        lengths = [
            _write_episode(file.create_group(f"episode_{number}"), number, demos, index)
            for number, index in enumerate(np.flatnonzero(usable).tolist())
        ]
    metadata = {
        "dataset_id": name if re.search(r"-v\d+$", name) else f"{name}-v0",
        "minari_version": _MINARI_VERSION,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": len(lengths),
        "total_steps": sum(lengths),
        "dataset_size": round((folder / "data" / HDF5_FILE).stat().st_size / 1e6, 1),
        "observation_space": json.dumps(_space_json(demos.observation_space)),
        "action_space": json.dumps(_space_json(demos.action_space)),
        "irlkit_schema": json.dumps(demos.schema.to_json()),
    }
    (folder / "data" / "metadata.json").write_text(
        json.dumps(metadata | ({"env_spec": env_spec} if env_spec else {}))
    )


def _write_episode(group: h5py.Group, number: int, demos: Demos, index: int) -> int:
    row = demos.table[index]
    whole = bool(row["has_final_observation"])
    length = int(row["length"]) - (not whole)
    steps = slice(demos.step_offsets[index], demos.step_offsets[index] + length)
    for name, space, rows in (
        ("observations", demos.observation_space, slice(*demos.observation_offsets[index : index + 2])),
        ("actions", demos.action_space, steps),
    ):
        for path, keys in zip(leaves(space), key_paths(space), strict=True):
            values = demos.columns[name + path][rows]
            group.create_dataset(
                hdf5_name((name, *keys)), data=values, compression="gzip" if values.ndim > 2 else None
            )
    group["rewards"] = demos.columns["rewards"][steps] if row["has_rewards"] else np.full(length, np.nan)
    is_last, terminated = np.arange(length) == length - 1, whole and row["terminated"]
    group["terminations"], group["truncations"] = (
        is_last & terminated,
        is_last & (row["truncated"] or not terminated),
    )
    group.attrs.update(id=number, total_steps=length, **({"seed": row["seed"]} if row["has_seed"] else {}))
    return length


def _note_compromises(demos: Demos) -> None:
    table = demos.table
    for affected, consequence in (
        (~table["has_final_observation"], "lack their final observation, so their last action is left out"),
        (~table["has_rewards"], "have no rewards, so theirs are written as NaN"),
        (
            ~(table["terminated"] | table["truncated"]),
            "have no known ending, so they are marked as truncated",
        ),
    ):
        if affected.any():
            warn(f"For Minari: {np.count_nonzero(affected):,} episode(s) {consequence}.")
    if demos.leaves("expert_actions"):
        warn(
            "For Minari: the actions that were carried out are written, and the expert's own choices are not."
        )


def _space_json(space: Space) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "subspaces": {key: _space_json(part) for key, part in space.spaces.items()}}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "subspaces": [_space_json(part) for part in space.spaces]}
    if isinstance(space, Box):
        return space_to_json(space) | {"low": space.low.tolist(), "high": space.high.tolist()}
    return space_to_json(Discrete(space.n) if isinstance(space, Categories) else space)
