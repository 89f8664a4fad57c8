"""Several copies of an environment, stepped together in this process or in one process each."""

import multiprocessing
import os
import signal
import sys
import time
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from irlkit.data.batch import Batch
from irlkit.data.spaces import Leaves, flatten, unflatten
from irlkit.envs.task import FALLBACK_TIME_LIMIT, Task, time_limit_of
from irlkit.errors import Diverged, IrlkitError, user_code_errors
from irlkit.rl.base import Setup
from irlkit.stateful import Resumable

TIMED_STEPS = 3
_WORTH_A_PROCESS = 1e-3
"""Seconds a step. Passing a step through a pipe takes about a tenth of this."""


def open_vector(task: Task, count: int, processes: bool) -> VectorEnv:
    """Nothing resets by itself: Gymnasium's default would slip a false step in between two episodes."""
    makers = [partial(_make, task, os.getpid())] * count
    if processes:
        context = "fork" if sys.platform == "linux" else None
        return AsyncVectorEnv(makers, context=context, autoreset_mode=AutoresetMode.DISABLED)
    return SyncVectorEnv(makers, autoreset_mode=AutoresetMode.DISABLED)


def processes_pay(task: Task) -> bool:
    """Takes `TIMED_STEPS` steps. Only a forked process is sure to know the environments that this one does."""
    seconds = []
    with task.make() as env, user_code_errors("the environment"):
        for seed in range(TIMED_STEPS):
            env.reset(seed=seed)
            env.action_space.seed(seed)
            action, start = env.action_space.sample(), time.perf_counter()
            env.step(action)
            seconds.append(time.perf_counter() - start)
    is_a_worker = (
        multiprocessing.current_process().name != "MainProcess"
    )  # The other cores have their own jobs.
    can_fork = sys.platform == "linux" and len(os.sched_getaffinity(0)) > 1 and not is_a_worker
    return can_fork and min(seconds) > _WORTH_A_PROCESS


def _make(task: Task, parent: int) -> gym.Env:
    if os.getpid() != parent:  # Ctrl-C is the parent's to handle.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    env = _WithoutInfo(task.make())
    return env if time_limit_of(env) else gym.wrappers.TimeLimit(env, FALLBACK_TIME_LIMIT)


class _WithoutInfo(gym.Wrapper):
    """Merging the infos of a batch can take longer than its steps."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed)[0], {}

    def step(self, action: Any) -> Any:
        return *self.env.step(action)[:4], {}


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
            with user_code_errors("the environment"):
                first, _ = self._envs.reset(seed=self._rng.integers(2**31, size=self.count).tolist())
            self._observations = self._checked(first)
        return self._observations

    def step(self, actions: Leaves) -> Batch:
        if not all(np.isfinite(array).all() for array in actions.values()):
            raise Diverged("the policy's actions are not finite")
        before = self.observations
        # A copy, since some environments change their action in place.
        given = unflatten(self.action_space, {path: array.copy() for path, array in actions.items()})
        with user_code_errors("the environment"):
            seen, rewards, terminated, truncated, _ = self._envs.step(given)
        self._budget.used += self.count
        self._observations = after = self._checked(seen)
        self.starts = ended = terminated | truncated
        self._totals[0] += rewards
        self._totals[1] += 1
        if ended.any():
            self._finished += list(self._totals.T[ended])
            self._totals[:, ended] = 0
            with user_code_errors("the environment"):
                seen, _ = self._envs.reset(options={"reset_mask": ended})
            self._observations = self._checked(seen)
        return Batch(before, actions, after, rewards, terminated, ended)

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
