"""Direct collocation: the plan's states are unknowns beside its actions, and the dynamics are constraints.

    minimise Σₜ cost(xₜ, uₜ)   subject to   dₜ = step(xₜ, uₜ) − xₜ₊₁ = 0,   low ≤ uₜ ≤ high

The defects d enter an augmented Lagrangian, Σₜ cost + λₜ·dₜ + ½ ρ |dₜ|², and each Gauss–Newton step on that is a
sparse quadratic program. While the penalty ρ is low, the states can go where no actions have yet been found to take
them. Time-varying LQR follows the plan until the next is made.
"""

from dataclasses import dataclass, replace

import clarabel
import gymnasium as gym
import numpy as np
from pydantic import Field, PositiveInt
from scipy import sparse

from irlkit.data.spaces import Leaves
from irlkit.experts.planners import Planner
from irlkit.experts.planners.copies import EnvCopier, StateModel
from irlkit.experts.planners.lqr import backward_pass, linearise, random_plans
from irlkit.models.reward import Reward
from irlkit.options import BaseOptions
from irlkit.rl.riccati import Controller, LocalModel

_GUESS_PENALTY, _WARM_PENALTY, _LAST_PENALTY, _GROWTH = 50.0, 1e3, 1e5, 1.5
"""ρ at the start, for a new guess and for the last plan; its limit; and its factor from one step to the next."""
_LINE_SEARCH = (1.0, 0.4, 0.1)
_LEAST_DAMPING = 1e-3
_FEASIBLE, _SETTLED = 2e-3, 0.02
"""The largest defect, and the largest gain of a step, with which the search may stop."""
_STRAYED = 0.2
"""How far the state may be from the plan's, in the units of the defects."""
_COLD_START_EFFORT = 8
"""How many times more restarts an episode's first step gets."""
_TRACKING_DAMPING = 1e-5
_STRENGTHS = (1.0, 0.1, 1.0, 0.3, 1.0, 0.03)
"""Of the random plans in turn. Some tasks need all the force that they allow, and others very little."""


class CollocationOptions(BaseOptions):
    horizon: int = Field(default=60, ge=2)
    """Steps that it looks ahead."""
    iterations: PositiveInt = 25
    """The most quadratic programs for one plan."""
    restarts: int = Field(default=6, ge=2)
    """Random plans that are tried against the last one as the first guess, as a way out of local optima."""
    replan_period: PositiveInt = 10
    """Steps for which it follows a plan. They are at most half the horizon, and end sooner if the state strays."""


@dataclass(frozen=True, eq=False)
class Plan:
    """The unknowns, with a row for each step. The first state is given."""

    states: np.ndarray
    actions: np.ndarray

    def resumed(self, time: int, state: np.ndarray) -> "Plan":
        """The rest of the plan from that time and state, with its last step repeated to keep its length."""
        rows = np.minimum(np.arange(len(self.states)) + time, len(self.states) - 1)
        return Plan(np.vstack([state, self.states[rows[1:]]]), self.actions[rows])


