"""From the raw values of any space to one vector of features."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, MultiBinary, Space, Tuple
from torch import Tensor, nn

from irlkit.data.spaces import Leaves, category_ranges, leaves, scalar_count, shape_of
from irlkit.data.transitions import Transitions
from irlkit.errors import IrlkitError, user_code_errors
from irlkit.models.networks import seeded
from irlkit.models.stored import Spec, network_factory

Tensors = dict[str, Tensor]
NetworkFactory = Callable[[Space], nn.Module]


def as_tensors(arrays: Leaves, device: torch.device | str = "cpu") -> Tensors:
    # torch takes neither reversed nor read-only arrays.
    return {
        path: torch.from_numpy(array if array.flags.carray else array.copy()).to(device)
        for path, array in arrays.items()
    }


def sample_of(transitions: Transitions, rng: np.random.Generator) -> Transitions:
    """As many of the steps as are quick to read: enough for statistics and checks."""
    numbers = scalar_count(transitions.demos.observation_space)
    count = int(np.clip(2**24 // numbers, 128, 50_000))
    if len(transitions) <= count:
        return transitions
    return transitions[np.sort(rng.choice(len(transitions), count, replace=False))]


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
        """Take on the statistics of a mixture in which the sample has that share."""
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


class Pixels(nn.Module):
    """Standardises a picture by channel."""

    mean: Tensor
    scale: Tensor

    def __init__(self, leaf: Space) -> None:
        super().__init__()
        self.shape = tuple(_channels_first(torch.empty(1, *shape_of(leaf), device="meta")).shape[1:])
        self.size = math.prod(self.shape)
        self.register_buffer("mean", torch.zeros(self.shape[0], 1, 1))
        self.register_buffer("scale", torch.ones(self.shape[0], 1, 1))

    def adapt(self, sample: Tensor) -> None:
        mean, scale = spread(_channels_first(sample).float(), (0, 2, 3))
        self.mean, self.scale = mean.view(-1, 1, 1), scale.view(-1, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        return ((_channels_first(images).float() - self.mean) / self.scale).flatten(1)


class Convolutions(Pixels):
    """Adds strided convolutions, as many as make the picture small."""

    features = 128

    def __init__(self, leaf: Space) -> None:
        super().__init__(leaf)
        channels, height, width = self.shape
        layers: list[nn.Module] = []
        while not layers or height * width > 64:
            stride = 4 if not layers and min(height, width) >= 64 else 2
            filters = min(16 * 2 ** (len(layers) // 2), 64)
            layers += [nn.Conv2d(channels, filters, 2 * stride - 1, stride, stride - 1), nn.ReLU()]
            channels, height, width = filters, math.ceil(height / stride), math.ceil(width / stride)
        self.layers = nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(channels * height * width, self.features), nn.ReLU()
        )

    def extract(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs.unflatten(1, self.shape))


class UserNetwork(nn.Module):
    """The user's own feature extractor. It gets standardised values, in the shapes and nesting of the space."""

    def __init__(self, make: NetworkFactory, space: Space) -> None:
        super().__init__()
        self.make, self._space = make, space
        self._sizes = [_standardiser_for(leaf).size for leaf in leaves(space).values()]
        with user_code_errors(f"the network {self.name}"):
            self.module = make(space)
            if not isinstance(self.module, nn.Module):
                raise IrlkitError(
                    f"{self.name} must return a torch.nn.Module, not {type(self.module).__name__}."
                )
            self.eval()
            with torch.no_grad():
                features = self(torch.zeros(2, sum(self._sizes)))
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise IrlkitError(
                f"The network {self.name} must give features of shape (N, F). For N = 2 it gave {found}."
            )
        self.size = features.shape[1]

    @classmethod
    def of(cls, source: str | NetworkFactory | None, space: Space) -> "UserNetwork | None":
        return None if source is None else cls(network_factory(source), space)

    @classmethod
    def restored(cls, spec: Spec, space: Space) -> "UserNetwork | None":
        """That of a stored model. The function comes from the user, and the stored name is never imported."""
        if "network" not in spec:
            return None
        if not callable(spec["network"]):
            raise ValueError("its network's code was not given")
        with seeded(0):  # Its first weights are replaced, and should not use up the caller's random numbers.
            return cls(spec["network"], space)

    @property
    def name(self) -> str:
        return getattr(self.make, "__name__", type(self.make).__name__)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.module(_nested(self._space, iter(inputs.split(self._sizes, 1))))


