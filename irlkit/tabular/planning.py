"""Exact planning in a TabularMDP.

    Q(s, a) = r(s, a) + γ E[V(s′)]
    V(s) = max_a Q(s, a)             hard
    V(s) = log Σ_a exp Q(s, a)       soft, with π(a | s) = exp(Q(s, a) − V(s))

A reward is an array (S,) or (S, A). A terminal state has no choice and no future: its value is its reward.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from irlkit.envs.mdp import TabularMDP
from irlkit.errors import IrlkitError
from irlkit.tabular.resolvent import LARGE, MAX_SWEEPS, Resolvent, has_sparse_factors, rough_values

_MIN_STATES_TO_REUSE = 500
_MAX_ROUGH_STEPS = 30
"""Only exact steps are sure to converge, so they take over after this many."""


@dataclass(frozen=True, eq=False)
class Plan:
    """The values and policy that a planner found. Over a finite horizon, each array has a leading time axis."""

    values: np.ndarray
    q: np.ndarray
    """Action values, which are −inf for unavailable actions."""
    policy: np.ndarray
    """Action probabilities. A hard plan shares them among equally good actions."""
    converged: bool
    iterations: int


def action_rewards(mdp: TabularMDP, reward: np.ndarray) -> np.ndarray:
    """The reward as (S, A), with −inf for unavailable actions."""
    reward = np.asarray(reward, float)
    if reward.shape not in (mdp.available.shape, mdp.available.shape[:1]):
        raise IrlkitError(f"The reward has shape {reward.shape}, which does not fit {mdp}.")
    table = np.where(mdp.available, reward.reshape(mdp.n_states, -1), 0.0)
    if not np.isfinite(table).all():
        raise IrlkitError("The reward holds a value that is not a finite number.")
    table[mdp.is_terminal] = table[mdp.is_terminal].mean(1, keepdims=True)
    return np.where(mdp.available, table, -np.inf)


def backup(
    mdp: TabularMDP, rewards: np.ndarray, values: np.ndarray, discount: float, soft: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Apply one Bellman backup to `values`, and return the new V and Q."""
    q = rewards + mdp.expected_next(discount * values)
    best = _over_actions(np.maximum, q)
    if not soft:
        return best, q
    bonus = np.log(_over_actions(np.add, np.exp(q - best[:, None])))
    return np.where(mdp.is_terminal, best, best + bonus), q


def policy_of(q: np.ndarray, soft: bool) -> np.ndarray:
    best = _over_actions(np.maximum, q)[:, None]
    weights = np.exp(q - best) if soft else (q >= best - 1e-11 * np.abs(best)).astype(float)
    return weights / _over_actions(np.add, weights)[:, None]


def value_iteration(
    mdp: TabularMDP,
    reward: np.ndarray,
    discount: float = 0.99,
    *,
    soft: bool = False,
    start: np.ndarray | None = None,
    tolerance: float = 1e-10,
    max_iterations: int = 100_000,
) -> Plan:
    """Sweep until no value moves by more than `tolerance`, as a share of the largest."""
    _check_discount(discount, one_allowed=True)
    rewards = action_rewards(mdp, reward)
    values = np.zeros(mdp.n_states) if start is None else start
    for iteration in range(1, max_iterations + 1):  # noqa: B007
        previous, (values, q) = values, backup(mdp, rewards, values, discount, soft)
        if converged := _has_converged(values, previous, tolerance, soft):
            break
    return Plan(values, q, policy_of(q, soft), converged, iteration)


def policy_iteration(
    mdp: TabularMDP,
    reward: np.ndarray,
    discount: float = 0.99,
    *,
    soft: bool = False,
    start: np.ndarray | None = None,
    nearby: Resolvent | None = None,
    tolerance: float = 1e-12,
    max_iterations: int = 1_000,
) -> Plan:
    """Policy iteration as Newton's method on V = TV, so its cost hardly depends on the discount.

    With π greedy for V, the value of π is V + (I − γ P_π)⁻¹ (TV − V). Soft planning saves factorisations
    in two ways. The operator of an earlier policy, such as `nearby`, is used again for as long as that halves the
    residual. And in a large model, a step is solved only roughly, by iteration, for as long as that is quick.
    """
    _check_discount(discount, one_allowed=False)
    rewards = action_rewards(mdp, reward)
    values = np.zeros(mdp.n_states) if start is None else start
    improved, q = backup(mdp, rewards, values, discount, soft)
    resolvent, iterates = nearby, soft and mdp.n_states >= LARGE
    reuse = soft and mdp.n_states > _MIN_STATES_TO_REUSE and (has_sparse_factors(mdp) or not iterates)
    for iteration in range(1, max_iterations + 1):
        if converged := _has_converged(improved, values, tolerance, soft):
            break
        if reuse and resolvent:
            trial = values + resolvent.values(improved - values)
            trial_improved, trial_q = backup(mdp, rewards, trial, discount, soft)
            has_halved = np.abs(trial_improved - trial).max() < 0.5 * np.abs(improved - values).max()
            # The first step brings in a changed reward, so it gives a better policy to factorise in any case.
            if has_halved or iteration == 1:
                values, improved, q = trial, trial_improved, trial_q
            if has_halved:
                continue
        policy, resolvent = policy_of(q, soft), None
        iterates &= iteration <= _MAX_ROUGH_STEPS
        step = rough_values(mdp, policy, discount, improved - values) if iterates else None
        if step is None:
            resolvent, iterates = Resolvent(mdp, policy, discount), False
            step = resolvent.values(improved - values)
        improved = values + step
        # Each new policy carries a distant reward only one state further, and sweeps do that more cheaply.
        for _ in range(20 if not soft else 4 if reuse and not iterates else 1):
            values, (improved, q) = improved, backup(mdp, rewards, improved, discount, soft)
    return Plan(improved, q, policy_of(q, soft), converged, iteration)


