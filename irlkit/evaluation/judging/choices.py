"""How well a reward predicts held-out choices in a model, beside its controls."""

from dataclasses import dataclass

import numpy as np

from irlkit.evaluation.controls import constants, untrained
from irlkit.evaluation.judging.case import EvalContext
from irlkit.evaluation.judging.dossier import CheckResults, CheckScore
from irlkit.evaluation.judging.refits import refit
from irlkit.evaluation.judging.situations import Predictor, Situations
from irlkit.progress import progress_bar

_FOLDS = 4
_SMALL_MODEL = 20_000
_LEAST_SPAN = {"log_likelihood": 1e-12, "agreement": 0.2}


@dataclass(frozen=True, eq=False)
class Scores:
    """For each held-out step."""

    log_likelihood: np.ndarray
    agreement: np.ndarray


def check_choices(case: EvalContext, dossier: CheckResults, refits: int) -> None:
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
            chances[fold] = predictors[number % len(predictors)](~fold)[fold]
        chances, taken = chances[tested], (np.arange(tested.sum()), places.steps.action[tested])
        likeliest = chances >= chances.max(1, keepdims=True) * (1 - 1e-9)
        return Scores(np.log(chances[taken]), likeliest[taken] / likeliest.sum(1))

    def of_tables(each: list[np.ndarray]) -> Scores:
        return scores(*map(places.acting_on, each[:1] if each[0] is each[-1] else each))

    def likelihood(each: Scores) -> float:
        return float(each.log_likelihood.mean())

    rng, count = (
        case.rng("controls"),
        39 if case.model.mdp.available.size <= _SMALL_MODEL and not case.is_routing else 3,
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


def _folds(case: EvalContext, episode: np.ndarray, refits: int) -> list[np.ndarray]:
    """Masks of the steps that are held out in turn."""
    if case.seen and (unseen := episode >= case.seen).any() and not unseen.all():
        return [unseen]
    distinct, unit = np.unique(episode, return_inverse=True)
    if len(distinct) == 1:
        unit = np.arange(len(episode)) * _FOLDS // len(episode)
    fold = case.rng("folds").permutation(unit.max() + 1)[unit] % _FOLDS
    return [fold == each for each in np.unique(fold)[: refits or _FOLDS]]


def _tables_without(
    case: EvalContext, places: Situations, folds: list[np.ndarray], refits: int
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


def _luck(differences: np.ndarray, episode: np.ndarray) -> float:
    """Three standard errors of their mean, by episode. Of a few episodes, ten stretches stand in."""
    unit = np.unique(episode, return_inverse=True)[1]
    if unit.max() < 4:
        unit = np.arange(len(unit)) * min(10, len(unit)) // len(unit)
    sums = np.bincount(unit, differences - differences.mean())
    return float(3 * np.sqrt(sums @ sums * len(sums) / max(len(sums) - 1, 1)) / len(differences))
