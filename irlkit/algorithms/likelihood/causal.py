"""Maximum causal entropy (Ziebart, 2010): log π(a | s) = Q(s, a) − V(s), with soft values

    Q(s, a) = r(s, a) + γ E[V(s′)],   V(s) = log Σₐ exp Q(s, a).

Solving for them is the paper's backward pass, and finding the visits d below is its forward pass.
With G = ∂V/∂θ, the expected discounted features under π, a choice has the score

    ψ(s, a) = φ(s, a) + γ E[G(s′)] − G(s).

The gradient Σ N(s, a) ψ(s, a) is the demonstrated features less Σ d(s) π(a | s) φ(s, a), where d is the
discounted visits of the policy, started from the demonstrated visits less those that earlier choices predict:

    d = (I − γ P_πᵀ)⁻¹ (N(s) − γ Σ N(s₋, a₋) P(s | s₋, a₋)).

The Hessian is −Σ d(s) π(a | s) ψ ψᵀ. None of this depends on how or when episodes end.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np
from scipy import sparse

from irlkit.data.transitions import held_out_count
from irlkit.envs.mdp import TabularMDP
from irlkit.models.features import Features, dense
from irlkit.models.policy import Policy
from irlkit.tabular.index import TabularIndex
from irlkit.tabular.planning import Plan, backward_induction, policy_iteration
from irlkit.tabular.policy import TabularPolicy
from irlkit.tabular.resolvent import Resolvent

_NUMBERS_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False)
class Choices:
    """Counts of each distinct (context, state, action), so that the cost does not grow with the steps."""

    context: np.ndarray
    """What else the policy depends on: the time, the destination, or nothing."""
    state: np.ndarray
    action: np.ndarray
    by_episode: sparse.csr_array
    """How often each episode made each choice."""

    @classmethod
    def tally(
        cls,
        context: np.ndarray,
        state: np.ndarray,
        action: np.ndarray,
        episode: np.ndarray,
        weights: np.ndarray | None = None,
    ) -> Self:
        """Count the steps, each once or by its sampling weight."""
        shape = tuple(int(each.max()) + 1 for each in (context, state, action))
        keys, column = np.unique(np.ravel_multi_index((context, state, action), shape), return_inverse=True)
        context, state, action = np.unravel_index(keys, shape)
        row = np.unique(episode, return_inverse=True)[1]
        weights = np.ones(len(row)) if weights is None else weights
        return cls(context, state, action, sparse.csr_array((weights, (row, column))))

    @cached_property
    def counts(self) -> np.ndarray:
        return self.by_episode.sum(0)

    @property
    def episodes(self) -> int:
        return self.by_episode.shape[0]

    def table(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return the counts N(s, a), summed over the contexts."""
        counts = np.zeros(shape)
        np.add.at(counts, (self.state, self.action), self.counts)
        return counts

    def split(self, share: float, rng: np.random.Generator) -> tuple[Self, Self]:
        """Split by episode into a training set, and a held-out set with about `share` of them."""
        held_out = rng.permutation(self.episodes) < held_out_count(share, self.episodes)
        rows = self.by_episode
        return replace(self, by_episode=rows[~held_out]), replace(self, by_episode=rows[held_out])


@dataclass(frozen=True, eq=False)
class Derivatives:
    """Derivatives of the log-likelihood with respect to the weights of a linear reward."""

    gradient: np.ndarray
    scores: Callable[[slice], np.ndarray]
    """Gives the gradient of log π for some of the choices, with shape (choices, K)."""
    curvature: np.ndarray
    """Minus the Hessian of the log-likelihood."""
    information: np.ndarray
    """The Fisher information in the visited states. The data cannot identify its null space."""


class Solution(Protocol):
    """The policy for one reward."""

    def log_probabilities(self, choices: Choices) -> np.ndarray: ...

    def gradient(self, choices: Choices) -> np.ndarray:
        """Return ∂ log-likelihood / ∂r as (S, A): the demonstrated visits less the expected ones."""

    def derivatives(self, choices: Choices, features: Features) -> Derivatives: ...


