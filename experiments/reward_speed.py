"""Time and memory of the reward methods, each beside a yardstick from the same run."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import cvxpy as cp
import cyclopts
import numpy as np
from scipy import sparse
from scipy.special import logsumexp

import irlkit
from experiments.common import best_time, peak_gigabytes, report, run_peer, timed
from experiments.worlds import sample, true_model
from irlkit.planning import backward_induction, occupancy, policy_iteration

WEIGHTS = np.random.default_rng(0).normal(0, 0.5, 16)


def world(size: int, noise: float = 0.3) -> irlkit.TabularMDP:
    """A grid whose 16 features are its 4 × 4 regions."""
    return true_model(
        irlkit.Task("irlkit/MacrocellGrid-v0", {"size": size, "macrocell": size // 4, "noise": noise})
    )[0]


def against_imitation(peer_python: Path) -> dict:
    """Moves are certain here, so that both maximise the same thing and have the same feature gap to close."""
    mdp, horizon = world(32, noise=0), 64
    demos = sample(
        mdp, backward_induction(mdp, mdp.features @ WEIGHTS, horizon, soft=True).policy, 500, horizon, 0
    )
    states = np.array([episode.observations for episode in demos])
    initial = np.bincount(states[:, 0], minlength=mdp.n_states) / len(demos)
    visits = np.bincount(states[:, :-1].ravel(), minlength=mdp.n_states) / len(demos)

    def fit() -> irlkit.Run:
        return irlkit.fit("maxent", demos, mdp=mdp, horizon=horizon, holdout=0)

    found = occupancy(mdp, fit().policy.probabilities, 1.0, initial).sum(1)
    gap = np.linalg.norm((found - visits) @ mdp.features) / np.linalg.norm(visits @ mdp.features)
    with TemporaryDirectory() as folder:
        dense = mdp.transitions.toarray().reshape(mdp.n_states, 4, -1)
        arrays = {
            "transitions": dense,
            "features": mdp.features.toarray(),
            "visits": visits,
            "initial": initial,
        }
        np.savez(
            path := Path(folder, "problem.npz"), horizon=horizon - 1, **arrays
        )  # It counts one more state.
        theirs = run_peer(peer_python, "imitation_mce.py", path, 1e-3)
    seconds = best_time(fit, 3)
    return {"seconds": seconds, "gap": gap, "imitation": theirs, "ratio": theirs["seconds"] / seconds}


def at_scale(mdp: irlkit.TabularMDP, features, discount: float) -> dict:
    reward = features @ WEIGHTS
    demos = sample(mdp, policy_iteration(mdp, reward, discount, soft=True).policy, 1000, 100, 0)
    values = np.random.default_rng(0).random(mdp.n_states)
    sweep = best_time(
        lambda: logsumexp(reward[:, None] + discount * (mdp.transitions @ values).reshape(-1, 4), axis=1), 10
    )
    seconds, run = timed(lambda: irlkit.fit("maxent", demos, mdp=mdp, features=features, discount=discount))
    return {
        "transitions": mdp.transitions.nnz,
        "seconds": seconds,
        "sweeps": seconds / sweep,
        "peak_gigabytes": peak_gigabytes(),
        "converged": run.diagnostics["converged"],
        "correlation": np.corrcoef(run.reward.weights, WEIGHTS)[0, 1],
    }


def on_a_grid(size: int, discount: float) -> dict:
    return at_scale(mdp := world(size), mdp.features, discount)


def on_a_random_graph(states: int) -> dict:
    """Three outcomes an action, anywhere: the worst case for sparse factorisation."""
    rng = np.random.default_rng(0)
    places = np.repeat(np.arange(4 * states), 3), rng.integers(states, size=12 * states)
    mdp = irlkit.TabularMDP(
        sparse.csr_array((np.full(12 * states, 1 / 3), places)), np.full(states, 1 / states)
    )
    return at_scale(mdp, rng.random((states, 16)), 0.99)


def linear_program() -> dict:
    mdp, truth = true_model(irlkit.Task("irlkit/Gridworld-v0", {"size": 64, "absorbing": True}))
    states, expert = np.arange(mdp.n_states), policy_iteration(mdp, truth, 0.99).q.argmax(1)
    demos = irlkit.Demos.from_arrays(states, expert, episode=states)

    def bare() -> None:
        own = mdp.transitions[4 * states + expert]
        values, reward, margin = (cp.Variable(mdp.n_states) for _ in range(3))
        constraints = [values - 0.99 * own @ values == reward, cp.abs(reward) <= 1, margin >= 0]
        constraints += [
            margin <= (own - mdp.transitions[4 * states + (expert + k) % 4]) @ values for k in (1, 2, 3)
        ]
        cp.Problem(cp.Maximize(cp.sum(margin) - cp.norm1(reward)), constraints).solve(cp.CLARABEL)

    results = {"bare_seconds": timed(bare)[0]}
    for name, penalty in (("given", 1.0), ("found", None)):
        seconds, run = timed(
            lambda penalty=penalty: irlkit.fit("lp", demos, mdp=mdp, discount=0.99, penalty=penalty)
        )
        results[f"{name} penalty"] = {
            "ratio": seconds / results["bare_seconds"],
            "agreement": run.diagnostics["agreement"],
        }
    return results


def main(peer_python: Path, part: str | None = None) -> None:
    parts = {
        "imitation": lambda: against_imitation(peer_python),
        "lp": linear_program,
        "grid 10,000": lambda: on_a_grid(100, 0.99),
        "grid 102,400": lambda: on_a_grid(320, 0.99),
        "random 10,000": lambda: on_a_random_graph(10_000),
        "random 102,400": lambda: on_a_random_graph(102_400),
        "grid 1,000,000": lambda: on_a_grid(1000, 0.95),
    }
    if part:
        report("reward_speed", {part: parts[part]()})
        return
    for name in parts:  # A process each, so that each has its own peak memory.
        subprocess.run([sys.executable, "-m", __spec__.name, peer_python, name], check=True)


if __name__ == "__main__":
    cyclopts.run(main)