@dataclass(frozen=True, eq=False)
class Transcription:
    """The nonlinear program. States, actions and costs count in typical sizes, so that units do not matter."""

    model: StateModel
    state_scale: np.ndarray
    action_scale: np.ndarray
    cost_scale: float

    def best_guess(self, states: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> Plan:
        """Follow one of the rollouts up to some step, and stay in its state from there on, at the least merit.

        Nothing need be able to stay there. The first rollout is idle, and the arrays begin with (time, rollout).
        """
        horizon, idle = len(states), actions[0, 0]
        rows = states.reshape(-1, states.shape[2])
        next_states, idle_rewards = self.model.step(rows, np.tile(idle, (len(rows), 1)))
        defects = (next_states - rows) / self.state_scale
        staying = _GUESS_PENALTY / 2 * (defects**2).sum(1) - idle_rewards / self.cost_scale
        arriving = (rewards - rewards.cumsum(0)) / self.cost_scale
        merits = arriving + np.arange(horizon, 0, -1)[:, None] * staying.reshape(rewards.shape)
        time, best = np.unravel_index(np.nan_to_num(merits, nan=np.inf).argmin(), merits.shape)
        times = np.arange(horizon)
        return Plan(
            states[times.clip(max=time), best], np.where(times[:, None] < time, actions[:, best], idle)
        )

    def merit(self, plan: Plan, multipliers: np.ndarray | float, penalty: float) -> tuple[float, np.ndarray]:
        """The augmented Lagrangian, and the defects."""
        next_states, rewards = self.model.step(plan.states, plan.actions)
        defects = (next_states[:-1] - plan.states[1:]) / self.state_scale
        merit = -rewards.sum() / self.cost_scale + np.sum(defects * (multipliers + penalty / 2 * defects))
        return float(np.nan_to_num(merit, nan=np.inf)), defects

    def cost(self, plan: Plan) -> float:
        """The merit at the highest penalty, by which finished plans are compared."""
        return self.merit(plan, 0.0, _LAST_PENALTY)[0]

    def solve(self, plan: Plan, penalty: float, iterations: int) -> Plan:
        """Improve a guess, which need not obey the dynamics."""
        multipliers, damping = np.zeros_like(plan.states[1:]), _LEAST_DAMPING
        for _ in range(iterations):
            models = linearise(self.model, plan.states, plan.actions, check=False)
            merit, defects = self.merit(plan, multipliers, penalty)
            state_step, action_step = self._step(
                plan, models, multipliers + penalty * defects, penalty, damping
            )
            for share in _LINE_SEARCH:
                actions = (plan.actions + share * action_step).clip(self.model.low, self.model.high)
                candidate = Plan(plan.states + share * state_step, actions)
                new_merit, new_defects = self.merit(candidate, multipliers, penalty)
                if new_merit < merit:
                    plan, defects = candidate, new_defects
                    break
            if abs(merit - new_merit) < _SETTLED and np.abs(defects).max() < _FEASIBLE:
                break
            damping = max(damping / 3, _LEAST_DAMPING) if share == 1 else 10 * damping
            multipliers = multipliers + penalty * defects
            penalty = min(_GROWTH * penalty, _LAST_PENALTY)
        return plan

    def _step(
        self, plan: Plan, models: list[LocalModel], defect_grads: np.ndarray, penalty: float, damping: float
    ) -> list[np.ndarray]:
        """Find the changes to all states and actions that minimise the merit's quadratic model, within the bounds."""
        scale, n = np.concatenate([self.state_scale, self.action_scale]), len(self.state_scale)
        g = np.concatenate([local.g * scale for local in models]) / self.cost_scale
        H = sparse.block_diag([local.H * np.outer(scale, scale) for local in models], "csr") / self.cost_scale
        F = sparse.block_diag([local.F * scale / self.state_scale[:, None] for local in models], "csr")
        identity, is_state = sparse.eye_array(len(g), format="csr"), np.arange(len(g)) % len(scale) < n
        jacobian = F[:-n] - identity[is_state][n:]
        room = np.array([self.model.high - plan.actions, plan.actions - self.model.low]) / self.action_scale
        changes = _quadratic_program(  # Without the first state's n.
            (H + penalty * jacobian.T @ jacobian + damping * identity)[n:, n:],
            (g + jacobian.T @ defect_grads.ravel())[n:],
            sparse.vstack([identity[~is_state], -identity[~is_state]], "csc")[:, n:],
            room.ravel(),
        )
        return np.hsplit(np.pad(changes, (n, 0)).reshape(-1, len(scale)) * scale, [n])


@dataclass(frozen=True, eq=False)
class Tracker:
    """A plan that is being followed."""

    plan: Plan
    controllers: list[Controller]
    state_scale: np.ndarray
    time: int = 0

    def has_strayed(self, state: np.ndarray) -> bool:
        return bool((np.abs(state - self.plan.states[self.time]) > _STRAYED * self.state_scale).any())

    def action(self, state: np.ndarray) -> np.ndarray:
        controller, deviation = self.controllers[self.time], state - self.plan.states[self.time]
        return self.plan.actions[self.time] + controller.k + controller.K @ deviation


class Collocation(Planner):
    Options = CollocationOptions

    def __init__(self, env: gym.Env, reward: Reward | None, options: CollocationOptions) -> None:
        super().__init__(env, reward)
        self._model = StateModel(EnvCopier(env, self.rng), reward, "collocation")
        self._options = options

    def _plan(self, obs: Leaves, warm_start: Tracker | None) -> tuple[np.ndarray, Tracker]:
        model, options, tracker = self._model, self._options, warm_start
        state, period = model.sync(), min(options.replan_period, options.horizon // 2)
        if tracker is None or tracker.time >= period or tracker.has_strayed(state):
            tracker = self._replan(state, tracker)
        return tracker.action(state).clip(model.low, model.high), replace(tracker, time=tracker.time + 1)

    def _replan(self, state: np.ndarray, last: Tracker | None) -> Tracker:
        model, options = self._model, self._options
        restarts = options.restarts * (1 if last else _COLD_START_EFFORT)
        states, actions, rewards = self._rollouts(state, restarts)
        better = np.argsort(-rewards.sum(0))[: 1 + restarts // 2]
        scales = (
            _spread(states[:, better]),
            _spread(actions[:, better]),
            float(rewards[:, better].std()) or 1.0,
        )
        program = Transcription(model, *scales)
        guess = program.best_guess(states, actions, rewards)
        if last is None:
            plan = program.solve(guess, _GUESS_PENALTY, options.iterations)
        else:
            plan = program.solve(last.plan.resumed(last.time, state), _WARM_PENALTY, options.iterations)
            if program.merit(guess, 0.0, _GUESS_PENALTY)[0] < program.cost(plan) - _SETTLED:
                plan = min(plan, program.solve(guess, _GUESS_PENALTY, options.iterations), key=program.cost)
        models = linearise(model, plan.states, plan.actions, check=last is None)
        # The controllers' offsets make up for the defects that are left.
        defects = np.pad(program.merit(plan, 0.0, 0.0)[1] * program.state_scale, ((0, 1), (0, 0)))
        controllers = backward_pass(model, models, plan.actions, defects, _TRACKING_DAMPING)
        return Tracker(plan, controllers, program.state_scale)

    def _rollouts(self, state: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The states, actions and rewards of an idle plan and of random ones, by time and then by plan."""
        model, horizon = self._model, self._options.horizon
        idle = np.zeros((1, horizon, len(model.low))).clip(model.low, model.high)
        pushes = np.resize(_STRENGTHS, (count, 1, 1)) * (random_plans(model, count, horizon, self.rng) - idle)
        actions = np.concatenate([idle, idle + pushes]).clip(model.low, model.high).swapaxes(0, 1)
        states, rewards = np.tile(state, (horizon + 1, 1 + count, 1)), np.empty(actions.shape[:2])
        for t in range(horizon):
            states[t + 1], rewards[t] = model.step(states[t], actions[t])
        return states[:-1], actions, rewards


def _spread(rows: np.ndarray) -> np.ndarray:
    """Each column's deviation. That of a constant is tiny, so that the plan leaves it as it is."""
    deviations = rows.std((0, 1))
    return np.maximum(deviations, 1e-6 * (deviations.max() or 1))


def _quadratic_program(P: sparse.sparray, q: np.ndarray, A: sparse.sparray, b: np.ndarray) -> np.ndarray:
    """Minimise ½ zᵀ P z + q·z, subject to A z ≤ b."""
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    cones = [clarabel.NonnegativeConeT(len(b))]
    return np.array(clarabel.DefaultSolver(sparse.triu(P, format="csc"), q, A, b, cones, settings).solve().x)
