"""Small worlds whose action is a discrete choice together with continuous numbers."""

import cmath
import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from PIL import Image, ImageDraw

from irlkit.data.episode import Info
from irlkit.envs.worlds.base import AGENT, ScriptedWorld

_PIXELS = 400
_STRIDE = 0.1

DASH, TURN, KICK = range(3)
_REACH, _HARDEST_KICK, _ROLL = 0.1, 0.2, 0.5
"""How near the ball must be for a kick, its greatest speed, and the share of its speed that it keeps each step."""
_WIDEST_ANGLE = math.pi / 2
_GOAL = 1 + 0.5j


class HalfField(ScriptedWorld):
    """A player runs to a ball and shoots it into an empty goal, after Hausknecht and Stone's half-field offence.

    The action is a choice and the numbers of all three choices: dash (power), turn (radians), and kick (power,
    radians). The observation is the bearing and distance of the ball and of the goal, the ball's velocity as the player
    sees it, and whether the ball is within reach.

    A step is rewarded for coming nearer to the ball, and three times as much for the ball coming nearer to the goal.
    The first touch earns 1, and a goal 5. The episode ends when the ball leaves the field.
    Positions are complex numbers.
    """

    def __init__(self, goal_width: float = 0.25, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = Box(-2, 2, (9,))
        kick = Box(np.array([0, -_WIDEST_ANGLE], np.float32), np.array([1, _WIDEST_ANGLE], np.float32))
        self.action_space = Tuple(
            [Discrete(3), Box(0, 1, (1,)), Box(-_WIDEST_ANGLE, _WIDEST_ANGLE, (1,)), kick]
        )
        self._goal_width = goal_width
        self._player = self._ball = self._velocity = 0j
        self._heading, self._has_touched = 1 + 0j, False

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self._player, self._ball = (complex(*self.np_random.uniform(0.2, [0.6, 0.8])) for _ in range(2))
        self._heading = cmath.rect(1, self.np_random.uniform(-math.pi, math.pi))
        self._velocity, self._has_touched = 0j, False
        return self._observation(), {}

    def step(self, action: tuple[Any, ...]) -> tuple[np.ndarray, float, bool, bool, Info]:
        choice, dash, turn, kick = action
        before, ball = self._potential(), self._ball
        if choice == DASH:
            player = self._player + _STRIDE * _clip(dash[0], 0, 1) * self._heading
            self._player = complex(_clip(player.real, 0, 1), _clip(player.imag, 0, 1))
        elif choice == TURN:
            self._heading *= _rotation(turn[0])
        elif self._is_in_reach:
            self._velocity = _HARDEST_KICK * _clip(kick[0], 0, 1) * self._heading * _rotation(kick[1])
        self._ball += self._velocity
        self._velocity *= _ROLL
        self._has_touched |= self._is_in_reach
        scores = False
        if self._ball.real > 1:
            crossing = ball + (self._ball - ball) * (1 - ball.real) / (self._ball - ball).real
            scores = abs(crossing - _GOAL) < self._goal_width / 2
        is_out = not (0 <= self._ball.real <= 1 and 0 <= self._ball.imag <= 1)
        reward = self._potential() - before + 5 * scores
        return self._observation(), reward, is_out, False, {"is_success": scores}

    def controller(self, observation: np.ndarray) -> tuple[Any, ...]:
        """Face the ball and run to it; within reach, face the goal roughly and shoot."""
        dash, turn, kick = np.zeros(1, np.float32), np.zeros(1, np.float32), np.zeros(2, np.float32)
        target = _GOAL - self._ball if self._is_in_reach else self._ball - self._player
        bearing = cmath.phase(target / self._heading)
        if abs(bearing) > (_WIDEST_ANGLE if self._is_in_reach else 0.4):
            turn[0] = _clip(bearing, -_WIDEST_ANGLE, _WIDEST_ANGLE)
            return TURN, dash, turn, kick
        if self._is_in_reach:
            kick[:] = 1, bearing
            return KICK, dash, turn, kick
        dash[0] = 1
        return DASH, dash, turn, kick

    def draw(self) -> Image.Image:
        picture = Image.new("RGB", (_PIXELS, _PIXELS), "#b5e3d3")
        pen = ImageDraw.Draw(picture)
        pen.line([_pixel(_GOAL + side * 0.5j * self._goal_width) for side in (-1, 1)], "#009e73", 20)
        pen.line([_pixel(self._player), _pixel(self._player + 0.06 * self._heading)], AGENT, 4)
        pen.circle(_pixel(self._player), 10, AGENT)
        pen.circle(_pixel(self._ball), 7, "white", AGENT)
        return picture

    @property
    def _is_in_reach(self) -> bool:
        return abs(self._ball - self._player) < _REACH

    def _potential(self) -> float:
        return self._has_touched - abs(self._ball - self._player) - 3 * abs(_GOAL - self._ball)

    def _observation(self) -> np.ndarray:
        numbers = []
        for offset in (self._ball - self._player, _GOAL - self._ball):
            distance, bearing = cmath.polar(offset / self._heading)
            numbers += [math.cos(bearing), math.sin(bearing), distance]
        velocity = self._velocity / self._heading
        return np.array([*numbers, velocity.real, velocity.imag, self._is_in_reach], np.float32)


_GRIP_WIDTH = 0.1


class Grip(ScriptedWorld):
    """A hand moves along a line to an object, and grips it. The observation is where the two are.

    The hand can close once, which ends the episode. That earns 1 if the object is within it.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = Box(-1, 1, (2,))
        self.action_space = Dict({"grip": Discrete(2), "move": Box(-1, 1, (1,))})
        self._hand = self._object = 0.0

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self._hand, self._object = self.np_random.uniform(-1, 1, 2).tolist()
        return self._observation(), {}

    def step(self, action: dict[str, Any]) -> tuple[np.ndarray, float, bool, bool, Info]:
        self._hand = _clip(self._hand + _STRIDE * _clip(action["move"][0], -1, 1), -1, 1)
        closes = bool(action["grip"])
        holds = closes and abs(self._hand - self._object) < _GRIP_WIDTH
        return self._observation(), float(holds), closes, False, {"is_success": holds}

    def controller(self, observation: np.ndarray) -> dict[str, Any]:
        gap = self._object - self._hand
        move = np.array([_clip(gap / _STRIDE, -1, 1)], np.float32)
        return {"grip": int(abs(gap) < _GRIP_WIDTH / 2), "move": move}

    def draw(self) -> Image.Image:
        picture = Image.new("RGB", (_PIXELS, _PIXELS // 4), "white")
        pen, scale = ImageDraw.Draw(picture), _PIXELS / 2 / (1 + _GRIP_WIDTH)
        left, right = (_PIXELS / 2 + scale * (self._hand + side * _GRIP_WIDTH) for side in (-1, 1))
        pen.circle((_PIXELS / 2 + scale * self._object, 65), 8, "#009e73")
        pen.line([(left, 80), (left, 30), (right, 30), (right, 80)], AGENT, 4)
        return picture

    def _observation(self) -> np.ndarray:
        return np.array([self._hand, self._object], np.float32)


def _clip(value: float, low: float, high: float) -> float:
    return min(max(float(value), low), high)


def _rotation(radians: float) -> complex:
    return cmath.rect(1, _clip(radians, -_WIDEST_ANGLE, _WIDEST_ANGLE))


def _pixel(position: complex) -> tuple[float, float]:
    return _PIXELS * position.real, _PIXELS * (1 - position.imag)
