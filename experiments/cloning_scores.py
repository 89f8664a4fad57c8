"""Cloning on its defaults, from ten built-in episodes."""

import numpy as np

import irlkit
from experiments.common import SEEDS, report

if __name__ == "__main__":
    for env in ("Pendulum-v1", "CartPole-v1", "MountainCar-v0", "Acrobot-v1"):
        runs = [irlkit.fit("bc", irlkit.record(env, "builtin", 10, seed=seed), seed=seed) for seed in SEEDS]
        results = [
            irlkit.evaluate(run, episodes=100, seed=seed) for seed, run in zip(SEEDS, runs, strict=True)
        ]
        scores = [result.normalised_score for result in results]
        expert = irlkit.record(env, "builtin", 100, seed=9).mean_return
        report("cloning_scores", {env: {"mean": np.mean(scores), "scores": scores, "expert_return": expert}})
