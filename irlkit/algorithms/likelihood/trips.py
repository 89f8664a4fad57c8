"""A quicker way to the path model's maximum where the trips have many destinations.

Each destination costs one linear solve for the likelihood, two for its gradient, and one more for each feature for
its Hessian. So a few destinations give the start and the curvature, and BFGS does the rest from gradients.
"""

from dataclasses import dataclass, replace

import numpy as np

from irlkit.algorithms.likelihood.causal import Choices, log_likelihood
from irlkit.algorithms.likelihood.estimation import Estimator, Linear, Neural, Optimum, newton
from irlkit.algorithms.likelihood.inference import is_separated

PILOT_DESTINATIONS = 16

_PILOT_PENALTY = 1e-3
_MAX_STEPS = 30
_HELD_OUT_TOLERANCE = 1e-3


@dataclass(kw_only=True)
class TripEstimator(Estimator):
    all_choices: Choices
    """All the choices. A fit to fewer serves only to score held-out trips, and needs no exact Hessian."""
    curvature: np.ndarray | None = None
    """The latest estimate of the curvature for each choice."""

    def maximise(self, family: Linear | Neural, choices: Choices, l2: float, start: np.ndarray) -> Optimum:
        if not (isinstance(family, Linear) and family.suits_newton and len(start)):
            return super().maximise(family, choices, l2, start)
        if self.curvature is None:
            pilot = _pilot(choices)
            rough = newton(self.model, family, pilot, _PILOT_PENALTY, start, 30, 0.1, lambda total: None)
            assert rough.derivatives is not None
            start, self.curvature = rough.parameters, rough.derivatives.information / pilot.counts.sum()
        is_final = choices is self.all_choices
        near = self._bfgs(family, choices, l2, start, self.tolerance if is_final else _HELD_OUT_TOLERANCE)
        if near.converged and not l2 and not is_final:
            return near
        return super().maximise(family, choices, l2, near.parameters)

    def _bfgs(
        self, family: Linear, choices: Choices, l2: float, weights: np.ndarray, tolerance: float
    ) -> Optimum:
        assert self.curvature is not None
        steps, features = choices.counts.sum(), family.scaled
        hessian = steps * self.curvature + (l2 + 1e-9) * np.eye(len(weights))
        solution = self.model.solve(features.reward(weights))
        assert solution is not None
        value = log_likelihood(solution, choices) - l2 * weights @ weights / 2
        gradient = features.totals(solution.gradient(choices)) - l2 * weights
        for _ in range(min(_MAX_STEPS, self.max_iterations or _MAX_STEPS)):
            self.report(value + l2 * weights @ weights / 2, choices, l2)
            direction = np.linalg.solve(hessian, gradient)
            if gradient @ direction / 2 < tolerance / 2:
                self.curvature = (hessian - l2 * np.eye(len(weights))) / steps
                return Optimum(family, l2, weights, solution, not is_separated(weights, hessian))
            for step in 0.3 ** np.arange(8)[:, None] * direction:
                trial = self.model.solve(features.reward(moved := weights + step))
                if trial and (new_value := log_likelihood(trial, choices) - l2 * moved @ moved / 2) > value:
                    break
            else:
                break
            change = gradient - (features.totals(trial.gradient(choices)) - l2 * moved)
            weights, value, solution, gradient = moved, new_value, trial, gradient - change
            if (curvature := change @ step) > 0:
                expected = hessian @ step
                hessian = (
                    hessian
                    + np.outer(change, change) / curvature
                    - np.outer(expected, expected) / (step @ expected)
                )
        return Optimum(family, l2, weights, solution, converged=False)


def _pilot(choices: Choices) -> Choices:
    """Keep the choices on the way to the most visited destinations."""
    busiest = np.argsort(-np.bincount(choices.context, choices.counts), kind="stable")[:PILOT_DESTINATIONS]
    kept = np.flatnonzero(np.isin(choices.context, busiest))
    columns = {name: getattr(choices, name)[kept] for name in ("context", "state", "action")}
    return replace(choices, by_episode=choices.by_episode[:, kept], **columns)
