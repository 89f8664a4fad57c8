"""Apprenticeship learning (Abbeel and Ng, 2004): a mixture of policies with the expert's feature expectations.

Each round takes w = μ_E − μ̄, where μ̄ is the nearest that the policies so far come to μ_E, and adds the
optimal policy for the reward w · φ. A mixture within t of μ_E is within t of the expert's value under
every reward with ‖w‖ ≤ 1.

The paper leaves the choice among the policies to a person. Here the result is their best mixture, which
needs no true reward. The reward that is returned is the w whose own policy came nearest to the expert.
"""

from dataclasses import replace
from functools import partial, reduce
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt
from scipy.optimize import nnls

from irlkit.algorithms.best_response import MatchingOptions
from irlkit.algorithms.matching import FeatureMatching
from irlkit.errors import IrlkitError
from irlkit.training.algorithm import Metrics, Problem, Result


class Options(MatchingOptions):
    method: Literal["max-margin", "projection"] = "max-margin"
    """The paper's two algorithms. max-margin uses all the policies so far; projection uses the latest one."""
    max_iterations: PositiveInt | None = None
    """The most rounds: by default 100, or 10 with a deep solver."""
    tolerance: NonNegativeFloat = 0.005
    """Stop when no policy can come nearer to the expert's feature expectations by this share of their norm."""


def project(mean: np.ndarray, latest: np.ndarray, expert: np.ndarray) -> np.ndarray:
    """The point between `mean` and `latest` that is nearest to `expert`."""
    direction = latest - mean
    return mean + np.clip(direction @ (expert - mean) / (direction @ direction or 1), 0, 1) * direction


def mixture_weights(gaps: np.ndarray) -> np.ndarray:
    """The convex weights λ that minimise ‖Σ λⱼ gapsⱼ‖."""
    # Minimising ‖Gᵀλ‖² + (Σλ − 1)² over λ ≥ 0 finds the same point, but for its scale.
    system = np.vstack([gaps.T / (np.linalg.norm(gaps, axis=1).min() or 1), np.ones(len(gaps))])
    weights, _ = nnls(system, np.eye(1, len(system), len(system) - 1)[0], maxiter=100 * len(gaps))
    return weights / weights.sum()


def nearest_point(matching: FeatureMatching, method: str) -> np.ndarray:
    """Return μ̄, the nearest that the policies so far come to μ_E."""
    if method == "projection":
        return reduce(partial(project, expert=matching.mu_expert), matching.feature_expectations)
    return mixture_weights(matching.gaps) @ matching.feature_expectations


def step(matching: FeatureMatching, options: Options) -> Metrics:
    mu_expert = matching.mu_expert
    if not (weights := mu_expert - nearest_point(matching, options.method)).any():
        raise IrlkitError(
            "A random policy already has the expert's feature expectations. Use features that tell them apart."
        )
    mu = matching.add_best_response(weights)
    distance = float(np.linalg.norm(mu_expert - nearest_point(matching, options.method)))
    # If the response was exact, no mixture at all can come nearer than this.
    lower_bound = matching.is_exact * max(0.0, weights @ (mu_expert - mu) / np.linalg.norm(weights))
    matching.converged = bool(distance - lower_bound <= options.tolerance * np.linalg.norm(mu_expert))
    return {"distance": distance}


def best_mixture(matching: FeatureMatching) -> Result:
    gaps = matching.gaps
    shares = mixture_weights(gaps)
    result = matching.best_response.result_of_mixture(matching.responses, shares, matching.nearest)
    diagnostics = {
        "distance": float(np.linalg.norm(shares @ gaps)),
        "distance_of_random": float(np.linalg.norm(gaps[0])),
        "policies_mixed": int(np.count_nonzero(shares)),
    }
    return replace(result, diagnostics=diagnostics | result.diagnostics)


def fit(problem: Problem, options: Options) -> FeatureMatching:
    return FeatureMatching(problem, options, partial(step, options=options), best_mixture, tabular_rounds=100)
