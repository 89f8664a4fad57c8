"""Maximising log-likelihood − l2 · ‖θ‖² / 2."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from irlkit.algorithms.likelihood.choices import ChoiceModel, Choices, Derivatives, Solution
from irlkit.errors import IrlkitError
from irlkit.models.features import Features

_GAIN = 1e-7
"""Newton's method stops when it expects to gain less: the weights are then within 0.0005 standard errors."""

Report = Callable[[float], None]
"""Told the log-likelihood of each iterate."""


@dataclass(frozen=True, eq=False)
class Optimum:
    parameters: np.ndarray
    solution: Solution
    converged: bool
    derivatives: Derivatives | None = None


def log_likelihood(solution: Solution, choices: Choices) -> float:
    return float(choices.counts @ solution.log_probabilities(choices))


def significant(matrix: np.ndarray, steps: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A symmetric matrix's eigenvalues and eigenvectors, and which are more than rounding error."""
    values, vectors = np.linalg.eigh(matrix)
    return values, vectors, values > max(1e-11 * values[-1], 1e-15 * steps)


def newton(
    model: ChoiceModel,
    features: Features,
    choices: Choices,
    l2: float,
    start: np.ndarray,
    limit: int,
    report: Report,
) -> Optimum:
    """For linear rewards. It makes no move that the data do not ask for, and no scale of features troubles it."""

    def assess(weights: np.ndarray) -> tuple[float, Solution | None]:
        solution = model.solve(features.reward(weights))
        return (
            log_likelihood(solution, choices) - l2 * weights @ weights / 2 if solution else -np.inf
        ), solution

    weights, (value, solution), penalty = start, assess(start), l2 * np.eye(len(start))
    if solution is None:
        raise IrlkitError("The soft values do not converge at the starting weights. Lower --discount.")
    for iteration in range(limit + 1):
        derivatives = solution.derivatives(choices, features)
        report(value + l2 * weights @ weights / 2)
        gradient = choices.counts @ derivatives.scores - l2 * weights
        values, vectors, kept = significant(derivatives.information + penalty, choices.counts.sum())
        whiten = vectors[:, kept] / np.sqrt(values[kept])
        # Far from the maximum the true curvature can be negative or nearly so; its expectation never is.
        bends, axes = np.linalg.eigh(whiten.T @ (derivatives.curvature + penalty) @ whiten)
        bends = bends if (bends > 0.05).all() else np.maximum(np.abs(bends), 1.0)
        step = whiten @ axes @ (axes.T @ whiten.T @ gradient / bends)
        expected = gradient @ step / 2
        if expected < _GAIN or iteration == limit:
            break
        for size in 0.3 ** np.arange(15):
            trial_value, trial = assess(weights + size * step)
            if trial is not None and trial_value >= value + 1e-3 * size * expected:
                weights, value, solution = weights + size * step, trial_value, trial
                break
        else:  # What is left to gain is lost in rounding, or there is a ridge.
            return Optimum(weights, solution, bool(expected < 1e-3), derivatives)
    return Optimum(weights, solution, bool(expected < _GAIN), derivatives)


def lbfgs(
    model: ChoiceModel,
    reward: Callable[[np.ndarray], np.ndarray],
    vjp: Callable[[np.ndarray, np.ndarray], np.ndarray],
    choices: Choices,
    l2: float,
    start: np.ndarray,
    limit: int,
    report: Report,
) -> Optimum:
    """For many parameters. `vjp` takes the gradient with respect to the reward to the parameters."""
    steps = choices.counts.sum()

    def solved(parameters: np.ndarray) -> Solution:
        if (solution := model.solve(reward(parameters))) is None:
            raise IrlkitError("The soft values do not converge. Lower --discount, or raise --l2.")
        return solution

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        solution = solved(parameters)
        gradient = vjp(parameters, solution.gradient(choices)) - l2 * parameters
        return (
            l2 * parameters @ parameters / 2 - log_likelihood(solution, choices)
        ) / steps, -gradient / steps

    def callback(intermediate_result: OptimizeResult) -> None:
        report(l2 * intermediate_result.x @ intermediate_result.x / 2 - steps * intermediate_result.fun)

    options = {"maxiter": limit, "ftol": 1e-7, "gtol": 1e-6, "maxcor": 30}
    found = minimize(loss, start, jac=True, method="L-BFGS-B", callback=callback, options=options)
    return Optimum(found.x, solved(found.x), bool(found.success))
