"""The options that choose a model and its features."""

import os
from pathlib import Path

from pydantic import Field, PositiveInt

from irlkit.algorithms.base import Config
from irlkit.data.demos import Demos
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError
from irlkit.models.feature_sources import check_source
from irlkit.options import Input


class ModelOptions(Config):
    mdp: Input = None
    """The model: a table of transitions or of a graph's edges, an .npz of arrays, or "logs" to estimate it.
    By default the environment's table, else a discretised simulator, else the logs."""
    terminal: tuple[str | int, ...] = ()
    """States where episodes end, for a model given as a file."""
    features: Input = None
    """one-hot, step, action, grid:N, rbf:N or polynomial:N, alone or joined by +; a table; or file.py:function.
    By default the model's own, else one-hot for discrete states and rbf for continuous ones."""
    per_action: bool = False
    """Give each action its own weight for each feature."""
    bins: PositiveInt | None = None
    """Cells along each axis of a continuous observation."""
    discount: float | None = Field(default=None, ge=0, le=1)
    """By default the environment's `discount` attribute if it has one, else 0.99."""

    def check(self, demos: Demos, task: Task | None) -> None:
        if isinstance(self.mdp, str | os.PathLike) and self.mdp != "logs" and not Path(self.mdp).is_file():
            raise IrlkitError(f"The model's file {self.mdp} does not exist.")
        if isinstance(self.features, str | os.PathLike):
            check_source(os.fspath(self.features))
