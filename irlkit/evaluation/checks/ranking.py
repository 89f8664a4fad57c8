"""Does a reward rank the demonstrations above worse behaviour? Without a model, this stands in for the choices."""

from dataclasses import dataclass

import numpy as np

from irlkit.algorithms.offline import blocks
from irlkit.data.batch import Batch
from irlkit.data.demos import Demos
from irlkit.data.transitions import Transitions
from irlkit.evaluation.candidates import constants, untrained
from irlkit.evaluation.canonical import mean_rewards
from irlkit.evaluation.checks import Answer, CheckResults
from irlkit.evaluation.context import EvalContext
from irlkit.evaluation.rollouts import PERTURBED, RANDOM, Rollouts
from irlkit.models.encoder import has_images, sample_of
from irlkit.models.reward import Reward, relabel

EXPERT, TRIVIAL = "expert", "trivial"

_RANKS_WELL, _RANKS_BETTER = 0.8, 0.6
"""The shares of pairs that the demonstrations must win, for a yes and for partly."""
_UNTRAINED, _FEW_UNTRAINED, _DRAWS = 29, 9, 8


@dataclass(frozen=True, eq=False)
class Returns:
    """One reward's returns, for each kind of episode."""

    running: dict[str, np.ndarray]
    """(episodes, time): the sum so far."""
    endings: dict[str, np.ndarray]
    lengths: dict[str, np.ndarray]
    is_constant: bool

    def total(self, kind: str) -> np.ndarray:
        return self.running[kind][:, -1] + self.endings[kind]

    def wins(self, kinds: list[str], equal_length: bool = False) -> float:
        """Return the share of pairs in which the demonstration earns more. A tie counts for half."""
        leads = []
        for kind in kinds:
            expert, other = self.total(EXPERT), self.total(kind)
            if equal_length:
                last = np.minimum(self.lengths[EXPERT], self.lengths[kind]) - 1
                expert, other = (self.running[each][np.arange(len(last)), last] for each in (EXPERT, kind))
            leads.append(_leads(expert, other))
        return float(1 + np.mean(leads)) / 2

    def step_wins(self, kinds: list[str]) -> float:
        """Return the same share for single steps, each against the baseline's step at that time."""
        expert, leads = np.diff(self.running[EXPERT], prepend=0), []
        for kind in kinds:
            both = np.arange(expert.shape[1]) < np.minimum(self.lengths[EXPERT], self.lengths[kind])[:, None]
            leads.append(_leads(expert[both], np.diff(self.running[kind], prepend=0)[both]).mean())
        return float(1 + np.mean(leads)) / 2


