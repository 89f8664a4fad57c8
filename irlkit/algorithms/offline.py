"""What iql and fitted Q evaluation share: a log's rewards, a critic's inputs, and units for the values."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor
from torch.nn import functional

from irlkit.algorithms.logged_steps import rewarded, with_likely_endings
from irlkit.data.demos import Demos
from irlkit.data.relabelling import recoded
from irlkit.data.spaces import Leaves, scalar_count
from irlkit.data.transitions import Transitions
from irlkit.errors import IrlkitError, listing
from irlkit.models.encoder import as_tensors
from irlkit.models.heads import CategoricalHead
from irlkit.models.neural_policy import PolicyNetwork
from irlkit.models.reward import Reward, relabel
from irlkit.runs.rewards import reward_in
from irlkit.runs.run import load_run

_NUMBERS_AT_ONCE = 2**22
_NEARLY_ALL = 0.75


def reward_for(demos: Demos, source: object, features: object = None) -> Reward | None:
    """Return the reward of a run or its folder, after checking that it reads these demonstrations' columns."""
    source = load_run(source) if isinstance(source, str | os.PathLike) else source
    reward = reward_in(source, features, demos.schema)
    if reward and reward.schema:
        given, expected = demos.schema.observation_columns, reward.schema.observation_columns
        if given != expected and set(given) == set(expected):
            raise IrlkitError(
                f"The reward reads these columns in another order. Import them with --obs in this order: "
                f"{listing(expected)}."
            )
    return reward


def with_rewards(
    steps: Transitions, reward: Reward | None, discount: float
) -> tuple[Transitions, np.ndarray]:
    """Return the steps that have a reward, and their rewards: those of `reward`, or else the logged ones.

    A recovered reward's level is arbitrary, so under it episodes of unlike lengths are not taken to have terminated.
    """
    if reward is None:
        steps = rewarded(steps)
        rewards = steps.rewards.astype(float)
        return with_likely_endings(_ended_if_rewarded_last(steps, rewards)), rewards
    in_its_labels = _in_labels_of(reward, steps)
    rewards = np.concatenate(
        [relabel(in_its_labels[rows].batch(), reward, discount) for rows in blocks(steps)]
    )
    return _ended_if_rewarded_last(steps, rewards), rewards


def ending_values(last_steps: Transitions, reward: Reward, discount: float) -> np.ndarray:
    steps = _in_labels_of(reward, last_steps)
    return reward.ending_values(steps.next_obs, discount, steps.obs)


def _in_labels_of(reward: Reward, steps: Transitions) -> Transitions:
    action_space = reward.action_space if "a" in reward.reads else steps.demos.action_space
    return replace(steps, demos=recoded(steps.demos, reward.observation_space, action_space))


def _ended_if_rewarded_last(steps: Transitions, rewards: np.ndarray) -> Transitions:
    """Mark last steps with no known outcome as terminations, if leaving them out would lose nearly all the reward.

    That is so where each row is a decision on its own, or where an episode's result is logged on its last row.
    """
    is_open = ~(steps.has_next | steps.terminated)
    variation = (rewards - np.median(rewards)) ** 2
    if not (is_open.all() or variation[is_open].sum() > _NEARLY_ALL * variation.sum()):
        return steps
    table = steps.demos.table.copy()
    table["terminated"][steps.episode[is_open]] = True
    return replace(steps, demos=replace(steps.demos, table=table))


def blocks(steps: Transitions, multiple: int = 1) -> Iterator[slice]:
    """Cut the steps into slices that are small enough to read at once, each a `multiple` of steps long."""
    width = max(256, scalar_count(steps.demos.observation_space))
    size = multiple * max(1, _NUMBERS_AT_ONCE // width // multiple)
    return (slice(start, start + size) for start in range(0, len(steps), size))


def action_inputs(network: PolicyNetwork, actions: Leaves, obs: Leaves) -> Tensor:
    """Return one vector for each action: continuous parts in the network's units, and discrete ones as one-hots."""
    device = network.layers[0].weight.device
    targets = network.targets(as_tensors(actions, device), as_tensors(obs, device))
    parts: list[Tensor] = []
    for path, head in network.heads.items():
        if isinstance(head, CategoricalHead):
            parts += map(functional.one_hot, targets[path].T, head.counts)
        else:
            parts.append(targets[path])
    return torch.cat(parts, 1).float()


def returns_to_go(rewards: np.ndarray, episodes: np.ndarray, discount: float) -> np.ndarray:
    """Sum the discounted rewards from each step to the last of its episode. `episodes` is sorted."""
    to_the_end_of_the_log = np.append(lfilter([1], [1, -discount], rewards[::-1])[::-1], 0)
    ends = episodes.searchsorted(episodes, side="right")
    later_episodes = discount ** (ends - np.arange(len(rewards))) * to_the_end_of_the_log[ends]
    return to_the_end_of_the_log[:-1] - later_episodes


@dataclass(frozen=True)
class ValueScale:
    """Value = centre + spread · a network's output. The spread is 0 if every step has the same value."""

    centre: float
    spread: float

    @classmethod
    def of(cls, steps: Transitions, rewards: np.ndarray, discount: float) -> Self:
        """Take the constant value whose TD errors sum to zero, and the deviation of the returns from it."""
        decay_rates = 1 - discount * ~steps.terminated
        centre = float(rewards.sum() / decay_rates.sum())
        spread = float(
            np.sqrt(np.mean(returns_to_go(rewards - decay_rates * centre, steps.episode, discount) ** 2))
        )
        return cls(centre, spread if spread > 1e-9 * abs(centre) else 0.0)

    def rewards(self, rewards: np.ndarray, discounts: np.ndarray) -> np.ndarray:
        """Rescale rewards so that values are in the network's units. Unlike r − r̄, this keeps an ending's value."""
        return (rewards - (1 - discounts) * self.centre) / (self.spread or 1)
