"""Putting right the ends of episodes in a log that runs on from one episode into the next.

Such a log has one of these forms, which the observations tell apart, since they jump where the task was reset:

- The next row starts an episode. Nothing needs doing.
- Next-step autoreset: the row after an end holds the final observation, and its action was ignored.
- Same-step autoreset: the next observation of an episode's last row is already the next episode's first.
- Late flags, as CleanRL stores them: the flagged row is the first of the next episode.
- Repeated flags, as in D4RL's mazes: a flag stays set while the task goes on without a reset.
"""

from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box

from irlkit.data.columns import rows_of
from irlkit.data.demos import Demos
from irlkit.data.formats.options import Autoreset
from irlkit.data.frames import Column
from irlkit.data.spaces import leaves
from irlkit.errors import IrlkitError, warn

_SAMPLE = 200
_OF_THE_START = ("id", "has_seed", "seed")
_UNDO = "To take the rows as they are, add --autoreset none."


def with_true_ends(demos: Demos, autoreset: Autoreset | None) -> Demos:
    """Find the log's form, unless `autoreset` states it, and keep only the steps that were really taken."""
    table = demos.table
    # These episodes follow the one before them in the same log, which a flag ended.
    ended = table["terminated"] | table["truncated"]
    followers = 1 + np.flatnonzero(ended[:-1] & (table["name"][1:] == table["name"][:-1]))
    if autoreset == "next-step" and not followers.size:
        followers = 1 + np.flatnonzero(ended[:-1])
    if autoreset == "none" or not followers.size:
        return demos
    log = _Log(demos, followers)
    if autoreset == "next-step" or (autoreset is None and log.has_reset_steps()):
        return _without_reset_steps(demos, followers)
    if autoreset is None and (repeats := log.repeated_flags()).size:
        warn(f"The task went on after {len(repeats):,} end flag(s), so they start no episode. {_UNDO}")
        return _joined(demos, repeats)
    if log.starts_repeat_finals and (autoreset == "same-step" or log.has_reset_finals()):
        warn(
            f"Left out {np.count_nonzero(ended):,} final observation(s) that are the first of the next episode. {_UNDO}"
        )
        table = table.copy()
        table["has_final_observation"][ended] = False
        return _rebuilt(demos, table, demos.step_offsets[:-1], demos.observation_offsets[:-1])
    if autoreset == "late-flags" or (autoreset is None and log.has_late_flags()):
        if table["has_final_observation"].any():
            raise IrlkitError(
                "With next observations, --autoreset late-flags does not apply. Leave them out with --ignore."
            )
        warn(f"Each end flag stands on the first row of the next episode, so it was moved up a row. {_UNDO}")
        shift = np.isin(np.arange(len(demos)), followers).astype(int)
        table = table.copy()
        table["length"] += shift - np.append(shift[1:], 0)
        return _rebuilt(demos, table, demos.step_offsets[:-1] - shift, demos.observation_offsets[:-1] - shift)
    return demos


