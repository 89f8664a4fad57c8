"""The many ways to name a reward, and the world to measure it in."""

import os
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from irlkit.algorithms.find_model import as_mdp, labelled
from irlkit.data.schema import Schema
from irlkit.envs.env_table import DEFAULT_DISCOUNT, discount_of, has_table, read_table, rewards_on_arrival
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError
from irlkit.models.reward import FunctionReward, Reward
from irlkit.models.reward_forms import LinearForm
from irlkit.runs.run import Run, load_run
from irlkit.tabular.fitted_model import FittedModel
from irlkit.tabular.index import TabularIndex, has_destination, state_space_of
from irlkit.tabular.reward import TabularReward

TRUE = "true"
"""Stands for the environment's own reward."""


def is_true(source: Any) -> bool:
    return isinstance(source, str) and source == TRUE


def loaded(source: Any) -> Any:
    """A folder becomes its run."""
    return load_run(source) if isinstance(source, str | os.PathLike) and not is_true(source) else source


def as_reward(
    source: Any, observation_space: Space, action_space: Space, model: FittedModel | None
) -> Reward:
    """From a run, a reward, a function of batches, or an array (S,) or (S, A) over the model."""
    if isinstance(source, Run):
        if source.reward is None:
            raise IrlkitError(
                f"A run of {source.algorithm} has no reward. Give one of airl, maxent, lp or apprenticeship."
            )
        return source.reward
    if isinstance(source, Reward):
        return source
    if callable(source):
        return FunctionReward(observation_space, action_space, source)
    if is_true(source):
        raise IrlkitError("The true reward is the yardstick here, so it cannot be what is measured.")
    if model is None:
        raise IrlkitError("A reward that is an array needs the model that it is over. Give `mdp`.")
    table, shape = np.asarray(source, float), model.mdp.available.shape
    if table.shape not in (shape, shape[:1]):
        raise IrlkitError(f"The reward has shape {table.shape}, not {shape[:1]} or {shape}.")
    return TabularReward(model.index, LinearForm([], np.zeros(0)), table)


def given_model(source: Any, schema: Schema | None) -> FittedModel:
    mdp = as_mdp(source) if schema is None else labelled(as_mdp(source), schema)
    return FittedModel(
        mdp, TabularIndex.of(mdp, state_space_of(schema.observation_space) if schema else None)
    )


def published_model(task: Task) -> tuple[FittedModel, np.ndarray] | None:
    """An environment's table, and its true reward."""
    with task.make() as env:
        if not has_table(env) or has_destination(env.observation_space):
            return None
        mdp, truth = read_table(env)
    return FittedModel(mdp, TabularIndex.of(mdp)), truth


def true_reward(task: Task, table: np.ndarray) -> Any:
    """For a distance. `table` is a mean over outcomes, and EPIC tells that from a reward for the outcome itself."""
    with task.make() as env:
        paid = rewards_on_arrival(env)
    if paid is None:
        return table
    return lambda obs, action, after: np.array([paid.get(each, 0.0) for each in after.tolist()])


def usual_discount(sources: list[Any], task: Task | None) -> float:
    """That of the first fit that had one, or else the environment's. It is below 1."""
    for source in sources:
        config = source.config if isinstance(source, Run) else {}
        discount = config.get("discount") or getattr(getattr(source, "reward", source), "discount", None)
        if discount:
            return discount if discount < 1 else 1 - 1 / (config.get("horizon") or 100)
    if task is not None:
        with task.make() as env:
            return discount_of(env)
    return DEFAULT_DISCOUNT
