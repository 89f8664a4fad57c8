"""Experts of every kind, each turned into a Policy."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.spaces import Box

from irlkit.data.schema import Schema
from irlkit.data.spaces import leaves, mismatch
from irlkit.envs.env_table import discount_of, has_table, read_table
from irlkit.envs.task import check_fits, has_own_spaces
from irlkit.envs.user_code import import_object
from irlkit.envs.worlds.base import ScriptedWorld
from irlkit.envs.wrappers import innermost_tap
from irlkit.errors import IrlkitError
from irlkit.experts.callables import Predictor, PrivilegedExpert, as_policy, check_bounds
from irlkit.experts.controllers import CONTROLLERS
from irlkit.experts.planners import make_planner
from irlkit.files import PathLike
from irlkit.keywords import EXPERTS, PLANNERS
from irlkit.models.policy import Policy, RandomPolicy
from irlkit.runs.run import Run, load_run
from irlkit.tabular.index import TabularIndex, has_destination
from irlkit.tabular.planning import policy_iteration
from irlkit.tabular.policy import TabularPolicy
from irlkit.tabular.routes import RoutePolicy, network_of, successors
from irlkit.training.algorithm import ExpertOptions

ExpertLike = PathLike | Policy | Run | Callable[[Any], Any] | Predictor


@contextmanager
def open_expert(env: gym.Env, options: ExpertOptions) -> Iterator[Policy]:
    """Open the expert that the options name, as a policy for `env`."""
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
        yield make_planner(name, env, options.planner or {}, options.reward, options.dynamics)
    elif name and is_zip:
        from irlkit.experts.sb3 import load_sb3_expert

        yield load_sb3_expert(Path(name), env, options)
    else:
        yield _policy_for(env, expert, name, options.ignore_bounds)


def _policy_for(env: gym.Env, expert: ExpertLike, name: str | None, ignore_bounds: bool) -> Policy:
    """Make a policy of the expert. The built-in one, and a run that fits only the bare environment, bypass wrappers."""
    tap = innermost_tap(env)
    if tap and name == "builtin":
        if env.action_space != tap.action_space:
            raise IrlkitError(
                "The built-in expert needs the environment's own actions, and a wrapper has changed them."
            )
        return PrivilegedExpert(as_policy(builtin_expert(tap.env), tap.env), env, tap)
    source = expert if name is None else _named(name, env)
    if isinstance(source, Run):
        source.manifest.warn_if_unfinished()
        source = source.require_policy()
    policy = as_policy(source, env)
    space, observed = policy.observation_space, env
    if tap and mismatch(space, env.observation_space) and not mismatch(space, tap.env.observation_space):
        policy, observed = PrivilegedExpert(policy, env, tap), tap.env
    check_fits(Schema(policy.observation_space, policy.action_space), env, "the expert")
    for kind, env_space in {"observation": observed.observation_space, "action": env.action_space}.items():
        own_space = getattr(source, f"{kind}_space", None)
        # A policy that was cloned from a table knows no bounds.
        if isinstance(own_space, gym.Space) and _has_bounds(own_space) and not ignore_bounds:
            check_bounds(kind, own_space, env_space, "The expert")
    return policy


def _has_bounds(space: gym.Space) -> bool:
    return any(isinstance(leaf, Box) and leaf.bounded_below.any() for leaf in leaves(space).values())


def _named(name: str, env: gym.Env) -> ExpertLike:
    if name == "builtin":
        return builtin_expert(env)
    if name == "random":
        return RandomPolicy(env.observation_space, env.action_space)
    if Path(name).is_dir():
        return load_run(name)
    if ":" in name:
        return import_object(name)
    raise IrlkitError(
        f"There is no expert {name!r}. Give {', '.join(EXPERTS)}, a run folder, "
        "an SB3 .zip, module:function or file.py:function."
    )


def builtin_expert(env: gym.Env) -> Policy | Callable[[Any], Any]:
    """A plan from the environment's transition table, or else its scripted controller."""
    core = env.unwrapped
    if has_table(env):
        mdp, reward = read_table(env)
        if has_destination(env.observation_space):
            return RoutePolicy(TabularIndex.of(mdp), network_of(successors(mdp), reward))
        plan = policy_iteration(mdp, reward, discount_of(env))
        return TabularPolicy(TabularIndex.of(mdp, env.observation_space), plan.policy)
    kinds = [kind.__name__ for kind in type(core).__mro__ if kind.__module__.startswith("gymnasium.envs")]
    controller = CONTROLLERS.get((kinds[0], type(core.action_space).__name__)) if kinds else None
    controller = core.controller if isinstance(core, ScriptedWorld) else controller
    if controller is None:
        raise IrlkitError(
            f"There is no built-in expert for {env.spec.id if env.spec else core}. There are ones for CartPole, "
            "Pendulum, MountainCar, Acrobot, LunarLander, irlkit's worlds and any environment with a transition table. "
            "Give your own with --expert file.py:function, or use a planner, an SB3 .zip or the keyboard."
        )
    if not has_own_spaces(env):
        raise IrlkitError(
            "The built-in expert needs the environment's own spaces, and a wrapper has changed them."
        )
    return controller
