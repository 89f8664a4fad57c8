"""Wrappers that hide observations, and wrappers as data: a name and keyword arguments."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from irlkit.envs.user_code import import_object
from irlkit.errors import IrlkitError, unknown

_VELOCITIES = {
    "CartPoleEnv": (1, 3),
    "PendulumEnv": (2,),
    "MountainCarEnv": (1,),
    "Continuous_MountainCarEnv": (1,),
    "AcrobotEnv": (4, 5),
    "LunarLander": (2, 3, 5),
}


class ObservationTap(gym.ObservationWrapper):
    """Keeps the latest observation in `raw_obs` before changing it, for experts who may see it all."""

    raw_obs: Any = None

    def observation(self, observation: Any) -> Any:
        self.raw_obs = observation
        return self.hide(observation)

    def hide(self, observation: Any) -> Any:
        return observation


class BaseTap(ObservationTap):
    """The tap under a task's wrappers. It changes nothing, and stays out of the environment's spec."""

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec


class HideVelocities(ObservationTap, gym.utils.RecordConstructorArgs):
    """Leaves numbers out of a vector. Where the velocities are is known for Gymnasium's classic and MuJoCo tasks."""

    def __init__(self, env: gym.Env, positions: Sequence[int] | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, positions=positions)
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, Box) or len(space.shape) != 1:
            raise IrlkitError(f"HideVelocities needs an observation that is a vector, not {space}.")
        hidden = set(_velocities_of(env) if positions is None else positions)
        every = set(range(space.shape[0]))
        if not hidden < every:
            raise IrlkitError(
                f"HideVelocities can hide some of the positions 0 to {max(every)}, not {sorted(hidden)}."
            )
        self._kept = sorted(every - hidden)
        self.observation_space = Box(
            space.low[self._kept], space.high[self._kept], dtype=space.low.dtype.type
        )

    def hide(self, observation: Any) -> Any:
        return observation[self._kept]


class Flicker(ObservationTap, gym.utils.RecordConstructorArgs):
    """Replaces each observation by zeros with that probability (Hausknecht and Stone, 2015)."""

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
        if seed is not None:  # A stream of its own leaves the environment's draws as it would have been.
            self._rng = np.random.default_rng([seed, *b"flicker"])
        return super().reset(seed=seed, options=options)

    def hide(self, observation: Any) -> Any:
        return np.zeros_like(observation) if self._rng.random() < self._probability else observation


WRAPPERS = {kind.__name__: kind for kind in (Flicker, HideVelocities)}


def layers_of(env: gym.Env) -> list[gym.Env]:
    """The wrappers from the outside in, and last the environment itself."""
    return [env, *layers_of(env.env)] if isinstance(env, gym.Wrapper) else [env]


def innermost_tap(env: gym.Env) -> ObservationTap | None:
    return next((layer for layer in layers_of(env)[::-1] if isinstance(layer, ObservationTap)), None)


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


# These write files or open windows, which no stored task may ask for.
_WITH_SIDE_EFFECTS = {"RecordVideo", "HumanRendering", "vector"}


@dataclass(frozen=True)
class WrapperSpec:
    name: str
    """A class of `gymnasium.wrappers`, HideVelocities, Flicker, or `module:Class`."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    from_file: bool = field(default=False, compare=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `Name` or `Name(key=value, ...)`. The values are literals; nothing is evaluated."""
        name, bracket, arguments = text.strip().partition("(")
        try:
            call = ast.parse(f"f({arguments if bracket else ')'}", mode="eval").body
            if not isinstance(call, ast.Call) or call.args:
                raise ValueError
            return cls(name, {str(word.arg): ast.literal_eval(word.value) for word in call.keywords})
        except (SyntaxError, ValueError):
            raise IrlkitError(
                f"Cannot read the wrapper {text!r}. Write it like 'FrameStackObservation(stack_size=4)'."
            ) from None

    def wrap(self, env: gym.Env) -> gym.Env:
        return self._wrapper_class()(env, **self.kwargs)

    def _wrapper_class(self) -> Any:
        if ":" not in self.name:
            names = [*WRAPPERS, *sorted(set(gym.wrappers.__all__) - _WITH_SIDE_EFFECTS)]
            if self.name not in names:
                raise unknown("wrapper", self.name, names)
            return WRAPPERS.get(self.name) or getattr(gym.wrappers, self.name)
        if self.from_file:
            raise IrlkitError(
                f"The stored task uses the wrapper {self.name}, and irlkit runs no code that a file names. "
                "If you trust it, give the wrappers again with --wrappers."
            )
        return import_object(self.name)
