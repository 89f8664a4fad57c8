"""A linear reward from the rows of a log: conditional choice probabilities with temporal differences.

Given choice probabilities π (Hotz and Miller, 1993), the action values are linear in the weights:

    Q(s, a) = h(s, a) · θ + g(s, a),   h = z + γ E[h(s′, a′)],   g = γ E[−log π(a′ | s′) + g(s′, a′)].

h and g come from temporal differences (Adusumilli and Eckardt, 2025), and θ from a logit. Putting that
logit back in as π and repeating is the nested pseudo-likelihood of Aguirregabiria and Mira (2002).
An error in π has no first-order effect on Q, so the intervals need a correction only for the regressions.

This file has the pseudo-likelihood, and on_rows.py the loop.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.linalg import lu_solve
from scipy.special import log_softmax, logsumexp

from irlkit.algorithms.likelihood.causal import ChoiceModel, Choices, Derivatives
from irlkit.algorithms.likelihood.estimation import Linear, Optimum
from irlkit.algorithms.likelihood.weighting import split_fixed
from irlkit.models.features import Features
from irlkit.rows.basis import blocks, times
from irlkit.rows.dynamics import Dynamics, entropy
from irlkit.rows.features import RowFeatures
from irlkit.rows.logs import Rows
from irlkit.rows.reward import Continuation
from irlkit.tabular.estimate import clusters
from irlkit.tabular.moves import UNKNOWN_VALUE

_NUMBERS_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False, kw_only=True)
class Regressors(Features):
    """h(s, a) = [x(s), φ(s)] · loadings[:, a], kept as factors since it can be far larger. `matrix` holds x."""

    phi: np.ndarray = field(repr=False)
    loadings: np.ndarray

    @property
    def suits_newton(self) -> bool:
        return True

    def scaled(self, scale: np.ndarray | None = None) -> Features:
        scaled = replace(self, loadings=self.loadings / self.scale, units=np.ones(len(self)))
        if len(self.phi) * self.loadings[0].size > 16 * _NUMBERS_AT_ONCE:
            return scaled
        matrix = scaled.of_states(slice(None)).reshape(len(self.phi) * self.n_actions, len(self))
        return Features(matrix, self.names, self.n_actions, per_action=True, units=scaled.units)

    def subset(self, indices: np.ndarray) -> "Regressors":
        names = [self.names[k] for k in indices]
        return replace(self, names=names, loadings=self.loadings[..., indices], units=self.scale[indices])

    def reward(self, weights: np.ndarray) -> np.ndarray:
        return self._times(slice(None), self.loadings @ weights)

    def totals(self, pairs: np.ndarray) -> np.ndarray:
        sums = sum(np.hstack([self.matrix[at], self.phi[at]]).T @ pairs[at] for at in blocks(len(pairs)))
        return np.tensordot(sums, self.loadings, 2)

    def of_states(self, states: np.ndarray | slice) -> np.ndarray:
        return self._times(states, self.loadings)

    def _times(self, states: np.ndarray | slice, loadings: np.ndarray) -> np.ndarray:
        now, future = np.split(loadings, [self.matrix.shape[1]])
        return times(self.matrix[states], now) + times(self.phi[states], future)


@dataclass(frozen=True, eq=False)
class LogitSolution:
    log_policy: np.ndarray

    @cached_property
    def policy(self) -> np.ndarray:
        return np.exp(self.log_policy)

    def log_probabilities(self, choices: Choices) -> np.ndarray:
        return self.log_policy[choices.state, choices.action]

    def gradient(self, choices: Choices) -> np.ndarray:
        counts = choices.table(self.policy.shape)
        return counts - counts.sum(1, keepdims=True) * self.policy

    def derivatives(self, choices: Choices, features: Features) -> Derivatives:
        def scores(block: slice) -> np.ndarray:
            psi = self.centred(features, choices.state[block])
            return psi[np.arange(len(psi)), choices.action[block]]

        information = np.zeros((len(features),) * 2)
        for block in self.blocks(len(choices.state), features):
            states = choices.state[block]
            psi = (
                self.centred(features, states)
                * np.sqrt(choices.counts[block, None] * self.policy[states])[..., None]
            )
            psi = psi.reshape(len(states) * features.n_actions, len(features))
            information += psi.T @ psi
        return Derivatives(features.totals(self.gradient(choices)), scores, information, information)

    def centred(self, features: Features, states: np.ndarray) -> np.ndarray:
        """Return the scores ψ = h − Σ π h of every action, as (N, A, K)."""
        h = features.of_states(states)
        return h - self.policy[states, None] @ h

    def blocks(self, count: int, features: Features) -> Iterator[slice]:
        return blocks(count, 1 + _NUMBERS_AT_ONCE // (features.n_actions * (1 + len(features))))


@dataclass(frozen=True, eq=False)
class Sample:
    """Some rows, with their choices and the inputs of their features."""

    rows: Rows
    inputs: np.ndarray
    logged: np.ndarray
    """The logged behaviour's (S, A) probabilities."""

    @cached_property
    def choices(self) -> Choices:
        rows = self.rows
        return Choices.tally(
            np.zeros_like(rows.state), rows.state, rows.action, rows.episode, rows.sampling_weight
        )

    def take(self, steps: np.ndarray) -> "Sample":
        rows, states = self.rows.take(steps)
        return Sample(rows, self.inputs[states], self.logged[states])

    def first_dynamics(self, discount: float) -> Dynamics:
        """Start from a basis that may use the linear indices behind the features and the behaviour."""
        log_odds = np.log(self.logged + 1e-9) - np.log(self.logged + 1e-9).mean(1, keepdims=True)
        start = self.rows.value_basis if discount else self.rows.basis
        return Dynamics(self.rows, start(np.hstack([self.inputs, log_odds])), discount)

    def q_values(self, loadings: np.ndarray, continuation: Continuation) -> np.ndarray:
        """Return Q at each observation, for the reward with these (inputs, A) loadings."""
        return self.rows.restricted(
            times(self.inputs, loadings) + continuation(self.rows.obs, self.rows.time)
        )


