"""One demonstrations file: the HDF5 layout that docs/formats.md describes."""

import json
import math
import operator
from pathlib import Path

import h5py
import numpy as np

from irlkit.data.columns import Episodes
from irlkit.data.episode import EPISODE_TABLE
from irlkit.data.frames import GZIP_LEVEL, Column, Frames, holds_frames
from irlkit.data.hdf5 import member, new_hdf5, open_hdf5, reporting_damage
from irlkit.data.schema import Schema
from irlkit.data.spaces import leaves
from irlkit.errors import IrlkitError

FORMAT = "irlkit-demos"
VERSION = 1


def write_file(path: Path, demos: Episodes, file_id: str) -> None:
    with new_hdf5(path) as file:
        file.attrs.update(format=FORMAT, version=VERSION, file_id=file_id)
        # Datasets, because the bounds of a large space overflow an attribute.
        file["schema"] = np.bytes_(json.dumps(demos.schema.to_json(), allow_nan=False))
        file["versions"] = np.bytes_(json.dumps(demos.versions))
        for name in _fields(with_success=demos.success_rate is not None):
            values = demos.table[name]
            if values.dtype == object:
                values = np.array([text.encode() for text in values], bytes)
            file[f"episodes/{name}"] = values
        for name, column in demos.columns.items():
            if len(column) and holds_frames(column.shape[1:], column.dtype):
                _write_frames(file, name, Frames.of(column))
            else:
                file[name] = column[:]


def read_file(path: Path) -> tuple[Episodes, str]:
    """The episodes in the file itself, and its id. Frames keep the file open and are read on demand."""
    with reporting_damage(path):
        file = _open_ours(path)
        schema = _read_schema(file)
        names = [f"observations{leaf}" for leaf in leaves(schema.observation_space)]
        for group in ("actions", "expert_actions") if "expert_actions" in file else ("actions",):
            names += [group + leaf for leaf in leaves(schema.action_space)]
        names += ["rewards"] if "rewards" in file else []
        columns = {name: _read_column(member(file, name)) for name in names}
        demos = Episodes(schema, _read_table(file), columns, json.loads(member(file, "versions")[()]))
        try:
            return demos.validated(scan_floats=False), str(file.attrs["file_id"])
        except IrlkitError as error:
            raise IrlkitError(f"{path} is damaged. {error}") from None


def read_header(path: Path) -> tuple[Schema, str]:
    with reporting_damage(path), _open_ours(path) as file:
        return _read_schema(file), str(file.attrs["file_id"])


def verify_file(path: Path, demos: Episodes) -> None:
    """Read a file back, before it replaces anything."""
    with _open_ours(path) as file:
        same = _read_schema(file).difference(demos.schema) is None and np.array_equal(
            _read_table(file), demos.table
        )
        if not (same and all(_holds(file[name], column) for name, column in demos.columns.items())):
            raise OSError(f"{path} does not read back as it was written")


def _holds(dataset: h5py.Dataset, column: Column) -> bool:
    if dataset.shape != column.shape:
        return False
    if dataset.chunks:
        return all(
            map(operator.eq, Frames.of(_read_column(dataset)).deflated(), Frames.of(column).deflated())
        )
    block = max(1, 2**17 // max(1, math.prod(column.shape[1:])))
    return all(
        dataset[i : i + block].tobytes() == column[i : i + block].tobytes()
        for i in range(0, len(column), block)
    )


def _open_ours(path: Path) -> h5py.File:
    with path.open("rb"):  # Missing and forbidden files get the system's own words.
        pass
    foreign = IrlkitError(
        f"{path} is not an irlkit demonstrations file. If another tool wrote it, convert it with "
        f"`irlkit import {path} --out demos.h5`."
    )
    if not h5py.is_hdf5(path):
        path.stat()  # A merge may just have taken it away.
        raise foreign
    file = open_hdf5(path)
    if str(file.attrs.get("format")) != FORMAT:
        raise foreign
    if (version := file.attrs["version"]) > VERSION:
        raise IrlkitError(
            f"{path} was written by a newer irlkit (format version {version}; this one reads up to "
            f"{VERSION}). Upgrade irlkit to open it."
        )
    return file


def _read_schema(file: h5py.File) -> Schema:
    return Schema.from_json(json.loads(member(file, "schema")[()]))


def _fields(with_success: bool) -> list[str]:
    """The datasets under `episodes`. Those about success are there only where it is known."""
    return [name for name in EPISODE_TABLE.names or () if with_success or "success" not in name]


def _read_table(file: h5py.File) -> np.ndarray:
    group = member(file, "episodes")
    fields = {name: member(group, name)[()] for name in _fields(with_success="success" in group)}
    table = np.zeros(len(fields["id"]), EPISODE_TABLE)
    for name, values in fields.items():
        if table[name].dtype == object:
            alike = (values == values[:1]).all()  # As experts' names mostly are.
            values = [text.decode() for text in values[: 1 if alike else None].tolist()]
        table[name] = values
    return table


def _write_frames(file: h5py.File, name: str, frames: Frames) -> None:
    chunk = (1, *frames.row_shape)
    dataset = file.create_dataset(
        name, frames.shape, frames.dtype, chunks=chunk, compression="gzip", compression_opts=GZIP_LEVEL
    )
    corner = (0,) * len(frames.row_shape)
    for row, deflated in enumerate(frames.deflated()):
        dataset.id.write_direct_chunk((row, *corner), deflated)


def _read_column(dataset: h5py.Dataset) -> Column:
    one_frame_a_chunk = dataset.chunks == (1, *dataset.shape[1:])
    if not (one_frame_a_chunk and dataset.compression == "gzip" and not dataset.shuffle):
        return dataset[()]
    corner = (0,) * (dataset.ndim - 1)
    return Frames.over(
        lambda row: dataset.id.read_direct_chunk((row, *corner))[1], dataset.shape, dataset.dtype
    )
