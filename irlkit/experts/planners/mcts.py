"""Monte Carlo tree search with upper confidence bounds (Kocsis and Szepesvári, 2006).

The subtree of what really happened is kept, which lets the search reach further than one step's simulations could.
With a guide, the search is that of guided.py.
"""

import math
from functools import partial
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from pydantic import Field, NonNegativeFloat, PositiveInt

from irlkit.data.spaces import Leaves, mismatch_either_way, take
from irlkit.errors import IrlkitError
from irlkit.experts.planners import Planner
from irlkit.experts.planners.copies import EnvCopier
from irlkit.experts.planners.tree import Node, Tree
from irlkit.files import PathLike
from irlkit.models.reward import Reward
from irlkit.options import BaseOptions, Input
from irlkit.runs.run import Run, as_run

if TYPE_CHECKING:
    from irlkit.models.policy_value import PolicyValueNetwork

_ROLLOUT_EPSILON = 0.5
_MAX_ROLLOUT_INPUTS = 100


class MCTSOptions(BaseOptions):
    simulations: PositiveInt = 20
    """New simulations at each step."""
    horizon: PositiveInt = 100
    """The most steps in a simulation."""
    exploration: NonNegativeFloat | None = None
    """The weight of the bonus, against values that are scaled from 0 to 1. By default 1, or 1.25 with a guide."""
    discount: float = Field(default=0.99, gt=0, le=1)
    """The discount factor γ."""
    guide: Input = None
    """A run of alphazero. Its networks guide the search and replace the rollouts, and its discount holds."""


class RolloutPolicy:
    """The policy beyond the tree: ε-greedy on a ridge regression of the search's own choices in this episode.

    Purely random play soon fails wherever balance matters, and so never meets the dangers that lie further on.
    """

    def __init__(self, space: gym.Space, n_actions: int) -> None:
        is_vector = isinstance(space, Box) and space.low.ndim == 1 and space.low.size <= _MAX_ROLLOUT_INPUTS
        size = 1 + (gym.spaces.flatdim(space) if is_vector else 0)
        self._n_examples = 0
        self._gram, self._targets = np.zeros((size, size)), np.zeros((size, n_actions))
        self._weights: np.ndarray | None = None

    def act(self, obs: object, available: list[int], action_draw: float, epsilon_draw: float) -> int:
        """Choose one of the available actions' indices, given two uniform draws."""
        if self._weights is None or epsilon_draw < _ROLLOUT_EPSILON:
            return available[int(action_draw * len(available))]
        return max(available, key=(obs @ self._weights[1:] + self._weights[0]).tolist().__getitem__)

    def update(self, obs: Leaves, action: int) -> None:
        if len(self._gram) == 1:
            return
        inputs = np.append(1.0, obs[""])
        self._n_examples += 1
        self._gram += np.outer(inputs, inputs)
        self._targets[:, action] += inputs
        if self._n_examples >= 4 * len(inputs):
            ridge = np.diag(0.01 * self._gram.diagonal() + 1e-12)
            self._weights = np.linalg.solve(self._gram + ridge, self._targets)


class MCTS(Planner):
    Options = MCTSOptions

    def __init__(self, env: gym.Env, reward: Reward | None, options: MCTSOptions) -> None:
        super().__init__(env, reward)
        if not isinstance(env.action_space, Discrete):
            raise IrlkitError(f"mcts needs one discrete action, not {env.action_space}. Use cem or ilqr.")
        self._options = options
        self._copier = EnvCopier(env, self.rng)
        self._first_action, self._n_actions = int(env.action_space.start), int(env.action_space.n)
        self._guide = None if options.guide is None else _guide_in(options.guide, env)

    def _plan(self, obs: Leaves, warm_start: Node | None) -> tuple[int, Node]:
        obs = take(obs, 0)
        root = self._guided_search(obs, self._guide) if self._guide else self._search(obs, warm_start)
        return self._first_action + root.actions[root.best], root

    def _search(self, obs: Leaves, last_root: Node | None) -> Node:
        tree = Tree(self._copier, obs, self.reward, self._options.discount)
        if last_root is None:
            self._rollout_policy = RolloutPolicy(self.observation_space, self._n_actions)
        else:
            tree.reuse(last_root)
        for _ in range(self._options.simulations):
            self._simulate(tree)
        self._rollout_policy.update(obs, tree.root.actions[tree.root.best])
        return tree.root

    def _simulate(self, tree: Tree) -> None:
        """Descend the tree, add a leaf, roll out, and backpropagate."""
        simulation, options = tree.begin(), self._options
        draws = self.rng.random((options.horizon, 2)).tolist()
        c = (1.0 if options.exploration is None else options.exploration) * tree.spread
        tree.descend(simulation, partial(self._select, c=c), options.horizon)
        for pair in draws[len(simulation.actions) :]:
            if simulation.done:
                break
            tree.step(
                simulation, self._rollout_policy.act(simulation.obs, tree.available(simulation.env), *pair)
            )
        tree.backpropagate(simulation)

    def _select(self, node: Node, c: float) -> int:
        """Take an untried action if there is one, and otherwise the one with the highest upper confidence bound."""
        if 0 in node.visits:
            return int(self.rng.choice([i for i, visits in enumerate(node.visits) if not visits]))
        log_visits = math.log(sum(node.visits))
        return max(
            range(len(node.actions)),
            key=lambda i: node.q_values[i] + c * math.sqrt(log_visits / node.visits[i]),
        )

    def _guided_search(self, obs: Leaves, guide: "PolicyValueNetwork") -> Node:
        from irlkit.experts.planners.guided import EXPLORATION, search

        options = self._options
        tree = Tree(self._copier, obs, self.reward, guide.discount, guide.self_play)
        search(
            [tree],
            guide,
            options.simulations,
            EXPLORATION if options.exploration is None else options.exploration,
        )
        return tree.root


def _guide_in(source: Run | PathLike, env: gym.Env) -> "PolicyValueNetwork":
    from irlkit.models.policy_value import PolicyWithValue  # Only a guided search waits for torch.

    policy = as_run(source).policy
    if not isinstance(policy, PolicyWithValue):
        raise IrlkitError(
            "The guide of mcts must be a run of alphazero, which has a value network beside its policy."
        )
    for kind in ("observation_space", "action_space"):
        if problem := mismatch_either_way(getattr(policy, kind), getattr(env, kind)):
            raise IrlkitError(f"The guide does not fit the environment: {problem}.")
    return policy.guide
