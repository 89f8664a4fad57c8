"""Task: a JSON description of an environment."""

import json
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Annotated, Any, Self

import gymnasium as gym
from cyclopts import Parameter

from irlkit.data.schema import Schema
from irlkit.data.spaces import mismatch
from irlkit.envs.user_code import import_module
from irlkit.envs.vector import as_single_env
from irlkit.envs.wrapper_specs import WrapperSpec
from irlkit.envs.wrappers import ApiCheck, BaseTap, layers_of, old_gym_api, refuse_running_statistics
from irlkit.errors import IrlkitError, describe_with_place, missing_extra, user_code_errors
from irlkit.options import BaseOptions, KeyValues

FALLBACK_TIME_LIMIT = 10_000
"""Where an episode is cut off if the environment has no limit of its own."""
NO_TIME_LIMIT = -1

_EXTRAS = {"gymnasium.envs.box2d": ("Box2D", "box2d"), "gymnasium.envs.mujoco": ("mujoco", "mujoco")}


@dataclass(frozen=True)
class Task:
    """An environment's id, keyword arguments, time limit and wrappers."""

    id: str
    """A Gymnasium id, or `module:Id` to import the module that registers it."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    time_limit: int | None = None
    """Steps in an episode at most; by default the environment's own limit, and -1 for none."""
    wrappers: Sequence[WrapperSpec | str] = ()
    from_file: bool = field(default=False, compare=False, repr=False)
    """Whether the id came out of a file, and so may not cause an import."""
    instance: gym.Env | None = field(default=None, compare=False, repr=False)
    """The user's own environment object, if they gave one. It is used as it is, and left open."""

    def __post_init__(self) -> None:
        if self.time_limit is not None and self.time_limit < 1 and self.time_limit != NO_TIME_LIMIT:
            raise IrlkitError(f"The time limit must be at least 1, or -1 for none, not {self.time_limit}.")

    def make(self, render_mode: str | None = None) -> gym.Env:
        if self.instance is not None:
            return _Borrowed(self.instance)
        name = self._registered_name()
        kwargs = dict(self.kwargs) | ({"render_mode": render_mode} if render_mode else {})
        try:
            with user_code_errors("the environment"):
                env = gym.make(name, max_episode_steps=self.time_limit, disable_env_checker=True, **kwargs)
            if not type(env.unwrapped).__module__.startswith(("gymnasium.", "irlkit.")):
                env = ApiCheck(env)
            env = BaseTap(env) if self.wrappers else env
            for wrapper in self._wrapper_specs:
                env = wrapper.wrap(env)
        except IrlkitError:
            raise
        except (gym.error.Error, ImportError, TypeError, ValueError, KeyError, AssertionError) as error:
            cause = str(error).strip() or describe_with_place(error)
            if isinstance(error, gym.error.NameNotFound | gym.error.NamespaceNotFound) and ":" not in self.id:
                cause += f" If a package or your own file registers it, name that module too, as in your_module:{name}"
            raise IrlkitError(f"Cannot make the environment {self.id}: {cause}") from error
        refuse_running_statistics(env)
        return env

    @cached_property
    def spaces(self) -> tuple[gym.Space, gym.Space]:
        """The observation space and the action space."""
        with closing(self.make()) as env:
            return env.observation_space, env.action_space

    def to_json(self) -> dict[str, Any] | None:
        """Describe the task as JSON. Return None for an environment object with no registered id, or odd arguments."""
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
        """Describe an environment object, as far as its spec and its wrappers tell."""
        spec = env.unwrapped.spec
        if spec is None or spec.id not in gym.registry:
            return cls("", instance=env)
        registered = gym.registry[spec.id]
        kwargs = {
            key: value
            for key, value in spec.kwargs.items()
            if key != "render_mode" and repr(value) != repr(registered.kwargs.get(key, ...))
        }
        wrappers = tuple(WrapperSpec.all_of(env)[len(registered.additional_wrappers) :])
        limit = time_limit_of(env)
        limit = None if limit == registered.max_episode_steps else limit or NO_TIME_LIMIT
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
        if name not in gym.registry and name in _old_gym_ids():
            raise old_gym_api(f"{name} is registered with the package gym")
        entry_point = str(getattr(gym.registry.get(name), "entry_point", ""))
        for package, (simulator, extra) in _EXTRAS.items():
            if entry_point.startswith(package) and not find_spec(simulator):
                raise missing_extra(name, extra)
        if entry_point.startswith("gymnasium.envs.mujoco"):
            _warn_once_for_mujoco()
        return name


def _old_gym_ids() -> Mapping[str, object]:
    registry = getattr(sys.modules.get("gym.envs"), "registry", {})
    return getattr(registry, "env_specs", registry)


def _warn_once_for_mujoco() -> None:
    """Send MuJoCo's warnings through Python's. It would print each for every environment, and leave a log file."""
    mujoco = import_module("mujoco")
    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(lambda message: warnings.warn(f"MuJoCo: {message}", stacklevel=1))


EnvLike = str | Task | gym.Env | gym.vector.VectorEnv


def as_task(env: EnvLike) -> Task:
    if isinstance(env, gym.Env | gym.vector.VectorEnv):
        refuse_running_statistics(env)
        return Task.of(env if isinstance(env, gym.Env) else as_single_env(env))
    if isinstance(env, str | Task):
        return Task(env) if isinstance(env, str) else env
    if any(kind.__module__.startswith("gym.") for kind in type(env).__mro__):
        raise old_gym_api(f"{type(env).__name__} is built on the package gym")
    raise IrlkitError(
        f"Expected a Gymnasium id, a Task, a gymnasium.Env or a VectorEnv, not {type(env).__name__}."
    )


def choose_task(env: EnvLike | None, schema: Schema | None) -> Task | None:
    """The task that the user names, or else the stored one. Naming the stored id keeps its settings."""
    spec = schema.task if schema else None
    can_be_made = spec and all(each["kwargs"] is not None for each in spec["wrappers"])
    stored = Task.from_json(spec) if spec and can_be_made else None
    if stored and isinstance(env, str) and env.rpartition(":")[2] == stored.id.rpartition(":")[2]:
        return replace(stored, id=env, from_file=False)
    return stored if env is None else as_task(env)


class TaskOptions(BaseOptions):
    """Changes to a task, as flags give them."""

    env_kwargs: Annotated[KeyValues, Parameter(group="Environment")] = None
    """Keyword arguments of the environment, like g=5.0 is_slippery=false."""
    time_limit: Annotated[int | None, Parameter(group="Environment")] = None
    """Steps in an episode at most, or -1 for no limit."""
    wrappers: Annotated[list[str] | None, Parameter(group="Environment")] = None
    """HideVelocities, Flicker, module:Class or Gymnasium's, like 'FrameStackObservation(stack_size=4)'."""

    def apply(self, env: EnvLike | None, stored: Schema | None = None) -> EnvLike | None:
        """Return the named or stored task with these changes, or `env` itself if there are none."""
        if self.env_kwargs is None and self.time_limit is None and self.wrappers is None:
            return env
        task = choose_task(env, stored)
        if task is None or task.instance is not None:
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


class _Borrowed(ApiCheck):
    def close(self) -> None:
        """Leave the user's own environment open."""


def has_own_spaces(env: gym.Env) -> bool:
    """Whether the wrappers have left the environment's spaces as they were."""
    core = env.unwrapped
    return env.observation_space == core.observation_space and env.action_space == core.action_space
