"""Writing a LeRobot data set, version 3.0. Pictures go into its Parquet file, so they lose nothing."""

import io
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from gymnasium.spaces import Space
from PIL import Image
from pyarrow import parquet

from irlkit.data.dataframe import scalar_columns
from irlkit.data.demos import Demos
from irlkit.data.formats.pictures import is_picture
from irlkit.data.frames import JPEG_START, Column, Frames, select_rows
from irlkit.data.spaces import Categories, key_paths, leaf_spans, leaves, unflatten
from irlkit.data.text import TextLeaf
from irlkit.errors import IrlkitError, warn
from irlkit.files import OutputKind

_FILE = "chunk-000/file-000.parquet"
KIND = OutputKind(
    "a LeRobot data set",
    rb'\{.*"robot_type": "irlkit"',
    ("meta/info.json", "meta/stats.json", "meta/tasks.parquet", f"meta/episodes/{_FILE}", f"data/{_FILE}"),
)

_QUANTILES = (1, 10, 50, 90, 99)
_PICTURES_FOR_STATISTICS = 100


def write(demos: Demos, folder: Path, fps: int) -> None:
    if fps < 1:
        raise IrlkitError(f"--fps must be at least 1, not {fps}.")
    if demos.table["has_final_observation"].any():
        warn("For LeRobot: each episode's final observation is left out, since no action goes with it.")
    if demos.leaves("expert_actions"):
        warn(
            "For LeRobot: the actions that were carried out are written, and the expert's own choices are not."
        )
    if demos.available is not None:
        warn("For LeRobot: the masks of the available actions are left out.")
    columns, names = _features(demos, fps)
    steps = demos.transitions()
    texts = (
        columns.pop("task")[:] if "task" in columns else np.full(demos.steps, demos.env or "demonstration")
    )
    tasks, columns["task_index"] = np.unique(texts, return_inverse=True)

    for part in ("data", "meta/episodes"):
        (folder / part / _FILE).parent.mkdir(parents=True)
    spans = [slice(*demos.step_offsets[index : index + 2]) for index in range(len(demos))]
    with parquet.ParquetWriter(folder / "data" / _FILE, _rows(columns, slice(1)).schema) as writer:
        for span in spans:
            writer.write_table(_rows(columns, span))
    episodes = {
        "episode_index": range(len(demos)),
        "tasks": [np.unique(texts[steps.steps[span]]).tolist() for span in spans],
        "length": demos.lengths,
        "dataset_from_index": demos.step_offsets[:-1],
        "dataset_to_index": demos.step_offsets[1:],
    }
    places = {f"{part}/{name}_index": 0 for part in ("data", "meta/episodes") for name in ("chunk", "file")}
    pd.DataFrame(episodes | places).to_parquet(folder / "meta/episodes" / _FILE, index=False)
    task_table = pd.DataFrame({"task_index": range(len(tasks))}, pd.Index(tasks, name="task"))
    task_table.to_parquet(folder / "meta/tasks.parquet")

    statistics = {key: _statistics(column) for key, column in columns.items() if column.dtype.kind != "U"}
    (folder / "meta/stats.json").write_text(json.dumps(statistics, indent=1))
    info = {
        "codebase_version": "v3.0",
        "robot_type": "irlkit",
        "total_episodes": len(demos),
        "total_frames": demos.steps,
        "total_tasks": len(tasks),
        "chunks_size": 1000,
        "data_files_size_in_mb": 100,
        "video_files_size_in_mb": 200,
        "fps": fps,
        "splits": {"train": f"0:{len(demos)}"},
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": None,
        "features": {key: _description(column, names.get(key)) for key, column in columns.items()},
    }
    (folder / "meta/info.json").write_text(json.dumps(info, indent=1))


def _features(demos: Demos, fps: int) -> tuple[dict[str, Column], dict[str, list[str]]]:
    """Give each feature's rows under LeRobot's name for it, and the names of its numbers."""
    steps, schema = demos.transitions(), demos.schema
    columns: dict[str, Column] = {}
    names: dict[str, list[str]] = {}
    groups = [("observations", demos.observation_space, steps.observation_rows[0], schema.observation_names)]
    groups += [("actions", demos.action_space, steps.steps, schema.action_names)] if demos.has_actions else []
    for group, space, rows, scalar_names in groups:
        spans = leaf_spans(space)
        for key, (path, leaf) in zip(_keys(space, group), leaves(space).items(), strict=True):
            column = select_rows(demos.columns[group + path], rows)
            if isinstance(leaf, TextLeaf):
                columns[key] = scalar_columns(leaf, {"": column[:]})[0].astype(str)
            else:
                columns[key] = column if isinstance(column, Frames) else unflatten(leaf, {"": column})
            if scalar_names and column.ndim <= 2:
                names[key] = [name.removeprefix(f"{key}.") for name in scalar_names[spans[path]]]
    table = demos.table[steps.episode]
    if table["has_rewards"].any():
        columns["next.reward"] = steps.rewards.astype(np.float32)
    columns["next.done"] = steps.is_last & (table["terminated"] | table["truncated"])
    if table["truncated"].any():
        columns["next.truncated"] = steps.is_last & table["truncated"]
    if table["has_success"].all():
        columns["next.success"] = steps.is_last & table["success"]
    elif table["has_success"].any():
        warn("For LeRobot: success is left out, since it is unknown for some episodes.")
    columns["timestamp"] = (steps.time / fps).astype(np.float32)
    return columns | {"frame_index": steps.time, "episode_index": steps.episode, "index": steps.steps}, names


