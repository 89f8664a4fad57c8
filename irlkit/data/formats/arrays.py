"""Opening whatever holds named arrays as one kind of tree: HDF5, zarr, NumPy, MATLAB, Arrow, JSON, or Python's own.

Nothing here knows what the arrays mean; see layouts.py for that.
"""

import base64
import json
import math
import re
import zipfile
from collections.abc import Iterator, Mapping
from concurrent.futures import BrokenExecutor, Executor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib import format as npy

from irlkit.data import inert_pickle
from irlkit.data.hdf5 import member, open_hdf5
from irlkit.data.limits import check_expansion, check_nesting, check_zip
from irlkit.data.tables.conventions import role_of
from irlkit.data.tables.table import as_array
from irlkit.errors import IrlkitError, listing, warn
from irlkit.files import inside

Key = tuple[str, ...]
Array = Any
"""A NumPy array, or an HDF5 or zarr array, which is read when it is indexed."""
Tree = dict[Key, Any]
"""By path: an `Array`, a list with an item for each step or episode, or `Unreadable`."""

_ZARR_FILES = (".zgroup", ".zarray", "zarr.json")
# Others, such as pickle, can run code when they decode.
_ZARR_CODECS = re.compile(
    r"(numcodecs\.)?(blosc|zstd|zlib|gzip|bz2|lzma|lz4|shuffle|delta|bitround|quantize|fixedscaleoffset|packbits"
    r"|crc32c?|adler32|fletcher32|bytes|transpose|sharding_indexed|vlen-utf8|vlen-bytes)"
)


@dataclass(frozen=True)
class Unreadable:
    """An array that is an error only if it is needed."""

    reason: str


def tree_of(value: Any, depth: int = 0) -> Tree:
    """Flatten nested dicts. A list of dicts becomes a list under each of their keys."""
    check_nesting("The data", depth)
    if isinstance(value, np.ndarray) and value.dtype.names:
        value = {name: value[name] for name in value.dtype.names}
    if isinstance(value, Mapping):
        trees = {str(name): tree_of(part, depth + 1) for name, part in value.items() if part is not None}
        return {(name, *key): leaf for name, tree in trees.items() for key, leaf in tree.items()}
    if _holds_dicts(value, depth):
        items = [{} if item is None else tree_of(item, depth + 1) for item in value]
        keys = dict.fromkeys(key for item in items for key in item)
        check_expansion("The list", 8 * len(keys) * len(items), sum(map(len, items)))
        return {key: [item.get(key) for item in items] for key in keys}
    return {(): value}


def stacked(leaf: Any) -> Array:
    """Make an array of a list. Items of unequal shape give an array of objects."""
    if hasattr(leaf, "chunks") and hasattr(leaf, "shape"):
        return leaf
    try:
        return np.asarray(leaf)
    except ValueError:
        return np.fromiter(leaf, object, len(leaf))


def _holds_dicts(value: Any, depth: int) -> bool:
    check_nesting("The data", depth)
    is_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
    if not (is_objects or isinstance(value, list | tuple)):
        return False
    first = next((item for item in value if item is not None), None)
    return isinstance(first, Mapping) or _holds_dicts(first, depth + 1)


@contextmanager
def open_tree(path: Path) -> Iterator[Tree | None]:
    """Open a file or folder by its contents. It gives None unless it holds named arrays."""
    start, zipped = _first_bytes(path), _zipped_names(path)
    if path.is_file() and h5py.is_hdf5(path):
        with open_hdf5(path) as file:
            yield _hdf5_tree(file, set())
    elif any(name.endswith(_ZARR_FILES) for name in zipped) or is_zarr_folder(path):
        with _open_zarr(path, zipped) as tree:
            yield tree
    elif any(name.endswith(".npy") for name in zipped):
        yield {tuple(name.split("/")): leaf for name, leaf in _npz_members(path).items()}
    elif start.startswith(b"MATLAB "):
        yield _matlab_tree(path)
    elif _holds_batches(start):
        yield _json_tree(path)
    elif (path / "dataset_dict.json").is_file():
        splits = json.loads((path / "dataset_dict.json").read_bytes())["splits"]
        yield {(name, *key): leaf for name in splits for key, leaf in _arrow_tree(inside(path, name)).items()}
    elif (path / "state.json").is_file() and any(path.glob("*.arrow")):
        yield _arrow_tree(path)
    else:
        yield None