class TabularSolution(Solution, Protocol):
    def policy(self, index: TabularIndex) -> Policy: ...

    def sensitivities(self, choices: Choices, features: Features) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return pairs of λ and V, such that a change δP alters the gradient by −Σ λ(s, a) (δP V)(s, a)."""


class ChoiceModel(Protocol):
    def accepts(self, reward: np.ndarray) -> bool:
        """Whether the values are finite under this reward."""
        return True

    def solve(self, reward: np.ndarray) -> Solution | None:
        """Plan for a reward. Returns None if its values do not converge."""


@dataclass(frozen=True, eq=False)
class WithKnownReward(ChoiceModel):
    """A model in which part of the reward is known, as that of features with fixed weights is."""

    model: ChoiceModel
    known: np.ndarray

    def accepts(self, reward: np.ndarray) -> bool:
        return self.model.accepts(reward + self.known)

    def solve(self, reward: np.ndarray) -> Solution | None:
        return self.model.solve(reward + self.known)


def log_likelihood(solution: Solution, choices: Choices) -> float:
    return float(choices.counts @ solution.log_probabilities(choices))


class Discounted(ChoiceModel):
    """The soft-optimal policy over an infinite horizon. Each solve starts from the previous one's values."""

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
        return TabularPolicy(index, self.plan.policy, is_soft=True)

    def log_probabilities(self, choices: Choices) -> np.ndarray:
        return self.plan.q[choices.state, choices.action] - self.plan.values[choices.state]

    def gradient(self, choices: Choices) -> np.ndarray:
        counts = choices.table(self.plan.policy.shape)
        return counts - self._visits(counts)[:, None] * self.plan.policy

    def derivatives(self, choices: Choices, features: Features) -> Derivatives:
        step, counts = self._scores(features), choices.table(self.plan.policy.shape)
        scores = step.scores(choices.state, choices.action)
        return Derivatives(
            choices.counts @ scores,
            scores.__getitem__,
            step.second_moment(self._visits(counts)),
            step.second_moment(counts.sum(1)),
        )

    def sensitivities(self, choices: Choices, features: Features) -> list[tuple[np.ndarray, np.ndarray]]:
        direct = self._scores(features).weighted(choices.table(self.plan.policy.shape).sum(1))
        downstream = self._resolvent.visits(self._discount * self._mdp.inflow(direct))
        return [
            (self._discount * (direct + self.plan.policy[..., None] * downstream[:, None]), self.plan.values)
        ]

    def _scores(self, features: Features) -> "_Scores":
        feature_expectations = np.ascontiguousarray(self._resolvent.values(features.under(self.plan.policy)))
        return _Scores(
            self._mdp, features, self.plan.policy, feature_expectations, self._discount * feature_expectations
        )

    @cached_property
    def _resolvent(self) -> Resolvent:
        model, policy = self._model, self.plan.policy
        if model.resolvent is None or np.abs(model.resolvent.policy - policy).max() > 1e-12:
            model.resolvent = None  # Frees the old factors first.
            model.resolvent = Resolvent(self._mdp, policy, self._discount)
        return model.resolvent

    def _visits(self, counts: np.ndarray) -> np.ndarray:
        """Return d, the expected visits to each state, from the demonstrated (S, A) counts N."""
        return self._resolvent.visits(counts.sum(1) - self._discount * self._mdp.inflow(counts))


