"""DQfD beside the same DQN without demonstrations, and a short run on Atari."""

from pathlib import Path

import cyclopts
import numpy as np

import irlkit
from experiments.common import SEEDS, peak_gigabytes, report, timed
from experiments.scoring import mean_return, training_curve

app = cyclopts.App()


def push_with_the_motion(observation: np.ndarray) -> int:
    return 2 if observation[1] > 0 else 0


def summary(runs: list[irlkit.Run]) -> dict[str, object]:
    early = [run.metrics.query("env_steps <= 50_000 and episodes > 0") for run in runs]
    return {
        "returns": [mean_return(run) for run in runs],
        "mean over the first 50k steps": [
            np.average(rows["return"], weights=rows["episodes"]) for rows in early
        ],
        "curves": [training_curve(run) for run in runs],
    }


def compare(name: str, demos: list[irlkit.Demos], steps: int) -> None:
    taught = [irlkit.fit("dqfd", demos[seed], steps=steps, seed=seed) for seed in SEEDS]
    report(
        "dqfd",
        {f"{name}, dqfd": {"teacher": np.mean([each.mean_return for each in demos])} | summary(taught)},
    )
    report(
        "dqfd",
        {f"{name}, dqn": summary([irlkit.train("dqn", name, steps=steps, seed=seed) for seed in SEEDS])},
    )


@app.command
def mountain_car() -> None:
    compare(
        "MountainCar-v0",
        [irlkit.record("MountainCar-v0", push_with_the_motion, 20, seed=s) for s in SEEDS],
        150_000,
    )


@app.command
def lunar_lander(data: Path) -> None:
    compare(
        "LunarLander-v3",
        [irlkit.import_demos(data / "lunarlander.csv", env="LunarLander-v3")] * len(SEEDS),
        100_000,
    )


def follow_the_ball(frames: np.ndarray) -> int:
    """A scripted Pong player, on the last two of four grey frames."""
    court = frames[-2:, 14:77].astype(int)
    paddle, balls = (
        np.nonzero(court[1, :, 74] > 120)[0],
        [np.nonzero(each[:, 11:73] > 110)[0] for each in court],
    )
    if not len(paddle) or not all(map(len, balls)):
        return 0
    gap = 2 * balls[1].mean() - balls[0].mean() - paddle.mean()
    return 3 if gap > 3 else 2 if gap < -3 else 0


@app.command
def pong(steps: int = 20_000) -> None:
    task = irlkit.Task(
        "ale_py:PongNoFrameskip-v4", wrappers=["AtariPreprocessing", "FrameStackObservation(stack_size=4)"]
    )
    demos = irlkit.record(task, follow_the_ball, 3)
    before = peak_gigabytes()
    seconds, run = timed(lambda: irlkit.fit("dqfd", demos, steps=steps, pretraining=3000, batch_size=32))
    grown, observations = peak_gigabytes() - before, demos.steps + run.env_steps
    memory = {
        "growth": grown,
        "frames once": observations * 84 * 84 / 1e9,
        "stacks": observations * 4 * 84 * 84 / 1e9,
    }
    returns = {
        "teacher": demos.mean_return,
        "dqfd": mean_return(run, 3),
        "random": irlkit.record(task, "random", 3).mean_return,
    }
    report(
        "dqfd",
        {
            "Pong": {
                "demonstrated steps": demos.steps,
                "seconds": seconds,
                "returns": returns,
                "gigabytes": memory,
            }
        },
    )


if __name__ == "__main__":
    app()
