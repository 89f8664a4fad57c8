"""Several copies of an environment, stepped together in this process or in one process each."""

import multiprocessing
import os
import signal
import sys
import time
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from irlkit.envs.task import FALLBACK_TIME_LIMIT, Task, time_limit_of
from irlkit.errors import blaming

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
    with task.make() as env, blaming("the environment"):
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
