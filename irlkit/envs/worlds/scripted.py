"""Small continuous worlds with scripted experts, which test memory, multimodal actions and transfer."""

from typing import Literal

import numpy as np
from gymnasium.spaces import Box, Discrete
from PIL import Image, ImageDraw

from irlkit.data.episode import Info
from irlkit.envs.worlds.base import AGENT, ScriptedWorld

_SPEED = 0.1
_PIXELS, _CELL = 400, 24


class Cue(ScriptedWorld):
    """A cue of −1 or 1 shows at the first step. `delay` steps later a signal asks for it, and the right answer earns 1.

    The observation is the cue, the signal, and a number that is only noise. Until the signal, actions do nothing.
    """

    key_map = {"left": 0, "right": 1}  # noqa: RUF012

    def __init__(self, delay: int = 15, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        if not 1 <= delay < 1000:
            raise ValueError(f"the delay must be from 1 to 999 steps, not {delay}")
        self.observation_space, self.action_space = Box(-1, 1, (3,)), Discrete(2)
        self._delay, self._time, self._answer = delay, 0, 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self._time, self._answer = 0, int(self.np_random.integers(2))
        return self._observation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        is_asked, self._time = self._time == self._delay, self._time + 1
        return self._observation(), float(is_asked and action == self._answer), is_asked, False, {}

    def controller(self, observation: np.ndarray) -> int:
        return self._answer if self._time == self._delay else 0

    def draw(self) -> Image.Image:
        picture = Image.new("RGB", (_CELL * (self._delay + 1), 3 * _CELL), "white")
        pen = ImageDraw.Draw(picture)
        pen.rectangle((0, _CELL, picture.width, 2 * _CELL), "#dddddd")
        pen.rectangle((picture.width - _CELL, 0, picture.width, 3 * _CELL), "#dddddd")
        pen.circle((_CELL / 2, _CELL * (0.5 + 2 * self._answer)), _CELL / 3, "#009e73")
        pen.circle((_CELL * (min(self._time, self._delay) + 0.5), 1.5 * _CELL), _CELL / 3, AGENT)
        return picture

    def _observation(self) -> np.ndarray:
        cue = (2 * self._answer - 1) * (self._time == 0)
        return np.array([cue, self._time == self._delay, self.np_random.uniform(-1, 1)], np.float32)


_RADIUS, _FINISH = 0.3, 0.7
_CLEARANCE = 0.5


class Obstacle(ScriptedWorld):
    """A point drives up the square at a steady speed, and steers left or right. A disc lies in its way.
    There are two right ways round it, whose average is wrong.

    Passing the disc earns 1. Hitting it earns nothing, and ends the episode too. The expert tosses a coin for its side.
    `gap` is from the start to the disc. The default leaves one step in which to choose.
    """

    key_map = {"left": [-1], "right": [1]}  # noqa: RUF012

    def __init__(self, gap: float = 0.12, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space, self.action_space = Box(-1, 1, (2,), np.float64), Box(-1, 1, (1,))
        self._start = np.array([0, -_RADIUS - gap])
        self.state, self._side = self._start, 1

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self.state = self._start + self.np_random.uniform(-0.1, 0.1, 2) * [1, 0.1]
        self._side = self.np_random.choice([-1, 1])
        return self.state, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Info]:
        self.state = np.clip(self.state + _SPEED * np.array([2 * np.clip(action[0], -1, 1), 1]), -1, 1)
        hits, passes = np.hypot(*self.state) < _RADIUS, self.state[1] > _FINISH
        return self.state, float(passes), bool(hits or passes), False, {}

    def controller(self, observation: np.ndarray) -> np.ndarray:
        return np.clip([3 * (self._side * _CLEARANCE - observation[0])], -1, 1)

    def draw(self) -> Image.Image:
        picture = Image.new("RGB", (_PIXELS, _PIXELS), "white")
        pen, half = ImageDraw.Draw(picture), _PIXELS / 2
        pen.rectangle((0, 0, _PIXELS, half * (1 - _FINISH)), "#b5e3d3")
        pen.circle((half, half), half * _RADIUS, "#666666")
        pen.circle((half * (1 + self.state[0]), half * (1 - self.state[1])), 8, AGENT)
        return picture


_START, _GOAL = np.array([0.5, 0.15]), np.array([0.5, 0.85])
_WALL_HEIGHT, _WALL_LENGTH = 0.5, 0.6


class PointMaze(ScriptedWorld):
    """A point goes round a wall, after Fu et al.'s test of whether a reward survives a changed world.

    The action is a velocity in the unit square, and a step costs the distance to the goal.
    """

    key_map = {"left": [-1, 0], "right": [1, 0], "up": [0, 1], "down": [0, -1]}  # noqa: RUF012

    def __init__(self, wall: Literal["left", "right"] = "left", render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        if wall not in ("left", "right"):
            raise ValueError(f"the wall starts from the left or the right, not {wall!r}")
        self.observation_space, self.action_space = Box(0, 1, (2,), np.float64), Box(-1, 1, (2,))
        self._wall = (0.0, _WALL_LENGTH) if wall == "left" else (1 - _WALL_LENGTH, 1.0)
        self.state = _START

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self.state = _START + self.np_random.uniform(-0.1, 0.1, 2)
        return self.state, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Info]:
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
