"""Temporal-difference learning, for when there is a simulator but no model.

All four methods move an estimate towards r + γ · (the estimate at the next step). A termination has no
next step; a time limit has, so it bootstraps.
"""

from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
import numpy as np

from irlkit.data.episode import Episode
from irlkit.data.spaces import as_batch, unflatten
from irlkit.envs.task import longest_episode
from irlkit.errors import IrlkitError, user_code_errors
from irlkit.models.reward import Reward, checked_rewards
from irlkit.rl.base import Budget, Solver
from irlkit.rollout import episode_seeds
from irlkit.tabular.index import TabularIndex
from irlkit.tabular.policy import TabularPolicy, always_best


def td0(episodes: Iterable[Episode], n_states: int, discount: float = 0.99) -> np.ndarray:
    """State values of the policy that played the episodes, whose observations are indices."""
    values, visits = np.zeros(n_states), np.zeros(n_states)
    for episode in episodes:
        for state, reward, following in _steps(episode, episode.observations):
            visits[state] += 1
            target = reward + (0 if following is None else discount * values[following])
            values[state] += _step_size(visits[state]) * (target - values[state])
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
        for now, reward, following in _steps(episode, rows):
            updates += 1
            error = reward + (0 if following is None else discount * following @ weights) - now @ weights
            weights += rate / largest / np.sqrt(1 + updates / 1000) * error * now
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
    """Falls slowly enough to forget early targets, and fast enough to average out noise."""
    return (1 + visits / 10) ** -0.7


class TemporalDifferenceSolver(Solver):
    """Q-learning or, if `on_policy`, SARSA.

    Exploration falls from 1 to 0.05 over the `budget`. Without one, each call of `improve` is a problem of its
    own, which starts from the last one's values.
    """

    remembered = "q _visits _rng env_steps"
    round_steps = 20_000

    def __init__(
        self,
        env: gym.Env,
        index: TabularIndex,
        discount: float = 0.99,
        *,
        on_policy: bool = False,
        seed: int = 0,
        budget: Budget | None = None,
    ) -> None:
        self._env, self._index, self.discount, self._on_policy = env, index, discount, on_policy
        self._rng, self._seeds = np.random.default_rng(seed), episode_seeds(seed, "train")
        self._actions = unflatten(index.action_space, {"": index.action_codes}).tolist()
        self.q = np.zeros((index.n_states, len(self._actions)))
        self._visits, self._budget, self.env_steps = np.zeros(self.q.shape), budget, 0

    def improve(self, reward: Reward | None, steps: int) -> dict[str, float]:
        budget = self._budget or Budget(steps)
        steps = min(steps, budget.left)
        q, visits, known = self.q.tolist(), (self._visits * (budget is self._budget)).tolist(), {}
        explore, guess = self._rng.random(steps + 1), self._rng.random(steps + 1).tolist()
        chance = np.maximum(0.05, 1 - (budget.used + np.arange(steps + 1)) / (0.6 * budget.total + 1))
        explore = (explore < chance).tolist()
        returns: list[float] = []

        def pick(values: list[float], t: int) -> int:
            best = max(values)
            options = [action for action, value in enumerate(values) if explore[t] or value == best]
            return options[int(guess[t] * len(options))]

        state, limit, elapsed = None, longest_episode(self._env), 0
        with user_code_errors("the environment"):
            for t in range(steps):
                if state is None:
                    observation, elapsed = self._env.reset(seed=next(self._seeds))[0], 0
                    state = self._state(observation)
                    returns.append(0.0)
                    action = pick(q[state], t)
                seen, paid, terminated, truncated, _ = self._env.step(self._actions[action])
                following, elapsed = self._state(seen), elapsed + 1
                returns[-1] += float(paid)
                if reward is not None:
                    if (key := (state, action, following, terminated)) not in known:
                        known[key] = reward.of_step(
                            observation, self._actions[action], seen, terminated, self.discount
                        )
                    paid = known[key]
                next_action = pick(q[following], t + 1)
                ahead = (
                    0.0 if terminated else q[following][next_action] if self._on_policy else max(q[following])
                )
                visits[state][action] += 1
                q[state][action] += _step_size(visits[state][action]) * (
                    float(paid) + self.discount * ahead - q[state][action]
                )
                observation, action = seen, next_action
                state = None if terminated or truncated or elapsed == limit else following
        self.q, self._visits = checked_rewards(np.array(q), reward), np.array(visits)
        self.env_steps, budget.used = self.env_steps + steps, budget.used + steps
        whole = returns if state is None else returns[:-1]
        return {"episodes": len(whole)} | ({"return": float(np.mean(whole))} if whole else {})

    def policy(self) -> TabularPolicy:
        return TabularPolicy(self._index, always_best(self.q))

    def _state(self, observation: Any) -> int:
        if self._index.grid is None and type(space := self._index.observation_space) is gym.spaces.Discrete:
            return int(observation) - int(space.start)
        return int(self._index.states(as_batch(self._index.observation_space, observation)[0])[0])
