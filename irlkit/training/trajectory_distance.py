"""Judging a policy with no reward: how far its episodes lie from the demonstrations."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from irlkit.data.demos import Demos
from irlkit.data.transitions import Transitions
from irlkit.models.encoder import Encoder, as_tensors, has_images
from irlkit.models.examples import sample_of
from irlkit.models.networks import seeded
from irlkit.models.neural_reward import spacing_of, strangeness
from irlkit.models.policy import Policy
from irlkit.rl.base import Setup, Solver
from irlkit.training.selection import MOST_EPISODES, TrialOptions, Trials

_MOST_POINTS = 2000
_STEPS_TO_SCREEN = 2000
_FAR = 0.3
"""About the distance of a policy that scores 0.8."""
_GAIN = 0.05
"""The share by which the distance must fall to count as progress."""


def energy_distance(ours: Tensor, theirs: Tensor) -> float:
    """2 E‖X − Y‖ − E‖X − X′‖ − E‖Y − Y′‖ as a share of its first term: 0 for equal samples, and 1 at most."""
    between = 2 * torch.cdist(ours, theirs).mean()
    within = torch.cdist(ours, ours).mean() + torch.cdist(theirs, theirs).mean()
    return max(0.0, float(1 - within / between)) if between > 0 else 0.0


def time_alive(demos: Demos, horizon: int) -> float:
    """The mean number of steps before a termination. An episode that was cut off might have gone on for good."""
    table = demos.table[~demos.table["partial"]] if not demos.table["partial"].all() else demos.table
    return float(np.where(table["terminated"], table["length"], horizon).clip(max=horizon).mean())


class TrajectoryDistance:
    """The distance adds three shares: of where the episodes go, of how long they last, and of where they end."""

    def __init__(self, shown: Transitions, horizon: int) -> None:
        self._horizon, self._alive = horizon, time_alive(shown.demos, horizon)
        self._has_images = has_images(shown.demos.observation_space)
        with seeded(0):  # Images are compared by the features of untrained convolutions.
            self._encoder = Encoder(shown.demos.observation_space)
        self._encoder.adapt_untrained(as_tensors(sample_of(shown, np.random.default_rng(0)).obs))
        self._shown = self._points(shown)
        self._shown_endings = self._endings(shown.demos)  # Subsampling spares endings.

    def distance(self, played: Demos) -> float:
        alive = time_alive(played, self._horizon)
        places = math.sqrt(energy_distance(self._points(played.transitions()), self._shown))
        return (
            places
            + 2 * abs(alive - self._alive) / max(alive, self._alive)
            + self._strangeness_of_endings(played)
        )

    def _strangeness_of_endings(self, played: Demos) -> float:
        """Tells a crash from a landing. Each ending counts by its distance from the nearest demonstrated one."""
        endings = self._endings(played)
        if endings is None or self._shown_endings is None:
            return 0.0
        strange = strangeness(endings, self._shown_endings, spacing_of(self._shown))
        return float(strange.mean()) * float(played.table["terminated"].mean())

    def _endings(self, demos: Demos) -> Tensor | None:
        steps = demos.transitions()
        return self._points(steps[steps.terminated], after=True) if steps.terminated.any() else None

    @torch.no_grad()
    def _points(self, steps: Transitions, after: bool = False) -> Tensor:
        most = _MOST_POINTS // 4 if self._has_images else _MOST_POINTS
        if len(steps) > most:  # At random, since a fixed stride could beat with a gait.
            steps = steps[np.sort(np.random.default_rng(0).choice(len(steps), most, replace=False))]
        return self._encoder(as_tensors(steps.next_obs if after else steps.obs))


class LikenessTrials(Trials):
    """A policy is chosen only if it lies nearer than the last chosen one, which at first is the cloned start.

    It plays a third of the episodes first, and the rest only if those look promising. The rest count less
    towards the trials' share of the steps, so that they stay frequent while the policy improves.
    """

    remembered = "_nearest _nearest_screened _first _last_gain _last_gain_at has_settled"

    def __init__(
        self, setup: Setup, solver: Solver, shown: Transitions, options: TrialOptions, patience: int
    ) -> None:
        super().__init__(setup, solver)
        # Under a tight ceiling, short episodes are better than no trial.
        self.longest = max(1, min(self.longest, self.budget.total // 8))
        count = 3 * int(np.clip(_STEPS_TO_SCREEN // shown.demos.lengths.mean(), 2, MOST_EPISODES))
        count = min(count, self.budget.total // 8 // self.longest)
        self.seeds = self._first_seeds(count if options.keep == "best" else 0)
        self._likeness, self._patience = TrajectoryDistance(shown, self.longest), patience
        self._nearest = self._nearest_screened = self._last_gain = math.inf
        self._first: float | None = None
        self._last_gain_at = 0

    @property
    def due(self) -> bool:
        """Also when patience has run out, so that it never stops without a look at the latest policy."""
        return super().due or (self._is_out_of_patience and self.budget.left >= 2 * self.reserve)

    @property
    def _is_out_of_patience(self) -> bool:
        """The nearer the learner has come, the less there is to wait for."""
        return self.budget.used - self._last_gain_at > self._patience * min(
            max(self._last_gain / _FAR, 0.3), 1
        )

    def diagnostics(self) -> dict[str, Any]:
        return super().diagnostics() | {
            "distance": self.chosen and self._nearest,
            "distance_at_start": self._first,
            "stopped_by": "plateau" if self.has_settled else "steps",
        }

    def _judge(self, policy: Policy) -> tuple[bool, dict[str, float]]:
        first = math.ceil(len(self.seeds) / 3)
        played = self._play(policy, self.seeds[:first], with_rewards=False)
        distance = screened = self._likeness.distance(played)
        if policy is not self.rival and screened < (1 - _GAIN) * self._last_gain:
            self._last_gain, self._last_gain_at = screened, self.budget.used
        self.has_settled = self._is_out_of_patience
        if screened > max(self._nearest, self._nearest_screened):
            return False, {"distance": distance}
        if self.seeds[first:] and screened < 2 * _FAR:
            more = self._play(policy, self.seeds[first:], with_rewards=False)
            distance, self._spent = self._likeness.distance(played + more), self._spent - more.steps * 3 // 4
        self._first = distance if self._first is None else self._first
        if is_chosen := distance < self._nearest:
            self._nearest, self._nearest_screened = distance, screened
        return is_chosen, {"distance": distance}
