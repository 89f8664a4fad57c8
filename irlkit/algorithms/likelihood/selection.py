"""Choose the simplest reward that explains the choices: a few of many candidate features, or all of them.

A set of k features among K is scored by its evidence, in Laplace's approximation, less log C(K, k) for having
been picked. Sets are searched by adding the features with the best score tests, and dropping the weakest.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy import sparse

from irlkit.algorithms.likelihood.causal import Choices, Solution, log_likelihood
from irlkit.algorithms.likelihood.estimation import Estimator, Linear, Neural, Optimum
from irlkit.models.features import Features

MAX_SELECTED = 40
_MAX_LOSS = 15.0
"""A feature that adds more than this to the score is kept, however uncertain its weight."""

_POOL = 150
"""Only this many candidates, those with the largest gradients, get a score test in each round."""


@dataclass(frozen=True, eq=False)
class Selection:
    indices: np.ndarray
    optimum: Optimum
    score: float


@dataclass(frozen=True, eq=False)
class Selector:
    estimator: Estimator
    candidates: Features
    """Their `scale` says how large a weight each is expected to need."""
    l2: float | None
    """The user's penalty, if any."""
    dynamics_covariance: Callable[[Selection, Choices], np.ndarray | None]
    """Gives the covariance that estimated dynamics add to a selection's gradient."""
    kept: tuple[int, ...] = ()
    """Features that are in every set."""
    goals: tuple[int, ...] = ()
    """Features that may explain everything alone, but only with a weight too large for a score test to see."""

    def select(
        self,
        dense: Optimum,
        choices: Choices,
        held_out: Choices | None = None,
        earlier: Selection | None = None,
    ) -> Selection | None:
        """Select a few features, or return None if the `dense` fit explains the choices better.

        Args:
            dense: A fit on the first of the candidates, or all of them.
            choices: What it was fitted to.
            held_out: Decides between the two where the dense fit is too large to have an evidence.
            earlier: The selection on fewer episodes, to start from. It also decides if nothing else can.
        """
        independent, dense_evidence = independent_counts(choices, dense.solution), -np.inf
        if dense.family.suits_newton:
            start = dense.parameters * bool(dense.l2)
            dense_evidence = log_evidence(
                self._maximise(dense.family, independent, dense.l2 or 1.0, start), independent
            )
        indices = earlier.indices if earlier else np.array(self.kept, int)
        selection = self._search(
            independent, indices, None if earlier else _best_single_features(dense), dense_evidence
        )
        if (
            not len(selection.indices)
            or selection.score < dense_evidence
            or self._mimics_a_region(selection, independent)
        ):
            return None
        if not dense.family.suits_newton and not earlier:
            if held_out is None:
                return None
            held_out = independent_counts(held_out, dense.solution)
            gain = log_likelihood(dense.solution, held_out) - log_likelihood(
                selection.optimum.solution, held_out
            )
            if gain > np.log(len(self.candidates)):
                return None
        return self._pruned(selection, independent)

    def _mimics_a_region(self, selection: Selection, choices: Choices) -> bool:
        """Whether, without the penalty, some weights stay put while several others grow far beyond them.

        That is how a few states mimic a whole region that the expert avoids, which the dense fit describes better.
        Neither the evidence nor held-out episodes can tell, since those few often predict the choices better.
        """
        optimum, rough = selection.optimum, replace(self.estimator, max_iterations=30, tolerance=1e-3)
        if len(selection.indices) < 3:
            return False
        free = np.abs(rough.maximise(optimum.family, choices, 0.0, optimum.parameters).parameters)
        is_steady = free < 1.3 * np.abs(optimum.parameters)
        return bool(is_steady.any() and np.sum(~is_steady & (free > 5 * np.median(free[is_steady]))) >= 2)

    def _pruned(self, selection: Selection, choices: Choices) -> Selection:
        """Drop features that the noise in estimated dynamics could account for."""
        while (dynamics := self.dynamics_covariance(selection, choices)) is not None:
            optimum, indices = selection.optimum, selection.indices
            assert optimum.derivatives is not None
            inverse = np.linalg.inv(optimum.derivatives.information + optimum.l2 * np.eye(len(indices)))
            wald = optimum.parameters**2 / (inverse + inverse @ dynamics @ inverse).diagonal()
            wald[np.isin(indices, self.kept)] = np.inf
            if len(indices) == 1 or wald.min() > 2 * np.log(len(self.candidates)):
                break
            smaller = self._scored(np.delete(indices, wald.argmin()), choices, selection)
            if smaller.score < selection.score - _MAX_LOSS:
                break
            selection = smaller
        return selection

    def _search(
        self, choices: Choices, start: np.ndarray, first_tries: np.ndarray | None, dense_evidence: float
    ) -> Selection:
        """Add and drop features for as long as the score rises, and may yet pass the `dense_evidence`.

        Without `first_tries`, the start is taken to be near the best set already.
        """
        best = max(
            [self._scored(start, choices), *(() if first_tries is None else self._goals_alone(choices))],
            key=lambda each: each.score,
        )
        for _ in range(MAX_SELECTED):
            proposals = self._neighbours(best, choices)
            if first_tries is not None and len(best.indices) <= len(self.kept):
                proposals += [np.append(best.indices, k) for k in first_tries if k not in best.indices]
            distinct = {frozenset(indices.tolist()): indices for indices in proposals}.values()
            trials = [self._scored(indices, choices, best) for indices in distinct]
            if (top := max(trials, key=lambda trial: trial.score, default=best)).score < best.score + 0.1:
                break
            best, gain = top, top.score - best.score
            if len(best.indices) > 5 and best.score + 5 * gain < dense_evidence:
                break
        return best

    def _goals_alone(self, choices: Choices) -> list[Selection]:
        """Try each goal at a few large weights, and fit the two likeliest from there."""
        trials = []
        for goal, weight in product(self.goals, (-30.0, 3.0, 30.0)):
            reward = self.candidates.subset(np.array([goal])).scaled().reward(np.array([weight]))
            if solution := self.estimator.model.solve(reward):
                trials.append((log_likelihood(solution, choices), goal, weight))
        return [
            self._fitted(np.array([goal]), choices, weight**-2, np.array([weight]))
            for _, goal, weight in sorted(trials, reverse=True)[:2]
        ]

    def _neighbours(self, current: Selection, choices: Choices) -> list[np.ndarray]:
        """Propose sets to fit: with one more feature, with several more, and without the weakest."""
        active, optimum, l2 = current.indices, current.optimum, current.optimum.l2
        gradient = self.candidates.totals(optimum.solution.gradient(choices)) / self.candidates.scale
        ranked = np.argsort(-np.abs(gradient), kind="stable")
        pool = np.concatenate([active, np.sort(ranked[~np.isin(ranked, active)][: _POOL - len(active)])])
        information = optimum.solution.derivatives(choices, self.candidates.subset(pool).scaled()).information
        hessian, gradient, size = information + l2 * np.eye(len(pool)), gradient[pool], len(active)
        proposals = []
        if droppable := [k for k in range(size) if active[k] not in self.kept]:
            wald = optimum.parameters**2 / np.linalg.inv(hessian[:size, :size]).diagonal()
            proposals.append(np.delete(active, min(droppable, key=wald.__getitem__)))

        # Gaussian elimination gives each candidate's gain, given the features before it, in a quadratic model.
        gradient[:size], picks = 0, list(range(size))
        for step in range(min(2 * size + 1, MAX_SELECTED, len(pool))):
            if step >= size:
                curvature = hessian.diagonal().clip(l2)
                gains = gradient**2 / curvature / 2
                gains[picks] = -np.inf
                if step == size:  # The quadratic model is rough far from the optimum, so try a few.
                    proposals += [np.append(active, pool[k]) for k in np.argsort(-gains)[:3] if gains[k] > 1]
                if gains.max() < np.log(len(self.candidates)):
                    break
                picks.append(int(gains.argmax()))
            column = hessian[:, picks[step]] / hessian[picks[step], picks[step]]
            gradient = gradient - column * gradient[picks[step]]
            hessian = hessian - np.outer(column, hessian[picks[step]])
        return proposals + [pool[picks]] * (len(picks) > size + 1)

    def _scored(self, indices: np.ndarray, choices: Choices, nearby: Selection | None = None) -> Selection:
        weights = np.zeros(len(self.candidates))
        if nearby:
            weights[nearby.indices] = nearby.optimum.parameters
        l2 = min(nearby.optimum.l2, 1.0) if nearby else 1.0
        return self._fitted(indices, choices, l2, weights[indices])

    def _fitted(self, indices: np.ndarray, choices: Choices, l2: float, start: np.ndarray) -> Selection:
        optimum = self._maximise(Linear(self.candidates.subset(indices)), choices, l2, start)
        log_sets = np.log(
            float(math.comb(len(self.candidates) - len(self.kept), len(indices) - len(self.kept)))
        )
        return Selection(indices, optimum, log_evidence(optimum, choices) - log_sets)

    def _maximise(self, family: Linear | Neural, choices: Choices, l2: float, start: np.ndarray) -> Optimum:
        rough = replace(self.estimator, tolerance=0.02)
        if self.l2 or not len(start):
            return rough.maximise(family, choices, self.l2 or 1.0, start)
        return rough.maximise_evidence(family, choices, l2, start)


