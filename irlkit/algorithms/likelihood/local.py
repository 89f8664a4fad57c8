"""The local likelihood of continuous actions (Levine and Koltun, 2012).

Around each demonstrated step, the dynamics are taken as linear and the reward as quadratic. A backward Riccati pass
then makes the soft-optimal policy Gaussian, with the demonstrated action plus k as its mean, and precision Λ = −Q_uu:

    log π(u | x) = −½ kᵀ Λ k + ½ log |Λ| + constant.

That is exact for linear dynamics and a quadratic reward. Matrices are over (1, δx, δu), so that one of them holds a
function's gradient as well as its Hessian, and they are of costs, which are minus the rewards.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

_STEP = 1e-6
_NULL = 1e-8
"""Below this share of the information, a direction is taken to be the error of the finite differences."""


def _vecmat(vectors: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """vᵀM for each pair, as `np.vecmat` gives from NumPy 2.2 on."""
    return np.einsum("...i,...ij->...j", vectors, matrices)


@dataclass(frozen=True, eq=False)
class LocalPolicy:
    offsets: np.ndarray
    """k, the mean action less the demonstrated one: (..., N, m)."""
    precisions: np.ndarray
    """Λ: (..., N, m, m)."""


@dataclass(frozen=True, eq=False)
class LocalModels:
    """The models around N steps, which lie end to end in pieces of episodes."""

    transitions: np.ndarray
    """(N, 1 + n, 1 + n + m): gives the next (1, δx), around the next step or, after a piece's last, around itself."""
    gradients: np.ndarray
    """(N, K, n + m), of the features."""
    hessians: np.ndarray
    """(N, K, n + m, n + m), or only one if the features are quadratic."""
    lasts: np.ndarray
    """The last step of each piece."""
    goes_on: np.ndarray
    """For each piece, whether the expert expected a future after it."""
    discount: float
    is_exact: bool
    """Whether the dynamics are linear and the features quadratic, so that a model holds far ahead too."""

    def policy(self, weights: np.ndarray) -> LocalPolicy:
        """Run the backward pass for (P, K) weights, on every piece at once."""
        count, n, size = self.transitions.shape
        lengths = np.diff(self.lasts, prepend=-1)
        order = np.argsort(-lengths, kind="stable")
        lasts, lengths = self.lasts[order], lengths[order]
        V = self._future(weights, lasts) * self.goes_on[order, None, None]
        offsets, precisions = (
            np.empty((len(weights), count, size - n)),
            np.empty((len(weights), count, size - n, size - n)),
        )
        for back in range(lengths[0]):
            at = lasts[lengths > back] - back
            F = self.transitions[at]
            Q = self._costs(weights, at) + self.discount * F.mT @ V[:, : len(at)] @ F
            gains = -np.linalg.solve(Q[..., n:, n:], Q[..., n:, :n])
            V = Q[..., :n, :n] + Q[..., :n, n:] @ gains
            V = (V + V.mT) / 2
            offsets[:, at], precisions[:, at] = gains[..., 0], Q[..., n:, n:]
        return LocalPolicy(offsets, precisions)

    def _costs(self, weights: np.ndarray, at: np.ndarray) -> np.ndarray:
        size = self.transitions.shape[2]
        costs = np.zeros((len(weights), len(at), size, size))
        costs[..., 0, 1:] = costs[..., 1:, 0] = -np.tensordot(weights, self.gradients[at], (1, 1))
        hessians = self.hessians[at] if len(self.hessians) > 1 else self.hessians
        costs[..., 1:, 1:] = -np.tensordot(weights, hessians, (1, 1))
        return costs

    def _future(self, weights: np.ndarray, at: np.ndarray) -> np.ndarray:
        """Return the cost to go if these steps' models held on, by the doubling form of the Riccati recursion."""
        n, costs = self.transitions.shape[1], self._costs(weights, at)
        if not self.is_exact:
            # A cost that curves downwards here would seem to fall for ever, so it is flattened.
            eigenvalues, axes = np.linalg.eigh(costs[..., 1:, 1:])
            floor = 1e-9 * np.abs(eigenvalues).max()
            costs[..., 1:, 1:] = axes * np.maximum(eigenvalues, floor)[..., None, :] @ axes.mT
        A, B = np.split(np.sqrt(self.discount) * self.transitions[at], [n], 2)
        inverse, cross = np.linalg.inv(costs[..., n:, n:]), costs[..., n:, :n]
        A, G, V = A - B @ inverse @ cross, B @ inverse @ B.mT, costs[..., :n, :n] - cross.mT @ inverse @ cross
        for _ in range(10 if self.is_exact else 4):  # 1,024 steps ahead, or 16.
            if np.abs(A[..., 1:, 1:]).max() < 1e-9:
                break
            W = np.linalg.inv(np.eye(n) + G @ V)
            A, G, V = A @ W @ A, G + A @ W @ G @ A.mT, V + A.mT @ V @ W @ A
        return V


