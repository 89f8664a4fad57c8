"""Scripted controllers for Gymnasium's classic tasks. Their gains were tuned by random search."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np


def cart_pole(observation: np.ndarray) -> int:
    """Push towards where the pole is falling, leaning a little towards the middle of the track."""
    position, velocity, angle, spin = observation.tolist()
    return int(angle + 0.3 * spin + 0.05 * position + 0.15 * velocity > 0)


def pendulum(observation: np.ndarray) -> list[float]:
    """Pump in the energy of the upright position; near the top, balance."""
    cos, sin, spin = observation.tolist()
    if cos > 0.3:
        return [_clip(-6 * math.atan2(sin, cos) - 1.6 * spin, 2)]
    missing_energy = 15 * (1 - cos) - spin**2 / 2
    return [_clip(2 * spin * (missing_energy + 1), 2)]


def mountain_car(observation: np.ndarray) -> int:
    """Swing, first away from the nearer slope, and turn before climbing higher on the left than is needed."""
    position, velocity = observation.tolist()
    high_enough = position + 3.2 * velocity < -1.0
    return 2 if high_enough or velocity > 0.0104 * _clip(10 * (position + 0.453), 1) else 0


def mountain_car_continuous(observation: np.ndarray) -> list[float]:
    """Push gently with the motion, since effort costs and time does not."""
    return [_clip(16 * float(observation[1]) - 0.1, 0.36)]


def acrobot(observation: np.ndarray) -> int:
    """Kick the lower link against the upper one's swing."""
    _, sin_upper, _, sin_lower, spin_upper, spin_lower = observation.tolist()
    return 2 if 0.65 * spin_lower - spin_upper + 0.26 * sin_upper - 0.24 * sin_lower > 0 else 0


def lunar_lander(observation: np.ndarray) -> int:
    """Fire whichever engine is needed most. Side engines rest once a leg is down."""
    lift, turn = _landing_errors(observation, gain=0.55)
    if 2 * lift > abs(turn):
        return 2
    return 0 if abs(turn) < 0.055 or observation[6:].any() else 3 if turn > 0 else 1


def lunar_lander_continuous(observation: np.ndarray) -> list[float]:
    lift, turn = _landing_errors(observation, gain=0.8)
    return [_clip(9 * lift, 1), _clip(10 * turn, 1)]


def _landing_errors(observation: np.ndarray, gain: float) -> tuple[float, float]:
    """Tilt towards the pad, and sink more slowly the lower the craft is."""
    x, y, vx, vy, angle, spin, left_leg, right_leg = observation.tolist()
    if left_leg and right_leg:
        return -1.0, 0.0
    target_angle = _clip(gain * (0.9 * x + vx), 0.6)
    target_vy = -0.11 - gain * max(y - 0.1 * abs(x), 0)
    return target_vy - vy, angle - target_angle + 1.2 * spin


def _clip(value: float, limit: float) -> float:
    return max(-limit, min(limit, value))


CONTROLLERS: dict[tuple[str, str], Callable[[np.ndarray], Any]] = {
    ("CartPoleEnv", "Discrete"): cart_pole,
    ("PendulumEnv", "Box"): pendulum,
    ("MountainCarEnv", "Discrete"): mountain_car,
    ("Continuous_MountainCarEnv", "Box"): mountain_car_continuous,
    ("AcrobotEnv", "Discrete"): acrobot,
    ("LunarLander", "Discrete"): lunar_lander,
    ("LunarLander", "Box"): lunar_lander_continuous,
}
"""By the environment's class and its kind of action space."""
