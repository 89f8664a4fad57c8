"""The signs of where a log's resets lie, each measured by how likely it is to arise by chance."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from scipy.special import bdtrc

from irlkit.data.demos import Demos
from irlkit.data.formats.options import Autoreset
from irlkit.data.frames import Column
from irlkit.data.text import numbered_texts

FEW_STEPS = 8
"""Fewer ordinary steps do not show what is usual."""
_SAMPLE = 200
_WEAK = 1e-5
"""The least chance of one jump, or of a pattern in rewards or lengths, since a task may have its own cause."""
_RESET_ROW: dict[Autoreset, int] = {"same-step": 0, "next-step": 1, "late-flags": -1}
"""The row that holds a reset's observation, counted from the row after the end flag."""


class ResetEvidence:
    """Of demonstrations that were parted at their end flags. `followers` are the episodes that come after a flag."""

    def __init__(self, demos: Demos, followers: np.ndarray) -> None:
        self.demos, self.followers = demos, followers
        self._leaders = np.setdiff1d(np.arange(len(demos)), followers)
        self._sample = followers[:: 1 + len(followers) // _SAMPLE]
        self._ended = demos.table["terminated"] | demos.table["truncated"]
        self._rewards = (
            np.nan_to_num(demos.columns["rewards"][:])
            if "rewards" in demos.columns
            else np.zeros(demos.steps)
        )
        self.has_finals = bool(demos.table["has_final_observation"][followers - 1].all())
        self.starts_repeat_finals = self.has_finals and bool(self._repeats_final(self._sample).all())
        self.forms = [form for form in _RESET_ROW if self._allows(form)]

    def chance(self, form: Autoreset) -> float:
        """The chance of signs as strong as this log's, if its resets are not where the form has them."""
        zeros = self._chance_of_zeros() if form == "next-step" else 1.0
        circumstances = max(zeros, _WEAK) * max(self._chance_of_lengths(form), _WEAK)
        return self._chance_of_jumps(form) * self._chance_of_returns(form) * circumstances

    @cached_property
    def is_predictable(self) -> bool:
        """Whether steps are so regular that a reset to anywhere would show."""
        steps = self._ordinary_steps
        return bool(
            steps.size and np.median(self._model.errors(steps, np.roll(steps, 1))) > self._model.largest_error
        )

    def goes_on(self, followers: np.ndarray) -> np.ndarray:
        """Say for each episode whether it carries on from the one before, with no reset."""
        starts = self.demos.step_offsets[followers]
        is_ordinary = self._model.errors(starts - 1, starts) <= 2 * self._model.largest_error
        return is_ordinary & (not self.has_finals or self._repeats_final(followers))

    def _allows(self, form: Autoreset) -> bool:
        """Whether nothing rules the form out. A step that only resets earns no reward and ends nothing."""
        demos, followers = self.demos, self.followers
        if form == "late-flags":
            return not demos.table["has_final_observation"].any() and demos.lengths[self._leaders].min() > 1
        return form != "next-step" or not (
            (self.has_finals and not self.starts_repeat_finals)
            or (self._ended & (demos.lengths == 1))[followers].any()
            or self._rewards[demos.step_offsets[followers]].any()
        )

    def _chance_of_jumps(self, form: Autoreset) -> float:
        """At most flags, the form's reset is less predictable than ordinary steps, and stands out from the others."""
        if not self._ordinary_steps.size:
            return 1.0
        before, at, after = (self._model.errors(rows - 1, rows) for rows in map(self._reset_rows, (-1, 0, 1)))
        firsts = self.demos.step_offsets[self._leaders[:_SAMPLE]].clip(max=self.demos.steps - 2)
        first = np.median(self._model.errors(firsts, firsts + 1))
        # An episode's last step may be a jump too, as in a crash, and so may its first.
        errors, stands_out = {
            "late-flags": (before, before > 2 * at),
            "same-step": (at, 2 * at > np.maximum(before, after)),
            "next-step": (after, after > np.maximum(at / 2, 2 * first)),
        }[form]
        chances = np.sort(np.where(stands_out, self._model.chance_of(errors).clip(_WEAK), 1))
        half = len(chances) // 2
        return float(bdtrc(half, len(chances), chances[half]))

    def _chance_of_returns(self, form: Autoreset) -> float:
        """Each reset gives exactly an observation that a log begins with. A final one may occur nowhere else."""

        def obs_at(steps: np.ndarray) -> list[bytes]:
            return list(map(bytes, _observations(self.demos, steps)))

        starts = set(obs_at(self.demos.step_offsets[self._leaders[:_SAMPLE]]))
        # A plain log may rest at its start, or end there, so the plain form comes first.
        returning = (
            each for each in self.forms if starts.issuperset(obs_at(self._reset_rows(_RESET_ROW[each])))
        )
        if form != next(returning, None):
            return 1.0
        anywhere = np.unique(np.linspace(0, self.demos.steps - 1, _SAMPLE).astype(int))
        chance = np.mean([obs in starts for obs in obs_at(anywhere)])
        others = Counter(obs_at(np.setdiff1d(anywhere, self._reset_rows(0))))
        if form == "next-step" and others.keys().isdisjoint(obs_at(self._reset_rows(0))):
            singles = list(others.values()).count(1)
            chance *= (1 + singles) / (1 + others.total())  # Good and Turing's estimate of a new observation.
        return float(chance ** len(self._sample))

    def _chance_of_lengths(self, form: Autoreset) -> float:
        """Episodes meet one time limit, but for the form's shift. Or each log ends with the row that only resets."""
        lengths, truncated = self.demos.lengths, self.demos.table["truncated"]
        if form == "next-step" and len(self.followers) > 1 and (lengths[self.followers] == 1).all():
            return float(lengths[self._leaders].mean() ** -len(self.followers))
        at_limit = truncated if truncated.any() else self._ended
        first, later = (lengths[each[at_limit[each]]] for each in (self._leaders, self.followers))
        if not (first.size and later.size) or len({*first, *(later - _RESET_ROW[form])}) > 1:
            return 1.0
        return float(first[0]) ** -(len(later) + int(truncated.any()))

    def _chance_of_zeros(self) -> float:
        """The row after each flag has a reward of 0, as a reset has."""
        is_zero, count = self._rewards == 0, len(self.followers)
        next_zeros = is_zero[self._reset_rows(1)].mean()
        if is_zero[self.demos.step_offsets[self._leaders]].all() and not next_zeros:
            return 1.0  # It is the task's first step that earns nothing.
        return float(max(next_zeros, (is_zero.sum() - count + 0.03) / (len(is_zero) - count)) ** count)

    def _reset_rows(self, shift: int) -> np.ndarray:
        return np.clip(self.demos.step_offsets[self._sample] + shift, 1, self.demos.steps - 1)

    def _repeats_final(self, followers: np.ndarray) -> np.ndarray:
        starts = self.demos.observation_offsets[followers]
        columns = self.demos.leaves("observations").values()
        return np.asarray((_numbers(columns, starts - 1) == _numbers(columns, starts)).all(1))

    @cached_property
    def _ordinary_steps(self) -> np.ndarray:
        """Sample the steps that are no reset in any form, in a random order."""
        offsets = self.demos.step_offsets
        sizes = np.maximum(self.demos.lengths - 3, 0)
        if sizes.sum() < FEW_STEPS:
            return np.zeros(0, int)
        chosen = np.random.default_rng(0).choice(sizes.sum(), min(sizes.sum(), _SAMPLE), replace=False)
        episodes = np.searchsorted(np.cumsum(sizes), chosen, side="right")
        return np.asarray(offsets[episodes] + 1 + chosen - (np.cumsum(sizes) - sizes)[episodes])

    @cached_property
    def _model(self) -> "_StepModel":
        return _StepModel(self.demos, self._ordinary_steps)


class RepeatedFinals:
    """Which final observations are also the first of an episode, whatever the order of the episodes."""

    def __init__(self, demos: Demos, ended: np.ndarray) -> None:
        self.may_follow = np.ones(len(demos), bool)
        """For each episode, whether it may start at an observation that one ended in."""
        self.share = 0.0
        """The share of the flagged episodes whose final observation is the start of another."""
        self.chance = 1.0
        """The chance of so large a share, if final observations are like any others."""
        if not demos.table["has_final_observation"][ended].all():
            return

        def obs_at(rows: np.ndarray) -> list[bytes]:
            return list(map(bytes, _numbers(demos.leaves("observations").values(), rows)))

        def count_starts(rows: np.ndarray) -> int:
            """Count the observations that another episode than their own starts at."""
            episodes = np.searchsorted(offsets, rows, side="right") - 1
            return sum(
                counts[obs] > (obs == starts[i]) for obs, i in zip(obs_at(rows), episodes, strict=True)
            )

        offsets = demos.observation_offsets
        starts, final_rows = obs_at(offsets[:-1]), offsets[1:][ended] - 1
        counts, finals = Counter(starts), set(obs_at(final_rows))
        self.may_follow = np.array([obs in finals for obs in starts])
        repeats = count_starts(final_rows)
        self.share = repeats / len(final_rows)
        anywhere = np.linspace(0, offsets[-1] - 1, _SAMPLE).astype(int)
        if (inner := np.setdiff1d(anywhere, np.r_[offsets, offsets - 1])).size:
            usual = (1 + count_starts(inner)) / (1 + len(inner))
            if self.share >= (1 + usual) / 2:
                self.chance = float(bdtrc(repeats - 1, len(final_rows), usual))


class _StepModel:
    """A ridge regression of the change in the observation on the observation and the action."""

    def __init__(self, demos: Demos, steps: np.ndarray) -> None:
        self._demos = demos
        inputs = self._inputs(steps)
        changes = _observations(demos, steps + 1) - _observations(demos, steps)
        self._mean, self._std = inputs.mean(0), np.where(np.ptp(inputs, axis=0) > 0, inputs.std(0), np.inf)
        design = self._design(steps)
        solver = np.linalg.solve(design.T @ design + 0.01 * np.eye(design.shape[1]), design.T)
        self._weights = solver @ changes
        # Each step's residual is that of a fit without it, as a reset's is.
        residuals = (changes - design @ self._weights) / (1 - np.diag(design @ solver))[:, None]
        spread = _observations(demos, np.linspace(0, demos.steps - 1, _SAMPLE).astype(int)).std(0)
        self._scale = np.sqrt(np.mean(residuals**2, 0)) + 0.01 * spread + 1e-12
        self._errors = np.maximum(self._size(residuals), 0.1)
        self.largest_error = float(np.quantile(self._errors, 0.98, method="higher"))

    def errors(self, steps: np.ndarray, next_steps: np.ndarray) -> np.ndarray:
        """Measure how far the observations of `next_steps` lie from those that `steps` should lead to."""
        changes = _observations(self._demos, next_steps) - _observations(self._demos, steps)
        return self._size(changes - self._design(steps) @ self._weights)

    def chance_of(self, errors: np.ndarray) -> np.ndarray:
        """The chance that an ordinary step errs as much. Past the largest that was seen, it falls as a cube."""
        share = (1 + np.sum(self._errors >= errors[:, None], 1)) / (1 + len(self._errors))
        return np.where(errors > 0.1, share, 1) / np.maximum(errors / self._errors.max(), 1) ** 3

    def _inputs(self, steps: np.ndarray) -> np.ndarray:
        actions = _numbers(self._demos.leaves("actions").values(), steps)
        return np.hstack([_observations(self._demos, steps), actions])

    def _design(self, steps: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(steps)), (self._inputs(steps) - self._mean) / self._std])

    def _size(self, residuals: np.ndarray) -> np.ndarray:
        return np.sqrt(np.mean((residuals / self._scale) ** 2, 1))


def _observations(demos: Demos, steps: np.ndarray) -> np.ndarray:
    episodes = np.searchsorted(demos.step_offsets, steps, side="right") - 1
    rows = steps + demos.observation_offsets[episodes] - demos.step_offsets[episodes]
    return _numbers(demos.leaves("observations").values(), rows)


def _numbers(columns: Iterable[Column], rows: np.ndarray) -> np.ndarray:
    """Read up to a few hundred numbers of each row. Pictures count only where there is nothing else."""
    columns = [column for column in columns if 0 not in column.shape]
    columns = [numbered_texts(column[:])[0] if column.dtype == object else column for column in columns]
    parts = [np.zeros((len(rows), 0))]
    for column in [column for column in columns if isinstance(column, np.ndarray)] or columns:
        size = int(np.prod(column.shape[1:]))
        blocks = np.array_split(rows, 1 + len(rows) * size // 2**24)
        parts.append(np.vstack([column[block].reshape(-1, size)[:, :: 1 + size // 256] for block in blocks]))
    numbers = np.hstack(parts)
    return np.nan_to_num(numbers[:, :: 1 + numbers.shape[1] // 512]).clip(-1e100, 1e100)
