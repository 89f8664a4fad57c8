"""Maximise log-likelihood − l2 · ‖θ‖² / 2 over a family of rewards, with the penalty chosen from the data."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from irlkit.algorithms.likelihood.causal import ChoiceModel, Choices, Derivatives, Solution, log_likelihood
from irlkit.algorithms.likelihood.inference import infer, is_separated, significant
from irlkit.errors import IrlkitError
from irlkit.models.features import Features, dense
from irlkit.models.reward_forms import Form, LinearForm, NetworkForm
from irlkit.progress import Advance

DEFAULT_PENALTY = 0.1
"""The penalty under L-BFGS, where no episode can be held out to choose one."""

_MIN_GAIN = 1e-7
"""Newton's method stops when it expects to gain less: the weights are then within 0.0005 standard errors."""

VJP = Callable[[np.ndarray], np.ndarray]
"""Maps a gradient with respect to the (S, A) reward to one with respect to the parameters."""

Report = Callable[[float], None]
"""Receives the log-likelihood of each iterate."""


@dataclass(frozen=True, eq=False)
class Optimum:
    parameters: np.ndarray
    solution: Solution
    converged: bool
    derivatives: Derivatives | None = None


class Linear:
    """Linear rewards. The parameters weigh features scaled to range 1, so that units do not matter."""

    penalties: tuple[float, ...] = (10.0, 1.0, 0.1, 0.01, 1e-3, 1e-4)

    def __init__(self, features: Features) -> None:
        self.features, self.scaled = features, features.scaled()
        rows, size = features.matrix.shape
        self.suits_newton = size <= 1_000 and rows * size**2 <= 3e9
        self.is_small = self.suits_newton and size <= min(32, rows / 2)

    def start(self, model: ChoiceModel) -> np.ndarray:
        """Return starting weights: zero or, in a graph with loops, weights that make every step costly."""
        zero = np.zeros(len(self.scaled))
        if model.accepts(self.scaled.reward(zero)):
            return zero
        if not self.suits_newton:
            raise IrlkitError("The path model takes at most some hundreds of features.")
        matrix = dense(self.scaled.matrix)
        costly = np.linalg.lstsq(matrix, -1.0 * matrix.any(1))[0]
        for size in 2.0 ** np.arange(12):
            if model.accepts(self.scaled.reward(size * costly)):
                return 1.5 * size * costly
        raise IrlkitError(
            "No weights make every loop costly, so trips would never end. Add the feature `step`."
        )

    def reward(self, parameters: np.ndarray) -> tuple[np.ndarray, VJP]:
        return self.scaled.reward(parameters), self.scaled.totals

    def finish(self, optimum: Optimum, choices: Choices, l2: float) -> tuple[LinearForm, dict[str, Any]]:
        names, weights = self.features.names, optimum.parameters / self.features.scale
        if optimum.derivatives is None:
            return LinearForm(names, weights), {"notes": ["There are too many features for standard errors."]}
        inference = infer(optimum.derivatives, choices, self.features, l2)
        form = LinearForm(names, weights, inference.std_errors, inference.clusters)
        return form, {"unidentified": inference.unidentified, "notes": inference.notes}


class Neural:
    """Rewards that are a network of the features."""

    penalties: tuple[float, ...] = (8.0, 4.0, 2.0, 1.0, 0.3, 0.1)
    suits_newton = is_small = False

    def __init__(self, features: Features, hidden: tuple[int, ...], rng: np.random.Generator) -> None:
        self.features, self._matrix = features, dense(features.matrix)
        scale = np.maximum(self._matrix.std(0), 1e-6 * features.scale)
        parameters = NetworkForm.random_parameters(len(features), hidden, rng)
        self._initial = NetworkForm(features.names, hidden, self._matrix.mean(0), scale, parameters)

    def start(self, model: ChoiceModel) -> np.ndarray:
        return self._initial.parameters

    def reward(self, parameters: np.ndarray) -> tuple[np.ndarray, VJP]:
        rewards, vjp = replace(self._initial, parameters=parameters).with_vjp(self._matrix)
        return self.features.table(rewards), lambda gradient: vjp(self.features.row_weights(gradient))

    def finish(self, optimum: Optimum, choices: Choices, l2: float) -> tuple[NetworkForm, dict[str, Any]]:
        return replace(self._initial, parameters=optimum.parameters), {"notes": []}


