"""Ng and Russell's linear programs. A margin is how much better the expert's action is than another."""

from dataclasses import dataclass
from typing import Any, cast

import cvxpy as cp
import numpy as np
from scipy import sparse

from irlkit.envs.mdp import TabularMDP
from irlkit.errors import IrlkitError

NEGLIGIBLE = 1e-6
_GUESS_WEIGHT = 0.1


@dataclass(frozen=True, eq=False)
class Comparisons:
    """The expert's action against each other action: a row for each state with counts and each other action."""

    state: np.ndarray
    chosen: np.ndarray
    other: np.ndarray
    outcomes: sparse.csr_array
    """P(· | s, chosen) − P(· | s, other)."""
    confidence: np.ndarray
    """For each distinct state: how far the expert's commonest action leads the next, from 0 to 1."""
    visited: np.ndarray

    @classmethod
    def of(
        cls, mdp: TabularMDP, counts: np.ndarray, per_action: bool, guess: np.ndarray | None = None
    ) -> "Comparisons":
        """Build the rows. In unvisited states the action of `guess` must be optimal, but its margin is not counted."""
        visited = counts.sum(1) > 0
        if guess is not None:
            counts = np.where((visited | mdp.is_terminal)[:, None], counts, guess)
        most = counts.max(1, keepdims=True)
        state, other = np.nonzero(mdp.available & (counts < most))
        chosen = counts.argmax(1)[state]
        outcomes = mdp.outcomes(state, chosen) - mdp.outcomes(state, other)
        # No reward on states can distinguish two actions with the same outcomes.
        informative = (abs(outcomes).sum(1) > 1e-12) | per_action
        if not (informative & visited[state]).any():
            raise IrlkitError(
                "The demonstrations never favour an action over one with other outcomes, so no reward can be found."
            )
        states = np.unique(state[informative])
        runner_up = np.where(counts < most, counts, 0).max(1)
        confidence = (most[states, 0] - runner_up[states]) / counts.sum(1)[states]
        return cls(
            state[informative],
            chosen[informative],
            other[informative],
            outcomes[informative],
            confidence,
            visited[states],
        )

    def objective(self, margins: cp.Expression, strict: bool) -> tuple[cp.Expression, list[cp.Constraint]]:
        """Return Σ_s p(min_a margin), where p doubles negative margins, and its constraints. `strict` forbids them."""
        min_margin = cp.Variable(len(self.confidence), nonneg=strict)
        by_row = min_margin[np.unique(self.state, return_inverse=True)[1]]
        gain = (self.confidence * self.visited) @ min_margin
        loss = (
            0 if strict else (self.confidence * np.where(self.visited, 1, _GUESS_WEIGHT)) @ cp.neg(min_margin)
        )
        return gain - loss, [by_row <= margins]


def finite_reward(
    mdp: TabularMDP,
    policy: np.ndarray,
    pairs: Comparisons,
    discount: float,
    strict: bool,
    penalty: float | None,
) -> tuple[np.ndarray, float]:
    """Algorithm 1: maximise the margins less penalty · ‖R‖₁, with |R| ≤ 1. Returns R and the penalty.

    The paper's inverse is dense, so V is a variable here and (I − γP)V = R a sparse constraint.
    """
    values, reward = cp.Variable(mdp.n_states), cp.Variable(mdp.n_states)
    margins, constraints = pairs.objective(pairs.outcomes @ values, strict)
    constraints.append((sparse.eye_array(mdp.n_states) - discount * mdp.under(policy)) @ values == reward)
    if penalty is None:
        # Both terms scale with R, so R vanishes just where the penalty passes the best margin per unit of ‖R‖₁.
        penalty = 0.9 * _maximise(margins, [*constraints, cp.norm1(reward) <= 1])
        if penalty < NEGLIGIBLE:
            return np.zeros(mdp.n_states), 0.0
    _maximise(margins - penalty * cp.norm1(reward), [*constraints, reward <= 1, reward >= -1])
    return _cleaned(reward.value), penalty


def linear_weights(margins: np.ndarray, pairs: Comparisons, penalty: float) -> np.ndarray:
    """Algorithm 2: `margins` holds each feature's share of each margin; |α| ≤ 1."""
    weights = cp.Variable(margins.shape[1], bounds=[-1, 1])
    total, constraints = pairs.objective(margins @ weights, strict=False)
    best = _maximise(total - penalty * cp.norm1(weights), constraints)
    return _cleaned(weights.value) * (best > NEGLIGIBLE)


def separating_weights(gaps: np.ndarray) -> tuple[np.ndarray, float]:
    """Algorithm 3: maximise Σⱼ p(α · (μ_E − μⱼ)) over the policies so far; |α| ≤ 1."""
    weights = cp.Variable(gaps.shape[1], bounds=[-1, 1])
    leads = gaps @ weights
    best = _maximise(cp.sum(cp.minimum(leads, 2 * leads)), [])
    return _cleaned(weights.value) * (best > NEGLIGIBLE), best


def _maximise(objective: cp.Expression, constraints: list[cp.Constraint]) -> float:
    program = cp.Problem(cp.Maximize(objective), constraints)
    try:
        program.solve(cp.CLARABEL)
    except cp.SolverError as error:
        raise IrlkitError(
            f"The linear program could not be solved ({error}). Try a lower --discount."
        ) from error
    if program.status not in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE):
        raise IrlkitError(f"The linear program is {program.status}. Try a lower --discount.")
    return float(cast(float, program.value))


def _cleaned(solution: Any) -> np.ndarray:
    """Round to zero the tiny values that an interior-point solver leaves."""
    return np.where(np.abs(solution) > NEGLIGIBLE, solution, 0.0)
