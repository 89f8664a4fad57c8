"""Whether a reward ranks the demonstrations above worse behaviour, and its returns beside the true ones."""

from dataclasses import dataclass

import numpy as np

from irlkit.data.batch import Batch
from irlkit.data.demos import Demos
from irlkit.data.spaces import scalar_count
from irlkit.evaluation.candidates import constants, untrained
from irlkit.evaluation.canonical import mean_rewards
from irlkit.evaluation.checks import CheckResults, CheckScore
from irlkit.evaluation.context import EvalContext
from irlkit.evaluation.rollouts import PERTURBED, RANDOM, Rollouts
from irlkit.models.encoder import has_images
from irlkit.models.examples import sample_of
from irlkit.models.reward import Reward, relabel

_UNTRAINED, _UNTRAINED_ON_IMAGES = 39, 9
_DRAWS = 8


class RankingTest:
    """Episodes of several kinds, in which the k-th of each kind is set against the k-th demonstration."""

    def __init__(self, context: EvalContext, rollouts: Rollouts, played: dict[str, Demos]) -> None:
        self._discount, self._horizons = context.discount, rollouts.horizons
        self.kinds = ({"shown": rollouts.demos} if rollouts.demos else {}) | played
        self._batches = {kind: _in_batches(demos) for kind, demos in self.kinds.items()}
        pooled = Demos.concatenate(list(played.values())).transitions()
        self.sample = sample_of(pooled, rng := context.rng("test"))
        self._draws = pooled[rng.integers(len(pooled), size=_DRAWS)].batch()
        self.lengths = {kind: np.minimum(demos.lengths, self._horizons) for kind, demos in self.kinds.items()}

    def totals(self, reward: Reward) -> "EpisodeReturns":
        # Sums of a shaped reward are only comparable once the shaping is taken out.
        level = mean_rewards(reward, self._draws.obs, self._draws).mean() if "s'" in reward.reads else None
        running, endings, paid = {}, {}, []
        for kind, demos in self.kinds.items():
            batches, ended = (
                self._batches[kind],
                demos.table["terminated"] & (demos.lengths <= self._horizons),
            )
            paid.append(np.concatenate([relabel(batch, reward, discount=0) for batch in batches]))
            shaping = (
                0
                if level is None
                else np.concatenate([self._shaping(reward, each, level) for each in batches])
            )
            running[kind], endings[kind] = self._running(demos, paid[-1] + shaping), np.zeros(len(demos))
            if ended.any():
                last = demos.transitions()[demos.step_offsets[1:][ended] - 1].next_obs
                # The value of ending is spread over the steps that the episode is spared.
                endings[kind][ended] = (
                    reward.on_ending(last) * (1 - self._discount) * (self._horizons - demos.lengths)[ended]
                )
        is_constant = np.ptp(np.concatenate(paid)) == 0 and not any(map(np.any, endings.values()))
        return EpisodeReturns(running, endings, self.lengths, bool(is_constant))

    def true_returns(self) -> np.ndarray | None:
        """Of the played episodes. None where the environment pays nothing to tell them apart."""
        played = [demos for kind, demos in self.kinds.items() if kind != "shown"]
        if not all(demos.table["has_rewards"].all() for demos in played):
            return None
        returns = np.concatenate([self._running(each, each.transitions().rewards)[:, -1] for each in played])
        return returns if np.ptp(returns) > 0 else None

    def _shaping(self, reward: Reward, steps: Batch, level: float) -> np.ndarray:
        before, after = (
            mean_rewards(reward, each, self._draws) - level for each in (steps.obs, steps.next_obs)
        )
        return self._discount * ~steps.terminated * after - before

    def _running(self, demos: Demos, paid: np.ndarray) -> np.ndarray:
        """(episodes, time): the sum so far."""
        steps, sums = demos.transitions(), np.zeros((len(demos), self._horizons.max()))
        counted = steps.time < self._horizons[steps.episode]
        sums[steps.episode[counted], steps.time[counted]] = paid[counted]
        return sums.cumsum(1)


@dataclass(frozen=True, eq=False)
class EpisodeReturns:
    running: dict[str, np.ndarray]
    endings: dict[str, np.ndarray]
    lengths: dict[str, np.ndarray]
    is_constant: bool

    def whole(self, kind: str) -> np.ndarray:
        return self.running[kind][:, -1] + self.endings[kind]

    @property
    def played(self) -> np.ndarray:
        return np.concatenate([self.whole(kind) for kind in self.running if kind != "shown"])

    def wins(self, kinds: list[str], equal_length: bool = False) -> float:
        """The share of pairs in which the demonstration earns more. A tie counts for half."""
        leads = []
        for kind in kinds:
            ours, theirs = self.whole("shown"), self.whole(kind)
            if equal_length:
                last = np.minimum(self.lengths["shown"], self.lengths[kind]) - 1
                ours, theirs = (self.running[each][np.arange(len(last)), last] for each in ("shown", kind))
            leads.append(_leads(ours, theirs))
        return float(1 + np.mean(leads)) / 2

    def step_wins(self, kinds: list[str]) -> float:
        """The same for single steps, each against the rival's at that time."""
        shown, leads = np.diff(self.running["shown"], prepend=0), []
        for kind in kinds:
            both = np.arange(shown.shape[1]) < np.minimum(self.lengths["shown"], self.lengths[kind])[:, None]
            leads.append(_leads(shown[both], np.diff(self.running[kind], prepend=0)[both]).mean())
        return float(1 + np.mean(leads)) / 2


