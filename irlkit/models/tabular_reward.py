"""A reward that was fitted on a model's states."""

from typing import ClassVar, Self

import numpy as np
import pandas as pd

from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves
from irlkit.errors import IrlkitError
from irlkit.models.features import Features
from irlkit.models.reward import Reward
from irlkit.models.reward_forms import Form, LinearForm, restore_form
from irlkit.models.state_index import TabularIndex
from irlkit.models.stored import Arrays, Spec, nested, part


class TabularReward(Reward):
    kind: ClassVar[str] = "tabular-reward"

    def __init__(self, index: TabularIndex, form: Form, table: np.ndarray) -> None:
        super().__init__(index.observation_space, index.action_space, "s" if table.ndim == 1 else "s,a")
        self.index, self.form = index, form
        self.table = table
        """(S,) or (S, A), over the model's states."""

    @classmethod
    def over(cls, features: Features, index: TabularIndex, form: Form) -> Self:
        return cls(index, form, features.table(form(features.matrix)))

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
            else self.table[states, self.index.slots(states, actions)]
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
