"""Copies of an environment in mid-episode, for planners to step. The real one is only ever read."""

import copy
import inspect
import random
import sys
from types import FunctionType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from irlkit.data.batch import Batch
from irlkit.data.spaces import Leaves, flatten, take
from irlkit.envs.task import has_own_spaces
from irlkit.envs.wrappers import layers_of
from irlkit.errors import IrlkitError, describe_error, user_code_errors
from irlkit.models.policy import stack
from irlkit.models.reward import Reward, relabel

_REMEDY = "Use cem with --dynamics FILE, which plans on a network learned from demonstrations."
_IMMUTABLE = frozenset({type(None), bool, int, float, str})
_RENDERERS = ("pygame", "gymnasium.envs.mujoco.mujoco_rendering")


class EnvCopier:
    """Copies an environment with its wrappers.

    The copies draw their randomness from `rng`. With the environment's own generator they would foresee its draws.
    """

    def __init__(self, env: gym.Env, rng: np.random.Generator) -> None:
        self.env, self.rng = env, rng
        layers = layers_of(env)
        for value in (value for layer in layers for value in vars(layer).values()):
            if isinstance(value, FunctionType) and _refers_to(value, layers):
                raise IrlkitError(
                    f"The environment cannot be copied, as a planner needs: its function {value.__name__} refers to "
                    f"the original. Make that a method of a wrapper. {_REMEDY}"
                )
        self.copy()

    def copy(self) -> gym.Env:
        """Copy the environment as it stands. The copy has no time limit, which experts do not plan for."""
        layers = layers_of(self.env)
        # Layer by layer, since a copy of an environment that pickles by its arguments would start afresh.
        copies = [object.__new__(type(layer)) for layer in layers]
        memo: dict[int, Any] = dict(zip(map(id, layers), copies, strict=True))
        mutable = [{k: v for k, v in vars(layer).items() if type(v) not in _IMMUTABLE} for layer in layers]
        for value in (value for attributes in mutable for value in attributes.values()):
            memo |= self._substitute(value)
        try:
            for layer, copied, attributes in zip(layers, copies, mutable, strict=True):
                vars(copied).update(vars(layer))
                for name, value in attributes.items():
                    vars(copied)[name] = copy.deepcopy(value, memo)
                if isinstance(copied, gym.wrappers.TimeLimit):
                    copied._max_episode_steps = sys.maxsize
        except Exception as error:
            raise IrlkitError(
                f"The environment cannot be copied, as a planner needs ({describe_error(error)}). {_REMEDY}"
            ) from error
        copies[-1].render_mode = None
        return copies[0]

    def _substitute(self, value: object) -> dict[int, Any]:
        """An entry of deepcopy's memo for an attribute that is replaced instead of copied; otherwise none."""
        if isinstance(value, gym.Space):
            space = copy.deepcopy(value) if hasattr(value, "spaces") else copy.copy(value)
            space._np_random = self.rng
            return {id(value): space}
        if isinstance(value, np.random.Generator):
            return {id(value): self.rng}
        if isinstance(value, np.random.RandomState | random.Random):
            return {id(value): type(value)(int(self.rng.integers(2**32)))}
        if isinstance(value, gym.envs.registration.EnvSpec):
            return {id(value): value}
        return {id(value): None} if type(value).__module__.startswith(_RENDERERS) else {}

    def returns(self, plans: np.ndarray, obs: Leaves, reward: Reward | None, discount: float) -> np.ndarray:
        """The discounted return of each plan. `plans` holds actions, shaped (plans, horizon, ...)."""
        space = self.env.observation_space
        rows = []
        for index, plan in enumerate(plans):
            env, current = self.copy(), take(obs, 0)
            with user_code_errors("the environment"):
                for t, action in enumerate(plan):
                    next_obs, env_reward, terminated, truncated, _ = env.step(action.copy())
                    following = flatten(space, copy.deepcopy(next_obs)) if reward else {}
                    rows.append((index, t, current, following, float(env_reward), bool(terminated)))
                    current = following
                    if terminated or truncated:
                        break
        indices, times, step_obs, next_step_obs, rewards, ends = map(list, zip(*rows, strict=True))
        batch = Batch(
            obs=stack(step_obs) if reward else {},
            actions={"": plans[indices, times]},
            next_obs=stack(next_step_obs),
            rewards=np.array(rewards),
            terminated=np.array(ends),
            dones=np.array(ends),
        )
        return np.bincount(
            indices, discount ** np.array(times) * relabel(batch, reward, discount), len(plans)
        )


def _refers_to(function: FunctionType, layers: list[gym.Env]) -> bool:
    names = inspect.getclosurevars(function)
    return any(
        value is layer for value in (*names.nonlocals.values(), *names.globals.values()) for layer in layers
    )


class StateModel:
    """An environment as a function of a state vector: its `state`, or MuJoCo's positions and velocities."""

    def __init__(self, copier: EnvCopier, reward: Reward | None, name: str) -> None:
        env = copier.env
        if not isinstance(env.action_space, Box) or env.action_space.low.dtype.kind != "f":
            raise IrlkitError(f"{name} needs continuous actions, not {env.action_space}. Use mcts or cem.")
        if reward and not has_own_spaces(env):
            raise IrlkitError(
                f"{name} cannot plan for a recovered reward where a wrapper changes the spaces. Use cem."
            )
        self._copier, self._reward, self.name = copier, reward, name
        core = env.unwrapped
        self._is_mujoco = hasattr(core, "set_state") and hasattr(getattr(core, "data", None), "qpos")
        self._action_shape = env.action_space.shape
        self.low = env.action_space.low.astype(float).ravel()
        self.high = env.action_space.high.astype(float).ravel()

    def sync(self) -> np.ndarray:
        """Copy the environment anew, and return its present state."""
        self._env = self._copier.copy()
        self._core: Any = self._env.unwrapped
        self._attributes = dict(vars(self._core))
        self._rng_state = np.random.default_rng(self._copier.rng.integers(2**63)).bit_generator.state
        state = self._state()
        if state.ndim != 1 or state.dtype.kind != "f":
            raise IrlkitError(
                f"{self.name} takes derivatives, so it needs an environment whose attribute `state` is its whole "
                "state, as a vector of real numbers. Use cem."
            )
        return state.astype(float)

    def step(self, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the next states and the rewards. All rows share their noise, so that differences are smooth."""
        core, rows = self._core, []
        actions = actions.reshape(-1, *self._action_shape)
        with user_code_errors("the environment"):
            for state, action in zip(states, actions, strict=True):
                vars(core).update(self._attributes)
                self._copier.rng.bit_generator.state = self._rng_state
                if self._is_mujoco:
                    core.set_state(state[: core.model.nq], state[core.model.nq :])
                else:
                    core.state = state.copy()
                obs = np.array(core._get_obs()) if self._reward and hasattr(core, "_get_obs") else state
                next_obs, reward, _, _, _ = self._env.step(action.copy())
                rows.append((self._state(), reward, obs, np.array(next_obs)))
        next_states, rewards, obs, next_obs = map(np.array, zip(*rows, strict=True))
        if self._reward:
            if obs.shape != next_obs.shape:
                raise IrlkitError(
                    f"{self.name} cannot tell a state's observation here, which a recovered reward reads. Use cem."
                )
            rewards = self._reward.evaluate({"": obs}, {"": actions}, {"": next_obs})
        return next_states.astype(float), rewards.astype(float).reshape(len(states))

    def _state(self) -> np.ndarray:
        return np.array(self._core.state_vector() if self._is_mujoco else getattr(self._core, "state", None))
