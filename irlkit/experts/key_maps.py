"""Which key means which action."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from irlkit.errors import IrlkitError
from irlkit.experts.callables import checked_action

NO_KEY = "none"

_LEFT_NONE_RIGHT = {"left": 0, NO_KEY: 1, "right": 2}
_CLASSIC: dict[tuple[str, str], dict[str, Any]] = {
    ("CartPoleEnv", "Discrete"): {"left": 0, "right": 1},
    ("MountainCarEnv", "Discrete"): _LEFT_NONE_RIGHT,
    ("AcrobotEnv", "Discrete"): _LEFT_NONE_RIGHT,
    ("Continuous_MountainCarEnv", "Box"): {"left": [-1], "right": [1]},
    ("PendulumEnv", "Box"): {"left": [2], "right": [-2]},
    ("LunarLander", "Discrete"): {NO_KEY: 0, "left": 1, "up": 2, "right": 3},
    ("LunarLander", "Box"): {"up": [1, 0], "left": [0, -1], "right": [0, 1]},
    ("FrozenLakeEnv", "Discrete"): {"left": 0, "down": 1, "right": 2, "up": 3},
    ("CliffWalkingEnv", "Discrete"): {"up": 0, "right": 1, "down": 2, "left": 3},
    ("TaxiEnv", "Discrete"): {"down": 0, "up": 1, "right": 2, "left": 3, "a": 4, "d": 5},
}


@dataclass(frozen=True)
class KeyMap:
    actions: Mapping[str, Any]
    """By pygame's name for the key; "none" is the action when no key is held."""
    space: gym.Space

    def action(self, held: Sequence[str]) -> Any:
        """Continuous actions add up; otherwise the latest key wins. None if the keys decide nothing."""
        held = [key for key in held if key in self.actions]
        if not isinstance(self.space, Box):
            return self.actions.get(held[-1] if held else NO_KEY)
        chosen = [self.actions[key] for key in held] or [self.actions.get(NO_KEY, 0.0)]
        total = sum((np.asarray(action, float) for action in chosen), np.zeros(self.space.shape))
        return np.clip(total, self.space.low, self.space.high)


def key_map_for(env: gym.Env, custom: Mapping[str, Any] | None) -> KeyMap:
    core = env.unwrapped
    actions = custom
    if actions is None and env.action_space == core.action_space:
        actions = getattr(core, "key_map", None) or _CLASSIC.get(
            (type(core).__name__, type(core.action_space).__name__)
        )
    if not actions:
        raise IrlkitError(
            f"This environment has no key map. Give one for its actions, {env.action_space}, like "
            "--keys left=0 none=1 right=2."
        )
    for key, action in actions.items():
        try:
            checked_action(env.action_space, action)
        except IrlkitError:
            raise IrlkitError(
                f"The key {key} is mapped to {action!r}, not an action of {env.action_space}."
            ) from None
    return KeyMap({key.lower(): action for key, action in actions.items()}, env.action_space)
