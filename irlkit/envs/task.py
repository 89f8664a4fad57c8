"""Task: a JSON description of an environment."""

import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any, Self

import gymnasium as gym

from irlkit.data.schema import Schema
from irlkit.data.spaces import mismatch
from irlkit.envs.user_code import import_module
from irlkit.envs.vector import as_single_env
from irlkit.envs.wrappers import BaseTap, WrapperSpec, layers_of
from irlkit.errors import IrlkitError, missing_extra
from irlkit.options import BaseOptions, KeyValues

FALLBACK_TIME_LIMIT = 10_000
"""Where an episode is cut off if the environment has no limit of its own."""

_EXTRAS = {"gymnasium.envs.box2d": ("Box2D", "box2d"), "gymnasium.envs.mujoco": ("mujoco", "mujoco")}


@dataclass(frozen=True)
class Task:
    """An environment's id, keyword arguments, time limit and wrappers."""

    id: str
    """A Gymnasium id, or `module:Id` to import the module that registers it."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    time_limit: int | None = None
    """Steps in an episode at most; by default the environment's own limit."""
    wrappers: Sequence[WrapperSpec | str] = ()
    from_file: bool = field(default=False, compare=False, repr=False)
    """Whether the id came out of a file, and so may not cause an import."""
    instance: gym.Env | None = field(default=None, compare=False, repr=False)
    """The user's own environment object, if they gave one. It is used as it is, and left open."""

    def __post_init__(self) -> None:
        if self.time_limit is not None and self.time_limit < 1:
            raise IrlkitError(f"The time limit must be at least 1, not {self.time_limit}.")

    def make(self, render_mode: str | None = None) -> gym.Env:
        if self.instance is not None:
            return _Borrowed(self.instance)
        name = self._registered_name()
        kwargs = dict(self.kwargs) | ({"render_mode": render_mode} if render_mode else {})
        try:
            env = gym.make(name, max_episode_steps=self.time_limit, disable_env_checker=True, **kwargs)
            env = BaseTap(env) if self.wrappers else env
            for wrapper in self._wrapper_specs:
                env = wrapper.wrap(env)
        except IrlkitError:
            raise
        except (gym.error.Error, ImportError, TypeError, ValueError, KeyError, AssertionError) as error:
            raise IrlkitError(f"Cannot make the environment {self.id}: {error}") from error
        return env

    @cached_property
    def spaces(self) -> tuple[gym.Space, gym.Space]:
        """The observation space and the action space."""
        with closing(self.make()) as env:
            return env.observation_space, env.action_space

    def to_json(self) -> dict[str, Any] | None:
        """Describe the task as JSON. Return None for an environment object that could not be made again from it."""
        wrappers = [{"name": wrapper.name, "kwargs": wrapper.kwargs} for wrapper in self._wrapper_specs]
        spec = {
            "id": self.id,
            "kwargs": dict(self.kwargs),
            "time_limit": self.time_limit,
            "wrappers": wrappers,
        }
        try:
            return json.loads(json.dumps(spec, allow_nan=False)) if self.id else None
        except (TypeError, ValueError):
            return None

    @classmethod
    def from_json(cls, spec: Mapping[str, Any]) -> Self:
        wrappers = tuple(
            WrapperSpec(each["name"], each["kwargs"], from_file=True) for each in spec["wrappers"]
        )
        return cls(spec["id"], spec["kwargs"], spec["time_limit"], wrappers, from_file=True)

    @classmethod
    def of(cls, env: gym.Env) -> Self:
        """Describe an environment object, as far as its spec tells."""
        spec = env.spec
        if (
            spec is None
            or spec.id not in gym.registry
            or any(w.kwargs is None for w in spec.additional_wrappers)
        ):
            return cls("", instance=env)
        registered = gym.registry[spec.id]
        kwargs = {
            key: value
            for key, value in spec.kwargs.items()
            if key != "render_mode" and repr(value) != repr(registered.kwargs.get(key, ...))
        }
        wrappers = tuple(
            WrapperSpec(
                w.name if w.entry_point.startswith(("gymnasium.", "irlkit.")) else w.entry_point,
                w.kwargs or {},
            )
            for w in spec.additional_wrappers[len(registered.additional_wrappers) :]
        )
        limit = None if spec.max_episode_steps == registered.max_episode_steps else spec.max_episode_steps
        return cls(spec.id, kwargs, limit, wrappers, instance=env)

    @property
    def _wrapper_specs(self) -> list[WrapperSpec]:
        return [WrapperSpec.parse(each) if isinstance(each, str) else each for each in self.wrappers]

    def _registered_name(self) -> str:
        module, _, name = self.id.rpartition(":")
        if module == "ale_py" or name.startswith("ALE/"):
            if not find_spec("ale_py"):
                raise missing_extra(self.id, "atari")
            import_module("ale_py")
        elif module and not self.from_file:
            import_module(module)
        # The compatibility ids import whatever their arguments name.
        elif self.from_file and ((module and name not in gym.registry) or name.startswith("GymV2")):
            raise IrlkitError(
                f"The stored task is {self.id}, and irlkit imports no module that a file names. "
                f"If you trust it, add --env {self.id}."
            )
        entry_point = str(getattr(gym.registry.get(name), "entry_point", ""))
        for package, (simulator, extra) in _EXTRAS.items():
            if entry_point.startswith(package) and not find_spec(simulator):
                raise missing_extra(name, extra)
        if entry_point.startswith("gymnasium.envs.mujoco"):
            _warn_once_for_mujoco()
        return name