def backward_induction(
    mdp: TabularMDP, reward: np.ndarray, horizon: int, discount: float = 1.0, *, soft: bool = False
) -> Plan:
    """Plan for episodes of `horizon` actions. A terminal state that the last one reaches still gives its reward."""
    _check_discount(discount, one_allowed=True)
    rewards = action_rewards(mdp, reward)
    values, q = np.empty((horizon, mdp.n_states)), np.empty((horizon, *rewards.shape))
    next_values = np.where(mdp.is_terminal, rewards[:, 0], 0.0)
    for t in reversed(range(horizon)):
        values[t], q[t] = backup(mdp, rewards, next_values, discount, soft)
        next_values = values[t]
    return Plan(values, q, policy_of(q.reshape(-1, mdp.n_actions), soft).reshape(q.shape), True, horizon)


def policy_values(
    mdp: TabularMDP, policy: np.ndarray, reward: np.ndarray, discount: float = 0.99
) -> np.ndarray:
    """Each state's expected discounted return under (S, A) probabilities."""
    _check_discount(discount, one_allowed=False)
    rewards = np.where(mdp.available, action_rewards(mdp, reward), 0.0)
    return Resolvent(mdp, policy, discount).values((policy * rewards).sum(1))


def occupancy(
    mdp: TabularMDP, policy: np.ndarray, discount: float = 0.99, initial: np.ndarray | None = None
) -> np.ndarray:
    """Expected discounted visits to each (s, a). A policy of shape (T, S, A) is followed for T actions."""
    initial = mdp.initial if initial is None else initial
    if initial is None:
        raise IrlkitError("The model has no initial distribution. Give `initial`.")
    _check_discount(discount, one_allowed=policy.ndim == 3)
    if policy.ndim == 2:
        return Resolvent(mdp, policy, discount).visits(initial)[:, None] * policy
    total, present = np.zeros(policy.shape[1:]), initial
    for probabilities in policy:
        pairs = present[:, None] * probabilities
        total += pairs
        present = discount * mdp.inflow(pairs)
    return total + (present * mdp.is_terminal)[:, None] / mdp.n_actions


def long_run_visits(mdp: TabularMDP, policy: np.ndarray, initial: np.ndarray) -> np.ndarray:
    """Each state's long-run share of the time, if a new episode starts from `initial` whenever one ends."""
    if has_sparse_factors(mdp):
        visits = Resolvent(mdp, policy, 1 - 1e-9).visits(initial)
        return visits / visits.sum()
    step, shares = mdp.under(policy).T, initial
    for _ in range(MAX_SWEEPS):
        moved = step @ shares
        previous = shares
        shares = (shares + moved + (1 - moved.sum()) * initial) / 2  # Half steps cannot cycle.
        if np.abs(shares - previous).sum() < 1e-13:
            break
    return shares


def _over_actions(operation: np.ufunc, table: np.ndarray) -> np.ndarray:
    # NumPy reduces a short last axis several times slower than it combines columns.
    return reduce(operation, table.T) if table.shape[1] <= 8 else operation.reduce(table, axis=1)


def _has_converged(values: np.ndarray, previous: np.ndarray, tolerance: float, soft: bool) -> bool:
    # Hard values scale with the reward. Soft ones have a natural unit, the nat.
    return bool(np.abs(values - previous).max() <= tolerance * max(np.abs(values).max(), float(soft)))


def _check_discount(discount: float, *, one_allowed: bool) -> None:
    if not (0 <= discount < 1 or (discount == 1 and one_allowed)):
        raise IrlkitError(
            f"The discount must be at least 0 and {'at most' if one_allowed else 'below'} 1, not {discount}."
        )
