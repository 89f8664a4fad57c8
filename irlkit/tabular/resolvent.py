"""Solve the linear systems (I − γ P_π) x = b behind a policy's values and visits."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import SuperLU, bicgstab, splu
from threadpoolctl import ThreadpoolController

from irlkit.envs.mdp import TabularMDP

MAX_SWEEPS = 100_000
LARGE = 20_000
"""From this many states on, a factorisation costs as much as dozens of iterations, and threads pay."""

_ALWAYS_FACTORISE = 1_000
_TOLERANCE = 1e-11
_COLUMNS_AT_ONCE = 8


def factorise(system: sparse.sparray) -> SuperLU:
    """Return the LU factors of an M-matrix. It needs no pivoting, so the ordering can serve sparsity alone.

    The factors have few dense blocks, so narrow panels save a third of the time.
    """
    return splu(
        sparse.csc_array(system),
        "MMD_AT_PLUS_A",
        diag_pivot_thresh=0.0,
        relax=4,
        panel_size=4,
        options={"SymmetricMode": True},
    )


def has_sparse_factors(mdp: TabularMDP) -> bool:
    return mdp.n_states <= _ALWAYS_FACTORISE or mdp.has_narrow_cuts


class Resolvent:
    """The operator (I − γ P_π)⁻¹, which gives a policy's values and discounted visits.

    It is factorised where the factors stay sparse. Elsewhere the states mix fast, so iteration is quick.
    """

    def __init__(self, mdp: TabularMDP, policy: np.ndarray, discount: float) -> None:
        self.policy = policy
        self._system = _system(mdp, policy, discount)
        self._factors = factorise(self._system) if has_sparse_factors(mdp) else None

    def values(self, rewards: np.ndarray) -> np.ndarray:
        """Return the discounted sum of per-state rewards of shape (S,) or (S, K)."""
        return self._solve(rewards, transposed=False)

    def visits(self, initial: np.ndarray) -> np.ndarray:
        """Return the discounted visits to each state, from the mass `initial`."""
        return self._solve(initial, transposed=True)

    def _solve(self, right: np.ndarray, transposed: bool) -> np.ndarray:
        def solve(block: np.ndarray) -> np.ndarray:
            if self._factors:
                return self._factors.solve(block, "T" if transposed else "N")
            if block.ndim == 2 and not transposed:
                return _sweep_together(self._system, block)
            return _iterate(self._system.T if transposed else self._system, block)

        if len(right) < LARGE or right.ndim == 1 or right.shape[1] <= _COLUMNS_AT_ONCE:
            return solve(right)
        blocks = np.split(right, range(_COLUMNS_AT_ONCE, right.shape[1], _COLUMNS_AT_ONCE), 1)
        if not self._factors:  # Sweeps are limited by the cache, for which threads would only compete.
            return np.hstack([solve(block) for block in blocks])
        # The blocks take over the threads of BLAS, so OMP_NUM_THREADS and a sweep's limit hold here too.
        blas = ThreadpoolController().select(user_api="blas")
        count = min((pool["num_threads"] for pool in blas.info()), default=1)
        with blas.limit(limits=1), ThreadPoolExecutor(count) as threads:
            return np.hstack(list(threads.map(solve, blocks)))


def rough_values(
    mdp: TabularMDP, policy: np.ndarray, discount: float, rewards: np.ndarray
) -> np.ndarray | None:
    """Return a policy's values to about 1%, or None if iteration does not get there sooner than factorising would."""
    size = np.linalg.norm(rewards)  # SciPy's test for a breakdown is absolute.
    with np.errstate(all="ignore"):
        values, failed = bicgstab(_system(mdp, policy, discount), rewards / size, rtol=1e-2, maxiter=80)
    return None if failed else values * size


def _system(mdp: TabularMDP, policy: np.ndarray, discount: float) -> sparse.csr_array:
    return sparse.eye_array(mdp.n_states, format="csr") - discount * mdp.under(policy)


def _sweep_together(system: sparse.csr_array, right: np.ndarray) -> np.ndarray:
    """Solve for several columns by sweeps, which read the matrix once for all, and leave the rest to `_iterate`.

    Memory traffic sets the cost, so the sweeps are in single precision. A second round refines the first.
    """
    indices = (each.astype(np.int32) for each in (system.indices, system.indptr))
    single = sparse.csr_array((system.data.astype(np.float32), *indices), system.shape)
    of_constant = _iterate(system, np.ones(len(right)))
    solution, residual = np.zeros(right.shape), right
    for _ in range(2):
        sizes = _norms(residual) + 1e-300
        varying, level = _sweeps(single, np.array(residual / sizes, np.float32, order="C"))
        solution += sizes * (varying + np.outer(of_constant, level))
        residual = right - system @ solution
    for k in np.flatnonzero(_norms(residual) > _TOLERANCE * _norms(right)):
        solution[:, k] += _iterate(system, residual[:, k])
    return solution


def _sweeps(system: sparse.csr_array, residual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sweep columns of norm 1 while that is quick. Return their solution, and the constant that is left unsolved.

    Where the states mix fast, only a constant residual shrinks slowly, so it is taken out of each sweep.
    """
    solution, level = np.zeros_like(residual), np.zeros(residual.shape[1])
    averaging, error, previous = np.full(len(residual), 1 / len(residual), residual.dtype), 1.0, np.inf
    while 1e-6 < error < 0.7 * previous:
        mean = averaging @ residual
        residual -= mean
        level += mean
        solution += residual
        residual -= system @ residual
        previous, error = error, _norms(residual).max()
    return solution, level


def _norms(columns: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("sk,sk->k", columns, columns))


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
    for _ in range(MAX_SWEEPS):
        residual = right - system @ solution
        if np.linalg.norm(residual) <= 10 * _TOLERANCE:
            break
        solution += residual
    return solution * size