def is_zarr_folder(path: Path) -> bool:
    return any((path / name).is_file() for name in _ZARR_FILES)


def _first_bytes(path: Path) -> bytes:
    if path.is_dir():
        return b""
    with path.open("rb") as file:
        return file.read(2**24 if file.peek().lstrip().startswith((b"{", b"[")) else 8)


def _zipped_names(path: Path) -> list[str]:
    if path.is_dir() or not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Read every array of an npz file that is not pickled."""
    members = _npz_members(path)
    if pickled := [name for name, leaf in members.items() if isinstance(leaf, Unreadable)]:
        warn(f"Left out the pickled {listing(pickled)}, since unpickling could run code.")
    return {name: leaf for name, leaf in members.items() if isinstance(leaf, np.ndarray)}


def _npz_members(path: Path) -> dict[str, np.ndarray | Unreadable]:
    check_zip(path)
    members = {}
    with zipfile.ZipFile(path) as archive:
        for entry in (entry for entry in archive.infolist() if entry.filename.endswith(".npy")):
            with archive.open(entry) as file:
                name = entry.filename.removesuffix(".npy")
                members[name] = _read_npy(file, f"In {path}, {name}", entry.compress_size)
    return members


def npy_tree(folder: Path) -> Tree:
    """Read every .npy file under a folder."""
    tree = {}
    for path in sorted(folder.rglob("[!.]*.npy")):
        with path.open("rb") as file:
            tree[path.relative_to(folder).with_suffix("").parts] = _read_npy(
                file, str(path), path.stat().st_size
            )
    return tree


def _read_npy(file: IO[bytes], what: str, stored_bytes: int) -> np.ndarray | Unreadable:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        return Unreadable(
            "is pickled, and unpickling could run code. If you trust the file, load it in Python and pass the arrays "
            "to irlkit.import_demos"
        )
    check_expansion(what, math.prod(shape) * max(dtype.itemsize, 1), stored_bytes)
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _hdf5_tree(node: h5py.Group | h5py.Dataset, visited: set[h5py.Group], depth: int = 0) -> Tree:
    check_nesting(node.file.filename, depth)
    if isinstance(node, h5py.Dataset):
        if "MATLAB_class" in node.attrs:
            return _matlab_dataset(node, visited, depth)
        return tree_of(node[...]) if node.dtype.names else {(): node} if node.shape is not None else {}
    if not isinstance(node, h5py.Group):
        return {}
    if node in visited:
        return {(): Unreadable("is a second link to a group, which irlkit does not follow")}
    visited.add(node)
    tree: Tree = {(name,): np.asarray(node.attrs[name]) for name in ("success", "seed") if name in node.attrs}
    for name in (name for name in node if name not in ("#refs#", "#subsystem#")):
        try:
            child = member(node, name)
        except IrlkitError as error:
            tree[(name,)] = Unreadable(f"cannot be read. {str(error).rstrip('.')}")
        else:
            tree |= {(name, *key): leaf for key, leaf in _hdf5_tree(child, visited, depth + 1).items()}
    return tree | {key: _matlab_list(leaf, visited, depth) for key, leaf in tree.items() if _is_refs(leaf)}


def _matlab_dataset(node: h5py.Dataset, visited: set[h5py.Group], depth: int) -> Tree:
    """MATLAB 7.3 writes HDF5, with the axes in reverse and a cell array as references."""
    if node.attrs["MATLAB_class"] == b"char" or node.attrs.get("MATLAB_empty"):
        return {(): Unreadable("is text, or empty")}
    if not _is_refs(node):
        return {(): node[...].T.squeeze()}
    items = [_hdf5_tree(item, visited, depth + 1) for item in _referred(node, visited)]
    return {key: [item.get(key) for item in items] for key in {key: 0 for item in items for key in item}}


def _matlab_list(node: h5py.Dataset, visited: set[h5py.Group], depth: int) -> list[Any]:
    """Read one field of a struct array."""
    return [_hdf5_tree(item, visited, depth + 1).get(()) for item in _referred(node, visited)]


def _is_refs(leaf: Any) -> bool:
    return isinstance(leaf, h5py.Dataset) and h5py.check_ref_dtype(leaf.dtype) is h5py.Reference


def _referred(node: h5py.Dataset, visited: set[h5py.Group]) -> list[h5py.Group | h5py.Dataset]:
    if node in visited:
        raise ValueError(f"{node.name} is referred to twice")
    visited.add(node)
    return [member(node.file, node.file[reference].name[1:]) for reference in node[...].ravel()]


def _matlab_tree(path: Path) -> Tree:
    from scipy.io import loadmat, whosmat

    path = path.resolve()
    try:
        listed = _matlab_process().submit(whosmat, path).result()
        claimed = sum(math.prod(shape) for _, shape, kind in listed if kind != "sparse")
        check_expansion(str(path), claimed, path.stat().st_size)
        variables = _matlab_process().submit(loadmat, path, simplify_cells=True).result()
    except BrokenExecutor:
        _matlab_process.cache_clear()
        raise ValueError("the MATLAB reader crashed on it") from None
    except IrlkitError:
        raise
    except Exception as error:
        raise ValueError(error) from None
    return tree_of({name: value for name, value in variables.items() if not name.startswith("__")})


@cache
def _matlab_process() -> Executor:
    """Start a process for SciPy's MATLAB reader, which crashes on some damaged files. It ends when it is idle."""
    from loky import ProcessPoolExecutor

    return ProcessPoolExecutor(1, timeout=5, env={"PYTHONFAULTHANDLER": ""})


