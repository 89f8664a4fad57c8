"""The probability of each choice: by a reward, by cloning, and by chance.

A reward says nothing of how often the expert errs, and has no natural scale. So its action values Q become
probabilities ∝ exp(β Q), with β fitted on the other episodes. Q is that of exact or of soft planning, and each
action is weighted by its frequency or not, whichever does better there. The controls get the same freedom.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from scipy.special import log_softmax

from irlkit.errors import IrlkitError
from irlkit.evaluation.candidates import constants, untrained
from irlkit.evaluation.checks import CheckResults, CheckScore
from irlkit.evaluation.checks.actions import action_probabilities, clone_of
from irlkit.evaluation.checks.stability import refit
from irlkit.evaluation.context import EvalContext
from irlkit.models.reward import Reward
from irlkit.progress import progress_bar
from irlkit.tabular.indexed import destinations
from irlkit.tabular.planning import backward_induction, policy_iteration
from irlkit.tabular.reward import reward_table
from irlkit.tabular.routes import RoutePolicy, network_of, successors

_GRID_UPDATES = 600
_SHARPNESS = np.append(0, np.geomspace(1e-2, 1e4, 43))

Predictor = Callable[[np.ndarray], np.ndarray]
"""From a mask of the training steps to probabilities, a row for each step."""


class ChoiceModels:
    """Where choices were made: a state and, where it matters, a time or a destination."""

    def __init__(self, context: EvalContext) -> None:
        assert context.model
        assert context.choices
        self._eval_context, self._model, self.steps = context, context.model, context.choices
        if context.is_routing:
            goals = destinations(self.steps, context.model.mdp, context.model.index)
        else:
            goals = self.steps.view.time.clip(max=(context.config.get("horizon") or 1) - 1)
        pairs = np.column_stack([self.steps.state, goals])
        distinct, self.of_step = np.unique(pairs, axis=0, return_inverse=True)
        self._state, self._context = distinct.T
        self.available = context.model.mdp.available[self._state]

    def counts(self, steps: np.ndarray) -> np.ndarray:
        cells = self.of_step[steps] * self.available.shape[1] + self.steps.action[steps]
        return np.bincount(cells, minlength=self.available.size).reshape(self.available.shape)

    def table(self, reward: Reward) -> np.ndarray:
        return reward_table(reward, self._model.mdp, self._model.index, self._eval_context.discount)

    def acting_on(self, table: np.ndarray) -> Predictor:
        gaps = [self._gaps(q) for q in self._action_values(table)] or [self._gaps(0 * self.available)]

        def predict(training: np.ndarray) -> np.ndarray:
            counts, habits = self.counts(training), np.log(self._habits(training) + ~self.available)
            options = (
                self._softened(sharpness * each + habit, counts)
                for each, sharpness, habit in product(gaps, _SHARPNESS, (0, habits))
            )
            best = max(
                options, key=lambda probabilities: np.sum(counts * np.log(probabilities + ~self.available))
            )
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
        clone = clone_of(self.steps.view[training], self._eval_context, _GRID_UPDATES)
        probabilities = action_probabilities(clone, self.steps.view, training.sum())
        if probabilities is None:
            return self.by_counting(training)
        probabilities *= self.available[self.of_step]
        return probabilities / probabilities.sum(1, keepdims=True)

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
        mdp, config = self._model.mdp, self._eval_context.config
        if self._eval_context.is_routing:
            return self._route_values(table)
        if horizon := config.get("horizon"):
            plans = [
                backward_induction(mdp, table, horizon, config["discount"], soft=soft)
                for soft in (False, True)
            ]
            return [plan.q[self._context, self._state] for plan in plans]
        return [
            policy_iteration(mdp, table, self._eval_context.discount, soft=soft).q[self._state]
            for soft in (False, True)
        ]

    def _route_values(self, table: np.ndarray) -> list[np.ndarray]:
        """A reward under which trips would never end is made costlier until they do."""
        for cost in np.append(0, 2.0 ** np.arange(-2, 12)):
            with suppress(IrlkitError), np.errstate(divide="ignore"):
                policy = RoutePolicy(self._model.index, network_of(self._following, table - cost))
                probabilities = np.zeros(self.available.shape)
                for destination in np.unique(self._context):
                    rows = self._context == destination
                    probabilities[rows] = policy.probabilities(destination)[self._state[rows]]
                return [np.log(probabilities)]
        return []

    @cached_property
    def _following(self) -> np.ndarray:
        return successors(self._model.mdp)


_FOLDS = 4
_SMALL_MODEL = 20_000
_LEAST_SPAN = {"log_likelihood": 1e-12, "agreement": 0.2}


@dataclass(frozen=True, eq=False)
class Scores:
    """For each held-out step."""

    log_likelihood: np.ndarray
    agreement: np.ndarray


def check_choices(context: EvalContext, results: CheckResults, refits: int) -> None:
    assert context.reward
    assert context.model
    models = ChoiceModels(context)
    episode, table = models.steps.view.episode, models.table(context.reward)
    folds = _folds(context, episode, refits)
    tested = np.logical_or.reduce(folds)
    tables = _tables_without(context, models, folds, refits)
    results.is_in_sample = tables is None
    tables = tables or [table] * len(folds)

    def scores(*predictors: Predictor) -> Scores:
        probabilities = np.zeros((len(episode), models.available.shape[1]))
        for number, fold in enumerate(folds):
            probabilities[fold] = predictors[number % len(predictors)](~fold)[fold]
        probabilities, taken = probabilities[tested], (np.arange(tested.sum()), models.steps.action[tested])
        likeliest = probabilities >= probabilities.max(1, keepdims=True) * (1 - 1e-9)
        return Scores(np.log(probabilities[taken]), likeliest[taken] / likeliest.sum(1))

    def of_tables(each: list[np.ndarray]) -> Scores:
        return scores(*map(models.acting_on, each[:1] if each[0] is each[-1] else each))

    def likelihood(each: Scores) -> float:
        return float(each.log_likelihood.mean())

    rng, count = (
        context.rng("controls"),
        39 if context.model.mdp.available.size <= _SMALL_MODEL and not context.is_routing else 3,
    )
    with progress_bar("Planning for the controls", None):
        ours, negated = of_tables(tables), of_tables([-table])
        constant = max(
            (of_tables([models.table(each)]) for each in constants(context.reward)), key=likelihood
        )
        drawn = [untrained(context.reward, rng, models.steps.view) for _ in range(count)]
        controls = sorted((of_tables([models.table(each)]) for each in drawn), key=likelihood)
    uses_network = context.model.index.grid is not None and models.steps.view.demos.has_actions
    cloning, chance = (
        scores(models.by_network if uses_network else models.by_counting),
        scores(models.by_frequency),
    )

    columns = {
        "value": ours,
        "constant": constant,
        "untrained": controls[count // 2],
        "cloning": cloning,
        "chance": chance,
    }
    which = "the episodes that it was fitted to" if results.is_in_sample else "held-out episodes"
    meaning = f"Of each choice in {which}, if the expert acts on the reward. Chance goes by each action's frequency."
    results.add("log-likelihood", meaning, **{name: likelihood(each) for name, each in columns.items()})
    meaning = f"The share of choices in {which} that are the reward's best."
    results.add(
        "action agreement", meaning, **{name: each.agreement.mean() for name, each in columns.items()}
    )

    # With a few weights, many a random draw is as good as the best.
    share = 0.5 if context.features and len(context.features) <= 4 else 0.9

    def gain(each: Scores, measure: str) -> tuple[float, float]:
        """Over chance, and how much of that could be luck."""
        leads = getattr(each, measure) - getattr(chance, measure)
        return float(leads.mean()), _luck(leads, episode[tested])

    def standing(measure: str) -> CheckScore:
        """All that can be asked is the best that anything here achieves."""
        gains = np.array([gain(each, measure)[0] for each in (ours, negated, constant, cloning, *controls)])
        span = max(*gains[:4], _LEAST_SPAN[measure])
        score, opposite, fixed, _, *others = gains / span
        noise = gain(ours, measure)[1] / span
        return CheckScore(
            "predicts the expert's choices", score, opposite, fixed, np.array(others), noise, share
        )

    # Likelihood sees a rare action that agreement cannot. Agreement forgives a few surprises that likelihood does not.
    results.by_demos = max(
        map(standing, _LEAST_SPAN), key=lambda each: max(each.score, each.negated) - each.noise
    )
    witnesses = [cloning] if results.is_in_sample else [cloning, ours, negated, constant]
    results.demos_look_random = all(
        np.subtract(*gain(each, measure)) <= 1e-9 for each in witnesses for measure in _LEAST_SPAN
    )
    living = table[~context.model.mdp.is_terminal]
    results.is_constant = np.ptp(table) == 0 or (
        np.ptp(living) <= 1e-12 * np.abs(living).max() and not table[context.model.mdp.is_terminal].any()
    )


def _folds(context: EvalContext, episode: np.ndarray, refits: int) -> list[np.ndarray]:
    """Masks of the steps that are held out in turn."""
    if context.n_fitted and (unseen := episode >= context.n_fitted).any() and not unseen.all():
        return [unseen]
    distinct, unit = np.unique(episode, return_inverse=True)
    if len(distinct) == 1:
        unit = np.arange(len(episode)) * _FOLDS // len(episode)
    fold = context.rng("folds").permutation(unit.max() + 1)[unit] % _FOLDS
    return [fold == each for each in np.unique(fold)[: refits or _FOLDS]]


def _tables_without(
    context: EvalContext, models: ChoiceModels, folds: list[np.ndarray], refits: int
) -> list[np.ndarray] | None:
    """For each fold, a reward that has not seen it. Empty if the run's own has seen none; None if there is no such."""
    assert context.demos
    episode = models.steps.view.episode
    if not context.n_fitted or episode[folds[0]].min() >= context.n_fitted:
        return []
    if not refits or np.ptp(episode) == 0:
        return None
    with progress_bar("Fitting without held-out episodes", None):
        rewards = [refit(context, context.demos[np.unique(episode[~fold])]) for fold in folds]
    return [models.table(each) for each in rewards if each] if all(rewards) else None


def _luck(differences: np.ndarray, episode: np.ndarray) -> float:
    """Three standard errors of their mean, by episode. Of a few episodes, ten stretches stand in."""
    unit = np.unique(episode, return_inverse=True)[1]
    if unit.max() < 4:
        unit = np.arange(len(unit)) * min(10, len(unit)) // len(unit)
    sums = np.bincount(unit, differences - differences.mean())
    return float(3 * np.sqrt(sums @ sums * len(sums) / max(len(sums) - 1, 1)) / len(differences))
