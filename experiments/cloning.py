"""bc and flow on their defaults: their scores side by side, and bc's CPU time beside imitation's."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cyclopts
import gymnasium as gym
import numpy as np

import irlkit
from experiments.common import SEEDS, by_name, report, run_peer, timed
from experiments.scoring import HOPPER, anchors, mean_return, normalised

app = cyclopts.App()
CLASSIC = ("CartPole-v1", "MountainCar-v0", "Acrobot-v1", "Pendulum-v1")


class Reach(gym.Env):
    """A two-joint arm whose servos follow absolute joint targets. It earns 1 for ending with its tip on the goal."""

    observation_space, action_space = gym.spaces.Box(-4, 4, (4,)), gym.spaces.Box(-3, 3, (2,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.joints, pose = self.np_random.uniform([-1.2, 0.4], [1.2, 2.4], (2, 2))
        self.goal, self.time = self.tip(pose), 0
        return np.float32([*self.joints, *self.goal]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.joints = self.joints + np.clip(0.5 * (action - self.joints), -0.15, 0.15)
        self.time += 1
        is_there = self.time == 50 and np.linalg.norm(self.tip(self.joints) - self.goal) < 0.05
        return np.float32([*self.joints, *self.goal]), float(is_there), False, False, {}

    @staticmethod
    def tip(joints: np.ndarray) -> np.ndarray:
        return np.array([np.cos(joints.cumsum()).sum(), np.sin(joints.cumsum()).sum()])

    @staticmethod
    def expert(obs: np.ndarray) -> np.ndarray:
        """A target a short way towards the solution of the inverse kinematics."""
        elbow = np.arccos(np.clip(obs[2:] @ obs[2:] / 2 - 1, -1, 1))
        pose = np.array([np.arctan2(obs[3], obs[2]) - elbow / 2, elbow])
        return obs[:2] + np.clip(pose - obs[:2], -0.2, 0.2)


gym.register("Reach-v0", Reach, max_episode_steps=50)


@app.command
def scores(algorithm: str, *tasks: str, data: Path | None = None) -> None:
    """Hopper-v5 needs `data`, the folder with hopper.csv."""
    for env in tasks:
        rows = []
        for seed in SEEDS[:3]:
            if env == "Hopper-v5":
                demos, returns = irlkit.import_demos(data / HOPPER[0], env=env), HOPPER[2]
            elif env == "Reach-v0":
                demos, returns = irlkit.record(env, Reach.expert, 50, seed=seed), (1.0, 0.0)
            else:
                demos = irlkit.record(env, episodes=10 if env in CLASSIC else 50, seed=seed)
                returns = anchors(env, seed)
            seconds, run = timed(partial(irlkit.fit, algorithm, demos, seed=seed))
            score = normalised(mean_return(run, 10 if env == "Hopper-v5" else 50), returns)
            rows.append({"scores": score, "seconds": seconds})
        report("cloning_scores", {f"{env}, {algorithm}": by_name(rows)})


@app.command
def speed(peer_python: Path) -> None:
    """irlkit stops by itself. imitation is stopped, free of charge, once it is within 0.02 of irlkit's score."""
    irlkit.fit(
        "bc", irlkit.record(CLASSIC[0], episodes=2), max_updates=2
    )  # Imports are not timed, on either side.
    for env in CLASSIC:
        rows = []
        for seed in SEEDS[:3]:
            demos = irlkit.record(env, episodes=10, seed=seed)
            seconds, run = timed(partial(irlkit.fit, "bc", demos, seed=seed))
            played, (expert, random) = irlkit.record(env, run, 20, seed=1000 + seed), anchors(env, seed, 20)
            target, steps = played.mean_return - 0.02 * (expert - random), demos.transitions()
            with TemporaryDirectory() as folder:
                arrays = {
                    "observations": steps.obs[""],
                    "actions": steps.acts[""],
                    "seeds": played.table["seed"],
                }
                np.savez(path := Path(folder, "data.npz"), **arrays)
                peer = run_peer(peer_python, "imitation_bc.py", path, env, seed, target, 10 * seconds)
            rows.append({"irlkit": seconds, "imitation": peer["seconds"], "reached": peer["reached"]})
        report("cloning_speed", {env: by_name(rows)})


if __name__ == "__main__":
    app()