class _Log:
    """The evidence about where resets happened."""

    def __init__(self, demos: Demos, followers: np.ndarray) -> None:
        self.demos, self.followers = demos, followers
        self.is_discrete = not any(isinstance(leaf, Box) for leaf in leaves(demos.observation_space).values())
        self.sample = followers[:: 1 + len(followers) // _SAMPLE]
        self.starts = demos.observation_offsets[self.sample]
        self.has_finals = bool(demos.table["has_final_observation"][followers - 1].all())
        self.starts_repeat_finals = self.has_finals and np.array_equal(
            self._features(self.starts - 1), self._features(self.starts), equal_nan=True
        )
        # Ordinary steps lie away from the ends of their episodes.
        sizes = np.maximum(np.diff(demos.observation_offsets) - 3, 0)
        rng = np.random.default_rng(0)
        episodes = (
            rng.choice(len(demos), _SAMPLE, p=sizes / sizes.sum()) if sizes.sum() >= 8 else np.zeros(0, int)
        )
        rows = demos.observation_offsets[episodes] + 1 + rng.integers(sizes[episodes])
        self._scale, self._ordinary = np.ones(1), np.zeros(0)
        self.largest_step, self.is_smooth = np.inf, False
        if rows.size:
            steps = self._features(rows + 1) - self._features(rows)
            self._scale = np.sqrt(np.mean(steps**2, 0)) + 1e-3 * np.abs(steps).mean() + 1e-12
            self._ordinary = np.sort(self._distance(rows, rows + 1))
            self.largest_step = float(np.quantile(self._ordinary, 0.98))
            self.is_smooth = np.median(self._distance(rows, rng.permutation(rows))) > self.largest_step

    def has_reset_steps(self) -> bool:
        """Whether each follower's first step only resets the task."""
        demos, followers, table = self.demos, self.followers, self.demos.table
        is_flagged = (table["terminated"] | table["truncated"]) & (demos.lengths == 1)
        if is_flagged[followers].any() or (self.has_finals and not self.starts_repeat_finals):
            return False
        starts = self.starts[demos.lengths[self.sample] > 1]
        last_steps, first_steps = (starts - 1 - self.has_finals, starts), (starts, starts + 1)
        if not self.is_discrete and self._jumps(*last_steps, rather_than=first_steps):
            return False
        leaders = np.setdiff1d(np.arange(len(demos)), followers)
        if table["has_rewards"].all():
            rewards = demos.columns["rewards"][:]
            first_rewards = rewards[demos.step_offsets[:-1]]
            if first_rewards[followers].any():
                return False
            # Zeros that are this unlikely, and that a log's true first step lacks, are the resets' own.
            others = max(int(np.sum(rewards == 0)) - len(followers), 1) / len(rewards)
            if first_rewards[leaders].all() and others ** len(followers) < 1e-2:
                return True
        if self.is_discrete and starts.size > 2:
            true_starts = {
                row.tobytes() for row in self._features(demos.observation_offsets[leaders[:_SAMPLE]])
            }
            first, second = (
                [row.tobytes() in true_starts for row in self._features(starts + i)] for i in (0, 1)
            )
            if all(second) and np.mean(first) < 0.5:
                return True
        return self._jumps(*first_steps, rather_than=last_steps)

    def repeated_flags(self) -> np.ndarray:
        """Give the followers that go on from a terminal flag without a reset, if flags repeat at all."""
        demos, table = self.demos, self.demos.table
        followers = self.followers[~table["truncated"][self.followers - 1]]
        is_repeat = (demos.lengths[followers] == 1) & table["terminated"][followers]
        if self.is_discrete or not is_repeat.any():
            return followers[:0]
        starts = demos.observation_offsets[followers]
        if self.has_finals or self.is_smooth:
            goes_on = self._distance(starts - 1, starts) <= (0 if self.has_finals else 2 * self.largest_step)
            if self.has_finals and self.is_smooth:
                goes_on &= self._distance(starts - 2, starts - 1) <= 2 * self.largest_step
            return followers[goes_on & (goes_on[is_repeat].mean() > 0.5)]
        # Without evidence from the observations: true one-step episodes come with other short ones.
        lengths = demos.lengths[table["terminated"] & (demos.lengths > 1)]
        if is_repeat.sum() < 2 or not lengths.size or lengths.min() <= 4:
            return followers[:0]
        return followers if table["truncated"].any() else followers[is_repeat]

    def has_reset_finals(self) -> bool:
        if self.is_discrete:
            varies = any(np.ptp(column[:]) for column in self.demos.leaves("observations").values())
            return varies and int(self.demos.table["terminated"][self.followers - 1].sum()) > 2
        # Where resets are hardly larger than steps, many last steps that rank high still give them away.
        ranks = np.searchsorted(self._ordinary, self._distance(self.starts - 2, self.starts - 1)) / _SAMPLE
        is_significant = (ranks.mean() - 0.5) * np.sqrt(12 * len(ranks)) > 3
        return bool(is_significant) or self._jumps(self.starts - 2, self.starts - 1)

    def has_late_flags(self) -> bool:
        if (
            self.demos.table["has_final_observation"].any()
            or (self.demos.lengths[self.followers - 1] < 2).any()
        ):
            return False
        before = self.starts - 1
        return not (self.is_discrete or self._jumps(before, self.starts)) and self._jumps(
            before - 1, before, rather_than=(before, self.starts)
        )

    def _jumps(
        self,
        rows: np.ndarray,
        next_rows: np.ndarray,
        rather_than: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> bool:
        """Whether the observations typically move further between these rows than in any ordinary step."""
        if not rows.size:
            return False
        least = max(
            1.5 * self.largest_step, 2 * np.median(self._distance(*rather_than)) if rather_than else 0
        )
        return bool(np.median(self._distance(rows, next_rows)) > least)

    def _distance(self, rows: np.ndarray, next_rows: np.ndarray) -> np.ndarray:
        """Measure moves in ordinary steps."""
        return np.sqrt(np.mean(((self._features(next_rows) - self._features(rows)) / self._scale) ** 2, 1))

    def _features(self, rows: np.ndarray) -> np.ndarray:
        """Read up to about 256 numbers of each leaf. Pictures count only where there is nothing else."""
        columns = [column for column in self.demos.leaves("observations").values() if 0 not in column.shape]
        columns = [column for column in columns if isinstance(column, np.ndarray)] or columns
        return np.hstack([_thinned(column, rows) for column in columns] or [np.zeros((len(rows), 1))])


def _thinned(column: Column, rows: np.ndarray) -> np.ndarray:
    size = int(np.prod(column.shape[1:]))
    blocks = np.array_split(rows, 1 + len(rows) * size // 2**24)
    return np.vstack(
        [column[block].reshape(-1, size)[:, :: 1 + size // 256] for block in blocks], dtype=float
    )


def _without_reset_steps(demos: Demos, followers: np.ndarray) -> Demos:
    table = demos.table.copy()
    is_follower = np.isin(np.arange(len(demos)), followers)
    if (flagged := is_follower & (demos.lengths == 1) & (table["terminated"] | table["truncated"])).any():
        raise IrlkitError(
            f"Episode {flagged.argmax()} ends on its first row, which --autoreset next-step rules out."
        )
    warn(
        f"Took the row after each of {len(followers):,} end flag(s) for a vector environment's reset: it gives the "
        f"final observation, and is no step. {_UNDO}"
    )
    # An episode's observations run on into its follower's first, which is the final one that it lacked.
    table["has_final_observation"][followers - 1] = True
    table["length"] -= is_follower
    first_steps, first_obs = (
        demos.step_offsets[:-1] + is_follower,
        demos.observation_offsets[:-1] + is_follower,
    )
    return _rebuilt(demos, table, first_steps, first_obs)


def _rebuilt(demos: Demos, table: np.ndarray, first_steps: np.ndarray, first_obs: np.ndarray) -> Demos:
    kept = table["length"] > 0
    table = table[kept]
    steps = rows_of(first_steps[kept], table["length"])
    observations = rows_of(first_obs[kept], table["length"] + table["has_final_observation"])
    return replace(demos, table=table, columns=demos.rows(steps, observations))


def _joined(demos: Demos, followers: np.ndarray) -> Demos:
    """Join each of the followers to the episode before it."""
    firsts = np.setdiff1d(np.arange(len(demos)), followers)
    table = demos.table[np.append(firsts[1:], len(demos)) - 1]
    table["length"] = np.add.reduceat(demos.lengths, firsts)
    table["success"] = np.logical_or.reduceat(demos.table["success"], firsts)
    for name in _OF_THE_START:
        table[name] = demos.table[name][firsts]
    repeated = demos.observation_offsets[followers[demos.table["has_final_observation"][followers - 1]]] - 1
    observations = np.delete(np.arange(demos.observation_offsets[-1]), repeated)
    return replace(demos, table=table, columns=demos.rows(np.arange(demos.steps), observations))
