"""Collector: the one thing that steps environments during a fit, and counts their steps."""

import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Protocol

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from irlkit.data.availability import made_available
from irlkit.data.batch import Batch
from irlkit.data.episode import Episode, Info
from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, concatenate, take, unflatten
from irlkit.envs.task import FALLBACK_TIME_LIMIT, Task, longest_episode, time_limit_of
from irlkit.envs.vector import FirstCopy, VectorStream
from irlkit.envs.wrappers import StepResult, action_mask, with_masks
from irlkit.errors import Diverged, user_code_errors
from irlkit.models.policy import Policy
from irlkit.progress import is_main_process
from irlkit.rollout import run_episodes, run_in_waves
from irlkit.stateful import State, Stateful

_TIMED_STEPS = 3
_WORTH_A_PROCESS = 1e-3
"""Seconds a step. Passing a step through a pipe takes about a tenth of this."""
_EPISODES_AT_ONCE = 10


class Actor(Protocol):
    def act(self, obs: Leaves, starts: np.ndarray) -> tuple[Leaves, Leaves]:
        """The actions for a batch of observations, and extras to keep with them."""


class Collector(Stateful):
    """Collects rollouts and plays episodes, within a ceiling on environment steps."""

    transient = (
        "max_steps",
        "reserved",
        "num_envs",
        "horizon",
        "_processes",
        "_is_local",
        "_episodes",
        "_totals",
        "_finished",
    )

    def __init__(
        self,
        task: Task,
        max_steps: int,
        seed: int = 0,
        num_envs: int = 1,
        processes: bool | None = None,
        *,
        local: bool = False,
    ) -> None:
        """With `local`, the copies are always separate objects in this process, and `local_envs` gives them."""
        self.task, self.max_steps, self._processes = task, max_steps, processes
        self._is_local = local
        self.steps = 0
        self.reserved = 0
        """Steps that `collect` leaves for a last evaluation."""
        self._rng = np.random.default_rng([seed, *b"collector"])
        self._open = ExitStack()
        self.env = self._new_env()
        """One environment, whose steps are counted."""
        self._envs = [self.env]
        self.schema = Schema(self.env.observation_space, self.env.action_space, task.to_json())
        self.spaces = (self.env.observation_space, self.env.action_space)
        self.horizon = longest_episode(self.env)
        core = self.env.unwrapped
        self._users_stream = core.stream if isinstance(core, FirstCopy) else None
        self.num_envs = num_envs if task.instance is None else _copies_in(self.env)
        self._is_slow: bool | None = None
        self._episodes_begun = 0
        self._episodes: np.ndarray | None = None
        """The number of each copy's episode; None until the copies have been reset."""
        self._totals = np.zeros((self.num_envs, 2))
        self._finished: list[np.ndarray] = []

    @property
    def steps_left(self) -> int:
        return self.max_steps - self.steps

    @property
    def progress(self) -> float:
        """The share of the steps that is spent. Schedules follow this."""
        return self.steps / max(self.max_steps, 1)

    @property
    def exhausted(self) -> bool:
        return self.steps_left - self.reserved < self.num_envs

    @property
    def local_envs(self) -> list[gym.Env]:
        """The copies that `collect` steps, for a search to start from. It needs `local`."""
        assert isinstance(self._stream.envs, SyncVectorEnv)
        return self._stream.envs.envs

    def collect(self, actor: Actor, steps: int) -> Batch:
        """Collect about `steps` transitions from all the copies, in the order of time."""
        stream = self._stream
        end = min(self.steps + max(steps, self.num_envs), self.max_steps - self.reserved)
        if self._episodes is None:
            stream.reset(int(self._rng.integers(2**31)))
            self._episodes = np.zeros(self.num_envs, int)
        batches = []
        while self.steps + self.num_envs <= end:
            if new := int(stream.starts.sum()):
                self._episodes[stream.starts] = self._episodes_begun + np.arange(new)
                self._episodes_begun += new
                self._totals[stream.starts] = 0
            actions, extras = actor.act(stream.obs, stream.starts)
            if not all(np.isfinite(array).all() for array in actions.values()):
                raise Diverged("the policy's actions are not finite")
            batch, is_real = self._step(stream, actions)
            self._totals[:, 0] += batch.rewards
            self._totals[:, 1] += 1
            self._finished += list(self._totals[batch.dones])
            batch = replace(batch, extras=extras, episodes=self._episodes.copy())
            batches.append(batch if is_real.all() else batch[is_real])
        return Batch.concatenate(batches)

    def episode_metrics(self) -> dict[str, float]:
        """Summarise the episodes that ended since the last call. The true return is only for people to read."""
        finished, self._finished = self._finished, []
        if not finished:
            return {} if self._episodes is None else {"episodes": 0}
        mean_return, mean_length = np.mean(finished, 0).tolist()
        return {"episodes": len(finished), "return": mean_return, "length": mean_length}

    def evaluate(self, policy: Policy, seeds: Sequence[int], max_length: int) -> list[Episode]:
        """One episode from each seed, without exploration. It takes at most `cost(len(seeds), max_length)` steps."""
        self._lend_env()
        if self._users_stream:
            waves = (seeds[start : start + self.num_envs] for start in range(0, len(seeds), self.num_envs))
            return [each for wave in waves for each in self._vector_episodes(policy, wave, max_length)]
        while self.task.instance is None and len(self._envs) < min(len(seeds), _EPISODES_AT_ONCE):
            self._envs.append(self._new_env())
        return list(run_in_waves(self._envs, policy, seeds, step_limit=max_length))

    def cost(self, episodes: int, max_length: int) -> int:
        """The most steps that so many episodes can take. Copies of a vector environment step together."""
        together = _copies_in(self.env)
        return -(-episodes // together) * together * max_length

    def play(
        self, policy: Policy, seeds: Iterable[int], steps: int, deterministic: bool = True
    ) -> list[Episode]:
        """Episodes, one at a time, until the seeds or the steps run out. One cut short is kept only if it is alone."""
        self._lend_env()
        end = min(self.steps + steps, self.max_steps)
        episodes: list[Episode] = []
        for seed in seeds:
            limit = min((end - self.steps) // self.cost(1, 1), self.horizon)
            if limit < 1:
                break
            (episode,) = run_episodes(
                [self.env], policy, [seed], deterministic=deterministic, step_limit=limit
            )
            if not episodes or len(episode) < limit or episode.terminated or limit == self.horizon:
                episodes.append(episode)
        return episodes

    def counted(self, env: gym.Env) -> gym.Env:
        """The same environment, with its steps counted here."""
        return _Counted(env, self)

    def count(self, steps: int) -> None:
        self.steps += steps

    def restart(self) -> None:
        """Begin new episodes at the next `collect`."""
        self._episodes = None

    def load_state_dict(self, state: State) -> None:
        """Restore the state, adding the steps that were taken again to set the resumed fit up."""
        super().load_state_dict(state | {"steps": self.steps + state["steps"]})

    def close(self) -> None:
        self._open.close()

    def _new_env(self) -> gym.Env:
        return self.counted(self._open.enter_context(with_masks(self.task.make())))

    def _lend_env(self) -> None:
        """Drop the episode in progress if playing needs the same environment, as with the user's own object."""
        if self.task.instance is not None:
            self.restart()

    def _step(self, stream: VectorStream, actions: Leaves) -> tuple[Batch, np.ndarray]:
        batch, is_real = stream.step(actions)
        self.count(int(np.count_nonzero(is_real)))
        return batch, is_real

    def _vector_episodes(self, policy: Policy, seeds: Sequence[int], max_length: int) -> Iterator[Episode]:
        """The first episode of each of `len(seeds)` copies."""
        stream, state = self._stream, None
        batches: list[Batch] = []
        stream.reset(seeds[0])
        lengths = np.zeros(self.num_envs, int)
        running = np.arange(self.num_envs) < len(seeds)
        while running.any() and len(batches) < max_length:
            actions, state = policy.decide(stream.obs, state, stream.starts, True)
            batches.append(self._step(stream, actions)[0])
            lengths += running
            running = running & ~batches[-1].dones
        every = Batch.concatenate(batches)
        for copy, length in enumerate(lengths[: len(seeds)]):
            own = every[copy + self.num_envs * np.arange(length)]
            obs = concatenate([take(own.obs, [0]), own.next_obs])
            yield Episode(
                unflatten(self.schema.observation_space, obs),
                unflatten(self.schema.action_space, own.actions),
                own.rewards,
                terminated=bool(own.terminated[-1]),
                truncated=not own.terminated[-1],
            )

    @cached_property
    def _stream(self) -> VectorStream:
        if self._users_stream:
            return self._users_stream
        envs = (
            self._copies(processes=False)
            if self._is_local
            else self._native_vector() or self._copies(self._uses_processes())
        )
        # A worker that was interrupted in mid-step is not waited for.
        self._open.callback(
            partial(envs.close, timeout=1) if isinstance(envs, AsyncVectorEnv) else envs.close
        )
        return VectorStream(envs)

    def _native_vector(self) -> VectorEnv | None:
        """The task's own vector form, if it has one with the same spaces. It steps all copies in one call."""
        spec = self.env.spec
        if (
            self.task.instance is not None
            or not (spec and spec.vector_entry_point)
            or spec.additional_wrappers
            or hasattr(self.env.unwrapped, "action_masks")
        ):
            return None
        try:
            envs = gym.make_vec(
                spec.id, self.num_envs, "vector_entry_point", **spec.kwargs, max_episode_steps=self.horizon
            )
        except TypeError:  # It lacks one of the task's keyword arguments.
            return None
        if (envs.single_observation_space, envs.single_action_space) == self.spaces:
            return envs
        envs.close()
        return None

    def _uses_processes(self) -> bool:
        # Timed even where the user has chosen, so that the choice changes no result.
        if self._is_slow is None and 1 < self.num_envs <= self.steps_left - self.reserved - _TIMED_STEPS:
            self._is_slow = min(map(self._seconds_of_a_step, range(_TIMED_STEPS))) > _WORTH_A_PROCESS
        # Only a forked process is sure to know the environments that this one does. A sweep's cores are taken.
        can_fork = sys.platform == "linux" and len(os.sched_getaffinity(0)) > 1 and is_main_process()
        return bool(self._is_slow and can_fork) if self._processes is None else self._processes

    def _copies(self, processes: bool) -> VectorEnv:
        makers = [partial(_make_copy, self.task, os.getpid())] * self.num_envs
        if processes and self.num_envs > 1:
            context = "fork" if sys.platform == "linux" else None
            return AsyncVectorEnv(makers, context=context, autoreset_mode=AutoresetMode.DISABLED)
        return SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.DISABLED)

    def _seconds_of_a_step(self, seed: int) -> float:
        with user_code_errors("the environment"):
            self.env.reset(seed=seed)
            space, mask = self.env.action_space, action_mask(self.env)
            space.seed(seed)
            action = space.sample()
            if mask is not None:
                action = made_available(space, mask[None], {"": np.array([action])})[""][0]
            start = time.perf_counter()
            self.env.step(action)
        return time.perf_counter() - start


class _Counted(gym.Wrapper):
    def __init__(self, env: gym.Env, collector: Collector) -> None:
        super().__init__(env)
        self._count = partial(collector.count, _copies_in(env))

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        return self.env.spec

    def step(self, action: object) -> StepResult:
        self._count()
        return self.env.step(action)


class _WithoutInfo(gym.Wrapper):
    """Drops `info`, since merging the infos of a batch can take longer than its steps."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[object, Info]:
        return self.env.reset(seed=seed)[0], {}

    def step(self, action: object) -> StepResult:
        return *self.env.step(action)[:4], {}


def _copies_in(env: gym.Env) -> int:
    return env.unwrapped.stream.num_envs if isinstance(env.unwrapped, FirstCopy) else 1


def _make_copy(task: Task, parent: int) -> gym.Env:
    if os.getpid() != parent:  # Ctrl-C is the parent's to handle.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    env = _WithoutInfo(with_masks(task.make()))
    return env if time_limit_of(env) else gym.wrappers.TimeLimit(env, FALLBACK_TIME_LIMIT)
