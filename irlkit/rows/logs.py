"""Logged steps as indices into their observations, the behaviour that they show, and which columns it cannot move."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import chdtrc, logsumexp, softmax

from irlkit.data.spaces import Leaves, category_ranges, row_count, take
from irlkit.data.transitions import Transitions
from irlkit.errors import IrlkitError
from irlkit.rows.basis import HINGE, Basis, blocks, orthonormal, residual, storage
from irlkit.rows.inputs import Columns, action_indices, ranges
from irlkit.tabular.estimate import always_last, outcome_weights

MAX_SEARCH_ROWS = 60_000
"""The basis and other hyperparameters are chosen on at most this many rows, so that time stays linear."""

_SIGNIFICANCE = 1e-3
_MIN_OUTCOMES = 5
_MAX_SPLINE_TERMS, _STEPS_A_SPLINE_TERM = 24, 50
_MAX_TEST_ENTRIES = 15_000_000

Behaviour = Callable[[np.ndarray], np.ndarray]
"""Maps rows of columns to the (N, A) probabilities of the actions."""


@dataclass(frozen=True, eq=False)
class Rows:
    columns: Columns
    obs: Leaves
    time: np.ndarray | None
    """The time of each observation, if there is a horizon."""
    episode: np.ndarray
    state: np.ndarray
    action: np.ndarray
    """The expert's choice."""
    executed: np.ndarray
    next_state: np.ndarray
    terminated: np.ndarray
    weight: np.ndarray
    """Each step's weight in regressions of what follows it, which is 0 where that is unknown."""
    is_exogenous: np.ndarray | None = None
    """The columns that no action affects, directly or through other columns."""
    twin: np.ndarray | None = None
    """Each step's next observation with all but the exogenous columns set to fixed values."""
    available: np.ndarray | None = None
    """(S, A) flags, if not every action is on offer at every observation."""
    sampling_weight: np.ndarray | None = None

    @classmethod
    def of(
        cls, view: Transitions, horizon: int | None = None, sampling_weight: np.ndarray | None = None
    ) -> Self:
        demos = view.demos
        used, indices = np.unique(np.concatenate(view.observation_rows), return_inverse=True)
        state, next_state = np.split(indices, 2)
        action = action_indices(demos.action_space, view.expert_acts, len(view))
        executed = action_indices(demos.action_space, view.acts, len(view))
        terminated = view.terminated | (always_last(view, executed, executed[~view.is_last]) & ~view.has_next)
        time = None
        if horizon:
            terminated |= view.time + 1 == horizon
            time = np.empty(len(used))
            time[next_state], time[state] = view.time + 1, view.time
        has_next, available = view.has_next, None
        if (masks := view.available) is not None and not masks.all():
            has_next = ~view.is_last  # Nothing says what a final observation offers.
            available = np.ones((len(used), masks.shape[1]), bool)
            available[next_state] = view.next_available
            available[state] = masks
        weight = outcome_weights(executed, has_next, terminated)
        obs = take(demos.leaves("observations"), used)
        return cls(
            Columns(demos.schema),
            obs,
            time,
            view.episode,
            state,
            action,
            executed,
            next_state,
            terminated,
            weight,
            available=available,
            sampling_weight=sampling_weight,
        )

    def take(self, steps: np.ndarray) -> tuple[Self, np.ndarray]:
        """Return some of the steps, and the indices that their observations have here."""
        links = [name for name in ("state", "next_state", "twin") if getattr(self, name) is not None]
        used, indices = np.unique([getattr(self, name)[steps] for name in links], return_inverse=True)
        changes: dict[str, Any] = dict(zip(links, indices.reshape(len(links), -1), strict=True))
        changes |= {
            name: getattr(self, name)[steps]
            for name in ("episode", "action", "executed", "terminated", "weight", "sampling_weight")
            if getattr(self, name) is not None
        }
        changes |= {
            name: getattr(self, name)[used]
            for name in ("time", "available")
            if getattr(self, name) is not None
        }
        return replace(self, obs=take(self.obs, used), **changes), used

    def restricted(self, q_values: np.ndarray) -> np.ndarray:
        """Set the (S, A) action values to −inf where the action is not on offer."""
        return q_values if self.available is None else np.where(self.available, q_values, -np.inf)

    def offering(self, is_kept: np.ndarray) -> Self:
        """Return the same rows with only these of the actions on offer."""
        if is_kept.all():
            return self
        available = is_kept & (
            np.ones((row_count(self.obs), 1), bool) if self.available is None else self.available
        )
        if not available.any(1).all():
            raise IrlkitError("That would leave some decisions with no action at all.")
        return replace(self, available=available)

    def logged_policy(self, behaviour: Behaviour) -> np.ndarray:
        """Return the behaviour's (S, A) probabilities, among the actions on offer."""
        policy = self.tabulated(behaviour, self.n_actions)
        return policy if self.available is None else softmax(self.restricted(np.log(policy + 1e-30)), 1)

    @property
    def n_actions(self) -> int:
        return int(category_ranges(self.columns.schema.action_space)[1][0])

    @cached_property
    def continuing(self) -> np.ndarray:
        """The steps whose next observation is known."""
        return np.flatnonzero(self.weight * ~self.terminated)

    @cached_property
    def box(self) -> np.ndarray:
        return ranges(map(self.x, blocks(row_count(self.obs))))

    def x(self, states: np.ndarray | slice) -> np.ndarray:
        """Return these observations' columns and, under a horizon, their time."""
        x = self.columns(take(self.obs, states))
        return x if self.time is None else np.column_stack([x, self.time[states]])

    def outcomes(self, values: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
        """Turn a function of observations into one of steps: its next value less the twin's, or 0 at an ending."""

        def of_steps(steps: np.ndarray) -> np.ndarray:
            baseline = 0 if self.twin is None else values(self.twin[steps])
            return (values(self.next_state[steps]) - baseline) * ~self.terminated[steps, None]

        return of_steps

    def tabulated(self, function: Callable[[np.ndarray], np.ndarray], width: int) -> np.ndarray:
        """Apply a function of `x` to every observation, a block at a time."""
        values = storage(row_count(self.obs), width)
        for block in blocks(len(values)):
            values[block] = function(self.x(block))
        return values

    def basis(self, indices_of: np.ndarray | None = None) -> Basis:
        """Start a basis. Its atoms include the linear indices that best predict the (S, T) `indices_of`."""
        states = self.state[:: 1 + len(self.state) // 20_000]
        targets = None if indices_of is None else indices_of[states]
        return Basis.constant(
            self.x(states), np.append(self.columns.is_text, False), targets, self.is_exogenous
        )

    def value_basis(self, indices_of: np.ndarray) -> Basis:
        """Start a basis for values, with a spline in each column that the actions affect, if those are few.

        A misfit that is too small to be significant in one step still adds up over the horizon.
        """
        is_affected = (
            np.ones(self.x(slice(1)).shape[1], bool) if self.is_exogenous is None else ~self.is_exogenous
        )
        max_terms = min(_MAX_SPLINE_TERMS, int(np.count_nonzero(self.weight)) // _STEPS_A_SPLINE_TERM)
        return self.basis(indices_of).with_splines(is_affected, max_terms)

    def with_twins(self, behaviour: Behaviour) -> Self:
        """Find the exogenous columns, and add the twins, whose values cancel those columns' noise."""
        is_exogenous = exogenous_columns(self, behaviour)
        if not is_exogenous[: len(self.columns.names)].any():
            return self
        if is_exogenous.all() and self.available is None:
            return replace(self, is_exogenous=is_exogenous, twin=self.next_state)
        some = self.state[:: 1 + len(self.state) // 2000]
        x = self.x(some)[:, ~is_exogenous]
        typical = some[np.sum(np.abs(x - np.median(x, 0)) / (x.std(0) + 1e-300), 1).argmin()]
        originals, start = self.next_state[self.continuing], 0
        obs = {}
        for path, values in self.obs.items():
            obs[path] = values[np.append(np.arange(len(values)), originals)]
            flat = obs[path].reshape(len(obs[path]), -1)
            fixed = ~is_exogenous[start : (start := start + flat.shape[1])]
            flat[len(values) :, fixed] = flat[typical, fixed]
        twin = self.next_state.copy()
        twin[self.continuing] = row_count(self.obs) + np.arange(len(originals))
        time = None if self.time is None else np.append(self.time, self.time[originals])
        # An action may decide what is on offer next, so a twin offers everything.
        everything = np.ones((len(originals), self.n_actions), bool)
        available = None if self.available is None else np.vstack([self.available, everything])
        return replace(self, obs=obs, time=time, is_exogenous=is_exogenous, twin=twin, available=available)


def logged_behaviour(rows: Rows) -> Behaviour:
    """Estimate the conditional choice probabilities, by a logit on a basis that is grown for it."""
    at = slice(None, None, 1 + len(rows.state) // 20_000)
    x, chosen = rows.x(rows.state[at]), np.eye(rows.n_actions)[rows.action[at]]
    basis = Basis.constant(x, np.append(rows.columns.is_text, False), chosen)
    max_terms = min(40, 200 // rows.n_actions, len(x) // 20)
    for _ in range(2):
        basis = basis.grown(x, chosen, None, min(20, max_terms - len(basis)))
    design = basis(x)
    whitener = np.linalg.pinv(np.linalg.qr(design, "r")) * np.sqrt(len(x))
    design = design @ whitener

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design @ flat.reshape(len(basis), -1)
        gradient = design.T @ (softmax(logits, 1) - chosen)
        value = logsumexp(logits, 1).sum() - np.sum(logits * chosen) + 0.05 * flat @ flat
        return value / len(x), (gradient.ravel() + 0.1 * flat) / len(x)

    start = np.zeros(len(basis) * rows.n_actions)
    flat = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 50}).x
    return lambda x: softmax(basis(x) @ (whitener @ flat.reshape(len(basis), -1)), 1)


def exogenous_columns(rows: Rows, behaviour: Behaviour) -> np.ndarray:
    """Find the largest set of columns whose next values depend on nothing but the set's present ones.

    Each column's next value, and the size of its residual, is regressed on the set. The residuals are then
    tested against the residual of the action, alone and times each column, and against the other columns.
    """
    basis, width = rows.basis(), rows.x(slice(1)).shape[1]
    if len(basis.atoms) > 400:
        basis = replace(basis, atoms=basis.atoms[basis.atoms[:, 0] != HINGE])
    kinds, owner = basis.atoms[:, 0], basis.atoms[:, 1].astype(int)
    is_plain = (kinds != HINGE) & (np.arange(len(kinds)) > 0)
    steps = rows.continuing[
        :: 1 + len(rows.continuing) * (len(kinds) + rows.n_actions * is_plain.sum()) // _MAX_TEST_ENTRIES
    ]
    tries = np.bincount(rows.executed[steps])
    if len(steps) < 10 * len(kinds) or (tries[tries > 0] < _MIN_OUTCOMES).any():
        return np.zeros(width, bool)
    x, every = rows.x(rows.state[steps]), np.arange(len(kinds))
    atoms, outcomes = (
        basis.atom_values(x, every),
        basis.atom_values(rows.x(rows.next_state[steps]), every[is_plain]),
    )
    action_errors = (np.eye(rows.n_actions)[rows.executed[steps]] - behaviour(x)).T
    by_action = np.vstack([action_errors, *(each * atoms[is_plain] for each in action_errors[1:])])

    is_exogenous, owners = np.ones(width, bool), owner[is_plain]
    while (tested := is_exogenous[owners]).any():
        inside = is_exogenous[owner] | (every == 0)
        span = orthonormal(atoms[inside])
        errors = residual(outcomes[tested], span)
        errors = np.vstack([errors, residual(np.abs(errors), span)])
        instruments = np.vstack([by_action, residual(atoms[~inside], span)])
        sizes = np.outer(np.linalg.norm(instruments, axis=1) + 1e-6, errors.std(1) + 1e-5)
        chi2 = (instruments @ errors.T / sizes) ** 2
        p = np.minimum(
            chdtrc(1, chi2.max(0)) * len(chi2),
            chdtrc(1, chi2[: len(action_errors)].max(0)) * len(action_errors),
        )
        affected = np.tile(owners[tested], 2)[
            p * np.bincount(owners)[np.tile(owners[tested], 2)] < _SIGNIFICANCE / 4
        ]
        if not affected.size:
            # An effect that is spread thinly over many columns shows only in their sum.
            means = np.linalg.lstsq(errors[: tested.sum()].T, action_errors.T)[0].T @ errors[: tested.sum()]
            explained = (means**2).sum(1) / (action_errors.var(1) + 1e-12)
            if (
                chdtrc(tested.sum(), explained.max()) * len(action_errors) > _SIGNIFICANCE
                or not (errors.std(1) > 1e-5).any()
            ):
                break
            strength = chi2[: len(action_errors), : tested.sum()].max(0)
            affected = owners[tested][strength >= min(2, strength.max())]
        is_exogenous[affected] = False
    return is_exogenous
