"""Fitting a reward by penalised maximum likelihood, with the penalty chosen from the data."""

from dataclasses import replace
from typing import Any

import numpy as np

from irlkit.algorithms.likelihood.choices import ChoiceModel, Choices
from irlkit.algorithms.likelihood.inference import infer, runs_away
from irlkit.algorithms.likelihood.optimise import Optimum, lbfgs, log_likelihood, newton
from irlkit.errors import IrlkitError
from irlkit.models.features import Features, dense
from irlkit.models.reward_forms import Form, LinearForm, NetworkForm
from irlkit.progress import Advance

PENALTIES = (10.0, 1.0, 0.1, 0.01, 1e-3, 1e-4)
NETWORK_PENALTIES = (8.0, 4.0, 2.0, 1.0, 0.3, 0.1)
DEFAULT_PENALTY = 0.1
"""Where no episode can be held out to choose one."""
_FEW_FEATURES = 32


class Estimator:
    def __init__(
        self,
        model: ChoiceModel,
        features: Features,
        hidden: tuple[int, ...],
        limit: int | None,
        rng: np.random.Generator,
    ) -> None:
        self._model, self._features, self._limit, self._rng = model, features, limit, rng
        self._scaled, (rows, size) = features.scaled(), features.matrix.shape
        self._second_order = not hidden and size <= 1_000 and rows * size**2 <= 3e9
        self._network: NetworkForm | None = None
        if hidden:
            values = dense(features.matrix)
            start = NetworkForm.random_parameters(size, hidden, rng)
            self._network = NetworkForm(
                features.names,
                hidden,
                values.mean(0),
                np.where(np.ptp(values, axis=0), values.std(0), 1),
                start,
            )
        self.metrics: list[dict[str, Any]] = []

    def estimate(
        self, choices: Choices, l2: float | None, holdout: float, advance: Advance
    ) -> tuple[Form, Optimum, dict[str, Any]]:
        self._advance = advance
        start = self._start()
        training, held_out = (
            choices.split(holdout, self._rng) if holdout and choices.episodes > 1 else (choices, None)
        )
        first = None
        if (
            l2 is None
            and self._second_order
            and len(self._features) <= min(_FEW_FEATURES, self._features.matrix.shape[0] / 2)
        ):
            first = self._maximise(training, 0.0, start, "search")
            l2, first = (0.0, first) if first.converged else (None, None)
        if l2 is None and self._second_order:
            l2, first = self._penalty_by_evidence(training, start)
        elif l2 is None:
            l2, first = (
                self._penalty_by_hold_out(training, held_out, start) if held_out else (DEFAULT_PENALTY, None)
            )
        diagnostics: dict[str, Any] = {"l2": l2}
        if held_out:
            first = first or self._maximise(training, l2, start, "search")
            diagnostics["held_out_log_likelihood"] = (
                log_likelihood(first.solution, held_out) / held_out.counts.sum()
            )
        start, first = first.parameters if first and (first.converged or l2) else start, None
        optimum = self._maximise(choices, l2, start, "final")
        form, notes = self._form(optimum, choices, l2, diagnostics)
        if not optimum.converged and l2 == 0:
            notes.append(
                "Some choices may be predicted perfectly, so that weights grow without end. Give --l2 above 0."
            )
        total = log_likelihood(optimum.solution, choices)
        fit = {"converged": optimum.converged, "iterations": len(self.metrics), "log_likelihood": total}
        return (
            form,
            optimum,
            fit
            | {"log_likelihood_per_step": float(total / choices.counts.sum())}
            | diagnostics
            | {"notes": notes},
        )

    def _penalty_by_evidence(self, training: Choices, start: np.ndarray) -> tuple[float, Optimum]:
        """MacKay's rule: the prior's precision is the number of well-determined weights over their squared size."""
        proposal = 1.0
        for _ in range(10):
            l2, optimum = proposal, self._maximise(training, proposal, start, "search")
            assert optimum.derivatives is not None
            start, curvatures = (
                optimum.parameters,
                np.linalg.eigvalsh(optimum.derivatives.information).clip(0),
            )
            proposal = float(
                np.clip(np.sum(curvatures / (curvatures + l2)) / (start @ start + 1e-12), 1e-4, 1e4)
            )
            if 0.7 < proposal / l2 < 1.4:
                break
        return l2, optimum

    def _penalty_by_hold_out(
        self, training: Choices, held_out: Choices, start: np.ndarray
    ) -> tuple[float, Optimum]:
        """Weaker and weaker, for as long as the held-out episodes gain by more than a standard error."""
        best: tuple[float, Optimum, np.ndarray] | None = None
        for l2 in NETWORK_PENALTIES if self._network else PENALTIES:
            # A strong penalty can flatten a network for good, so each starts afresh.
            optimum = self._maximise(
                training, l2, best[1].parameters if best and not self._network else start, "search"
            )
            scores = held_out.by_episode @ optimum.solution.log_probabilities(held_out)
            self.metrics[-1]["held_out_log_likelihood"] = scores.sum() / held_out.counts.sum()
            if (
                best
                and (gains := scores - best[2]).mean() <= gains.std() / np.sqrt(len(gains))
                and self._learned(best[1])
            ):
                break
            best = l2, optimum, scores
        assert best is not None
        return best[:2]

    def _learned(self, optimum: Optimum) -> bool:
        return bool(np.abs(optimum.parameters).max() > 1e-2)

    def _maximise(self, choices: Choices, l2: float, start: np.ndarray, stage: str) -> Optimum:
        steps, features, network = choices.counts.sum(), self._scaled, self._network

        def report(value: float) -> None:
            self.metrics.append(
                {"iteration": len(self.metrics), "stage": stage, "l2": l2, "log_likelihood": value / steps}
            )
            self._advance(1, f"log-likelihood {value / steps:.4f}")

        if self._second_order:
            optimum = newton(self._model, features, choices, l2, start, self._limit or 100, report)
            if l2 == 0 and runs_away(optimum, choices):
                return replace(optimum, converged=False)
            return optimum
        if network is None:
            reward, pull_back = features.reward, lambda _, pairs: features.totals(pairs)
        else:
            matrix = dense(self._features.matrix)

            def reward(parameters: np.ndarray) -> np.ndarray:  # type: ignore[misc]
                return features.table(replace(network, parameters=parameters)(matrix))

            def pull_back(parameters: np.ndarray, pairs: np.ndarray) -> np.ndarray:
                return replace(network, parameters=parameters).gradient(matrix, features.row_weights(pairs))

        optimum = lbfgs(self._model, reward, pull_back, choices, l2, start, self._limit or 1_000, report)
        report(log_likelihood(optimum.solution, choices))
        return optimum

    def _start(self) -> np.ndarray:
        """Zero if that gives a policy. In a graph with loops, every step must cost something."""
        if self._network:
            return self._network.parameters
        features = self._scaled
        if self._model.accepts(features.reward(zero := np.zeros(len(features)))):
            return zero
        if not self._second_order:
            raise IrlkitError("The path model takes a linear reward with at most some hundreds of features.")
        matrix = dense(features.matrix)
        costly = np.linalg.lstsq(matrix, -1.0 * matrix.any(1))[0]
        for size in 2.0 ** np.arange(12):
            if self._model.accepts(features.reward(size * costly)):
                return 1.5 * size * costly
        raise IrlkitError(
            "No weights make every loop costly, so trips would never end. Add a feature for each step: +step."
        )

    def _form(
        self, optimum: Optimum, choices: Choices, l2: float, diagnostics: dict[str, Any]
    ) -> tuple[Form, list[str]]:
        features = self._features
        if self._network:
            return replace(self._network, parameters=optimum.parameters), []
        weights = optimum.parameters / features.scale
        if optimum.derivatives is None:
            return LinearForm(features.names, weights), ["There are too many features for standard errors."]
        inference = infer(optimum.derivatives, choices, features, l2)
        diagnostics["unidentified"] = inference.unidentified
        return LinearForm(features.names, weights, inference.std_errors, inference.clusters), inference.notes
