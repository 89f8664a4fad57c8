"""Fitting a reward by penalised maximum likelihood, with the penalty chosen from the data."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from irlkit.algorithms.likelihood.choices import ChoiceModel, Choices
from irlkit.algorithms.likelihood.families import Family, Linear
from irlkit.algorithms.likelihood.inference import is_separated
from irlkit.algorithms.likelihood.optimise import Optimum, lbfgs, log_likelihood, newton
from irlkit.models.reward_forms import Form
from irlkit.progress import Advance

DEFAULT_PENALTY = 0.1
"""For L-BFGS, where no episode can be held out to choose one."""


@dataclass
class Estimator:
    model: ChoiceModel
    family: Family
    max_iterations: int | None
    advance: Advance
    metrics: list[dict[str, Any]] = field(default_factory=list)

    def estimate(
        self, choices: Choices, l2: float | None, holdout: float, rng: np.random.Generator
    ) -> tuple[Form, Optimum, dict[str, Any]]:
        """First without the held-out episodes, to choose the penalty and judge the fit; then with all."""
        training, held_out = (
            choices.split(holdout, rng) if holdout and choices.episodes > 1 else (choices, None)
        )
        start = self.family.start(self.model)
        if l2 is None:
            l2, optimum = self._choose_penalty(training, held_out, start)
        else:
            optimum = self._maximise(training, l2, start)
        judgement = {}
        if held_out:
            judgement["held_out_log_likelihood"] = _per_step(optimum, held_out)
            ran_away = l2 == 0 and not optimum.converged
            optimum = self._maximise(choices, l2, start if ran_away else optimum.parameters, "final")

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
        return form, optimum, diagnostics | judgement | findings

    def _choose_penalty(
        self, training: Choices, held_out: Choices | None, start: np.ndarray
    ) -> tuple[float, Optimum]:
        if self.family.is_small and (unpenalised := self._maximise(training, 0.0, start)).converged:
            return 0.0, unpenalised
        if self.family.suits_newton:
            return self._penalty_by_evidence(training, start)
        if held_out:
            return self._penalty_by_hold_out(training, held_out, start)
        return DEFAULT_PENALTY, self._maximise(training, DEFAULT_PENALTY, start)

    def _penalty_by_evidence(self, training: Choices, start: np.ndarray) -> tuple[float, Optimum]:
        """MacKay's rule: the penalty is the number of well-determined weights over their squared size."""
        proposal = 1.0
        for _ in range(10):
            l2, optimum = proposal, self._maximise(training, proposal, start)
            assert optimum.derivatives is not None
            start = optimum.parameters
            curvatures = np.linalg.eigvalsh(optimum.derivatives.information).clip(0)
            well_determined = np.sum(curvatures / (curvatures + l2))
            proposal = float(np.clip(well_determined / (start @ start + 1e-12), 1e-4, 1e4))
            if 0.7 < proposal / l2 < 1.4:
                break
        return l2, optimum

    def _penalty_by_hold_out(
        self, training: Choices, held_out: Choices, start: np.ndarray
    ) -> tuple[float, Optimum]:
        """Weaker and weaker, for as long as the held-out episodes gain by more than a standard error."""
        best_scores = None
        for l2 in self.family.penalties:
            optimum = self._maximise(training, l2, start)
            scores = held_out.by_episode @ optimum.solution.log_probabilities(held_out)
            self.metrics[-1]["held_out_log_likelihood"] = _per_step(optimum, held_out)
            if best_scores is not None and (gains := scores - best_scores).mean() <= gains.std() / np.sqrt(
                len(gains)
            ):
                break
            # A strong penalty can flatten a network for good. That sets no standard, and is no place to start.
            flattened = np.abs(optimum.parameters).max() < 1e-2
            best, best_scores = (l2, optimum), None if flattened else scores
            start = optimum.parameters if isinstance(self.family, Linear) else start
        return best

    def _maximise(self, choices: Choices, l2: float, start: np.ndarray, stage: str = "search") -> Optimum:
        family = self.family

        def report(total: float) -> None:
            value = total / choices.counts.sum()
            self.metrics.append(
                {"iteration": len(self.metrics), "stage": stage, "l2": l2, "log_likelihood": value}
            )
            self.advance(1, f"log-likelihood {value:.4f}")

        if isinstance(family, Linear) and family.suits_newton:
            optimum = newton(
                self.model, family.scaled, choices, l2, start, self.max_iterations or 100, report
            )
            return replace(optimum, converged=False) if l2 == 0 and is_separated(optimum) else optimum
        limit = self.max_iterations or 1_000
        optimum = lbfgs(self.model, family.reward, family.vjp, choices, l2, start, limit, report)
        report(log_likelihood(optimum.solution, choices))
        return optimum


def _per_step(optimum: Optimum, choices: Choices) -> float:
    return log_likelihood(optimum.solution, choices) / float(choices.counts.sum())
