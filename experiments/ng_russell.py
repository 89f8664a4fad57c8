"""Ng and Russell's (2000) three experiments."""

import gymnasium as gym
import numpy as np

import irlkit
from experiments.common import SEEDS, report
from experiments.worlds import true_model, value
from irlkit.planning import discretise, policy_iteration


def five_by_five() -> dict:
    mdp, truth = true_model(irlkit.Task("irlkit/Gridworld-v0", {"absorbing": True}))
    expert = policy_iteration(mdp, truth, 0.9).q.argmax(1)
    demos = irlkit.Demos.from_arrays(np.arange(25), expert, episode=np.arange(25))
    results = {}
    for name, penalty in {"default": None, "no penalty": 0.0}.items():
        run = irlkit.fit("lp", demos, mdp=mdp, discount=0.9, penalty=penalty)
        results[name] = {
            "penalty": run.diagnostics["penalty"],
            "correlation": np.corrcoef(run.reward.table, truth)[0, 1],
            "states_with_a_reward": np.count_nonzero(run.reward.table),
            "agreement": run.diagnostics["agreement"],
        }
    return results


def mountain_car() -> dict:
    """26 Gaussians of position, a 120 × 120 grid, and the expert's action in 5,000 sampled states."""
    env = gym.make("MountainCar-v0")
    mdp, steps = discretise(env, 120)
    position = np.append(mdp.grid.centres[:, 0], 0.6)
    tasks = {"reach the goal": steps[:, 0], "park": 1.0 * ((position >= -0.72) & (position <= -0.32))}
    results = {}
    for name, truth in tasks.items():
        expert = policy_iteration(mdp, truth, 0.99).q.argmax(1)
        states = np.random.default_rng(0).choice(np.flatnonzero(position < 0.5), 5000, replace=False)
        demos = irlkit.Demos.from_arrays(mdp.grid.centres[states], expert[states], episode=np.arange(5000))
        run = irlkit.fit("lp", demos, mdp=mdp, features="rbf:26x1", discount=0.99)
        mdp.initial = np.bincount(states, minlength=mdp.n_states) / 5000
        found, before_goal = run.reward.table, position < 0.45
        results[name] = {
            "agreement": run.diagnostics["agreement"],
            "value": value(mdp, run.policy.greedy, truth, 0.99),
            "expert_value": value(mdp, expert, truth, 0.99),
            "reward_range_before_the_goal": [found[before_goal].min(), found[before_goal].max()],
            "mean_reward_in_the_bay": found[tasks["park"] > 0].mean(),
            "mean_reward_outside_it": found[before_goal & (tasks["park"] == 0)].mean(),
        }
        mdp.initial = None
    return results


def continuous_grid() -> dict:
    """15 × 15 Gaussians, and 5,000 demonstrated trajectories of 30 steps."""
    task = irlkit.Task("irlkit/ContinuousGrid-v0")
    mdp, truth = true_model(task)
    best = policy_iteration(mdp, truth, 0.9)
    rows = []
    for seed in SEEDS:
        run = irlkit.fit(
            "lp", irlkit.record(task, episodes=5000, seed=seed), method="sampled", features="rbf:15"
        )
        loss = best.values - best.q[np.arange(mdp.n_states), run.policy.greedy]
        differs = [np.mean(run.policy.greedy != best.q.argmax(1)), np.mean(loss > 1e-9)]
        rows.append([*differs, value(mdp, run.policy.greedy, truth, 0.9), run.diagnostics["iterations"]])
    names = ("share_of_other_actions", "share_of_worse_actions", "value", "iterations")
    return dict(zip(names, np.transpose(rows), strict=True)) | {"optimal_value": mdp.initial @ best.values}


if __name__ == "__main__":
    for part in (five_by_five, mountain_car, continuous_grid):
        report("ng_russell", {part.__name__: part()})