def _keys(space: Space, group: str) -> list[str]:
    """Name the leaves. LeRobot's policies look for `observation.state`, `observation.images.*` and `action`."""
    prefix = group.removesuffix("s")
    own = [".".join(map(str, keys)).replace("/", "_") for keys in key_paths(space)]
    is_image = [group == "observations" and _is_image(leaf) for leaf in leaves(space).values()]
    is_task = [
        name == "task" and isinstance(leaf, Categories | TextLeaf)
        for name, leaf in zip(own, leaves(space).values(), strict=True)
    ]
    is_lone = len(own) - sum(is_image) - sum(is_task) == 1

    def key(name: str, image: bool, task: bool) -> str:
        if task or name.startswith(f"{prefix}."):
            return name
        if image:
            return f"observation.images.{name.removeprefix('images.') or 'camera'}"
        return ("action" if group == "actions" else "observation.state") if is_lone else f"{prefix}.{name}"

    return list(map(key, own, is_image, is_task))


def _is_image(part: Space | Column) -> bool:
    shape = tuple(part.shape or ()) if isinstance(part, Space) else part.shape[1:]
    return (
        part.dtype == np.uint8
        and is_picture(shape)
        and (len(shape) == 2 or {1, 3} & {shape[0], shape[2]} != set())
    )


def _channels_last(frame: np.ndarray) -> np.ndarray:
    return np.moveaxis(frame, 0, 2) if frame.ndim == 3 and frame.shape[2] > 3 else np.atleast_3d(frame)


def _description(column: Column, names: list[str] | None) -> dict[str, Any]:
    if _is_image(column):
        return {
            "dtype": "image",
            "shape": _channels_last(column[0]).shape,
            "names": ["height", "width", "channels"],
        }
    dtype = "string" if column.dtype.kind == "U" else column.dtype.name
    return {"dtype": dtype, "shape": column.shape[1:] or (1,), "names": names}


def _rows(columns: dict[str, Column], span: slice) -> pa.Table:
    return pa.table(
        {key: _cells(select_rows(c, np.arange(span.start or 0, span.stop))) for key, c in columns.items()}
    )


def _cells(column: Column) -> pa.Array:
    if _is_image(column):
        files = [{"bytes": _picture_file(column, row), "path": None} for row in range(len(column))]
        return pa.array(files, pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    cells = pa.array(column[:].reshape(-1))
    for size in reversed(column.shape[1:]) if column.shape[1:] != (1,) else ():
        cells = pa.ListArray.from_arrays(np.arange(0, len(cells) + 1, size, dtype=np.int32), cells)
    return cells


def _picture_file(column: Column, row: int) -> bytes:
    frame = _channels_last(column[row])  # Reading it checks its checksum.
    if isinstance(column, Frames) and (chunk := next(column.select(row).deflated())).startswith(JPEG_START):
        return chunk[:-4]
    Image.fromarray(frame if frame.shape[2] == 3 else frame[..., 0]).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def _statistics(column: Column) -> dict[str, Any]:
    """Compute what LeRobot normalises by. For pictures it is by channel, from 0 to 1, over a sample."""
    if _is_image(column):
        rows = range(0, len(column), math.ceil(len(column) / _PICTURES_FOR_STATISTICS))
        pixels = np.stack([_channels_last(column[row])[::4, ::4] for row in rows]) / 255
        values = pixels.reshape(-1, pixels.shape[-1], 1, 1)
    else:
        every = math.ceil(len(column) / _PICTURES_FOR_STATISTICS) if isinstance(column, Frames) else 1
        values = column[::every].reshape(-1, *column.shape[1:] or (1,)).astype(float)
    summaries: dict[str, Any] = {"min": np.nanmin, "max": np.nanmax, "mean": np.nanmean, "std": np.nanstd}
    statistics = {name: summary(values, 0) for name, summary in summaries.items()}
    statistics |= {
        f"q{q:02}": row for q, row in zip(_QUANTILES, np.nanpercentile(values, _QUANTILES, 0), strict=True)
    }
    return {name: value.tolist() for name, value in statistics.items()} | {"count": [len(column)]}