class FiniteHorizon(ChoiceModel):
    """The soft-optimal policy of an expert who knows how many steps are left. A choice's context is its time."""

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
        return TabularPolicy(index, self.plan.policy, is_soft=True)

    def log_probabilities(self, choices: Choices) -> np.ndarray:
        time, state = choices.context, choices.state
        return self.plan.q[time, state, choices.action] - self.plan.values[time, state]

    def gradient(self, choices: Choices) -> np.ndarray:
        counts, visits = self._forward(choices)
        at_the_end = (visits[-1] * self._mdp.is_terminal)[:, None] / self._mdp.n_actions
        return counts.sum(0) - np.einsum("ts,tsa->sa", visits[:-1], self.plan.policy) - at_the_end

    def derivatives(self, choices: Choices, features: Features) -> Derivatives:
        counts, visits = self._forward(choices)
        scores = np.empty((len(choices.state), len(features)))
        curvature, information = np.zeros((2, len(features), len(features)))
        for t, step in self._backward(features):
            at_t = choices.context == t
            scores[at_t] = step.scores(choices.state[at_t], choices.action[at_t])
            curvature += step.second_moment(visits[t])
            information += step.second_moment(counts[t].sum(1))
        return Derivatives(choices.counts @ scores, scores.__getitem__, curvature, information)

    def sensitivities(self, choices: Choices, features: Features) -> list[tuple[np.ndarray, np.ndarray]]:
        counts = self._forward(choices)[0]
        downstream = np.zeros((self._mdp.n_states, len(features)))
        pairs = []
        next_values = [*self.plan.values[1:], self.plan.values[0] * self._mdp.is_terminal]
        for t, step in reversed(list(self._backward(features))):
            sensitivity = self._discount * (
                step.weighted(counts[t].sum(1)) + step.policy[..., None] * downstream[:, None]
            )
            pairs.append((sensitivity, next_values[t]))
            downstream = self._mdp.inflow(sensitivity)
        return pairs

    def _backward(self, features: Features) -> Iterator[tuple[int, "_Scores"]]:
        """Yield each time's scores, from the last to the first."""
        mdp = self._mdp
        next_expectations = features.under(mdp.uniform_policy) * mdp.is_terminal[:, None]
        for t, policy in reversed(list(enumerate(self.plan.policy))):
            future = np.einsum("sa,sak->sk", policy, mdp.expected_next(next_expectations))
            expectations = features.under(policy) + self._discount * future
            yield t, _Scores(mdp, features, policy, expectations, self._discount * next_expectations)
            next_expectations = expectations

    def _forward(self, choices: Choices) -> tuple[np.ndarray, np.ndarray]:
        """Return the counts N and the visits d at each time."""
        counts = np.zeros(self.plan.q.shape)
        counts[choices.context, choices.state, choices.action] = choices.counts
        visits = np.vstack([counts.sum(2), np.zeros(self._mdp.n_states)])
        for t, policy in enumerate(self.plan.policy):
            visits[t + 1] += self._discount * self._mdp.inflow(visits[t][:, None] * policy - counts[t])
        return counts, visits


@dataclass(frozen=True, eq=False)
class _Scores:
    """The scores ψ of one time step."""

    mdp: TabularMDP
    features: Features
    policy: np.ndarray
    expectations: np.ndarray
    """G, the (S, K) feature expectations from this step on."""
    next_expectations: np.ndarray
    """γ G of the next step."""

    def scores(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        future = self.mdp.outcomes(states, actions) @ self.next_expectations
        return dense(self.features.of_pairs(states, actions)) + future - self.expectations[states]

    def of_states(self, states: np.ndarray) -> np.ndarray:
        """Return the scores of every action in these states, as (N, A, K)."""
        actions = self.mdp.n_actions
        outcomes = self.mdp.outcomes(np.repeat(states, actions), np.tile(np.arange(actions), len(states)))
        scores = (outcomes @ self.next_expectations).reshape(len(states), actions, len(self.features))
        scores += self.features.of_states(states)
        scores -= self.expectations[states, None]
        return scores

    def weighted(self, visits: np.ndarray) -> np.ndarray:
        """Return visits(s) π(a | s) ψ(s, a), with shape (S, A, K)."""
        return (visits[:, None] * self.policy)[..., None] * self.of_states(np.arange(len(visits)))

    def second_moment(self, visits: np.ndarray) -> np.ndarray:
        """Return Σ visits(s) π(a | s) ψ ψᵀ, computed a block of states at a time."""
        actions, size = self.mdp.n_actions, len(self.features)
        states, total = np.flatnonzero(visits * ~self.mdp.is_terminal), np.zeros((size, size))
        for block in np.array_split(states, 1 + len(states) * actions * size // _NUMBERS_AT_ONCE):
            scores = self.of_states(block).reshape(len(block) * actions, size)
            total += scores.T @ ((visits[block, None] * self.policy[block]).reshape(-1, 1) * scores)
        return total
