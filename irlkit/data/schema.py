"""What demonstrations and the runs fitted to them know about their task."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self
from urllib.parse import unquote

from gymnasium.spaces import Space

from irlkit.data.space_json import space_from_json, space_to_json
from irlkit.data.spaces import NO_ACTIONS, leaves, scalar_count, shape_of


@dataclass(frozen=True)
class Schema:
    observation_space: Space
    action_space: Space
    task: dict[str, Any] | None = None
    """A `Task` as JSON, where the environment is known."""
    observation_names: tuple[str, ...] | None = None
    """The user's name for each scalar of an observation, in the order of the leaves."""
    action_names: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        for space in (self.observation_space, self.action_space):
            leaves(space)  # Refuses a space that cannot be stored.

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
        """For a policy over a whole model, which has more states and actions than were demonstrated."""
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
            ours, theirs = getattr(self, f"{kind}_space"), getattr(other, f"{kind}_space")
            if space_to_json(ours) != space_to_json(theirs):
                return f"the {kind} space is {_space_difference(ours, theirs)}"
            our_names, their_names = getattr(self, f"{kind}_names"), getattr(other, f"{kind}_names")
            if our_names and their_names and our_names != their_names:
                return f"the {kind} columns are {list(our_names)} in one and {list(their_names)} in the other"
        if self.task and other.task and self.task != other.task:
            key = next(key for key in self.task | other.task if self.task.get(key) != other.task.get(key))
            return f"the environment's {key} is {self.task.get(key)} in one and {other.task.get(key)} in the other"
        return None

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": space_to_json(self.observation_space),
            "action_space": space_to_json(self.action_space),
            "task": self.task,
            "observation_names": self.observation_names,
            "action_names": self.action_names,
        }

    @classmethod
    def from_json(cls, spec: dict[str, Any]) -> Self:
        return cls(
            space_from_json(spec["observation_space"]),
            space_from_json(spec["action_space"]),
            spec["task"],
            tuple(spec["observation_names"] or ()) or None,
            tuple(spec["action_names"] or ()) or None,
        )


def numbered(prefix: str, path: str, leaf: Space) -> list[str]:
    """Names for the scalars of a leaf that the user has not named."""
    name = prefix + unquote(path.replace("/", "."))
    return [f"{name}_{i}" for i in range(math.prod(shape_of(leaf)))] if leaf.shape else [name]


def _if_they_fit(names: tuple[str, ...] | None, space: Space) -> tuple[str, ...] | None:
    return names if names and len(names) == scalar_count(space) else None


def _numbered(prefix: str, space: Space) -> list[str]:
    return [name for path, leaf in leaves(space).items() for name in numbered(prefix, path, leaf)]


def _space_difference(ours: Space, theirs: Space) -> str:
    our_leaves, their_leaves = leaves(ours), leaves(theirs)
    if our_leaves.keys() == their_leaves.keys():
        for path, leaf in our_leaves.items():
            if path and space_to_json(leaf) != space_to_json(their_leaves[path]):
                return f"{leaf} at {path} in one and {their_leaves[path]} in the other"
    return f"{ours} in one and {theirs} in the other"
