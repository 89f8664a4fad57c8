"""Recorder: a wrapper that stores the episodes of the user's own loop."""

import gymnasium as gym

from irlkit.data.demos import Demos
from irlkit.data.episode import Info
from irlkit.data.schema import Schema
from irlkit.data.store import Writer
from irlkit.envs.task import as_task
from irlkit.envs.wrappers import ApiCheck, StepResult, action_mask, with_masks
from irlkit.files import PathLike
from irlkit.rollout import EpisodeBuilder


class Recorder(ApiCheck):
    """Stores every episode that is played through it. One cut short by `reset`, `close` or an error is marked partial.

    For a vector environment, wrap each of its environments, with the same path and `append=True`.
    """

    def __init__(
        self, env: gym.Env, path: PathLike, *, expert: str = "", append: bool = False, force: bool = False
    ) -> None:
        task = as_task(env)
        super().__init__(with_masks(env))
        self._schema = Schema(env.observation_space, env.action_space, task.to_json())
        self._writer = Writer(path, self._schema, append=append, force=force)
        self._expert = expert
        self._episode: EpisodeBuilder | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[object, Info]:
        self._store(partial=True)
        observation, info = super().reset(seed=seed, options=options)
        # With options, the seed alone no longer reproduces the episode.
        self._episode = EpisodeBuilder(
            self.observation_space, self.action_space, observation, None if options else seed, strict=True
        )
        return observation, info

    def step(self, action: object) -> StepResult:
        if self._episode is None:
            raise gym.error.ResetNeeded("Call reset() before step(), and again after each episode.")
        try:
            self._episode.act(action, mask=action_mask(self.env))
            observation, reward, terminated, truncated, info = super().step(action)
            self._episode.observe(observation, reward, info)
        except BaseException:
            self._store(partial=True)  # The whole steps before this one.
            raise
        if terminated or truncated:
            self._store(terminated, truncated)
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        with self.env, self._writer:
            self._store(partial=True)

    def _store(self, terminated: bool = False, truncated: bool = False, *, partial: bool = False) -> None:
        builder, self._episode = self._episode, None
        if builder is not None and len(builder):
            episode = builder.finish(terminated, truncated, partial=partial, expert=self._expert)
            self._writer.add(Demos.from_episodes([episode], self._schema))
