"""Any reward, worked out over a model's transitions."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from irlkit.data.spaces import Leaves, discrete_values, flatten, unflatten
from irlkit.envs.mdp import TabularMDP
from irlkit.models.reward import Reward
from irlkit.models.state_index import TabularIndex, state_space_of
from irlkit.models.tabular_reward import TabularReward
from irlkit.solvers.base import Steps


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

    def paid(self, reward: Reward, index: TabularIndex, discount: float) -> np.ndarray:
        # An added sink has no observation.
        seen = np.where(self.next_state < index.n_states, self.next_state, self.state)
        before, after = seen_by(reward, index, self.state), seen_by(reward, index, seen)
        done, unknown = done_for(reward, index, self.state, self.action), np.zeros(len(seen))
        return Steps(before, done, after, unknown, self.ends, self.ends).paid(reward, discount)

    def expected(self, values: np.ndarray) -> np.ndarray:
        """(S, A): the mean of a value for each edge, over outcomes."""
        pairs = self.state * self.shape[1] + self.action
        return np.bincount(pairs, self.probability * values, np.prod(self.shape)).reshape(self.shape)


def own_table(reward: object, mdp: TabularMDP) -> np.ndarray | None:
    """That of a reward which was fitted over these very states."""
    if not isinstance(reward, TabularReward) or len(reward.table) != mdp.n_states:
        return None
    index, theirs = reward.index, mdp.grid
    if index.grid and theirs:
        same = all(
            np.array_equal(getattr(index.grid, name), getattr(theirs, name))
            for name in ("low", "high", "bins")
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


def seen_by(reward: Reward, index: TabularIndex, states: np.ndarray) -> Leaves:
    """Their observations, stored as the reward's own space stores them."""
    return flatten(
        state_space_of(reward.observation_space), unflatten(index.state_space, index.observations(states))
    )


def done_for(reward: Reward, index: TabularIndex, states: np.ndarray, slots: np.ndarray) -> Leaves:
    actions = index.actions(states, slots)
    return (
        flatten(reward.action_space, unflatten(index.action_space, actions))
        if "a" in reward.reads
        else actions
    )


def table_of(reward: Reward, mdp: TabularMDP, index: TabularIndex, discount: float) -> np.ndarray:
    """(S,) or (S, A), as the planners take it."""
    if (table := own_table(reward, mdp)) is not None:
        return table
    edges = Edges.of(mdp)
    return edges.expected(edges.paid(reward, index, discount))
