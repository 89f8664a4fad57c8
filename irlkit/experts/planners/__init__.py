"""Planners as experts, for where there is a model and no demonstrator."""

import random
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from irlkit.data.availability import without_mask
from irlkit.data.demos import Demos
from irlkit.data.relabelling import recoded
from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, row_count
from irlkit.data.store import as_demos
from irlkit.envs.task import check_fits
from irlkit.errors import IrlkitError
from irlkit.files import PathLike
from irlkit.keywords import PLANNERS
from irlkit.models.policy import Policy
from irlkit.models.reward import Reward
from irlkit.options import BaseOptions
from irlkit.runs.rewards import reward_in
from irlkit.runs.run import Run, as_run


class Planner(Policy):
    """A policy that plans from the present state of the one environment that it was made for."""

    Options: ClassVar[type[BaseOptions]] = BaseOptions

    def __init__(self, env: gym.Env, reward: Reward | None) -> None:
        super().__init__(env.observation_space, env.action_space)
        self.reward = reward

    def seed(self, seed: int) -> None:
        # In place, since copies of the environment share it. The stream differs from that of `reset(seed)`.
        self.rng.bit_generator.state = np.random.default_rng([seed, *b"planner"]).bit_generator.state

    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        if row_count(observations) != 1:
            raise IrlkitError("A planner acts for one environment, and takes no batch.")
        with forked_global_rngs(int(self.rng.integers(2**32))):
            action, state = self._plan(without_mask(observations), None if starts[0] else state)
        space = self.action_space
        return {"": np.asarray(action, space.dtype).reshape(1, *space.shape or ())}, state

    @abstractmethod
    def _plan(self, obs: Leaves, warm_start: Any) -> tuple[Any, Any]:
        """Return the action, and the next step's warm start. That is None at an episode's first step."""


def make_planner(
    name: str,
    env: gym.Env,
    options: Mapping[str, Any],
    reward: Reward | Run | PathLike | None,
    dynamics: Demos | PathLike | None,
) -> Planner:
    """Build a planner by name. `reward` replaces the environment's, and `dynamics` its simulator."""
    planner = resolve_name(f"{__name__}.{PLANNERS[name]}")
    checked = planner.Options.checked({key.replace("-", "_"): value for key, value in options.items()})
    source = reward if reward is None or isinstance(reward, Reward) else as_run(reward)
    reward = reward_in(source, None, Schema(env.observation_space, env.action_space))
    if dynamics is None:
        return planner(env, reward, checked)
    if name != "cem":
        raise IrlkitError(f"Only cem plans on learned dynamics, so leave --dynamics out for {name}.")
    demos = as_demos(dynamics)
    check_fits(demos.schema, env, "the demonstrations of --dynamics")
    if demos.has_actions:
        demos = recoded(demos, env.observation_space, env.action_space)
    return planner(env, reward, checked, demos)


@contextmanager
def forked_global_rngs(seed: int) -> Iterator[None]:
    """Reseed the global generators, and restore them afterwards.

    An environment may draw on them, and its copies must neither use up nor foresee those draws.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
