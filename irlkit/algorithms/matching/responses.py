"""Best responses: a policy for given weights, and its feature expectations μ = E Σ γᵗ φ(sₜ, aₜ)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import nnls

from irlkit.models.features import dense
from irlkit.stateful import Resumable
from irlkit.training.algorithm import Result


@dataclass(frozen=True, eq=False)
class Response:
    weights: np.ndarray
    """On features that are scaled to be comparable, as are the expectations."""
    policy: Any
    """A table of probabilities, or a network's weights."""
    visits: np.ndarray | None
    """(S,), discounted, where there is a table."""
    expectations: np.ndarray


@dataclass(frozen=True, eq=False)
class Expert:
    expectations: np.ndarray
    variance: np.ndarray
    """Of that estimate; never less than one visit more or less would make it."""

    @classmethod
    def of(cls, sums: Any, one_visit: np.ndarray | float) -> "Expert":
        """From each episode's discounted sum of features."""
        mean, episodes = dense(sums.mean(0)), sums.shape[0]
        return cls(mean, (dense((sums * sums).mean(0)) - mean**2 + one_visit**2 / episodes) / episodes)

    def most_alike(self, responses: list[Response]) -> Response:
        """By standard errors, so that no policy wins by copying the sample's luck."""
        return min(
            responses, key=lambda each: np.sum((each.expectations - self.expectations) ** 2 / self.variance)
        )


class BestResponse(Resumable, ABC):
    expert: Expert
    is_exact = False
    env_steps: int

    @property
    def is_spent(self) -> bool:
        """Whether too few steps are left for another response."""
        return False

    @abstractmethod
    def random(self) -> Response: ...

    @abstractmethod
    def respond(self, weights: np.ndarray) -> Response: ...

    @abstractmethod
    def alone(self, response: Response) -> Result:
        """Its policy, and the reward that it answers."""

    @abstractmethod
    def mixed(self, responses: list[Response], shares: np.ndarray, nearest: Response) -> Result:
        """The mixture as the policy, with the reward of `nearest`, scaled to length 1."""

    def close(self) -> None:
        """Release the environments."""


def mixture_weights(gaps: np.ndarray) -> np.ndarray:
    """The convex weights λ that minimise ‖Σ λⱼ gapsⱼ‖."""
    # Minimising ‖Gᵀλ‖² + (Σλ − 1)² over λ ≥ 0 finds the same point, but for its scale.
    system = np.vstack([gaps.T / (np.linalg.norm(gaps, axis=1).min() or 1), np.ones(len(gaps))])
    weights, _ = nnls(system, np.eye(1, len(system), len(system) - 1)[0], maxiter=100 * len(gaps))
    return weights / weights.sum()
