"""Masks of the available actions.

A mask has a flag for each action of a Discrete space, in the space's order. For MultiDiscrete and MultiBinary spaces
the flags of each part follow one another, as in sb3-contrib.
"""

import numpy as np
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete, Space

from irlkit.data.spaces import category_ranges, discrete_values
from irlkit.errors import warn


def mask_width(space: Space) -> int:
    """Count the flags in a mask of this action space. It is 0 for a space that takes no mask."""
    takes_masks = isinstance(space, Discrete | MultiDiscrete | MultiBinary)
    return int(category_ranges(space)[1].sum()) if takes_masks else 0


def flag_labels(space: Space) -> np.ndarray:
    """Name each flag of a mask: by its action in a Discrete space, and otherwise by its position."""
    return discrete_values(space) if isinstance(space, Discrete) else np.arange(mask_width(space))


def flags_of(space: Space, actions: np.ndarray) -> np.ndarray:
    """Locate stored actions in their masks. The result has a row an action and a column a part."""
    start, count = category_ranges(space)
    return actions.reshape(len(actions), len(start)) - start + (np.cumsum(count) - count)


def is_available(space: Space, masks: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Say for each row whether its mask allows its action."""
    return np.take_along_axis(masks, flags_of(space, actions), 1).all(1)


def allowing(space: Space, masks: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Mark the actions that were taken as available, for environments whose masks are only advice."""
    if is_available(space, masks, actions).all():
        return masks
    warn("Some actions that were taken are ruled out by their step's mask. They are stored as available.")
    masks = masks.copy()
    np.put_along_axis(masks, flags_of(space, actions), True, 1)
    return masks
