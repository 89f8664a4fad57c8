"""Action chunks (Zhao et al., 2023): predict several steps at once, and execute some before predicting again."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium.spaces import Box, MultiDiscrete, Space, Tuple
from torch import Tensor
from torch.nn import functional

from irlkit.data.availability import MASK, is_available, mask_width, with_mask
from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, category_ranges, leaves, scalar_count, shape_of
from irlkit.data.transitions import Transitions
from irlkit.models.encoder import Tensors, as_tensors
from irlkit.models.flow_head import TIME
from irlkit.models.masks import KnownMasks
from irlkit.models.networks import PolicyModule
from irlkit.models.neural_policy import NeuralPolicy
from irlkit.models.policy import Policy
from irlkit.models.stored import Arrays, Spec


def chunk_space(space: Space, length: int) -> Tuple:
    """A part for each leaf, which holds that many of its values end to end."""
    parts: list[Space] = []
    for leaf in leaves(space).values():
        if isinstance(leaf, Box):
            low, high = (np.tile(bound.ravel(), length) for bound in (leaf.low, leaf.high))
            parts.append(Box(low, high, dtype=low.dtype.type))
        else:
            start, count = (np.tile(each, length) for each in category_ranges(leaf))
            parts.append(MultiDiscrete(count, start=start))
    return Tuple(parts)


def in_chunks(steps: Transitions, length: int) -> Transitions:
    """The same steps, each with the actions from there on. An episode's last one is repeated to fill its chunks."""
    demos, every = steps.demos, steps.demos.transitions()
    ahead = np.minimum(
        every.steps[:, None] + np.arange(length), demos.step_offsets[every.episode + 1, None] - 1
    )
    columns = {name: column for name, column in demos.columns.items() if name.startswith("observations")}
    for number, actions in enumerate(every.expert_acts.values()):
        columns[f"actions/{number}"] = actions[ahead].reshape(len(ahead), -1)
    if demos.available is not None:
        columns["available"] = _chunk_masks(demos.available, length)
    schema = Schema(demos.observation_space, chunk_space(demos.action_space, length))
    return replace(steps, demos=replace(demos, schema=schema, columns=columns))


def _chunk_masks(masks: np.ndarray, length: int) -> np.ndarray:
    """Mask the first action of each chunk. The later steps' masks are not known when it is predicted."""
    return np.pad(masks, [(0, 0), (0, (length - 1) * masks.shape[1])], constant_values=True)


class ChunkStep(PolicyModule):
    """`ChunkedPolicy` for an export. The state is the memory, the time, the position in the chunk, and its actions."""

    def __init__(self, predictor: NeuralPolicy, action_space: Space, executed: int) -> None:
        super().__init__()
        self.predictor = predictor.as_module()
        self.masks: KnownMasks = predictor.network.masks
        self._executed = executed
        self._mask_width = mask_width(action_space)
        if self._mask_width:
            start, count = category_ranges(action_space)
            self._flag_offsets = torch.tensor(np.cumsum(count) - count - start)
        self._sizes = {path: scalar_count(leaf) for path, leaf in leaves(action_space).items()}
        self._parts = [self.predictor.state_size, 1, 1, executed * scalar_count(action_space)]
        self.state_size = sum(self._parts)

    def forward(self, obs: Tensors, state: Tensor) -> tuple[Tensors, Tensor]:
        memory, time, position, waiting = state.split(self._parts, 1)
        position = position.long() % self._executed
        if (masks := self.masks(obs)) is not None:
            assert self.masks.table is not None
            masks = masks[:, : self._mask_width].float()
            flags = waiting[:, : len(self._flag_offsets)].long() + self._flag_offsets
            is_available = masks.gather(1, flags.clamp(0, self._mask_width - 1)).amin(1, keepdim=True)
            position = position * is_available.long()
            later = self.masks.table.shape[1] - self._mask_width
            obs = obs | {MASK: functional.pad(masks, (0, later), value=1.0) > 0}
        predicted, memory = self.predictor(obs | {TIME: time[:, 0]}, memory)
        by_step = [
            chunk.float().unflatten(1, (-1, size))
            for chunk, size in zip(predicted.values(), self._sizes.values(), strict=True)
        ]
        fresh = torch.cat(by_step, 2)[:, : self._executed].flatten(1)
        waiting = torch.where(position == 0, fresh, waiting)
        sizes = list(self._sizes.values())
        actions = dict(zip(self._sizes, waiting[:, : sum(sizes)].split(sizes, 1), strict=True))
        return actions, torch.cat([memory, time + 1, position.float() + 1, waiting.roll(-sum(sizes), 1)], 1)


