"""(I − γ P_π)⁻¹, the operator behind every value and every occupancy."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import bicgstab, splu

from irlkit.envs.mdp import TabularMDP

_ALWAYS_FACTORISE = 1_000
_TOLERANCE = 1e-11
_MAX_SWEEPS = 100_000


def factorise(system: sparse.sparray) -> Any:
    """LU factors of an M-matrix. It needs no pivoting, so the ordering can serve sparsity alone."""
    return splu(
        sparse.csc_array(system), "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True}
    )


class Resolvent:
    """Factorised where the factors stay sparse. Elsewhere the states mix fast, so iteration is quick."""

    def __init__(self, mdp: TabularMDP, policy: np.ndarray, discount: float) -> None:
        self._system = sparse.eye_array(mdp.n_states, format="csr") - discount * mdp.under(policy)
        direct = mdp.n_states <= _ALWAYS_FACTORISE or mdp.has_narrow_cuts
        self._factors = factorise(self._system) if direct else None

    def values(self, rewards: np.ndarray) -> np.ndarray:
        """The discounted sum of per-state rewards of shape (S,) or (S, K)."""
        return self._factors.solve(rewards) if self._factors else _iterate(self._system, rewards)

    def visits(self, initial: np.ndarray) -> np.ndarray:
        """The discounted visits to each state, from mass `initial`."""
        return self._factors.solve(initial, "T") if self._factors else _iterate(self._system.T, initial)


def _iterate(system: sparse.sparray, right: np.ndarray) -> np.ndarray:
    if right.ndim == 2:
        return np.stack([_iterate(system, column) for column in right.T], 1)
    size = np.linalg.norm(right)
    if size == 0:
        return np.zeros_like(right)
    right = right / size  # SciPy's test for a breakdown is absolute.
    with np.errstate(all="ignore"):
        solution, _ = bicgstab(system, right, rtol=_TOLERANCE, maxiter=500)
        if not np.linalg.norm(right - system @ solution) < 1:
            solution = right.copy()
    # BiCGSTAB can stall on a nearly deterministic policy. Plain sweeps cannot.
    for _ in range(_MAX_SWEEPS):
        residual = right - system @ solution
        if np.linalg.norm(residual) <= 10 * _TOLERANCE:
            break
        solution += residual
    return solution * size
