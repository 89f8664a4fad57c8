"""A policy that draws one of several at the start of each episode."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, take
from irlkit.models.networks import PolicyModule
from irlkit.models.neural_policy import NeuralPolicy
from irlkit.models.policy import Policy, RandomPolicy
from irlkit.models.stored import Arrays, Spec, nested, part


class MixturePolicy(Policy):
    """Draws one of its members for each episode.

    `shares` has one for each member, and a last for the random policy. `chief` takes the deterministic actions.
    """

    kind: ClassVar[str] = "mixture"

    def __init__(self, chief: NeuralPolicy, members: Sequence[NeuralPolicy], shares: np.ndarray) -> None:
        super().__init__(chief.observation_space, chief.action_space)
        self.chief, self.members, self.shares = chief, list(members), shares
        self.has_memory, self.needs_masks = chief.has_memory, chief.needs_masks
        self._random = RandomPolicy(self.observation_space, self.action_space)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._random.seed(seed)

    def act(self, obs: Leaves, state: Any, starts: np.ndarray, deterministic: bool) -> tuple[Leaves, Any]:
        """When sampling, the state is each episode's member and that member's memory."""
        if deterministic:
            return self.chief.act(obs, state, starts, True)
        drawn = self.rng.choice(len(self.shares), len(starts), p=self.shares)
        current, memory = state or (drawn, None)
        current = np.where(starts, drawn, current)
        actions, next_memory = self.chief.act(obs, memory, starts, True)  # Each row is overwritten below.
        for number in np.unique(current):
            member, rows = [*self.members, self._random][number], current == number
            own_memory = None if memory is None else memory[rows]
            chosen, own_memory = member.act(take(obs, rows), own_memory, starts[rows], True)
            for path, array in chosen.items():
                actions[path][rows] = array
            if own_memory is not None:
                next_memory[rows] = own_memory
        return actions, (current, next_memory)

    def as_module(self) -> PolicyModule:
        return self.chief.as_module()

    def describe(self) -> tuple[Spec, Arrays]:
        spec, arrays = self.chief.describe()
        arrays = {"shares": self.shares, **nested("chief", arrays)}
        for number, member in enumerate(self.members):
            arrays |= nested(str(number), member.describe()[1])
        return spec, arrays

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        names = ["chief", *map(str, range(len(arrays["shares"]) - 1))]
        chief, *members = (NeuralPolicy.restore(schema, spec, part(name, arrays)) for name in names)
        return cls(chief, members, arrays["shares"])
