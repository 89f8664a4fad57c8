"""Apprenticeship learning (Abbeel and Ng, 2004): a mixture of policies with the expert's feature expectations.

Each round takes w = μ_E − μ̄, where μ̄ is the nearest that the policies so far come to μ_E, and adds the
optimal policy for the reward w · φ. A mixture within t of μ_E is within t of the expert's value under
every reward with ‖w‖ ≤ 1.

The paper leaves the choice among the policies to a person. Here the result is their best mixture, which
needs no true reward. The reward that is returned is the w whose own policy came nearest to the expert.
"""

from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from irlkit.algorithms.matching.responses import mixture_weights
from irlkit.algorithms.matching.rounds import Matching, MatchingOptions
from irlkit.errors import IrlkitError
from irlkit.training.algorithm import Metrics, Problem, Result


class Options(MatchingOptions):
    method: Literal["max-margin", "projection"] = "max-margin"
    """max-margin projects onto all the policies so far; projection onto the line to the latest."""
    max_iterations: PositiveInt | None = None
    """A ceiling on rounds: by default 100, or 10 with a deep solver."""
    tolerance: NonNegativeFloat = 0.005
    """Stop when no policy can shrink the distance to the expert by this share of the expert's own norm."""


def project(mean: np.ndarray, latest: np.ndarray, expert: np.ndarray) -> np.ndarray:
    """The point between `mean` and `latest` that is nearest to `expert`."""
    direction = latest - mean
    return mean + np.clip(direction @ (expert - mean) / (direction @ direction or 1), 0, 1) * direction


def fit(problem: Problem, options: Options) -> "Apprenticeship":
    return Apprenticeship(problem, options)


class Apprenticeship(Matching):
    remembered = "_mean"

    def __init__(self, problem: Problem, options: Options) -> None:
        super().__init__(problem, options, options.max_iterations, usual_rounds=100)
        self._options = options
        self._mean: np.ndarray | None = None
        """μ̄."""

    def result(self) -> Result:
        gaps = self.gaps
        shares = mixture_weights(gaps)
        return self.completed(
            self.responder.mixed(self.responses, shares, self.nearest),
            distance=float(np.linalg.norm(shares @ gaps)),
            distance_of_random=float(np.linalg.norm(gaps[0])),
            policies_mixed=int(np.count_nonzero(shares)),
        )

    def _iterate(self) -> Metrics:
        expert, mean = self.expert, self.responses[0].expectations if self._mean is None else self._mean
        if not (weights := expert - mean).any():
            raise IrlkitError(
                "A random policy already has the expert's feature expectations. Use features that tell them apart."
            )
        self.responses.append(latest := self.responder.respond(weights))
        # No mixture at all can come nearer than this.
        floor = max(0.0, weights @ (expert - latest.expectations) / np.linalg.norm(weights))
        if self._options.method == "projection":
            self._mean = project(mean, latest.expectations, expert)
        else:
            self._mean = mixture_weights(self.gaps) @ np.array([each.expectations for each in self.responses])
        distance = float(np.linalg.norm(expert - self._mean))
        enough = self._options.tolerance * np.linalg.norm(expert)
        self.converged = bool(distance - floor * self.responder.is_exact <= enough)
        return {"distance": distance}
