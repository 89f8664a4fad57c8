"""Reading Minari data sets, stored as HDF5, Arrow or Parquet."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from gymnasium.spaces import Dict, Space, Tuple

from irlkit.data.demos import Demos
from irlkit.data.episode import episode_table
from irlkit.data.formats.pictures import decode_images
from irlkit.data.frames import Frames, compacted, concatenate_rows
from irlkit.data.hdf5 import member, open_hdf5
from irlkit.data.limits import check_nesting
from irlkit.data.schema import Schema, space_from_json
from irlkit.data.spaces import leaves, shape_of
from irlkit.data.tables.conventions import natural_order
from irlkit.data.tables.files import read_parquet
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.table import as_array
from irlkit.errors import IrlkitError

HDF5_FILE = "main_data.hdf5"

Fetch = Callable[[tuple[str | int, ...]], Any]
"""An episode's rows under a name and then the keys of a nested space."""


def data_folder(path: Path) -> Path | None:
    """The data set's `data` folder, given that, the folder above it or the HDF5 file in it."""
    for folder in (path / "data", path) if path.is_dir() else [path.parent] * (path.name == HDF5_FILE):
        if (folder / HDF5_FILE).is_file() or (
            (folder / "metadata.json").is_file() and (folder / "0").is_dir()
        ):
            return folder
    return None


def read(folder: Path, options: ImportOptions) -> Demos:
    if not (folder / HDF5_FILE).is_file():
        metadata = json.loads((folder / "metadata.json").read_bytes())
        return _demos(metadata, _arrow_episodes(folder), options)
    with open_hdf5(folder / HDF5_FILE) as file:
        # Up to Minari 0.4.3, the metadata is in the file's attributes.
        described = folder / "metadata.json"
        metadata = json.loads(described.read_bytes()) if described.is_file() else dict(file.attrs)
        return _demos(metadata, _hdf5_episodes(file), options)


def key_paths(space: Space) -> list[tuple[str | int, ...]]:
    """The keys that lead to each leaf, in the order of `leaves`."""
    parts: Any = (
        space.spaces.items()
        if isinstance(space, Dict)
        else enumerate(space.spaces)
        if isinstance(space, Tuple)
        else None
    )
    return [()] if parts is None else [(key, *rest) for key, part in parts for rest in key_paths(part)]


def hdf5_name(keys: tuple[str | int, ...]) -> str:
    return "/".join(f"_index_{key}" if isinstance(key, int) else key for key in keys)


def _hdf5_episodes(file: h5py.File) -> Iterator[tuple[Fetch, Any]]:
    for name in sorted((name for name in file if name.startswith("episode_")), key=natural_order):
        group = member(file, name)
        yield (lambda keys, group=group: member(group, hdf5_name(keys))[()]), group.attrs.get("seed")  # type: ignore[misc]


def _arrow_episodes(folder: Path) -> Iterator[tuple[Fetch, Any]]:
    for episode in sorted(
        (path for path in folder.iterdir() if path.name.isdigit()), key=lambda path: int(path.name)
    ):
        parts = sorted(episode.glob("part-*"), key=lambda path: natural_order(path.name))
        table = pa.concat_tables(
            read_parquet(p) if p.suffix == ".parquet" else pa.ipc.open_file(p).read_all() for p in parts
        )

        def fetch(keys: tuple[str | int, ...], table: pa.Table = table) -> Any:
            cells = (
                table[keys[0]] if keys[0] == "observations" else table[keys[0]][:-1]
            )  # The rest is padded.
            for key in keys[1:]:
                cells = pc.struct_field(cells, [str(key)])
            return cells.to_pylist() if pa.types.is_binary(cells.type) else as_array(cells)

        yield fetch, json.loads((episode / "metadata.json").read_bytes()).get("seed")


