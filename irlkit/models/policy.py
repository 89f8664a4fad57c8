"""Policy: raw observations in, the environment's own actions out."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Box, Space

from irlkit.data.availability import MASK, checked_masks, made_available, with_mask
from irlkit.data.episode import Episode
from irlkit.data.schema import Schema
from irlkit.data.spaces import (
    Leaves,
    clipped,
    flatten,
    leaves,
    row_count,
    take,
    unflatten,
    without_huge_bounds,
)
from irlkit.data.tables.predicting import batch_by_name
from irlkit.data.transitions import Transitions
from irlkit.errors import warn

if TYPE_CHECKING:
    from irlkit.models.networks import PolicyModule

Step = Callable[[Leaves, Any], tuple[Leaves, Any]]
"""A policy outside irlkit: from observations and a state, which is None at first, to actions and the next state."""


class Policy(ABC):
    has_memory = False
    """Whether an action depends on the episode's earlier observations."""
    is_soft = False
    """Whether the policy is soft-optimal for its run's reward, and so errs as the expert is believed to."""
    is_external = False
    """Whether it is a person or the user's own code, whose actions are taken as they come, available or not."""
    needs_masks = False
    """Whether it was trained with masks, and cannot tell from an observation alone which actions are available."""
    schema: Schema | None = None
    """That of its run, by whose names a DataFrame's columns are matched."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.rng = np.random.default_rng()

    def seed(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """The action for one observation, or the actions for a batch, and the state to pass back in.

        The signature is that of Stable-Baselines3. A `state` of None starts an episode. As in sb3-contrib,
        `action_masks` has a flag for each action, or a row of them for each observation: whether it is available.
        """
        observations, single = batch_by_name(observation, self.observation_space, self.schema)
        starts = np.zeros(row_count(observations), bool)
        starts[:] = state is None if episode_start is None else episode_start
        if action_masks is not None:
            observations = with_mask(
                observations, checked_masks(self.action_space, action_masks, len(starts))
            )
        elif self.needs_masks and MASK not in observations:
            warn(
                "This policy was trained with masks, and may choose an unavailable action. Pass action_masks=."
            )
        actions, state = self.decide(observations, state, starts, deterministic)
        return unflatten(self.action_space, take(actions, 0) if single else actions), state

    def decide(self, obs: Leaves, state: Any, starts: np.ndarray, deterministic: bool) -> tuple[Leaves, Any]:
        """`act`, with no unavailable action even from a policy that does not read `obs[MASK]` itself."""
        actions, state = self.act(obs, state, starts, deterministic)
        return made_available(self.action_space, None if self.is_external else obs.get(MASK), actions), state

    @abstractmethod
    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        """Return the actions for a flattened batch, and the policy's next state, which may be of any type."""

    def log_prob(self, obs: Leaves, actions: Leaves) -> np.ndarray | None:
        """Return log π(action | obs) for each row, or None if a row alone does not give it a probability."""
        return None

    def as_module(self) -> "PolicyModule | None":
        """Return the deterministic `act` as a torch module, for exports; or None if it has no such form."""
        return None

    def take_in(self, episode: Episode) -> None:  # noqa: B027
        """Show an expert an episode that it had a part in, as it really went."""


class InterveningExpert(Policy):
    """An expert who can also watch another policy, and step in at will."""

    @abstractmethod
    def correct(self, observations: Leaves, starts: np.ndarray) -> Leaves | None:
        """The action to take in place of the other's, or None to let it be."""


class RandomPolicy(Policy):
    """Samples the action space, whatever `deterministic` says."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        super().__init__(observation_space, copy.deepcopy(action_space))
        for leaf in leaves(self.action_space).values():
            if isinstance(leaf, Box):  # Gymnasium then draws from a normal or an exponential.
                leaf.bounded_below, leaf.bounded_above = np.isfinite(without_huge_bounds(leaf.low, leaf.high))

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self.action_space.seed(seed)

    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        actions = stack([flatten(self.action_space, self.action_space.sample()) for _ in starts])
        return made_available(self.action_space, observations.get(MASK), actions, self.rng), None


class ConstantPolicy(Policy):
    def __init__(self, steps: Transitions, action: Leaves) -> None:
        """`action` is a batch of one."""
        super().__init__(steps.demos.observation_space, steps.demos.action_space)
        self.action = {
            path: action[path].astype(leaf.dtype) for path, leaf in leaves(self.action_space).items()
        }

    def act(self, obs: Leaves, state: object, starts: np.ndarray, deterministic: bool) -> tuple[Leaves, None]:
        return take(self.action, np.zeros(row_count(obs), int)), None


def usual_action(steps: Transitions) -> Leaves:
    """Return a batch of one action: the mean of what is continuous, and the commonest of what is not."""
    space, usual = steps.demos.action_space, {}
    for path, values in clipped(space, steps.expert_acts).items():
        if isinstance(leaves(space)[path], Box):
            usual[path] = values.mean(0, keepdims=True)
        else:
            distinct, counts = np.unique(values, axis=0, return_counts=True)
            usual[path] = distinct[[counts.argmax()]]
    return usual


@dataclass(frozen=True)
class ActionNoise:
    epsilon: float
    """The probability of a random action."""
    held_for: int = 1
    """How many steps a random action is repeated for."""


class NoisyPolicy(Policy):
    def __init__(self, policy: Policy, noise: ActionNoise) -> None:
        super().__init__(policy.observation_space, policy.action_space)
        self._policy, self._noise = policy, noise
        self.has_memory, self.needs_masks = policy.has_memory, policy.needs_masks
        self._random = RandomPolicy(policy.observation_space, policy.action_space)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._policy.seed(seed)
        self._random.seed(seed)

    def act(self, obs: Leaves, state: Any, starts: np.ndarray, deterministic: bool) -> tuple[Leaves, Any]:
        random_actions: Leaves
        inner_state, time, random_actions = state or (None, 0, {})
        if time % self._noise.held_for == 0:
            random_actions, _ = self._random.act(obs, None, starts, False)
        if self._noise.epsilon == 1:
            return random_actions, (None, time + 1, random_actions)
        actions, inner_state = self._policy.act(obs, inner_state, starts, deterministic)
        rows = self.rng.random(len(starts)) < self._noise.epsilon
        for path, array in actions.items():
            array[rows] = random_actions[path][rows]
        return actions, (inner_state, time + 1, random_actions)


def stack(rows: list[Leaves]) -> Leaves:
    arrays = {path: np.array([row[path] for row in rows]) for path in rows[0]}
    texts = [path for path, array in arrays.items() if array.dtype.kind in "OU"]
    return arrays | {path: np.array([str(row[path]) for row in rows], object) for path in texts}
