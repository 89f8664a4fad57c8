"""Adapters that make policies of the user's own functions and objects."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from irlkit.data.spaces import Leaves, as_batch, check_values, flatten, leaves, shape_of, take, unflatten
from irlkit.envs.wrappers import ObservationTap
from irlkit.errors import IrlkitError, user_code_errors
from irlkit.models.policy import Policy, stack


class Predictor(Protocol):
    def predict(
        self, observation: Any, state: Any, episode_start: Any, deterministic: bool
    ) -> tuple[Any, Any]: ...


def as_policy(expert: object, env: gym.Env) -> Policy:
    """Wrap a function, an object with SB3's `predict`, or a class of either, as a policy for `env`."""
    if isinstance(expert, type):
        with user_code_errors("the expert"):
            expert = expert()
    if isinstance(expert, Policy):
        return expert
    if hasattr(expert, "predict"):
        return PredictorPolicy(env, expert)
    if callable(expert):
        return FunctionPolicy(env, expert)
    raise IrlkitError(f"An expert must be callable or have a `predict` method; {expert!r:.60} is neither.")


class FunctionPolicy(Policy):
    """One observation in, one action out. If the callable has `reset`, that is called as each episode starts."""

    def __init__(self, env: gym.Env, function: Callable[[Any], Any]) -> None:
        super().__init__(env.observation_space, env.action_space)
        self._function = function

    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        actions = []
        for row, start in enumerate(starts):
            with user_code_errors("the expert"):
                if start and hasattr(self._function, "reset"):
                    self._function.reset()
                action = self._function(unflatten(self.observation_space, take(observations, row)))
            actions.append(checked_action(self.action_space, action))
        return stack(actions), None


class PredictorPolicy(Policy):
    """Anything with Stable-Baselines3's `predict`, such as a model in memory."""

    def __init__(self, env: gym.Env, model: Any) -> None:
        super().__init__(env.observation_space, env.action_space)
        self._model = model

    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        batch = unflatten(self.observation_space, observations)
        with user_code_errors("the expert"):
            if normaliser := getattr(self._model, "get_vec_normalize_env", lambda: None)():
                batch = normaliser.normalize_obs(batch)
            actions, state = self._model.predict(
                batch, state=state, episode_start=starts, deterministic=deterministic
            )
        return flatten(self.action_space, actions), state


def checked_action(space: gym.Space, action: Any) -> Leaves:
    """Flatten an action, allowing a bare number for a vector of one and the reverse."""
    try:
        arrays = flatten(space, action)
        for path, leaf in leaves(space).items():
            if arrays[path].size == math.prod(shape_of(leaf)):
                arrays[path] = arrays[path].reshape(shape_of(leaf))
            check_values(leaf, arrays[path][None], "actions")
    except ValueError:
        raise IrlkitError(f"The expert returned {action!r:.80}, which is not an action of {space}.") from None
    return arrays


class PrivilegedExpert(Policy):
    """Acts on the observation as it was before the task's wrappers changed it."""

    def __init__(self, policy: Policy, env: gym.Env, tap: ObservationTap) -> None:
        super().__init__(env.observation_space, policy.action_space)
        self._policy, self._tap = policy, tap

    def seed(self, seed: int) -> None:
        self._policy.seed(seed)

    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        raw_obs, _ = as_batch(self._policy.observation_space, self._tap.raw_obs)
        return self._policy.act(raw_obs, state, starts, deterministic)
