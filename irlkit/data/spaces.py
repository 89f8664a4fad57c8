"""Spaces as flat sets of named arrays.

Users see nested values and their own labels; storage and networks see one array for
each leaf of the space. `flatten` and `unflatten` are the only conversions between the two.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any
from urllib.parse import quote

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from numpy.typing import ArrayLike

from irlkit.data.text import FreeText, TextLeaf, text_leaf
from irlkit.errors import IrlkitError, listing

Leaves = dict[str, np.ndarray]
"""One array a leaf, by path: "" for a plain space, "/camera" or "/0" inside a Dict or Tuple."""

Label = str | int
"""What users call a discrete value."""

BLOCK_ROWS = 2048

_HUGE = 1e6

NO_ACTIONS = Box(0, 0, (0,))
"""The action space of demonstrations that hold states only."""


class Categories(Discrete):
    """A Discrete space whose values are the user's labels. It is stored as positions in `labels`."""

    def __init__(self, labels: Sequence[str] | Sequence[int] | np.ndarray) -> None:
        super().__init__(len(labels))
        self.labels = np.asarray(labels)
        self._order = np.argsort(self.labels)

    def codes(self, values: ArrayLike) -> np.ndarray:
        values = np.asarray(values)
        if self.labels.dtype.kind == "U":
            if values.dtype.kind in "iu":  # Among text labels, a number can only be a position.
                return values.astype(np.int64)
            values = values.astype(str)
        positions = np.searchsorted(self.labels, values, sorter=self._order)
        codes = self._order[np.minimum(positions, self.n - 1)]
        if (unknown := values[self.labels[codes] != values]).size:
            raise IrlkitError(f"{unknown[0].item()!r} is not one of the labels {listing(self.labels)}.")
        return np.asarray(codes)

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        return self.labels[super().sample(*args, **kwargs)]

    def contains(self, x: Any) -> bool:
        return np.ndim(x) == 0 and np.asarray(x).item() in self.labels.tolist()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Categories) and self.labels.tolist() == other.labels.tolist()

    def __repr__(self) -> str:
        return f"Categories({listing(map(repr, self.labels.tolist()))})"


def discrete_space(labels: np.ndarray) -> Discrete:
    """Make the space of these labels: `Discrete` for consecutive integers, and otherwise `Categories`."""
    if labels.dtype.kind in "iu" and (np.diff(labels) == 1).all():
        return Discrete(len(labels), start=int(labels[0]))
    return Categories(labels)


def discrete_values(space: Discrete) -> np.ndarray:
    """Every value of the space as users see it, in stored order."""
    return space.labels if isinstance(space, Categories) else np.arange(space.start, space.start + space.n)


def shape_of(leaf: Space) -> tuple[int, ...]:
    assert leaf.shape is not None
    return leaf.shape


def category_ranges(leaf: Space) -> tuple[np.ndarray, np.ndarray]:
    """The first stored value and the number of values, for each scalar of a leaf that is not a Box."""
    if isinstance(leaf, TextLeaf):
        raise IrlkitError("This needs numbers or labels, and the observations hold free text.")
    if isinstance(leaf, Discrete):
        return np.array([leaf.start], np.int64), np.array([leaf.n], np.int64)
    if isinstance(leaf, MultiDiscrete):
        return leaf.start.astype(np.int64).ravel(), leaf.nvec.astype(np.int64).ravel()
    size = int(np.prod(shape_of(leaf)))
    return np.zeros(size, np.int64), np.full(size, 2)


def leaves(space: Space) -> dict[str, Space]:
    if isinstance(space, Dict | Tuple) and len(space):
        return {step + path: leaf for _, step, part in _parts(space) for path, leaf in leaves(part).items()}
    if isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        return {"": space}
    if leaf := text_leaf(space):
        return {"": leaf}
    raise IrlkitError(
        f"irlkit cannot work with the space {space}. Wrap the environment so that it uses Box, Discrete, "
        "MultiDiscrete, MultiBinary or Text spaces, a Sequence of Text, or a Dict or Tuple of those."
    )


