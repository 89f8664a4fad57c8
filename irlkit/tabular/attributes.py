"""Rewards in a given model for people or trips that differ in attributes, such as income or purpose.

The observation is the model's state and the attributes, which stay the same through an episode. Each distinct set of
attributes is a group, with its own reward by one formula. Stacking a copy of the model for each group, with the
state g·S + s, makes that an ordinary table.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from gymnasium.spaces import Discrete
from scipy import sparse

from irlkit.data.availability import MASK, with_mask
from irlkit.data.dataframe import scalar_columns
from irlkit.data.demos import Demos
from irlkit.data.labels import respelled
from irlkit.data.schema import Schema
from irlkit.data.spaces import Label, Leaves, take
from irlkit.envs.mdp import Groups, TabularMDP
from irlkit.errors import IrlkitError, listing
from irlkit.models.feature_sources import build_features, formula_features, model_variables, own_features
from irlkit.models.features import Features, dense
from irlkit.models.policy import Policy
from irlkit.models.reward import Reward
from irlkit.models.reward_forms import HasLinearForm, LinearForm
from irlkit.models.stored import Arrays, Spec, describe_parts, part
from irlkit.tabular.fitted_model import FittedModel
from irlkit.tabular.index import TabularIndex
from irlkit.tabular.planning import backward_induction, policy_iteration
from irlkit.tabular.policy import TabularPolicy, choose

MAX_TRANSITIONS = 5_000_000


@dataclass(frozen=True, eq=False)
class AttributeModel:
    schema: Schema
    mdp: TabularMDP
    state_column: str
    attributes: list[str]
    formula: str
    levels: dict[str, list[Label]]
    """The values that the formula's discrete variables had in the demonstrations."""

    def locate(self, obs: Leaves) -> tuple[np.ndarray, np.ndarray, pd.DataFrame]:
        """Return each observation's state and group, and the table of the groups' attributes."""
        values = scalar_columns(self.schema.observation_space, obs)
        columns = dict(zip(self.schema.observation_columns, values, strict=True))
        given, known = columns[self.state_column], self._states.astype(str)
        is_whole = given.dtype.kind == "f" and not (given % 1).any()
        labels = respelled(given.astype(np.int64) if is_whole else given, known)
        if ((state := pd.Index(known).get_indexer(pd.Index(labels))) < 0).any():
            raise IrlkitError(
                f"The model has no state {labels[state.argmin()]}, which {self.state_column} holds."
            )
        frame = pd.DataFrame({name: columns[name] for name in self.attributes})
        return state, frame.groupby(self.attributes, sort=False).ngroup().to_numpy(), frame.drop_duplicates()

    def stacked(self, groups: pd.DataFrame) -> TabularMDP:
        mdp, count = self.mdp, len(groups)
        if count * mdp.transitions.nnz > MAX_TRANSITIONS:
            raise IrlkitError(
                f"{listing(self.attributes)} take {count:,} combinations of values, and each needs its own copy of "
                "the model, which is too many. Round them, or put them in classes."
            )

        def tiled(array: np.ndarray) -> np.ndarray:
            return np.concatenate([array] * count)

        own = own_features(mdp)
        stack = TabularMDP(
            sparse.block_diag([mdp.transitions] * count, "csr"),
            terminal=tiled(mdp.is_terminal),
            available=tiled(mdp.available),
            actions=mdp.action_labels if mdp.action_labels.ndim == 1 else tiled(mdp.action_labels),
            features=own and replace(own, matrix=tiled(dense(own.matrix))),
        )
        group = np.repeat(np.arange(count), mdp.n_states)
        columns = {name: np.array(groups[name].tolist())[group] for name in self.attributes}
        states = tiled(self._states)
        stack.groups = Groups(group, states, columns | {self.state_column: states}, self.levels)
        return stack

    def features(self, stack: TabularMDP) -> Features:
        return build_features(formula_features(self.formula, model_variables(stack, ()), stack), stack)

    def in_one_table(self, demos: Demos) -> tuple[Demos, TabularMDP, pd.DataFrame]:
        """Return the demonstrations as steps through a stack of models, the stack, and its groups."""
        if demos.schema.observation_columns != self.schema.observation_columns:
            raise IrlkitError(
                f"The logs need the columns {listing(self.schema.observation_columns)}, in that order."
            )
        obs = take(demos.leaves("observations"), slice(None))
        state, group, groups = replace(self, schema=demos.schema).locate(obs)
        stack = self.stacked(groups)
        columns = {name: each for name, each in demos.columns.items() if not name.startswith("observations")}
        columns["observations"] = group * self.mdp.n_states + state
        schema = replace(demos.schema, observation_space=Discrete(stack.n_states), observation_names=None)
        return replace(demos, schema=schema, columns=columns, file=None), stack, groups

    @property
    def _states(self) -> np.ndarray:
        states = np.arange(self.mdp.n_states) if self.mdp.states is None else self.mdp.states
        return (
            np.append(states, ["end"] * unnamed) if (unnamed := self.mdp.n_states - len(states)) else states
        )

    def describe(self) -> tuple[Spec, Arrays]:
        index = TabularIndex.of(self.mdp)
        model, arrays = FittedModel(self.mdp, index, formula=self.formula).describe()
        spaces = Schema(index.observation_space, index.action_space).to_json()
        fields = {name: getattr(self, name) for name in ("state_column", "attributes", "formula", "levels")}
        return {"model": model, "spaces": spaces, "fields": fields}, arrays

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        return cls(
            schema,
            FittedModel.restore(Schema.from_json(spec["spaces"]), spec["model"], arrays).mdp,
            **spec["fields"],
        )


