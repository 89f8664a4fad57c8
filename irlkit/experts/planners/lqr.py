"""The linear-quadratic regulator (LQR) and iterative LQR, on local models from finite differences."""

from dataclasses import replace
from itertools import combinations

import gymnasium as gym
import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from irlkit.data.spaces import Leaves
from irlkit.errors import IrlkitError
from irlkit.experts.planners import Planner
from irlkit.experts.planners.copies import EnvCopier, StateModel
from irlkit.models.reward import Reward
from irlkit.options import BaseOptions
from irlkit.rl.riccati import Controller, CostToGo, LocalModel, riccati_step, solve_riccati, without_concavity

_EPSILON = 3e-3
"""The step of the finite differences."""
_LINE_SEARCH = np.array([1.0, 0.4, 0.1])
_COLD_START_EFFORT = 6
"""How many times more restarts and iterations an episode's first step gets, since it has no warm start."""


class LQR(Planner):
    """The infinite-horizon regulator for the local model at the present state, with its action clipped.

    That is optimal for linear dynamics and a quadratic cost. Otherwise it only holds a state that is near a good one.
    """

    def __init__(self, env: gym.Env, reward: Reward | None, options: BaseOptions) -> None:
        super().__init__(env, reward)
        self._model = StateModel(EnvCopier(env, self.rng), reward, "lqr")

    def _plan(self, obs: Leaves, warm_start: bool | None) -> tuple[np.ndarray, bool]:
        model = self._model
        zero_action = np.zeros(len(model.low)).clip(model.low, model.high)
        (local,) = linearise(model, model.sync()[None], zero_action[None], check=warm_start is None)
        controller, _ = solve_riccati(local, damping=1e-9)
        return (zero_action + controller.k).clip(model.low, model.high), True


class ILQROptions(BaseOptions):
    horizon: PositiveInt = 40
    """Steps that it looks ahead."""
    iterations: PositiveInt = 2
    """Rounds of linearising and solving at each step."""
    restarts: NonNegativeInt = 3
    """Random plans that are tried against the last one at each step, as a way out of local optima."""


