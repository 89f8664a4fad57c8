"""Finding the model: the user's, the environment's, a discretised simulator's, or one estimated from the logs."""

import copy
import os
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import pandas as pd
from gymnasium.spaces import Discrete

from irlkit.algorithms.base import Problem
from irlkit.algorithms.tabular.options import ModelOptions
from irlkit.data.schema import Schema
from irlkit.data.spaces import Categories, discrete_values
from irlkit.envs.discretise import can_discretise, discretise_within
from irlkit.envs.env_table import DEFAULT_DISCOUNT, discount_of, has_table, read_table
from irlkit.envs.estimate import estimate_mdp
from irlkit.envs.grid import MAX_GRID_AXES, has_few_states
from irlkit.envs.mdp import TabularMDP
from irlkit.envs.mdp_sources import read_mdp
from irlkit.errors import IrlkitError, listing
from irlkit.models.state_index import state_space_of


@dataclass(frozen=True)
class Model:
    mdp: TabularMDP
    source: str
    discount: float = DEFAULT_DISCOUNT
    env_steps: int = 0
    coverage: dict[str, Any] = field(default_factory=dict)


def find_model(problem: Problem, options: ModelOptions, *, only_shape: bool = False) -> Model:
    """`only_shape` is for solvers that step the simulator, and need the states but not the dynamics."""
    from_logs = isinstance(options.mdp, str) and options.mdp == "logs"
    model = None
    if options.mdp is not None and not from_logs:
        model = Model(labelled(as_mdp(options.mdp, options.terminal), problem.demos.schema), "given")
    elif options.terminal:
        raise IrlkitError("--terminal goes with a model that is given as a file.")
    elif problem.task and not from_logs:
        with problem.task.make() as env:
            model = _of_environment(env, options, only_shape)
    model = model or _from_logs(problem, options)
    return model if options.discount is None else replace(model, discount=options.discount)


def as_mdp(source: Any, terminal: tuple[Any, ...] = ()) -> TabularMDP:
    if isinstance(source, str | os.PathLike | pd.DataFrame):
        return read_mdp(source, terminal)
    if isinstance(source, TabularMDP):
        if terminal:
            raise IrlkitError("Give the terminal states to the TabularMDP itself.")
        return source
    return TabularMDP(source, terminal=list(map(int, terminal)))


def labelled(mdp: TabularMDP, schema: Schema) -> TabularMDP:
    """A model without labels takes the demonstrations' text, in their order. Integers keep their values."""
    mdp = copy.copy(mdp)
    for name, space, count in (
        ("states", state_space_of(schema.observation_space), mdp.n_states),
        ("actions", schema.action_space, mdp.n_actions),
    ):
        if getattr(mdp, name) is not None or not isinstance(space, Discrete):
            continue
        if isinstance(space, Categories) and space.labels.dtype.kind == "U":
            if space.n != count:
                raise IrlkitError(
                    f"The model has {count} {name} and the demonstrations {space.n} ({listing(space.labels)}), so "
                    f"they cannot be matched. Name the model's with `{name}`."
                )
            setattr(mdp, name, space.labels)
        elif space.n == count and not isinstance(
            space, Categories
        ):  # They fill the model, from whatever start.
            setattr(mdp, name, discrete_values(space))
    return mdp


def _of_environment(env: gym.Env, options: ModelOptions, only_shape: bool) -> Model | None:
    discount = discount_of(env)
    if has_table(env):
        return Model(read_table(env)[0], "environment", discount)
    if only_shape or not can_discretise(env):
        return None
    mdp, _, steps = discretise_within(env, options.bins, options.steps, options.seed)
    return Model(mdp, "discretised", discount, steps)


def _from_logs(problem: Problem, options: ModelOptions) -> Model:
    demos = problem.demos
    if not (has_few_states(demos.observation_space) and isinstance(demos.action_space, Discrete)):
        raise IrlkitError(
            f"A model can be estimated only for one discrete action, and discrete states or at most {MAX_GRID_AXES} "
            f"numbers. These demonstrations have {demos.observation_space} and {demos.action_space}. Give --mdp."
        )
    estimate = estimate_mdp(problem.transitions, options.bins)
    return Model(estimate.mdp, "logs", coverage=estimate.coverage)
