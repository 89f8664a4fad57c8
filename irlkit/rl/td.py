"""Temporal-difference learning, for when there is a simulator but no model.

All four methods move an estimate towards r + γ · (the estimate at the next step). A termination has no
next step; a time limit has, so it bootstraps.
"""

import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
import numpy as np

from irlkit.data.episode import Episode
from irlkit.data.spaces import as_batch, unflatten
from irlkit.envs.task import longest_episode
from irlkit.envs.wrappers import action_mask
from irlkit.errors import IrlkitError, user_code_errors
from irlkit.models.reward import Reward, checked_rewards
from irlkit.stateful import Stateful
from irlkit.tabular.index import TabularIndex
from irlkit.tabular.policy import TabularPolicy, always_best


def td0(episodes: Iterable[Episode], n_states: int, discount: float = 0.99) -> np.ndarray:
    """Estimate the state values of the policy that played the episodes, whose observations are indices."""
    values, visits = np.zeros(n_states), np.zeros(n_states)
    for episode in episodes:
        for state, reward, next_state in _steps(episode, episode.observations):
            visits[state] += 1
            td_target = reward + (0 if next_state is None else discount * values[next_state])
            values[state] += _step_size(visits[state]) * (td_target - values[state])
    return values


def linear_td(
    episodes: Iterable[Episode],
    features: Callable[[Any], np.ndarray],
    discount: float = 0.99,
    rate: float = 0.1,
) -> np.ndarray:
    """Weights w with V(s) ≈ w · φ(s), by semi-gradient TD(0). `features` maps observations to (N, K)."""
    weights: Any = 0.0
    updates, largest = 0, 1e-12
    for episode in episodes:
        rows = features(episode.observations)
        weights, largest = weights + np.zeros(rows.shape[1]), max(largest, (rows**2).sum(1).max())
        for state, reward, next_state in _steps(episode, rows):
            updates += 1
            td_error = (
                reward + (0 if next_state is None else discount * next_state @ weights) - state @ weights
            )
            weights += rate / largest / np.sqrt(1 + updates / 1000) * td_error * state
    return weights


def _steps(episode: Episode, states: Any) -> Iterable[tuple[Any, float, Any]]:
    if episode.rewards is None:
        raise IrlkitError("Temporal-difference learning needs episodes with rewards.")
    for t, reward in enumerate(episode.rewards.tolist()):
        if episode.terminated and t + 1 == len(episode):
            yield states[t], reward, None
        elif t + 1 < len(states):
            yield states[t], reward, states[t + 1]


def _step_size(visits: float) -> float:
    """Return a step size that falls slowly enough to forget early targets, and fast enough to average out noise."""
    return (1 + visits / 10) ** -0.7


class TemporalDifferenceSolver(Stateful):
    """Tabular Q-learning or, if `on_policy`, SARSA, with ε-greedy exploration."""

    transient = ("_actions",)

    def __init__(
        self,
        env: gym.Env,
        index: TabularIndex,
        discount: float = 0.99,
        *,
        on_policy: bool = False,
        seed: int = 0,
    ) -> None:
        self._env, self._index, self.discount, self._on_policy = env, index, discount, on_policy
        self._rng = np.random.default_rng(seed)
        self._reset_rng = np.random.default_rng([seed, *b"train"])
        self._actions = unflatten(index.action_space, {"": index.action_codes}).tolist()
        self.q = np.zeros((index.n_states, len(self._actions)))
        self._visits = np.zeros(self.q.shape)
        self._ever_available = np.zeros(self.q.shape, bool)
        """Of each state, the actions that some mask allowed."""
        self.env_steps = 0

    def improve(
        self, reward: Reward | None, steps: int, schedule: tuple[int, int] | None = None
    ) -> dict[str, float]:
        """Learn for that many steps, from `reward` or else the environment's, and return metrics.

        ε falls from 1 to 0.05, and the step sizes fall with the visits. Both start anew at each call, unless it is
        part of a longer `schedule`: the steps so far, and the steps in all.
        """
        steps_before, total = schedule or (0, steps)
        q_values, visits = self.q.tolist(), (self._visits * (schedule is not None)).tolist()
        epsilon = np.maximum(0.05, 1 - (steps_before + np.arange(steps + 1)) / (0.6 * total + 1))
        explores = (self._rng.random(steps + 1) < epsilon).tolist()
        tie_breaks = self._rng.random(steps + 1).tolist()
        known_rewards: dict[tuple[int, int, int, bool], float] = {}
        returns: list[float] = []

        def available_q(state: int) -> list[float]:
            """The values in the environment's present state, with −∞ for the actions that it rules out."""
            if not has_masks or (mask := action_mask(self._env)) is None:
                return q_values[state]
            self._ever_available[state] |= mask
            return np.where(mask, q_values[state], -math.inf).tolist()

        def choose(values: list[float], t: int) -> int:
            worst = -sys.float_info.max if explores[t] else max(values)
            candidates = [action for action, value in enumerate(values) if not value < worst]
            return candidates[int(tie_breaks[t] * len(candidates))]

        state, limit, elapsed = None, longest_episode(self._env), 0
        with user_code_errors("the environment"):
            for t in range(steps):
                if state is None:
                    obs, _ = self._env.reset(seed=int(self._reset_rng.integers(2**31)))
                    state, elapsed = self._state(obs), 0
                    returns.append(0.0)
                    has_masks = action_mask(self._env) is not None
                    action = choose(available_q(state), t)
                next_obs, r, terminated, truncated, _ = self._env.step(self._actions[action])
                next_state = self._state(next_obs)
                elapsed += 1
                returns[-1] += float(r)
                if reward is not None:
                    if (key := (state, action, next_state, terminated)) not in known_rewards:
                        known_rewards[key] = reward.of_step(
                            obs, self._actions[action], next_obs, terminated, self.discount
                        )
                    r = known_rewards[key]
                next_values = available_q(next_state)
                next_action = choose(next_values, t + 1)
                next_q = next_values[next_action] if self._on_policy else max(next_values)
                td_target = float(r) + (0.0 if terminated else self.discount * next_q)
                visits[state][action] += 1
                q_values[state][action] += _step_size(visits[state][action]) * (
                    td_target - q_values[state][action]
                )
                obs, action = next_obs, next_action
                state = None if terminated or truncated or elapsed == limit else next_state
        self.q = checked_rewards(np.array(q_values), reward)
        self._visits = np.array(visits)
        self.env_steps += steps
        finished = returns if state is None else returns[:-1]
        return {"episodes": len(finished)} | ({"return": float(np.mean(finished))} if finished else {})

    def policy(self) -> TabularPolicy:
        """The greedy policy. Under masks, negligible probabilities rank the actions that it falls back on."""
        if not self._ever_available.any():
            return TabularPolicy(self._index, always_best(self.q))
        q = np.where(self._ever_available, self.q, -np.inf)
        return TabularPolicy(self._index, always_best(q) + 1e-100 * q.argsort(1).argsort(1))

    def _state(self, obs: Any) -> int:
        if self._index.grid is None and type(space := self._index.observation_space) is gym.spaces.Discrete:
            return int(obs) - int(space.start)
        return int(self._index.states(as_batch(self._index.observation_space, obs)[0])[0])
