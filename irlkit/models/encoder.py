"""From the raw values of any space to one vector of features."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn

from irlkit.data.spaces import Leaves, category_ranges, leaves, shape_of

Tensors = dict[str, Tensor]


def as_tensors(arrays: Leaves, device: torch.device | str = "cpu") -> Tensors:
    # torch takes neither reversed nor read-only arrays.
    return {
        path: torch.from_numpy(array if array.flags.carray else array.copy()).to(device)
        for path, array in arrays.items()
    }


def is_image(leaf: Space) -> bool:
    """Two neighbouring axes of eight or more, in a Box of bytes or of three or four axes."""
    if not isinstance(leaf, Box) or not (
        len(leaf.shape) in (3, 4) or (len(leaf.shape), leaf.dtype) == (2, np.uint8)
    ):
        return False
    return min(_channels_first(torch.empty(1, *leaf.shape, device="meta")).shape[2:]) >= 8


def has_images(space: Space) -> bool:
    return any(is_image(leaf) for leaf in leaves(space).values())


def spread(values: Tensor, dims: int | tuple[int, ...] = 0) -> tuple[Tensor, Tensor]:
    """Mean and standard deviation; 1 in place of the deviation of a constant."""
    deviation, mean = torch.std_mean(values, dims, correction=0)
    return mean, torch.where(deviation > 1e-12 * mean.abs(), deviation, 1.0)


class Standardise(nn.Module):
    mean: Tensor
    scale: Tensor

    def __init__(self, leaf: Space) -> None:
        super().__init__()
        self.size = math.prod(shape_of(leaf))
        # Double precision, so that a small signal on a large offset survives.
        self.register_buffer("mean", torch.zeros(self.size, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(self.size, dtype=torch.float64))

    def adapt(self, sample: Tensor) -> None:
        self.mean, self.scale = spread(sample.reshape(-1, self.size).double())

    def track(self, sample: Tensor, share: float) -> None:
        """The statistics of a mixture in which the sample has that share."""
        variance, mean = torch.var_mean(sample.reshape(-1, self.size).double(), 0, correction=0)
        shift = mean - self.mean
        self.scale = ((1 - share) * (self.scale**2 + share * shift**2) + share * variance).sqrt()
        self.mean = self.mean + share * shift

    def forward(self, values: Tensor) -> Tensor:
        return ((values.reshape(-1, self.size).double() - self.mean) / self.scale).float()


class OneHot(nn.Module):
    shift: Tensor

    def __init__(self, leaf: Space) -> None:
        super().__init__()
        start, count = category_ranges(leaf)
        self.size = int(count.sum())
        self.register_buffer("shift", torch.tensor(np.cumsum(count) - count - start))

    def adapt(self, sample: Tensor) -> None:
        """Nothing to learn."""

    def forward(self, values: Tensor) -> Tensor:
        positions = values.reshape(-1, len(self.shift)).long() + self.shift
        return torch.zeros(positions.shape[0], self.size, device=values.device).scatter(1, positions, 1.0)


class Convolutions(nn.Module):
    """Strided convolutions until the picture is small, on pixels standardised by channel."""

    mean: Tensor
    scale: Tensor
    size = 128

    def __init__(self, leaf: Space) -> None:
        super().__init__()
        self.shape = shape_of(leaf)
        channels, height, width = _channels_first(torch.empty(1, *shape_of(leaf), device="meta")).shape[1:]
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("scale", torch.ones(channels, 1, 1))
        layers: list[nn.Module] = []
        while not layers or height * width > 64:
            stride = 4 if not layers and min(height, width) >= 64 else 2
            filters = min(16 * 2 ** (len(layers) // 2), 64)
            layers += [nn.Conv2d(channels, filters, 2 * stride - 1, stride, stride - 1), nn.ReLU()]
            channels, height, width = filters, math.ceil(height / stride), math.ceil(width / stride)
        self.layers = nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(channels * height * width, self.size), nn.ReLU()
        )

    def adapt(self, sample: Tensor) -> None:
        mean, scale = spread(_channels_first(sample).float(), (0, 2, 3))
        self.mean, self.scale = mean.view(-1, 1, 1), scale.view(-1, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.layers((_channels_first(images).float() - self.mean) / self.scale)


class Encoder(nn.Module):
    """Standardises vectors, spreads discrete values into one-hots, and convolves images."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.paths = list(leaves(space))
        self._parts = [_encoder_for(leaf) for leaf in leaves(space).values()]
        self.parts = nn.ModuleList(self._parts)
        self.size = sum(part.size for part in self._parts)
        self.packed_sizes = [
            math.prod(p.shape) if isinstance(p, Convolutions) else p.size for p in self._parts
        ]
        self._convolves = has_images(space)

    def adapt(self, sample: Tensors) -> None:
        """Take the means and scales from a sample."""
        for path, part in zip(self.paths, self._parts, strict=True):
            part.adapt(sample[path])

    @torch.no_grad()
    def adapt_untrained(self, sample: Tensors) -> None:
        """For convolutions that will stay random: their features are scaled to vary as much as the others."""
        self.adapt(sample)
        for path, part in zip(self.paths, self._parts, strict=True):
            if isinstance(part, Convolutions):
                last, deviation = part.layers[-2], part(sample[path][:512]).var(0, correction=0).mean().sqrt()
                for weights in last.parameters():
                    weights.div_(deviation.item() or 1)

    def track(self, sample: Tensors, share: float) -> None:
        """Move the vectors' means and scales towards a new sample's."""
        for path, part in zip(self.paths, self._parts, strict=True):
            if isinstance(part, Standardise):
                part.track(sample[path], share)

    def pack(self, values: Tensors) -> Tensor:
        """The half of the work that has no weights: one vector, in which images are still pixels."""
        return _joined(
            [
                values[path].flatten(1).float() if isinstance(part, Convolutions) else part(values[path])
                for path, part in zip(self.paths, self._parts, strict=True)
            ]
        )

    def convolve(self, packed: Tensor) -> Tensor:
        """The other half."""
        if not self._convolves:
            return packed
        return _joined(
            [
                part(piece.unflatten(1, part.shape)) if isinstance(part, Convolutions) else piece
                for part, piece in zip(self._parts, packed.split(self.packed_sizes, 1), strict=True)
            ]
        )

    def forward(self, values: Tensors) -> Tensor:
        return _joined([part(values[path]) for path, part in zip(self.paths, self._parts, strict=True)])


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)


def _encoder_for(leaf: Space) -> Standardise | OneHot | Convolutions:
    if is_image(leaf):
        return Convolutions(leaf)
    return Standardise(leaf) if isinstance(leaf, Box) else OneHot(leaf)


def _channels_first(images: Tensor) -> Tensor:
    """A batch as (N, C, H, W). The shorter end axis is the channels; a stack of frames counts as channels."""
    if images.ndim == 3:
        return images[:, None]
    if images.shape[-1] < images.shape[-3]:
        images = images.movedim(-1, -3)
    return images.flatten(1, -3)
