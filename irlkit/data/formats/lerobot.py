"""LeRobot data sets, versions 2 and 3."""

import json
import re
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from irlkit.data.demos import Demos
from irlkit.data.formats.pictures import decode_images, video_frames
from irlkit.data.frames import Frames
from irlkit.data.tables.files import read_parquet
from irlkit.data.tables.importing import import_table
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.roles import select
from irlkit.data.tables.table import Table
from irlkit.errors import IrlkitError
from irlkit.files import inside

_ENDINGS = ("next.reward", "next.done", "next.truncated")


def is_folder(folder: Path) -> bool:
    return (folder / "meta" / "info.json").is_file()


def read_folder(folder: Path, options: ImportOptions) -> Demos:
    info = json.loads((folder / "meta" / "info.json").read_bytes())
    episodes, features = _episodes(folder, info), info["features"]
    files = dict.fromkeys(_path(folder, info, episode, "data") for episode in episodes.values())
    rows = pa.concat_tables(map(read_parquet, files))
    rows = rows.filter(pc.is_in(rows["episode_index"], pa.array(episodes, rows["episode_index"].type)))
    rows = rows.sort_by([("episode_index", "ascending"), ("frame_index", "ascending")])
    ignored = select(list(features), options.ignore)
    observed = [
        name for name in select(list(features), options.obs or ["observation*"]) if name not in ignored
    ]
    acted = [] if options.no_actions else select(list(features), options.action or ["action"])
    named = [
        name
        for name in (options.reward, options.terminated, options.truncated, *_ENDINGS)
        if name and name in features
    ]
    columns: dict[str, Any] = {"episode_index": rows["episode_index"]}
    for name in [*observed, *acted, *(name for name in named if name not in ignored)]:
        if features[name]["dtype"] == "video":
            columns[name] = _video(folder, info, episodes, rows, name)
        elif features[name]["dtype"] == "image":
            columns[name] = decode_images(cell.as_py() for cell in pc.struct_field(rows[name], "bytes"))
        else:
            columns[name] = rows[name]
    # `next.done` can stay set from the first success on, so only an episode's last one counts.
    is_last = np.append(np.diff(rows["episode_index"]) != 0, True)
    for name in columns.keys() & _ENDINGS[1:]:
        columns[name] = np.asarray(columns[name]).astype(bool) & is_last
    table = Table.of(
        list(columns.items()),
        lambda row: f"frame {rows['frame_index'][row]} of episode {rows['episode_index'][row]}",
    )
    demos = import_table(
        table, replace(options, obs=observed, action=acted, episode=["episode_index"], ignore=())
    )
    schema = demos.schema
    observation_names = _names(features, observed, schema.observation_names)
    action_names = _names(features, acted, schema.action_names)
    return replace(
        demos, schema=replace(schema, observation_names=observation_names, action_names=action_names)
    )


def _episodes(folder: Path, info: dict[str, Any]) -> dict[int, dict[str, Any]]:
    version = str(info.get("codebase_version"))
    if version.startswith("v2"):
        lines = (folder / "meta" / "episodes.jsonl").read_bytes().splitlines()
        records = [json.loads(line) for line in lines if line.strip()]
    elif version.startswith("v3"):
        tables = map(read_parquet, sorted((folder / "meta" / "episodes").glob("*/*.parquet")))
        records = [record for table in tables for record in table.to_pylist()]
    else:
        raise IrlkitError(
            f"{folder} is a LeRobot data set of version {version}; irlkit reads versions 2 and 3."
        )
    return {record["episode_index"]: record for record in records}


def _path(folder: Path, info: dict[str, Any], episode: dict[str, Any], part: str, key: str = "") -> Path:
    prefix = f"videos/{key}" if key else "data"
    fields = {
        "episode_index": episode["episode_index"],
        "episode_chunk": episode["episode_index"] // info["chunks_size"],
        "chunk_index": episode.get(f"{prefix}/chunk_index"),
        "file_index": episode.get(f"{prefix}/file_index"),
        "video_key": key,
    }
    # Not str.format, which would let the file's template reach into attributes.
    name = re.sub(
        r"\{(\w+)(?::(0\dd))?\}", lambda found: format(fields[found[1]], found[2] or ""), info[f"{part}_path"]
    )
    return inside(folder, name)


def _video(
    folder: Path, info: dict[str, Any], episodes: dict[int, dict[str, Any]], rows: pa.Table, key: str
) -> Frames:
    indices, starts = np.unique(rows["episode_index"], return_index=True)
    times = np.split(np.asarray(rows["timestamp"], float), starts[1:])
    clips = (
        video_frames(
            _path(folder, info, episodes[index], "video", key),
            episodes[index].get(f"videos/{key}/from_timestamp", 0) + seconds,
            info["fps"],
        )
        for index, seconds in zip(indices.tolist(), times, strict=True)
    )
    return Frames.collect(chain.from_iterable(clips))


def _names(
    features: dict[str, Any], keys: list[str], numbered: tuple[str, ...] | None
) -> tuple[str, ...] | None:
    """The joints' own names, where the data set gives one for each number."""
    names = []
    for key in keys:
        given = features[key].get("names") or []
        names += [
            f"{key}.{name}" for name in (next(iter(given.values())) if isinstance(given, dict) else given)
        ]
    return tuple(names) if numbered and len(names) == len(numbered) else numbered
