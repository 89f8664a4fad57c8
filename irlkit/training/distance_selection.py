"""Model selection with no reward: by the distance of a policy's episodes from the demonstrations."""

import math
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from irlkit.data.spaces import leaves
from irlkit.data.transitions import Transitions
from irlkit.models.policy import Policy
from irlkit.rl.collector import Collector
from irlkit.rollout import episode_seeds
from irlkit.training.selection import MOST_EPISODES, ModelSelection
from irlkit.training.trajectory_distance import TrajectoryDistance

_STEPS_TO_SCREEN = 2000
FAR = 0.3
"""About the distance of a policy that scores 0.8."""
NEAR = 0.2
"""Beyond this, a policy that has stopped changing is taken to be stuck."""
_GAIN = 0.05
"""The share by which the distance must fall to count as progress."""
NOISE = 0.05
"""Distances that differ by less cannot be told apart on a few episodes."""
_FRESH_STARTS = 20
_DIFFERENCES = ("goes to other states", "ends its episodes sooner or later", "ends its episodes elsewhere")


class DistanceSelection(ModelSelection):
    """Keeps the policy that is nearest to the demonstrations, and stops the fit when none comes nearer.

    A policy is screened on a third of the episodes, and plays the rest only if those look promising. The rest count
    less towards the evaluations' share of the steps, so that they stay frequent while the policy improves. Of near
    equals the later is kept, since the policy goes on improving in ways that so few episodes cannot show.
    """

    transient = ("_patience", "_start_is_learners", "_expert_episodes")
    _most_patience = 3.0
    """The multiple of the patience that a far learner gets. Stopping would leave the user with a poor policy."""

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
        together = collector.cost(1, 1)
        self._screening = together * math.ceil(len(self.seeds) / 3 / together)
        # A policy that shakes can visit much the same states. Beside a discrete choice, a number may go unused.
        is_continuous = all(isinstance(leaf, Box) for leaf in leaves(expert.demos.action_space).values())
        self._metric = TrajectoryDistance(expert, self.max_length, is_continuous and expert.demos.has_actions)
        self._expert_episodes = len(expert.demos)
        self._patience, self._start_is_learners, self._seed = patience, start_is_learners, seed
        self._best_terms: tuple[float, ...] = ()
        self._first_distance: float | None = None
        self._least_distance = self._least_screened = math.inf
        self._expect_new_learner()

    def _expect_new_learner(self) -> None:
        self._last_gain, self._last_gain_at = math.inf, self.collector.steps
        self._level, self._level_since = math.inf, self.collector.steps
        """The distance that the learner has stayed at, and since when."""
        self.has_plateaued = False

    @property
    def is_due(self) -> bool:
        """Also when patience has run out, so that the fit never stops without a look at the latest policy."""
        return super().is_due or (self._is_out_of_patience and self._can_spare_steps)

    def evaluate(self, policy: Policy | None = None) -> dict[str, float]:
        metrics = super().evaluate(policy)
        if metrics and self._is_out_of_patience:
            self.has_plateaued = self._holds_on_fresh_starts()
        return metrics

    def diagnostics(self) -> dict[str, Any]:
        return super().diagnostics() | {
            "distance": self.best and sum(self._best_terms),
            "distance_at_start": self._first_distance,
            "stopped_by": "plateau" if self.has_plateaued else "steps",
            "notes": [self._unlike_note()] if sum(self._best_terms) > FAR else [],
        }

    @property
    def _is_out_of_patience(self) -> bool:
        """The nearer the learner has come, the less there is to wait for."""
        share = min(max(self._last_gain / FAR, 0.5), self._most_patience)
        return self.collector.steps - self._last_gain_at > share * self._patience

    def _compare(self, policy: Policy) -> tuple[bool, dict[str, float]]:
        episodes = self._play(policy, self.seeds[: self._screening], with_rewards=False)
        terms = self._metric.terms(episodes)
        screened = sum(terms)
        is_promising = screened <= (1 + _GAIN) * max(self._least_distance, self._least_screened)
        if is_promising and self.seeds[self._screening :] and screened < 2 * FAR:
            more = self._play(policy, self.seeds[self._screening :], with_rewards=False)
            terms = self._metric.terms(episodes + more)
            self._steps_spent -= more.steps * 3 // 4
        distance = sum(terms)
        if policy is not self.start or self._start_is_learners:
            self._note_progress(distance, screened)
        if self._first_distance is None:
            self._first_distance = distance
        if distance < self._least_distance:
            self._least_distance, self._least_screened = distance, screened
        # A near equal must still beat the start, so that the result is never further than a clone.
        # It ties exactly where actions do not change what is observed, and then nothing speaks for the learner.
        limit = max(self._least_distance, min((1 + _GAIN) * self._least_distance, self._first_distance))
        ties_with_start = self.start not in (None, policy) and distance == self._first_distance
        if is_best := distance <= limit and not ties_with_start:
            self._best_terms = terms
        return is_best, {"distance": distance}

    def _note_progress(self, distance: float, screened: float) -> None:
        steps = self.collector.steps
        if distance < (1 - _GAIN) * self._last_gain:
            self._last_gain, self._last_gain_at = distance, steps
        is_level = abs(screened - self._level) < NOISE and distance > NEAR
        # Slow progress looks level too, and more so near the expert, so there the wait is longer.
        self.has_stalled = is_level and (steps - self._level_since) * min(distance, 0.5) > self._patience / 12
        if self.has_stalled or not is_level:
            # A cloned start hardly moves at first, while its critic warms up.
            self._level, self._level_since = screened, max(steps, self._patience // 10)

    def _holds_on_fresh_starts(self) -> bool:
        """Check the kept policy, which may have been lucky. If it was, those starts join every later evaluation."""
        assert self.best
        known = len(self.seeds)
        # Enough must be left for a last evaluation, which these starts may join.
        spare = min(self.collector.steps // 8, (self.collector.steps_left - self.collector.reserved) // 2)
        if (count := min(_FRESH_STARTS, self._affordable_episodes(spare))) < 1:
            return True
        fresh = list(islice(episode_seeds(self._seed, "trial"), known, known + count))
        terms = self._metric.terms(self._play(self.best, fresh, with_rewards=False))
        if sum(terms) <= (1 + _GAIN) * sum(self._best_terms) + NOISE:
            return True
        self._plan(self._seed, known + count)
        self._best_terms = tuple(np.average([self._best_terms, terms], 0, [known, count]).tolist())
        self._least_distance = self._last_gain = sum(self._best_terms)
        self._last_gain_at = self.collector.steps
        return False

    def _unlike_note(self) -> str:
        note = (
            f"The policy is still unlike the demonstrations: it {_DIFFERENCES[int(np.argmax(self._best_terms))]}. "
            f"Its distance is {sum(self._best_terms):.2f}, and a close imitation's is under {NEAR}. "
        )
        if self._expert_episodes < 3:
            note += "So few episodes may not be typical of their expert. "
        return note + ("More demonstrations may help." if self.has_plateaued else "Try more --steps.")
