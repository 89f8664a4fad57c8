"""Levine's objectworld, whose reward is not linear in its features."""

import numpy as np
from PIL import ImageDraw
from scipy.ndimage import distance_transform_edt

from irlkit.envs.mdp import TabularMDP
from irlkit.envs.worlds.grids import ARROW_KEYS, GridPicture, cell_positions, slippery_moves

_PALETTE = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#f0e442", "#56b4e9"]


class Objectworld(GridPicture):
    """Objects have an outer and an inner colour. Within 3 cells of outer colour 0, the reward is +1 if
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
