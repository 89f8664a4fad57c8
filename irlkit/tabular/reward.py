"""A reward over a model's states, and the conversion of any reward to such a table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from irlkit.data.batch import Batch
from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, discrete_values, flatten, unflatten
from irlkit.envs.mdp import TabularMDP
from irlkit.errors import IrlkitError
from irlkit.models.features import Features
from irlkit.models.reward import Reward, relabel
from irlkit.models.reward_forms import Form, LinearForm, restore_form
from irlkit.models.stored import Arrays, Spec, nested, part
from irlkit.tabular.index import TabularIndex, state_space_of


class TabularReward(Reward):
    kind: ClassVar[str] = "tabular-reward"

    def __init__(self, index: TabularIndex, form: Form, table: np.ndarray) -> None:
        super().__init__(index.observation_space, index.action_space, "s" if table.ndim == 1 else "s,a")
        self.index, self.form = index, form
        self.table = table
        """(S,) or (S, A), over the model's states."""
        self.feature_source: Features | Callable[[], Features | None] | None = None
        """The features that `form` reads, or what builds them on demand, if they are known."""

    @classmethod
    def over(cls, features: Features, index: TabularIndex, form: Form) -> Self:
        reward = cls(index, form, features.table(form(features.matrix)))
        reward.feature_source = features
        return reward

    def find_features(self) -> Features | None:
        if callable(self.feature_source):
            self.feature_source = self.feature_source()
        return self.feature_source

    def untrained(self, rng: np.random.Generator) -> "TabularReward":
        if (features := self.find_features()) is None:
            return TabularReward(self.index, self.form, rng.standard_normal(self.table.shape))
        return self.over(features, self.index, self.form.untrained(rng, features.scale))

    @property
    def weights(self) -> pd.Series:
        return self.summary()["weight"]

    def summary(self, errors: str = "sandwich") -> pd.DataFrame:
        if not isinstance(self.form, LinearForm):
            raise IrlkitError("A neural reward has no weight for each feature. Look at `run.reward.table`.")
        return self.form.summary(errors)

    def evaluate(self, observations: Leaves, actions: Leaves, next_observations: Leaves) -> np.ndarray:
        states = self.index.states(observations)
        return (
            self.table[states]
            if self.table.ndim == 1
            else self.table[states, self.index.action_indices(states, actions)]
        )

    def on_ending(self, final_observations: Leaves) -> np.ndarray:
        # A grid's endings go to its sink, which is the state after its cells.
        states = self.index.states(final_observations)
        if self.index.grid is not None and len(self.table) > self.index.grid.size:
            states = np.full(len(states), self.index.grid.size)
        return self.table[states].reshape(len(states), -1).mean(1)

    def describe(self) -> tuple[Spec, Arrays]:
        spec, arrays = self.form.describe()
        return spec, {"table": self.table, **self.index.describe(), **nested("form", arrays)}

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        return cls(
            TabularIndex.restore(schema, arrays), restore_form(spec, part("form", arrays)), arrays["table"]
        )


@dataclass(frozen=True, eq=False)
class Edges:
    """Every transition that a model allows."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    ends: np.ndarray
    shape: tuple[int, int]

    @classmethod
    def of(cls, mdp: TabularMDP) -> Self:
        entries = mdp.transitions.tocoo()
        state, action = np.divmod(entries.row, mdp.n_actions)
        shape = mdp.n_states, mdp.n_actions
        return cls(state, action, entries.col, entries.data, mdp.is_terminal[entries.col], shape)

    def rewards(self, reward: Reward, index: TabularIndex, discount: float) -> np.ndarray:
        # An added sink has no observation.
        next_state = np.where(self.next_state < index.n_states, self.next_state, self.state)
        obs, next_obs = obs_for(reward, index, self.state), obs_for(reward, index, next_state)
        actions = actions_for(reward, index, self.state, self.action)
        unknown = np.zeros(len(next_state))
        return relabel(Batch(obs, actions, next_obs, unknown, self.ends, self.ends), reward, discount)

    def expected(self, values: np.ndarray) -> np.ndarray:
        """Average a value for each edge over the outcomes of each (s, a)."""
        pairs = self.state * self.shape[1] + self.action
        return np.bincount(pairs, self.probability * values, np.prod(self.shape)).reshape(self.shape)


def own_table(reward: object, mdp: TabularMDP) -> np.ndarray | None:
    """Return the reward's stored table if it was fitted over this model's states and actions."""
    if not isinstance(reward, TabularReward) or len(reward.table) != mdp.n_states:
        return None
    index, grid = reward.index, mdp.grid
    if index.grid and grid:
        same = all(
            np.array_equal(getattr(index.grid, name), getattr(grid, name)) for name in ("low", "high", "bins")
        )
    else:
        same = (
            index.grid is not None
            or mdp.states is None
            or np.array_equal(discrete_values(index.state_space), mdp.states)
        )
    if reward.table.ndim == 2 and mdp.actions is not None:
        same &= np.array_equal(unflatten(index.action_space, {"": index.action_codes}), mdp.actions)
    return reward.table if same else None


def obs_for(reward: Reward, index: TabularIndex, states: np.ndarray) -> Leaves:
    """Return the observations of these states, coded for the reward's observation space."""
    return flatten(
        state_space_of(reward.observation_space), unflatten(index.state_space, index.observations(states))
    )


def actions_for(reward: Reward, index: TabularIndex, states: np.ndarray, indices: np.ndarray) -> Leaves:
    actions = index.actions(states, indices)
    return (
        flatten(reward.action_space, unflatten(index.action_space, actions))
        if "a" in reward.reads
        else actions
    )


def reward_table(reward: Reward, mdp: TabularMDP, index: TabularIndex, discount: float) -> np.ndarray:
    """Return any reward as the (S,) or (S, A) array that planners take."""
    if (table := own_table(reward, mdp)) is not None:
        return table
    edges = Edges.of(mdp)
    return edges.expected(edges.rewards(reward, index, discount))
