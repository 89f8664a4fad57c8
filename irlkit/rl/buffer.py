"""The replay buffer. It keeps raw steps and no sums, so that any reward can label them afresh."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from irlkit.data.availability import MASK, mask_width, with_mask
from irlkit.data.batch import Batch
from irlkit.data.frames import holds_frames
from irlkit.data.spaces import Leaves, leaves, scalar_count, shape_of, take
from irlkit.data.transitions import Transitions
from irlkit.models.reward import Reward, checked_rewards, relabel
from irlkit.stateful import State

_NONE = -1
_ROWS_AT_ONCE = 1024
_DEEPEST_STACK = 16


@dataclass(frozen=True, eq=False)
class NStep:
    """For each sampled step: value ≈ returns + discounts · value(the observation in `next_rows`)."""

    returns: np.ndarray
    discounts: np.ndarray
    next_rows: np.ndarray
    lengths: np.ndarray
    """How many rewards each return sums."""


@dataclass(frozen=True, eq=False)
class Sequences:
    """Runs of consecutive observations, for a network with a memory, and the steps among them to learn from."""

    obs_rows: np.ndarray
    """(sequences, time). Past an episode's end, the last row repeats."""
    sequence: np.ndarray
    """For each step to learn from, its first index into `obs_rows`."""
    time: np.ndarray
    """And its second."""

    @property
    def rows(self) -> np.ndarray:
        return self.obs_rows[self.sequence, self.time]


def bytes_per_row(space: Space) -> int:
    return sum(scalar_count(leaf) * np.dtype(leaf.dtype).itemsize for leaf in leaves(space).values())


