"""A task with two right ways, whose average is wrong."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box
from PIL import Image, ImageDraw

from irlkit.envs.worlds.base import AGENT, ScriptedWorld

_RADIUS, _FINISH = 0.3, 0.7
_SPEED, _BERTH = 0.1, 0.5
_PIXELS = 400


class Obstacle(ScriptedWorld):
    """A point drives up the square at a steady speed, and steers left or right. A disc lies in its way.

    Passing the disc pays 1. Hitting it pays nothing, and ends the episode too. The expert tosses a coin for its side.
    `gap` is from the start to the disc. The default leaves one step in which to choose.
    """

    key_map = {"left": [-1], "right": [1]}  # noqa: RUF012

    def __init__(self, gap: float = 0.12, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space, self.action_space = Box(-1, 1, (2,), np.float64), Box(-1, 1, (1,))
        self._start = np.array([0, -_RADIUS - gap])
        self.state, self._side = self._start, 1

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self._side = (
            self._start + self.np_random.uniform(-0.1, 0.1, 2) * [1, 0.1],
            self.np_random.choice([-1, 1]),
        )
        return self.state, {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.state = np.clip(self.state + _SPEED * np.array([2 * np.clip(action[0], -1, 1), 1]), -1, 1)
        hits, passes = np.hypot(*self.state) < _RADIUS, self.state[1] > _FINISH
        return self.state, float(passes), bool(hits or passes), False, {}

    def controller(self, observation: np.ndarray) -> np.ndarray:
        return np.clip([3 * (self._side * _BERTH - observation[0])], -1, 1)

    def draw(self) -> Image.Image:
        picture = Image.new("RGB", (_PIXELS, _PIXELS), "white")
        pen, half = ImageDraw.Draw(picture), _PIXELS / 2
        pen.rectangle((0, 0, _PIXELS, half * (1 - _FINISH)), "#b5e3d3")
        pen.circle((half, half), half * _RADIUS, "#666666")
        pen.circle((half * (1 + self.state[0]), half * (1 - self.state[1])), 8, AGENT)
        return picture
