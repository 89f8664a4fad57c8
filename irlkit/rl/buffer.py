"""Pictures in memory, with each frame of a stack held once."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from irlkit.data.batch import Batch
from irlkit.data.frames import holds_frames
from irlkit.data.spaces import Leaves, leaves, shape_of, take
from irlkit.data.transitions import Transitions
from irlkit.models.reward import Reward, checked_rewards, relabel
from irlkit.stateful import State

_DEEPEST_STACK = 16


class SharedFrames:
    """A column that is read like an array. Rows refer to their frames, which are freed with the last such row."""

    def __init__(self, rows: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._shape, self._dtype = shape, dtype
        depth = shape[0] if len(shape) >= 3 and shape[0] <= _DEEPEST_STACK else 1
        self._written = 0
        self._frames = np.full((rows, depth), None, object)

    def put(self, rows: np.ndarray, pictures: np.ndarray, earlier: np.ndarray) -> None:
        """`earlier` has the row of the observation before each one. Frames are shared only where they are equal."""
        depth = self._frames.shape[1]
        for row, picture, before in zip(rows.tolist(), pictures, earlier.tolist(), strict=True):
            shifted = [*self._frames[before, 1:], None]
            held: list[bytes] = []
            for frame, candidate in zip(picture.reshape(depth, -1), shifted, strict=True):
                content = frame.tobytes()
                held.append(next(each for each in (candidate, *held[-1:], content) if each == content))
            self._frames[row], self._written = held, max(self._written, row + 1)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        content = bytearray().join(self._frames[rows].ravel())
        return np.frombuffer(content, self._dtype).reshape(len(rows), *self._shape)

    @property
    def nbytes(self) -> int:
        held = self._frames[: self._written].ravel()
        return len(set(map(id, held))) * len(held[0]) if len(held) else 0


_NONE = -1
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class Targets:
    """For each sampled step: value ≈ returns + discounts · value(the observation in the row `ahead`)."""

    returns: np.ndarray
    discounts: np.ndarray
    ahead: np.ndarray
    steps: np.ndarray
    """How far ahead that is."""


class Replay:
    """A row for each observation, linked to the next one's. Demonstrations lie first, and are never evicted."""

    def __init__(
        self, observation_space: Space, action_space: Space, capacity: int, demos: Transitions | None = None
    ) -> None:
        demos = None if demos is None else demos.with_known_outcome()
        seen = np.union1d(*demos.observation_rows) if demos else np.zeros(0, int)
        self.protected = len(seen)
        self.size = size = self.protected + capacity
        self._observations: dict[str, Any] = {
            path: _column(size, leaf) for path, leaf in leaves(observation_space).items()
        }
        self._actions = {
            path: np.zeros((size, *shape_of(leaf)), leaf.dtype) for path, leaf in leaves(action_space).items()
        }
        self._rewards, self._terminated = np.zeros(size, np.float32), np.zeros(size, bool)
        self._next = np.full(size, _NONE)
        """_NONE in a row from which no step was taken, or none yet."""
        self._previous = np.zeros(size, int)
        """Holds only where that row still leads here."""
        self._written, self._pending = 0, np.zeros(0, int)
        self._own_rewards = np.zeros(size, bool)
        if demos:
            self._add_demonstrations(demos, seen)
        self.demonstrated = self.step_rows()

    @property
    def collected(self) -> int:
        """Rows of the learner's own."""
        return min(self._written, self.size - self.protected)

    @property
    def frame_bytes(self) -> int:
        return sum(
            column.nbytes for column in self._observations.values() if isinstance(column, SharedFrames)
        )

    def add(self, steps: Batch, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One step of each environment. Returns the steps' rows, and the rows that were written over."""
        rows, fresh = self._pending, []
        if len(rows) != len(starts):
            rows, starts = np.zeros(len(starts), int), np.ones(len(starts), bool)
        if starts.any():
            rows = rows.copy()
            rows[starts] = self._write(take(steps.obs, starts), rows[starts])
            fresh.append(rows[starts])
        self._pending = self._write(steps.next_obs, rows)
        self._link(rows, self._pending, steps.actions, steps.terminated)
        self._rewards[rows] = steps.rewards
        return rows, np.concatenate([*fresh, self._pending])

    def set_demonstrated_rewards(self, rewards: np.ndarray | float) -> None:
        """These then hold whatever reward labels the other steps."""
        self._rewards[self.demonstrated], self._own_rewards[self.demonstrated] = rewards, True

    def sample(self, count: int, rng: np.random.Generator, demo_share: float | None = None) -> np.ndarray:
        """Rows of steps, uniformly; or with that share of them demonstrated."""
        shown = 0 if demo_share is None else round(count * demo_share) if self.collected else count
        rows = np.full(count, _NONE)
        rows[:shown] = rng.choice(self.demonstrated, shown) if shown else ()
        missing, first = np.arange(shown, count), 0 if demo_share is None else self.protected
        while len(missing):
            rows[missing] = rng.integers(first, self.protected + self.collected, len(missing))
            missing = missing[self._next[rows[missing]] == _NONE]
        return rows

    def is_step(self, rows: np.ndarray) -> np.ndarray:
        return self._next[rows] != _NONE

    def step_rows(self) -> np.ndarray:
        return np.flatnonzero(self._next[: self.protected + self.collected] != _NONE)

    def observations(self, rows: np.ndarray) -> Leaves:
        return take(self._observations, rows)

    def actions(self, rows: np.ndarray) -> Leaves:
        return take(self._actions, rows)

    def expert_actions(self, rows: np.ndarray) -> Leaves:
        """What the expert chose, whether or not it was done. It means nothing in the learner's own rows."""
        return take(self._chosen, np.minimum(rows, self.protected - 1))

    def steps(self, rows: np.ndarray) -> Batch:
        following, terminated = self._next[rows], self._terminated[rows]
        seen, then = self.observations(rows), self.observations(following)
        return Batch(seen, self.actions(rows), then, self._rewards[rows], terminated, terminated)

    def windows(self, rows: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """(length, N): the rows of the steps from each of `rows` on, and which of them there are."""
        window, present = np.empty((length, len(rows)), int), np.ones((length, len(rows)), bool)
        window[0] = rows
        for k in range(1, length):
            following = self._next[last := window[k - 1]]
            present[k] = (self._next[following] != _NONE) & ~self._terminated[last]
            window[k] = np.where(present[k], following, last)
        return window, present

    def following(self, rows: np.ndarray) -> np.ndarray:
        return self._next[rows]

    def earlier(self, rows: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows that many steps back or, if that is sooner, at their episodes' start; and how far back they are."""
        distance = np.zeros(len(rows), int)
        for _ in range(most):
            before = self._previous[rows]
            linked = (self._next[before] == rows) & (before != rows)
            rows, distance = np.where(linked, before, rows), distance + linked
        return rows, distance

    def paid(self, rows: np.ndarray, reward: Reward | None, discount: float) -> np.ndarray:
        """Under the reward as it is now."""
        stored = self._rewards[rows]
        if reward is None:
            return checked_rewards(stored, None)
        labelled = relabel(self.steps(rows.ravel()), reward, discount).reshape(rows.shape)
        return np.where(self._own_rewards[rows], stored, labelled)

    def targets(self, window: np.ndarray, present: np.ndarray, paid: np.ndarray, discount: float) -> Targets:
        """A time limit only shortens the window; a termination also ends the bootstrap."""
        returns = discount ** np.arange(len(window)) @ (paid * present)
        discounts = discount ** present.sum(0) * ~self._terminated[window[-1]]
        return Targets(returns, discounts, self._next[window[-1]], present.sum(0))

    def state_dict(self) -> State:
        """Pictures are too many to save every few seconds, so a buffer of them fills again after resuming."""
        if any(isinstance(column, SharedFrames) for column in self._observations.values()):
            return {"written": 0, "columns": []}
        own = slice(self.protected, self.protected + self.collected)
        return {
            "written": self._written,
            "protected": self.protected,
            "columns": [column[own] for column in self._columns],
        }

    def load_state_dict(self, state: State) -> None:
        if state["columns"]:
            count = len(state["columns"][0])
            for column, saved in zip(self._columns, state["columns"], strict=True):
                column[self.protected : self.protected + count] = saved
            links = self._next[self.protected : self.protected + count]
            links[links != _NONE] += self.protected - state["protected"]
            self._written = state["written"]
            self._previous[links[links != _NONE]] = self.protected + np.flatnonzero(links != _NONE)

    @property
    def _columns(self) -> list[np.ndarray]:
        return [
            *self._observations.values(),
            *self._actions.values(),
            self._rewards,
            self._terminated,
            self._next,
        ]

    def _write(self, observations: Leaves, earlier: np.ndarray) -> np.ndarray:
        """Rows are overwritten oldest first, so a step never outlives the observation that it led to."""
        rows = self.protected + (self._written + np.arange(len(earlier))) % (self.size - self.protected)
        self._written += len(rows)
        self._put(rows, observations, earlier)
        self._next[rows] = _NONE
        return rows

    def _put(self, rows: np.ndarray, observations: Leaves, earlier: np.ndarray) -> None:
        for path, column in self._observations.items():
            if isinstance(column, SharedFrames):
                column.put(rows, observations[path], earlier)
            else:
                column[rows] = observations[path]

    def _link(self, rows: np.ndarray, following: np.ndarray, actions: Leaves, terminated: np.ndarray) -> None:
        self._next[rows], self._terminated[rows] = following, terminated
        self._previous[following[following != rows]] = rows[following != rows]
        for path, column in self._actions.items():
            column[rows] = actions[path]

    def _add_demonstrations(self, demos: Transitions, seen: np.ndarray) -> None:
        for start in range(0, len(seen), _ROWS_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_AT_ONCE, len(seen)))
            self._put(rows, take(demos.demos.leaves("observations"), seen[rows]), rows - 1)
        rows, following = (seen.searchsorted(each) for each in demos.observation_rows)
        self._link(rows, following, demos.clipped_acts, demos.terminated)
        self._rewards[rows] = demos.rewards
        self._chosen = {path: column[: self.protected].copy() for path, column in self._actions.items()}
        for path, chosen in demos.expert_acts.items():
            self._chosen[path][rows] = chosen


def _column(rows: int, leaf: Space) -> np.ndarray | SharedFrames:
    shape, dtype = shape_of(leaf), np.dtype(leaf.dtype)
    return SharedFrames(rows, shape, dtype) if holds_frames(shape, dtype) else np.zeros((rows, *shape), dtype)
