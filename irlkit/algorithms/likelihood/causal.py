"""Maximum causal entropy (Ziebart, 2010): log π(a | s) = Q(s, a) − V(s), with soft values.

With G = ∂V/∂θ, the expected discounted features under π, a choice has the score

    ψ(s, a) = φ(s, a) + γ E[G(s′)] − G(s).

The gradient Σ N(s, a) ψ(s, a) is the demonstrated features less Σ d(s) π(a | s) φ(s, a), where d is the
visits of the policy when it is set down wherever the demonstrations arrive unexplained:

    d = (I − γ P_πᵀ)⁻¹ (N(s) − γ Σ N(s₋, a₋) P(s | s₋, a₋)).

The Hessian is −Σ d(s) π(a | s) ψ ψᵀ. None of this asks how or when episodes end.
"""

from functools import cached_property

import numpy as np

from irlkit.algorithms.likelihood.choices import ChoiceModel, Choices, Derivatives
from irlkit.envs.mdp import TabularMDP
from irlkit.models.features import Features, dense
from irlkit.tabular.index import TabularIndex
from irlkit.tabular.planning import Plan, backward_induction, policy_iteration
from irlkit.tabular.policy import TabularPolicy
from irlkit.tabular.resolvent import Resolvent

_NUMBERS_AT_ONCE = 2**20


class Discounted(ChoiceModel):
    """An infinite horizon. Each solve starts from the one before."""

    def __init__(self, mdp: TabularMDP, discount: float) -> None:
        self.mdp, self.discount = mdp, discount
        self._values: np.ndarray | None = None
        self.resolvent: Resolvent | None = None

    def solve(self, reward: np.ndarray) -> "DiscountedSolution | None":
        plan = policy_iteration(
            self.mdp, reward, self.discount, soft=True, start=self._values, nearby=self.resolvent
        )
        if not plan.converged:
            return None
        self._values = plan.values
        return DiscountedSolution(self, plan)


class DiscountedSolution:
    def __init__(self, model: Discounted, plan: Plan) -> None:
        self._model, self._mdp, self._discount, self.plan = model, model.mdp, model.discount, plan

    def policy(self, index: TabularIndex) -> TabularPolicy:
        return TabularPolicy(index, self.plan.policy)

    def log_probabilities(self, choices: Choices) -> np.ndarray:
        return self.plan.q[choices.state, choices.action] - self.plan.values[choices.state]

    def gradient(self, choices: Choices) -> np.ndarray:
        counts = _pair_counts(self._mdp, choices)
        return counts - self._visits(counts)[:, None] * self.plan.policy

    def derivatives(self, choices: Choices, features: Features) -> Derivatives:
        policy, counts = self.plan.policy, _pair_counts(self._mdp, choices)
        ahead = np.ascontiguousarray(self._resolvent.values(features.under(policy)))
        step = _Step(self._mdp, features, self._discount, policy, ahead, ahead)
        scores = step.scores(choices.state, choices.action)
        return Derivatives(scores, step.spread(self._visits(counts)), step.spread(counts.sum(1)))

    @cached_property
    def _resolvent(self) -> Resolvent:
        self._model.resolvent = None  # Frees the old factors first.
        self._model.resolvent = Resolvent(self._mdp, self.plan.policy, self._discount)
        return self._model.resolvent

    def _visits(self, counts: np.ndarray) -> np.ndarray:
        return self._resolvent.visits(counts.sum(1) - self._discount * self._mdp.inflow(counts))


class FiniteHorizon(ChoiceModel):
    """The expert knows how many steps are left. The context of a choice is its time."""

    def __init__(self, mdp: TabularMDP, discount: float, horizon: int) -> None:
        self.mdp, self.discount, self.horizon = mdp, discount, horizon

    def solve(self, reward: np.ndarray) -> "FiniteSolution":
        return FiniteSolution(
            self, backward_induction(self.mdp, reward, self.horizon, self.discount, soft=True)
        )


class FiniteSolution:
    def __init__(self, model: FiniteHorizon, plan: Plan) -> None:
        self._mdp, self._discount, self.plan = model.mdp, model.discount, plan

    def policy(self, index: TabularIndex) -> TabularPolicy:
        return TabularPolicy(index, self.plan.policy)

    def log_probabilities(self, choices: Choices) -> np.ndarray:
        time, state = choices.context, choices.state
        return self.plan.q[time, state, choices.action] - self.plan.values[time, state]

    def gradient(self, choices: Choices) -> np.ndarray:
        counts, visits = self._forward(choices)
        at_the_end = (visits[-1] * self._mdp.is_terminal)[:, None] / self._mdp.n_actions
        return counts.sum(0) - np.einsum("ts,tsa->sa", visits[:-1], self.plan.policy) - at_the_end

    def derivatives(self, choices: Choices, features: Features) -> Derivatives:
        mdp, (counts, visits), size = self._mdp, self._forward(choices), len(features)
        scores, curvature, information = (
            np.empty((len(choices.state), size)),
            np.zeros((size, size)),
            np.zeros((size, size)),
        )
        later = features.under(mdp.uniform_policy) * mdp.is_terminal[:, None]
        for t, policy in reversed(list(enumerate(self.plan.policy))):
            now = features.under(policy) + self._discount * np.einsum(
                "sa,sak->sk", policy, mdp.expected_next(later)
            )
            step, at_t = _Step(mdp, features, self._discount, policy, now, later), choices.context == t
            scores[at_t] = step.scores(choices.state[at_t], choices.action[at_t])
            curvature += step.spread(visits[t])
            information += step.spread(counts[t].sum(1))
            later = now
        return Derivatives(scores, curvature, information)

    def _forward(self, choices: Choices) -> tuple[np.ndarray, np.ndarray]:
        """N and d at each time."""
        counts = np.zeros(self.plan.q.shape)
        counts[choices.context, choices.state, choices.action] = choices.counts
        visits = np.vstack([counts.sum(2), np.zeros(self._mdp.n_states)])
        for t, policy in enumerate(self.plan.policy):
            visits[t + 1] += self._discount * self._mdp.inflow(visits[t][:, None] * policy - counts[t])
        return counts, visits


class _Step:
    """The scores ψ, from G at this step and at the next."""

    def __init__(
        self,
        mdp: TabularMDP,
        features: Features,
        discount: float,
        policy: np.ndarray,
        now: np.ndarray,
        later: np.ndarray,
    ) -> None:
        self._mdp, self._features, self._policy, self._now, self._later = (
            mdp,
            features,
            policy,
            now,
            discount * later,
        )

    def scores(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        ahead = self._mdp.outcomes(states, actions) @ self._later
        return dense(self._features.of_pairs(states, actions)) + ahead - self._now[states]

    def spread(self, visits: np.ndarray) -> np.ndarray:
        """Σ visits(s) π(a | s) ψ ψᵀ, a block of states at a time."""
        actions, size = self._mdp.n_actions, len(self._features)
        states, total = np.flatnonzero(visits * ~self._mdp.is_terminal), np.zeros((size, size))
        for block in np.array_split(states, 1 + len(states) * actions * size // _NUMBERS_AT_ONCE):
            scores = self.scores(np.repeat(block, actions), np.tile(np.arange(actions), len(block)))
            total += scores.T @ ((visits[block, None] * self._policy[block]).reshape(-1, 1) * scores)
        return total


def _pair_counts(mdp: TabularMDP, choices: Choices) -> np.ndarray:
    counts = np.zeros(mdp.available.shape)
    counts[choices.state, choices.action] = choices.counts
    return counts
