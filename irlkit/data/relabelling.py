"""Bringing demonstrations whose discrete values were inferred apart into one space."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from gymnasium.spaces import Dict, Discrete, Space

from irlkit.data.availability import flag_positions, mask_width
from irlkit.data.columns import E
from irlkit.data.labels import respelled
from irlkit.data.spaces import Categories, discrete_space, discrete_values, flatten, leaves, unflatten


def with_common_labels(parts: Sequence[E]) -> Sequence[E]:
    """Give logs that show different values one space. An environment's spaces are left as they are."""
    if any(part.schema.task for part in parts) or all(part.schema is parts[0].schema for part in parts):
        return parts
    keep_case = any(part.schema.reading.get("options", {}).get("keep_case") for part in parts)
    observations = _union([part.observation_space for part in parts], keep_case)
    actions = _union([part.action_space for part in parts], keep_case)
    if observations is None or actions is None:
        return parts
    return [recoded(part, observations, actions) for part in parts]


def recoded(demos: E, observation_space: Space, action_space: Space) -> E:
    """Store the same values as other spaces would store them."""
    columns = dict(demos.columns)
    for group, old, new in (
        ("observations", demos.observation_space, observation_space),
        ("actions", demos.action_space, action_space),
        ("expert_actions", demos.action_space, action_space),
    ):
        for path, column in demos.leaves(group).items():
            if isinstance(column, np.ndarray):
                values, leaf = unflatten(leaves(old)[path], {"": column}), leaves(new)[path]
                if values.dtype.kind == "U" and isinstance(leaf, Categories):
                    values = respelled(values, leaf.labels)
                columns[group + path] = flatten(leaf, values)[""]
    if demos.available is not None and action_space != demos.action_space:
        # An action that its log lacks was not available.
        masks = np.zeros((demos.steps, mask_width(action_space)), bool)
        masks[:, flag_positions(demos.action_space, action_space)] = demos.available
        columns["available"] = masks
    same_order = list(leaves(demos.observation_space)) == list(leaves(observation_space))
    names = demos.schema.observation_names if same_order else None
    schema = replace(
        demos.schema, observation_space=observation_space, action_space=action_space, observation_names=names
    )
    return replace(demos, schema=schema, columns=columns)


def _union(spaces: Sequence[Space], keep_case: bool) -> Space | None:
    """Join the spaces' discrete values, or return None if they differ in more than those."""
    first = spaces[0]
    if all(type(space) is type(first) and space == first and space.dtype == first.dtype for space in spaces):
        return first
    dicts = [space for space in spaces if isinstance(space, Dict)]
    if len(dicts) == len(spaces) and all(list(space) == list(dicts[0]) for space in dicts):
        parts = [(key, _union([space[key] for space in dicts], keep_case)) for key in dicts[0]]
        joined = [(key, part) for key, part in parts if part is not None]
        return Dict(joined) if len(joined) == len(parts) else None
    labels = [discrete_values(space) for space in spaces if isinstance(space, Discrete)]
    if len(labels) < len(spaces) or len({each.dtype.kind for each in labels}) > 1:
        return None
    known = labels[0]
    for more in labels[1:]:  # The earlier log's spelling stands.
        known = np.union1d(known, more if keep_case or more.dtype.kind != "U" else respelled(more, known))
    return discrete_space(known)