def log_evidence(optimum: Optimum, choices: Choices) -> float:
    """Approximate the log-probability of the choices, under weights drawn from N(0, 1 / l2)."""
    assert optimum.derivatives is not None
    eigenvalues = np.linalg.eigvalsh(optimum.derivatives.information).clip(0)
    occam = optimum.l2 * optimum.parameters @ optimum.parameters + np.log1p(eigenvalues / optimum.l2).sum()
    return log_likelihood(optimum.solution, choices) - float(occam) / 2


def _best_single_features(dense: Optimum) -> np.ndarray:
    """Return the features that best reproduce the dense fit alone.

    Score tests miss a distant goal, since the policy of the empty set never gets there.
    """
    if dense.derivatives is None:
        return np.argsort(-np.abs(dense.parameters))[:3]
    information = dense.derivatives.information
    gradient = information @ dense.parameters + dense.derivatives.gradient
    return np.argsort(-(gradient**2) / (information.diagonal() + 1e-12))[:3]


def independent_counts(choices: Choices, solution: Solution) -> Choices:
    """Discount repeated visits to a state by the correlation ρ of their residuals: n counts as n / (1 + (n − 1) ρ).

    An expert who always breaks a tie the same way gives one piece of evidence there, however often it passes.
    Counted in full, each such habit would get a feature of its own.
    """
    situation = np.unique(choices.context * (choices.state.max() + 1) + choices.state, return_inverse=True)[1]
    counts, probabilities = choices.counts, np.exp(solution.log_probabilities(choices))
    visits, unseen = np.bincount(situation, counts), 1 - np.bincount(situation, probabilities)
    squares = np.bincount(situation, probabilities**2) + unseen**2
    if_independent = np.bincount(situation, counts * (1 - 2 * probabilities + squares[situation]))
    observed = (
        np.bincount(situation, (counts - visits[situation] * probabilities) ** 2) + (visits * unseen) ** 2
    )
    correlation = np.clip((observed - if_independent).sum() / max((visits - 1) @ if_independent, 1e-9), 0, 1)
    weights = 1 / (1 + (visits - 1).clip(0) * correlation)
    return replace(choices, by_episode=choices.by_episode @ sparse.diags_array(weights[situation]))
