"""Choosing which policy to return, by playing some now and then. These steps count like any others."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np

from irlkit.data.demos import Demos
from irlkit.data.schema import Schema
from irlkit.envs.task import FALLBACK_TIME_LIMIT, time_limit_of
from irlkit.resumable import Resumable, State
from irlkit.rollout import episode_seeds, opened, run_in_waves
from irlkit.solvers.base import Setup, Solver

_SHARE_OF_STEPS, _SHARE_FOR_ONE = 0.15, 0.03
_FEWEST_EPISODES, _MOST_EPISODES = 3, 10

Judge = Callable[[Demos], np.ndarray]
"""A score for each episode; more is better."""


class Trials(Resumable):
    """Every policy plays from the same starts. The latest is kept, unless it is clearly worse than the best.

    A few episodes cannot rank near equals, and of those the one that has learned longer is the safer bet.
    """

    remembered = "_seeds _spent _best_scores chosen_score chosen_at"

    def __init__(self, setup: Setup, solver: Solver, judge: Judge) -> None:
        self._setup, self._solver, self._judge, self._budget = setup, solver, judge, setup.budget
        self._stack = ExitStack()
        self._envs = self._stack.enter_context(opened(setup.task, _MOST_EPISODES))
        self._longest = time_limit_of(self._envs[0]) or FALLBACK_TIME_LIMIT
        count = min(int(_SHARE_FOR_ONE * self._budget.total) // self._longest, _MOST_EPISODES)
        self._seeds = list(islice(episode_seeds(setup.seed, "trial"), count * (count >= _FEWEST_EPISODES)))
        self._schema = Schema(self._envs[0].observation_space, self._envs[0].action_space)
        self._spent = 0
        self._best_scores: np.ndarray | None = None
        self.chosen: Any = None
        self.chosen_score: float | None = None
        self.chosen_at: int | None = None

    @property
    def reserve(self) -> int:
        """The most steps that one trial can take."""
        return len(self._seeds) * self._longest

    @property
    def due(self) -> bool:
        return self._spent <= _SHARE_OF_STEPS * self._budget.used and self._budget.left >= 2 * self.reserve

    def hold(self) -> dict[str, float]:
        if not 0 < self.reserve <= self._budget.left:
            return {}
        policy = self._solver.policy()
        played = Demos.from_episodes(run_in_waves(self._envs, policy, self._seeds), self._schema)
        self._spent, self._budget.used = self._spent + played.steps, self._budget.used + played.steps
        if self._setup.task.instance is not None:
            self._solver.start_new_episodes()
        scores = self._judge(played)
        if self._best_scores is None or scores.mean() >= self._best_scores.mean():
            self._best_scores = scores
        shortfall = self._best_scores - scores
        if shortfall.mean() <= _allowance(shortfall):
            self.chosen, self.chosen_score, self.chosen_at = policy, float(scores.mean()), self._budget.used
        return {"trial_score": float(scores.mean())}

    def close(self) -> None:
        self._stack.close()

    def state_dict(self) -> State:
        return super().state_dict() | {"chosen": self.chosen and self.chosen.describe()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.chosen = state["chosen"] and self._solver.policy().restore(self._schema, *state["chosen"])  # type: ignore[attr-defined]


def _allowance(shortfall: np.ndarray) -> float:
    """A standard error, measured so that one failed episode does not widen it enough to excuse itself."""
    deviation = 1.48 * np.median(np.abs(shortfall - np.median(shortfall)))
    return float(deviation) / math.sqrt(len(shortfall))
