"""Rendering episodes to frames and GIFs, with no screen."""

import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import gymnasium as gym
import numpy as np
from PIL import Image

from irlkit.envs.task import Task
from irlkit.envs.wrappers import StepResult
from irlkit.errors import IrlkitError
from irlkit.files import ANIMATION, SIGNATURE, claim_output, replacing
from irlkit.models.policy import Policy
from irlkit.rollout import run_episodes

_MAX_FRAMES, _MAX_SIDE, _MAX_RATE = 500, 400, 25


class Camera(gym.Wrapper):
    """Keeps a small frame of each step, or `only` of some. A long episode is thinned out, so memory stays bounded."""

    def __init__(self, env: gym.Env, only: Collection[int] | None = None) -> None:
        super().__init__(env)
        if env.render_mode != "rgb_array" or "rgb_array" not in env.metadata.get("render_modes", ()):
            raise IrlkitError('Pictures need an environment that renders with render_mode="rgb_array".')
        self._rate = env.metadata.get("render_fps") or 30
        self.frames: list[Image.Image] = []
        self._only = only
        self._steps, self._stride = 0, int(np.ceil(self._rate / _MAX_RATE))

    def step(self, action: object) -> StepResult:
        # Not at the reset, since a replay may set the state after that.
        if self._steps == 0 and (self._only is None or 0 in self._only):
            self._capture()
        result = self.env.step(action)
        self._steps += 1
        is_due = self._steps % self._stride == 0 or result[2] or result[3]
        if is_due if self._only is None else self._steps in self._only:
            self._capture()
        return result

    def save(self, path: Path, force: bool) -> None:
        first, *rest = self.frames
        with claim_output(path, ANIMATION, force=force), replacing(path) as draft:
            first.save(
                draft,
                "GIF",
                save_all=True,
                append_images=rest,
                duration=1000 * self._stride / self._rate,
                loop=0,
                comment=SIGNATURE,
            )

    def _capture(self) -> None:
        if len(self.frames) == _MAX_FRAMES:
            self.frames, self._stride = self.frames[::2], 2 * self._stride
        try:
            picture = Image.fromarray(np.asarray(self.env.render()))
        except Exception as error:  # Each simulator has its own way to say that there is no screen.
            raise IrlkitError(
                f"The environment could not render: {error}. With MuJoCo and no screen, set MUJOCO_GL=egl or osmesa."
            ) from error
        picture.thumbnail((_MAX_SIDE, _MAX_SIDE))
        self.frames.append(picture)


def record_gif(
    task: Task, policy: Policy, seed: int, deterministic: bool, path: Path, force: bool = False
) -> None:
    with offscreen(), task.make("rgb_array") as env:
        camera = Camera(env)
        run_episodes([camera], policy, [seed], deterministic=deterministic)
        camera.save(path, force)


@contextmanager
def offscreen() -> Iterator[None]:
    """Keep SDL from looking for a screen and for sound, and from printing an error for each that it lacks."""
    unset = [name for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER") if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, "dummy"))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="glfw")  # The error that follows names the remedy.
            yield
    finally:
        for name in unset:
            del os.environ[name]