class PseudoLikelihood(ChoiceModel):
    """The logit whose action values are those of following `policy` from the next step on."""

    def __init__(
        self,
        dynamics: Dynamics,
        policy: np.ndarray,
        inputs: np.ndarray,
        features: RowFeatures,
        fixed: Mapping[str, float],
    ) -> None:
        self.dynamics, self.features = dynamics, features
        actions, entropies = policy.shape[1], entropy(policy)[:, None]
        mean_features = dynamics.regress_under(policy, inputs) @ features.loadings.swapaxes(0, 1).reshape(
            -1, len(features)
        )
        self._resolvent = dynamics.resolvent(policy)
        self._h = lu_solve(self._resolvent, mean_features)
        self._g = lu_solve(self._resolvent, dynamics.regress(entropies.__getitem__, 1))[:, 0]
        future = dynamics.discount * self._h.reshape(actions, len(dynamics.basis), -1).swapaxes(0, 1)
        loadings = np.concatenate([features.loadings, future])
        # What all actions share alters no choice, and near a discount of 1 it would drown the rest in rounding.
        regressors = Regressors(
            inputs,
            features.names,
            actions,
            True,
            features.scale,
            phi=dynamics.phi,
            loadings=loadings - loadings[:, :1],
        )
        self._inputs = inputs
        self._free, self._fixed = split_fixed(features.names, fixed)
        self.regressors = regressors.subset(self._free)
        self._offset = dynamics.rows.restricted(dynamics.ahead(self._g) + regressors.reward(self._fixed))

    def weights(self, parameters: np.ndarray) -> np.ndarray:
        """Return every feature's weight, given those of the scaled regressors."""
        weights = self._fixed.copy()
        weights[self._free] = parameters / self.regressors.scale
        return weights

    def solve(self, reward: np.ndarray) -> LogitSolution:
        return LogitSolution(log_softmax(reward + self._offset, 1))

    def continuation(self, weights: np.ndarray) -> Continuation:
        return self.dynamics.continuation(self._h @ weights + self._g)

    def values(self, weights: np.ndarray) -> np.ndarray:
        continuation = self.dynamics.ahead(self._h @ weights + self._g)
        rewards = times(self._inputs, self.features.loadings @ weights)
        return logsumexp(self.dynamics.rows.restricted(rewards + continuation), 1)

    def dynamics_covariance(self, optimum: Optimum, weights: np.ndarray) -> np.ndarray | None:
        """Return the covariance that the regressions add to the gradient, from each step's influence on it.

        A change δ in the regressions moves w by (I − γM)⁻¹ δ, and the gradient by −γ uᵀ times that, where
        u = Σ φ(s) π(a | s) ψ(s, a).
        """
        if not self.dynamics.discount or not len(self._free):
            return None
        dynamics, rows = self.dynamics, self.dynamics.rows
        assert isinstance(optimum.family, Linear)
        solution, scaled = optimum.solution, optimum.family.scaled
        assert isinstance(solution, LogitSolution)
        u = np.zeros((rows.n_actions, len(dynamics.basis), len(scaled)))
        for states in (rows.state[block] for block in solution.blocks(len(rows.state), scaled)):
            weighted = solution.policy[states, :, None] * solution.centred(scaled, states)
            u += dynamics.discount * np.tensordot(dynamics.phi[states].T, weighted, 1).swapaxes(0, 1)
        adjoint = lu_solve(self._resolvent, u.reshape(-1, len(scaled)), trans=1).reshape(u.shape)
        cluster = clusters(rows.episode)
        totals = np.zeros((cluster.max() + 1, len(scaled)))
        for steps, influence in dynamics.influences(self.values(weights), adjoint):
            np.add.at(totals, cluster[steps], influence)
        # One more outcome of an action could have any value, which matters if the logs show few or none.
        unknown = u[:, 0] * (UNKNOWN_VALUE / (1 + dynamics.tries))[:, None]
        return totals.T @ totals + unknown.T @ unknown
