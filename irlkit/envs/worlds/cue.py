"""A task that only a memory can do."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from PIL import Image, ImageDraw

from irlkit.envs.worlds.base import AGENT, ScriptedWorld

_CELL = 24


class Cue(ScriptedWorld):
    """A cue of −1 or 1 shows at the first step. `delay` steps later a signal asks for it, and the right answer pays 1.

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
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._time, self._answer = 0, int(self.np_random.integers(2))
        return self._observation(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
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
