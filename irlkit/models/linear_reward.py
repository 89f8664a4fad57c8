"""A reward that is linear in features of the observation."""

from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves
from irlkit.models.observation_features import ObservationFeatures
from irlkit.models.reward import Reward
from irlkit.models.reward_forms import LinearForm
from irlkit.models.stored import Arrays, Spec


class LinearReward(Reward):
    kind: ClassVar[str] = "linear-reward"

    def __init__(self, features: ObservationFeatures, form: LinearForm) -> None:
        super().__init__(
            features.observation_space, features.action_space, "s,a" if features.reads_action else "s"
        )
        self.features, self.form = features, form

    @property
    def weights(self) -> pd.Series:
        return self.summary()["weight"]

    def summary(self, errors: str = "sandwich") -> pd.DataFrame:
        return self.form.summary(errors)

    def with_features(self, function: Any) -> Self:
        """For a loaded reward over the user's own function, which a run does not store."""
        return type(self)(self.features.with_function(function), self.form)

    def evaluate(self, observations: Leaves, actions: Leaves, next_observations: Leaves) -> np.ndarray:
        return self.form(self.features(observations, actions))

    def describe(self) -> tuple[Spec, Arrays]:
        spec, arrays = self.features.describe()
        return spec | {"names": self.form.names}, arrays | {"weights": self.form.weights}

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        features = ObservationFeatures(
            schema.observation_space,
            schema.action_space,
            spec["names"],
            arrays["units"],
            spec["named"],
            tuple(spec["axes"]),
            arrays.get("box"),
            reads_action=spec["reads_action"],
        )
        return cls(features, LinearForm(spec["names"], arrays["weights"]))
