"""How a policy represents its columns, where the raw numbers would mislead it.

- An angle that wraps goes in and comes out as its sine and cosine.
- An action that an observed column follows, such as a joint's target, is predicted relative to that column.
- An action with only two values, such as a gripper's, comes out as one of them.
"""

import math
from typing import Self

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from pydantic import BaseModel, PositiveFloat
from torch import Tensor, nn

from irlkit.data.spaces import leaves, scalar_count

Column = tuple[str, int]
"""A leaf's path, and a position among its numbers."""


class ActionColumn(BaseModel):
    column: Column
    relative_to: Column | None = None
    window: tuple[float, PositiveFloat] | None = None
    """Of an angle: where its range starts, and its period."""
    levels: tuple[float, float] | None = None


class Representation(BaseModel):
    obs_angles: list[tuple[Column, PositiveFloat]] = []
    """Each with its period."""
    actions: list[ActionColumn] = []

    def __bool__(self) -> bool:
        return bool(self.obs_angles or self.actions)

    def is_mostly_targets(self, action_space: Space) -> bool:
        """Whether at least half of the action's numbers are targets for observed columns."""
        return 2 * sum(each.relative_to is not None for each in self.actions) >= scalar_count(action_space)

    def for_chunks(self, action_space: Space, length: int) -> Self:
        """For the space of chunks, in which each leaf holds that many of its values end to end."""
        places = {
            path: (f"/{number}", scalar_count(leaf))
            for number, (path, leaf) in enumerate(leaves(action_space).items())
        }
        tiled = []
        for each in self.actions:
            path, size = places[each.column[0]]
            tiled += [
                each.model_copy(update={"column": (path, each.column[1] + k * size)}) for k in range(length)
            ]
        return self.model_copy(update={"actions": tiled})


class ActionCodec(nn.Module):
    """Turns one leaf's actions into the numbers that a head predicts, and back."""

    low: Tensor
    high: Tensor
    period: Tensor
    """1 where there is no angle."""
    start: Tensor
    is_angle: Tensor
    on_circle: Tensor
    """The angles that are not relative, and so are predicted as a cosine and a sine."""
    levels: Tensor
    has_levels: Tensor

    def __init__(self, leaf: Box, columns: list[ActionColumn]) -> None:
        super().__init__()
        self._size = size = scalar_count(leaf)
        windows, levels = np.tile([0.0, 1.0], (size, 1)), np.zeros((size, 2))
        is_angle, is_relative = np.zeros((2, size), bool)
        self._anchors: dict[str, tuple[list[int], list[int]]] = {}
        for each in columns:
            index = each.column[1]
            if each.window:
                windows[index], is_angle[index] = each.window, True
            if each.levels:
                levels[index] = each.levels
            if each.relative_to:
                is_relative[index] = True
                own, observed = self._anchors.setdefault(each.relative_to[0], ([], []))
                own.append(index)
                observed.append(each.relative_to[1])
        low, high = (bound.astype(float).ravel() for bound in (leaf.low, leaf.high))
        buffers = {
            "low": low,
            "high": high,
            "start": windows[:, 0],
            "period": windows[:, 1],
            "is_angle": is_angle,
            "on_circle": np.flatnonzero(is_angle & ~is_relative),
            "levels": levels.T,
            "has_levels": levels[:, 0] != levels[:, 1],
        }
        for name, array in buffers.items():  # They follow from the representation, so they are not stored.
            self.register_buffer(name, torch.tensor(array, device="cpu"), persistent=False)
        is_changed, sines = is_angle | is_relative, np.full(len(self.on_circle), np.inf)
        self.space = Box(
            np.r_[np.where(is_changed, -np.inf, low), -sines],
            np.r_[np.where(is_changed, np.inf, high), sines],
            dtype=np.float64,
        )
        """Of what the head predicts."""

    def encode(self, actions: Tensor, obs: dict[str, Tensor]) -> Tensor:
        values = actions.reshape(-1, self._size).double().clamp(self.low, self.high) - self._anchor(obs)
        values = torch.where(self.is_angle, self._wrapped(values, -self.period / 2), values)
        radians = (values * 2 * math.pi / self.period)[:, self.on_circle]
        return torch.cat([values.index_copy(1, self.on_circle, radians.cos()), radians.sin()], 1)

    def decode(self, encoded: Tensor, obs: dict[str, Tensor]) -> Tensor:
        values = encoded[:, : self._size]
        if len(self.on_circle):
            radians = torch.atan2(encoded[:, self._size :].float(), values[:, self.on_circle].float())
            values = values.index_copy(
                1, self.on_circle, radians * self.period[self.on_circle] / (2 * math.pi)
            )
        values = values + self._anchor(obs)
        values = torch.where(self.is_angle, self._wrapped(values, self.start), values)
        nearest = torch.where(values > self.levels.mean(0), self.levels[1], self.levels[0])
        return torch.where(self.has_levels, nearest, values).clamp(self.low, self.high)

    def _anchor(self, obs: dict[str, Tensor]) -> Tensor:
        anchor = self.low.new_zeros(next(iter(obs.values())).shape[0], self._size)
        for path, (own, observed) in self._anchors.items():
            anchor[:, own] = obs[path].reshape(anchor.shape[0], -1)[:, observed].double()
        return anchor

    def _wrapped(self, values: Tensor, start: Tensor) -> Tensor:
        return values - self.period * ((values - start) / self.period).floor()
