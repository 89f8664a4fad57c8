"""Planners as experts, for where there is a model and no demonstrator."""

import os
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import gymnasium as gym

from irlkit.data.relabelling import recoded
from irlkit.data.schema import Schema
from irlkit.data.store import as_demos
from irlkit.envs.task import check_fits
from irlkit.errors import IrlkitError
from irlkit.models.policy import Policy
from irlkit.runs.rewards import reward_in
from irlkit.runs.run import load_run

PLANNERS = {"lqr": "lqr:Lqr", "ilqr": "lqr:Ilqr", "cem": "cem:Cem", "mcts": "mcts:Mcts"}


def open_planner(name: str, env: gym.Env, options: Mapping[str, Any], reward: Any, dynamics: Any) -> Policy:
    kind = resolve_name(f"irlkit.experts.planners.{PLANNERS[name]}")
    settings = kind.Options.checked({option.replace("-", "_"): value for option, value in options.items()})
    source = load_run(reward) if isinstance(reward, str | os.PathLike) else reward
    goal = reward_in(source, None, Schema(env.observation_space, env.action_space))
    if dynamics is None:
        return kind(env, goal, settings)
    if name != "cem":
        raise IrlkitError(f"Only cem plans on learned dynamics, so leave --dynamics out for {name}.")
    demos = as_demos(dynamics)
    check_fits(demos.schema, env, "the demonstrations of --dynamics")
    return kind(
        env,
        goal,
        settings,
        recoded(demos, env.observation_space, env.action_space) if demos.has_actions else demos,
    )
