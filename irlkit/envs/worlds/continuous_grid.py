"""Ng and Russell's continuous grid."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from PIL import Image, ImageDraw
from scipy import sparse

from irlkit.envs.mdp import Grid, TabularMDP, interleaved
from irlkit.envs.worlds.base import AGENT, World, shaded
from irlkit.envs.worlds.grids import ARROW_KEYS

_STEPS = 0.2 * np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
_NOISE, _GOAL = 0.1, 0.8


class ContinuousGrid(World):
    """The unit square. A step moves 0.2, give or take 0.1 each way; [0.8, 1]² pays 1 and does not absorb."""

    discount = 0.9
    key_map = ARROW_KEYS

    def __init__(self, bins: int = 50, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space, self.action_space = Box(0, 1, (2,), np.float64), Discrete(4)
        self._grid, self.state = Grid(np.zeros(2), np.ones(2), (bins, bins)), np.zeros(2)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self.np_random.random(2)
        return self.state, {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = float(self.state.min() >= _GOAL)
        self.state = np.clip(self.state + _STEPS[action] + self.np_random.uniform(-_NOISE, _NOISE, 2), 0, 1)
        return self.state, reward, False, False, {}

    def tabular_model(self) -> tuple[TabularMDP, np.ndarray]:
        """From each cell's centre. The two coordinates move independently."""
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
