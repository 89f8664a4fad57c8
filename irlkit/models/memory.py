"""What a network keeps of an episode so far.

A memory takes features (episodes, time, size) and a state (episodes, state size), which is zero at a start.
It gives what it recalls at each time, and the new state.
"""

from typing import Literal

import torch
from torch import Tensor, nn

MemoryKind = Literal["lstm", "stack"]


class Lstm(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.cell = nn.LSTM(inputs, width, batch_first=True)
        self.size, self.state_size = width, 2 * width
        # An open forget gate lets gradients reach back from the first update on.
        nn.init.constant_(self.cell.get_parameter("bias_hh_l0")[width : 2 * width], 1.0)

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        self.cell.flatten_parameters()  # A copy's weights lie apart, which slows a GPU.
        recalled, after = self.cell(features, tuple(part[None].contiguous() for part in state.chunk(2, 1)))
        return recalled, torch.cat(after, 2)[0]


class Stack(nn.Module):
    """The frames before the present one."""

    def __init__(self, inputs: int, frames: int) -> None:
        super().__init__()
        self._earlier = frames - 1
        self.size = self.state_size = inputs * self._earlier

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        frames = torch.cat([state.unflatten(1, (self._earlier, -1)), features], 1)
        recalled = frames[:, :-1].unfold(1, self._earlier, 1).flatten(2)
        return recalled, frames[:, -self._earlier :].flatten(1)


def memory_of(kind: MemoryKind, inputs: int, size: int) -> Lstm | Stack:
    return Lstm(inputs, size) if kind == "lstm" else Stack(inputs, size)
