"""The papers' grid worlds. States count along the rows from the top left."""

from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box, Discrete
from PIL import Image, ImageDraw
from scipy import sparse
from scipy.ndimage import distance_transform_edt

from irlkit.data.episode import Info
from irlkit.envs.mdp import Grid, TabularMDP, interleaved, transition_matrix
from irlkit.envs.worlds.base import AGENT, TabularWorld, World, shaded

MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1), (0, 0)])
"""Up, right, down, left, and staying."""
ARROW_KEYS = {"up": 0, "right": 1, "down": 2, "left": 3}


def slippery_moves(
    walls: np.ndarray, outcomes: np.ndarray, stuck: np.ndarray | None = None
) -> sparse.csr_array:
    """Build a grid's transitions. Action a makes move m with chance `outcomes[a, m]`; walls and edges block."""
    here = cell_positions(walls.shape)
    there = np.clip(here[:, None] + MOVES[: len(outcomes)], 0, np.subtract(walls.shape, 1))
    targets, cells = there[..., 0] * walls.shape[1] + there[..., 1], np.arange(walls.size)
    blocked = walls.ravel()[targets] | (False if stuck is None else stuck.reshape(-1, 1))
    targets = np.where(blocked, cells[:, None], targets)
    state, action, move = np.indices((walls.size, *outcomes.shape), np.int32).reshape(3, -1)
    return transition_matrix(
        state, action, targets[state, move], outcomes[action, move], (walls.size, len(outcomes))
    )


def cell_positions(shape: tuple[int, ...]) -> np.ndarray:
    return np.indices(shape).reshape(2, -1).T


def any_direction(noise: float) -> np.ndarray:
    return (1 - noise) * np.eye(4) + noise / 4


