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
from irlkit.tabular.resolvent import Resolvent

_WORTH_REUSING = 500


@dataclass(frozen=True, eq=False)
class Plan:
    """Over a finite horizon each array has a leading axis of time."""

    values: np.ndarray
    q: np.ndarray
    """−inf for unavailable actions."""
    policy: np.ndarray
    """Probabilities. A hard plan shares them among equally good actions."""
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
    """One Bellman sweep, from `action_rewards`: the new values, and Q."""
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
        if converged := _settled(values, previous, tolerance, soft):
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

    With π greedy for V, the value of π is V + (I − γ P_π)⁻¹ (TV − V). In a large model, the operator of
    an earlier policy, such as `nearby`, is used again for as long as that halves the residual.
    """
    _check_discount(discount, one_allowed=False)
    rewards = action_rewards(mdp, reward)
    values = np.zeros(mdp.n_states) if start is None else start
    improved, q = backup(mdp, rewards, values, discount, soft)
    resolvent, reuse = nearby, soft and mdp.n_states > _WORTH_REUSING
    for iteration in range(1, max_iterations + 1):  # noqa: B007
        if converged := _settled(improved, values, tolerance, soft):
            break
        if reuse and resolvent:
            trial = values + resolvent.values(improved - values)
            trial_improved, trial_q = backup(mdp, rewards, trial, discount, soft)
            if np.abs(trial_improved - trial).max() < 0.5 * np.abs(improved - values).max():
                values, improved, q = trial, trial_improved, trial_q
                continue
        resolvent = Resolvent(mdp, policy_of(q, soft), discount)
        improved = values + resolvent.values(improved - values)
        # A greedy policy learns of a distant reward one step at a time; sweeps carry the news more cheaply.
        for _ in range(1 if soft and not reuse else 20):
            values, (improved, q) = improved, backup(mdp, rewards, improved, discount, soft)
    return Plan(improved, q, policy_of(q, soft), converged, iteration)


def backward_induction(
    mdp: TabularMDP, reward: np.ndarray, horizon: int, discount: float = 1.0, *, soft: bool = False
) -> Plan:
    """The plan for episodes of `horizon` actions. A terminal state that the last one reaches still pays."""
    _check_discount(discount, one_allowed=True)
    rewards = action_rewards(mdp, reward)
    values, q = np.empty((horizon, mdp.n_states)), np.empty((horizon, *rewards.shape))
    later = np.where(mdp.is_terminal, rewards[:, 0], 0.0)
    for t in reversed(range(horizon)):
        values[t], q[t] = backup(mdp, rewards, later, discount, soft)
        later = values[t]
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


def _over_actions(operation: np.ufunc, table: np.ndarray) -> np.ndarray:
    # NumPy reduces a short last axis several times slower than it combines columns.
    return reduce(operation, table.T) if table.shape[1] <= 8 else operation.reduce(table, axis=1)


def _settled(values: np.ndarray, previous: np.ndarray, tolerance: float, soft: bool) -> bool:
    # Hard values scale with the reward. Soft ones have a natural unit, the nat.
    return bool(np.abs(values - previous).max() <= tolerance * max(np.abs(values).max(), float(soft)))


def _check_discount(discount: float, *, one_allowed: bool) -> None:
    if not (0 <= discount < 1 or (discount == 1 and one_allowed)):
        raise IrlkitError(
            f"The discount must be at least 0 and {'at most' if one_allowed else 'below'} 1, not {discount}."
        )
