"""What every algorithm is given, and what it gives back."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from irlkit.data.demos import Demos
from irlkit.data.transitions import Transitions
from irlkit.envs.task import Task
from irlkit.models.policy import Policy
from irlkit.options import BaseOptions, Input, RunOptions

if TYPE_CHECKING:
    from irlkit.models.reward import Reward
    from irlkit.tabular.fitted_model import FittedModel

from abc import ABC, abstractmethod

from irlkit.stateful import Resumable


class FitOptions(RunOptions):
    """Options that all algorithms take."""

    subsample: PositiveInt = 1
    """Keep one transition in this many."""

    def check(self, demos: Demos, task: Task | None) -> None:
        """Refuse options that do not go together, or with this data. It is quick, and comes before any work."""


class SolverChoice(BaseOptions):
    solver_options: dict[str, Any] = Field(default_factory=dict)
    """Options of a deep solver, as in `irlkit train`: --solver-options.learning-rate 0.001."""

    @field_validator("solver_options")
    @classmethod
    def _with_underscores(cls, options: dict[str, Any]) -> dict[str, Any]:
        return {name.replace("-", "_"): value for name, value in options.items()}


class ExpertOptions(BaseOptions):
    expert: Input = None
    """Whom to ask: builtin, keyboard, lqr, ilqr, cem, mcts, a run folder, an SB3 .zip or file.py:function."""
    vecnormalize: Input = None
    """An SB3 expert's VecNormalize file, or none."""
    trust: bool = False
    """Unpickle a zip that cannot be read otherwise. This runs code from the file."""
    keys: dict[str, Any] | None = None
    """The keyboard's key map: --keys.left 0 --keys.right 2."""
    speed: PositiveFloat = 1.0
    """The keyboard's starting speed, as a multiple of real time."""
    planner: dict[str, Any] | None = None
    """A planner's options: --planner.horizon 40."""
    reward: Input = None
    """A run whose recovered reward the planner plans for, in place of the environment's."""
    dynamics: Input = None
    """Demonstrations from which cem learns a network to plan on, in place of the simulator."""


ExpertSession = Callable[[], AbstractContextManager[tuple[gym.Env, Policy]]]
"""Opens an environment, and the expert for it."""


@dataclass(frozen=True)
class Problem:
    demos: Demos
    transitions: Transitions
    """The demonstrated steps, after subsampling."""
    task: Task | None
    rng: np.random.Generator
    expert_session: ExpertSession | None = None
    resumes: bool = False
    steps_taken: int = 0
    """Those of demonstrations that were recorded for this very fit."""


@dataclass(frozen=True)
class Result:
    policy: Policy
    metrics: list[dict[str, Any]]
    """Rows of the learning curve."""
    diagnostics: dict[str, Any] = field(default_factory=dict)
    """How the fit went, as JSON. "notes" is a list of sentences that the user should read."""
    reward: "Reward | None" = None
    env_steps: int = 0
    resolved: dict[str, Any] = field(default_factory=dict)
    """The values that were taken for options left open."""
    aggregated: Demos | None = None
    model: "FittedModel | None" = None


Metrics = dict[str, Any]


class Algorithm(Resumable, ABC):
    remembered = "metrics"

    def __init__(self) -> None:
        self.metrics: list[Metrics] = []

    def advance(self) -> None:
        if row := self._round():
            self.metrics.append(row)

    def finish(self) -> None:
        while not self.finished:
            self.advance()

    @property
    @abstractmethod
    def finished(self) -> bool: ...

    @property
    @abstractmethod
    def progress(self) -> tuple[int, int | None]:
        """What is done, and the most that there can be, for a progress bar."""

    @abstractmethod
    def result(self) -> Result:
        """The best that it has so far. Asking changes nothing."""

    def close(self) -> None:
        """Release environments and windows."""

    @abstractmethod
    def _round(self) -> Metrics | None:
        """A second or so of work, and its row of the learning curve."""