@contextmanager
def _open_zarr(path: Path, zipped: list[str]) -> Iterator[Tree]:
    import zarr

    store: zarr.storage.ZipStore | zarr.storage.LocalStore
    if zipped:
        check_zip(path)
        store, files, size = zarr.storage.ZipStore(path, mode="r"), zipped, path.stat().st_size
    else:
        found = [file for file in path.rglob("*") if file.is_file()]
        store, size = (
            zarr.storage.LocalStore(path, read_only=True),
            sum(file.stat().st_size for file in found),
        )
        files = [file.relative_to(path).as_posix() for file in found]
    tree: Tree = {}
    with closing(store):
        for name in sorted(name for name in files if Path(name).name in (".zarray", "zarr.json")):
            metadata = json.loads(
                zipfile.Path(path, name).read_bytes() if zipped else (path / name).read_bytes()
            )
            if metadata.get("node_type") == "group":
                continue
            key = Path(name).parent.parts
            codecs = _codec_names([metadata.get(field) for field in ("compressor", "filters", "codecs")])
            if refused := [codec for codec in codecs if not _ZARR_CODECS.fullmatch(codec)]:
                tree[key] = Unreadable(f"needs the codec {refused[0]!r}, which irlkit does not run")
                continue
            array = zarr.open_array(store, path="/".join(key), mode="r", zarr_format=metadata["zarr_format"])
            # Codecs beyond deflate pack a blank frame far tighter than it does.
            claimed = (
                max(math.prod(array.shape), math.prod(array.shards or array.chunks)) * array.dtype.itemsize
            )
            check_expansion(f"In {path}, {'/'.join(key)}", claimed // 10, size)
            tree[key] = array
        yield tree


def _codec_names(metadata: Any) -> list[str]:
    if isinstance(metadata, dict):
        own = [str(metadata[field]) for field in ("id", "name") if field in metadata]
        return own + _codec_names([part for part in metadata.values() if not isinstance(part, str)])
    if isinstance(metadata, list):
        return [name for part in metadata for name in _codec_names(part)]
    return [metadata] if isinstance(metadata, str) else []


def _arrow_tree(folder: Path) -> Tree:
    """Read a Hugging Face folder, as `imitation` writes it: a row an episode."""
    shards = json.loads((folder / "state.json").read_bytes())["_data_files"]
    table = pa.concat_tables(
        pa.ipc.open_stream(inside(folder, each["filename"])).read_all() for each in shards
    )
    table.validate(full=True)
    tree: Tree = {}
    for name, cells in zip(table.column_names, table.columns, strict=True):
        if not hasattr(cells.type, "value_type"):
            tree[(name,)] = np.asarray(cells)
        elif (steps := as_array(pc.list_flatten(cells))) is not None:
            tree[(name,)] = np.split(steps, np.cumsum(pc.list_value_length(cells))[:-1])
        else:
            tree[(name,)] = Unreadable("does not hold numbers of one shape")
    return tree


def _json_records(text: str) -> Iterator[Any]:
    """Parse JSON Lines, one object, or an array of objects."""
    decoder, between, position = json.JSONDecoder(), re.compile(r"[\s,\[\]]*"), 0
    while (position := between.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        record, position = decoder.raw_decode(text, position)
        yield record


def _holds_batches(start: bytes) -> bool:
    """Whether the first record of a JSON file holds many steps, rather than one."""
    if re.match(rb'\s*\{\s*"type":\s*"(Sample|MultiAgent)Batch"', start):
        return True
    try:
        record = next(_json_records(start.decode(errors="replace")))
        lists = {role_of(name): value for name, value in record.items() if not isinstance(value, dict | str)}
        obs, actions = lists["obs"], lists["action"]
        is_paired = len(obs) - len(actions) in (0, 1)
        return is_paired and isinstance(lists["reward"] if "reward" in lists else obs[0], list)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, StopIteration):
        return False


def _json_tree(path: Path) -> Tree:
    """Read records that each hold an episode or, as RLlib writes them, a batch of steps with episode ids."""
    records = list(_json_records(path.read_text(encoding="utf-8")))
    if not {"eps_id", "policy_batches"} & records[0].keys() and records[0].get("type") != "SampleBatch":
        return tree_of({str(index): record for index, record in enumerate(records)})
    steps: dict[str, list[Any]] = {}
    for record in records:
        if len(policies := record.get("policy_batches", {"": record})) != 1:
            raise IrlkitError(
                f"{path} holds the steps of several policies ({listing(policies)}), not of one."
            )
        for name, values in next(iter(policies.values())).items():
            if name != "type" and isinstance(values, str | list | dict):
                steps.setdefault(name, []).extend(_unpacked(values, path))
    if len(set(steps.get("agent_index", ()))) > 1:
        steps["eps_id"] = [f"{a}: {b}" for a, b in zip(steps["eps_id"], steps["agent_index"], strict=True)]
    names = {
        "eps_id": "episode",
        "new_obs": "next_obs",
        "terminateds": "terminated",
        "truncateds": "truncated",
    }
    tree = tree_of({names.get(name, name): values for name, values in steps.items()})
    return {key: stacked(leaf) for key, leaf in tree.items()}


def _unpacked(values: Any, path: Path) -> list[Any]:
    """RLlib packs observations as a pickled array, under LZ4 and Base64. Only the array's bytes are read."""
    if isinstance(values, dict):
        parts = zip(*(_unpacked(part, path) for part in values.values()), strict=True)
        return [dict(zip(values, step, strict=True)) for step in parts]
    if not isinstance(values, str):
        return values
    stream = pa.CompressedInputStream(pa.BufferReader(base64.b64decode(values)), "lz4")
    pickled = stream.read(256 * len(values))  # LZ4 packs at most 255 to 1.
    return list(inert_pickle.as_array(inert_pickle.read_inertly(pickled, f"A column of {path}")))