@dataclass
class Estimator:
    model: ChoiceModel
    family: Linear | Neural
    max_iterations: int | None
    advance: Advance
    metrics: list[dict[str, Any]] = field(default_factory=list)

    def estimate(
        self, choices: Choices, l2: float | None, holdout: float, rng: np.random.Generator
    ) -> tuple[Form, Optimum, dict[str, Any]]:
        """Fit without the held-out episodes, to choose the penalty and score the fit, and then with all."""
        training, held_out = (
            choices.split(holdout, rng) if holdout and choices.episodes > 1 else (choices, None)
        )
        start = self.family.start(self.model)
        if l2 is None:
            l2, optimum = self._choose_penalty(training, held_out, start)
        else:
            optimum = self.maximise(training, l2, start)
        scores = {}
        if held_out:
            scores["held_out_log_likelihood"] = _per_step(optimum, held_out)
            diverged = l2 == 0 and not optimum.converged
            optimum = self.maximise(choices, l2, start if diverged else optimum.parameters, "final")

        form, findings = self.family.finish(optimum, choices, l2)
        if l2 == 0 and not optimum.converged:
            findings["notes"].append(
                "Some choices may be predicted perfectly, so that weights grow without end. Give --l2 above 0."
            )
        diagnostics = {
            "converged": optimum.converged,
            "iterations": len(self.metrics),
            "l2": l2,
            "log_likelihood": log_likelihood(optimum.solution, choices),
            "log_likelihood_per_step": _per_step(optimum, choices),
        }
        return form, optimum, diagnostics | scores | findings

    def maximise(self, choices: Choices, l2: float, start: np.ndarray, stage: str = "search") -> Optimum:
        """Maximise by Newton's method where the Hessian is affordable, and otherwise by L-BFGS."""
        family = self.family

        def report(total: float) -> None:
            value = total / choices.counts.sum()
            self.metrics.append(
                {"iteration": len(self.metrics), "stage": stage, "l2": l2, "log_likelihood": value}
            )
            self.advance(1, f"log-likelihood {value:.4f}")

        if isinstance(family, Linear) and family.suits_newton:
            return newton(self.model, family.scaled, choices, l2, start, self.max_iterations or 100, report)
        optimum = lbfgs(self.model, family, choices, l2, start, self.max_iterations or 1_000, report)
        report(log_likelihood(optimum.solution, choices))
        return optimum

    def _choose_penalty(
        self, training: Choices, held_out: Choices | None, start: np.ndarray
    ) -> tuple[float, Optimum]:
        if self.family.is_small and (unpenalised := self.maximise(training, 0.0, start)).converged:
            return 0.0, unpenalised
        if self.family.suits_newton:
            return self._penalty_by_evidence(training, start)
        if held_out:
            return self._penalty_by_hold_out(training, held_out, start)
        return DEFAULT_PENALTY, self.maximise(training, DEFAULT_PENALTY, start)

    def _penalty_by_evidence(self, training: Choices, start: np.ndarray) -> tuple[float, Optimum]:
        """Iterate MacKay's rule: the penalty is the number of well-determined weights over their squared norm."""
        proposal = 1.0
        for _ in range(10):
            l2, optimum = proposal, self.maximise(training, proposal, start)
            assert optimum.derivatives is not None
            start = optimum.parameters
            eigenvalues = np.linalg.eigvalsh(optimum.derivatives.information).clip(0)
            well_determined = np.sum(eigenvalues / (eigenvalues + l2))
            proposal = float(np.clip(well_determined / (start @ start + 1e-12), 1e-4, 1e4))
            if 0.7 < proposal / l2 < 1.4:
                break
        return l2, optimum

    def _penalty_by_hold_out(
        self, training: Choices, held_out: Choices, start: np.ndarray
    ) -> tuple[float, Optimum]:
        """Weaken the penalty for as long as the held-out episodes gain by more than a standard error."""
        best_scores = None
        for l2 in self.family.penalties:
            optimum = self.maximise(training, l2, start)
            scores = held_out.by_episode @ optimum.solution.log_probabilities(held_out)
            self.metrics[-1]["held_out_log_likelihood"] = _per_step(optimum, held_out)
            if best_scores is not None:
                gains = scores - best_scores
                if gains.mean() <= gains.std() / np.sqrt(len(gains)):
                    break
            # A strong penalty can flatten a network for good. That sets no standard, and is no place to start.
            flattened = np.abs(optimum.parameters).max() < 1e-2
            best, best_scores = (l2, optimum), None if flattened else scores
            start = optimum.parameters if isinstance(self.family, Linear) else start
        return best


