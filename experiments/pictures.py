"""Draws the docs' pictures of a recovered reward and of the worlds, and writes the notebooks' simulated log."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import irlkit
from experiments.common import IMAGES, QUICK
from experiments.verdict_cases import HAZARDS
from irlkit import plots
from irlkit.planning import TabularIndex, TabularPolicy, policy_iteration, read_table

WORLDS = (
    "Gridworld",
    "MacrocellGrid",
    "Objectworld",
    "ContinuousGrid",
    "PointMaze",
    "Obstacle",
    "Driving",
    "RoadNetwork",
)
LEVELS, WEAR_COST, PRICE, DISCOUNT = 10, 0.3, 4.0, 0.95


def recovered_reward() -> None:
    """From 10,000 episodes of an expert who errs as the model assumes."""
    mdp, truth = read_table(HAZARDS.make())
    expert = TabularPolicy(TabularIndex.of(mdp), policy_iteration(mdp, truth, 0.9, soft=True).policy)
    run = irlkit.fit("maxent", irlkit.record(HAZARDS, expert, 10_000, deterministic=False))
    figure, (left, right) = plt.subplots(1, 2, figsize=(7.5, 3.1), layout="constrained")
    plots.reward_map("true", env=HAZARDS, ax=left).set_title("True reward")
    plots.reward_map(run, ax=right).set_title("Recovered reward")
    figure.savefig(IMAGES / "recovered.png", dpi=100)


def worlds() -> None:
    figure, grid = plt.subplots(2, 4, figsize=(10, 5.4), layout="constrained")
    for axes, name in zip(grid.flat, WORLDS, strict=True):
        with irlkit.Task(f"irlkit/{name}-v0").make("rgb_array") as env:
            env.reset(seed=0)
            axes.imshow(env.render())
        axes.set(title=name, xticks=[], yticks=[])
    figure.savefig(IMAGES / "worlds.png", dpi=80)


def maintenance_log(path: Path, machines: int = 120, months: int = 48) -> None:
    """A machine wears by 0, 1 or 2 levels a month. Keeping it costs by its wear, and replacing it has a price."""
    rng, rises, moves = np.random.default_rng(0), [0.4, 0.5, 0.1], np.zeros((LEVELS, 2, LEVELS))
    for wear in range(LEVELS):
        np.add.at(moves[wear, 0], np.minimum(wear + np.arange(3), LEVELS - 1), rises)
    moves[:, 1] = moves[0, 0]
    costs = np.column_stack([WEAR_COST * np.arange(LEVELS), np.full(LEVELS, PRICE)])
    policy, rows = policy_iteration(irlkit.TabularMDP(moves), -costs, DISCOUNT, soft=True).policy, []
    for machine in range(machines):
        wear = rng.integers(LEVELS)
        for month in range(months):
            choice = rng.choice(2, p=policy[wear])
            rows.append((machine, month, wear, ("keep", "replace")[choice]))
            wear = rng.choice(LEVELS, p=moves[wear, choice])
    pd.DataFrame(rows, columns=["machine", "month", "wear", "decision"]).to_csv(path, index=False)


if __name__ == "__main__":
    recovered_reward()
    worlds()
    maintenance_log(Path(QUICK or Path(__file__).parents[1] / "demos", "maintenance.csv"))
