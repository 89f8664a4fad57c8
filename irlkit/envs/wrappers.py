"""irlkit's wrappers: checks of the API, masks of the available actions, and partial observability."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from irlkit.data.availability import mask_width
from irlkit.data.episode import Info
from irlkit.data.text import CHOICES, choice_masks, has_choices, packed
from irlkit.errors import IrlkitError, user_code_errors, warn

StepResult = tuple[object, SupportsFloat, bool, bool, Info]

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

    def observation(self, observation: object) -> Any:
        self.raw_obs = observation
        return self.hide(observation)

    def hide(self, observation: object) -> Any:
        return observation


class Transparent(gym.Wrapper):
    """A wrapper that changes nothing about the task, and so stays out of its spec and description."""

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec


class BaseTap(Transparent, ObservationTap):
    """The tap under all of a task's wrappers."""


class ApiCheck(Transparent):
    """Refuses an environment that follows the old Gym API, whose results would otherwise be misread."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[object, Info]:
        return self._checked("reset", 2, seed=seed, options=options)

    def step(self, action: object) -> StepResult:
        return self._checked("step", 5, action)

    def _checked(self, method: str, length: int, *args: object, **kwargs: object) -> Any:
        try:
            result = getattr(self.env, method)(*args, **kwargs)
        except (TypeError, ValueError) as error:
            # A wrapper further in, such as TimeLimit, met the old form first.
            if re.search(r"keyword argument '(seed|options)'|unpack \(expected 5, got 4", str(error)):
                raise old_gym_api(f"This environment's {method} fails with {error!r}") from error
            raise
        if not (
            isinstance(result, tuple | list) and len(result) == length and isinstance(result[-1], Mapping)
        ):
            raise old_gym_api(
                f"This environment's {method} does not return {length} values that end with info"
            )
        return result


def old_gym_api(sign: str) -> IrlkitError:
    return IrlkitError(
        f"{sign}. That is the old Gym API, and irlkit needs Gymnasium's: reset(seed=, options=) returns (obs, info), "
        "and step returns (obs, reward, terminated, truncated, info). Update it, or wrap it with the shimmy package."
    )


class InfoMasks(Transparent):
    """Offers `info["action_mask"]`, or a list of choices' own, as `action_masks()`, where a masking expert looks."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._has_choices = has_choices(env.observation_space, env.action_space)
        self._mask: Any = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[object, Info]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._note(observation, info)
        return observation, info

    def step(self, action: object) -> StepResult:
        result = self.env.step(action)
        self._note(result[0], result[-1])
        return result

    def action_masks(self) -> Any:
        return self._mask

    def _note(self, observation: Any, info: Info) -> None:
        self._mask = info.get("action_mask")
        if self._mask is None and self._has_choices:
            self._mask = choice_masks(
                np.array(packed(observation[CHOICES]), object), mask_width(self.action_space)
            )


def with_masks(env: gym.Env) -> gym.Env:
    """Give an environment with discrete actions a method `action_masks()`, which may return None."""
    is_needless = isinstance(env.action_space, Box) or env.has_wrapper_attr("action_masks")
    return env if is_needless else InfoMasks(env)


def action_mask(env: gym.Env) -> np.ndarray | None:
    """Return the flags of the actions that are available now, or None if the environment does not say."""
    if not env.has_wrapper_attr("action_masks"):
        return None
    with user_code_errors("the environment"):
        given = env.get_wrapper_attr("action_masks")()
    return as_mask(given, env.action_space)


def as_mask(given: Any, space: gym.Space) -> np.ndarray | None:
    """Turn what an environment gives as its mask into a flag for each action."""
    if given is None:
        return None
    mask = (np.hstack(given) if isinstance(given, tuple) else np.ravel(given)).astype(bool)
    if len(mask) != mask_width(space):
        warn(f"The environment's action mask is ignored: {len(mask)} flags do not fit {space}.")
        return None
    # An environment may allow nothing once its episode is over.
    return mask if mask.any() else ~mask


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

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[object, Info]:
        if seed is not None:  # A stream of its own leaves the environment's draws as it would have been.
            self._rng = np.random.default_rng([seed, *b"flicker"])
        return super().reset(seed=seed, options=options)

    def hide(self, observation: object) -> Any:
        return np.zeros_like(observation) if self._rng.random() < self._probability else observation


def layers_of(env: object) -> list[Any]:
    """The wrappers from the outside in, and last the environment itself."""
    return [env, *layers_of(env.env)] if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper) else [env]


def refuse_running_statistics(env: gym.Env | gym.vector.VectorEnv) -> None:
    """Refuse a wrapper whose output drifts as it gathers statistics. No later environment would repeat it."""
    if isinstance(env.unwrapped, gym.vector.SyncVectorEnv):
        refuse_running_statistics(env.unwrapped.envs[0])
    for layer in layers_of(env):
        if has_running_statistics(layer) and getattr(layer, "update_running_mean", True):
            raise IrlkitError(
                f"{type(layer).__name__} normalises by running statistics, so the same state would give other numbers "
                "later on and in every other copy of the environment. Leave it out, since irlkit standardises by "
                "itself, or put it outside Recorder. On an environment object, you can also freeze it with "
                "update_running_mean = False."
            )


def has_running_statistics(layer: gym.Env) -> bool:
    return any(type(value).__name__ == "RunningMeanStd" for value in vars(layer).values())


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
