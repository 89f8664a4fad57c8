"""Turn action values into probabilities, at the temperature that best explains some choices."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import log_softmax

_BETAS = np.append(0, np.geomspace(1e-2, 1e4, 43))


@dataclass(frozen=True, eq=False)
class Boltzmann:
    """Probabilities ∝ exp(β Q + bias), for one of several Q."""

    which: int
    beta: float
    bias: np.ndarray

    @classmethod
    def fit(
        cls, q_values: list[np.ndarray], counts: np.ndarray, available: np.ndarray, with_bias: bool = True
    ) -> Self:
        """Maximise the likelihood of the (N, A) counts. The bias is 0, or the log of each action's frequency."""
        rows, total = counts.any(1), counts.sum()
        biases = [np.zeros(counts.shape[1])] + [np.log(counts.sum(0) + 0.5)] * with_bias
        options = [(which, bias) for which in range(len(q_values)) for bias in biases]
        gaps = [_gaps(q, available)[rows] for q in q_values]
        scores = [
            (
                counts[rows]
                * np.log(
                    _softmax(betas[:, None, None] * gaps[which] + bias, available[rows], total)
                    + ~available[rows]
                )
            ).sum((1, 2))
            for which, bias in options
            for betas in np.array_split(_BETAS, min(len(_BETAS), 1 + counts[rows].size // 20_000))
        ]
        option, beta = divmod(int(np.concatenate(scores).argmax()), len(_BETAS))
        return cls(options[option][0], _BETAS[beta], options[option][1])

    def __call__(
        self, q_values: list[np.ndarray], available: np.ndarray, n_training: float = np.inf
    ) -> np.ndarray:
        return _softmax(self.beta * _gaps(q_values[self.which], available) + self.bias, available, n_training)


def _softmax(logits: np.ndarray, available: np.ndarray, n_training: float) -> np.ndarray:
    """Return the softmax over the available actions, with none rarer than the training steps could have shown."""
    floor, uniform = 1 / (n_training + 2), available / available.sum(1, keepdims=True)
    return (1 - floor) * np.exp(log_softmax(np.where(available, logits, -np.inf), -1)) + floor * uniform


def _gaps(q: np.ndarray, available: np.ndarray) -> np.ndarray:
    """Return how far each action falls short of the best one, in units of the median shortfall."""
    usable = available & np.isfinite(q)
    best = np.where(usable, q, -np.inf).max(1, keepdims=True, initial=-1e300)
    gaps = np.where(usable, q - best, 0)
    gaps[-gaps <= 1e-10 * np.abs(best)] = 0
    gaps /= np.median(-gaps[gaps < 0]) if gaps.any() else 1
    return np.where(usable, gaps, -1e6)
