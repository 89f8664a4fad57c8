"""The cost weights of a noisy LQR expert, from its logs alone. SciPy's Riccati solver makes the expert."""

import warnings

import cyclopts
import numpy as np
import pandas as pd
from scipy.linalg import solve_discrete_are

import irlkit
from experiments.common import SEEDS, by_name, report, size, timed

# Two carts joined by a spring, each with its own motor.
A = np.eye(4) + 0.2 * np.array([[0, 1, 0, 0], [-1, -0.1, 1, 0], [0, 0, 0, 1], [1, 0, -1, -0.1]])
B = 0.2 * np.array([[0, 0], [1, 0], [0, 0], [0, 1]])
COSTS = pd.Series({"x1": 4.0, "v1": 1.0, "x2": 2.0, "v2": 3.0, "u1": 0.5, "u2": 1.5})


def logs(seed: int, episodes: int = 200, steps: int = 50, noise: float | None = None) -> irlkit.Demos:
    """Simulate the expert under disturbances. Its own noise is that of a soft-optimal policy, or else white."""
    rng, Q, R = np.random.default_rng(seed), np.diag(COSTS[:4]), np.diag(COSTS[4:])
    P = solve_discrete_are(A, B, Q, R)
    K = np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)
    covariance = np.linalg.inv(2 * (R + B.T @ P @ B)) if noise is None else noise**2 * np.eye(2)
    x, rows = 3 * rng.standard_normal((episodes, 4)), []
    for _ in range(steps):
        u = -x @ K.T + rng.multivariate_normal([0, 0], covariance, episodes)
        rows.append(pd.DataFrame(np.hstack([x, u]), columns=COSTS.index).assign(episode=range(episodes)))
        x = x @ A.T + u @ B.T + 0.05 * rng.standard_normal(x.shape)
    return irlkit.Demos.from_dataframe(pd.concat(rows), action=["u1", "u2"])


def worst_error(costs: np.ndarray, *, to_scale: bool = False) -> float:
    ratios = costs / COSTS.to_numpy()
    return float(np.abs(ratios / (ratios.mean() if to_scale else 1) - 1).max())


def main(repeats: int = 15) -> None:
    warnings.simplefilter("ignore")
    rows, covered = [], []
    for seed in SEEDS:
        seconds, soft = timed(lambda seed=seed: irlkit.fit("maxent", logs(seed)))
        white = irlkit.fit("maxent", logs(seed, noise=0.3))
        rows.append(
            {
                "soft": worst_error(-soft.reward.weights.to_numpy()),
                "white": worst_error(-white.reward.weights.to_numpy(), to_scale=True),
                "seconds": seconds,
            }
        )
    for seed in range(size(repeats)):
        table = irlkit.fit("maxent", logs(seed, 40, 25)).summary()[: len(COSTS)]
        covered.append((table["low"] <= -COSTS.to_numpy()) & (-COSTS.to_numpy() <= table["high"]))
    report("lqr_costs", by_name(rows) | {"coverage": np.mean(covered), "repeats": len(covered)})


if __name__ == "__main__":
    cyclopts.run(main)
