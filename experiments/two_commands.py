"""`record` with ten built-in episodes, or `import`, and then `fit` with no options."""

from pathlib import Path

import cyclopts

import irlkit
from experiments.common import SEEDS, report

ALGORITHMS = ("maxent", "lp", "apprenticeship")


def main(data: Path) -> None:
    for env in ("FrozenLake8x8-v1", "Taxi-v4"):
        results = {"expert": irlkit.record(env, episodes=500, seed=9).mean_return}
        for algorithm in ALGORITHMS:
            runs = [
                irlkit.fit(algorithm, irlkit.record(env, episodes=10, seed=seed), seed=seed) for seed in SEEDS
            ]
            results[algorithm] = [irlkit.evaluate(run, episodes=300).mean_return for run in runs]
        report("two_commands", {env: results})
    demos = irlkit.import_demos(data / "mountaincar_human.csv", env="MountainCar-v0")
    returns = {
        algorithm: irlkit.evaluate(irlkit.fit(algorithm, demos), episodes=100).mean_return
        for algorithm in ALGORITHMS
    }
    report("two_commands", {"mountaincar_human.csv": returns})


if __name__ == "__main__":
    cyclopts.run(main)
