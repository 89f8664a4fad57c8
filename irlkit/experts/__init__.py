"""Experts of every kind, each turned into a Policy."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym

from irlkit.data.schema import Schema
from irlkit.envs.task import check_fits
from irlkit.envs.user_code import import_object
from irlkit.errors import IrlkitError
from irlkit.experts.builtin import builtin_expert
from irlkit.experts.callables import as_policy
from irlkit.files import PathLike
from irlkit.models.policy import Policy, RandomPolicy
from irlkit.runs.run import Run, load_run

ExpertLike = PathLike | Policy | Run | Callable[[Any], Any] | Any


@contextmanager
def open_expert(
    expert: ExpertLike,
    env: gym.Env,
    *,
    vecnormalize: PathLike | None = None,
    trust: bool = False,
    keys: Mapping[str, Any] | None = None,
    speed: float = 1.0,
) -> Iterator[Policy]:
    """The expert as a policy for `env`."""
    name = os.fspath(expert) if isinstance(expert, str | os.PathLike) else None
    is_zip = name is not None and name.lower().endswith(".zip")
    if vecnormalize is not None and not is_zip:
        raise IrlkitError("--vecnormalize goes with an SB3 .zip as the expert.")
    if keys is not None and name != "keyboard":
        raise IrlkitError("--keys goes with --expert keyboard.")
    if name == "keyboard":
        from irlkit.experts.keyboard import open_keyboard

        with open_keyboard(env, keys, speed) as keyboard:
            yield keyboard
    elif name and is_zip:
        from irlkit.experts.sb3 import load_sb3_expert

        yield load_sb3_expert(Path(name), env, vecnormalize, trust)
    else:
        source = expert if name is None else _named(name, env)
        policy = as_policy(source.policy if isinstance(source, Run) else source, env)
        check_fits(Schema(policy.observation_space, policy.action_space), env, "the expert")
        yield policy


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
        f"There is no expert {name!r}. Give builtin, random, keyboard, a run folder, an SB3 .zip, "
        "module:function or file.py:function."
    )
