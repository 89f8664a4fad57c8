"""Slippery grids. States count along the rows from the top left."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw
from scipy import sparse

from irlkit.envs.mdp import TabularMDP, transition_matrix
from irlkit.envs.worlds.base import AGENT, TabularWorld, shaded

MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1), (0, 0)])
"""Up, right, down, left, and staying."""
ARROW_KEYS = {"up": 0, "right": 1, "down": 2, "left": 3}


def slippery_moves(
    walls: np.ndarray, outcomes: np.ndarray, stuck: np.ndarray | None = None
) -> sparse.csr_array:
    """`outcomes[a, m]` is the chance that action a makes move m. A move into a wall or the edge stays put."""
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
        """Whatever else there is to see."""


class Gridworld(GridPicture):
    """By default Ng and Russell's: from the lower left to a goal at the upper right.

    `layout` is rows of S (start), G (goal), P (pit), # (wall) and . (floor); without an S, any floor is a
    start. Goals (and, with `pits_end`, pits) end the episode or,
    if `absorbing`, hold the agent and pay at every step.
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
        ends, starts = (
            np.isin(cells, ["G", "P"] if pits_end else ["G"]),
            cells == ("S" if "S" in cells else "."),
        )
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
    """Abbeel and Ng's: each square macrocell is a feature, and about one in ten has a random positive weight."""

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