def text_leaves(space: Space) -> dict[str, TextLeaf]:
    return {path: leaf for path, leaf in leaves(space).items() if isinstance(leaf, TextLeaf)}


def key_paths(space: Space) -> list[tuple[str | int, ...]]:
    """List the keys that lead to each leaf, in the order of `leaves`."""
    if not isinstance(space, Dict | Tuple):
        return [()]
    return [(key, *rest) for key, _, part in _parts(space) for rest in key_paths(part)]


def with_leaves(space: Space, changed: Mapping[str, Space | None], path: str = "") -> Any:
    """Replace some leaves, by path. None removes a leaf, and any Dict or Tuple that is left empty."""
    if not isinstance(space, Dict | Tuple):
        return changed.get(path, space)
    parts = [(key, with_leaves(part, changed, path + step)) for key, step, part in _parts(space)]
    if not (parts := [(key, part) for key, part in parts if part is not None]):
        return None
    return Dict(parts) if isinstance(space, Dict) else Tuple([part for _, part in parts])


def scalar_count(space: Space) -> int:
    return sum(math.prod(shape_of(leaf)) for leaf in leaves(space).values())


def leaf_spans(space: Space) -> dict[str, slice]:
    """Locate each leaf's scalars among all those of the space, as in a schema's names."""
    sizes = {path: scalar_count(leaf) for path, leaf in leaves(space).items()}
    stops = accumulate(sizes.values())
    return {path: slice(stop - size, stop) for (path, size), stop in zip(sizes.items(), stops, strict=True)}


def flatten(space: Space, value: Any) -> Leaves:
    """Split a value, or a batch of values, into arrays of the leaves' dtypes."""
    if isinstance(space, Dict | Tuple):
        return {
            step + path: array
            for key, step, part in _parts(space)
            for path, array in flatten(part, _part_of(value, key, space)).items()
        }
    if isinstance(space, Categories):
        return {"": space.codes(value)}
    if not space.shape and (leaf := text_leaf(space)):
        return {"": leaf.pack(value)}
    given = np.asarray(value)
    if given.dtype == space.dtype:
        return {"": given}
    if given.dtype.kind not in "biuf":
        raise IrlkitError(f"Expected a value of {space}, not {value!r:.80}.")
    with np.errstate(invalid="ignore", over="ignore"):
        array = given.astype(space.dtype)
    if array.dtype.kind != "f" and (changed := given[array != given]).size:
        raise IrlkitError(f"{changed[0]} is not a value of {space}.")
    return {"": array}


def unflatten(space: Space, arrays: Mapping[str, Any], path: str = "") -> Any:
    if isinstance(space, Dict):
        return {key: unflatten(part, arrays, path + step) for key, step, part in _parts(space)}
    if isinstance(space, Tuple):
        return tuple(unflatten(part, arrays, path + step) for _, step, part in _parts(space))
    if not space.shape and (leaf := text_leaf(space)):
        return leaf.unpack(arrays[path])
    return space.labels[arrays[path]] if isinstance(space, Categories) else arrays[path]


def as_batch(space: Space, value: object) -> tuple[Leaves, bool]:
    """Flatten one value or a batch into a batch, and say whether it was one value."""
    arrays, spaces = flatten(space, value), leaves(space)
    if all(arrays[path].shape == leaf.shape for path, leaf in spaces.items()):
        return {path: array[None] for path, array in arrays.items()}, True
    for path, leaf in spaces.items():
        if arrays[path].shape[1:] != leaf.shape or not arrays[path].ndim:
            raise IrlkitError(
                f"Expected one value of {leaf} or a batch of them, not an array of shape "
                f"{arrays[path].shape}{f' at {path}' if path else ''}."
            )
    return arrays, False


def take(arrays: Mapping[str, Any], rows: Any) -> Leaves:
    return {path: array[rows] for path, array in arrays.items()}


def in_blocks(arrays: Leaves) -> list[Leaves]:
    """Split a batch into blocks of rows, for a model that spreads each row over all its states."""
    starts = range(0, row_count(arrays) or 1, BLOCK_ROWS)
    return [take(arrays, slice(start, start + BLOCK_ROWS)) for start in starts]


