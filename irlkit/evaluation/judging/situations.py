"""The probability of each choice: by a reward, by cloning, and by chance.

A reward says nothing of how often the expert errs, and has no natural scale. So its action values Q become
probabilities ∝ exp(β Q), with β fitted on the other episodes. Q is that of exact or of soft planning, and each
action is weighted by its frequency or not, whichever does better there. The controls get the same freedom.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import product

import numpy as np
from scipy.special import log_softmax

from irlkit.errors import IrlkitError
from irlkit.evaluation.judging.case import EvalContext
from irlkit.evaluation.judging.cloning import chances_under, clone_of
from irlkit.models.reward import Reward
from irlkit.tabular.index import has_destination
from irlkit.tabular.indexed import states_in
from irlkit.tabular.planning import backward_induction, policy_iteration
from irlkit.tabular.reward import table_of
from irlkit.tabular.routes import RoutePolicy, network_of, successors

_GRID_UPDATES = 600
_SHARPNESS = np.append(0, np.geomspace(1e-2, 1e4, 43))

Predictor = Callable[[np.ndarray], np.ndarray]
"""From a mask of the training steps to probabilities, a row for each step."""


class Situations:
    """Where choices were made: a state and, where it matters, a time or a destination."""

    def __init__(self, case: EvalContext) -> None:
        assert case.model
        assert case.choices
        self._case, self._model, self.steps = case, case.model, case.choices
        pairs = np.column_stack([self.steps.state, self._contexts()])
        distinct, self.of_step = np.unique(pairs, axis=0, return_inverse=True)
        self._state, self._context = distinct.T
        self.available = case.model.mdp.available[self._state]

    def counts(self, steps: np.ndarray) -> np.ndarray:
        cells = self.of_step[steps] * self.available.shape[1] + self.steps.action[steps]
        return np.bincount(cells, minlength=self.available.size).reshape(self.available.shape)

    def table(self, reward: Reward) -> np.ndarray:
        return table_of(reward, self._model.mdp, self._model.index, self._case.discount)

    def acting_on(self, table: np.ndarray) -> Predictor:
        gaps = [self._gaps(q) for q in self._action_values(table)] or [self._gaps(0 * self.available)]

        def predict(training: np.ndarray) -> np.ndarray:
            counts, habits = self.counts(training), np.log(self._habits(training) + ~self.available)
            options = (
                self._softened(sharpness * each + habit, counts)
                for each, sharpness, habit in product(gaps, _SHARPNESS, (0, habits))
            )
            best = max(options, key=lambda chances: np.sum(counts * np.log(chances + ~self.available)))
            return best[self.of_step]

        return predict

    def by_frequency(self, training: np.ndarray) -> np.ndarray:
        """Chance: each action as often as the expert takes it, wherever that is."""
        return self._habits(training)[self.of_step]

    def _habits(self, training: np.ndarray) -> np.ndarray:
        odds = self.available * (self.counts(training).sum(0) + 0.5)
        return odds / odds.sum(1, keepdims=True)

    def by_counting(self, training: np.ndarray) -> np.ndarray:
        """Cloning: what the expert did just here, smoothed towards chance as far as leaving one out suggests."""
        counts, prior = self.counts(training), self._habits(training)
        totals, taken = counts.sum(1, keepdims=True), counts > 0

        def left_out(imagined: float) -> float:
            return counts[taken] @ np.log(
                ((counts - 1 + imagined * prior) / (totals - 1 + imagined + (totals == 0)))[taken]
            )

        imagined = max(np.geomspace(0.03, 1e4, 12), key=left_out)
        return ((counts + imagined * prior) / (totals + imagined))[self.of_step]

    def by_network(self, training: np.ndarray) -> np.ndarray:
        """Cloning on a grid, where few cells are visited twice."""
        clone = clone_of(self.steps.view[training], self._case, _GRID_UPDATES)
        chances = chances_under(clone, self.steps.view, training.sum())
        if chances is None:
            return self.by_counting(training)
        chances *= self.available[self.of_step]
        return chances / chances.sum(1, keepdims=True)

    def _softened(self, logits: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """No choice is rarer than the training steps could have shown."""
        slip, uniform = 1 / (counts.sum() + 2), self.available / self.available.sum(1, keepdims=True)
        return (1 - slip) * np.exp(log_softmax(np.where(self.available, logits, -np.inf), 1)) + slip * uniform

    def _gaps(self, q: np.ndarray) -> np.ndarray:
        """Each action's shortfall, in units of the usual one."""
        usable = self.available & np.isfinite(q)
        best = np.where(usable, q, -np.inf).max(1, keepdims=True, initial=-1e300)
        gaps = np.where(usable, q - best, 0)
        gaps[-gaps <= 1e-10 * np.abs(best)] = 0
        gaps /= np.median(-gaps[gaps < 0]) if gaps.any() else 1
        return np.where(usable, gaps, -1e6)

    def _action_values(self, table: np.ndarray) -> list[np.ndarray]:
        mdp, config = self._model.mdp, self._case.config
        if self._case.is_routing:
            return self._route_values(table)
        if horizon := config.get("horizon"):
            plans = [
                backward_induction(mdp, table, horizon, config["discount"], soft=soft)
                for soft in (False, True)
            ]
            return [plan.q[self._context, self._state] for plan in plans]
        return [
            policy_iteration(mdp, table, self._case.discount, soft=soft).q[self._state]
            for soft in (False, True)
        ]

    def _route_values(self, table: np.ndarray) -> list[np.ndarray]:
        """A reward under which trips would never end is made costlier until they do."""
        for cost in np.append(0, 2.0 ** np.arange(-2, 12)):
            with suppress(IrlkitError), np.errstate(divide="ignore"):
                policy = RoutePolicy(self._model.index, network_of(self._following, table - cost))
                chances = np.zeros(self.available.shape)
                for destination in np.unique(self._context):
                    rows = self._context == destination
                    chances[rows] = policy.probabilities(destination)[self._state[rows]]
                return [np.log(chances)]
        return []

    @cached_property
    def _following(self) -> np.ndarray:
        return successors(self._model.mdp)

    def _contexts(self) -> np.ndarray:
        steps, view = self.steps, self.steps.view
        if not self._case.is_routing:
            return view.time.clip(max=(self._case.config.get("horizon") or 1) - 1)
        if has_destination(view.demos.observation_space):
            return states_in(self._model.index, view, view.obs, "/1")
        last = np.searchsorted(view.episode, view.episode, "right") - 1
        return self._following[steps.state[last], steps.done[last]]
