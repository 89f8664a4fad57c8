"""Planning on the rows of a log, with no table and no simulator, by least-squares temporal differences.

For each action, regress what follows it on a basis φ: E[f(s′) | s, a] ≈ φ(s)ᵀ G_a⁻¹ Σ φ(s_i) f(s′_i).
A policy's continuation E[V(s′) | s, a] = φ(s)ᵀ w_a then solves the linear system

    w = b + γ M w,

where b regresses the next step's mean reward and entropy under the policy, and M its mean of φ(s′)ᵀ w.

Choices turn on small differences between the actions' regressions, which the noise of exogenous columns such as
prices would swamp. So f(s′) is split into f(t), where the twin t keeps only those columns of s′, and the rest.
All actions share one regression of f(t), on the exogenous terms, and its errors cancel in every difference.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from scipy.linalg import lu_factor, lu_solve, solve_triangular
from scipy.special import entr, logsumexp, softmax

from irlkit.data.spaces import category_ranges, row_count
from irlkit.data.transitions import Transitions
from irlkit.models.reward import Reward
from irlkit.rows.basis import Basis, blocks, times
from irlkit.rows.logs import Rows, logged_behaviour
from irlkit.rows.reward import Continuation

_MAX_TERMS, _MAX_UNKNOWNS, _TERMS_PER_ROUND = 100, 1500, 20

Values = Callable[[np.ndarray], np.ndarray]
"""Maps indices of observations to an (N, width) array."""


class Dynamics:
    """The regression of what follows each action on a basis."""

    def __init__(self, rows: Rows, basis: Basis, discount: float) -> None:
        self.rows, self.basis, self.discount = rows, basis, discount
        some = basis(rows.x(slice(None, None, 1 + row_count(rows.obs) // 50_000)))
        gram = some.T @ some / len(some)
        factor = np.linalg.cholesky(gram + np.diag(np.append(0, 1e-10 * gram.diagonal()[1:] + 1e-12)))
        self._whitener = solve_triangular(factor, np.eye(len(basis)), lower=True).T
        self.phi = rows.tabulated(lambda x: basis(x) @ self._whitener, len(basis))
        """The basis at each observation, made orthonormal. Its first column is still the constant."""
        self._factor = factor
        self._prepare_regressions()

    def without(self, is_left_out: np.ndarray) -> "Dynamics":
        """Return the regressions on the same basis, without the outcomes of some steps."""
        other = copy.copy(self)
        other.rows = replace(self.rows, weight=self.rows.weight * ~is_left_out)
        other._prepare_regressions()
        return other

    def _prepare_regressions(self) -> None:
        rows, basis = self.rows, self.basis
        known = np.flatnonzero(rows.weight)
        by_action = [known[rows.executed[known] == action] for action in range(rows.n_actions)]
        self.tries = np.array([len(each) for each in by_action])
        """How many outcomes of each action the logs show."""
        self.members = [each if len(each) else known for each in by_action]
        """The steps that each action's regression uses. An action with none borrows the others'."""
        self.inverse_grams = np.array(
            [self._inverse_gram(steps, np.eye(len(basis))) for steps in self.members]
        )
        if rows.is_exogenous is not None:
            self.shared_inverse_gram = self._inverse_gram(
                rows.continuing, self._factor[basis.reads_only(rows.is_exogenous)]
            )
            ended = np.array([self._gram(steps[rows.terminated[steps]]) for steps in self.members])
            self.survival = np.eye(len(basis)) - self.inverse_grams @ ended
            """For each action, the regression of φ(s) times the indicator of not terminating."""

    def regress(self, values: Values, width: int) -> np.ndarray:
        """Return the (A · terms, width) coefficients of E[values(s′) | s, a], which is 0 after a termination."""
        moments = np.array(
            [self._moments(steps, self.rows.outcomes(values), width) for steps in self.members]
        )
        coefficients = self.inverse_grams @ moments
        if self.rows.twin is not None:
            coefficients += self.survival @ self.regress_twins(values, width)
        return coefficients.reshape(-1, width)

    def regress_twins(self, values: Values, width: int) -> np.ndarray:
        """Return the (terms, width) coefficients of E[values(t) | s], which all actions share."""
        twin = self.rows.twin
        assert twin is not None
        return self.shared_inverse_gram @ self._moments(
            self.rows.continuing, lambda at: values(twin[at]), width
        )

    def regress_under(self, policy: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Regress π(a′ | s′) · inputs(s′), which has a column for each action and input."""

        def products(states: np.ndarray) -> np.ndarray:
            return (policy[states, :, None] * inputs[states, None]).reshape(len(states), -1)

        return self.regress(products, policy.shape[1] * inputs.shape[1])

    def resolvent(self, policy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the LU factors of I − γ M."""
        transition = self.regress_under(policy, self.phi)
        return lu_factor(np.eye(len(transition)) - self.discount * transition)

    def evaluate(self, policy: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        """Return the coefficients w of a policy's continuation, given its mean reward at each observation."""
        return lu_solve(self.resolvent(policy), self.regress(rewards[:, None].__getitem__, 1))[:, 0]

    def ahead(self, w: np.ndarray) -> np.ndarray:
        """Return γ E[V(s′) | s, a] at each observation, as (S, A)."""
        return times(self.phi, self.discount * w.reshape(-1, len(self.basis)).T)

    def continuation(self, w: np.ndarray) -> Continuation:
        coefficients = self.discount * self._whitener @ w.reshape(-1, len(self.basis)).T
        return Continuation(self.rows.columns, self.basis, coefficients, self.rows.box)

    def influences(self, values: np.ndarray, adjoint: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks of steps, and each one's first-order effect on Σ adjoint · regress(values).

        `adjoint` is (A, terms, K). A step with the residual e moves a regression's coefficients by G⁻¹ φ e.
        """
        rows, column = self.rows, values[:, None].__getitem__
        regressions = [
            (steps, rows.outcomes(column), inverse_gram, each)
            for steps, inverse_gram, each in zip(self.members, self.inverse_grams, adjoint, strict=True)
        ]
        if (twin := rows.twin) is not None:
            shared = times(self.phi, self.regress_twins(column, 1))

            def with_endings(at: np.ndarray) -> np.ndarray:
                return rows.outcomes(column)(at) - rows.terminated[at, None] * shared[rows.state[at]]

            regressions = [(steps, with_endings, *rest) for steps, _, *rest in regressions]  # type: ignore[misc]
            through_survival = np.einsum("aij,aik->jk", self.survival, adjoint)
            regressions.append(
                (rows.continuing, lambda at: column(twin[at]), self.shared_inverse_gram, through_survival)
            )
        for steps, targets, inverse_gram, sensitivity in regressions:
            coefficients = inverse_gram @ self._moments(steps, targets, 1)
            for at in (steps[block] for block in blocks(len(steps))):
                phi = self.phi[rows.state[at]]
                direction = rows.weight[at, None] * (phi @ inverse_gram)
                leverage = np.sum(direction * phi, 1, keepdims=True)
                errors = (targets(at) - phi @ coefficients) / np.sqrt((1 - leverage).clip(0.05))
                yield at, errors * (direction @ sensitivity)

    def grown(self, values: np.ndarray, levels: bool = False) -> "Dynamics":
        """Add terms that help predict the (S, T) `values` of the next observation. Returns `self` if none do.

        Choices need only the differences between actions, unless an action can end the episode. `levels` asks for
        the part that exogenous columns explain in any case.
        """
        rows, known = self.rows, np.flatnonzero(self.rows.weight)
        max_new = min(_MAX_TERMS, _MAX_UNKNOWNS // rows.n_actions, len(known) // 10) - len(self.basis)
        if max_new < 1 or not self.discount:
            return self
        targets = rows.outcomes(values.__getitem__)(known)
        if rows.twin is not None and (levels or rows.terminated.any()):
            targets = np.hstack([targets, values[rows.next_state[known]] * ~rows.terminated[known, None]])
        max_new = min(max_new, _TERMS_PER_ROUND + values.shape[1] - 1)
        basis = self.basis.grown(rows.x(rows.state[known]), targets, rows.executed[known], max_new)
        return self if len(basis) == len(self.basis) else Dynamics(rows, basis, self.discount)

    def fitted_to(self, values: np.ndarray, held_out: tuple[Rows, np.ndarray] | None = None) -> "Dynamics":
        """Grow the basis for the (S,) `values`, unless that raises the error on held-out rows and their values."""
        grown = self.grown(values[:, None])
        if grown is self or held_out is None:
            return grown
        return min((grown, self), key=lambda each: each._prediction_error(values, *held_out))

    def _prediction_error(self, values: np.ndarray, rows: Rows, held_out_values: np.ndarray) -> float:
        """Return the squared error of the actions' own regressions on other rows."""
        outcomes, steps = self.rows.outcomes(values[:, None].__getitem__), np.arange(len(rows.state))
        coefficients = self.inverse_grams @ np.array(
            [self._moments(each, outcomes, 1) for each in self.members]
        )
        predicted = self.continuation(coefficients)(rows.obs, rows.time)[rows.state, rows.executed]
        return (
            rows.weight
            @ (self.discount * rows.outcomes(held_out_values[:, None].__getitem__)(steps)[:, 0] - predicted)
            ** 2
        )

    def _moments(self, steps: np.ndarray, targets: Values, width: int) -> np.ndarray:
        """Return Σ φ(s) targetsᵀ over these steps."""
        total = np.zeros((len(self.basis), width))
        for at in (steps[block] for block in blocks(len(steps), 1 + 2**19 // width)):
            total += (self.phi[self.rows.state[at]] * self.rows.weight[at, None]).T @ targets(at)
        return total

    def _gram(self, steps: np.ndarray) -> np.ndarray:
        return self._moments(steps, lambda at: self.phi[self.rows.state[at]], len(self.basis))

    def _inverse_gram(self, steps: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """Invert Σ φ φᵀ within the span of `terms`, the first of which is the constant.

        Directions that these steps hardly support are left out, and a rare action gets only the first few terms.
        """
        gram = self._gram(steps)
        if not len(steps):
            return gram
        # The constant is kept exact, since values near 1 / (1 − γ) would magnify any shrinkage.
        centred = np.linalg.qr(terms[: 1 + len(steps) // 5].T).Q.T[1:]
        centred[:, 0] -= centred @ gram[0] / gram[0, 0]
        support, directions = np.linalg.eigh(centred @ gram @ centred.T)
        kept = centred.T @ directions[:, support > 0.5] / np.sqrt(support[support > 0.5])
        inverse = kept @ kept.T
        inverse[0, 0] += 1 / gram[0, 0]
        return inverse


def entropy(policy: np.ndarray) -> np.ndarray:
    return entr(policy).sum(1)


def has_settled(policy: np.ndarray, previous: np.ndarray) -> bool:
    """Whether policy iteration can stop. Its next step would change the policy by about the square of this one."""
    return bool(np.abs(policy - previous).sum() < 2e-3 * np.sum(policy * (1 - policy)) + 1e-6)


class LoggedDynamics:
    """Plans for any reward from demonstrations alone."""

    def __init__(
        self,
        transitions: Transitions,
        discount: float,
        horizon: int | None = None,
        sampling_weight: np.ndarray | None = None,
    ) -> None:
        rows = Rows.of(transitions, horizon, sampling_weight)
        if sampling_weight is not None:  # What the basis leaves out is then averaged over the population.
            rows = replace(rows, weight=rows.weight * sampling_weight)
        behaviour = logged_behaviour(rows)
        self.rows, self.discount = rows.with_twins(behaviour), discount
        self._logged = self.rows.logged_policy(behaviour)

    def offering(self, is_kept: np.ndarray) -> "LoggedDynamics":
        """Return the same dynamics with only these of the actions on offer."""
        other = copy.copy(self)
        other.rows = self.rows.offering(is_kept)
        other._logged = softmax(other.rows.restricted(np.log(self._logged + 1e-30)), 1)
        return other

    def plan(self, reward: Reward) -> tuple[Continuation, bool]:
        """Return the soft-optimal policy's continuation, and whether policy iteration converged."""
        dynamics, w, converged = self.solve(self._rewards(reward))
        return dynamics.continuation(w), converged

    def solve(self, rewards: np.ndarray) -> tuple[Dynamics, np.ndarray, bool]:
        """Plan for (S, A) rewards. Return the regression, the continuation's coefficients, and whether they settled."""
        basis = self.rows.value_basis(np.hstack([rewards, np.log(self._logged + 1e-9)]))
        dynamics = Dynamics(self.rows, basis, self.discount)
        dynamics = dynamics.fitted_to((self._logged * rewards).sum(1) + entropy(self._logged))
        for _ in range(5):
            w, converged = self._iterate(dynamics, rewards)
            previous, values = dynamics, logsumexp(self.rows.restricted(rewards + dynamics.ahead(w)), 1)
            if (dynamics := dynamics.fitted_to(values)) is previous:
                break
        return previous, w, converged

    def q_values(self, reward: Reward) -> np.ndarray:
        """Return the (N, A) soft action values at each transition."""
        rows = self.rows
        return (self._rewards(reward) + self.plan(reward)[0](rows.obs, rows.time))[rows.state]

    def _iterate(self, dynamics: Dynamics, rewards: np.ndarray) -> tuple[np.ndarray, bool]:
        """Run soft policy iteration from the logged behaviour.

        Far from that behaviour the regressions extrapolate, and may not settle. The first step is returned then.
        """
        policy, steps = self._logged, []
        for _ in range(15):
            steps.append(dynamics.evaluate(policy, (policy * rewards).sum(1) + entropy(policy)))
            previous, policy = policy, softmax(self.rows.restricted(rewards + dynamics.ahead(steps[-1])), 1)
            if has_settled(policy, previous):
                return steps[-1], True
        return steps[0], False

    def _rewards(self, reward: Reward) -> np.ndarray:
        """Return the (S, A) rewards. One that reads the next observation is given the present one."""
        obs, (start, _) = self.rows.obs, category_ranges(self.rows.columns.schema.action_space)
        actions = (np.full(row_count(obs), start[0] + action) for action in range(self.rows.n_actions))
        return np.column_stack([reward.evaluate(obs, {"": each}, obs) for each in actions])