def without_huge_bounds(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Make infinite the bounds that stand for none, such as the largest float32."""
    low, high = low.astype(float), high.astype(float)
    is_wide = high / 2 - low / 2 >= _HUGE / 2
    return np.where(is_wide & (low <= -_HUGE), -np.inf, low), np.where(
        is_wide & (high >= _HUGE), np.inf, high
    )


def clipped(space: Space, arrays: Leaves) -> Leaves:
    """Clip actions to their bounds, as a simulator does."""
    return {
        path: arrays[path].clip(leaf.low, leaf.high) if isinstance(leaf, Box) else arrays[path]
        for path, leaf in leaves(space).items()
    }


def concatenate(batches: Sequence[Leaves]) -> Leaves:
    return {path: np.concatenate([batch[path] for batch in batches]) for path in batches[0]}


def row_count(arrays: Mapping[str, Any]) -> int:
    return len(next(iter(arrays.values())))


def check_values(leaf: Space, array: np.ndarray, what: str) -> None:
    """Refuse rows that no learner could use. A Box's bounds are not enforced: real data oversteps them."""
    if array.shape[1:] != leaf.shape:
        raise IrlkitError(f"The {what} have shape {array.shape[1:]}, but their space is {leaf}.")
    if isinstance(leaf, Box | TextLeaf):
        bad = ~np.isfinite(array) if array.dtype.kind == "f" else np.zeros(0, bool)
    else:
        start, count = category_ranges(leaf)
        scalars = array.reshape(len(array), len(start))
        bad = ((scalars < start) | (scalars >= start + count)).reshape(array.shape)
    if bad.any():
        where = tuple(np.argwhere(bad)[0])
        raise IrlkitError(f"The {what} hold {array[where]} in row {where[0]}, which is not in {leaf}.")


def mismatch(space: Space, other_space: Space) -> str | None:
    """Say why values of `space` cannot stand in `other_space`; None if they can. Bounds and dtypes may differ."""
    parts, other_parts = leaves(space), leaves(other_space)
    if parts.keys() != other_parts.keys():
        return f"{space} against {other_space}"
    for path, leaf in parts.items():
        if not _fits(leaf, other_parts[path]):
            return f"{leaf} against {other_parts[path]}" + (f" at {path}" if path else "")
    return None


def mismatch_either_way(space: Space, other_space: Space) -> str | None:
    """Say why the two spaces do not have the same values; None if they do. Bounds and dtypes may differ."""
    return mismatch(space, other_space) or mismatch(other_space, space)


def _fits(space: Space, other_space: Space) -> bool:
    if space.shape != other_space.shape:
        return False
    if isinstance(other_space, FreeText) and isinstance(space, Categories):
        return space.labels.dtype.kind == "U"
    if isinstance(space, TextLeaf) or isinstance(other_space, TextLeaf):
        return type(space) is type(other_space)
    if isinstance(space, Box) or isinstance(other_space, Box):
        return isinstance(space, Box) and isinstance(other_space, Box)
    if isinstance(space, Discrete) and isinstance(other_space, Discrete):
        return set(discrete_values(space).tolist()) <= set(discrete_values(other_space).tolist())
    (start, count), (other_start, other_count) = category_ranges(space), category_ranges(other_space)
    return bool(np.all(start >= other_start) and np.all(start + count <= other_start + other_count))


def _parts(space: Dict | Tuple) -> Iterator[tuple[Any, str, Space]]:
    """Each part's key, its step in a path, and its space."""
    if isinstance(space, Tuple):
        yield from ((index, f"/{index}", part) for index, part in enumerate(space.spaces))
        return
    for key, part in space.spaces.items():
        if not isinstance(key, str) or not key:
            raise IrlkitError(f"The keys of a Dict space must be non-empty text, not {key!r}.")
        # Paths are HDF5 names too, where "/" and a lone "." mean something.
        yield key, "/" + ("%2E" if key == "." else quote(key, safe=" ")), part


def _part_of(value: Any, key: Any, space: Space) -> Any:
    try:
        return value[key]
    except (KeyError, IndexError, TypeError):
        raise IrlkitError(f"Expected a value of {space}, but this one has no part {key!r}.") from None
