"""A generated street grid for route choice, in the manner of Ziebart's taxi study."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, Tuple
from PIL import Image, ImageDraw

from irlkit.envs.mdp import TabularMDP, transition_matrix
from irlkit.envs.worlds.base import AGENT, World
from irlkit.envs.worlds.grids import MOVES, cell_positions

STRAIGHT, RIGHT, BACK, LEFT = range(4)
WEIGHTS = {"length": -1.0, "side street length": -0.6, "left turn": -0.9, "u-turn": -3.0, "crossing": -0.5}


class RoadNetwork(World):
    """The observation is the link that the car is on and the one that it is bound for, where the trip ends.

    An action is a turn: straight, right, back or left. Where there is no such street, the car turns back.
    """

    key_map = {"up": STRAIGHT, "right": RIGHT, "down": BACK, "left": LEFT}  # noqa: RUF012

    def __init__(
        self, size: int = 12, destinations: int = 20, world_seed: int = 0, render_mode: str | None = None
    ) -> None:
        super().__init__(render_mode)
        rng, nodes = np.random.default_rng(world_seed), cell_positions((size, size))
        neighbours = nodes[:, None] + MOVES[:4]
        tail, heading = np.nonzero(((neighbours >= 0) & (neighbours < size)).all(2))
        head, links = neighbours[tail, heading] @ [size, 1], len(tail)
        leaving = np.full((size**2, 4), -1)
        leaving[tail, heading] = np.arange(links)
        self._next = leaving[head[:, None], (heading[:, None] + np.arange(4)) % 4]
        places = nodes + rng.uniform(-0.3, 0.3, nodes.shape)
        self._ends = np.stack([places[tail], places[head]], 1)
        self._main = np.where(heading % 2, nodes[tail, 0], nodes[tail, 1]) % 4 == 0
        length, turn = np.linalg.norm(places[head] - places[tail], axis=1), np.tile(np.arange(4), (links, 1))
        columns = (
            length[self._next],
            (length * ~self._main)[self._next],
            turn == LEFT,
            turn == BACK,
            turn >= 0,
        )
        features = {
            name: 1.0 * column * (self._next >= 0) for name, column in zip(WEIGHTS, columns, strict=True)
        }
        self._reward = np.sum([WEIGHTS[name] * values for name, values in features.items()], 0)
        link, action = np.nonzero(self._next >= 0)
        matrix = transition_matrix(link, action, self._next[link, action], 1.0, (links, 4))
        self._mdp = TabularMDP(
            matrix, available=self._next >= 0, coordinates=self._ends.mean(1), features=features
        )
        self._destinations, self._size = rng.choice(links, destinations, replace=False), size
        self.observation_space, self.action_space = Tuple([Discrete(links), Discrete(links)]), Discrete(4)
        self._link = self._destination = 0

    def tabular_model(self) -> tuple[TabularMDP, np.ndarray]:
        """The links and turns. Destinations are not part of it."""
        return self._mdp, self._reward

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._destination = int(self.np_random.choice(self._destinations))
        self._link = (self._destination + int(self.np_random.integers(1, len(self._next)))) % len(self._next)
        return (self._link, self._destination), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        turn = action if self._next[self._link, action] >= 0 else BACK
        reward, self._link = float(self._reward[self._link, turn]), int(self._next[self._link, turn])
        return (self._link, self._destination), reward, self._link == self._destination, False, {}

    def draw(self) -> Image.Image:
        picture = Image.new("RGB", (480, 480), "#f5f5f5")
        pen, lines = ImageDraw.Draw(picture), (self._ends[..., ::-1] + 0.5) * 480 / self._size
        for line, main in zip(lines, self._main, strict=True):
            pen.line(line.ravel().tolist(), "#888888" if main else "#cccccc", 3 if main else 1)
        for link, colour in ((self._destination, "#0072b2"), (self._link, AGENT)):
            pen.line(lines[link].ravel().tolist(), colour, 5)
            pen.circle(lines[link, 1].tolist(), 6, colour)
        return picture
