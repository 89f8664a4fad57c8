"""Model selection with no reward: by the distance of a policy's episodes from the demonstrations."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from irlkit.data.demos import Demos
from irlkit.data.transitions import Transitions
from irlkit.models.encoder import Encoder, as_tensors, has_images, sample_of
from irlkit.models.networks import seeded
from irlkit.models.neural_reward import novelty, spacing_of
from irlkit.models.policy import Policy
from irlkit.rl.collector import Collector
from irlkit.training.selection import MOST_EPISODES, ModelSelection

_MOST_POINTS = 2000
_STEPS_TO_SCREEN = 2000
_FAR = 0.3
"""About the distance of a policy that scores 0.8."""
_GAIN = 0.05
"""The share by which the distance must fall to count as progress."""


def energy_distance(x: Tensor, y: Tensor) -> float:
    """2 E‖X − Y‖ − E‖X − X′‖ − E‖Y − Y′‖ as a share of its first term: 0 for equal samples, and 1 at most."""
    between = 2 * torch.cdist(x, y).mean()
    within = torch.cdist(x, x).mean() + torch.cdist(y, y).mean()
    return max(0.0, float(1 - within / between)) if between > 0 else 0.0


def time_alive(demos: Demos, horizon: int) -> float:
    """The mean number of steps before a termination. An episode that was cut off counts as the whole horizon."""
    table = demos.table[~demos.table["partial"]] if not demos.table["partial"].all() else demos.table
    return float(np.where(table["terminated"], table["length"], horizon).clip(max=horizon).mean())


class TrajectoryDistance:
    """The sum of three terms: for where the episodes go, how long they last, and where they end."""

    def __init__(self, expert: Transitions, horizon: int) -> None:
        self._horizon = horizon
        self._expert_time_alive = time_alive(expert.demos, horizon)
        self._has_images = has_images(expert.demos.observation_space)
        with seeded(0):  # Images are compared by the features of untrained convolutions.
            self._encoder = Encoder(expert.demos.observation_space)
        self._encoder.adapt_untrained(as_tensors(sample_of(expert, np.random.default_rng(0)).obs))
        self._expert_points = self._points(expert)
        self._expert_endings = self._endings(expert.demos)  # Subsampling spares endings.

    def distance(self, episodes: Demos) -> float:
        alive, expert_alive = time_alive(episodes, self._horizon), self._expert_time_alive
        states = math.sqrt(energy_distance(self._points(episodes.transitions()), self._expert_points))
        return (
            states
            + 2 * abs(alive - expert_alive) / max(alive, expert_alive)
            + self._novelty_of_endings(episodes)
        )

    def _novelty_of_endings(self, episodes: Demos) -> float:
        """Tells a crash from a landing. Each ending counts by its distance from the nearest demonstrated one."""
        endings = self._endings(episodes)
        if endings is None or self._expert_endings is None:
            return 0.0
        unlike = novelty(endings, self._expert_endings, spacing_of(self._expert_points))
        return float(unlike.mean()) * float(episodes.table["terminated"].mean())

    def _endings(self, demos: Demos) -> Tensor | None:
        steps = demos.transitions()
        return self._points(steps[steps.terminated], after=True) if steps.terminated.any() else None

    @torch.no_grad()
    def _points(self, steps: Transitions, after: bool = False) -> Tensor:
        most = _MOST_POINTS // 4 if self._has_images else _MOST_POINTS
        if len(steps) > most:  # At random, since a fixed stride could beat with a gait.
            steps = steps[np.sort(np.random.default_rng(0).choice(len(steps), most, replace=False))]
        return self._encoder(as_tensors(steps.next_obs if after else steps.obs))


class DistanceSelection(ModelSelection):
    """Keeps the policy that is nearest to the demonstrations, and stops the fit when none comes nearer.

    A policy is screened on a third of the episodes, and plays the rest only if those look promising. The rest count
    less towards the evaluations' share of the steps, so that they stay frequent while the policy improves.
    """

    transient = ("_patience", "_start_is_learners")

    def __init__(
        self,
        collector: Collector,
        policy: Callable[[], Policy],
        start: Policy | None,
        *,
        start_is_learners: bool,
        expert: Transitions,
        patience: int,
        seed: int,
        keep: str,
    ) -> None:
        """A `start` that is not the learner's own is only a candidate, and says nothing of the learner's progress."""
        super().__init__(collector, policy, start)
        affordable = collector.max_steps // 8
        # Under a tight ceiling, short episodes are better than no evaluation.
        self.max_length = max(1, min(self.max_length, affordable // collector.cost(1, 1)))
        count = 3 * int(np.clip(_STEPS_TO_SCREEN // expert.demos.lengths.mean(), 2, MOST_EPISODES))
        self._plan(seed, min(count, self._affordable_episodes(affordable)) if keep == "best" else 0)
        self._metric = TrajectoryDistance(expert, self.max_length)
        self._patience, self._start_is_learners = patience, start_is_learners
        self._best_distance = self._best_screened = self._last_gain = math.inf
        self._first_distance: float | None = None
        self._last_gain_at = 0

    @property
    def is_due(self) -> bool:
        """Also when patience has run out, so that the fit never stops without a look at the latest policy."""
        return super().is_due or (self._is_out_of_patience and self._can_spare_steps)

    def diagnostics(self) -> dict[str, Any]:
        return super().diagnostics() | {
            "distance": self.best and self._best_distance,
            "distance_at_start": self._first_distance,
            "stopped_by": "plateau" if self.has_plateaued else "steps",
        }

    @property
    def _is_out_of_patience(self) -> bool:
        """The nearer the learner has come, the less there is to wait for."""
        share = min(max(self._last_gain / _FAR, 0.3), 1)
        return self.collector.steps - self._last_gain_at > share * self._patience

    def _compare(self, policy: Policy) -> tuple[bool, dict[str, float]]:
        together = self.collector.cost(1, 1)
        screening = together * math.ceil(len(self.seeds) / 3 / together)
        episodes = self._play(policy, self.seeds[:screening], with_rewards=False)
        distance = screened = self._metric.distance(episodes)
        if (policy is not self.start or self._start_is_learners) and screened < (1 - _GAIN) * self._last_gain:
            self._last_gain, self._last_gain_at = screened, self.collector.steps
        self.has_plateaued = self._is_out_of_patience
        if screened > max(self._best_distance, self._best_screened):
            return False, {"distance": distance}
        if self.seeds[screening:] and screened < 2 * _FAR:
            more = self._play(policy, self.seeds[screening:], with_rewards=False)
            distance = self._metric.distance(episodes + more)
            self._steps_spent -= more.steps * 3 // 4
        if self._first_distance is None:
            self._first_distance = distance
        if is_best := distance < self._best_distance:
            self._best_distance, self._best_screened = distance, screened
        return is_best, {"distance": distance}
