"""The store's load time, the cost of an episode as the file grows, and data far larger than memory."""

import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import gymnasium as gym
import numpy as np

import irlkit
from experiments.common import best_time, peak_gigabytes, report, timed

VECTORS = irlkit.Schema(gym.spaces.Box(-np.inf, np.inf, (17,)), gym.spaces.Box(-1, 1, (6,)))
MEMORY_CAP = 2 * 10**9


def vector_episodes(count: int, length: int) -> Iterator[irlkit.Episode]:
    rng = np.random.default_rng(0)
    for _ in range(count):
        observations = rng.standard_normal((length + 1, 17), np.float32)
        yield irlkit.Episode(
            observations, np.tanh(observations[:-1, :6] * observations[:-1, 6:12]), rng.random(length)
        )


def load_time(folder: Path) -> dict:
    demos = irlkit.Demos.from_episodes(vector_episodes(2000, 200), VECTORS)
    demos.save(folder / "load.h5")
    for name, column in demos.columns.items():
        np.save(folder / f"{name}.npy", column)
    ours = best_time(lambda: irlkit.load_demos(folder / "load.h5"), 20)
    numpy = best_time(lambda: [np.load(folder / f"{name}.npy") for name in demos.columns], 20)
    return {"irlkit_ms": 1e3 * ours, "np_load_ms": 1e3 * numpy, "ratio": ours / numpy}


def episode_cost(folder: Path) -> dict:
    """Wall time, since syncing is waiting. The merge on closing copies the file once."""
    results = {}
    for stored in (10, 20_000):
        path, episode = folder / f"{stored}.h5", irlkit.record("Pendulum-v1", "builtin", 1)
        episode[[0] * stored].save(path)
        env, times = irlkit.Recorder(gym.make("Pendulum-v1"), path, append=True), []
        for _ in range(200):
            env.reset()
            for action in episode[0].actions:
                start = time.perf_counter()
                env.step(action)
            times.append(time.perf_counter() - start)  # The last step is the one that stores.
        start = time.perf_counter()
        env.close()
        results[f"{stored} episodes stored"] = {
            "first_50_ms": 1e3 * np.median(times[:50]),
            "last_50_ms": 1e3 * np.median(times[-50:]),
            "closing_s": time.perf_counter() - start,
            "megabytes": path.stat().st_size / 1e6,
        }
    return results


class Spot(gym.Env):
    """A bright square on a fixed backdrop; the right action is its quadrant."""

    observation_space, action_space = gym.spaces.Box(0, 255, (96, 96, 3), np.uint8), gym.spaces.Discrete(4)
    backdrop = np.random.default_rng(0).integers(0, 100, (12, 12, 3), np.uint8).repeat(8, 0).repeat(8, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._show(), {}

    def step(self, action):
        self.steps, reward = self.steps + 1, float(action == self.answer)
        return self._show(), reward, False, self.steps == 500, {}

    def _show(self):
        self.answer = int(self.np_random.integers(4))
        top, left = 48 * np.array(divmod(self.answer, 2)) + self.np_random.integers(38, size=2)
        frame = self.backdrop.copy()
        frame[top : top + 10, left : left + 10] = 255
        return frame


def many_frames(folder: Path) -> dict:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    env = Spot()
    demos = irlkit.record(env, lambda _: env.answer, 365, out=folder / "frames.h5")
    seconds, run = timed(lambda: irlkit.fit("bc", folder / "frames.h5"))
    return {
        "gigabytes_of_frames": np.prod(demos.columns["observations"].shape) / 1e9,
        "cap_gigabytes": MEMORY_CAP / 1e9,
        "peak_gigabytes": peak_gigabytes(),
        "fit_s": seconds,
        "accuracy": irlkit.evaluate(run, env, 2).mean_return / 500,
    }


def many_rows(folder: Path) -> dict:
    demos = irlkit.Demos.from_episodes(vector_episodes(10_000, 1000), VECTORS)
    seconds, run = timed(lambda: irlkit.fit("bc", demos))
    return {"rows": demos.steps, "fit_s": seconds, "peak_gigabytes": peak_gigabytes(), **run.diagnostics}


PARTS = {part.__name__: part for part in (load_time, episode_cost, many_frames, many_rows)}

if __name__ == "__main__":
    if len(sys.argv) == 1:  # A process each, so that each has its own peak memory.
        for name in PARTS:
            subprocess.run([sys.executable, "-m", __spec__.name, name], check=True)
    else:
        with TemporaryDirectory() as scratch:
            report("store", {sys.argv[1]: PARTS[sys.argv[1]](Path(scratch))})
