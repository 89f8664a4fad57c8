"""Which of several types made each choice: one type for each episode, or a Markov chain of them within it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import log_softmax, logsumexp

_PRIOR_COUNT = 1e-3
"""Keeps every probability above 0."""


@dataclass(frozen=True, eq=False)
class Posterior:
    types: np.ndarray
    """(N, K): the probability of each type at each step, given the whole episode."""
    log_probs: np.ndarray
    """Of each choice, given the episode's earlier ones. Their sum is the log-likelihood."""
    moves: np.ndarray | None
    """(N, K, K), if types switch: the probability of each pair of types at the step before and at this one."""


@dataclass(frozen=True, eq=False)
class LatentTypes:
    initial: np.ndarray
    """The probability that an episode starts with each type."""
    switches: np.ndarray | None = None
    """(K, K): the probability of the next step's type, given this one's. None if an episode keeps its type."""

    @classmethod
    def even(cls, count: int, switching: bool) -> Self:
        initial = np.full(count, 1 / count)
        return cls(initial, 0.9 * np.eye(count) + 0.1 * initial if switching else None)

    def infer(self, log_probs: np.ndarray, is_first: np.ndarray) -> Posterior:
        """The E-step, from each choice's (N, K) log-probability under each type. Episodes lie end to end."""
        log_probs = np.maximum(log_probs, -500)
        if self.switches is None:
            return self._by_episode(log_probs, is_first)
        peak = log_probs.max(1)
        likelihoods = np.exp(log_probs - peak[:, None])
        # A start forgets the type before it, so that all the episodes make one chain.
        steps = np.where(is_first[:, None, None], self.initial, self.switches) * likelihoods[:, None]
        forward = _running_products(steps)[:-1]
        backward = _running_products(steps[::-1].swapaxes(1, 2))[-2::-1]
        joint = forward[:, :, None] * steps
        moves = _normalised(joint * backward[:, None])
        total = np.log(np.einsum("nij->n", joint)) + peak
        return Posterior(np.einsum("nij->nj", moves), total, moves * ~is_first[:, None, None])

    def updated(self, posterior: Posterior, is_first: np.ndarray) -> Self:
        """The M-step: expected counts, as shares."""
        initial = posterior.types[is_first].sum(0) + _PRIOR_COUNT
        switches = None if posterior.moves is None else _normalised(posterior.moves.sum(0) + _PRIOR_COUNT)
        return type(self)(initial / initial.sum(), switches)

    def reordered(self, order: np.ndarray) -> Self:
        return type(self)(
            self.initial[order], None if self.switches is None else self.switches[order][:, order]
        )

    def _by_episode(self, log_probs: np.ndarray, is_first: np.ndarray) -> Posterior:
        starts, episode = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        earlier = np.cumsum(log_probs, 0) - log_probs
        predicted = log_softmax(np.log(self.initial) + earlier - earlier[starts][episode], 1)
        types = np.exp(log_softmax(np.log(self.initial) + np.add.reduceat(log_probs, starts), 1))
        return Posterior(types[episode], logsumexp(predicted + log_probs, 1), None)


def _running_products(matrices: np.ndarray) -> np.ndarray:
    """Return 1ᵀ M₀ ⋯ Mₜ₋₁ for t = 0 … N, each scaled to sum to 1.

    Multiplying neighbours in pairs halves the problem, so the recursion takes log N steps in Python, and not N.
    """
    count, size = matrices.shape[:2]
    vectors = np.full((count + 1, size), 1 / size)
    if count:
        vectors[::2] = _running_products(_normalised(matrices[:-1:2] @ matrices[1::2]))
        vectors[1::2] = _normalised(np.einsum("ni,nij->nj", vectors[:-1:2], matrices[::2]))
    return vectors


def _normalised(array: np.ndarray) -> np.ndarray:
    """Scale each item along the first axis to sum to 1."""
    flat = array.reshape(len(array), np.prod(array.shape[1:]))
    return (flat / (flat @ np.ones((flat.shape[1], 1)))).reshape(array.shape)
