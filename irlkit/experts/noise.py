"""Disturbing an expert, so that the demonstrations show how it recovers."""

import copy
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Space

from irlkit.data.spaces import flatten, leaves, unflatten
from irlkit.errors import IrlkitError
from irlkit.rollout import Intervention


def action_noise(space: Space, level: float, seed: int) -> Intervention | None:
    """Gaussian noise of `level` times half the range (or `level`, if unbounded); for discrete
    actions, a random one with probability `level`."""
    if not 0 <= level <= 1:
        raise IrlkitError(f"The noise must lie between 0 and 1, not {level}.")
    if level == 0:
        return None
    rng = np.random.default_rng([seed, 1])
    sampler = copy.deepcopy(space)
    sampler.seed(int(rng.integers(2**31)))

    def disturb(action: Any) -> Any:
        arrays, random = flatten(space, action), flatten(space, sampler.sample())
        for path, leaf in leaves(space).items():
            if isinstance(leaf, Box) and leaf.low.dtype.kind == "f":
                half_range = np.where(
                    leaf.bounded_below & leaf.bounded_above, leaf.high / 2 - leaf.low / 2, 1.0
                )
                arrays[path] = np.clip(arrays[path] + rng.normal(0, level * half_range), leaf.low, leaf.high)
            elif rng.random() < level:
                arrays[path] = random[path]
        return unflatten(space, arrays)

    return disturb
