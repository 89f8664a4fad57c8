"""A maze that is seen only as pixels, with a reward only at its goal."""

from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box, Discrete
from PIL import Image
from scipy import sparse
from scipy.sparse.csgraph import shortest_path

from irlkit.data.episode import Info
from irlkit.envs.worlds.base import ScriptedWorld
from irlkit.envs.worlds.grids import ARROW_KEYS, slippery_moves

_LAYOUT = (
    "...#..G",
    ".#.#.#.",
    ".#.....",
    ".###.#.",
    ".....#.",
    ".#.#...",
    "...#.#.",
)  # fmt: skip
_CELL = 2
"""The side of a cell in the observation, in pixels."""
_WALL, _GOAL, _AGENT = (102, 102, 102), (0, 158, 115), (17, 17, 17)


class PixelMaze(ScriptedWorld):
    """A maze that is seen from above. The agent starts on any cell. Arriving at the goal earns 1, and ends the episode.

    `layout` is rows of # (wall), . (floor) and one G (goal); without a G, the goal is on any cell too. The floor's
    tiles get new colours in each episode, which mean nothing. With `colours` at 0 they are white, and at 1 any colour.
    """

    key_map = ARROW_KEYS

    def __init__(
        self, layout: Sequence[str] = _LAYOUT, colours: float = 0.75, render_mode: str | None = None
    ) -> None:
        super().__init__(render_mode)
        text = "".join(layout)
        if len(set(map(len, layout))) != 1 or not set(text) <= set("#.G") or text.count("G") > 1:
            raise ValueError("a layout is rows of equal length, made of # and . and at most one G")
        if not 0 <= colours <= 1:
            raise ValueError(f"colours must be from 0 to 1, not {colours}")
        cells = np.array([list(row) for row in layout])
        self._walls, self._colours = cells == "#", colours
        self._floor = np.flatnonzero(~self._walls)
        self._goals = np.flatnonzero(cells == "G") if "G" in text else self._floor
        moves = slippery_moves(self._walls, np.eye(4))
        self._next_cell = moves.argmax(1).reshape(-1, 4)
        links = np.ones(4 * cells.size), (np.arange(cells.size).repeat(4), self._next_cell.ravel())
        self._links = sparse.csr_array(links, shape=(cells.size, cells.size))
        if len(self._floor) < 2 or np.isinf(self._distances_from(self._floor[0])[self._floor]).any():
            raise ValueError("a layout needs two cells of floor or more, all joined to each other")
        self._background = np.zeros((*cells.shape, 3), np.uint8)
        self._agent, self._goal = self._floor[:2]
        self.observation_space = Box(0, 255, self._observation().shape, np.uint8)
        self.action_space = Discrete(4)

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self._goal = self.np_random.choice(self._goals)
        self._agent = self.np_random.choice(self._floor[self._floor != self._goal])
        tiles = 255 * (1 - self._colours * self.np_random.random(self._background.shape))
        self._background = np.where(self._walls[..., None], _WALL, tiles).astype(np.uint8)
        return self._observation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        self._agent = self._next_cell[self._agent, action]
        arrives = bool(self._agent == self._goal)
        return self._observation(), float(arrives), arrives, False, {"is_success": arrives}

    def controller(self, observation: np.ndarray) -> int:
        """Follow a shortest path."""
        return int(self._distances_from(self._goal)[self._next_cell[self._agent]].argmin())

    def draw(self) -> Image.Image:
        picture = Image.fromarray(self._observation())
        zoom = max(1, 400 // max(picture.size))
        return picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.NEAREST)

    def _distances_from(self, cell: int) -> np.ndarray:
        return shortest_path(self._links, unweighted=True, indices=cell)

    def _observation(self) -> np.ndarray:
        cells = self._background.copy()
        cells.reshape(-1, 3)[[self._goal, self._agent]] = _GOAL, _AGENT
        return cells.repeat(_CELL, 0).repeat(_CELL, 1)
