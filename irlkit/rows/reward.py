"""Rewards that were fitted on the rows of a log, and their soft-optimal policy: π = softmax(r + γ E[V(s′)])."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from scipy.special import log_softmax, softmax

from irlkit.data.availability import masked
from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, category_ranges, row_count, take
from irlkit.errors import IrlkitError
from irlkit.models.policy import Policy
from irlkit.models.reward import Reads, Reward
from irlkit.models.reward_forms import HasLinearForm, LinearForm, NetworkForm
from irlkit.models.stored import Arrays, Spec, describe_parts, nested, part
from irlkit.rows.basis import Basis, blocks, times
from irlkit.rows.features import RowFeatures
from irlkit.rows.inputs import Columns, action_indices
from irlkit.tabular.policy import choose


@dataclass(frozen=True, eq=False)
class Continuation:
    """γ E[V(s′) | s, a], as a regression on the observation's columns and, under a horizon, the time."""

    columns: Columns
    basis: Basis
    coefficients: np.ndarray
    """(terms, actions)."""
    box: np.ndarray
    """The range of the regression's inputs. It does not extrapolate: points outside count as on its edge."""

    @property
    def reads_time(self) -> bool:
        return self.box.shape[1] > len(self.columns.names)

    def __call__(self, obs: Leaves, time: np.ndarray | None = None) -> np.ndarray:
        x = self.columns(obs)
        if self.reads_time:
            x = np.column_stack([x, np.zeros(len(x)) if time is None else time])
        return np.vstack([self.basis(x[rows].clip(*self.box)) @ self.coefficients for rows in blocks(len(x))])

    def describe(self) -> Arrays:
        return {"coefficients": self.coefficients, "box": self.box, **nested("basis", self.basis.describe())}

    @classmethod
    def restore(cls, schema: Schema, arrays: Arrays) -> Self:
        return cls(Columns(schema), Basis(**part("basis", arrays)), arrays["coefficients"], arrays["box"])


class RowReward(Reward):
    """A reward over any observation and one discrete action."""

    kind: ClassVar[str]

    def __init__(self, features: RowFeatures, reads: Reads) -> None:
        schema = features.columns.schema
        super().__init__(schema.observation_space, schema.action_space, reads)
        self.features = features

    @abstractmethod
    def of_actions(self, obs: Leaves) -> np.ndarray:
        """Return the (N, A) reward of every action."""

    @abstractmethod
    def describe(self) -> tuple[Spec, Arrays]: ...

    def evaluate(self, observations: Leaves, actions: Leaves, next_observations: Leaves) -> np.ndarray:
        chosen = action_indices(
            self.action_space, actions if "a" in self.reads else {}, row_count(observations)
        )
        return self.of_actions(observations)[np.arange(len(chosen)), chosen]


class LinearRowReward(HasLinearForm, RowReward):
    kind: ClassVar[str] = "row-reward"

    def __init__(self, features: RowFeatures, form: LinearForm) -> None:
        super().__init__(features, "s,a" if features.reads_action else "s")
        self.form = form

    def of_actions(self, obs: Leaves) -> np.ndarray:
        return times(self.features.inputs_of(obs), self.form(self.features.loadings))

    def untrained(self, rng: np.random.Generator) -> Self:
        return type(self)(self.features, self.form.untrained(rng, self.features.scale))

    def describe(self) -> tuple[Spec, Arrays]:
        return describe_parts(features=self.features, form=self.form)

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        features = RowFeatures.restore(schema, spec["features"], part("features", arrays))
        return cls(features, LinearForm.restore(spec["form"], part("form", arrays)))


class AnchoredReward(RowReward):
    """r = Q − γ E[V(s′)], with Q a network's logits, shifted so that the anchor actions have a given mean reward."""

    kind: ClassVar[str] = "anchored-reward"

    def __init__(
        self,
        features: RowFeatures,
        logits: NetworkForm,
        continuation: Continuation,
        anchor: np.ndarray,
        anchor_reward: float,
    ) -> None:
        super().__init__(features, "s,a")
        self.logits, self.continuation = logits, continuation
        self.anchor, self.anchor_reward = anchor, anchor_reward
        """Equal probabilities over the anchor actions, and their mean reward."""

    def summary(self, errors: str = "sandwich") -> pd.DataFrame:
        raise IrlkitError("A neural reward has no weight for each feature. Call `run.reward(obs, actions)`.")

    def of_actions(self, obs: Leaves) -> np.ndarray:
        logits = [self.logits(self.features.inputs_of(take(obs, rows))) for rows in blocks(row_count(obs))]
        rewards = np.vstack(logits) - self.continuation(obs)
        return rewards - (rewards @ self.anchor)[:, None] + self.anchor_reward

    def untrained(self, rng: np.random.Generator) -> Self:
        myopic = replace(self.continuation, coefficients=0 * self.continuation.coefficients)
        logits = self.logits.untrained(rng, self.features.scale)
        return type(self)(self.features, logits, myopic, self.anchor, self.anchor_reward)

    def describe(self) -> tuple[Spec, Arrays]:
        spec, arrays = describe_parts(features=self.features, logits=self.logits)
        arrays |= {"anchor": self.anchor, **nested("continuation", self.continuation.describe())}
        return spec | {"anchor_reward": self.anchor_reward}, arrays

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        return cls(
            RowFeatures.restore(schema, spec["features"], part("features", arrays)),
            NetworkForm.restore(spec["logits"], part("logits", arrays)),
            Continuation.restore(schema, part("continuation", arrays)),
            arrays["anchor"],
            spec["anchor_reward"],
        )


class RowPolicy(Policy):
    """The soft-optimal policy for a reward on rows. Under a horizon, its state counts the steps."""

    kind: ClassVar[str] = "row-policy"
    is_soft = True

    def __init__(self, reward: RowReward, continuation: Continuation) -> None:
        super().__init__(reward.observation_space, reward.action_space)
        self.reward, self.continuation = reward, continuation
        self.needs_masks = reward.features.columns.has_masks

    def action_probabilities(self, obs: Leaves, time: np.ndarray | None = None) -> np.ndarray:
        """Return the (N, A) probabilities of the actions, in the order of their space."""
        return softmax(self._q_values(obs, time), 1)

    def _q_values(self, obs: Leaves, time: np.ndarray | None) -> np.ndarray:
        return masked(self.reward.of_actions(obs) + self.continuation(obs, time), obs)

    def log_prob(self, obs: Leaves, actions: Leaves) -> np.ndarray | None:
        if self.continuation.reads_time:
            return None
        chosen = action_indices(self.action_space, actions, row_count(obs))
        return log_softmax(self._q_values(obs, None), 1)[np.arange(len(chosen)), chosen]

    def act(
        self, observations: Leaves, state: np.ndarray | None, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, np.ndarray | None]:
        time = np.where(starts, 0, 0 if state is None else state)
        chosen = choose(self.action_probabilities(observations, time), None if deterministic else self.rng)
        start = category_ranges(self.action_space)[0]
        return {"": chosen + start}, time + 1 if self.continuation.reads_time else None

    def describe(self) -> tuple[Spec, Arrays]:
        spec, arrays = describe_parts(reward=self.reward)
        arrays |= nested("continuation", self.continuation.describe())
        return spec | {"reward_kind": self.reward.kind}, arrays

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        kinds: dict[str, type[LinearRowReward | AnchoredReward]] = {
            each.kind: each for each in (LinearRowReward, AnchoredReward)
        }
        reward = kinds[spec["reward_kind"]].restore(schema, spec["reward"], part("reward", arrays))
        return cls(reward, Continuation.restore(schema, part("continuation", arrays)))
