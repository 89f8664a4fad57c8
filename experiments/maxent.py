"""Maximum entropy on objectworld, a road network, and a slippery grid whose episodes differ in length."""

import sys
from collections import defaultdict

import numpy as np

import irlkit
from experiments.common import SEEDS, report, timed
from experiments.worlds import sample, true_model, value
from irlkit.envs.worlds.roads import WEIGHTS
from irlkit.planning import policy_iteration


def value_difference(mdp: irlkit.TabularMDP, truth: np.ndarray, found: np.ndarray) -> float:
    best, ours = (policy_iteration(mdp, reward, 0.9).q.argmax(1) for reward in (truth, found))
    return value(mdp, best, truth, 0.9) - value(mdp, ours, truth, 0.9)


def objectworld(seeds, paths: int = 128, soft: bool = True) -> dict:
    """Paths of 8 steps. The expert is soft-optimal for five times the reward, or optimal with 30% random actions."""
    rows = {"linear": [], "deep": []}
    for seed in seeds:
        worlds = [
            true_model(irlkit.Task("irlkit/Objectworld-v0", {"world_seed": seed + 1000 * i}))
            for i in range(6)
        ]
        mdp, truth = worlds[0]
        expert = policy_iteration(mdp, 5 * truth, 0.9, soft=soft).policy
        demos = sample(mdp, expert if soft else 0.7 * expert + 0.3 / 5, paths, 8, seed)
        for name, hidden in (("linear", ()), ("deep", (32, 32))):
            run = irlkit.fit("maxent", demos, mdp=mdp, discount=0.9, hidden=hidden, seed=seed)
            here, *elsewhere = (
                value_difference(*world, irlkit.replan(run, world[0]).reward.table) for world in worlds
            )
            rows[name].append([here, np.mean(elsewhere)])
    means = {name: np.mean(found, 0) for name, found in rows.items()}
    return {"here_and_on_new_worlds": means, "ratio": means["deep"] / means["linear"], "by_seed": rows}


def objectworld_512(seeds) -> dict:
    return objectworld(seeds, paths=512)


def objectworld_random_actions(seeds) -> dict:
    return objectworld(seeds, soft=False)


def routes(seeds) -> dict:
    results = {"true_weights": WEIGHTS}
    for seed in seeds:
        task = irlkit.Task("irlkit/RoadNetwork-v0", {"size": 51, "destinations": 500, "world_seed": seed})
        demos = irlkit.record(task, episodes=2000, seed=seed, deterministic=False)
        seconds, run = timed(lambda demos=demos: irlkit.fit("maxent", demos, model="paths"))
        table = run.summary()
        results[f"seed {seed}"] = {
            "links": run.diagnostics["states"],
            "weights": table["weight"].to_numpy(),
            "std_errors": table["std_error"].to_numpy(),
            "errors_away": ((table["weight"] - list(WEIGHTS.values())) / table["std_error"]).to_numpy(),
            "seconds": seconds,
        }
    return results


def slippery_grid(seeds, pits_end: bool = False) -> dict:
    """A soft-optimal expert plays 600 episodes from anywhere to the goal."""
    layout, discount = [".....G", ".P....", "...P..", "......", ".P..P.", "......"], 0.95
    settings = {
        "layout": layout,
        "noise": 0.2,
        "pits_end": pits_end,
        "step_reward": -1.5,
        "goal_reward": 5,
        "pit_reward": -8,
    }
    mdp, truth = true_model(irlkit.Task("irlkit/Gridworld-v0", settings))
    expert, results = policy_iteration(mdp, truth, discount, soft=True).policy, defaultdict(list)
    # Adding this to a reward changes no policy, so no method can know how much of it the truth holds.
    unknowable = np.where(mdp.is_terminal, 1 / (1 - discount), 1)
    for seed in seeds:
        demos = sample(mdp, expert, 600, 100, seed)
        results["lengths"].append([demos.lengths.min(), demos.lengths.max()])
        for name, model in (("known", mdp), ("estimated", "logs")):
            found = irlkit.fit("maxent", demos, mdp=model, discount=discount, seed=seed).reward(np.arange(36))
            aligned = found + unknowable * (unknowable @ (truth - found)) / (unknowable @ unknowable)
            results[name].append(np.corrcoef(found, truth)[0, 1])
            results[f"{name}, aligned"].append(np.corrcoef(aligned, truth)[0, 1])
    return results


def slippery_grid_with_fatal_pits(seeds) -> dict:
    return slippery_grid(seeds, pits_end=True)


if __name__ == "__main__":
    for part in (
        slippery_grid,
        slippery_grid_with_fatal_pits,
        objectworld,
        objectworld_512,
        objectworld_random_actions,
        routes,
    ):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            report("maxent", {part.__name__: part(SEEDS)})
