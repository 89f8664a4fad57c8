"""The experts that come with irlkit: a controller for a classic task, or a plan from a transition table."""

from typing import Any

import gymnasium as gym

from irlkit.envs.env_table import discount_of, has_table, read_table
from irlkit.envs.task import has_own_spaces
from irlkit.envs.worlds.base import ScriptedWorld
from irlkit.errors import IrlkitError
from irlkit.experts.controllers import CONTROLLERS
from irlkit.tabular.index import TabularIndex, has_destination
from irlkit.tabular.planning import policy_iteration
from irlkit.tabular.policy import TabularPolicy
from irlkit.tabular.routes import RoutePolicy, network_of, successors


def builtin_expert(env: gym.Env) -> Any:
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