class AttributeReward(HasLinearForm, Reward):
    kind: ClassVar[str] = "attribute-reward"

    def __init__(self, model: AttributeModel, form: LinearForm) -> None:
        self.index = TabularIndex.of(model.mdp)
        super().__init__(model.schema.observation_space, self.index.action_space, "s,a")
        self.model, self.form = model, form

    def table(self, groups: pd.DataFrame) -> np.ndarray:
        """Return the (groups, S, A) rewards."""
        features = self.model.features(self.model.stacked(groups)).named(self.form.names)
        return self.form(features.by_pair()).reshape(len(groups), *self.model.mdp.available.shape)

    def evaluate(self, observations: Leaves, actions: Leaves, next_observations: Leaves) -> np.ndarray:
        state, group, groups = self.model.locate(observations)
        return self.table(groups)[group, state, self.index.action_indices(state, actions)]

    def on_ending(self, final_observations: Leaves) -> np.ndarray:
        state, group, groups = self.model.locate(final_observations)
        return self.table(groups)[group, state].mean(1)

    def untrained(self, rng: np.random.Generator) -> Self:
        sizes = np.abs(self.form.weights)
        return type(self)(self.model, self.form.untrained(rng, 1 / np.where(sizes > 0, sizes, 1)))

    def describe(self) -> tuple[Spec, Arrays]:
        return describe_parts(model=self.model, form=self.form)

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        model = AttributeModel.restore(schema, spec["model"], part("model", arrays))
        return cls(model, LinearForm.restore(spec["form"], part("form", arrays)))


class AttributePolicy(Policy):
    """Plans for each set of attributes when it first meets it, so new people get their own exact policy."""

    kind: ClassVar[str] = "attribute-policy"
    is_soft = True

    def __init__(self, reward: AttributeReward, discount: float, horizon: int | None) -> None:
        super().__init__(reward.observation_space, reward.action_space)
        self.reward, self.discount, self.horizon = reward, discount, horizon
        self._of_group = lru_cache(256)(self._planned)

    def plan(self, mdp: TabularMDP, index: TabularIndex, rewards: np.ndarray) -> TabularPolicy:
        if self.horizon:
            plan = backward_induction(mdp, rewards, self.horizon, self.discount, soft=True)
        elif self.discount < 1:
            plan = policy_iteration(mdp, rewards, self.discount, soft=True)
        else:
            raise IrlkitError(
                "A trip's next step depends on its destination, which a row lacks. Use `irlkit what-if`."
            )
        return TabularPolicy(index, plan.policy, is_soft=True)

    def action_probabilities(self, obs: Leaves, time: np.ndarray | None = None) -> np.ndarray:
        """Return the (N, A) probabilities of the actions, in the order of their space."""
        (state, group, groups), index = self.reward.model.locate(obs), self.reward.index
        time = np.zeros(len(state), int) if time is None else time
        probabilities = np.empty((len(state), index.action_space.n))
        for g, values in enumerate(groups.itertuples(index=False, name=None)):
            rows = group == g
            own = with_mask(index.observations(state[rows]), obs[MASK][rows] if MASK in obs else None)
            probabilities[rows] = self._of_group(values).action_probabilities(own, time[rows])
        return probabilities

    def act(
        self, observations: Leaves, state: np.ndarray | None, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, np.ndarray | None]:
        time = np.where(starts, 0, 0 if state is None else state)
        chosen = choose(self.action_probabilities(observations, time), None if deterministic else self.rng)
        return {"": chosen + self.reward.index.action_space.start}, time + 1 if self.horizon else None

    def _planned(self, values: tuple[object, ...]) -> TabularPolicy:
        model = self.reward.model
        return self.plan(
            model.mdp,
            self.reward.index,
            self.reward.table(pd.DataFrame([values], columns=model.attributes))[0],
        )

    def describe(self) -> tuple[Spec, Arrays]:
        spec, arrays = self.reward.describe()
        return {"reward": spec, "discount": self.discount, "horizon": self.horizon}, arrays

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        return cls(AttributeReward.restore(schema, spec["reward"], arrays), spec["discount"], spec["horizon"])
