"""Logs of continuous actions as local models: fitted dynamics made linear, and features made quadratic."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from irlkit.algorithms.likelihood.local import LocalModels
from irlkit.data.transitions import Transitions
from irlkit.errors import IrlkitError
from irlkit.models.continuous import Polynomial, as_matrix

_PIECE = 200
"""Longer episodes are cut into pieces, so that the backward pass takes few steps on large batches."""
_MAX_TERMS = 400
_MAX_NUMBERS = 2 * 10**8
_STEP = 1e-2
"""The step of the finite differences, in standard deviations."""


class ControlLog:
    """The steps as points (x, u). The local models count both in standard deviations."""

    def __init__(
        self, steps: Transitions, discount: float, horizon: int | None, rng: np.random.Generator
    ) -> None:
        demos, self.steps, self._discount = steps.demos, steps, discount
        self.x = as_matrix(demos.observation_space, steps.obs)
        self.u = as_matrix(demos.action_space, steps.clipped_acts)
        self.points = np.hstack([self.x, self.u])
        self.scale = np.where(np.ptp(self.points, axis=0) > 0, self.points.std(0), 1.0)
        self._known = steps.has_next
        self._moves = as_matrix(demos.observation_space, steps.next_obs) - self.x
        self._check_excitation()
        self.dynamics = self._fit_dynamics(rng)
        steps_left = demos.lengths[steps.episode] - 1 - steps.time
        self._lasts = np.flatnonzero(steps_left == 0 if horizon else steps_left % _PIECE == 0)
        self._goes_on = ~(steps.terminated | (steps.time + 1 == horizon))[self._lasts]

    @property
    def degree(self) -> int:
        """The degree of the fitted dynamics."""
        return self.dynamics.factors.shape[1]

    def models(self, features: Callable[[np.ndarray], np.ndarray]) -> LocalModels:
        """Build the models, for a function from points to their (N, K) features."""
        some = self.points[:: 1 + len(self.points) // 50]
        gradients, hessians = self._derivatives(features, some)
        if np.abs(hessians - hessians[0]).max() <= 1e-6 * np.abs(hessians).max():
            gradients = gradients[0] + np.tensordot((self.points - some[0]) / self.scale, hessians[0], (1, 1))
            hessians = hessians[:1]
        elif hessians[0].size * len(self.points) > _MAX_NUMBERS:
            raise IrlkitError(
                "Features that are not quadratic need too much memory for so many steps and columns. Keep fewer "
                "episodes with `irlkit filter`, or use squares and products."
            )
        else:
            gradients, hessians = self._derivatives(features, self.points)
        is_exact = self.degree == 1 and len(hessians) == 1
        transitions = self.transitions(self.dynamics)
        return LocalModels(
            transitions, gradients, hessians, self._lasts, self._goes_on, self._discount, is_exact
        )

    def transitions(self, dynamics: Polynomial) -> np.ndarray:
        """Linearise the dynamics at each step."""
        count, n = self.x.shape
        moves = dynamics(self.points)
        drift = moves - self._moves
        drift[self._lasts] = moves[self._lasts]
        jacobian = [(dynamics(self.points + each) - moves) / 1e-5 for each in 1e-5 * np.diag(self.scale)]
        transitions = np.tile(np.eye(1 + n, 1 + len(self.scale)), (count, 1, 1))
        transitions[:, 1:] += np.stack([drift, *jacobian], 2) / self.scale[:n, None]
        return transitions

    def sampled_dynamics(self, count: int, rng: np.random.Generator) -> list[Polynomial]:
        """Draw dynamics from the sampling distribution of the fitted ones."""
        design = self.dynamics.terms(self.points[self._known])
        residuals = self._moves[self._known] - design @ self.dynamics.coefficients
        inverse = np.linalg.pinv(design, 1e-6)
        errors = (inverse @ (rng.choice([-1, 1], (len(design), 1)) * residuals) for _ in range(count))
        return [replace(self.dynamics, coefficients=self.dynamics.coefficients + each) for each in errors]

    def _check_excitation(self) -> None:
        if self._known.sum() < 5 * (1 + len(self.scale)):
            raise IrlkitError(
                f"{self._known.sum():,} transitions are too few to fit dynamics over {len(self.scale)} columns."
            )
        residuals = (self.u - Polynomial.fit(self.x, self.u, 1)(self.x)) / self.scale[self.x.shape[1] :]
        if np.linalg.eigvalsh(residuals.T @ residuals / len(residuals)).min() < 1e-8:
            raise IrlkitError(
                "An action here is constant, or follows exactly from the other columns, so the logs cannot say what "
                "another would have done. Leave it out, or record with some --noise."
            )

    def _fit_dynamics(self, rng: np.random.Generator) -> Polynomial:
        """Fit a polynomial of degree 1, or of up to 3 while held-out steps are predicted clearly better."""
        points, moves = self.points[self._known], self._moves[self._known]
        known = self.steps[self._known]
        test = np.isin(known.steps, known.split(0.2, rng)[1].steps)

        def log_error(degree: int) -> float:
            errors = Polynomial.fit(points[~test], moves[~test], degree)(points[test]) - moves[test]
            return float(np.log((errors**2).mean(0) / self.scale[: moves.shape[1]] ** 2 + 1e-10).mean())

        max_terms = min(_MAX_TERMS, (~test).sum() / 10)
        degrees = [
            1,
            *(degree for degree in (2, 3) if math.comb(len(self.scale) + degree, degree) <= max_terms),
        ]
        return Polynomial.fit(
            points, moves, min(degrees, key=lambda degree: log_error(degree) + 0.05 * degree)
        )

    def _derivatives(
        self, features: Callable[[np.ndarray], np.ndarray], points: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the features' gradients and Hessians, by central differences."""
        steps, centre = _STEP * np.diag(self.scale), features(points)
        up, down = (np.stack([features(points + sign * each) for each in steps], 2) for sign in (1, -1))
        curvatures = up + down - 2 * centre[..., None]
        hessians = curvatures[..., None] * np.eye(len(steps))
        for i, j in zip(*np.triu_indices(len(steps), 1), strict=True):
            both = (
                features(points + steps[i] + steps[j]) + features(points - steps[i] - steps[j]) - 2 * centre
            )
            hessians[..., i, j] = hessians[..., j, i] = (both - curvatures[..., i] - curvatures[..., j]) / 2
        if not np.isfinite(hessians).all():
            raise IrlkitError(
                "A feature is not finite at or near a demonstrated step. They must be smooth there."
            )
        return (up - down) / (2 * _STEP), hessians / _STEP**2
