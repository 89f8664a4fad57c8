"""A Stable-Baselines3 zip as an expert."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Discrete, Space
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecTransposeImage

from irlkit.data.spaces import Leaves, flatten, leaves, unflatten
from irlkit.errors import IrlkitError, warn
from irlkit.experts.sb3_archive import Archive
from irlkit.experts.vecnormalize import Statistics, statistics_beside
from irlkit.files import PathLike
from irlkit.models.networks import seeded, threads_for
from irlkit.models.policy import Policy


def load_sb3_expert(path: Path, env: gym.Env, vecnormalize: PathLike | None, trust: bool) -> Policy:
    archive = Archive.read(path)
    if vecnormalize is None and (vecnormalize := statistics_beside(path)):
        warn(f"Using the observation statistics in {vecnormalize}. To do without, pass --vecnormalize none.")
    if vecnormalize is None and archive.used_vecnormalize:
        raise IrlkitError(
            f"{path} was trained under VecNormalize and would act badly without its statistics. Give them with "
            "--vecnormalize FILE; if only rewards were normalised, pass --vecnormalize none."
        )
    statistics = None if vecnormalize in (None, "none") else Statistics.read(Path(vecnormalize or ""))
    network = archive.policy(_as_sb3_sees(env.observation_space), _as_sb3_sees(env.action_space), trust)
    return SB3Expert(env, network, statistics)


class SB3Expert(Policy):
    def __init__(self, env: gym.Env, network: BasePolicy, statistics: Statistics | None) -> None:
        super().__init__(env.observation_space, env.action_space)
        self._network, self._statistics = network, statistics

    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        from_zero = {
            path: observations[path] - _start(leaf) for path, leaf in leaves(self.observation_space).items()
        }
        batch = unflatten(self.observation_space, from_zero)
        if self._statistics:
            batch = self._statistics.normalise(batch)
        with threads_for(heavy=False):
            if deterministic:
                actions, state = self._network.predict(batch, state, starts, deterministic=True)
            else:
                with seeded(int(self.rng.integers(2**31))):
                    actions, state = self._network.predict(batch, state, starts, deterministic=False)
        return flatten(self.action_space, actions + _start(self.action_space)), state


def _start(leaf: Space) -> Any:
    """SB3 counts discrete values from zero, wherever the space starts."""
    return getattr(leaf, "start", 0)


def _as_sb3_sees(space: Any) -> Any:
    if isinstance(space, Dict):
        return Dict([(key, _as_sb3_sees(part)) for key, part in space.items()])
    if is_image_space(space) and not is_image_space_channels_first(space):
        return VecTransposeImage.transpose_space(space)
    return Discrete(space.n) if isinstance(space, Discrete) else space
