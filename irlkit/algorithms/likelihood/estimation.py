"""Maximise log-likelihood − l2 · ‖θ‖² / 2 over a family of rewards, with the penalty chosen from the data.

`newton` is the loop. For a network or many features, `lbfgs` takes its place. `Estimator` chooses the penalty.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from irlkit.algorithms.likelihood.causal import ChoiceModel, Choices, Derivatives, Solution, log_likelihood
from irlkit.algorithms.likelihood.inference import infer, is_separated, significant
from irlkit.errors import IrlkitError
from irlkit.models.features import Features, dense
from irlkit.models.reward_forms import Form, LinearForm, NetworkForm
from irlkit.progress import Advance, Diagnostics, Metrics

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
    family: "Linear | Neural"
    l2: float
    parameters: np.ndarray
    solution: Solution
    converged: bool
    derivatives: Derivatives | None = None


class Linear:
    """Linear rewards. The parameters weigh features scaled to range 1, so that units do not matter."""

    penalties: tuple[float, ...] = (10.0, 1.0, 0.1, 0.01, 1e-3, 1e-4)

    def __init__(self, features: Features, max_unpenalised: int | None = None) -> None:
        self.features, self.scaled = features, features.scaled()
        self.suits_newton = features.suits_newton
        self.is_small = self.suits_newton and len(features) <= (
            max_unpenalised or min(32, features.matrix.shape[0] / 2)
        )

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

    def finish(
        self, optimum: Optimum, choices: Choices, dynamics: np.ndarray | None
    ) -> tuple[LinearForm, Diagnostics]:
        if optimum.derivatives is None:
            form = LinearForm(self.features.names, optimum.parameters / self.features.scale)
            return form, {"notes": ["There are too many features for standard errors."]}
        inference = infer(
            optimum.parameters, optimum.derivatives, choices, self.features, optimum.l2, dynamics
        )
        return inference.form, {
            "parameters": inference.parameters if optimum.l2 else round(inference.parameters),
            "unidentified": inference.unidentified,
            "notes": inference.notes,
        }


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

    def finish(
        self, optimum: Optimum, choices: Choices, dynamics: np.ndarray | None
    ) -> tuple[NetworkForm, Diagnostics]:
        return replace(self._initial, parameters=optimum.parameters), {"notes": []}


def newton(
    model: ChoiceModel,
    family: Linear,
    choices: Choices,
    l2: float,
    start: np.ndarray,
    max_iterations: int,
    tolerance: float,
    report: Report,
) -> Optimum:
    """Maximise over a linear reward's weights by Newton's method, moving only in identified directions."""
    features = family.scaled

    def objective(weights: np.ndarray) -> tuple[float, Solution | None]:
        if (solution := model.solve(features.reward(weights))) is None:
            return -np.inf, None
        return log_likelihood(solution, choices) - l2 * weights @ weights / 2, solution

    weights, penalty = start, l2 * np.eye(len(start))
    value, solution = objective(weights)
    if solution is None:
        raise IrlkitError("The soft values do not converge at the starting weights. Lower --discount.")
    for iteration in range(max_iterations + 1):
        derivatives = solution.derivatives(choices, features)
        report(value + l2 * weights @ weights / 2)
        gradient = derivatives.gradient - l2 * weights
        values, vectors, kept = significant(derivatives.information + penalty, choices.counts.sum())
        whiten = vectors[:, kept] / np.sqrt(values[kept])
        # Far from the maximum the curvature can be near 0 or negative, so it is floored at the information.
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
            tolerance = max(tolerance, 1e-3)
            break
    diverged = l2 == 0 and is_separated(weights, derivatives.information)
    return Optimum(
        family, l2, weights, solution, bool(expected_gain < tolerance) and not diverged, derivatives
    )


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
    return Optimum(family, l2, result.x, solve(result.x)[0], bool(result.success))


@dataclass
class Estimator:
    model: ChoiceModel
    max_iterations: int | None
    advance: Advance
    metrics: list[Metrics] = field(default_factory=list)
    stage: str = "search"
    tolerance: float = _MIN_GAIN

    def fit(
        self,
        family: Linear | Neural,
        choices: Choices,
        held_out: Choices | None,
        l2: float | None,
        nearby: Optimum | None = None,
    ) -> Optimum:
        """Maximise with the penalty `l2`. If it is None, use none where the data allow, and else choose one."""
        start = nearby.parameters if nearby else family.start(self.model)
        if l2 is not None:
            return self.maximise(family, choices, l2, start)
        if family.is_small and (unpenalised := self.maximise(family, choices, 0.0, start)).converged:
            return unpenalised
        if family.suits_newton:
            return self.maximise_evidence(family, choices, nearby.l2 if nearby else 1.0, start)
        if held_out:
            return self._maximise_held_out(family, choices, held_out, start)
        return self.maximise(family, choices, DEFAULT_PENALTY, start)

    def refit(self, optimum: Optimum, choices: Choices, family: Linear | Neural | None = None) -> Optimum:
        """Maximise again with the same penalty, on other choices or regressors."""
        family, diverged = family or optimum.family, optimum.l2 == 0 and not optimum.converged
        return self.maximise(
            family, choices, optimum.l2, family.start(self.model) if diverged else optimum.parameters
        )

    def maximise(self, family: Linear | Neural, choices: Choices, l2: float, start: np.ndarray) -> Optimum:
        """Maximise by Newton's method where the Hessian is affordable, and otherwise by L-BFGS."""
        report = partial(self.report, choices=choices, l2=l2)
        if isinstance(family, Linear) and family.suits_newton:
            return newton(
                self.model, family, choices, l2, start, self.max_iterations or 100, self.tolerance, report
            )
        optimum = lbfgs(self.model, family, choices, l2, start, self.max_iterations or 1_000, report)
        report(log_likelihood(optimum.solution, choices))
        return optimum

    def report(self, total: float, choices: Choices, l2: float) -> None:
        value = total / choices.counts.sum()
        self.metrics.append(
            {"iteration": len(self.metrics), "stage": self.stage, "l2": l2, "log_likelihood": value}
        )
        self.advance(1, f"log-likelihood {value:.4f}")

    def maximise_evidence(
        self, family: Linear | Neural, choices: Choices, l2: float, start: np.ndarray
    ) -> Optimum:
        """Iterate MacKay's rule: the penalty is the number of well-determined weights over their squared norm."""
        for _ in range(10):
            optimum = self.maximise(family, choices, l2, start)
            assert optimum.derivatives is not None
            start = optimum.parameters
            eigenvalues = np.linalg.eigvalsh(optimum.derivatives.information).clip(0)
            well_determined = np.sum(eigenvalues / (eigenvalues + l2))
            l2 = float(np.clip(well_determined / (start @ start + 1e-12), 1e-4, 1e4))
            if 0.7 < l2 / optimum.l2 < 1.4:
                break
        return optimum

    def _maximise_held_out(
        self, family: Linear | Neural, training: Choices, held_out: Choices, start: np.ndarray
    ) -> Optimum:
        """Weaken the penalty for as long as the held-out episodes gain by more than a standard error."""
        best_scores = None
        for l2 in family.penalties:
            optimum = self.maximise(family, training, l2, start)
            scores = held_out.by_episode @ optimum.solution.log_probabilities(held_out)
            self.metrics[-1]["held_out_log_likelihood"] = per_step(optimum.solution, held_out)
            if best_scores is not None:
                gains = scores - best_scores
                if gains.mean() <= gains.std() / np.sqrt(len(gains)):
                    break
            # A strong penalty can collapse a network to zero. That fit is no baseline, and networks restart.
            has_collapsed = np.abs(optimum.parameters).max() < 1e-2
            best, best_scores = optimum, None if has_collapsed else scores
            start = optimum.parameters if isinstance(family, Linear) else start
        return best

    def conclude(
        self, optimum: Optimum, choices: Choices, dynamics: np.ndarray | None = None
    ) -> tuple[Form, Diagnostics]:
        """Return the fitted reward, with standard errors where it has them, and the fit's diagnostics."""
        form, inferred = optimum.family.finish(optimum, choices, dynamics)
        if optimum.l2 == 0 and not optimum.converged:
            inferred["notes"].append(
                "Some choices may be predicted perfectly, so the weights have no finite estimate. Give --l2 above 0."
            )
        diagnostics = {
            "converged": optimum.converged,
            "iterations": len(self.metrics),
            "l2": optimum.l2,
            "decisions": round(choices.counts.sum()),
            "log_likelihood": log_likelihood(optimum.solution, choices),
            "log_likelihood_per_step": per_step(optimum.solution, choices),
        }
        return form, diagnostics | inferred


def per_step(solution: Solution, choices: Choices) -> float:
    return log_likelihood(solution, choices) / float(choices.counts.sum())