@dataclass(frozen=True, eq=False)
class LocalFit:
    """The objective `share` · Σ log π − ½ Σ kᵀ `noise_precision` k, at some weights.

    Its second term is for an expert whose noise is not shaped as Λ⁻¹, and fits the mean action alone.
    """

    models: LocalModels
    weights: np.ndarray
    policy: LocalPolicy
    noise_precision: np.ndarray | float = 0.0
    share: float = 1.0
    converged: bool = False

    @classmethod
    def at(cls, models: LocalModels, weights: np.ndarray) -> Self | None:
        """Return None where the weights make some action's value curve upwards, so that none is best."""
        with np.errstate(all="ignore"):
            try:
                policy = models.policy(weights[None])
                is_proper = np.isfinite(
                    np.linalg.cholesky(policy.precisions) + policy.offsets[..., None]
                ).all()
            except np.linalg.LinAlgError:
                return None
        return (
            cls(models, weights, LocalPolicy(policy.offsets[0], policy.precisions[0])) if is_proper else None
        )

    @property
    def log_probs(self) -> np.ndarray:
        k, precisions = self.policy.offsets, self.policy.precisions
        return (
            np.linalg.slogdet(precisions / (2 * np.pi))[1] - np.einsum("ni,nij,nj->n", k, precisions, k)
        ) / 2

    @property
    def objective(self) -> float:
        k = self.policy.offsets
        return self.share * self.log_probs.sum() - np.sum(np.dot(k, self.noise_precision) * k) / 2

    def maximised(self, max_iterations: int) -> Self:
        """Maximise by Fisher scoring, damped as far as a step needs in order to gain."""
        fit = self
        for _ in range(max_iterations):
            scores, jacobian = fit.scores()
            units, information = standardised(jacobian)
            gradient = scores.sum(0) / units
            if (expected_gain := gradient @ np.linalg.pinv(information, _NULL, True) @ gradient / 2) < 1e-3:
                return replace(fit, converged=True)
            for damping in (0, *np.geomspace(1e-5, 1e3, 9)):
                step = np.linalg.pinv(information + damping * np.eye(len(units)), _NULL, True) @ gradient
                if trial := self.at(self.models, fit.weights + step / units):
                    trial = replace(fit, weights=trial.weights, policy=trial.policy)
                    if trial.objective > fit.objective + 0.1 * gradient @ step:
                        fit = trial
                        break
            else:
                return replace(fit, converged=bool(expected_gain < 0.1))
        return fit

    def scores(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each step's (N, K) score, and the matrix J for which JᵀJ is the Fisher information."""
        sizes = _STEP * (np.abs(self.weights) + 1e-2 * np.abs(self.weights).max())
        jacobian = self.distance_to(self.models.policy(self.weights + np.diag(sizes))) / sizes[:, None, None]
        k = self.policy.offsets
        z = _vecmat(k, np.linalg.cholesky(self.policy.precisions))
        surplus = np.eye(k.shape[1]) - z[:, :, None] * z[:, None]
        residuals = np.hstack(
            [-_vecmat(k, self._root), np.sqrt(self.share / 2) * surplus.reshape(len(k), -1)]
        )
        return np.einsum("knd,nd->nk", jacobian, residuals), jacobian.reshape(len(sizes), -1).T

    def distance_to(self, others: LocalPolicy) -> np.ndarray:
        """Return (P, N, m + m²) changes from this policy to nearby ones, in the Fisher metric."""
        whiten = np.linalg.inv(np.linalg.cholesky(self.policy.precisions))
        of_means = _vecmat(others.offsets - self.policy.offsets, self._root)
        of_precisions = (
            np.sqrt(self.share / 2) * whiten @ (others.precisions - self.policy.precisions) @ whiten.mT
        )
        return np.concatenate([of_means, of_precisions.reshape(*of_means.shape[:2], -1)], 2)

    @property
    def _root(self) -> np.ndarray:
        return np.linalg.cholesky(self.share * self.policy.precisions + self.noise_precision)


def standardised(jacobian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the units in which each weight has information 1, and the information in them, cleared of rounding."""
    units = np.linalg.norm(jacobian, axis=0)
    units = np.where(units > _NULL * units.max(), units, units.max())
    eigenvalues, axes = np.linalg.eigh(jacobian.T @ jacobian / np.outer(units, units))
    return units, axes * (eigenvalues * (eigenvalues > _NULL * eigenvalues.max())) @ axes.T