class ILQR(Planner):
    """Iterative LQR (Li and Todorov, 2004) within the actions' bounds, replanned at each step from the last plan."""

    Options = ILQROptions

    def __init__(self, env: gym.Env, reward: Reward | None, options: ILQROptions) -> None:
        super().__init__(env, reward)
        self._model = StateModel(EnvCopier(env, self.rng), reward, "ilqr")
        self._options = options

    def _plan(self, obs: Leaves, warm_start: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        model, options = self._model, self._options
        state = model.sync()
        if warm_start is None:
            effort, plan = _COLD_START_EFFORT, np.zeros((options.horizon, len(model.low)))
        else:
            effort, plan = 1, np.vstack([warm_start[1:], warm_start[-1:]])
        restarts = random_plans(model, effort * options.restarts, options.horizon, self.rng)
        guesses = np.concatenate([plan[None], restarts])
        states, actions, cost = self._forward_pass(state, guesses)
        damping = 1e-4
        for _ in range(effort * options.iterations):
            models = linearise(model, states, actions, check=warm_start is None)
            controllers = backward_pass(model, models, actions, np.zeros_like(states), damping)
            candidates = actions + _LINE_SEARCH[:, None, None] * np.array([each.k for each in controllers])
            new_states, new_actions, new_cost = self._forward_pass(state, candidates, (states, controllers))
            improvement = cost - new_cost
            if improvement > 0:
                states, actions, cost = new_states, new_actions, new_cost
            if abs(improvement) <= 1e-3 * abs(cost):
                break
            damping *= 0.3 if improvement > 0 else 30
        return actions[0], actions

    def _forward_pass(
        self,
        state: np.ndarray,
        plans: np.ndarray,
        tracking: tuple[np.ndarray, list[Controller]] | None = None,
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Roll the plans out, and return the cheapest one's states, actions and cost.

        `tracking` holds nominal states, and the controllers whose feedback steers towards them.
        """
        model = self._model
        x = np.tile(state, (len(plans), 1))
        states, actions, costs = [], [], np.zeros(len(plans))
        for t in range(plans.shape[1]):
            feedback = (x - tracking[0][t]) @ tracking[1][t].K.T if tracking else 0
            states.append(x)
            actions.append((plans[:, t] + feedback).clip(model.low, model.high))
            x, rewards = model.step(x, actions[-1])
            costs -= rewards
        best = int(np.nan_to_num(costs, nan=np.inf).argmin())
        return np.array(states)[:, best], np.array(actions)[:, best], float(costs[best])


def random_plans(model: StateModel, count: int, horizon: int, rng: np.random.Generator) -> np.ndarray:
    """Bang-bang plans, each of which changes its direction twice."""
    low = np.where(np.isfinite(model.low), model.low, -1)
    high = np.where(np.isfinite(model.high), model.high, 1)
    switch_times = rng.integers(horizon, size=(2, count, 1, len(low)))
    switches = np.sum(np.arange(horizon)[:, None] >= switch_times, 0)
    return np.where((switches + rng.integers(2, size=(count, 1, len(low)))) % 2, low, high)


def linearise(model: StateModel, states: np.ndarray, actions: np.ndarray, check: bool) -> list[LocalModel]:
    """Fit a local model at each state and action. The cost is −reward, with any concave direction flattened.

    With `check`, a reward that is flat at all of them is refused.
    """
    n, size = states.shape[1], states.shape[1] + actions.shape[1]
    # A simulator clips its actions, so on a bound the differences are taken just inside it.
    margin = np.minimum(_EPSILON, (model.high - model.low) / 2)
    points = np.hstack([states, actions.clip(model.low + margin, model.high - margin)])
    # Cross terms take a step for each pair, which only a small state can afford.
    pairs = list(combinations(range(size), 2)) if size <= 8 else []
    unit = np.eye(size)
    offsets = _EPSILON * np.vstack([np.zeros(size), unit, -unit, *(unit[i] + unit[j] for i, j in pairs)])
    next_states, rewards = model.step(*np.hsplit((points[:, None] + offsets).reshape(-1, size), [n]))
    up, down = slice(1, 1 + size), slice(1 + size, 1 + 2 * size)
    models = []
    for x, next_x, cost in zip(
        states, next_states.reshape(len(points), -1, n), -rewards.reshape(len(points), -1), strict=True
    ):
        H = np.diag(cost[up] + cost[down] - 2 * cost[0])
        for (i, j), both in zip(pairs, cost[1 + 2 * size :], strict=True):
            H[i, j] = H[j, i] = both - cost[1 + i] - cost[1 + j] + cost[0]
        F = (next_x[up] - next_x[down]).T / (2 * _EPSILON)
        g = (cost[up] - cost[down]) / (2 * _EPSILON)
        models.append(LocalModel(F, g, without_concavity(H / _EPSILON**2), next_x[0] - x))
    if check and not any(local.g.any() or local.H.any() for local in models):
        raise IrlkitError(
            f"The reward is flat here, so {model.name} has no gradient to follow. Use cem or mcts."
        )
    return models


def backward_pass(
    model: StateModel, models: list[LocalModel], actions: np.ndarray, defects: np.ndarray, damping: float
) -> list[Controller]:
    """Time-varying LQR along a plan, within the actions' bounds.

    `defects` has how far each step's outcome lies from the plan's next state. `damping` is relative to the cost.
    """
    n = len(models[0].drift)
    cost_scale = float(np.mean([np.trace(local.H) for local in models])) or 1
    value, controllers = CostToGo(np.zeros(n), np.zeros((n, n))), []
    for local, action, defect in zip(models[::-1], actions[::-1], defects[::-1], strict=True):
        bounds = model.low - action, model.high - action
        controller, value = riccati_step(replace(local, drift=defect), value, damping * cost_scale, bounds)
        controllers.append(controller)
    return controllers[::-1]
