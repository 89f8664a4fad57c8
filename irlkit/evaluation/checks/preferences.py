"""Does a reward from comparisons predict held-out answers, and does optimising it beat the demonstrations?"""

import warnings
from dataclasses import dataclass, replace
from typing import TypeGuard

import numpy as np
from scipy.stats import binomtest

from irlkit.algorithms.bradley_terry import leads_by
from irlkit.algorithms.preferences import Options
from irlkit.api.fit import fit
from irlkit.data.comparisons import Comparisons, TableLike, random_pairs, read_comparisons
from irlkit.data.demos import Demos
from irlkit.errors import IrlkitError, IrlkitWarning
from irlkit.evaluation.checks import Answer, CheckResults
from irlkit.evaluation.checks.returns import check_return
from irlkit.evaluation.context import EvalContext, fitted_demos, in_spaces, without_task
from irlkit.evaluation.distances import coverage_sample
from irlkit.evaluation.returns import Evaluation
from irlkit.models.preference_reward import EnsembleReward, LinearPreferenceReward, PreferenceReward
from irlkit.progress import progress_bar
from irlkit.training.destination import reusable_options

FOLDS = 3
PREDICTS_WELL = 0.75
_UNTRAINED, _RESAMPLES, _FRESH_PAIRS = 9, 1000, 1000
_REFITTED_MEMBERS = 3
_FEWEST_PAIRS, _FEWEST_EPISODES = 5, 3
_GIVE_SOME = "Give answers about other episodes with --comparisons FILE."


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Answered pairs of episodes that a fit did not compare, and how much more return that fit gives to a than to b."""

    demos: Demos
    pairs: Comparisons
    leads: np.ndarray


def check_preferences(
    context: EvalContext,
    results: CheckResults,
    given: Demos | None,
    table: TableLike | None,
    refits: int | None,
    truth: bool,
) -> Answer:
    """Go by the given answers, else by refits without some episodes, else by the true reward on fresh episodes."""
    reward, run = context.reward, context.run
    assert run
    assert isinstance(reward, PreferenceReward)
    fitted, folds = fitted_demos(run, given, context.task), FOLDS if refits is None else refits
    answer = Answer.unchecked(_GIVE_SOME)
    if table is not None:
        if (demos := given or fitted) is None:
            raise IrlkitError(
                "The demonstrations that were compared were not found. Give their file with --demos."
            )
        held_out = _not_compared(context, reward, demos, fitted, read_comparisons(table, demos))
        answer = _answer(
            context,
            results,
            held_out,
            "held-out agreement",
            "pairs from episodes that the fit did not compare",
            truth,
        )
    elif fitted and reward.comparisons and folds:
        held_out = _by_refits(context, reward, fitted, folds)
        what = "pairs from episodes that were left out of a refit"
        answer = _answer(context, results, held_out, "held-out agreement", what, truth)
    if truth and context.task and (fresh := _by_true_reward(context, reward)):
        what = "pairs from fresh episodes, with answers scripted from the true reward"
        scripted = _answer(context, results, fresh, "agreement with the true reward", what, False)
        if scripted.is_checked and not answer.is_checked and table is None:
            return scripted
    return answer


def check_improvement(context: EvalContext, played: Evaluation, which: str) -> Answer:
    """The demonstrations may be poor, so it takes more than their return to get a yes."""
    answer = check_return(played)
    if not answer.is_checked or played.expert_return is None or played.unlike_horizons:
        return replace(answer, evidence=f"{which} {answer.evidence}")
    evidence = (
        f"{which} It returns {played.mean_return:.4g}, the best trivial policy {played.trivial_return:.4g}, and the "
        f"demonstrations {played.expert_return:.4g}"
    )
    demos = context.demos
    best = f" (the best of them {demos.returns.max():.4g})." if _has_rewards(demos) else "."
    lowest = (played.interval or (played.mean_return,))[0]
    if lowest > max(played.expert_return, played.trivial_return):
        return Answer("yes", evidence + best)
    return Answer("partly" if answer.result == "yes" else "no", evidence + best)


def _has_rewards(demos: Demos | None) -> TypeGuard[Demos]:
    return demos is not None and bool(demos.table["has_rewards"].all())


def _not_compared(
    context: EvalContext, reward: PreferenceReward, demos: Demos, fitted: Demos | None, pairs: Comparisons
) -> HeldOut:
    """Segments of one episode overlap and resemble each other, so an episode that the fit compared is left out."""
    is_new = np.ones(len(demos), bool)
    if fitted:
        ids = fitted.table["id"]
        if context.config["teacher"] is None and context.config["ranking"] != "noise" and reward.comparisons:
            ids = ids[reward.comparisons.episodes]
        is_new = ~np.isin(demos.table["id"], ids)
    pairs = pairs.among(np.flatnonzero(is_new))
    demos = in_spaces(demos, reward.observation_space, reward.action_space)
    return HeldOut(demos, pairs, leads_by(reward, demos, pairs) if pairs else np.zeros(0))


def _by_refits(context: EvalContext, reward: PreferenceReward, demos: Demos, count: int) -> HeldOut:
    """Hold out each of `count` groups of episodes in turn. A pair across two groups neither trains nor tests."""
    assert reward.comparisons
    options = reusable_options(Options, context.config)
    options["steps"] = 0
    if isinstance(reward, LinearPreferenceReward):
        leads_by(reward, demos, reward.comparisons[:1])  # This says so if the user's function is lacking.
        options["features"] = reward.features.named or reward.features.function
    elif isinstance(reward, EnsembleReward):
        options["reward_network"] = reward.ensemble.user_network
        options["ensemble"] = min(len(reward.ensemble.members), _REFITTED_MEMBERS)
    episodes = context.rng("folds").permutation(np.unique(reward.comparisons.episodes))
    tests, leads = [reward.comparisons[:0]], [np.zeros(0)]
    with progress_bar("Fitting without some episodes", count) as advance:
        for group in np.array_split(episodes, max(count, FOLDS))[:count]:
            test, training = (
                reward.comparisons.among(each) for each in (group, np.setdiff1d(episodes, group))
            )
            if test.is_decided.any() and training.is_decided.any():
                with warnings.catch_warnings(action="ignore", category=IrlkitWarning):
                    refitted = fit(
                        "preferences", without_task(demos), comparisons=training.to_frame(), **options
                    )
                assert refitted.reward
                tests.append(test)
                leads.append(leads_by(refitted.reward, demos, test))
            advance()
    return HeldOut(demos, Comparisons.concatenate(tests), np.concatenate(leads))


def _by_true_reward(context: EvalContext, reward: PreferenceReward) -> HeldOut | None:
    assert context.task
    demos = coverage_sample(context.task, context.policy, context.seed)
    pairs = random_pairs(demos, _FRESH_PAIRS, context.config["length"], context.rng("pairs"))
    if not (pairs and _has_rewards(demos)):
        return None
    pairs = replace(pairs, preferred=(1 + np.sign(pairs.leads(demos, lambda batch: batch.rewards))) / 2)
    return HeldOut(demos, pairs, leads_by(reward, demos, pairs))


def _answer(
    context: EvalContext, results: CheckResults, held_out: HeldOut, check: str, what: str, truth: bool
) -> Answer:
    assert isinstance(context.reward, PreferenceReward)
    demos, pairs, rng = held_out.demos, held_out.pairs, context.rng("controls")
    hits, episodes = pairs.agreement(held_out.leads), pairs.episodes[pairs.is_decided]
    if len(hits) < _FEWEST_PAIRS or len(np.unique(episodes)) < _FEWEST_EPISODES:
        return Answer.unchecked(f"There are too few decided {what}: {len(hits)}. {_GIVE_SOME}")
    low, high = _interval(hits, episodes, rng)
    longer_wins = pairs.agreement(pairs.lengths[:, 0] - pairs.lengths[:, 1]).mean()
    constant = max(longer_wins, 1 - longer_wins)
    controls = [context.reward.untrained(rng) for _ in range(1 if results.brief else _UNTRAINED)]
    untrained = np.median([pairs.agreement(leads_by(each, demos, pairs)).mean() for each in controls if each])
    meaning = f"The share of {len(hits):,} decided {what}, in which it prefers what the answer does."
    results.add(
        check, meaning, hits.mean(), low=low, high=high, constant=constant, untrained=untrained, chance=0.5
    )
    evidence = (
        f"It agrees with {hits.mean():.0%} of {len(hits):,} decided {what} (95% interval {low:.0%} to {high:.0%}). "
        f"Untrained rewards get {untrained:.0%}, and length alone {constant:.0%}."
    )
    if truth and _has_rewards(demos):
        logged = pairs.agreement(pairs.leads(demos, lambda batch: batch.rewards)).mean()
        results.add(
            "agreement of the logged reward", "The same for the rewards in the file.", logged, chance=0.5
        )
        evidence += f" The logged reward gets {logged:.0%}."
    if low > 0.5 and hits.mean() >= PREDICTS_WELL:
        return Answer("yes", evidence)
    if constant >= PREDICTS_WELL and constant > high:
        return Answer("no", evidence, "length")
    if low > 0.5:
        return Answer("partly", evidence)
    if high >= PREDICTS_WELL:
        return Answer.unchecked(f"There are too few pairs to decide. {evidence}")
    return Answer("no", evidence, "backwards" if high < 0.5 else None)


def _interval(hits: np.ndarray, episodes: np.ndarray, rng: np.random.Generator) -> tuple[float, float]:
    """Resample the episodes, since pairs that share one err together. It is no narrower than for independent pairs."""
    _, index = np.unique(episodes, return_inverse=True)
    means = []
    for _ in range(_RESAMPLES):
        a, b = rng.exponential(size=index.max() + 1)[index].T
        means.append(np.average(hits, weights=np.where(episodes[:, 0] == episodes[:, 1], a, a * b)))
    low, high = np.quantile(means, [0.025, 0.975])
    independent = binomtest(round(hits.sum()), len(hits)).proportion_ci(method="wilson")
    return min(low, independent.low), max(high, independent.high)
