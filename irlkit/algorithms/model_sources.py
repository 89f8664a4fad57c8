"""Where a planning method's model comes from: a file, the environment, or the logs."""

import copy
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import pandas as pd
from gymnasium.spaces import Discrete
from pydantic import Field, PositiveInt

from irlkit.data.demos import Demos
from irlkit.data.schema import Schema
from irlkit.data.spaces import Categories, Label, discrete_values
from irlkit.envs.env_table import DEFAULT_DISCOUNT, discount_of, has_table, read_table
from irlkit.envs.mdp import MAX_GRID_AXES, TabularMDP, has_few_states
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError, listing
from irlkit.models.feature_specs import check_source
from irlkit.options import Input
from irlkit.tabular.discretise import can_discretise, discretise_within
from irlkit.tabular.estimate import Estimate, estimate_mdp
from irlkit.tabular.index import state_space_of
from irlkit.tabular.mdp_sources import read_mdp
from irlkit.training.algorithm import FitOptions, Problem


class ModelOptions(FitOptions):
    sources: ClassVar[tuple[str, ...]] = ("logs",)
    """The words that `mdp` takes in place of a file."""

    mdp: Input = None
    """The model: a table of transitions or of a graph's edges, an .npz of arrays, or "logs" to estimate it.
    By default the environment's table, else a discretised simulator, else the logs."""
    terminal: tuple[str | int, ...] = ()
    """States where episodes end, for a model given as a file."""
    features: Input = None
    """A formula of columns, one-hot, step, action, grid:N, rbf:N or polynomial:N, joined by +; a table; or
    file.py:function. By default the model's own, else one-hot for discrete states and rbf for continuous ones."""
    per_action: bool = False
    """Give each action its own weight for each feature."""
    bins: PositiveInt | None = None
    """Cells along each axis of a continuous observation."""
    discount: float | None = Field(default=None, ge=0, le=1)
    """By default the environment's `discount` attribute, if it has one and no model is given, else 0.99."""

    @property
    def has_given_model(self) -> bool:
        return self.mdp is not None and not (isinstance(self.mdp, str) and self.mdp in self.sources)

    def check(self, demos: Demos, task: Task | None) -> None:
        if self.has_given_model and isinstance(self.mdp, str | os.PathLike) and not Path(self.mdp).is_file():
            raise IrlkitError(f"The model's file {self.mdp} does not exist.")
        if self.terminal and not self.has_given_model:
            raise IrlkitError("--terminal goes with a model that is given as a file.")
        if isinstance(self.features, str | os.PathLike):
            has_model = self.has_given_model or (self.mdp is None and task is not None)
            check_source(os.fspath(self.features), demos.schema, has_model)


@dataclass(frozen=True)
class FoundModel:
    mdp: TabularMDP
    source: str
    discount: float = DEFAULT_DISCOUNT
    env_steps: int = 0
    estimate: Estimate | None = None


def find_model(problem: Problem, options: ModelOptions, only_shape: bool, seen_only: bool) -> FoundModel:
    """Find the model: the user's, the environment's table, a discretised simulator, or one from the logs.

    `only_shape` is for solvers that step the simulator, and need the states but not the dynamics.
    """
    model = None
    if options.has_given_model:
        model = FoundModel(with_labels(as_mdp(options.mdp, options.terminal), problem.demos.schema), "given")
    elif problem.task and options.mdp is None:
        with problem.task.make() as env:
            model = _of_environment(env, options, only_shape)
    model = model or _from_logs(problem, options, seen_only)
    return model if options.discount is None else replace(model, discount=options.discount)


def default_discount(task: Task | None) -> float:
    discount = DEFAULT_DISCOUNT
    if task:
        with task.make() as env:
            discount = discount_of(env)
    return discount


def as_mdp(source: object, terminal: tuple[Label, ...] = ()) -> TabularMDP:
    if isinstance(source, str | os.PathLike | pd.DataFrame):
        return read_mdp(source, terminal)
    if isinstance(source, TabularMDP):
        if terminal:
            raise IrlkitError("Give the terminal states to the TabularMDP itself.")
        return source
    return TabularMDP(source, terminal=list(map(int, terminal)))


def with_labels(mdp: TabularMDP, schema: Schema) -> TabularMDP:
    """Give a model that has no labels the demonstrations' text labels, in their order."""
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
        elif space.n == count and not isinstance(space, Categories):
            # The numbers cover the model, although they may not start at 0.
            setattr(mdp, name, discrete_values(space))
    return mdp


def _of_environment(env: gym.Env, options: ModelOptions, only_shape: bool) -> FoundModel | None:
    discount = discount_of(env)
    if has_table(env):
        return FoundModel(read_table(env)[0], "environment", discount)
    if only_shape or not can_discretise(env):
        return None
    mdp, _, steps = discretise_within(env, options.bins, options.steps, options.seed)
    return FoundModel(mdp, "discretised", discount, steps)


def _from_logs(problem: Problem, options: ModelOptions, seen_only: bool) -> FoundModel:
    demos = problem.demos
    if not (has_few_states(demos.observation_space) and isinstance(demos.action_space, Discrete)):
        raise IrlkitError(
            f"A model can be estimated only for one discrete action, and discrete states or at most {MAX_GRID_AXES} "
            f"numbers. These demonstrations have {demos.observation_space} and {demos.action_space}. Give --mdp."
        )
    estimate = estimate_mdp(problem.transitions, options.bins, seen_only=seen_only)
    return FoundModel(estimate.mdp, "logs", default_discount(problem.task), estimate=estimate)
