"""Recording from the user's own loop."""

from typing import Any, SupportsFloat

import gymnasium as gym

from irlkit.data.demos import Demos
from irlkit.data.schema import Schema
from irlkit.data.store import Writer
from irlkit.envs.task import Task
from irlkit.files import PathLike
from irlkit.rollout import EpisodeBuilder


class Recorder(gym.Wrapper):
    """Stores every episode that is played through it. One cut short by `reset` or `close` is marked partial.

    For a vector environment, wrap each of its environments, with the same path and `append=True`.
    """

    def __init__(
        self, env: gym.Env, path: PathLike, *, expert: str = "", append: bool = False, force: bool = False
    ) -> None:
        super().__init__(env)
        self._schema = Schema(env.observation_space, env.action_space, Task.of(env).to_json())
        self._writer = Writer(path, self._schema, append=append, force=force)
        self._expert = expert
        self._episode: EpisodeBuilder | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._store(partial=True)
        observation, info = self.env.reset(seed=seed, options=options)
        # With options, the seed alone no longer reproduces the episode.
        self._episode = EpisodeBuilder(
            self.observation_space, self.action_space, observation, None if options else seed
        )
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        # Taken away during the step, so that a crash drops the episode rather than storing half a step.
        episode, self._episode = self._episode, None
        if episode is None:
            raise gym.error.ResetNeeded("Call reset() before step(), and again after each episode.")
        episode.act(action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        episode.observe(observation, reward)
        self._episode = episode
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