class GridPicture(TabularWorld):
    shape: tuple[int, ...]
    key_map = ARROW_KEYS

    def draw(self) -> Image.Image:
        pixels = max(1, 400 // max(self.shape))
        picture = shaded(self._reward.reshape(self.shape), pixels)
        pen = ImageDraw.Draw(picture)
        self.decorate(pen, pixels)
        row, column = divmod(self.state, self.shape[1])
        pen.circle(((column + 0.5) * pixels, (row + 0.5) * pixels), max(0.3 * pixels, 4), AGENT)
        return picture

    def decorate(self, pen: ImageDraw.ImageDraw, pixels: int) -> None:
        """Draw what lies on the cells, such as walls."""


class Gridworld(GridPicture):
    """A slippery grid, by default Ng and Russell's: from the lower left to a goal at the upper right.

    `layout` is rows of S (start), G (goal), P (pit), # (wall) and . (floor); without an S, any floor is a
    start. Goals (and, with `pits_end`, pits) end the episode or, if `absorbing`, hold the agent and give their reward
    at every step.
    """

    def __init__(
        self,
        size: int = 5,
        layout: Sequence[str] | None = None,
        noise: float = 0.3,
        step_reward: float = 0.0,
        goal_reward: float = 1.0,
        pit_reward: float = -1.0,
        pits_end: bool = True,
        absorbing: bool = False,
        discount: float = 0.9,
        render_mode: str | None = None,
    ) -> None:
        layout = layout or ["." * (size - 1) + "G", *["." * size] * (size - 2), "S" + "." * (size - 1)]
        if len(set(map(len, layout))) > 1 or not set("".join(layout)) <= set("SGP#."):
            raise ValueError("a layout is rows of equal length, made of S, G, P, # and .")
        cells = np.array([list(row) for row in layout])
        self.shape, self.discount, self._walls = cells.shape, discount, cells == "#"
        ends = np.isin(cells, ["G", "P"] if pits_end else ["G"])
        starts = cells == ("S" if "S" in cells else ".")
        mdp = TabularMDP(
            slippery_moves(self._walls, any_direction(noise), stuck=ends),
            starts.ravel() / starts.sum(),
            None if absorbing else ends.ravel(),
            coordinates=cell_positions(cells.shape),
        )
        reward = np.select([cells == "G", cells == "P"], [goal_reward, pit_reward], step_reward)
        super().__init__(mdp, reward.ravel().astype(float), render_mode)

    def decorate(self, pen: ImageDraw.ImageDraw, pixels: int) -> None:
        for (row, column), wall in np.ndenumerate(self._walls) if pixels >= 8 else ():
            corner = column * pixels, row * pixels
            pen.rectangle(
                (*corner, corner[0] + pixels, corner[1] + pixels), "#666666" if wall else None, "#cccccc"
            )


class MacrocellGrid(GridPicture):
    """Abbeel and Ng's grid. Each macrocell is a feature, and about one in ten has a random positive weight."""

    def __init__(
        self,
        size: int = 128,
        macrocell: int = 16,
        noise: float = 0.3,
        world_seed: int = 0,
        render_mode: str | None = None,
    ) -> None:
        self.shape, across = (size, size), -(-size // macrocell)
        if across < 2:
            raise ValueError("the grid must be larger than one macrocell")
        rng, weights = np.random.default_rng(world_seed), np.zeros(across**2)
        while np.count_nonzero(weights) < 2:
            weights = rng.random(across**2) * (rng.random(across**2) < 0.1)
        positions = cell_positions(self.shape)
        self.macrocells = (positions // macrocell) @ [across, 1]
        mdp = TabularMDP(
            slippery_moves(np.zeros(self.shape, bool), any_direction(noise)),
            np.full(size**2, 1 / size**2),
            coordinates=positions,
            features=sparse.eye_array(across**2, format="csr")[self.macrocells],
        )
        super().__init__(mdp, (weights / weights.sum())[self.macrocells], render_mode)


_PALETTE = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#f0e442", "#56b4e9"]


class Objectworld(GridPicture):
    """Levine's objectworld, whose reward is not linear in its features.

    Objects have an outer and an inner colour. Within 3 cells of outer colour 0, the reward is +1 if
    outer colour 1 is within 2 cells, and −2 if not. The features are the distances to each colour."""

    discount = 0.9
    key_map = ARROW_KEYS | {"space": 4}

    def __init__(
        self,
        size: int = 32,
        colours: int = 2,
        density: float = 0.05,
        noise: float = 0.3,
        world_seed: int = 0,
        render_mode: str | None = None,
    ) -> None:
        if colours < 2:
            raise ValueError("objectworld needs at least two colours")
        self.shape, rng = (size, size), np.random.default_rng(world_seed)
        self._colours = np.where(
            rng.random(self.shape) < density, rng.integers(colours, size=(2, size, size)), -1
        )
        distances = {
            f"{side} {colour}": _distance_to(layer == colour)
            for side, layer in zip(("outer", "inner"), self._colours, strict=True)
            for colour in range(colours)
        }
        reward = np.where(distances["outer 0"] <= 3, np.where(distances["outer 1"] <= 2, 1.0, -2.0), 0.0)
        another_move = (1 - noise) * np.eye(5) + noise / 4 * (1 - np.eye(5))
        mdp = TabularMDP(
            slippery_moves(np.zeros(self.shape, bool), another_move),
            np.full(size**2, 1 / size**2),
            coordinates=cell_positions(self.shape),
            features=distances,
        )
        super().__init__(mdp, reward, render_mode)

    def decorate(self, pen: ImageDraw.ImageDraw, pixels: int) -> None:
        for row, column in np.argwhere(self._colours[0] >= 0):
            for layer, radius in zip(self._colours, (0.45, 0.2), strict=True):
                centre = (column + 0.5) * pixels, (row + 0.5) * pixels
                pen.circle(centre, radius * pixels, _PALETTE[layer[row, column] % len(_PALETTE)], "white")


def _distance_to(objects: np.ndarray) -> np.ndarray:
    return (
        distance_transform_edt(~objects).ravel()
        if objects.any()
        else np.full(objects.size, float(len(objects)))
    )


_STEPS = 0.2 * np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
_NOISE, _GOAL = 0.1, 0.8


class ContinuousGrid(World):
    """Ng and Russell's unit square. A step moves 0.2, with noise of ±0.1; [0.8, 1]² earns 1, and is not terminal."""

    discount = 0.9
    key_map = ARROW_KEYS

    def __init__(self, bins: int = 50, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space, self.action_space = Box(0, 1, (2,), np.float64), Discrete(4)
        self._grid, self.state = Grid(np.zeros(2), np.ones(2), (bins, bins)), np.zeros(2)

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self.state = self.np_random.random(2)
        return self.state, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        reward = float(self.state.min() >= _GOAL)
        self.state = np.clip(self.state + _STEPS[action] + self.np_random.uniform(-_NOISE, _NOISE, 2), 0, 1)
        return self.state, reward, False, False, {}

    def tabular_model(self) -> tuple[TabularMDP, np.ndarray]:
        """Discretise the moves from each cell's centre. The two coordinates move independently."""
        grid = self._grid
        matrix = interleaved([sparse.kron(self._along(dx), self._along(dy)) for dx, dy in _STEPS])
        reward = 1.0 * (grid.centres.min(1) >= _GOAL)
        return TabularMDP(matrix, np.full(grid.size, 1 / grid.size), grid=grid), reward

    def draw(self) -> Image.Image:
        picture = shaded(np.pad([[1.0]], ((0, 4), (4, 0))), 80)
        ImageDraw.Draw(picture).circle((400 * self.state[0], 400 * (1 - self.state[1])), 8, AGENT)
        return picture

    def _along(self, step: float) -> sparse.csr_array:
        bins = self._grid.bins[0]
        edges, aims = np.r_[-np.inf, np.arange(1, bins) / bins, np.inf], (np.arange(bins) + 0.5) / bins + step
        return sparse.csr_array(np.diff(np.clip((edges - aims[:, None] + _NOISE) / (2 * _NOISE), 0, 1)))