def _in_batches(demos: Demos) -> list[Batch]:
    """Cut the steps into batches that are small enough for a network."""
    steps, size = demos.transitions(), max(1, 2**22 // max(64, scalar_count(demos.observation_space)))
    return [steps[start : start + size].batch() for start in range(0, len(steps), size)]


def _leads(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    return np.sign(ours - theirs) * ~np.isclose(ours, theirs, 1e-9, 0)


@dataclass(frozen=True, eq=False)
class ScoredRewards:
    ours: EpisodeReturns
    constants: list[EpisodeReturns]
    untrained: list[EpisodeReturns]

    @classmethod
    def of(cls, context: EvalContext, test: RankingTest) -> "ScoredRewards":
        assert context.reward
        count = _UNTRAINED_ON_IMAGES if has_images(context.reward.observation_space) else _UNTRAINED
        rng = context.rng("controls")
        drawn = (untrained(context.reward, rng, test.sample) for _ in range(count))
        fixed = constants(context.reward)
        return cls(test.totals(context.reward), list(map(test.totals, fixed)), list(map(test.totals, drawn)))


def check_ranking(test: RankingTest, scored: ScoredRewards, results: CheckResults, which: str) -> CheckScore:
    groups = {
        name: [kind for kind in kinds if kind in test.kinds]
        for name, kinds in (("perturbed", PERTURBED), ("random", RANDOM))
    }
    every = [kind for kinds in groups.values() for kind in kinds]
    constant = max(scored.constants, key=lambda each: each.wins(every))

    def add(check: str, meaning: str, kinds: list[str], equal_length: bool = False) -> np.ndarray:
        ours, fixed, *others = (
            each.wins(kinds, equal_length) for each in (scored.ours, constant, *scored.untrained)
        )
        results.add(check, meaning, ours, constant=fixed, untrained=np.median(others), chance=0.5)
        return np.array([ours, *others])

    for name, kinds in groups.items():
        if kinds:
            add(f"ranks above {name}", f"How often {which} earns more than a {name} one.", kinds)
    if any((test.lengths[kind] != test.lengths["shown"]).any() for kind in every):
        ours, *others = add(
            "ranks at equal length",
            "The same for both kinds, with each pair cut to its shorter episode.",
            every,
            True,
        )
        if ours >= 0.75 and ours > np.quantile(others, 0.9):
            results.findings.append(
                "It prefers the expert's steps even where the episodes are cut to one length."
            )
    # Many an untrained reward wins every pair of episodes by a rough trend. Single steps tell them apart.
    all_ = [scored.ours, *scored.untrained]
    by_step, by_episode = np.array([[each.step_wins(every), each.wins(every)] for each in all_]).T
    meaning = "The same for single steps, each against the rival's step at that time."
    results.add(
        "ranks step by step", meaning, by_step[0], constant=0.5, untrained=np.median(by_step[1:]), chance=0.5
    )
    score, merits = 2 * by_episode[0] - 1, by_step + by_episode - 1
    noise = 2 / np.sqrt(len(every) * len(test.lengths["shown"]))
    feat = "ranks the demonstrations above worse behaviour"
    return CheckScore(
        feat, score, -score, 2 * constant.wins(every) - 1, merits[1:], noise, finer=(merits[0], -merits[0])
    )


def check_correlation(truth: np.ndarray, scored: ScoredRewards, results: CheckResults) -> CheckScore:
    def correlation(totals: EpisodeReturns) -> float:
        returns = totals.played
        return (
            float(np.corrcoef(returns, truth)[0, 1])
            if np.ptp(returns) > 1e-9 * np.abs(returns).max()
            else 0.0
        )

    ours, constant = correlation(scored.ours), max(map(correlation, scored.constants))
    others = np.array([correlation(each) for each in scored.untrained])
    meaning = (
        f"With the true returns, over {len(truth)} episodes of mixed quality. "
        "An untrained reward's sign is luck, so its size is shown."
    )
    results.add(
        "return correlation", meaning, ours, constant=constant, untrained=np.median(np.abs(others)), chance=0
    )
    return CheckScore(
        "ranks episodes as the true reward does", ours, -ours, constant, others, 2 / np.sqrt(len(truth))
    )
