"""lqr and ilqr."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from irlkit.data.spaces import Leaves
from irlkit.errors import IrlkitError
from irlkit.experts.planners.copies import Copier, StateModel
from irlkit.experts.planners.planner import Planner
from irlkit.experts.planners.riccati import CostToGo, Law, Local, backup, local_models, steady_law
from irlkit.models.reward import Reward
from irlkit.options import BaseOptions

_LEAST_DAMPING = 1e-9
_STEP_SIZES = np.array([1.0, 0.4, 0.1])
_FIRST_EFFORT = 6
"""How much harder it works at an episode's start, where there is no plan to go on from."""


class Differentiating(Planner):
    def __init__(self, env: gym.Env, reward: Reward | None, name: str) -> None:
        super().__init__(env, reward)
        copier = Copier(env)
        self.rng, self._model, self._name = copier.rng, StateModel(copier, reward, name), name

    def _check_slope(self, models: list[Local]) -> None:
        if not any(local.g.any() or local.h.any() for local in models):
            raise IrlkitError(
                f"The reward is flat here, so {self._name} has no slope to follow. Use cem or mcts."
            )


class Lqr(Differentiating):
    """The regulator for the model around the present state, with its action clipped.

    That is optimal for linear dynamics and a quadratic cost. Otherwise it only holds a state that is near a good one.
    """

    def __init__(self, env: gym.Env, reward: Reward | None, options: BaseOptions) -> None:
        super().__init__(env, reward, "lqr")

    def _plan(self, observation: Leaves, carried: Any) -> tuple[Any, Any]:
        model = self._model
        state, rest = model.sync(), np.zeros(len(model.low)).clip(model.low, model.high)
        (local,) = local_models(model, state[None], rest[None])
        if carried is None:
            self._check_slope([local])
        return (rest + steady_law(local, _LEAST_DAMPING)[0].offset).clip(model.low, model.high), True


class IlqrOptions(BaseOptions):
    horizon: PositiveInt = 40
    """Steps that it looks ahead."""
    iterations: PositiveInt = 2
    """Of linearising and solving, at each step."""
    restarts: NonNegativeInt = 3
    """Random plans that are tried against the last one at each step, as a way out of local optima."""


class Ilqr(Differentiating):
    """Iterative LQR (Li and Todorov, 2004) within the actions' bounds, replanned at each step from the last plan."""

    Options = IlqrOptions

    def __init__(self, env: gym.Env, reward: Reward | None, options: IlqrOptions) -> None:
        super().__init__(env, reward, "ilqr")
        self._options = options

    def _plan(self, observation: Leaves, carried: Any) -> tuple[Any, Any]:
        model, options = self._model, self._options
        state, effort = model.sync(), _FIRST_EFFORT if carried is None else 1
        last = (
            np.zeros((options.horizon, len(model.low)))
            if carried is None
            else np.vstack([carried[1:], carried[-1:]])
        )
        guesses = np.concatenate(
            [last.clip(model.low, model.high)[None], self._random_plans(effort * options.restarts)]
        )
        states, actions, cost = self._best(state, guesses)
        damping = 1e-4
        for _ in range(effort * options.iterations):
            models = local_models(model, states, actions)
            if carried is None:
                self._check_slope(models)
            laws = self._laws(
                models, actions, damping * (np.mean([np.trace(each.h) for each in models]) or 1)
            )
            steps = actions + _STEP_SIZES[:, None, None] * np.array([law.offset for law in laws])
            *better, lower = self._best(state, steps, states, laws)
            gain = cost - lower
            if gain > 0:
                (states, actions), cost = better, lower
            if abs(gain) <= 1e-3 * abs(cost):
                break
            damping *= 0.3 if gain > 0 else 30
        return actions[0], actions

    def _random_plans(self, count: int) -> np.ndarray:
        """Each pushes as hard as it can, and changes its direction twice."""
        model, horizon = self._model, self._options.horizon
        low, high = (
            np.where(np.isfinite(bound), bound, side) for bound, side in ((model.low, -1), (model.high, 1))
        )
        turns = np.sum(
            np.arange(horizon)[:, None] >= self.rng.integers(horizon, size=(2, count, 1, len(low))), 0
        )
        return np.where((turns + self.rng.integers(2, size=(count, 1, len(low)))) % 2, low, high)

    def _laws(self, models: list[Local], actions: np.ndarray, damping: float) -> list[Law]:
        model, n = self._model, len(models[0].drift)
        ahead, laws = CostToGo(np.zeros(n), np.zeros((n, n))), []
        for local, action in zip(models[::-1], actions[::-1], strict=True):
            # Deviations are from a path that the dynamics do follow, so nothing drifts.
            law, ahead = backup(
                replace(local, drift=np.zeros(n)), ahead, damping, (model.low - action, model.high - action)
            )
            laws.append(law)
        return laws[::-1]

    def _best(
        self,
        state: np.ndarray,
        plans: np.ndarray,
        path: np.ndarray | None = None,
        laws: list[Law] | None = None,
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """The states, actions and cost of the cheapest. With `laws`, each is steered towards `path`."""
        model, now = self._model, np.tile(state, (len(plans), 1))
        states, actions, costs = [], [], np.zeros(len(plans))
        for time in range(plans.shape[1]):
            feedback = 0 if laws is None or path is None else (now - path[time]) @ laws[time].gain.T
            states.append(now)
            actions.append((plans[:, time] + feedback).clip(model.low, model.high))
            now, rewards = model.step(now, actions[-1])
            costs -= rewards
        best = int(np.nan_to_num(costs, nan=np.inf).argmin())
        return np.array(states)[:, best], np.array(actions)[:, best], float(costs[best])
