"""Experts of every kind, each turned into a Policy."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym

from irlkit.data.schema import Schema
from irlkit.data.spaces import mismatch
from irlkit.envs.partial import innermost_keeper
from irlkit.envs.task import check_fits
from irlkit.envs.user_code import import_object
from irlkit.errors import IrlkitError
from irlkit.experts.builtin import builtin_expert
from irlkit.experts.callables import as_policy
from irlkit.experts.planners import PLANNERS, open_planner
from irlkit.experts.privileged import Privileged
from irlkit.files import PathLike
from irlkit.models.policy import Policy, RandomPolicy
from irlkit.runs.run import Run, load_run
from irlkit.training.algorithm import ExpertOptions

ExpertLike = PathLike | Policy | Run | Callable[[Any], Any] | Any


@contextmanager
def open_expert(env: gym.Env, options: ExpertOptions) -> Iterator[Policy]:
    """The expert as a policy for `env`."""
    expert = options.expert
    name = os.fspath(expert) if isinstance(expert, str | os.PathLike) else None
    is_zip = name is not None and name.lower().endswith(".zip")
    if options.vecnormalize is not None and not is_zip:
        raise IrlkitError("--vecnormalize goes with an SB3 .zip as the expert.")
    if options.keys is not None and name != "keyboard":
        raise IrlkitError("--keys goes with --expert keyboard.")
    for flag in ("planner", "reward", "dynamics"):
        if getattr(options, flag) is not None and name not in PLANNERS:
            raise IrlkitError(f"--{flag} goes with a planner as the expert: {', '.join(PLANNERS)}.")
    if name == "keyboard":
        from irlkit.experts.keyboard import open_keyboard

        with open_keyboard(env, options.keys, options.speed) as keyboard:
            yield keyboard
    elif name in PLANNERS:
        yield open_planner(name, env, options.planner or {}, options.reward, options.dynamics)
    elif name and is_zip:
        from irlkit.experts.sb3 import load_sb3_expert

        yield load_sb3_expert(Path(name), env, options.vecnormalize, options.trust)
    else:
        yield _policy_for(env, expert, name)


def _policy_for(env: gym.Env, expert: ExpertLike, name: str | None) -> Policy:
    """The built-in expert sees under the task's wrappers. So does a run that was made for what is there."""
    keeper = innermost_keeper(env)
    if keeper and name == "builtin":
        if env.action_space != keeper.action_space:
            raise IrlkitError(
                "The built-in expert needs the environment's own actions, and a wrapper has changed them."
            )
        return Privileged(as_policy(builtin_expert(keeper.env), keeper.env), env, keeper)
    source = expert if name is None else _named(name, env)
    policy = as_policy(source.policy if isinstance(source, Run) else source, env)
    seen = policy.observation_space
    if keeper and mismatch(seen, env.observation_space) and not mismatch(seen, keeper.env.observation_space):
        policy = Privileged(policy, env, keeper)
    check_fits(Schema(policy.observation_space, policy.action_space), env, "the expert")
    return policy


def _named(name: str, env: gym.Env) -> Any:
    if name == "builtin":
        return builtin_expert(env)
    if name == "random":
        return RandomPolicy(env.observation_space, env.action_space)
    if Path(name).is_dir():
        return load_run(name)
    if ":" in name:
        return import_object(name)
    raise IrlkitError(
        f"There is no expert {name!r}. Give builtin, random, keyboard, lqr, ilqr, cem, mcts, a run folder, "
        "an SB3 .zip, module:function or file.py:function."
    )
