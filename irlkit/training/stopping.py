"""When to stop supervised training."""

import copy
import math

import numpy as np
from torch import nn

from irlkit.stateful import Stateful

PATIENCE = 5
"""Checks without a gain that make a plateau."""
GAIN = 0.01
"""The share by which the held-out loss must fall to count as a gain."""
LEARNED = 0.1
"""Below this share of its untrained value, a loss is past any slow start, so a plateau needs fewer updates."""
STANDARD_ERRORS = 3
"""How clear a rise in the held-out loss must be to count as overfitting."""


class EarlyStopping(Stateful):
    """Stops on a plateau of the held-out loss, or goes back to its lowest point once it has clearly risen.

    Stopping at the first rise fails at control. One unusual held-out episode halts it long before the network
    is precise enough to stay on the expert's path. Fitting a demonstrator's noise, in contrast, raises the
    loss on every stretch of the held-out steps, and only that is taken as a reason to go back.
    """

    transient = ("_network",)

    def __init__(self, network: nn.Module, min_updates: int, chance_loss: float, negligible: float) -> None:
        """A fall of less than `negligible` never counts, or a loss that tends to zero would gain for ever."""
        self._chance_loss, self._negligible = chance_loss, negligible
        self._network, self._min_updates = network, min_updates
        self._best_losses = np.array([math.inf])
        self._best_updates = 0
        self._best_weights = copy.deepcopy(network.state_dict())
        self._last_gain = math.inf
        self._checks_since_gain = 0
        self.updates = 0
        """How many went into the network's present weights."""
        self.stopped: str | None = None

    def observe(self, new_updates: int, losses: np.ndarray) -> None:
        """Take in the held-out loss of each stretch."""
        self.updates += new_updates
        self._checks_since_gain += 1
        if losses.mean() < min(self._last_gain * (1 - GAIN), self._last_gain - self._negligible):
            self._last_gain, self._checks_since_gain = losses.mean(), 0
        if losses.mean() < self._best_losses.mean():
            self._best_losses, self._best_updates = losses, self.updates
            self._best_weights = copy.deepcopy(self._network.state_dict())
        if self._checks_since_gain < PATIENCE:
            return
        if _clearly_positive(losses - self._best_losses):
            self._network.load_state_dict(self._best_weights)
            self.updates, self.stopped = self._best_updates, "overfitting"
        elif self.updates >= self._min_updates / (4 if losses.mean() < LEARNED * self._chance_loss else 1):
            self.stopped = "plateau"


def _clearly_positive(rises: np.ndarray) -> bool:
    return len(rises) > 2 and rises.mean() > STANDARD_ERRORS * rises.std(ddof=1) / math.sqrt(len(rises))