class ReplayBuffer:
    """A row for each observation, linked to the next one's. Demonstrations lie first, and are never evicted."""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        capacity: int,
        demos: Transitions | None = None,
        reservoir: np.random.Generator | None = None,
    ) -> None:
        """It keeps the latest `capacity` rows or, given a `reservoir` to draw with, a uniform sample of all steps."""
        demos = None if demos is None else demos.with_known_outcome()
        demo_rows = np.union1d(*demos.observation_rows) if demos else np.zeros(0, int)
        self.protected, self.capacity, self._reservoir = len(demo_rows), capacity, reservoir
        self.size = size = self.protected + capacity
        # Untouched memory costs nothing.
        self._obs: dict[str, Any] = {
            path: _column(size, leaf) for path, leaf in leaves(observation_space).items()
        }
        self._actions = {
            path: np.zeros((size, *shape_of(leaf)), leaf.dtype) for path, leaf in leaves(action_space).items()
        }
        self._ruled_out = np.zeros((0, mask_width(action_space)), bool)
        """The opposite of each row's mask. It has no rows until the first mask comes."""
        self._rewards = np.zeros(size, np.float32)
        self._terminated = np.zeros(size, bool)
        self._next = np.full(size, _NONE)
        """_NONE in a row from which no step was taken, or none yet."""
        self._previous = np.zeros(size, int)
        """Holds only where that row still leads here."""
        self._latest: dict[int, int] = {}
        """The row of the latest observation of each episode in progress."""
        self._written = 0
        self.steps_added = 0
        if demos:
            self._add_demonstrations(demos, demo_rows)
        self.demo_rows = self.step_rows()

    @property
    def collected(self) -> int:
        """How many rows are the learner's own."""
        return min(self._written, self.capacity)

    @property
    def frame_bytes(self) -> int:
        return sum(column.nbytes for column in self._obs.values() if isinstance(column, SharedFrames))

    @property
    def has_masks(self) -> bool:
        return len(self._ruled_out) > 0

    def add(self, batch: Batch) -> np.ndarray:
        """Store a rollout, and return the rows that changed."""
        if self._reservoir:
            batch, rows, next_rows, is_new = self._place_in_reservoir(batch, self._reservoir)
        else:
            rows, next_rows, is_new = self._place_in_ring(batch)
        self._put(rows[is_new], take(batch.obs, is_new), rows[is_new])
        self._put(next_rows, batch.next_obs, rows)
        self._next[next_rows] = _NONE
        self._link(rows, next_rows, batch.actions, batch.rewards, batch.terminated)
        return np.union1d(rows, next_rows)

    def sample(self, count: int, rng: np.random.Generator, demo_share: float | None = None) -> Batch:
        return self.batch(self.sample_rows(count, rng, demo_share))

    def sample_rows(
        self, count: int, rng: np.random.Generator, demo_share: float | None = None
    ) -> np.ndarray:
        """Rows of steps, uniformly; or with that share of them demonstrated."""
        from_demos = 0 if demo_share is None else round(count * demo_share) if self.collected else count
        rows = np.full(count, _NONE)
        rows[:from_demos] = rng.choice(self.demo_rows, from_demos) if from_demos else ()
        missing = np.arange(from_demos, count)
        first = 0 if demo_share is None else self.protected
        while len(missing):
            rows[missing] = rng.integers(first, self.protected + self.collected, len(missing))
            missing = missing[self._next[rows[missing]] == _NONE]
        return rows

    def is_step(self, rows: np.ndarray) -> np.ndarray:
        return self._next[rows] != _NONE

    def step_rows(self) -> np.ndarray:
        return np.flatnonzero(self._next[: self.protected + self.collected] != _NONE)

    def terminations(self) -> tuple[np.ndarray, float]:
        """The rows of the steps that terminated, and their share of all steps."""
        rows = self.step_rows()
        return rows[self._terminated[rows]], float(self._terminated[rows].mean())

    def obs(self, rows: np.ndarray) -> Leaves:
        return with_mask(take(self._obs, rows), self.masks(rows) if self.has_masks else None)

    def masks(self, rows: np.ndarray) -> np.ndarray:
        return ~self._ruled_out[rows]

    def actions(self, rows: np.ndarray) -> Leaves:
        return take(self._actions, rows)

    def expert_actions(self, rows: np.ndarray) -> Leaves:
        """What the expert chose, whether or not it was carried out. It means nothing in the learner's own rows."""
        return take(self._expert_actions, np.minimum(rows, self.protected - 1))

    def batch(self, rows: np.ndarray) -> Batch:
        terminated = self._terminated[rows]
        return Batch(
            self.obs(rows),
            self.actions(rows),
            self.obs(self._next[rows]),
            self._rewards[rows],
            terminated,
            terminated,
        )

    def rewards(self, rows: np.ndarray, reward: Reward | None, discount: float) -> np.ndarray:
        """Return the rows' rewards: by `reward` as it is now, or else as they were stored."""
        if reward is None:
            return checked_rewards(self._rewards[rows], None)
        return relabel(self.batch(rows.ravel()), reward, discount).reshape(rows.shape)

    def windows(self, rows: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """(length, N): the rows of the steps from each of `rows` on, and which of them there are."""
        chain, present = np.empty((length + 1, len(rows)), int), np.ones((length, len(rows)), bool)
        chain[0] = rows
        for k in range(length):  # Past an episode's end it leads anywhere, and is cut below.
            chain[k + 1] = self._next[chain[k]]
        goes_on = (chain[2:] != _NONE) & ~self._terminated[chain[:-2]]
        np.logical_and.accumulate(goes_on, out=present[1:])
        return np.where(present, chain[:-1], chain[present.sum(0) - 1, np.arange(len(rows))]), present

    def sequences(self, rows: np.ndarray, burn_in: int, length: int, ahead: int) -> Sequences:
        """Up to `length` steps from each of `rows` on, and the observations up to `ahead` steps after the last.

        The steps before them are a burn-in (Kapturowski et al., 2019): they fill a memory's state from zero, and are
        not learned from. Nearer than that to an episode's start, the state is exactly the one that acted.
        """
        first, distance = self.earlier(rows, burn_in)
        window, present = self.windows(first, burn_in + length + ahead - 1)
        offsets = np.arange(len(window)) - distance[:, None]
        is_learned = present.T & (offsets >= 0) & (offsets < length)
        return Sequences(np.vstack([first, self._next[window]]).T, *np.nonzero(is_learned))

    def n_step(self, window: np.ndarray, present: np.ndarray, rewards: np.ndarray, discount: float) -> NStep:
        """Sum the discounted rewards. A time limit only shortens a window; a termination also ends the bootstrap."""
        lengths = present.sum(0)
        returns = discount ** np.arange(len(window)) @ (rewards * present)
        return NStep(
            returns, discount**lengths * ~self._terminated[window[-1]], self._next[window[-1]], lengths
        )

    def earlier(self, rows: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows that many steps back or, if that is sooner, at their episodes' start; and how far back they are."""
        distance = np.zeros(len(rows), int)
        for _ in range(most):
            before = self._previous[rows]
            linked = (self._next[before] == rows) & (before != rows)
            rows = np.where(linked, before, rows)
            distance += linked
        return rows, distance

    def state_dict(self) -> State:
        """Return the state, without pictures. They are too many to save, and are collected again after resuming."""
        if any(isinstance(column, SharedFrames) for column in self._obs.values()):
            return {}
        own = slice(self.protected, self.protected + self.collected)
        counts = {"written": self._written, "steps_added": self.steps_added, "protected": self.protected}
        masks = {"masks": ~self._ruled_out[own]} if self.has_masks else {}
        return counts | masks | {"columns": [column[own] for column in self._columns]}

    def load_state_dict(self, state: State) -> None:
        if not state:
            return
        self._written, self.steps_added = state["written"], state["steps_added"]
        own = slice(self.protected, self.protected + self.collected)
        for column, saved in zip(self._columns, state["columns"], strict=True):
            column[own] = saved
        self._put_masks(own, state.get("masks"))
        links = self._next[own]
        links[links != _NONE] += self.protected - state["protected"]
        self._previous[links[links != _NONE]] = self.protected + np.flatnonzero(links != _NONE)

    @property
    def _columns(self) -> list[np.ndarray]:
        return [*self._obs.values(), *self._actions.values(), self._rewards, self._terminated, self._next]

    def _place_in_ring(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each step's two rows, and whether its first is new. The oldest go first, so no step outlives its outcome."""
        latest: dict[int, int] = {}
        placed = []
        for episode in batch.episodes.tolist():
            row = latest.get(episode, self._latest.get(episode))
            is_new = row is None
            row = self._take_row() if row is None else row
            latest[episode] = self._take_row()
            placed.append((row, latest[episode], is_new))
        self._latest = latest
        self.steps_added += len(batch)
        rows, next_rows, is_new = np.array(placed).T
        return rows, next_rows, is_new.astype(bool)

    def _take_row(self) -> int:
        self._written += 1
        return self.protected + (self._written - 1) % self.capacity

    def _place_in_reservoir(
        self, batch: Batch, rng: np.random.Generator
    ) -> tuple[Batch, np.ndarray, np.ndarray, np.ndarray]:
        """A step has two rows of its own. Step number n takes one of the k places with probability k / (n + 1)."""
        size, numbers = self.capacity // 2, self.steps_added + np.arange(len(batch))
        places = np.where(numbers < size, numbers, rng.integers(numbers + 1))
        self.steps_added += len(batch)
        self._written = 2 * min(self.steps_added, size)
        rows = self.protected + 2 * places[places < size]
        return batch[places < size], rows, rows + 1, np.ones(len(rows), bool)

    def _put(self, rows: np.ndarray, obs: Leaves, earlier: np.ndarray) -> None:
        for path, column in self._obs.items():
            if isinstance(column, SharedFrames):
                column.put(rows, obs[path], earlier)
            else:
                column[rows] = obs[path]
        self._put_masks(rows, obs.get(MASK))

    def _put_masks(self, rows: np.ndarray | slice, masks: np.ndarray | None) -> None:
        if masks is not None:
            if not self.has_masks:
                self._ruled_out = np.zeros((self.size, masks.shape[1]), bool)
            self._ruled_out[rows] = ~masks

    def _link(
        self,
        rows: np.ndarray,
        next_rows: np.ndarray,
        actions: Leaves,
        rewards: np.ndarray,
        terminated: np.ndarray,
    ) -> None:
        self._next[rows] = next_rows
        self._previous[next_rows[next_rows != rows]] = rows[next_rows != rows]
        self._rewards[rows] = rewards
        self._terminated[rows] = terminated
        for path, column in self._actions.items():
            column[rows] = actions[path]

    def _add_demonstrations(self, demos: Transitions, source_rows: np.ndarray) -> None:
        for start in range(0, len(source_rows), _ROWS_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_AT_ONCE, len(source_rows)))
            self._put(rows, take(demos.demos.leaves("observations"), source_rows[rows]), rows - 1)
        rows, next_rows = (source_rows.searchsorted(each) for each in demos.observation_rows)
        self._put_masks(next_rows, demos.next_available)
        self._put_masks(rows, demos.available)
        self._link(rows, next_rows, demos.clipped_acts, demos.rewards, demos.terminated)
        self._expert_actions = {}
        for path, actions in demos.expert_acts.items():
            # Rows that hold no step get some action too, since 0 may not be one.
            self._expert_actions[path] = actions[:1].repeat(self.protected, 0)
            self._expert_actions[path][rows] = actions


class SharedFrames:
    """A column of pictures that holds each frame of a stack once. A frame is freed with the last row that has it."""

    def __init__(self, rows: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._shape, self._dtype = shape, dtype
        depth = shape[0] if len(shape) >= 3 and shape[0] <= _DEEPEST_STACK else 1
        self._frames = np.full((rows, depth), None, object)
        self._references: Counter[int] = Counter()

    def put(self, rows: np.ndarray, pictures: np.ndarray, earlier: np.ndarray) -> None:
        """`earlier` has the row of the observation before each one. Frames are shared only where they are equal."""
        depth = self._frames.shape[1]
        for row, picture, before in zip(rows.tolist(), pictures, earlier.tolist(), strict=True):
            shifted = [*self._frames[before, 1:], None]
            held: list[bytes] = []
            for frame, candidate in zip(picture.reshape(depth, -1), shifted, strict=True):
                content = frame.tobytes()
                held.append(next(each for each in (candidate, *held[-1:], content) if each == content))
            self._references.update(map(id, held))
            for key in [id(frame) for frame in self._frames[row] if frame is not None]:
                self._references[key] -= 1
                if not self._references[key]:
                    del self._references[key]
            self._frames[row] = held

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        content = bytearray().join(self._frames[rows].ravel())
        return np.frombuffer(content, self._dtype).reshape(len(rows), *self._shape)

    @property
    def nbytes(self) -> int:
        return len(self._references) * math.prod(self._shape) * self._dtype.itemsize // self._frames.shape[1]


def _column(rows: int, leaf: Space) -> np.ndarray | SharedFrames:
    shape, dtype = shape_of(leaf), np.dtype(leaf.dtype)
    return SharedFrames(rows, shape, dtype) if holds_frames(shape, dtype) else np.zeros((rows, *shape), dtype)
