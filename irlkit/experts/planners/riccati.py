"""The linear-quadratic regulator, and the local models that it is applied to.

For deviations x and u, with z = (x, u):   x′ = F z + drift,   cost = g·z + ½ zᵀ H z.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from irlkit.experts.planners.copies import StateModel

_STEP = 3e-3
_MOST_SWEEPS = 5000


@dataclass(frozen=True, eq=False)
class Local:
    f: np.ndarray
    g: np.ndarray
    h: np.ndarray
    drift: np.ndarray


@dataclass(frozen=True, eq=False)
class Law:
    """u = offset + gain x."""

    offset: np.ndarray
    gain: np.ndarray


@dataclass(frozen=True, eq=False)
class CostToGo:
    """slope·x + ½ xᵀ curvature x."""

    slope: np.ndarray
    curvature: np.ndarray


def local_models(model: StateModel, states: np.ndarray, actions: np.ndarray) -> list[Local]:
    """By finite differences. Cost is the reward's negative, with any concave direction flattened."""
    n, size = states.shape[1], states.shape[1] + actions.shape[1]
    # A simulator clips its actions, so on a bound the differences are taken just inside it.
    margin = np.minimum(_STEP, (model.high - model.low) / 2)
    points = np.hstack([states, actions.clip(model.low + margin, model.high - margin)])
    # Cross terms take a step for each pair, which only a small state can afford.
    unit, pairs = np.eye(size), list(combinations(range(size), 2)) if size <= 8 else []
    probes = points[:, None] + _STEP * np.vstack(
        [np.zeros(size), unit, -unit, *(unit[i] + unit[j] for i, j in pairs)]
    )
    following, rewards = model.step(*np.hsplit(probes.reshape(-1, size), [n]))
    models = []
    for state, after, cost in zip(
        states, following.reshape(len(points), -1, n), -rewards.reshape(len(points), -1), strict=True
    ):
        up, down = slice(1, 1 + size), slice(1 + size, 1 + 2 * size)
        h = np.diag(cost[up] + cost[down] - 2 * cost[0])
        for (i, j), both in zip(pairs, cost[1 + 2 * size :], strict=True):
            h[i, j] = h[j, i] = both - cost[1 + i] - cost[1 + j] + cost[0]
        curvatures, axes = np.linalg.eigh(h / _STEP**2)
        f, g = (after[up] - after[down]).T / (2 * _STEP), (cost[up] - cost[down]) / (2 * _STEP)
        models.append(Local(f, g, axes * curvatures.clip(0) @ axes.T, after[0] - state))
    return models


def backup(
    local: Local, ahead: CostToGo, damping: float, bounds: tuple[np.ndarray, np.ndarray] | None = None
) -> tuple[Law, CostToGo]:
    """One step of the Riccati recursion. An action that `bounds` hold gets no feedback (Tassa et al., 2014)."""
    n = len(ahead.slope)
    q = local.g + local.f.T @ (ahead.slope + ahead.curvature @ local.drift)
    qq = local.h + local.f.T @ ahead.curvature @ local.f
    q_u, q_ux, q_uu = q[n:], qq[n:, :n], qq[n:, n:]
    damped = q_uu + damping * np.eye(len(q_u))
    offset, free = _minimum_within(damped, q_u, bounds)
    gain = np.zeros(q_ux.shape)
    gain[free] = -np.linalg.solve(damped[free][:, free], q_ux[free])
    slope = q[:n] + gain.T @ (q_uu @ offset + q_u) + q_ux.T @ offset
    curvature = qq[:n, :n] + gain.T @ (q_uu @ gain + q_ux) + q_ux.T @ gain
    return Law(offset, gain), CostToGo(slope, (curvature + curvature.T) / 2)


def steady_law(local: Local, damping: float = 0.0) -> tuple[Law, CostToGo]:
    """For an endless horizon: the recursion, until the law settles. `curvature` then solves the algebraic equation."""
    n = len(local.drift)
    law, ahead = backup(local, CostToGo(np.zeros(n), local.h[:n, :n]), damping)
    for sweep in range(_MOST_SWEEPS):
        before, (law, ahead) = law, backup(local, ahead, damping)
        change = np.abs(law.gain - before.gain).max() + np.abs(law.offset - before.offset).max()
        if (
            sweep > n and change <= 1e-10 * (np.abs(law.gain).max() + np.abs(law.offset).max())
        ) or ahead.curvature.max() > 1e14:
            break
    return law, ahead


def _minimum_within(
    h: np.ndarray, g: np.ndarray, bounds: tuple[np.ndarray, np.ndarray] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Of g·u + ½ uᵀ H u in a box, by coordinate descent from the clipped minimum; and which coordinates are free."""
    u = -np.linalg.solve(h, g)
    if bounds is None or ((bounds[0] < u) & (u < bounds[1])).all():
        return u, np.ones(len(u), bool)
    (low, high), u = bounds, u.clip(*bounds)
    for i in list(range(len(u))) * (20 if len(u) > 1 else 0):
        u[i] = min(max(u[i] - (g[i] + h[i] @ u) / h[i, i], low[i]), high[i])
    return u, (low < u) & (u < high)
