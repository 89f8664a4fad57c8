"""Can a fresh `ppo` agent be trained on a recovered reward? It is set beside the same training on the true one."""

from functools import partial
from pathlib import Path

import cyclopts
import numpy as np

import irlkit
from experiments.common import SEEDS, report, size, timed
from experiments.gps import steer_to_the_target
from experiments.scoring import mean_return

app = cyclopts.App(help=__doc__)

STEPS = {
    "Pendulum-v1": 150_000,
    "irlkit/PointMaze-v0": 150_000,
    "Reacher-v5": 300_000,
    "LunarLander-v3": 300_000,
    "HalfCheetah-v5": 500_000,
    "Hopper-v5": 500_000,
}
"""The steps of the fresh agent."""
FILES = {"HalfCheetah-v5": "halfcheetah.csv", "Hopper-v5": "hopper.csv"}
CHANGED = {"LunarLander-v3": {"gravity": -7.0}}


def reach(obs: np.ndarray) -> np.ndarray:
    """An expert for Reacher-v5: damped least squares on the fingertip's error, with gentle torques."""
    angles = np.arctan2(obs[2:4], obs[:2]).cumsum()
    links = np.array([0.1, 0.11]) * np.array([-np.sin(angles), np.cos(angles)])
    jacobian = links @ np.tri(2)
    turn = -jacobian.T @ np.linalg.solve(jacobian @ jacobian.T + 1e-3 * np.eye(2), obs[8:10])
    return np.clip(0.15 * turn - 0.02 * obs[6:8], -0.2, 0.2)


def demos_for(env: str, seed: int, data: Path, brisk: bool) -> irlkit.Demos:
    if env in FILES:
        return irlkit.import_demos(data / FILES[env], env=env)
    return (
        irlkit.record(env, steer_to_the_target if brisk else reach, 40, seed=seed)
        if env == "Reacher-v5"
        else irlkit.record(env, episodes=10, seed=seed)
    )


def fresh_returns(env: str, seed: int, reward: irlkit.Run | None) -> dict[str, float]:
    """In the demonstrated world, and in a changed one where the task has that."""
    tasks = {"return": irlkit.Task(env)} | (
        {"changed": irlkit.Task(env, CHANGED[env])} if env in CHANGED else {}
    )
    return {
        name: mean_return(
            irlkit.train("ppo", task, reward=reward, seed=seed, steps=size(STEPS[env])),
            10 if env in FILES else 50,
        )
        for name, task in tasks.items()
    }


@app.command
def true(env: str, seeds: tuple[int, ...] = tuple(SEEDS[:3])) -> None:
    """The yardstick: the agent trained on the true reward, and a random policy."""
    for seed in seeds:
        row = fresh_returns(env, seed, None) | {"random": irlkit.record(env, "random", 20).mean_return}
        report("recovered_rewards", {f"true, {env}, {seed}": row})


@app.command
def learned(
    algorithm: str,
    env: str,
    data: Path = Path(),
    seeds: tuple[int, ...] = tuple(SEEDS[:3]),
    brisk: bool = False,
) -> None:
    """The agent trained on the reward that `algorithm` recovers on its defaults.

    `brisk` takes a second expert for Reacher-v5, who is quicker and returns more.
    """
    for seed in seeds:
        demos = demos_for(env, seed, data, brisk)
        seconds, run = timed(partial(irlkit.fit, algorithm, demos, seed=seed))
        row = {
            "expert": demos.mean_return,
            "seconds": seconds,
            "env_steps": run.env_steps,
            "reads": run.reward.reads,
            "restarts": run.diagnostics["restarts"],
        }
        key = f"{algorithm}, {env}{' brisk' * brisk}, {seed}"
        report("recovered_rewards", {key: fresh_returns(env, seed, run) | row})


if __name__ == "__main__":
    app()
