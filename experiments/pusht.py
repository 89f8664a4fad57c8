"""Cloning people's PushT demonstrations (Chi et al., 2023), scored in gym-pusht.

Install the task with `pip install --no-deps gym-pusht==0.1.8` and `pip install pymunk==6.11.1 shapely`.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cyclopts
import gymnasium as gym
import numpy as np
import onnxruntime

import irlkit
from experiments.common import SEEDS, by_name, report, timed

app = cyclopts.App()
ENV, EPISODES = "gym_pusht:gym_pusht/PushT-v0", 100


def scores(
    run: irlkit.Run, episodes: int = EPISODES, obs_type: str = "state", **how: bool
) -> dict[str, float]:
    """The mean of each episode's best reward, which is its coverage over 0.95; and the share that reach 1."""
    envs = [gym.make(ENV, obs_type=obs_type, disable_env_checker=True) for _ in range(episodes)]
    obs = [env.reset(seed=100_000 + 1000 * run.config["seed"] + i)[0] for i, env in enumerate(envs)]
    best, running, state = np.zeros(episodes), np.ones(episodes, bool), None
    run.policy.seed(0)
    while running.any():
        batch = (
            np.array(obs) if obs_type == "state" else {key: np.array([o[key] for o in obs]) for key in obs[0]}
        )
        actions, state = run.policy.predict(batch, state, **how)
        for i in np.flatnonzero(running):
            obs[i], reward, terminated, truncated, _ = envs[i].step(actions[i])
            best[i], running[i] = max(best[i], reward), not (terminated or truncated)
    return {"score": best.mean(), "success": np.mean(best >= 1)}


def exported(run: irlkit.Run, obs: np.ndarray) -> dict[str, float]:
    """The CPU time of a step of the ONNX file, which predicts a whole chunk, and its largest error in pixels."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    with TemporaryDirectory() as folder:
        irlkit.export_policy(run, path := Path(folder, "policy.onnx"))
        session = onnxruntime.InferenceSession(path, settings)
    seconds, errors, state = 0.0, [], None
    carried = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    for row in obs:
        took, (action, carried) = timed(partial(session.run, None, {"obs": row[None], "state": carried}))
        own, state = run.policy.predict(row, state)
        seconds += took
        errors.append(np.abs(action[0] - own).max())
    return {"onnx_ms": 1000 * seconds / len(obs), "onnx_error": max(errors)}


def outcome(
    algorithm: str, demos: irlkit.Demos, obs_type: str = "state", **options: object
) -> dict[str, float]:
    seconds, run = timed(partial(irlkit.fit, algorithm, demos, **options))
    row = scores(run, obs_type=obs_type) | {"seconds": seconds}
    return row | exported(run, demos[0].observations) if (algorithm, obs_type) == ("flow", "state") else row


@app.command
def state(data: Path, algorithm: str = "flow", episodes: int = 206, seeds: int = 3) -> None:
    demos = irlkit.import_demos(data / "pusht_human.csv")[:episodes]
    rows = []
    for seed in SEEDS[:seeds]:
        rows.append(outcome(algorithm, demos, seed=seed))
        report("pusht", {f"{algorithm}, {episodes} episodes": by_name(rows)})


@app.command
def pixels(data: Path) -> None:
    demos = irlkit.import_demos(data / "pusht.zarr.zip", obs=["pixels=img", "agent_pos=state[:2]"])
    report("pusht", {"flow, pixels": by_name([outcome("flow", demos, "pixels_agent_pos")])})


if __name__ == "__main__":
    app()