def _leads(expert: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.sign(expert - other) * ~np.isclose(expert, other, 1e-9, 0)


class RankingTest:
    """Episodes of several kinds, in which the k-th of each kind is set against the k-th demonstration."""

    def __init__(self, context: EvalContext, rollouts: Rollouts, baselines: dict[str, Demos]) -> None:
        self._discount, self._horizons, self.baselines = context.discount, rollouts.horizons, baselines
        self._kinds = ({EXPERT: rollouts.demos} if rollouts.demos else {}) | baselines
        self._batches = {kind: _in_batches(demos.transitions()) for kind, demos in self._kinds.items()}
        self._lengths = {
            kind: np.minimum(demos.lengths, self._horizons) for kind, demos in self._kinds.items()
        }
        pooled, rng = Demos.concatenate(list(baselines.values())).transitions(), context.rng("ranking")
        self.sample, self._draws = sample_of(pooled, rng), pooled.sample(_DRAWS, rng)

    @property
    def episodes_end(self) -> bool:
        return any(demos.table["terminated"].any() for demos in self._kinds.values())

    def returns(self, reward: Reward) -> Returns:
        running, endings, extremes = {}, {}, []
        for kind, demos in self._kinds.items():
            rewards = np.concatenate([relabel(batch, reward, discount=0) for batch in self._batches[kind]])
            extremes += [rewards.min(), rewards.max()]
            # Sums of a shaped reward are only comparable once the shaping is taken out.
            if "s'" in reward.reads:
                rewards += np.concatenate([self._shaping(reward, batch) for batch in self._batches[kind]])
            running[kind], endings[kind] = self._running(demos, rewards), np.zeros(len(demos))
            if (ended := demos.table["terminated"] & (demos.lengths <= self._horizons)).any():
                last = demos.transitions()[demos.step_offsets[1:][ended] - 1]
                values = reward.ending_values(last.next_obs, self._discount, last.obs)
                # The value of ending is spread over the steps that the episode is spared.
                spared = (self._horizons - demos.lengths)[ended]
                endings[kind][ended] = values * (1 - self._discount) * spared
        is_constant = np.ptp(extremes) == 0 and not any(map(np.any, endings.values()))
        return Returns(running, endings, self._lengths, bool(is_constant))

    def true_returns(self) -> np.ndarray | None:
        """Return the baselines' true returns, or None if they are unknown or all equal."""
        if not all(demos.table["has_rewards"].all() for demos in self.baselines.values()):
            return None
        returns = np.concatenate(
            [self._running(each, each.transitions().rewards)[:, -1] for each in self.baselines.values()]
        )
        return returns if np.ptp(returns) > 0 else None

    def _shaping(self, reward: Reward, batch: Batch) -> np.ndarray:
        level = mean_rewards(reward, self._draws.obs, self._draws).mean()
        m, next_m = (mean_rewards(reward, obs, self._draws) - level for obs in (batch.obs, batch.next_obs))
        return self._discount * ~batch.terminated * next_m - m

    def _running(self, demos: Demos, rewards: np.ndarray) -> np.ndarray:
        steps, sums = demos.transitions(), np.zeros((len(demos), self._horizons.max()))
        counted = steps.time < self._horizons[steps.episode]
        sums[steps.episode[counted], steps.time[counted]] = rewards[counted]
        return sums.cumsum(1)


def _in_batches(steps: Transitions) -> list[Batch]:
    return [steps[rows].batch() for rows in blocks(steps)]


def check_ranking(context: EvalContext, results: CheckResults, test: RankingTest, truth: bool) -> Answer:
    reward = context.reward
    assert reward
    rng = context.rng("controls")
    count = _FEW_UNTRAINED if context.choices or has_images(reward.observation_space) else _UNTRAINED
    own, fixed = test.returns(reward), [test.returns(each) for each in constants(reward)]
    controls = [test.returns(untrained(reward, rng, test.sample)) for _ in range(count)]
    if truth and (true_returns := test.true_returns()) is not None:
        _check_correlation(results, test, true_returns, own, fixed, controls)
    if context.demos is None:
        return Answer.unchecked("There are no demonstrations. Give some with --demos.")

    groups = {"perturbed": list(PERTURBED), "random": list(RANDOM), TRIVIAL: [TRIVIAL]}
    groups = {name: kinds for name, kinds in groups.items() if kinds[0] in test.baselines}
    every = [kind for kinds in groups.values() for kind in kinds]
    constant = max(fixed, key=lambda each: each.wins(every))

    def add(check: str, meaning: str, shares: list[float]) -> None:
        results.add(
            check, meaning, shares[0], constant=shares[1], untrained=np.median(shares[2:]), chance=0.5
        )

    rewards = [own, constant, *controls]
    which = (
        "a held-out episode" if context.n_fitted < len(context.demos) else "an episode that it was fitted to"
    )
    for name, kinds in groups.items():
        add(
            f"ranks above {name}",
            f"How often {which} earns more than a {name} one.",
            [each.wins(kinds) for each in rewards],
        )
    at_equal_length = [each.wins(every, equal_length=True) for each in rewards]
    if test.episodes_end:
        add(
            "ranks at equal length",
            "The same for all kinds, with each pair cut to its shorter episode.",
            at_equal_length,
        )
    by_step, by_episode = np.array([[each.step_wins(every), each.wins(every)] for each in rewards]).T
    add(
        "ranks step by step",
        "The same for single steps, each against the worse episode's step at that time.",
        list(by_step),
    )

    wins = by_episode[0]
    evidence = f"By it, {which} earns more than worse behaviour in {wins:.0%} of pairs."
    # Many an untrained reward wins every pair of episodes by a rough trend. Single steps tell them apart.
    score, _, *untrained_scores = by_step + by_episode - 1
    threshold = np.quantile(untrained_scores, 0.9)
    is_more_than_length = at_equal_length[0] >= 0.75 and at_equal_length[0] > np.quantile(
        at_equal_length[2:], 0.9
    )
    if (
        test.episodes_end
        and wins > _RANKS_BETTER
        and by_episode[1] >= max(_RANKS_BETTER, wins - 0.1)
        and not is_more_than_length
    ):
        evidence += " A constant reward does as well, and at equal lengths this one does no better than untrained ones."
        return Answer("partly", evidence, "length")
    if own.is_constant:
        return Answer("no", "It is constant, so it prefers nothing.")
    if wins <= 1 - _RANKS_WELL and -score > threshold:
        return Answer("no", f"{evidence} Its negative ranks them correctly.", "backwards")
    if TRIVIAL in groups and (over_trivial := own.wins([TRIVIAL])) < 0.5:
        return Answer(
            "no", f"{evidence} But it prefers a trivial policy to the expert in {1 - over_trivial:.0%}."
        )
    equals = np.count_nonzero(np.array(untrained_scores) >= score)
    evidence += f" It beats {count - equals} of {count} untrained rewards at that."
    if wins >= _RANKS_WELL and score > np.median(untrained_scores):
        return Answer("yes" if score > threshold else "partly", evidence)
    return Answer("partly" if wins > _RANKS_BETTER and not equals else "no", evidence)


def _check_correlation(
    results: CheckResults,
    test: RankingTest,
    truth: np.ndarray,
    own: Returns,
    fixed: list[Returns],
    controls: list[Returns],
) -> None:
    def correlation(returns: Returns) -> float:
        totals = np.concatenate([returns.total(kind) for kind in test.baselines])
        return (
            float(np.corrcoef(totals, truth)[0, 1]) if np.ptp(totals) > 1e-9 * np.abs(totals).max() else 0.0
        )

    meaning = (
        f"With the true returns, over {len(truth)} episodes of mixed quality. "
        "An untrained reward's sign is arbitrary, so its size is shown."
    )
    beside = {
        "constant": max(map(correlation, fixed)),
        "untrained": np.median([abs(correlation(each)) for each in controls]),
    }
    results.add("return correlation", meaning, correlation(own), **beside, chance=0)
