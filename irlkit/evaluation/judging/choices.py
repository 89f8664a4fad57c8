"""How likely a reward makes the held-out choices, in a model.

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
import torch
from scipy.special import log_softmax

from irlkit.algorithms.tabular.placing import states_in
from irlkit.errors import IrlkitError
from irlkit.evaluation.controls import constants, untrained
from irlkit.evaluation.judging.case import Case
from irlkit.evaluation.judging.cloning import clone_of
from irlkit.evaluation.judging.dossier import Dossier, Standing
from irlkit.evaluation.judging.refits import refit
from irlkit.models.encoder import as_tensors
from irlkit.models.neural_policy import NeuralPolicy
from irlkit.models.reward import Reward
from irlkit.models.state_index import has_destination
from irlkit.progress import progress_bar
from irlkit.solvers.planning import backward_induction, policy_iteration
from irlkit.solvers.routes import RoutePolicy, network_of, successors
from irlkit.solvers.tabulating import table_of

_FOLDS = 4
_SHARPNESS = np.append(0, np.geomspace(1e-2, 1e4, 43))
_SMALL_MODEL = 20_000
_LEAST_SPAN = {"log_likelihood": 1e-12, "agreement": 0.2}

Predictor = Callable[[np.ndarray], np.ndarray]
"""From a mask of the training steps to probabilities, a row for each situation."""


@dataclass(frozen=True, eq=False)
class Scores:
    """For each held-out step."""

    log_likelihood: np.ndarray
    agreement: np.ndarray


class Situations:
    """Where choices were made: a state and, where it matters, a time or a destination."""

    def __init__(self, case: Case) -> None:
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
            counts, habits = self.counts(training), np.log(self.by_frequency(training) + ~self.available)
            options = (
                self._softened(sharpness * each + habit, counts)
                for each, sharpness, habit in product(gaps, _SHARPNESS, (0, habits))
            )
            return max(options, key=lambda chances: np.sum(counts * np.log(chances + ~self.available)))

        return predict

    def by_frequency(self, training: np.ndarray) -> np.ndarray:
        """Chance: each action as often as the expert takes it, wherever that is."""
        odds = self.available * (self.counts(training).sum(0) + 0.5)
        return odds / odds.sum(1, keepdims=True)

    def by_counting(self, training: np.ndarray) -> np.ndarray:
        """Cloning: what the expert did just here, smoothed towards chance as far as leaving one out suggests."""
        counts, prior = self.counts(training), self.by_frequency(training)
        totals, taken = counts.sum(1, keepdims=True), counts > 0

        def left_out(imagined: float) -> float:
            return counts[taken] @ np.log(
                ((counts - 1 + imagined * prior) / (totals - 1 + imagined + (totals == 0)))[taken]
            )

        imagined = max(np.geomspace(0.03, 1e4, 12), key=left_out)
        return (counts + imagined * prior) / (totals + imagined)

    def by_network(self, training: np.ndarray) -> np.ndarray:
        """Cloning on a grid, where few cells are visited twice."""
        clone = clone_of(self.steps.view[training], self._case)
        assert isinstance(clone, NeuralPolicy)
        with torch.no_grad():
            features = clone.network.encoder(as_tensors(self._model.index.observations(self._state)))
            logits = clone.network.outputs(features)[""].double().numpy()
        return self._softened(logits, self.counts(training))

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
            return states_in(self._model.index, view, view.observations, "/1")
        last = np.searchsorted(view.episode, view.episode, "right") - 1
        return self._following[steps.state[last], steps.done[last]]


def check_choices(case: Case, dossier: Dossier, refits: int) -> None:
    assert case.reward
    assert case.model
    places = Situations(case)
    episode, table = places.steps.view.episode, places.table(case.reward)
    folds = _folds(case, episode, refits)
    tested = np.logical_or.reduce(folds)
    tables = _tables_without(case, places, folds, refits)
    dossier.is_in_sample = tables is None
    tables = tables or [table] * len(folds)

    def scores(*predictors: Predictor) -> Scores:
        chances = np.zeros((len(episode), places.available.shape[1]))
        for number, fold in enumerate(folds):
            chances[fold] = predictors[number % len(predictors)](~fold)[places.of_step[fold]]
        chances, taken = chances[tested], (np.arange(tested.sum()), places.steps.action[tested])
        likeliest = chances >= chances.max(1, keepdims=True) * (1 - 1e-9)
        return Scores(np.log(chances[taken]), likeliest[taken] / likeliest.sum(1))

    def of_tables(each: list[np.ndarray]) -> Scores:
        return scores(*map(places.acting_on, each[:1] if each[0] is each[-1] else each))

    def likelihood(each: Scores) -> float:
        return float(each.log_likelihood.mean())

    rng, count = (
        case.rng("controls"),
        19 if case.model.mdp.available.size <= _SMALL_MODEL and not case.is_routing else 3,
    )
    with progress_bar("Planning for the controls", None):
        ours, negated = of_tables(tables), of_tables([-table])
        constant = max((of_tables([places.table(each)]) for each in constants(case.reward)), key=likelihood)
        drawn = [untrained(case.reward, rng, case.features, places.steps.view) for _ in range(count)]
        controls = sorted((of_tables([places.table(each)]) for each in drawn), key=likelihood)
    uses_network = case.model.index.grid is not None and places.steps.view.demos.has_actions
    cloning, chance = (
        scores(places.by_network if uses_network else places.by_counting),
        scores(places.by_frequency),
    )

    columns = {
        "value": ours,
        "constant": constant,
        "untrained": controls[count // 2],
        "cloning": cloning,
        "chance": chance,
    }
    which = "the episodes that it was fitted to" if dossier.is_in_sample else "held-out episodes"
    meaning = f"Of each choice in {which}, if the expert acts on the reward. Chance goes by each action's frequency."
    dossier.add("log-likelihood", meaning, **{name: likelihood(each) for name, each in columns.items()})
    meaning = f"The share of choices in {which} that are the reward's best."
    dossier.add(
        "action agreement", meaning, **{name: each.agreement.mean() for name, each in columns.items()}
    )

    # With a few weights, many a random draw is as good as the best.
    share = 0.5 if case.features and len(case.features) <= 4 else 0.9

    def gain(each: Scores, measure: str) -> tuple[float, float]:
        """Over chance, and how much of that could be luck."""
        leads = getattr(each, measure) - getattr(chance, measure)
        return float(leads.mean()), _two_standard_errors(leads, episode[tested])

    def standing(measure: str) -> Standing:
        """All that can be asked is the best that anything here achieves."""
        gains = np.array([gain(each, measure)[0] for each in (ours, negated, constant, cloning, *controls)])
        span = max(*gains[:4], _LEAST_SPAN[measure])
        score, opposite, fixed, _, *others = gains / span
        noise = gain(ours, measure)[1] / span
        return Standing(
            "predicts the expert's choices", score, opposite, fixed, np.array(others), noise, share
        )

    # Likelihood sees a rare action that agreement cannot. Agreement forgives a few surprises that likelihood does not.
    dossier.by_demos = max(
        map(standing, _LEAST_SPAN), key=lambda each: max(each.score, each.negated) - each.noise
    )
    witnesses = [cloning] if dossier.is_in_sample else [cloning, ours, negated, constant]
    dossier.demos_look_random = all(
        np.subtract(*gain(each, measure)) <= 1e-9 for each in witnesses for measure in _LEAST_SPAN
    )
    living = table[~case.model.mdp.is_terminal]
    dossier.is_constant = np.ptp(table) == 0 or (
        np.ptp(living) <= 1e-12 * np.abs(living).max() and not table[case.model.mdp.is_terminal].any()
    )


def _folds(case: Case, episode: np.ndarray, refits: int) -> list[np.ndarray]:
    """Masks of the steps that are held out in turn."""
    if case.seen and (unseen := episode >= case.seen).any() and not unseen.all():
        return [unseen]
    distinct, unit = np.unique(episode, return_inverse=True)
    if len(distinct) == 1:
        unit = np.arange(len(episode)) * _FOLDS // len(episode)
    fold = case.rng("folds").permutation(unit.max() + 1)[unit] % _FOLDS
    return [fold == each for each in np.unique(fold)[: refits or _FOLDS]]


def _tables_without(
    case: Case, places: Situations, folds: list[np.ndarray], refits: int
) -> list[np.ndarray] | None:
    """For each fold, a reward that has not seen it. Empty if the run's own has seen none; None if there is no such."""
    assert case.demos
    episode = places.steps.view.episode
    if not case.seen or episode[folds[0]].min() >= case.seen:
        return []
    if not refits or np.ptp(episode) == 0:
        return None
    with progress_bar("Fitting without held-out episodes", None):
        rewards = [refit(case, case.demos[np.unique(episode[~fold])]) for fold in folds]
    return [places.table(each) for each in rewards if each] if all(rewards) else None


def _two_standard_errors(differences: np.ndarray, episode: np.ndarray) -> float:
    """Of their mean. Steps of one episode are not independent; of a few episodes, ten stretches stand in."""
    unit = np.unique(episode, return_inverse=True)[1]
    if unit.max() < 4:
        unit = np.arange(len(unit)) * min(10, len(unit)) // len(unit)
    sums = np.bincount(unit, differences - differences.mean())
    return float(2 * np.sqrt(sums @ sums * len(sums) / max(len(sums) - 1, 1)) / len(differences))
