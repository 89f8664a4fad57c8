"""Finding the model: the user's, the environment's, a discretised simulator's, or one estimated from the logs."""

import copy
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import pandas as pd
from gymnasium.spaces import Discrete
from pydantic import Field, PositiveInt

from irlkit.data.demos import Demos
from irlkit.data.schema import Schema
from irlkit.data.spaces import Categories, discrete_values
from irlkit.envs.env_table import DEFAULT_DISCOUNT, discount_of, has_table, read_table
from irlkit.envs.mdp import MAX_GRID_AXES, TabularMDP, has_few_states
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError, listing
from irlkit.models.feature_sources import check_source
from irlkit.options import Input
from irlkit.tabular.discretise import can_discretise, discretise_within
from irlkit.tabular.estimate import estimate_mdp
from irlkit.tabular.index import state_space_of
from irlkit.tabular.mdp_sources import read_mdp
from irlkit.training.algorithm import FitOptions, Problem


class ModelOptions(FitOptions):
    mdp: Input = None
    """The model: a table of transitions or of a graph's edges, an .npz of arrays, or "logs" to estimate it.
    By default the environment's table, else a discretised simulator, else the logs."""
    terminal: tuple[str | int, ...] = ()
    """States where episodes end, for a model given as a file."""
    features: Input = None
    """one-hot, step, action, grid:N, rbf:N or polynomial:N, alone or joined by +; a table; or file.py:function.
    By default the model's own, else one-hot for discrete states and rbf for continuous ones."""
    per_action: bool = False
    """Give each action its own weight for each feature."""
    bins: PositiveInt | None = None
    """Cells along each axis of a continuous observation."""
    discount: float | None = Field(default=None, ge=0, le=1)
    """By default the environment's `discount` attribute if it has one, else 0.99."""

    def check(self, demos: Demos, task: Task | None) -> None:
        if isinstance(self.mdp, str | os.PathLike) and self.mdp != "logs" and not Path(self.mdp).is_file():
            raise IrlkitError(f"The model's file {self.mdp} does not exist.")
        if isinstance(self.features, str | os.PathLike):
            check_source(os.fspath(self.features))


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
