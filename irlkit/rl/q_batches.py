"""What Q-learning learns from in one update: single steps, or stretches of episodes for a network with memory."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from irlkit.rl.buffer import Targets

if TYPE_CHECKING:
    from irlkit.rl.dqn import Dqn


class StepBatch:
    def __init__(self, solver: "Dqn", rows: np.ndarray) -> None:
        self._solver, self.rows = solver, rows

    def values(self, windows: list[Targets]) -> tuple[Tensor, Tensor, Tensor]:
        """Q at `rows`; and where each window leads, by the network that chooses there and by the target network."""
        solver, count = self._solver, len(self.rows)
        packed = solver.packed(
            solver.replay.observations(np.concatenate([self.rows, *(each.ahead for each in windows)]))
        )
        with torch.no_grad():
            later = solver.target(packed[count:])
            choosing = solver.q(packed[count:]) if solver.options.double else later
        return solver.q(packed[:count]), choosing, later

    def by_sample(self, losses: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        """One of each for every row that was drawn."""
        return losses, errors


class SequenceBatch:
    """For each drawn step, the stretch from there on (Hausknecht and Stone, 2015).

    The steps before it are a burn-in (Kapturowski et al., 2019): they fill the memory from zero, and are not
    learned from. Nearer than that to an episode's start, the memory is exactly the one that acted.
    """

    def __init__(self, solver: "Dqn", rows: np.ndarray) -> None:
        options, self._solver = solver.options, solver
        first, burned = solver.replay.earlier(rows, options.burn_in)
        window, present = solver.replay.windows(
            first, options.burn_in + options.sequence_length + options.n_step - 1
        )
        # One more than the steps, for the observation that the last leads to.
        self._seen = np.vstack([first, solver.replay.following(window)]).T
        since = np.arange(len(window)) - burned[:, None]
        self._sample, self._time = np.nonzero(present.T & (since >= 0) & (since < options.sequence_length))
        self.rows = window[self._time, self._sample]

    def values(self, windows: list[Targets]) -> tuple[Tensor, Tensor, Tensor]:
        solver = self._solver
        packed = solver.packed(solver.replay.observations(self._seen.ravel())).unflatten(0, self._seen.shape)
        ahead = (
            np.tile(self._sample, len(windows)),
            np.concatenate([self._time + each.steps for each in windows]),
        )
        values = solver.q.unroll(packed)
        with torch.no_grad():
            later = solver.target.unroll(packed)[ahead]
        return (
            values[self._sample, self._time],
            values.detach()[ahead] if solver.options.double else later,
            later,
        )

    def by_sample(self, losses: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        sample = self._solver.tensor(self._sample == np.arange(len(self._seen))[:, None])
        return sample @ losses / sample.sum(1), sample @ errors.abs() / sample.sum(1)


QBatch = StepBatch | SequenceBatch
