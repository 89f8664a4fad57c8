"""An endless stream of steps from several environments, for learners that cannot wait for whole episodes."""

from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from irlkit.data.spaces import Leaves, flatten, unflatten
from irlkit.envs.vector import TIMED_STEPS, open_vector, processes_pay
from irlkit.errors import Diverged, IrlkitError, blaming
from irlkit.resumable import Resumable
from irlkit.solvers.base import Setup, Steps


class Sampler(Resumable):
    remembered = "_rng _processes_pay"

    def __init__(self, setup: Setup, count: int, processes: bool | None) -> None:
        self._task, self._budget, self._processes = setup.task, setup.budget, processes
        self.count = count if setup.task.instance is None else 1
        with setup.task.make() as env:
            self.observation_space, self.action_space = env.observation_space, env.action_space
        self._processes_pay: bool | None = None if self.count > 1 else False
        self._envs: Any = None
        self._rng = np.random.default_rng([setup.seed, *b"sampler"])
        self._observations: Leaves | None = None
        self.starts = np.ones(self.count, bool)
        """Which environments are at the start of an episode."""
        self._totals = np.zeros((2, self.count))
        self._finished: list[np.ndarray] = []

    def open(self) -> None:
        """The first time, this takes a few steps to time the environment."""
        # Timed even where the user has chosen, so that the choice changes no result.
        if self._processes_pay is None and self._budget.left >= TIMED_STEPS:
            self._processes_pay, self._budget.used = (
                processes_pay(self._task),
                self._budget.used + TIMED_STEPS,
            )
        if self._envs is None:
            processes = self._processes_pay if self._processes is None else self._processes
            self._envs = open_vector(self._task, self.count, bool(processes) and self.count > 1)

    @property
    def observations(self) -> Leaves:
        if self._observations is None:
            with blaming("the environment"):
                first, _ = self._envs.reset(seed=self._rng.integers(2**31, size=self.count).tolist())
            self._observations = self._checked(first)
        return self._observations

    def step(self, actions: Leaves) -> Steps:
        if not all(np.isfinite(array).all() for array in actions.values()):
            raise Diverged("the policy's actions are not finite")
        before = self.observations
        # A copy, since some environments change their action in place.
        given = unflatten(self.action_space, {path: array.copy() for path, array in actions.items()})
        with blaming("the environment"):
            seen, rewards, terminated, truncated, _ = self._envs.step(given)
        self._budget.used += self.count
        self._observations = after = self._checked(seen)
        self.starts = ended = terminated | truncated
        self._totals[0] += rewards
        self._totals[1] += 1
        if ended.any():
            self._finished += list(self._totals.T[ended])
            self._totals[:, ended] = 0
            with blaming("the environment"):
                seen, _ = self._envs.reset(options={"reset_mask": ended})
            self._observations = self._checked(seen)
        return Steps(before, actions, after, rewards, terminated, ended)

    def restart(self) -> None:
        self._observations, self.starts = None, np.ones(self.count, bool)
        self._totals[:] = 0

    def report(self) -> dict[str, float]:
        """On the episodes that ended since the last report. The true return is for people to read, and no more."""
        finished, self._finished = self._finished, []
        if not finished:
            return {"episodes": 0}
        mean_return, mean_length = np.mean(finished, 0).tolist()
        return {"episodes": len(finished), "return": mean_return, "length": mean_length}

    def close(self) -> None:
        if isinstance(
            self._envs, AsyncVectorEnv
        ):  # A worker that was interrupted in mid-step is not waited for.
            self._envs.close(timeout=1)
        elif self._envs is not None:
            self._envs.close()

    def _checked(self, batch: object) -> Leaves:
        observations = flatten(self.observation_space, batch)
        if not all(array.dtype.kind != "f" or np.isfinite(array).all() for array in observations.values()):
            raise IrlkitError(
                "The environment gave an observation that is not finite. Has its simulation blown up?"
            )
        return observations
