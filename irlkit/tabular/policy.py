"""Policies that are tables."""

from typing import Any, ClassVar, Self

import numpy as np

from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves
from irlkit.models.policy import Policy
from irlkit.models.stored import Arrays, Spec
from irlkit.tabular.index import TabularIndex


class TabularPolicy(Policy):
    """`probabilities` is (S, A), or (T, S, A) over a finite horizon, when the state counts the steps."""

    kind: ClassVar[str] = "table"

    def __init__(
        self, index: TabularIndex, probabilities: np.ndarray, greedy: np.ndarray | None = None
    ) -> None:
        super().__init__(index.observation_space, index.action_space)
        self.index, self.probabilities = index, probabilities
        self.greedy = probabilities.argmax(-1) if greedy is None else greedy
        """The deterministic action; by default the likeliest."""

    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        states = self.index.states(observations)
        place: Any = states
        if self.probabilities.ndim == 3:
            time = np.where(starts, 0, 0 if state is None else state)
            place, state = (np.minimum(time, len(self.probabilities) - 1), states), time + 1
        slots = self.greedy[place] if deterministic else choose(self.probabilities[place], self.rng)
        return self.index.actions(states, slots), state

    def describe(self) -> tuple[Spec, Arrays]:
        return {}, {"probabilities": self.probabilities, "greedy": self.greedy, **self.index.describe()}

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        return cls(TabularIndex.restore(schema, arrays), arrays["probabilities"], arrays["greedy"])


def choose(probabilities: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
    """For each row the likeliest column or, given `rng`, a sampled one."""
    if rng is None:
        return probabilities.argmax(1)
    totals = probabilities.cumsum(1)
    return (totals > rng.random((len(totals), 1)) * totals[:, -1:]).argmax(1)


def always_best(scores: np.ndarray) -> np.ndarray:
    """The (S, A) probabilities of the policy that takes each state's first highest-scoring action."""
    return np.eye(scores.shape[1])[scores.argmax(1)]
