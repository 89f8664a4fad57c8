"""Masks of the available actions, as networks use them."""

import torch
from gymnasium.spaces import Discrete, Space
from torch import Tensor, nn

from irlkit.data.availability import MASK
from irlkit.models.encoder import Tensors
from irlkit.models.networks import RULED_OUT

_LARGEST_TABLE = 10**7


def masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Lower the logits or values of unavailable actions, so that none is ever chosen."""
    return scores if mask is None else scores.masked_fill(~mask, RULED_OUT)


class KnownMasks(nn.Module):
    """The actions that were ever available in training: in each state if states are discrete, and else anywhere.

    Training teaches a network nothing about an action where it is unavailable, so these stand in when no mask is given.
    """

    table: Tensor | None
    varies: Tensor | None
    """Not None once two masks of one state have differed."""

    def __init__(self, observation_space: Space, has_choices: bool = False) -> None:
        """With a list of choices an action is only a position, of which there is nothing to know."""
        super().__init__()
        self._has_choices = has_choices
        is_discrete = isinstance(observation_space, Discrete)
        self._first, self._states = (
            (int(observation_space.start), int(observation_space.n)) if is_discrete else (0, 1)  # type: ignore[attr-defined]
        )
        self.register_buffer("table", None)
        self.register_buffer("varies", None)
        self.register_load_state_dict_pre_hook(_make_room)

    @property
    def is_incomplete(self) -> bool:
        """Whether training had masks that an observation alone does not give back."""
        return self.table is not None and (len(self.table) == 1 or self.varies is not None)

    def note(self, obs: Tensors) -> None:
        if (mask := obs.get(MASK)) is None or self._has_choices:
            return
        if self.table is None:
            rows = self._states if self._states * mask.shape[1] <= _LARGEST_TABLE else 1
            self.table = mask.new_zeros(rows, mask.shape[1])
        states = self._rows(obs, len(self.table))
        before = self.table[states]
        step, action = mask.nonzero(as_tuple=True)
        self.table[states[step], action] = True
        if not self.is_incomplete:
            earlier = torch.where(before.any(1, keepdim=True), before, self.table[states])
            if (earlier != mask).any():
                self.varies = mask.new_ones(1)

    def forward(self, obs: Tensors) -> Tensor | None:
        """The mask that comes with the observations, or else the known one."""
        if self.table is None or MASK in obs:
            return obs.get(MASK)
        known = self.table[self._rows(obs, len(self.table))]
        return known | ~known.any(1, keepdim=True)

    def _rows(self, obs: Tensors, count: int) -> Tensor:
        values = next(iter(obs.values()))
        return (
            values.long() - self._first if count > 1 else values.new_zeros(values.shape[0], dtype=torch.int64)
        )


def _make_room(module: KnownMasks, weights: Tensors, prefix: str, *_: object) -> None:
    """Give the module just those optional buffers that the weights which it is about to load have."""
    for name in ("table", "varies"):
        stored = weights.get(prefix + name)
        if stored is None or getattr(module, name) is None:
            setattr(module, name, None if stored is None else torch.empty_like(stored))
