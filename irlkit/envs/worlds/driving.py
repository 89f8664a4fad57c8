"""A three-lane road after Abbeel and Ng's, on which the agent is faster than all other cars."""

import numpy as np
from PIL import Image, ImageDraw
from scipy import sparse

from irlkit.envs.mdp import TabularMDP, interleaved
from irlkit.envs.worlds.base import AGENT, TabularWorld

LANES = ("off-road left", "left lane", "middle lane", "right lane", "off-road right")
OFFSETS = range(-7, 3)
"""The agent's position less another car's, in car lengths. Each lane holds one car at most."""
_ARRIVAL = 0.15
_SHAPE = (len(LANES), *[len(OFFSETS) + 1] * 3)  # The last value of a lane means that it is empty.

STYLES: dict[str, dict[str, float]] = {
    "nice": {
        "collision": -10,
        "off-road left": -1,
        "off-road right": -1,
        "right lane": 0.1,
        "middle lane": 0.05,
    },
    "nasty": {"collision": 1, "off-road left": -1, "off-road right": -1},
    "right-lane-nice": {"collision": -10, "right lane": 1, "off-road right": 0.5},
    "right-lane-nasty": {"collision": 2, "off-road right": 0.2},
    "middle-lane": {"middle lane": 1},
}


class Driving(TabularWorld):
    """An action names a lane, and the car moves one lane towards it. `style` chooses the reward."""

    key_map = {str(lane + 1): lane for lane in range(len(LANES))}  # noqa: RUF012

    def __init__(self, style: str = "nice", render_mode: str | None = None) -> None:
        if style not in STYLES:
            raise ValueError(f"the style must be one of {', '.join(STYLES)}")
        lane, *cars = np.indices(_SHAPE).reshape(4, -1)
        nearest = np.select([lane == 1, lane == 2, lane == 3], cars, len(OFFSETS))
        features = {name: 1.0 * (lane == index) for index, name in enumerate(LANES)}
        features |= {
            f"car at {x:+}" if x else "collision": 1.0 * (nearest == i) for i, x in enumerate(OFFSETS)
        }
        initial = np.zeros(_SHAPE)
        initial[2, -1, -1, -1] = 1
        reward = np.sum([weight * features[name] for name, weight in STYLES[style].items()], 0)
        super().__init__(TabularMDP(_transitions(), initial.ravel(), features=features), reward, render_mode)

    def draw(self) -> Image.Image:
        picture = Image.new("RGB", (300, 400), "#a9c9a4")
        pen = ImageDraw.Draw(picture)
        for left in (60, 120, 180):
            pen.rectangle((left, -1, left + 60, 400), "#bbbbbb", "white")
        lane, *cars = (int(value) for value in np.unravel_index(self.state, _SHAPE))
        others = [
            (index + 1, OFFSETS[car], "#d55e00") for index, car in enumerate(cars) if car < len(OFFSETS)
        ]
        for column, offset, colour in (*others, (lane, 0, AGENT)):
            left, top = 60 * column + 17, 283 + 40 * offset
            pen.rounded_rectangle((left, top, left + 26, top + 34), 5, colour)
        return picture


def _transitions() -> sparse.csr_array:
    one_lane = np.eye(len(OFFSETS) + 1, k=1)
    one_lane[-1, [0, -1]] = _ARRIVAL, 1 - _ARRIVAL
    traffic = sparse.kron(sparse.kron(sparse.csr_array(one_lane), one_lane, "csr"), one_lane, "csr")
    lanes = np.arange(len(LANES))
    steering = [np.eye(len(LANES))[lanes + np.sign(target - lanes)] for target in lanes]
    return interleaved([sparse.kron(sparse.csr_array(moves), traffic, "csr") for moves in steering])
