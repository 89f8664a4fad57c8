"""Several rewards at once: simulated operators of a machine, and real mice in a maze."""

import warnings
from pathlib import Path

import cyclopts
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import irlkit
from experiments.common import IMAGES, SEEDS, by_name, report, size, timed
from irlkit import plots
from irlkit.planning import policy_iteration

app = cyclopts.App()
LEVELS, DISCOUNT = 20, 0.9
TYPES = np.array([[-0.5, -3.0], [-0.2, -5.0]])
"""For each type, the reward for a unit of wear and for a repair."""
SHARES = np.array([0.6, 0.4])
FEATURES = {"wear": np.outer(np.arange(LEVELS), [1, 0]), "repair": np.tile([0, 1], (LEVELS, 1))}


def machine() -> irlkit.TabularMDP:
    """Running it adds 0, 1 or 2 to its wear, and a repair first sets that to 0."""
    transitions = np.zeros((LEVELS, 2, LEVELS))
    for wear in range(LEVELS):
        np.add.at(transitions[wear, 0], np.minimum(wear + np.arange(3), LEVELS - 1), 1 / 3)
    transitions[:, 1] = transitions[0, 0]
    return irlkit.TabularMDP(transitions)


def operators(
    seed: int, count: int, steps: int, shares: np.ndarray = SHARES, switch: float = 0.0
) -> tuple[irlkit.Demos, np.ndarray]:
    """Simulate an episode for each operator, and return each step's type too. `switch` is its chance of changing."""
    rng, rewards = np.random.default_rng(seed), np.tensordot(TYPES, list(FEATURES.values()), 1)
    policies = np.array([policy_iteration(machine(), each, DISCOUNT, soft=True).policy for each in rewards])
    types, wear, rows = rng.choice(2, count, p=shares), np.zeros(count, int), []
    for _ in range(steps):
        repairs = rng.random(count) < policies[types, wear, 1]
        rows.append(np.column_stack([np.arange(count), wear, repairs, types]))
        wear = np.minimum(wear * ~repairs + rng.integers(3, size=count), LEVELS - 1)
        types = types ^ (rng.random(count) < switch)
    table = pd.DataFrame(np.hstack(rows).reshape(-1, 4), columns=["episode", "state", "action", "type"])
    return irlkit.Demos.from_dataframe(table, obs="state"), table["type"].to_numpy().reshape(count, steps)


def fit(demos: irlkit.Demos, **options: object) -> irlkit.Run:
    return irlkit.fit("maxent", demos, mdp=machine(), features=FEATURES, discount=DISCOUNT, **options)


def worst_error(weights: np.ndarray) -> float:
    return float(np.abs(weights / TYPES - 1).max())


@app.command
def simulated(repeats: int = 25) -> None:
    """Two types among 300 operators of 60 steps each, and one type among as many."""
    warnings.simplefilter("ignore")
    rows = []
    for seed in SEEDS:
        demos, types = operators(seed, 300, 60)
        seconds, run = timed(lambda demos=demos: fit(demos, types="auto"))
        alike, _ = operators(seed, 300, 60, np.array([1.0, 0.0]))
        rows.append(
            {
                "chosen": run.config["types"],
                "chosen_of_one": fit(alike, types="auto").config["types"],
                "worst_error": worst_error(run.types.weights.T.to_numpy()[:2]),
                "worst_error_of_one_reward": worst_error(fit(demos).reward.weights.to_numpy()),
                "assigned": np.mean(run.types.posterior().idxmax(axis=1) == types[:, 0]),
                "seconds": seconds,
            }
        )
    tables = [
        fit(operators(seed, 300, 20)[0], types=2, holdout=0, restarts=1).summary()
        for seed in range(size(repeats))
    ]
    covered = [(table["low"] <= TYPES.ravel()) & (TYPES.ravel() <= table["high"]) for table in tables]
    report(
        "several_rewards", {"simulated": by_name(rows), "coverage": np.mean(covered), "repeats": len(tables)}
    )


@app.command
def mice(data: Path, types: int = 3) -> None:
    """Every fifth run of Rosenberg et al.'s (2021) mice is held out. The files are those of BRAINML-GT/SWIRL."""
    warnings.simplefilter("ignore")
    demos = irlkit.import_demos(data / "mice.csv", episode="run", obs="node", no_actions=True)
    is_held_out = np.arange(len(demos)) % 5 == 0
    options = {"mdp": data / "mice_maze.csv", "features": "one-hot", "holdout": 0}
    bits, seconds = {}, {}
    for name, more in {
        "one": {},
        "lasting": {"types": types},
        "switching": {"types": types, "switching": True},
    }.items():
        seconds[name], run = timed(
            lambda more=more: irlkit.fit("maxent", demos[~is_held_out], **options, **more)
        )
        bits[name] = run.log_likelihood(demos[is_held_out]) / np.log(2)
    stays = 1 / (1 - np.diag(run.types.switches))
    report("several_rewards", {"mice": {"bits": bits, "seconds": seconds, "types": types, "stays": stays}})

    figure = Figure(figsize=(4.2 * types, 6.2), layout="constrained")
    maps, timeline = figure.subfigures(2)
    for number, (ax, own) in enumerate(zip(maps.subplots(1, types), run.types, strict=True)):
        plots.reward_map(own, ax=ax).set_title(f"Reward of type {number}")
    plots.types(run, demos[is_held_out], ax=timeline.subplots())
    figure.savefig(IMAGES / "mice.png", dpi=80)


if __name__ == "__main__":
    app()
