"""Turn whatever users give into a reward, a policy or a model, and build the control rewards."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from gymnasium.spaces import Space

from irlkit.algorithms.model_sources import as_mdp, with_labels
from irlkit.data.schema import Schema
from irlkit.data.transitions import Transitions
from irlkit.envs.env_table import DEFAULT_DISCOUNT, discount_of, has_table, read_table, rewards_on_arrival
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError
from irlkit.experts.callables import as_policy
from irlkit.files import PathLike
from irlkit.models.networks import seeded
from irlkit.models.neural_reward import NeuralReward, RewardNetwork
from irlkit.models.policy import Policy
from irlkit.models.reward import ConstantReward, FunctionReward, Reward
from irlkit.models.reward_forms import LinearForm
from irlkit.runs.rewards import reward_of
from irlkit.runs.run import Run, load_run
from irlkit.tabular.fitted_model import FittedModel
from irlkit.tabular.index import TabularIndex, has_destination, state_space_of
from irlkit.tabular.reward import TabularReward


class Predictor(Protocol):
    def predict(self, *args: Any, **kwargs: Any) -> Any: ...


RewardLike = Run | PathLike | Reward | Callable[..., Any] | np.ndarray
PolicyLike = Run | PathLike | Policy | Predictor | Callable[[Any], Any]

TRUE = "true"
"""Stands for the environment's own reward."""


def is_true(source: object) -> bool:
    return isinstance(source, str) and source == TRUE


def loaded(source: RewardLike | PolicyLike) -> Any:
    """Load a run from its folder, and return anything else as it is."""
    return load_run(source) if isinstance(source, str | os.PathLike) and not is_true(source) else source


def policy_in(source: PolicyLike, schema: Schema) -> Policy:
    if not isinstance(source, Run):
        return as_policy(source, schema)  # type: ignore[arg-type]
    return source.require_policy()


def as_reward(source: RewardLike, obs_space: Space, action_space: Space, model: FittedModel | None) -> Reward:
    """Make a reward from a run, a function of batches, or an array (S,) or (S, A) over the model."""
    if isinstance(source, Run | Reward):
        return reward_of(source)
    if callable(source):
        return FunctionReward(obs_space, action_space, source)
    if is_true(source):
        raise IrlkitError("The true reward is the reference here, so it cannot be what is measured.")
    if model is None:
        raise IrlkitError("A reward that is an array needs the model that it is over. Give `mdp`.")
    table, shape = np.asarray(source, float), model.mdp.available.shape
    if table.shape not in (shape, shape[:1]):
        raise IrlkitError(f"The reward has shape {table.shape}, not {shape[:1]} or {shape}.")
    return TabularReward(model.index, LinearForm([], np.zeros(0)), table)


def given_model(source: object, schema: Schema | None) -> FittedModel:
    mdp = as_mdp(source) if schema is None else with_labels(as_mdp(source), schema)
    state_space = state_space_of(schema.observation_space) if schema else None
    return FittedModel(mdp, TabularIndex.of(mdp, state_space))


@dataclass(frozen=True, eq=False)
class EnvTable:
    """An environment's dynamics and its true reward."""

    model: FittedModel
    rewards: np.ndarray
    """(S,) or (S, A), averaged over outcomes."""
    on_arrival: dict[int, float] | None = None
    """The reward for reaching each state, if the environment's reward depends on nothing else."""

    @property
    def true_reward(self) -> RewardLike:
        """The reward of each transition. EPIC tells that from its mean over outcomes."""
        if (by_state := self.on_arrival) is None:
            return self.rewards
        return lambda obs, action, next_obs: np.array([by_state.get(each, 0.0) for each in next_obs.tolist()])


def env_table(task: Task) -> EnvTable | None:
    with task.make() as env:
        if not has_table(env) or has_destination(env.observation_space):
            return None
        mdp, rewards = read_table(env)
        on_arrival = rewards_on_arrival(env)
    return EnvTable(FittedModel(mdp, TabularIndex.of(mdp)), rewards, on_arrival)


def default_discount(sources: list[Any], task: Task | None) -> float:
    """Return the discount of the first run that has one, or else the environment's. It is below 1."""
    for source in sources:
        config = source.config if isinstance(source, Run) else {}
        discount = config.get("discount")
        if discount is None:
            discount = getattr(getattr(source, "reward", source), "discount", None) or None
        if discount is not None:
            return discount if discount < 1 else 1 - 1 / (config.get("horizon") or 100)
    if task is not None:
        with task.make() as env:
            return discount_of(env)
    return DEFAULT_DISCOUNT


def constants(like: Reward) -> list[Reward]:
    """Return a bonus for each step and a cost for each step. A check takes whichever does better."""
    return [ConstantReward(like.observation_space, like.action_space, value) for value in (1.0, -1.0)]


def untrained(like: Reward, rng: np.random.Generator, sample: Transitions | None = None) -> Reward:
    """Return a reward of the same form with random weights. A network on `sample` stands in for a function."""
    if own := like.untrained(rng):
        return own
    reads_actions = "a" in like.reads and (sample is None or sample.demos.has_actions)
    with seeded(int(rng.integers(2**31))):
        network = RewardNetwork(
            like.observation_space, like.action_space, "s,a" if reads_actions else "s", (64, 64)
        )
    if sample is not None:
        network.adapt(sample.obs, sample.clipped_acts)
    return NeuralReward(network, 0.0, is_signal=False)