def newton(
    model: ChoiceModel,
    features: Features,
    choices: Choices,
    l2: float,
    start: np.ndarray,
    max_iterations: int,
    report: Report,
) -> Optimum:
    """Maximise over a linear reward's weights by Newton's method, moving only in identified directions."""

    def objective(weights: np.ndarray) -> tuple[float, Solution | None]:
        if (solution := model.solve(features.reward(weights))) is None:
            return -np.inf, None
        return log_likelihood(solution, choices) - l2 * weights @ weights / 2, solution

    weights, penalty = start, l2 * np.eye(len(start))
    value, solution = objective(weights)
    if solution is None:
        raise IrlkitError("The soft values do not converge at the starting weights. Lower --discount.")
    tolerance = _MIN_GAIN
    for iteration in range(max_iterations + 1):
        derivatives = solution.derivatives(choices, features)
        report(value + l2 * weights @ weights / 2)
        gradient = choices.counts @ derivatives.scores - l2 * weights
        values, vectors, kept = significant(derivatives.information + penalty, choices.counts.sum())
        whiten = vectors[:, kept] / np.sqrt(values[kept])
        # Far from the maximum the true curvature can be negative or nearly so; its expectation never is.
        eigenvalues, axes = np.linalg.eigh(whiten.T @ (derivatives.curvature + penalty) @ whiten)
        eigenvalues = eigenvalues if (eigenvalues > 0.05).all() else np.maximum(np.abs(eigenvalues), 1.0)
        step = whiten @ axes @ (axes.T @ whiten.T @ gradient / eigenvalues)
        expected_gain = gradient @ step / 2
        if expected_gain < tolerance or iteration == max_iterations:
            break
        for size in 0.3 ** np.arange(15):
            trial_value, trial = objective(weights + size * step)
            if trial is not None and trial_value >= value + 1e-3 * size * expected_gain:
                weights, value, solution = weights + size * step, trial_value, trial
                break
        else:  # What is left to gain is lost in rounding, or there is a ridge.
            tolerance = 1e-3
            break
    diverged = l2 == 0 and is_separated(weights, derivatives.information)
    return Optimum(weights, solution, bool(expected_gain < tolerance) and not diverged, derivatives)


def lbfgs(
    model: ChoiceModel,
    family: Linear | Neural,
    choices: Choices,
    l2: float,
    start: np.ndarray,
    max_iterations: int,
    report: Report,
) -> Optimum:
    """Maximise over many parameters by L-BFGS."""
    steps = choices.counts.sum()

    def solve(parameters: np.ndarray) -> tuple[Solution, VJP]:
        reward, vjp = family.reward(parameters)
        if (solution := model.solve(reward)) is None:
            raise IrlkitError("The soft values do not converge. Lower --discount, or raise --l2.")
        return solution, vjp

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        solution, vjp = solve(parameters)
        value = log_likelihood(solution, choices) - l2 * parameters @ parameters / 2
        gradient = vjp(solution.gradient(choices)) - l2 * parameters
        return -value / steps, -gradient / steps

    def callback(intermediate_result: OptimizeResult) -> None:
        report(l2 * intermediate_result.x @ intermediate_result.x / 2 - steps * intermediate_result.fun)

    options = {"maxiter": max_iterations, "ftol": 1e-7, "gtol": 1e-6, "maxcor": 30}
    result = minimize(loss, start, jac=True, method="L-BFGS-B", callback=callback, options=options)
    return Optimum(result.x, solve(result.x)[0], bool(result.success))


def _per_step(optimum: Optimum, choices: Choices) -> float:
    return log_likelihood(optimum.solution, choices) / float(choices.counts.sum())
