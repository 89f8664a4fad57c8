"""A point that must go round a wall, after Fu et al.'s test of whether a reward survives a changed world."""

from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Box
from PIL import Image, ImageDraw

from irlkit.envs.worlds.base import AGENT, ScriptedWorld

_START, _GOAL = np.array([0.5, 0.15]), np.array([0.5, 0.85])
_SPEED, _WALL_HEIGHT, _WALL_LENGTH = 0.1, 0.5, 0.6
_PIXELS = 400


class PointMaze(ScriptedWorld):
    """The unit square, with a wall from one side. The action is a velocity; a step costs the distance to the goal."""

    key_map = {"left": [-1, 0], "right": [1, 0], "up": [0, 1], "down": [0, -1]}  # noqa: RUF012

    def __init__(self, wall: Literal["left", "right"] = "left", render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        if wall not in ("left", "right"):
            raise ValueError(f"the wall starts from the left or the right, not {wall!r}")
        self.observation_space, self.action_space = Box(0, 1, (2,), np.float64), Box(-1, 1, (2,))
        self._wall = (0.0, _WALL_LENGTH) if wall == "left" else (1 - _WALL_LENGTH, 1.0)
        self.state = _START

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = _START + self.np_random.uniform(-0.1, 0.1, 2)
        return self.state, {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        (x, y), (dx, dy) = self.state.tolist(), (_SPEED * np.clip(action, -1, 1)).tolist()
        reward = -float(np.hypot(*(self.state - _GOAL)))
        crosses = (y < _WALL_HEIGHT) != (y + dy < _WALL_HEIGHT)
        if crosses and self._wall[0] <= min(max(x + dx * (_WALL_HEIGHT - y) / dy, 0), 1) <= self._wall[1]:
            dy = 0.0  # It slides along the wall.
        self.state = np.array([min(max(x + dx, 0.0), 1.0), min(max(y + dy, 0.0), 1.0)])
        return self.state, reward, False, False, {}

    def controller(self, observation: np.ndarray) -> np.ndarray:
        """Head for the gap, and from there for the goal."""
        gap = np.array(
            [self._wall[1] + 0.1 if self._wall[0] == 0 else self._wall[0] - 0.1, _WALL_HEIGHT + 0.05]
        )
        heading = ((_GOAL if observation[1] >= _WALL_HEIGHT else gap) - observation) / _SPEED
        return heading / max(1, np.abs(heading).max())

    def draw(self) -> Image.Image:
        picture = Image.new("RGB", (_PIXELS, _PIXELS), "white")
        pen = ImageDraw.Draw(picture)
        pen.line([_pixel(x, _WALL_HEIGHT) for x in self._wall], "#333333", 8)
        pen.circle(_pixel(*_GOAL), 14, "#009e73")
        pen.circle(_pixel(*self.state), 8, AGENT)
        return picture


def _pixel(x: float, y: float) -> tuple[float, float]:
    return _PIXELS * x, _PIXELS * (1 - y)
