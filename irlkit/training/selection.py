"""Choosing which policy to return, by playing some now and then. These steps count like any others."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any, Literal

import numpy as np

from irlkit.data.demos import Demos
from irlkit.data.schema import Schema
from irlkit.envs.task import longest_episode
from irlkit.models.policy import Policy
from irlkit.models.reward import Reward, checked_rewards, relabel
from irlkit.options import BaseOptions
from irlkit.rl.base import Setup, Solver
from irlkit.rollout import episode_seeds, opened, run_in_waves
from irlkit.stateful import Resumable, State

MOST_EPISODES = 10
_SHARE_OF_STEPS, _SHARE_FOR_ONE, _FEWEST_EPISODES = 0.15, 0.03, 3


class TrialOptions(BaseOptions):
    keep: Literal["best", "last"] = "best"
    """best spends about a seventh of the steps on trials that choose the policy; last holds none."""


class Trials(Resumable, ABC):
    """Every policy plays from the same starts."""

    remembered = "seeds _spent chosen_at"
    seeds: list[int]
    rival: Policy | None = None
    """A policy from elsewhere, which the solver's must beat."""
    has_settled = False
    """Whether further training looks futile."""

    def __init__(self, setup: Setup, solver: Solver) -> None:
        self._setup, self._solver, self.budget = setup, solver, setup.budget
        self._stack = ExitStack()
        self._envs = self._stack.enter_context(opened(setup.task, MOST_EPISODES))
        self.longest = longest_episode(self._envs[0])
        self._schema = Schema(self._envs[0].observation_space, self._envs[0].action_space)
        self._spent = 0
        self.chosen: Any = None
        self.chosen_at: int | None = None

    @property
    def reserve(self) -> int:
        """The most steps that one trial can take."""
        return len(self.seeds) * self.longest

    @property
    def due(self) -> bool:
        return self._spent <= _SHARE_OF_STEPS * self.budget.used and self.budget.left >= 2 * self.reserve

    def open(self) -> dict[str, float]:
        """Try the policy that there is before any learning, if it has not been tried."""
        if self.chosen is not None or not (self.rival or self._solver.is_fine_tuning):
            return {}
        return self.hold(self.rival)

    def hold(self, policy: Policy | None = None) -> dict[str, float]:
        if not 0 < self.reserve <= self.budget.left:
            return {}
        policy = policy or self._solver.policy()
        is_chosen, row = self._judge(policy)
        if is_chosen:
            self.chosen, self.chosen_at = policy, self.budget.used
        if self._setup.task.instance is not None:
            self._solver.start_new_episodes()
        return row

    def diagnostics(self) -> dict[str, Any]:
        return {"policy_from_step": self.chosen_at}

    def close(self) -> None:
        self._stack.close()

    def state_dict(self) -> State:
        return super().state_dict() | {"chosen": self.chosen and self.chosen.describe()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        like: Any = self._solver.policy()
        self.chosen = state["chosen"] and like.restore(self._schema, *state["chosen"])

    def _first_seeds(self, count: int) -> list[int]:
        return list(islice(episode_seeds(self._setup.seed, "trial"), count))

    def _play(self, policy: Policy, seeds: Sequence[int], *, with_rewards: bool) -> Demos:
        episodes = run_in_waves(self._envs, policy, seeds, step_limit=self.longest)
        played = Demos.from_episodes(
            (each if with_rewards else each.without_rewards() for each in episodes), self._schema
        )
        self._spent, self.budget.used = self._spent + played.steps, self.budget.used + played.steps
        return played

    @abstractmethod
    def _judge(self, policy: Policy) -> tuple[bool, dict[str, float]]:
        """Whether to choose it, and its metrics."""


class ReturnTrials(Trials):
    """By the reward that is being learned from. The latest policy is kept, unless it is clearly worse than the best.

    A few episodes cannot rank near equals, and of those the one that has learned longer is the safer bet.
    """

    remembered = "_best_scores _chosen_score"

    def __init__(self, setup: Setup, solver: Solver, reward: Reward | None, options: TrialOptions) -> None:
        super().__init__(setup, solver)
        count = min(int(_SHARE_FOR_ONE * self.budget.total) // self.longest, MOST_EPISODES)
        self.seeds = self._first_seeds(count if count >= _FEWEST_EPISODES and options.keep == "best" else 0)
        self._reward = reward
        self._best_scores: np.ndarray | None = None
        self._chosen_score: float | None = None

    def diagnostics(self) -> dict[str, Any]:
        return super().diagnostics() | {"trial_score": self._chosen_score}

    def _judge(self, policy: Policy) -> tuple[bool, dict[str, float]]:
        played = self._play(policy, self.seeds, with_rewards=self._reward is None)
        scores = returns_under(self._reward, self._solver.discount, played)
        if self._best_scores is None or scores.mean() >= self._best_scores.mean():
            self._best_scores = scores
        shortfall = self._best_scores - scores
        if is_chosen := bool(shortfall.mean() <= _allowance(shortfall)):
            self._chosen_score = float(scores.mean())
        return is_chosen, {"trial_score": float(scores.mean())}


def returns_under(reward: Reward | None, discount: float, played: Demos) -> np.ndarray:
    """The environment's own are plain sums. A learned reward values an ending by its discount, so needs it here too."""
    if reward is None:
        return checked_rewards(played.returns, None)
    steps = played.transitions()
    return np.bincount(steps.episode, discount**steps.time * relabel(steps.batch(), reward, discount))


def _allowance(shortfall: np.ndarray) -> float:
    """A standard error, measured so that one failed episode does not widen it enough to excuse itself."""
    deviation = 1.48 * np.median(np.abs(shortfall - np.median(shortfall)))
    return float(deviation) / math.sqrt(len(shortfall))
