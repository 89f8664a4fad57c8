"""GAIL and AIRL on one set of defaults. Scores are those of the returned policy."""

import math
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cyclopts
import gymnasium as gym
import numpy as np

import irlkit
from experiments.common import SEEDS, by_name, report, run_peer, timed
from experiments.scoring import HALF_CHEETAH, HOPPER, Stopwatch, anchors, mean_return, normalised, race_result
from irlkit.models.reward import ConstantReward

app = cyclopts.App()

FILES = {
    "hopper": (HOPPER, {"steps": 400_000}),
    "hopper-20": (HOPPER, {"steps": 800_000, "subsample": 20}),
    "halfcheetah-20": (HALF_CHEETAH, {"steps": 300_000, "subsample": 20}),
    "human": (("mountaincar_human.csv", "MountainCar-v0", (-114, -200)), {"steps": 300_000}),
    "halfcheetah-20-sac": (HALF_CHEETAH, {"steps": 50_000, "subsample": 20, "solver": "sac"}),
    "hopper-20-sac": (HOPPER, {"steps": 100_000, "subsample": 20, "solver": "sac"}),
}
CLASSIC = {"Acrobot-v1": 1, "MountainCar-v0": 1, "Pendulum-v1": 4, "LunarLander-v3": 4}
UNSEEN = ("Walker2d-v5", "Swimmer-v5", "InvertedDoublePendulum-v5", "MountainCarContinuous-v0")
"""Tasks that no default was tuned on."""
EXPERT_STEPS = {"Walker2d-v5": 600_000, "InvertedDoublePendulum-v5": 200_000}
GAIL_SEEDS = [12 + seed for seed in SEEDS[:2]]
"""Defaults were changed after a look at the seeds below 12."""
RACES = ("halfcheetah-20", "hopper-20")


def outcome(
    algorithm: str, demos: irlkit.Demos, returns: tuple[float, float], **options: object
) -> dict[str, object]:
    episodes = 20 if demos.lengths.mean() > 500 else 50
    first: list[irlkit.Run] = []
    fit = partial(
        irlkit.fit, algorithm, demos, callback=lambda run: None if first else first.append(run), **options
    )
    seconds, run = timed(fit)
    start, score = (normalised(mean_return(each, episodes), returns) for each in (first[0], run))
    return {"score": score, "start": start, "env_steps": run.env_steps, "seconds": seconds}


@app.command
def files(data: Path, *rows: str) -> None:
    for row in rows or FILES:
        (name, env, returns), options = FILES[row]
        demos = irlkit.import_demos(data / name, env=env)
        report(
            "gail",
            {row: by_name([outcome("gail", demos, returns, seed=seed, **options) for seed in GAIL_SEEDS])},
        )


@app.command
def classic(*envs: str) -> None:
    for env in envs or CLASSIC:
        rows = []
        for seed in GAIL_SEEDS:
            demos, (expert, random) = irlkit.record(env, episodes=CLASSIC[env], seed=seed), anchors(env, seed)
            row = outcome("gail", demos, (expert, random), seed=seed, steps=300_000)
            # As `irlkit eval` scores it: against the few demonstrated episodes, and not the expert's mean.
            rows.append(
                row
                | {
                    "against the demonstrations": row["score"]
                    * (expert - random)
                    / (demos.mean_return - random)
                }
            )
        report("gail", {env: by_name(rows)})


def swim(obs: np.ndarray) -> np.ndarray:
    """Each joint is driven by the other's angle, which sends a wave along the body. `ppo` only learns to curl up."""
    return np.clip([-3 * obs[2], 3 * obs[1]], -1, 1)


def rock(obs: np.ndarray) -> np.ndarray:
    """Push the way that the car is moving."""
    return np.clip(100 * obs[1:], -1, 1) if obs[1] else np.ones(1)


SCRIPTS = {"Swimmer-v5": swim, "MountainCarContinuous-v0": rock}


@app.command
def unseen(experts: Path, *envs: str) -> None:
    """From every twentieth step of four episodes. The experts are trained once, and kept in the folder `experts`."""
    for env in envs or UNSEEN:
        if env in EXPERT_STEPS and not (experts / env).exists():
            irlkit.train("ppo", env, steps=EXPERT_STEPS[env], out=experts / env)
        expert = experts / env if env in EXPERT_STEPS else SCRIPTS[env]
        rows = []
        for seed in GAIL_SEEDS:
            demos, returns = irlkit.record(env, expert, 4, seed=seed), anchors(env, seed, 20, expert)
            rows.append(outcome("gail", demos, returns, seed=seed, subsample=20) | {"expert": returns[0]})
            report("gail", {env: by_name(rows)})


