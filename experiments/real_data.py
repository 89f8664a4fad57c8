"""Cloning on its defaults from logs made elsewhere. docs/benchmarks.md names their sources."""

from pathlib import Path

import cyclopts
import numpy as np

import irlkit
from experiments.common import SEEDS, report

# Each file's environment and, where a score is wanted, the published returns of its expert and of a random policy.
FILES = {
    "mountaincar_human.csv": ("MountainCar-v0", None),
    "lunarlander.csv": ("LunarLander-v3", None),
    "halfcheetah.csv": ("HalfCheetah-v5", (4035, -262)),
    "hopper.csv": ("Hopper-v5", (3717, 23)),
}


def main(data: Path, seeds: tuple[int, ...] = tuple(SEEDS)) -> None:
    for name, (env, anchors) in FILES.items():
        demos = irlkit.import_demos(data / name, env=env)
        runs = [irlkit.fit("bc", demos, seed=seed) for seed in seeds]
        episodes = 10 if anchors else 50
        returns = [
            irlkit.evaluate(run, episodes=episodes, seed=run.config["seed"]).mean_return for run in runs
        ]
        result = {
            "mean_return": np.mean(returns),
            "returns": returns,
            "updates": [r.diagnostics["updates"] for r in runs],
        }
        if anchors:
            result["score"] = (np.mean(returns) - anchors[1]) / (anchors[0] - anchors[1])
        report("real_data", {name: result})


if __name__ == "__main__":
    cyclopts.run(main)
