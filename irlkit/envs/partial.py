"""Wrappers that hide part of what there is to see, and one that keeps it for experts who may look."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from irlkit.errors import IrlkitError

_VELOCITIES = {
    "CartPoleEnv": (1, 3),
    "PendulumEnv": (2,),
    "MountainCarEnv": (1,),
    "Continuous_MountainCarEnv": (1,),
    "AcrobotEnv": (4, 5),
    "LunarLander": (2, 3, 5),
}


class KeepsObservation(gym.ObservationWrapper):
    """`unhidden` is the latest observation as it came in."""

    unhidden: Any = None

    def observation(self, observation: Any) -> Any:
        self.unhidden = observation
        return self.shown(observation)

    def shown(self, observation: Any) -> Any:
        return observation


class Tap(KeepsObservation):
    """Lies under a task's other wrappers. It is no part of the task's description."""

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec


class HideVelocities(KeepsObservation, gym.utils.RecordConstructorArgs):
    """Leaves numbers out of a vector. Where the velocities are is known for Gymnasium's classic and MuJoCo tasks."""

    def __init__(self, env: gym.Env, positions: Sequence[int] | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, positions=positions)
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, Box) or len(space.shape) != 1:
            raise IrlkitError(f"HideVelocities needs an observation that is a vector, not {space}.")
        hidden, every = (
            set(_velocities_of(env) if positions is None else positions),
            set(range(space.shape[0])),
        )
        if not hidden < every:
            raise IrlkitError(
                f"HideVelocities can hide some of the positions 0 to {max(every)}, not {sorted(hidden)}."
            )
        self._kept = sorted(every - hidden)
        self.observation_space = Box(
            space.low[self._kept], space.high[self._kept], dtype=space.low.dtype.type
        )

    def shown(self, observation: Any) -> Any:
        return observation[self._kept]


class Flicker(KeepsObservation, gym.utils.RecordConstructorArgs):
    """With that probability, an observation is all zeros (Hausknecht and Stone, 2015)."""

    def __init__(self, env: gym.Env, probability: float = 0.5) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, probability=probability)
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, Box) or not 0 <= probability < 1:
            raise IrlkitError(
                f"Flicker needs a Box and a probability from 0 to below 1, not {space} and {probability}."
            )
        self._probability, self._rng = probability, np.random.default_rng()
        self.observation_space = Box(
            np.minimum(space.low, 0), np.maximum(space.high, 0), dtype=space.low.dtype.type
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:  # A stream of its own leaves the environment's luck as it would have been.
            self._rng = np.random.default_rng([seed, *b"flicker"])
        return super().reset(seed=seed, options=options)

    def shown(self, observation: Any) -> Any:
        return np.zeros_like(observation) if self._rng.random() < self._probability else observation


WRAPPERS = {kind.__name__: kind for kind in (Flicker, HideVelocities)}


def innermost_keeper(env: gym.Env) -> KeepsObservation | None:
    keeper = None
    while isinstance(env, gym.Wrapper):
        keeper, env = env if isinstance(env, KeepsObservation) else keeper, env.env
    return keeper


def _velocities_of(env: gym.Env) -> Sequence[int]:
    core = env.unwrapped
    if env.observation_space.shape == core.observation_space.shape:
        if parts := getattr(core, "observation_structure", None):
            kinds = [name for name, size in parts.items() if name != "skipped_qpos" for _ in range(size)]
            return np.flatnonzero(np.isin(kinds, ["qvel", "cvel"])).tolist()
        for kind in type(core).__mro__:
            if kind.__module__.startswith("gymnasium.envs") and kind.__name__ in _VELOCITIES:
                return _VELOCITIES[kind.__name__]
    raise IrlkitError(
        "irlkit does not know where this task's velocities are. Say so: 'HideVelocities(positions=[1, 3])'."
    )