@contextmanager
def training_mode(network: nn.Module) -> Iterator[None]:
    """Turn on the dropout and batch statistics of a user's network, which is in evaluation mode otherwise."""
    parts = [part for part in network.modules() if isinstance(part, UserNetwork)]
    try:
        for part in parts:
            part.train()
        yield
    finally:
        for part in parts:
            part.eval()


class Encoder(nn.Module):
    """From raw values to features, in two halves: `standardise` has no weights, and `extract` has them all.

    Vectors are standardised, discrete values become one-hots, and pictures go through convolutions, unless there is a
    `user_network`, which then gets everything.
    """

    def __init__(self, space: Space, user_network: UserNetwork | None = None) -> None:
        super().__init__()
        self.paths = list(leaves(space))
        self._parts = [
            Convolutions(leaf) if is_image(leaf) and not user_network else _standardiser_for(leaf)
            for leaf in leaves(space).values()
        ]
        self.parts = nn.ModuleList(self._parts)
        self.user_network = user_network
        self.input_sizes = [part.size for part in self._parts]
        sizes = [part.features if isinstance(part, Convolutions) else part.size for part in self._parts]
        self.size = user_network.size if user_network else sum(sizes)
        self._convolves = any(isinstance(part, Convolutions) for part in self._parts)

    @property
    def layers(self) -> list[nn.Linear | nn.Conv2d]:
        """irlkit's own layers with weights."""
        return [part for part in self.parts.modules() if isinstance(part, nn.Linear | nn.Conv2d)]

    def adapt(self, sample: Tensors) -> None:
        """Take the means and scales from a sample."""
        for path, part in zip(self.paths, self._parts, strict=True):
            part.adapt(sample[path])

    def centre(self, sample: Tensors) -> None:
        """Adapt to a sample that is too narrow to scale anything up by, such as the first observations."""
        self.adapt(sample)
        for part in self._parts:
            if isinstance(part, Standardise):
                part.scale = part.scale.clamp(min=1)

    @torch.no_grad()
    def adapt_untrained(self, sample: Tensors) -> None:
        """Adapt, and scale the features of convolutions that will stay random to vary as much as the others."""
        self.adapt(sample)
        for path, part in zip(self.paths, self._parts, strict=True):
            if isinstance(part, Convolutions):
                deviation = part.extract(part(sample[path][:512])).var(0, correction=0).mean().sqrt()
                for weights in part.layers[-2].parameters():
                    weights.div_(deviation.item() or 1)

    def track(self, sample: Tensors, share: float) -> None:
        """Move the vectors' means and scales towards a new sample's."""
        for path, part in zip(self.paths, self._parts, strict=True):
            if isinstance(part, Standardise):
                part.track(sample[path], share)

    def standardise(self, values: Tensors) -> Tensor:
        """One vector for each row, in which pictures are still pixels."""
        return _joined([part(values[path]) for path, part in zip(self.paths, self._parts, strict=True)])

    def extract(self, inputs: Tensor) -> Tensor:
        if self.user_network:
            return self.user_network(inputs)
        if not self._convolves:
            return inputs
        pieces = zip(self._parts, inputs.split(self.input_sizes, 1), strict=True)
        return _joined(
            [part.extract(piece) if isinstance(part, Convolutions) else piece for part, piece in pieces]
        )

    def forward(self, values: Tensors) -> Tensor:
        return self.extract(self.standardise(values))


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)


def _standardiser_for(leaf: Space) -> Standardise | OneHot | Pixels:
    if is_image(leaf):
        return Pixels(leaf)
    return Standardise(leaf) if isinstance(leaf, Box) else OneHot(leaf)


def _nested(space: Space, pieces: Iterator[Tensor]) -> Any:
    """Standardised leaves, back in the shapes and nesting of their space."""
    if isinstance(space, Dict):
        return {key: _nested(part, pieces) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(_nested(part, pieces) for part in space.spaces)
    piece, shape = next(pieces), shape_of(space)
    if isinstance(space, MultiBinary):
        return piece[:, 1::2].reshape(-1, *shape)
    if is_image(space) and len(shape) > 2 and shape[-1] < shape[-3]:
        return piece.reshape(-1, *shape[:-3], shape[-1], *shape[-3:-1]).movedim(-3, -1)
    return piece.reshape(-1, *shape) if isinstance(space, Box) else piece


def _channels_first(images: Tensor) -> Tensor:
    """A batch as (N, C, H, W). The shorter end axis is the channels; a stack of frames counts as channels."""
    if images.ndim == 3:
        return images[:, None]
    if images.shape[-1] < images.shape[-3]:
        images = images.movedim(-1, -3)
    return images.flatten(1, -3)
