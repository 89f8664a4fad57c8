"""Copies of a simulator as it stands, to plan in. The real one is only ever read."""

import copy
import inspect
import random
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from irlkit.data.batch import Batch
from irlkit.data.spaces import Leaves, flatten, unflatten
from irlkit.envs.task import has_own_spaces
from irlkit.errors import IrlkitError, user_code_errors
from irlkit.models.policy import stack
from irlkit.models.reward import Reward, relabel

_INSTEAD = "Use cem with --dynamics FILE, which plans on a network learned from demonstrations."
_COPY = object()


def _layers(env: gym.Env) -> Iterator[gym.Env]:
    yield env
    if isinstance(env, gym.Wrapper):
        yield from _layers(env.env)


def _names_used_by(function: FunctionType) -> list[Any]:
    names = inspect.getclosurevars(function)
    return [*names.nonlocals.values(), *names.globals.values()]


def _is_mujoco(core: Any) -> bool:
    return hasattr(core, "set_state") and hasattr(getattr(core, "data", None), "qpos")


class Copier:
    """A copy draws its luck from `rng`. With the simulator's own generator it would foresee what is to happen."""

    def __init__(self, env: gym.Env) -> None:
        self.env = env
        self.rng = np.random.default_rng()
        layers = list(_layers(env))
        for function in (
            each for layer in layers for each in vars(layer).values() if isinstance(each, FunctionType)
        ):
            if any(held is layer for held in _names_used_by(function) for layer in layers):
                raise IrlkitError(
                    f"The environment cannot be copied, as a planner needs: its function {function.__name__} refers to "
                    f"the original. Make that a method of a wrapper. {_INSTEAD}"
                )
        self.fresh()

    def fresh(self) -> gym.Env:
        """It has no `TimeLimit`: as for the built-in experts, that is no part of the task."""
        layers = list(_layers(self.env))
        # Layer by layer, since a copy of an environment that pickles by its arguments would start afresh.
        twins = [object.__new__(type(layer)) for layer in layers]
        copies: dict[int, Any] = {id(layer): twin for layer, twin in zip(layers, twins, strict=True)}
        for each in (each for layer in layers for each in vars(layer).values()):
            if (stand_in := self._stand_in(each)) is not _COPY:
                copies[id(each)] = stand_in
        try:
            for layer, twin in zip(layers, twins, strict=True):
                vars(twin).update(copy.deepcopy(vars(layer), copies))
                if isinstance(twin, gym.wrappers.TimeLimit):
                    twin._max_episode_steps = sys.maxsize
        except Exception as error:
            raise IrlkitError(
                f"The environment cannot be copied, as a planner needs ({error}). {_INSTEAD}"
            ) from error
        twins[-1].render_mode = None
        return twins[0]

    def _stand_in(self, part: Any) -> Any:
        if isinstance(part, gym.Space):
            twin = copy.copy(part) if not hasattr(part, "spaces") else copy.deepcopy(part)
            twin._np_random = self.rng
            return twin
        if isinstance(part, np.random.Generator):
            return self.rng
        if isinstance(part, np.random.RandomState | random.Random):
            return type(part)(int(self.rng.integers(2**32)))
        if isinstance(part, gym.envs.registration.EnvSpec):
            return part
        # What has been drawn on is no part of the state, and cannot be copied.
        return (
            None
            if type(part).__module__.startswith(("pygame", "gymnasium.envs.mujoco.mujoco_rendering"))
            else _COPY
        )

    def play(self, plans: Leaves, start: Leaves, reward: Reward | None, discount: float) -> np.ndarray:
        """The discounted return of each plan. Their arrays are (plans, time, ...)."""
        count, horizon = next(iter(plans.values())).shape[:2]
        space, rows = self.env.action_space, []
        for plan in range(count):
            twin, before = self.fresh(), None
            with user_code_errors("the environment"):
                for time in range(horizon):
                    action = unflatten(
                        space, {path: array[plan, time].copy() for path, array in plans.items()}
                    )
                    after, paid, terminated, truncated, _ = twin.step(action)
                    after = copy.deepcopy(after) if reward else None
                    rows.append((plan, time, before, after, float(paid), bool(terminated)))
                    before = after
                    if terminated or truncated:
                        break
        plan_of, times, befores, afters, rewards, ends = zip(*rows, strict=True)
        where, paid_ = (np.array(plan_of), np.array(times)), np.array(rewards)
        seen = then = {}
        if reward:
            first, observed = {path: array[0] for path, array in start.items()}, self.env.observation_space
            seen, then = (
                stack([first if each is None else flatten(observed, each) for each in side])
                for side in (befores, afters)
            )
        steps = Batch(
            seen,
            {path: array[where] for path, array in plans.items()},
            then,
            paid_,
            np.array(ends),
            np.array(ends),
        )
        return np.bincount(where[0], discount ** where[1] * relabel(steps, reward, discount), count)


class StateModel:
    """A simulator as a function of a vector: its `state`, or MuJoCo's positions and velocities."""

    def __init__(self, copier: Copier, reward: Reward | None, name: str) -> None:
        self._copier, self._reward, env = copier, reward, copier.env
        self._is_mujoco = _is_mujoco(env.unwrapped)
        if not isinstance(env.action_space, Box) or env.action_space.low.dtype.kind != "f":
            raise IrlkitError(f"{name} needs continuous actions, not {env.action_space}. Use mcts or cem.")
        if reward and not has_own_spaces(env):
            raise IrlkitError(
                f"{name} cannot plan for a recovered reward where a wrapper changes the spaces. Use cem."
            )
        self._name, self._space = name, env.action_space
        self.low, self.high = (bound.astype(float).ravel() for bound in (self._space.low, self._space.high))

    def sync(self) -> np.ndarray:
        """Take a new copy, and return the present state."""
        self._twin = self._copier.fresh()
        self._core = cast(Any, self._twin.unwrapped)
        self._held, self._luck = dict(vars(self._core)), self._copier.rng.spawn(1)[0].bit_generator.state
        state = self._core.state_vector() if self._is_mujoco else getattr(self._core, "state", None)
        if state is None or np.ndim(state) != 1 or np.asarray(state).dtype.kind != "f":
            raise IrlkitError(
                f"{self._name} takes derivatives, so it needs an environment whose attribute `state` is its whole "
                "state, as a vector of real numbers. Use cem."
            )
        return np.array(state, float)

    def step(self, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The next states and the rewards. Every step has the same luck, so that differences are smooth."""
        core, rows = self._core, []
        given = actions.reshape(-1, *self._space.shape)
        with user_code_errors("the environment"):
            for state, action in zip(states, given, strict=True):
                vars(core).update(self._held)
                self._copier.rng.bit_generator.state = self._luck
                if self._is_mujoco:
                    core.set_state(state[: core.model.nq], state[core.model.nq :])
                else:
                    core.state = state.copy()
                before = (
                    np.array(core._get_obs() if hasattr(core, "_get_obs") else state)
                    if self._reward
                    else None
                )
                after, paid, _, _, _ = self._twin.step(action.copy())
                rows.append(
                    (
                        core.state_vector() if self._is_mujoco else np.array(core.state),
                        paid,
                        before,
                        np.array(after),
                    )
                )
        following, rewards, seen, then = (np.array(column) for column in zip(*rows, strict=True))
        if self._reward:
            if seen.shape != then.shape:
                raise IrlkitError(
                    f"{self._name} cannot tell a state's observation here, which a recovered reward reads. Use cem."
                )
            rewards = self._reward.evaluate({"": seen}, {"": given}, {"": then})
        return following.astype(float), rewards.astype(float).reshape(len(states))