def _demos(
    metadata: Mapping[str, Any], episodes: Iterator[tuple[Fetch, Any]], options: ImportOptions
) -> Demos:
    spaces = {"observations": _space(metadata, "observation", options.obs_space)}
    spaces["actions"] = _space(metadata, "action", options.action_space)
    parts: dict[str, list[Any]] = {}
    marks: dict[str, list[Any]] = {}
    for fetch, seed in episodes:
        for group, space in spaces.items():
            for (path, leaf), keys in zip(leaves(space).items(), key_paths(space), strict=True):
                parts.setdefault(group + path, []).append(_leaf_rows(fetch((group, *keys)), leaf))
        rewards = np.asarray(fetch(("rewards",))).reshape(-1)
        parts.setdefault("rewards", []).append(rewards.astype(np.result_type(rewards, np.float32)))
        has_seed = isinstance(seed, int | np.integer)
        for name, value in {
            "length": len(rewards),
            "terminated": fetch(("terminations",))[-1:].any(),
            "truncated": fetch(("truncations",))[-1:].any(),
            "has_final_observation": len(next(iter(parts.values()))[-1]) > len(rewards),
            "has_rewards": not np.isnan(rewards).all(),
            "has_seed": has_seed,
            "seed": int(seed) if has_seed else 0,
        }.items():
            marks.setdefault(name, []).append(value)
    if not marks:
        raise IrlkitError("The Minari data set holds no episodes.")
    schema = Schema(spaces["observations"], spaces["actions"], _task(metadata.get("env_spec")))
    if "irlkit_schema" in metadata:  # Labels and column names, which Minari has no place for.
        schema = Schema.from_json(json.loads(metadata["irlkit_schema"]))
    seeds = np.array(marks.pop("seed"), np.uint64)
    columns = {name: concatenate_rows(each) for name, each in parts.items()}
    return Demos(schema, episode_table(**marks, seed=seeds), columns).validated()


def _leaf_rows(rows: Any, leaf: Space) -> Any:
    """JPEG is told by its bytes: whether Minari used it is not reliably recorded."""
    shape, first = shape_of(leaf), rows[0]
    is_bytes = isinstance(first, bytes) or (
        np.ndim(first) == 1 and first.dtype == np.uint8 and first.shape != shape
    )
    if is_bytes and len(shape) > 1 and bytes(first[:3]) == b"\xff\xd8\xff":
        frames: Frames = decode_images(map(bytes, rows))
        return replace(frames, row_shape=shape)
    return compacted(rows.reshape(len(rows), *shape).astype(leaf.dtype, copy=False))


def _space(metadata: Mapping[str, Any], kind: str, given: Any) -> Space:
    if f"{kind}_space" in metadata:
        return space_from_json(_translated(json.loads(metadata[f"{kind}_space"])))
    if not isinstance(given, Space):
        raise IrlkitError("This Minari data set does not store its spaces. Name its environment with --env.")
    return given


def _translated(spec: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    check_nesting("A space", depth)
    if spec["type"] == "Dict":
        return spec | {
            "spaces": {key: _translated(part, depth + 1) for key, part in spec["subspaces"].items()}
        }
    if spec["type"] == "Tuple":
        return spec | {"spaces": [_translated(part, depth + 1) for part in spec["subspaces"]]}
    return {"dtype": "int64", "start": None if spec["type"] == "MultiDiscrete" else 0} | spec


def _task(env_spec: str | None) -> dict[str, Any] | None:
    """The id and settings only. The entry point is code, and is never taken from a file."""
    if not env_spec:
        return None
    spec = json.loads(env_spec)
    registered = gym.registry.get(spec["id"])
    defaults = registered.kwargs if registered else {}
    kwargs = {
        key: value
        for key, value in spec["kwargs"].items()
        if key != "render_mode" and defaults.get(key, ...) != value
    }
    limit = (
        None
        if registered and registered.max_episode_steps == spec["max_episode_steps"]
        else spec["max_episode_steps"]
    )
    wrappers = [
        {
            "name": each["name"] if each["entry_point"].startswith("gymnasium.") else each["entry_point"],
            "kwargs": each["kwargs"] or {},
        }
        for each in spec.get("additional_wrappers", [])
    ]
    return {"id": spec["id"], "kwargs": kwargs, "time_limit": limit, "wrappers": wrappers}
