"""Schema: the spaces, column names and task of demonstrations and runs, and their JSON form."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import unquote

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from irlkit.data.limits import check_nesting, check_value_size
from irlkit.data.spaces import (
    NO_ACTIONS,
    Categories,
    leaves,
    scalar_count,
    shape_of,
    text_leaves,
    with_leaves,
)
from irlkit.data.text import FreeText, Sentences, text_leaf
from irlkit.errors import IrlkitError


@dataclass(frozen=True)
class Schema:
    observation_space: Space
    action_space: Space
    task: dict[str, Any] | None = None
    """A `Task` as JSON, where the environment is known."""
    observation_names: tuple[str, ...] | None = None
    """The user's name for each scalar of an observation, in the order of the leaves."""
    action_names: tuple[str, ...] | None = None
    reading: dict[str, Any] = field(default_factory=dict, compare=False)
    """How the source table was read, so that new rows are read alike."""

    def __post_init__(self) -> None:
        if text_leaves(self.action_space):
            raise IrlkitError(
                f"irlkit cannot write text, as the action space {self.action_space} asks. Let the observation list the "
                "possible sentences under the key 'choices', and let a Discrete action pick one."
            )
        if texts := text_leaves(self.observation_space):  # As they will be when read back.
            space = with_leaves(self.observation_space, {path: type(leaf)() for path, leaf in texts.items()})
            object.__setattr__(self, "observation_space", space)

    @property
    def env(self) -> str | None:
        return self.task["id"] if self.task else None

    @property
    def has_actions(self) -> bool:
        return self.action_space.shape != NO_ACTIONS.shape

    @property
    def observation_columns(self) -> list[str]:
        return list(self.observation_names or _numbered("obs", self.observation_space))

    @property
    def action_columns(self) -> list[str]:
        return list(self.action_names or _numbered("action", self.action_space))

    def with_spaces(self, observation_space: Space, action_space: Space) -> Self:
        """Replace the spaces, as for a model with more states and actions than were demonstrated."""
        return replace(
            self,
            observation_space=observation_space,
            action_space=action_space,
            observation_names=_if_they_fit(self.observation_names, observation_space),
            action_names=_if_they_fit(self.action_names, action_space),
        )

    def difference(self, other: Self) -> str | None:
        """Why episodes of the two cannot share a file; None if they can."""
        for kind in ("observation", "action"):
            space, other_space = getattr(self, f"{kind}_space"), getattr(other, f"{kind}_space")
            if space_to_json(space) != space_to_json(other_space):
                return f"the {kind} space is {_space_difference(space, other_space)}"
            names, other_names = getattr(self, f"{kind}_names"), getattr(other, f"{kind}_names")
            if names and other_names and names != other_names:
                return f"the {kind} columns are {list(names)} in one and {list(other_names)} in the other"
        units, other_units = (each.reading.get("units", {}) for each in (self, other))
        for name, unit in (units | other_units).items():
            pair = units.get(name), other_units.get(name)
            if pair[0] != pair[1] and (all(pair) or unit == "%"):
                return (
                    f"{name!r} is in {pair[0] or 'no unit'} in one and in {pair[1] or 'no unit'} in the other"
                )
        if self.task and other.task and (key := task_difference(self.task, other.task)):
            return f"the environment's {key} is {self.task.get(key)} in one and {other.task.get(key)} in the other"
        return None

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": space_to_json(self.observation_space),
            "action_space": space_to_json(self.action_space),
            "task": self.task,
            "observation_names": self.observation_names,
            "action_names": self.action_names,
        } | ({"reading": self.reading} if self.reading else {})

    @classmethod
    def from_json(cls, spec: dict[str, Any]) -> Self:
        return cls(
            space_from_json(spec["observation_space"]),
            space_from_json(spec["action_space"]),
            spec["task"],
            tuple(spec["observation_names"] or ()) or None,
            tuple(spec["action_names"] or ()) or None,
            spec.get("reading", {}),
        )


def numbered(prefix: str, path: str, leaf: Space) -> list[str]:
    """Names for the scalars of a leaf that the user has not named."""
    name = prefix + unquote(path.replace("/", "."))
    return [f"{name}_{i}" for i in range(math.prod(shape_of(leaf)))] if leaf.shape else [name]


def _if_they_fit(names: tuple[str, ...] | None, space: Space) -> tuple[str, ...] | None:
    return names if names and len(names) == scalar_count(space) else None


def _numbered(prefix: str, space: Space) -> list[str]:
    return [name for path, leaf in leaves(space).items() for name in numbered(prefix, path, leaf)]


def task_difference(one: dict[str, Any] | None, other: dict[str, Any] | None) -> str | None:
    """Name a field in which two described tasks differ, if any. `module:Id` and `Id` are the same environment."""
    one, other = one or {}, other or {}
    shorter, longer = sorted((str(each.get("id")) for each in (one, other)), key=len)
    keys = [key for key in one | other if key != "id" or not longer.endswith(f":{shorter}")]
    return next((key for key in keys if one.get(key) != other.get(key)), None)


def _space_difference(space: Space, other_space: Space) -> str:
    parts, other_parts = leaves(space), leaves(other_space)
    if parts.keys() == other_parts.keys():
        for path, leaf in parts.items():
            if path and space_to_json(leaf) != space_to_json(other_parts[path]):
                return f"{leaf} at {path} in one and {other_parts[path]} in the other"
    return f"{space} in one and {other_space} in the other"


def space_to_json(space: Space) -> dict[str, Any]:
    leaves(space)  # Refuses the kinds of space that are not handled below.
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": {key: space_to_json(part) for key, part in space.spaces.items()}}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(part) for part in space.spaces]}
    if isinstance(space, Categories):
        return {"type": "Categories", "labels": space.labels.tolist()}
    if leaf := text_leaf(space):
        return {"type": "Text" if isinstance(leaf, FreeText) else "Sentences"}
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
        case "Text":
            return FreeText()
        case "Sentences":
            return Sentences()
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