@app.command
def controls(steps: int = 300_000) -> None:
    """With no cloned start. The controls keep their last policy, since distances would tell them of the expert."""
    for env, episodes in CLASSIC.items():
        demos, returns = irlkit.record(env, episodes=episodes), anchors(env, 0)
        constant = ConstantReward(demos.observation_space, demos.action_space)
        runs = {
            "gail": irlkit.fit("gail", demos, clone=False, steps=steps),
            "untrained": irlkit.fit("gail", demos, clone=False, updates=0, keep="last", steps=steps),
            "constant": irlkit.train("ppo", env, reward=constant, keep="last", steps=steps),
        }
        report(
            "gail_controls",
            {env: {name: normalised(mean_return(run), returns) for name, run in runs.items()}},
        )


@app.command
def airl(env: str) -> None:
    """A fresh PPO agent on the recovered reward. In the maze, also with the wall on the other side."""
    rows, moved = [], irlkit.Task(env, {"wall": "right"})
    for seed in SEEDS:
        demos = irlkit.record(env, episodes=10, seed=seed)
        run = irlkit.fit("airl", demos, seed=seed, steps=150_000)
        runs = {
            "airl": (run, env),
            "afresh": (irlkit.train("ppo", env, reward=run, seed=seed, steps=150_000), env),
        }
        if "Maze" in env:
            runs["afresh, moved"] = irlkit.train("ppo", moved, reward=run, seed=seed, steps=150_000), moved
            runs["bc, moved"] = irlkit.fit("bc", demos, seed=seed), moved
            runs["gail, moved"] = irlkit.fit("gail", demos, seed=seed, steps=50_000), moved
        rows.append(
            {
                name: normalised(mean_return(each, env=task), anchors(task, seed))
                for name, (each, task) in runs.items()
            }
        )
    report("airl", {env: by_name(rows)})


def peer_curve(
    data: Path, python: Path, row: str, seed: int, ceiling: int, clones: bool, seconds: float = math.inf
) -> list[dict[str, float]]:
    (name, env, returns), options = FILES[row]
    steps = irlkit.import_demos(data / name, env=env).transitions()
    steps = steps.subsample(options.get("subsample", 1), np.random.default_rng(seed))
    arrays = {
        "observations": steps.observations,
        "actions": steps.clipped_acts,
        "next_observations": steps.next_observations,
    }
    with TemporaryDirectory() as folder:
        np.savez(
            path := Path(folder, "data.npz"),
            anchors=returns,
            **{key: each[""] for key, each in arrays.items()},
        )
        arguments = (path, env.replace("v5", "v4"), seed, ceiling, clones, seconds)
        return run_peer(python, "imitation_gail.py", *arguments)["curve"]


@app.command
def peer_start(data: Path, peer_python: Path, *rows: str, steps: int = 140_000) -> None:
    """Whether a cloned start helps imitation: its mean score over the first steps of a seed that is not raced."""
    for row in rows or RACES:
        curves = [peer_curve(data, peer_python, row, 100, steps, clones) for clones in (False, True)]
        cold, cloned = (np.mean([point["score"] for point in curve]) for curve in curves)
        report("gail_race", {f"{row}, start": {"from nothing": cold, "from a clone": cloned}})


class Timed(gym.Wrapper):
    """Adds up the time of all its copies' steps."""

    seconds = 0.0

    def step(self, action: object) -> tuple:
        start, result = time.process_time(), self.env.step(action)
        Timed.seconds += time.process_time() - start
        return result


@app.command
def race(data: Path, peer_python: Path, *rows: str, peer_clones: bool = True, cut_off: float = 50) -> None:
    """CPU seconds of each side's whole fit, until the policy that it would return scores 0.9 on five episodes.

    imitation is stopped once it has taken `cut_off` times irlkit's seconds.
    """
    for row in rows or RACES:
        (name, env, returns), options = FILES[row]
        demos, task = irlkit.import_demos(data / name, env=env), irlkit.Task(env, wrappers=["__main__:Timed"])
        irlkit.fit("gail", demos, steps=100, clone=False)  # Neither side's imports are timed.
        results = []
        for seed in SEEDS[:3]:
            Timed.seconds = 0.0
            watch = Stopwatch(partial(score_of, env=env, returns=returns), stop_at=0.9)
            irlkit.fit("gail", demos, env=task, seed=seed, callback=watch, **options)
            seconds = watch.curve[-1]["seconds"]
            theirs = peer_curve(data, peer_python, row, seed, 10**7, peer_clones, cut_off * seconds)
            results.append(
                race_result(watch.curve, theirs)
                | {
                    "imitation's best": max(point["score"] for point in theirs),
                    "the simulator's share": Timed.seconds / seconds,
                }
            )
            report("gail_race", {row: by_name(results) | {"imitation clones": peer_clones}})


def score_of(run: irlkit.Run, env: str, returns: tuple[float, float]) -> float:
    return normalised(mean_return(run, 5, env), returns)


if __name__ == "__main__":
    app()
