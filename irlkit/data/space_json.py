"""Spaces to JSON and back."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from irlkit.data.limits import check_nesting, check_value_size
from irlkit.data.spaces import Categories, leaves
from irlkit.errors import IrlkitError


def space_to_json(space: Space) -> dict[str, Any]:
    leaves(space)  # Refuses the kinds of space that are not handled below.
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": {key: space_to_json(part) for key, part in space.spaces.items()}}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(part) for part in space.spaces]}
    if isinstance(space, Categories):
        return {"type": "Categories", "labels": space.labels.tolist()}
    dtype = np.dtype(space.dtype).name
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    if isinstance(space, MultiDiscrete):
        nvec, start = space.nvec.tolist(), space.start.tolist()
        return {"type": "MultiDiscrete", "nvec": nvec, "start": start, "dtype": dtype}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    assert isinstance(space, Box)
    low, high = _bound_to_json(space.low), _bound_to_json(space.high)
    return {"type": "Box", "shape": list(space.shape), "dtype": dtype, "low": low, "high": high}


def space_from_json(spec: dict[str, Any], depth: int = 0) -> Space:
    check_nesting("A space", depth)
    match spec["type"]:
        case "Dict":  # Given pairs, Gymnasium keeps their order.
            return Dict([(key, space_from_json(part, depth + 1)) for key, part in spec["spaces"].items()])
        case "Tuple":
            return Tuple([space_from_json(part, depth + 1) for part in spec["spaces"]])
        case "Categories":
            return Categories(spec["labels"])
        case "Discrete":
            return Discrete(spec["n"], start=spec["start"], dtype=np.dtype(spec["dtype"]).type)
        case "MultiDiscrete":
            return MultiDiscrete(spec["nvec"], start=spec["start"], dtype=np.dtype(spec["dtype"]).type)
        case "MultiBinary":
            check_value_size(np.atleast_1d(spec["n"]).tolist())
            return MultiBinary(spec["n"])
        case "Box":
            shape, dtype = tuple(spec["shape"]), np.dtype(spec["dtype"])
            check_value_size(shape)
            low, high = (_bound_from_json(spec[side], shape, dtype) for side in ("low", "high"))
            return Box(low, high, shape, dtype.type)
    raise IrlkitError(f"irlkit cannot work with spaces of the type {spec['type']!r}.")


def _bound_to_json(bound: np.ndarray) -> Any:
    """One number where all are alike, as for images. JSON has no infinity, so that is text."""
    uniform = bound.size > 0 and (bound == bound.flat[0]).all()
    values = (bound.ravel()[:1] if uniform else bound.ravel()).tolist()
    values = [value if math.isfinite(value) else str(value) for value in values]
    return values[0] if uniform else values


def _bound_from_json(bound: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    values = np.array(bound, dtype)
    return values.reshape(shape) if values.ndim else np.full(shape, values)
