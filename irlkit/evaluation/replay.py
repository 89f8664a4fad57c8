"""Replay stored actions to check them against the environment, or to draw their episodes again."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from PIL import Image

from irlkit.data.demos import Demos
from irlkit.data.episode import Episode
from irlkit.data.spaces import flatten, row_count, take, unflatten
from irlkit.envs.probe import Probe
from irlkit.envs.task import EnvLike, Task, check_fits, choose_task
from irlkit.errors import IrlkitError
from irlkit.evaluation.animation import Camera, offscreen
from irlkit.files import ANIMATION, PathLike, check_output


def replay(
    demos: Demos,
    env: EnvLike | None = None,
    episodes: Sequence[int] | None = None,
    *,
    tolerance: float = 1e-4,
    gif: PathLike | None = None,
    force: bool = False,
) -> pd.DataFrame:
    """Play the stored actions, and give a row for each episode: the step where it first diverges, if any, and why.

    Args:
        demos: The demonstrations.
        env: The environment; by default their own.
        episodes: Positions of the episodes to play; by default all.
        tolerance: How far a number may differ, absolutely and as a share of its size.
        gif: Where to save an animation of the first episode played.
        force: Replace the GIF if it exists.
    """
    task = choose_task(env, demos.schema)
    if task is None or not demos.has_actions:
        raise IrlkitError("Replaying needs actions and an environment. Name the environment with --env.")
    if gif is not None:
        check_output(gif, ANIMATION, force=force)
    rows: list[dict[str, Any]] = []
    with offscreen(), task.make("rgb_array" if gif else None) as simulator:
        check_fits(demos.schema, simulator, "the demonstrations")
        settable = Probe.works_on(simulator)
        for index in demos.positions(range(len(demos)) if episodes is None else episodes).tolist():
            camera = Camera(simulator) if gif and not rows else None
            rows.append({"episode": index, **_replay(camera or simulator, demos[index], settable, tolerance)})
            if camera and gif:
                camera.save(Path(gif), force)
    return pd.DataFrame(rows).astype({"diverges_at": "Int64"})


class Renderer:
    """Draws stored episodes again, by playing their actions. Use it from one thread."""

    def __init__(self, task: Task, demos: Demos) -> None:
        self._demos = demos
        with offscreen():
            self._env = task.make("rgb_array")
        check_fits(demos.schema, self._env, "the demonstrations")
        self._settable = Probe.works_on(self._env)
        self.rate = self._env.metadata.get("render_fps") or 30
        """Steps a second, in real time."""

    def frames(self, episode: int, times: Sequence[int]) -> list[Image.Image]:
        """Return the frame after each of these numbers of steps. A replay that departs from the file is refused."""
        camera = Camera(self._env, only=set(times))
        with offscreen():
            outcome = _replay(camera, self._demos[episode], self._settable, 1e-3, max(times))
        if outcome["diverges_at"] is not None:
            raise IrlkitError(f"Episode {episode} does not replay as stored: {outcome['cause']}.")
        return camera.frames

    def close(self) -> None:
        self._env.close()


def _replay(
    env: gym.Env, episode: Episode, settable: bool, tolerance: float, until: int | None = None
) -> dict[str, Any]:
    stored = flatten(env.observation_space, episode.observations)
    actions = flatten(env.action_space, episode.actions)

    def gap(observation: object, t: int) -> float:
        """Return the largest difference that is past the tolerance, or 0."""
        if t >= row_count(stored):
            return 0.0
        pairs = [  # Text differs by 1 or not at all.
            (np.array(array != stored[path][t], float), 0)
            if array.dtype == object
            else (array.astype(float), stored[path][t])
            for path, array in flatten(env.observation_space, observation).items()
        ]
        return max(
            float(np.abs(a - b)[~np.isclose(a, b, tolerance, tolerance)].max(initial=0)) for a, b in pairs
        )

    observation, _ = env.reset(seed=episode.seed)
    divergences: list[tuple[int, str]] = []
    if episode.seed is None and settable:
        env.unwrapped.state = stored[""][0].astype(float)  # type: ignore[attr-defined]
    elif gap(observation, 0):
        divergences.append(
            (0, "the start differs" + (", as no seed is stored" if episode.seed is None else ""))
        )
    total = 0.0
    for t in range(len(episode)):
        if t == until:
            break
        observation, reward, terminated, truncated, _ = env.step(
            unflatten(env.action_space, take(actions, t))
        )
        total += float(reward)
        if size := gap(observation, t + 1):
            divergences.append((t + 1, f"the observation differs by {size:.3g}"))
        elif episode.rewards is not None and not np.isclose(
            float(reward), episode.rewards[t], tolerance, tolerance
        ):
            divergences.append((t + 1, f"the reward is {float(reward):.4g}, not {episode.rewards[t]:.4g}"))
        if (terminated or truncated) and t + 1 < len(episode):
            divergences.append((t + 1, "the episode ends early"))
            break
    else:
        if episode.terminated and not terminated:
            divergences.append((len(episode), "the episode does not terminate"))
    step, cause = divergences[0] if divergences else (None, "")
    return {
        "steps": len(episode),
        "stored_return": episode.total_reward,
        "replayed_return": total,
        "diverges_at": step,
        "cause": cause,
    }
