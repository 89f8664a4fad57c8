"""robomimic's HDF5 files."""

from typing import Any

import h5py
import numpy as np

from irlkit.data.demos import Demos
from irlkit.data.formats.episodes import demos_of
from irlkit.data.frames import compacted, concatenate_rows
from irlkit.data.hdf5 import member
from irlkit.data.tables.conventions import natural_order
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.roles import select
from irlkit.errors import IrlkitError, listing, unknown, warn


def is_file(file: h5py.File) -> bool:
    return (
        "data" in file
        and isinstance(data := member(file, "data"), h5py.Group)
        and any(n.startswith("demo_") for n in data)
    )


def read(file: h5py.File, options: ImportOptions) -> Demos:
    """Endings stay unknown: `dones` can mark every step of a success, and nothing marks a time limit."""
    names = _chosen(file, options.split)
    episodes = [member(file, f"data/{name}") for name in names]
    if "obs" not in episodes[0]:
        raise IrlkitError(
            f"{file.filename} holds raw simulator states but no observations. Extract them first, with robomimic's "
            "dataset_states_to_obs.py."
        )
    keys = list(member(episodes[0], "obs"))
    keys = [key for key in select(keys, options.obs or ["*"]) if key not in select(keys, options.ignore)]
    has_final = [_has_final(episode, keys) for episode in episodes]

    def observed(episode: h5py.Group, key: str, final: bool) -> Any:
        rows = member(episode, f"obs/{key}")[()]
        return compacted(np.concatenate([rows, member(episode, f"next_obs/{key}")[-1:]]) if final else rows)

    observations = {
        key: concatenate_rows(
            [observed(episode, key, final) for episode, final in zip(episodes, has_final, strict=True)]
        )
        for key in keys
    }
    actions = [member(episode, "actions")[()] for episode in episodes]
    rewarded = all("rewards" in episode for episode in episodes)
    rewards = np.concatenate([member(episode, "rewards")[()] for episode in episodes]) if rewarded else None
    length = [len(each) for each in actions]
    return demos_of(
        observations,
        np.concatenate(actions),
        rewards,
        length,
        options,
        has_final_observation=has_final,
        name=names,
    )


def _chosen(file: h5py.File, split: str | None) -> list[str]:
    masks = list(member(file, "mask")) if "mask" in file else []
    if split is not None:
        if split not in masks:
            raise unknown("mask", split, masks)
        return sorted((name.decode() for name in member(file, f"mask/{split}")[()]), key=natural_order)
    if masks:
        warn(f"Took every episode. To take only those of one mask ({listing(masks)}), add --split.")
    return sorted((name for name in member(file, "data") if name.startswith("demo_")), key=natural_order)


def _has_final(episode: h5py.Group, keys: list[str]) -> bool:
    if "next_obs" not in episode:
        return False
    # robomimic's D4RL converter makes up the last one by copying the one before.
    return keys != ["flat"] or not np.array_equal(
        *(member(episode, f"{side}/flat")[-1] for side in ("obs", "next_obs"))
    )