def _warn_once_for_mujoco() -> None:
    """Send MuJoCo's warnings through Python's. It would print each for every environment, and leave a log file."""
    mujoco = import_module("mujoco")
    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(lambda message: warnings.warn(f"MuJoCo: {message}", stacklevel=1))


EnvLike = str | Task | gym.Env | gym.vector.VectorEnv


def as_task(env: EnvLike) -> Task:
    if isinstance(env, gym.Env | gym.vector.VectorEnv):
        return Task.of(env if isinstance(env, gym.Env) else as_single_env(env))
    if isinstance(env, str | Task):
        return Task(env) if isinstance(env, str) else env
    raise IrlkitError(
        f"Expected a Gymnasium id, a Task, a gymnasium.Env or a VectorEnv, not {type(env).__name__}."
    )


def choose_task(env: EnvLike | None, schema: Schema) -> Task | None:
    """The task that the user names, or else the stored one. Naming the stored id keeps its settings."""
    stored = Task.from_json(schema.task) if schema.task else None
    if stored and isinstance(env, str) and env.rpartition(":")[2] == stored.id.rpartition(":")[2]:
        return replace(stored, id=env, from_file=False)
    return stored if env is None else as_task(env)


class TaskOptions(BaseOptions):
    """Changes to a task, as flags give them."""

    env_kwargs: KeyValues = None
    """Keyword arguments of the environment, like g=5.0 is_slippery=false."""
    time_limit: int | None = None
    """Steps in an episode at most."""
    wrappers: list[str] | None = None
    """HideVelocities, Flicker, module:Class or Gymnasium's, like 'FrameStackObservation(stack_size=4)'."""

    def apply(self, env: EnvLike | None, stored: Schema | None = None) -> EnvLike | None:
        """Return the named or stored task with these changes, or `env` itself if there are none."""
        if self.env_kwargs is None and self.time_limit is None and self.wrappers is None:
            return env
        task = choose_task(env, stored) if stored else env and as_task(env)
        if not isinstance(task, Task) or task.instance is not None:
            raise IrlkitError(
                "--env-kwargs, --time-limit and --wrappers need an environment's id. Name one with --env."
            )
        return replace(
            task,
            kwargs={**task.kwargs, **(self.env_kwargs or {})},
            time_limit=task.time_limit if self.time_limit is None else self.time_limit,
            wrappers=task.wrappers if self.wrappers is None else self.wrappers,
        )


def check_fits(schema: Schema, env: gym.Env, what: str) -> None:
    for kind in ("observation", "action") if schema.has_actions else ("observation",):
        if problem := mismatch(getattr(schema, f"{kind}_space"), getattr(env, f"{kind}_space")):
            raise IrlkitError(
                f"The {kind} space of {what} does not fit the environment's: {problem}. Check --env."
            )


def time_limit_of(env: gym.Env) -> int | None:
    limits = [
        layer._max_episode_steps for layer in layers_of(env) if isinstance(layer, gym.wrappers.TimeLimit)
    ]
    return min(limits, default=None)


def longest_episode(env: gym.Env) -> int:
    return time_limit_of(env) or FALLBACK_TIME_LIMIT


class _Borrowed(gym.Wrapper):
    def close(self) -> None:
        """Leave the user's own environment open."""


def has_own_spaces(env: gym.Env) -> bool:
    """Whether the wrappers have left the environment's spaces as they were."""
    core = env.unwrapped
    return env.observation_space == core.observation_space and env.action_space == core.action_space
