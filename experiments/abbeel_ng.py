"""Abbeel and Ng's (2004) 128 × 128 grid and driving styles."""

import sys

import numpy as np

import irlkit
from experiments.common import SEEDS, report
from experiments.worlds import sample, true_model, value
from irlkit.planning import occupancy, policy_iteration

DISCOUNT = 0.99


def grid(seed: int) -> tuple[irlkit.TabularMDP, np.ndarray, np.ndarray]:
    mdp, truth = true_model(irlkit.Task("irlkit/MacrocellGrid-v0", {"world_seed": seed}))
    return mdp, truth, np.eye(4)[policy_iteration(mdp, truth, DISCOUNT).q.argmax(1)]


def convergence(seeds) -> dict:
    """The distance to the expert, with features scaled by 1 − γ. 5,000 trajectories stand in for the exact μ_E."""
    curves = {"max-margin": [], "projection": []}
    for seed in seeds:
        mdp, _, expert = grid(seed)
        demos = sample(mdp, expert, 5000, 400, seed)
        for method, found in curves.items():
            run = irlkit.fit("apprenticeship", demos, mdp=mdp, method=method, max_iterations=30, tolerance=0)
            found.append((1 - DISCOUNT) * run.metrics["distance"].reindex(range(30)).ffill())
    return {method: np.mean(found, 0) for method, found in curves.items()}


def share_of_value(seeds) -> dict:
    results = {}
    for episodes in (10, 100):
        rows = []
        for seed in seeds:
            mdp, truth, expert = grid(seed)
            demos = sample(mdp, expert, episodes, 500, seed)
            policy = irlkit.fit("apprenticeship", demos, mdp=mdp).policy
            steps, mimic = demos.to_dataframe(), np.full(expert.shape, 0.25)
            mimic[steps["state"]] = np.eye(4)[steps["action"]]
            values = [
                value(mdp, each, truth, DISCOUNT)
                for each in (policy.probabilities, policy.greedy, mimic, expert)
            ]
            rows.append(np.divide(values[:3], values[3]))
        results[episodes] = dict(zip(("mixture", "deterministic", "mimicry"), np.mean(rows, 0), strict=True))
        results[episodes]["mixture_by_world"] = np.array(rows)[:, 0]
    return results


def driving(seeds) -> dict:
    """One scripted demonstration of 1,200 steps for each style. Shares of time, demonstrated and learned."""
    shown, results = ("collision", "left lane", "middle lane", "right lane", "off-road right"), {}
    for style in ("nice", "nasty", "right-lane-nice", "right-lane-nasty", "middle-lane"):
        task = irlkit.Task("irlkit/Driving-v0", {"style": style})
        demos, (mdp, _) = irlkit.record(task, episodes=1, seed=seeds[0]), true_model(task)
        run = irlkit.fit("apprenticeship", demos, max_iterations=30)
        learned = (1 - DISCOUNT) * occupancy(mdp, run.policy.probabilities, DISCOUNT).sum(1)
        demonstrated = (1 - DISCOUNT) * np.bincount(
            demos[0].observations, DISCOUNT ** np.arange(1201), mdp.n_states
        )
        results[style] = {
            name: [demonstrated @ mdp.features[name], learned @ mdp.features[name]] for name in shown
        }
        results[style]["collision weight"] = run.reward.weights["collision"]
    return results


if __name__ == "__main__":
    for part in (share_of_value, convergence, driving):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            report("abbeel_ng", {part.__name__: part(SEEDS)})
