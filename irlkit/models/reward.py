"""Reward: a function from a batch of transitions to one number each."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import repeat
from typing import Literal

import numpy as np
from gymnasium.spaces import Space

from irlkit.data.batch import Batch
from irlkit.data.schema import Schema
from irlkit.data.spaces import NO_ACTIONS, Leaves, as_batch, in_blocks, row_count, take, unflatten
from irlkit.data.tables.predicting import batch_by_name
from irlkit.errors import IrlkitError, user_code_errors

Reads = Literal["s", "s,a", "s,s'", "s,a,s'"]


class Reward(ABC):
    """Gives each transition a number. A state-only reward is for the state that the agent is in, not the next one."""

    is_signal = False
    """True for a discriminator, which is a training signal for one learner and not a recovered reward."""
    schema: Schema | None = None
    """The schema of its run. A DataFrame's columns are matched by its names."""

    def __init__(self, observation_space: Space, action_space: Space, reads: Reads) -> None:
        self.observation_space, self.action_space, self.reads = observation_space, action_space, reads

    def __call__(self, obs: object, action: object = None, next_obs: object = None) -> np.ndarray:
        """Return the (N,) rewards of a batch. Arguments that the reward does not read may be left out."""
        given = {
            "s": (obs, self.observation_space, self.schema, "obs"),
            "a": (action, self.action_space, self.schema, "action"),
            "s'": (next_obs, self.observation_space, self.schema, "next_obs"),
        }
        needed = self.reads.split(",")
        if any(given[name][0] is None for name in needed):
            raise IrlkitError(f"This reward reads ({self.reads}), so it needs {len(needed)} arguments.")
        batches = {name: batch_by_name(*given[name])[0] for name in needed}
        if len(sizes := {row_count(batch) for batch in batches.values()}) > 1:
            raise IrlkitError(f"The batches differ in length: {sorted(sizes)}.")
        parts = [in_blocks(batches[name]) if name in needed else repeat({}) for name in given]
        return np.concatenate([self.evaluate(*block) for block in zip(*parts, strict=False)])

    @abstractmethod
    def evaluate(self, observations: Leaves, actions: Leaves, next_observations: Leaves) -> np.ndarray:
        """Return the rewards of a batch that is given as one array for each leaf of a space."""

    def on_ending(self, final_observations: Leaves) -> np.ndarray:
        """Return the value of each state in which an episode terminates."""
        return np.zeros(row_count(final_observations))

    def ending_values(
        self, final_observations: Leaves, discount: float, obs: Leaves | None = None
    ) -> np.ndarray:
        """Return the value of each terminal state. Override this where it depends on the discount or the last `obs`."""
        return self.on_ending(final_observations)

    def untrained(self, rng: np.random.Generator) -> "Reward | None":
        """Return a reward of the same form with random weights, as a control. None if it has no weights."""
        return None

    def of_step(
        self, obs: object, action: object, next_obs: object, terminated: bool, discount: float
    ) -> float:
        """Return one step's reward plus, at a termination, the value of ending there."""
        ending = 0.0
        if terminated:
            last, final = (as_batch(self.observation_space, each)[0] for each in (obs, next_obs))
            ending = self.ending_values(final, discount, last)[0]
        return float(self(obs, action, next_obs)[0] + discount * ending)


def relabel(batch: Batch, reward: Reward | None, discount: float) -> np.ndarray:
    """Return each step's reward plus, at a termination, the discounted value of ending there.

    A `reward` of None keeps the batch's own.
    """
    if reward is None:
        return checked_rewards(batch.rewards, None)
    rewards = np.array(reward.evaluate(batch.obs, batch.actions, batch.next_obs), float)
    if batch.terminated.any():
        obs, final_obs = (take(each, batch.terminated) for each in (batch.obs, batch.next_obs))
        rewards[batch.terminated] += discount * reward.ending_values(final_obs, discount, obs)
    return checked_rewards(rewards, reward)


def checked_rewards(rewards: np.ndarray, reward: Reward | None) -> np.ndarray:
    """Refuse values that are not finite, naming their source."""
    if not np.isfinite(rewards).all():
        source = "The environment's reward" if reward is None else "The reward"
        raise IrlkitError(
            f"{source} was {rewards[~np.isfinite(rewards)][0]}, and only finite ones can be learned from."
        )
    return rewards


class ConstantReward(Reward):
    """The same reward for every step, which only says how long an episode should last."""

    def __init__(self, observation_space: Space, action_space: Space, value: float = 1.0) -> None:
        super().__init__(observation_space, action_space, "s")
        self.value = value

    def evaluate(self, observations: Leaves, actions: Leaves, next_observations: Leaves) -> np.ndarray:
        return np.full(row_count(observations), self.value)


class FunctionReward(Reward):
    """The user's `function(obs, action, next_obs)`, of batches. Where there are no actions, it gets None."""

    def __init__(
        self, observation_space: Space, action_space: Space, function: Callable[..., object]
    ) -> None:
        super().__init__(
            observation_space, action_space, "s,s'" if action_space.shape == NO_ACTIONS.shape else "s,a,s'"
        )
        self._function = function

    def evaluate(self, observations: Leaves, actions: Leaves, next_observations: Leaves) -> np.ndarray:
        obs, next_obs = (
            unflatten(self.observation_space, each) for each in (observations, next_observations)
        )
        action = unflatten(self.action_space, actions) if "a" in self.reads else None
        with user_code_errors("the reward function"):
            rewards = np.asarray(self._function(obs, action, next_obs), float)
        if rewards.shape != (row_count(observations),):
            raise IrlkitError(
                f"The reward function gave shape {rewards.shape} for {row_count(observations):,} steps. "
                "It is given batches, and must return one number for each step."
            )
        return rewards
