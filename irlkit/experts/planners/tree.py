"""A search tree over copies of an environment, for one player or for two who take turns.

A node's children are told apart by the observation that followed, so chance is planned for. In a game for two, the
environment's `to_play` says whose move it is, and one player's reward is the other's loss.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np

from irlkit.data.batch import Batch
from irlkit.data.spaces import Leaves, category_ranges, flatten
from irlkit.envs.wrappers import action_mask
from irlkit.errors import user_code_errors
from irlkit.experts.planners.copies import EnvCopier
from irlkit.models.policy import stack
from irlkit.models.reward import Reward, relabel


@dataclass(eq=False)
class Node:
    """Its lists have an entry for each available action. Values are those of the player whose move it is."""

    actions: list[int]
    """Counting from 0."""
    player: Hashable
    visits: list[int]
    q_values: list[float]
    """The mean return that followed each action."""
    priors: list[float] = field(default_factory=list)
    value: float = 0.0
    """A network's estimate, in a search that has one. So are `priors`."""
    children: dict[tuple[int, Hashable], "Node"] = field(default_factory=dict)

    @property
    def best(self) -> int:
        """The position of the most visited action."""
        return max(range(len(self.actions)), key=lambda i: (self.visits[i], self.q_values[i]))


@dataclass(eq=False)
class Simulation:
    """One way down the tree and, if the search rolls out, beyond it."""

    env: gym.Env
    leaf: Node
    """The last node that it reached. An episode's end has none."""
    observations: list[Leaves]
    """Beyond the tree they are kept only for a recovered reward."""
    path: list[tuple[Node, int]] = field(default_factory=list)
    """Each node that was passed, and the position of the action that was taken in it."""
    actions: list[int] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    players: list[Hashable] = field(default_factory=list)
    obs: object = None
    """The latest observation, as the environment gave it."""
    terminated: bool = False
    done: bool = False


class Tree:
    def __init__(
        self, copier: EnvCopier, obs: Leaves, reward: Reward | None, discount: float, self_play: bool = False
    ) -> None:
        """Start a tree at the environment's present state. `self_play` stops its copies' own opponent from moving."""
        env = copier.env
        self._copier, self.obs, self._reward, self._discount = copier, obs, reward, discount
        self._self_play, self._has_turns = self_play, is_for_two(env)
        self._observation_space = env.observation_space
        (self._first_action,), (self._n_actions,) = (
            each.tolist() for each in category_ranges(env.action_space)
        )
        self._has_masks = action_mask(env) is not None
        self.root = self._node_at(env)
        self._min_return, self._max_return = math.inf, -math.inf

    @property
    def spread(self) -> float:
        """The range of the returns so far, which is the unit of the bonus for exploring."""
        return max(self._max_return - self._min_return, 1e-9)

    def reuse(self, last_root: Node) -> None:
        """Go on from an earlier search. Someone else may have acted, so its children are matched by observation."""
        key, root = _key(self.obs), self.root
        subtrees = [
            child
            for (_, each), child in last_root.children.items()
            if (each, child.actions, child.player) == (key, root.actions, root.player)
        ]
        self.root = max(subtrees, key=lambda node: sum(node.visits), default=root)

    def begin(self) -> Simulation:
        env = self._copier.copy()
        if self._self_play:
            set_self_play(env, True)
        return Simulation(env, self.root, [self.obs])

    def descend(
        self, simulation: Simulation, select: Callable[[Node], int], horizon: float = math.inf
    ) -> None:
        """Follow `select` until a node is added, the episode ends or the horizon is reached."""
        is_new = False
        while not (is_new or simulation.done or len(simulation.actions) >= horizon):
            node = simulation.leaf
            simulation.path.append((node, position := select(node)))
            self.step(simulation, node.actions[position], keep_obs=True)
            if simulation.terminated:
                return
            key = position, _key(simulation.observations[-1])
            if is_new := key not in node.children:
                node.children[key] = self._node_at(simulation.env)
            simulation.leaf = node.children[key]

    def step(self, simulation: Simulation, action: int, keep_obs: bool = False) -> None:
        simulation.players.append(self._player(simulation.env))
        simulation.actions.append(self._first_action + action)
        with user_code_errors("the environment"):
            simulation.obs, reward, terminated, truncated, _ = simulation.env.step(simulation.actions[-1])
        simulation.rewards.append(float(reward))
        simulation.terminated, simulation.done = bool(terminated), bool(terminated or truncated)
        if keep_obs or self._reward:  # A copy, since environments reuse their buffers.
            obs = flatten(self._observation_space, simulation.obs)
            simulation.observations.append({path: array.copy() for path, array in obs.items()})

    def backpropagate(self, simulation: Simulation, leaf_value: float = 0.0) -> None:
        """Average the simulation's returns into its path. `leaf_value` stands for all that would follow it."""
        rewards = self._rewards_of(simulation)
        player = self.root.player
        total = leaf_value if simulation.leaf.player == player else -leaf_value
        for t in reversed(range(len(rewards))):
            sign = 1 if simulation.players[t] == player else -1
            total = sign * rewards[t] + self._discount * total
            if t < len(simulation.path):
                node, i = simulation.path[t]
                node.visits[i] += 1
                node.q_values[i] += (sign * total - node.q_values[i]) / node.visits[i]
                self._min_return = min(self._min_return, total)
                self._max_return = max(self._max_return, total)

    def available(self, env: gym.Env) -> list[int]:
        mask = action_mask(env) if self._has_masks else None
        return list(range(self._n_actions)) if mask is None else mask.nonzero()[0].tolist()

    def _rewards_of(self, simulation: Simulation) -> list[float]:
        if self._reward is None and math.isfinite(sum(simulation.rewards)):
            return simulation.rewards
        count, observations = len(simulation.actions), simulation.observations
        ends = (np.arange(count) == count - 1) & simulation.terminated
        batch = Batch(
            obs=stack(observations[:-1]) if self._reward else {},
            actions={"": np.array(simulation.actions)},
            next_obs=stack(observations[1:]) if self._reward else {},
            rewards=np.array(simulation.rewards),
            terminated=ends,
            dones=ends,
        )
        return relabel(batch, self._reward, self._discount).tolist()

    def _node_at(self, env: gym.Env) -> Node:
        actions = self.available(env)
        return Node(actions, self._player(env), [0] * len(actions), [0.0] * len(actions))

    def _player(self, env: gym.Env) -> Hashable:
        return env.get_wrapper_attr("to_play") if self._has_turns else 0


def is_for_two(env: gym.Env) -> bool:
    return env.has_wrapper_attr("to_play")


def set_self_play(env: gym.Env, value: bool) -> None:
    """Switch a game's own opponent off or on, if it has one."""
    env.set_wrapper_attr("self_play", value, force=False)


def _key(obs: Leaves) -> Hashable:
    arrays = map(np.asarray, obs.values())
    return tuple(str(array) if array.dtype.kind in "OU" else array.tobytes() for array in arrays)
