"""What EPIC and STARC share. Each turns a reward into a vector that shaping leaves alone, and compares directions."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

Metric = Literal["epic", "starc"]
METRICS: tuple[Metric, ...] = ("epic", "starc")

_ROUNDING = 1e-10


@dataclass(frozen=True, eq=False)
class Canonical:
    vector: np.ndarray
    size: float
    """The largest value that went into it, against which rounding is judged."""

    def direction(self, weights: np.ndarray) -> np.ndarray | None:
        """None for a reward that is constant, but for shaping."""
        scaled = np.sqrt(weights / weights.sum()) * self.vector
        length = np.linalg.norm(scaled)
        return scaled / length if length > _ROUNDING * self.size else None


def distance_between(one: Canonical, other: Canonical, weights: np.ndarray) -> float:
    """½ ‖x̂ − ŷ‖, which is √((1 − ρ) / 2) for the correlation ρ. NaN if either has no direction."""
    x, y = one.direction(weights), other.direction(weights)
    return math.nan if x is None or y is None else min(float(np.linalg.norm(x - y)) / 2, 1.0)


def deshaped(
    paid: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    ends: np.ndarray,
    weights: np.ndarray,
    discount: float,
) -> Canonical:
    """EPIC's C(R) = R(s, a, s′) + γ M(s′) − M(s) − c, where M(s) = E R(s, A, S′) is given `before` and `after`.

    M leaves the shaping by a constant potential, which is projected out. Where nothing ends that is Pearson's
    centring. Elsewhere it spares a bonus for each step, which does change what is best.
    """
    shaped, level = paid + discount * ~ends * after - before, discount * ~ends - 1
    vector = shaped - level * ((weights * level) @ shaped) / ((weights * level) @ level)
    return Canonical(vector, float(np.abs(paid).max()))
