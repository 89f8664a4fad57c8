"""Action chunks (Zhao et al., 2023): predict several steps at once, and carry some out before looking again."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium.spaces import Box, MultiDiscrete, Space, Tuple
from torch import Tensor

from irlkit.data.availability import MASK, is_available, with_mask
from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, category_ranges, leaves, scalar_count, shape_of
from irlkit.data.transitions import Transitions
from irlkit.models.encoder import Tensors
from irlkit.models.flow_head import TIME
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
    schema = Schema(demos.observation_space, chunk_space(demos.action_space, length))
    return replace(steps, demos=replace(demos, schema=schema, columns=columns))


class ChunkStep(PolicyModule):
    """Carries out a predictor's chunks. The state is the predictor's own, the time, and the chunk's actions."""

    def __init__(self, predictor: PolicyModule, action_space: Space, executed: int) -> None:
        super().__init__()
        self.predictor, self._executed = predictor, executed
        self._sizes = {path: scalar_count(leaf) for path, leaf in leaves(action_space).items()}
        self._parts = [predictor.state_size, 1, executed * scalar_count(action_space)]
        self.state_size = sum(self._parts)

    def forward(self, obs: Tensors, state: Tensor) -> tuple[Tensors, Tensor]:
        memory, time, waiting = state.split(self._parts, 1)
        predicted, memory = self.predictor(obs | {TIME: time[:, 0]}, memory)
        by_step = [
            chunk.float().unflatten(1, (-1, size))
            for chunk, size in zip(predicted.values(), self._sizes.values(), strict=True)
        ]
        fresh = torch.cat(by_step, 2)[:, : self._executed].flatten(1)
        waiting = torch.where(time.long() % self._executed == 0, fresh, waiting)
        sizes = list(self._sizes.values())
        actions = dict(zip(self._sizes, waiting[:, : sum(sizes)].split(sizes, 1), strict=True))
        return actions, torch.cat([memory, time + 1, waiting.roll(-sum(sizes), 1)], 1)


class ChunkedPolicy(Policy):
    """Its state holds the chunks that are being carried out, how far each has got, and the time in each episode."""

    kind: ClassVar[str] = "chunks"

    def __init__(self, predictor: NeuralPolicy, action_space: Space, length: int, executed: int) -> None:
        super().__init__(predictor.observation_space, action_space)
        self._predictor, self._length, self._executed = predictor, length, executed
        self.has_memory = predictor.has_memory

    @property
    def parts(self) -> tuple[NeuralPolicy, int, int]:
        """The policy that predicts chunks, their length, and how much of each is carried out."""
        return self._predictor, self._length, self._executed

    def seed(self, seed: int) -> None:
        self._predictor.seed(seed)

    def act(self, obs: Leaves, state: Any, starts: np.ndarray, deterministic: bool) -> tuple[Leaves, Any]:
        chunks: Leaves
        memory, chunks, position, time = state or (None, {}, 0, 0)
        time = np.where(starts, 0, time)
        position = np.where(starts, 0, position) % self._executed
        if (masks := obs.get(MASK)) is not None:
            if chunks:  # A chunk is given up at an action that turns out not to be available.
                position = position * is_available(self.action_space, masks, self._due(chunks, position)[""])
            later = [(0, 0), (0, (self._length - 1) * masks.shape[1])]
            obs = with_mask(obs, np.pad(masks, later, constant_values=True))
        if not (position == 0).any():
            memory = self._predictor.observe(obs, memory, starts) if self.has_memory else None
        else:
            fresh, memory = self._predictor.act(obs | {TIME: time}, memory, starts, deterministic)
            chunks = {
                path: np.where(position[:, None] == 0, new, (chunks or fresh)[path])
                for path, new in fresh.items()
            }
        return self._due(chunks, position), (memory, chunks, position + 1, time + 1)

    def _due(self, chunks: Leaves, position: np.ndarray) -> Leaves:
        rows = np.arange(len(position))
        return {
            path: chunk.reshape(len(rows), self._length, *shape_of(leaf))[rows, position].astype(leaf.dtype)
            for (path, leaf), chunk in zip(leaves(self.action_space).items(), chunks.values(), strict=True)
        }

    def as_module(self) -> PolicyModule:
        return ChunkStep(self._predictor.as_module(), self.action_space, self._executed)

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
