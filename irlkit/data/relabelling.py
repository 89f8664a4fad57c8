"""Bringing demonstrations whose discrete values were inferred apart into one space."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, Space

from irlkit.data.spaces import discrete_space, discrete_values, flatten, leaves, unflatten

if TYPE_CHECKING:
    from irlkit.data.demos import Demos


def with_common_labels(parts: Sequence["Demos"]) -> Sequence["Demos"]:
    """Two logs of one task seldom show all the same values. An environment's spaces are left as they are."""
    if any(part.schema.task for part in parts) or all(part.schema is parts[0].schema for part in parts):
        return parts
    observations = _union([part.observation_space for part in parts])
    actions = _union([part.action_space for part in parts])
    return (
        [recoded(part, observations, actions) for part in parts]
        if observations is not None and actions is not None
        else parts
    )


def recoded(demos: "Demos", observation_space: Space, action_space: Space) -> "Demos":
    """The same values, stored as other spaces would store them."""
    columns = dict(demos.columns)
    for group, ours, theirs in (
        ("observations", demos.observation_space, observation_space),
        ("actions", demos.action_space, action_space),
        ("expert_actions", demos.action_space, action_space),
    ):
        for path, column in demos.leaves(group).items():
            if isinstance(column, np.ndarray):
                values = unflatten(leaves(ours)[path], {"": column})
                columns[group + path] = flatten(leaves(theirs)[path], values)[""]
    same_order = list(leaves(demos.observation_space)) == list(leaves(observation_space))
    names = demos.schema.observation_names if same_order else None
    schema = replace(
        demos.schema, observation_space=observation_space, action_space=action_space, observation_names=names
    )
    return replace(demos, schema=schema, columns=columns)


def _union(spaces: list[Any]) -> Space | None:
    """None if they differ in more than their discrete values."""
    first = spaces[0]
    if all(type(space) is type(first) and space == first and space.dtype == first.dtype for space in spaces):
        return first
    if all(isinstance(space, Dict) and list(space) == list(first) for space in spaces):
        parts = [(key, _union([space[key] for space in spaces])) for key in first]
        return None if any(part is None for _, part in parts) else Dict(parts)  # type: ignore[arg-type]
    if not all(isinstance(space, Discrete) for space in spaces):
        return None
    labels = [discrete_values(space) for space in spaces]
    return (
        discrete_space(np.unique(np.concatenate(labels)))
        if len({each.dtype.kind for each in labels}) == 1
        else None
    )
