"""An episode as a GIF."""

from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from PIL import Image

from irlkit.errors import IrlkitError
from irlkit.files import replacing

_MAX_FRAMES, _MAX_SIDE, _MAX_RATE = 500, 400, 25


class Camera(gym.Wrapper):
    """Keeps small pictures of what happens. A long episode is thinned out, so memory stays bounded."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        if env.render_mode != "rgb_array" or "rgb_array" not in env.metadata.get("render_modes", ()):
            raise IrlkitError('A GIF needs an environment that renders with render_mode="rgb_array".')
        self._rate = env.metadata.get("render_fps") or 30
        self._frames: list[Image.Image] = []
        self._steps, self._stride = 0, int(np.ceil(self._rate / _MAX_RATE))

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(**kwargs)
        self._shoot()
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        self._steps += 1
        if self._steps % self._stride == 0 or result[2] or result[3]:
            self._shoot()
        return result

    def save(self, path: Path) -> None:
        first, *rest = self._frames
        with replacing(path) as draft:
            first.save(
                draft,
                "GIF",
                save_all=True,
                append_images=rest,
                duration=1000 * self._stride / self._rate,
                loop=0,
            )

    def _shoot(self) -> None:
        if len(self._frames) == _MAX_FRAMES:
            self._frames, self._stride = self._frames[::2], 2 * self._stride
        try:
            picture = Image.fromarray(np.asarray(self.env.render()))
        except Exception as error:  # Each simulator has its own way to say that there is no screen.
            raise IrlkitError(
                f"The environment could not render: {error}. With MuJoCo and no screen, set MUJOCO_GL=egl or osmesa."
            ) from error
        picture.thumbnail((_MAX_SIDE, _MAX_SIDE))
        self._frames.append(picture)