class ChunkedPolicy(Policy):
    """Executes a predictor's chunks. Its state is the memory, the chunks, the position in each, and the time."""

    kind: ClassVar[str] = "chunks"

    def __init__(self, predictor: NeuralPolicy, action_space: Space, length: int, executed: int) -> None:
        super().__init__(predictor.observation_space, action_space)
        self._predictor, self._length, self._executed = predictor, length, executed
        self.has_memory, self.needs_masks = predictor.has_memory, predictor.needs_masks

    @property
    def parts(self) -> tuple[NeuralPolicy, int, int]:
        """The policy that predicts chunks, their length, and how much of each is executed."""
        return self._predictor, self._length, self._executed

    def seed(self, seed: int) -> None:
        self._predictor.seed(seed)

    def act(self, obs: Leaves, state: Any, starts: np.ndarray, deterministic: bool) -> tuple[Leaves, Any]:
        chunks: Leaves
        memory, chunks, position, time = state or (None, {}, 0, 0)
        time = np.where(starts, 0, time)
        position = np.where(starts, 0, position) % self._executed
        if (masks := self._masks(obs)) is not None:
            if chunks:  # A chunk is given up at an action that turns out not to be available.
                position = position * is_available(self.action_space, masks, self._due(chunks, position)[""])
            obs = with_mask(obs, _chunk_masks(masks, self._length))
        if not (position == 0).any():
            memory = self._predictor.observe(obs, memory, starts) if self.has_memory else None
        else:
            fresh, memory = self._predictor.act(obs | {TIME: time}, memory, starts, deterministic)
            chunks = {
                path: np.where(position[:, None] == 0, new, (chunks or fresh)[path])
                for path, new in fresh.items()
            }
        return self._due(chunks, position), (memory, chunks, position + 1, time + 1)

    def _masks(self, obs: Leaves) -> np.ndarray | None:
        """The masks that come with the observations, or else those that training showed."""
        known = self._predictor.network.masks
        if MASK in obs or known.table is None:
            return obs.get(MASK)
        return known(as_tensors(obs)).numpy()[:, : mask_width(self.action_space)]

    def _due(self, chunks: Leaves, position: np.ndarray) -> Leaves:
        rows = np.arange(len(position))
        return {
            path: chunk.reshape(len(rows), self._length, *shape_of(leaf))[rows, position].astype(leaf.dtype)
            for (path, leaf), chunk in zip(leaves(self.action_space).items(), chunks.values(), strict=True)
        }

    def as_module(self) -> PolicyModule:
        return ChunkStep(self._predictor, self.action_space, self._executed)

    def describe(self) -> tuple[Spec, Arrays]:
        spec, arrays = self._predictor.describe()
        return spec | {"chunk": self._length, "execute": self._executed}, arrays

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        length, executed = spec["chunk"], spec["execute"]
        if not 1 <= executed <= length <= max(map(np.size, arrays.values())):
            raise ValueError("its chunks do not fit its weights")
        chunked = Schema(schema.observation_space, chunk_space(schema.action_space, length))
        return cls(NeuralPolicy.restore(chunked, spec, arrays), schema.action_space, length, executed)
