"""Policies that are tables."""

from typing import Any, ClassVar, Self

import numpy as np

from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves
from irlkit.models.policy import Policy
from irlkit.models.stored import Arrays, Spec
from irlkit.tabular.index import TabularIndex


class TabularPolicy(Policy):
    """A table of action probabilities: (S, A), or (T, S, A) over a finite horizon."""

    kind: ClassVar[str] = "table"

    def __init__(
        self,
        index: TabularIndex,
        probabilities: np.ndarray,
        greedy: np.ndarray | None = None,
        *,
        is_soft: bool = False,
    ) -> None:
        super().__init__(index.observation_space, index.action_space)
        self.index, self.probabilities = index, probabilities
        self.is_soft = is_soft
        """Whether it is soft-optimal for the reward of its run."""
        self.greedy = probabilities.argmax(-1) if greedy is None else greedy
        """The deterministic action; by default the likeliest."""

    def action_probabilities(self, obs: Leaves) -> np.ndarray:
        """Return the (N, A) probabilities of the actions, in the order of their space, at an episode's start."""
        states = self.index.states(obs)
        table = self.probabilities if self.probabilities.ndim == 2 else self.probabilities[0]
        return self.index.by_label(states, table[states])

    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        states = self.index.states(observations)
        rows: Any = states
        if self.probabilities.ndim == 3:
            time = np.where(starts, 0, 0 if state is None else state)
            rows, state = (np.minimum(time, len(self.probabilities) - 1), states), time + 1
        indices = self.greedy[rows] if deterministic else choose(self.probabilities[rows], self.rng)
        return self.index.actions(states, indices), state

    def describe(self) -> tuple[Spec, Arrays]:
        return {"is_soft": self.is_soft}, {
            "probabilities": self.probabilities,
            "greedy": self.greedy,
            **self.index.describe(),
        }

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        return cls(
            TabularIndex.restore(schema, arrays),
            arrays["probabilities"],
            arrays["greedy"],
            is_soft=spec["is_soft"],
        )


def choose(probabilities: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
    """Pick the likeliest column of each row or, given `rng`, sample one."""
    if rng is None:
        return probabilities.argmax(1)
    totals = probabilities.cumsum(1)
    return (totals > rng.random((len(totals), 1)) * totals[:, -1:]).argmax(1)


def always_best(scores: np.ndarray) -> np.ndarray:
    """The (S, A) probabilities of the policy that takes each state's first highest-scoring action."""
    return np.eye(scores.shape[1])[scores.argmax(1)]
