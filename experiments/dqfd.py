"""DQfD beside the same DQN without demonstrations, and a short run on Atari."""

from pathlib import Path

import cyclopts
import numpy as np

import irlkit
from experiments.common import SEEDS, report, timed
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
def pong(steps: int = 6000, pretraining: int = 1000) -> None:
    task = irlkit.Task(
        "ale_py:PongNoFrameskip-v4", wrappers=["AtariPreprocessing", "FrameStackObservation(stack_size=4)"]
    )
    demos = irlkit.record(task, follow_the_ball, 3)
    shown, held_out = demos[:2], demos[2]
    seconds, run = timed(
        lambda: irlkit.fit("dqfd", shown, steps=steps, pretraining=pretraining, batch_size=32)
    )
    seen, done = held_out.observations[:-1:4], held_out.actions[::4]
    result = {
        "seconds": seconds,
        "returns": {"teacher": demos.mean_return, "dqfd": mean_return(run, 2)},
        "agreement": {
            "dqfd": np.mean(run.policy.predict(seen)[0] == done),
            "commonest action": np.bincount(done).max() / len(done),
        },
        "observations": shown.steps + run.env_steps,
        "frames for each": run.metrics["replay_megabytes"].iloc[-1]
        * 1e6
        / 84**2
        / (shown.steps + run.env_steps),
    }
    report("dqfd", {"Pong": result})


if __name__ == "__main__":
    app()
