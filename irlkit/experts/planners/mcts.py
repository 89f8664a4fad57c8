"""Monte Carlo tree search with upper confidence bounds (Kocsis and Szepesvári, 2006).

A node's children are told apart by the observation that followed, so luck is planned for. The subtree of what
really happened is kept, which lets the search reach further than one step's simulations could.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from pydantic import Field, NonNegativeFloat, PositiveInt

from irlkit.data.batch import Batch
from irlkit.data.spaces import Leaves, flatten, take
from irlkit.errors import IrlkitError, user_code_errors
from irlkit.experts.planners.copies import Copier
from irlkit.experts.planners.planner import Planner
from irlkit.models.policy import stack
from irlkit.models.reward import Reward, relabel
from irlkit.options import BaseOptions

_SLIPS, _MOST_INPUTS = 0.5, 100


class MctsOptions(BaseOptions):
    simulations: PositiveInt = 20
    """New ones at each step."""
    horizon: PositiveInt = 100
    """The most steps in a simulation."""
    exploration: NonNegativeFloat = 1.0
    """The weight of the confidence bound, against values that are scaled from 0 to 1."""
    discount: float = Field(default=0.99, gt=0, le=1)
    """What a reward is worth for each step that it lies ahead."""


@dataclass(eq=False)
class Node:
    tries: list[int]
    values: list[float]
    """The mean return that followed each action."""
    children: dict[tuple[int, bytes], "Node"] = field(default_factory=dict)


class Habit:
    """What is played beyond the tree: a linear guess at the search's own choices in this episode, with slips.

    Purely random play soon fails wherever balance matters, and so never meets the dangers that lie further on.
    """

    def __init__(self, space: gym.Space, count: int) -> None:
        self._count, self._seen = count, 0
        size = (
            space.shape[0]
            if isinstance(space, Box) and len(space.shape) == 1 and space.shape[0] <= _MOST_INPUTS
            else 0
        )
        self._products, self._sums = np.zeros((size + 1, size + 1)), np.zeros((size + 1, count))
        self._weights: np.ndarray | None = None

    def choose(self, observation: Any, guess: float, luck: float) -> int:
        if self._weights is None or luck < _SLIPS:
            return int(guess * self._count)
        return int((observation @ self._weights[1:] + self._weights[0]).argmax())

    def learn(self, observation: Leaves, slot: int) -> None:
        if len(self._products) == 1:
            return
        inputs, self._seen = np.append(1.0, observation[""]), self._seen + 1
        self._products += np.outer(inputs, inputs)
        self._sums[:, slot] += inputs
        if self._seen >= 4 * len(inputs):
            ridge = np.diag(0.01 * self._products.diagonal() + 1e-12)
            self._weights = np.linalg.solve(self._products + ridge, self._sums)


class Mcts(Planner):
    Options = MctsOptions

    def __init__(self, env: gym.Env, reward: Reward | None, options: MctsOptions) -> None:
        super().__init__(env, reward)
        if not isinstance(env.action_space, Discrete):
            raise IrlkitError(f"mcts needs one discrete action, not {env.action_space}. Use cem or ilqr.")
        self._options, self._copier = options, Copier(env)
        self.rng, self._first, self._count = (
            self._copier.rng,
            int(env.action_space.start),
            int(env.action_space.n),
        )
        self._range, self._habit = [math.inf, -math.inf], Habit(env.observation_space, self._count)

    def _plan(self, observation: Leaves, carried: Any) -> tuple[Any, Any]:
        seen = take(observation, 0)
        # Someone else may have acted, so the last root's children are matched by what is seen alone.
        kept = [child for (_, key), child in carried.children.items() if key == _key(seen)] if carried else []
        if carried is None:
            self._habit = Habit(self.observation_space, self._count)
        root = max(kept, key=lambda node: sum(node.tries)) if kept else self._leaf()
        self._range = [math.inf, -math.inf]
        for _ in range(self._options.simulations):
            self._simulate(root, seen)
        best = max(range(self._count), key=lambda slot: (root.tries[slot], root.values[slot]))
        self._habit.learn(seen, best)
        return self._first + best, root

    def _simulate(self, root: Node, start: Leaves) -> None:
        twin, options = self._copier.fresh(), self._options
        node: Node | None = root
        after = None
        path, seen, slots, rewards, ended = [], [start], [], [], False
        for guess, luck in self.rng.random((options.horizon, 2)).tolist():
            slot = self._most_promising(node) if node else self._habit.choose(after, guess, luck)
            with user_code_errors("the environment"):
                after, paid, ended, truncated, _ = twin.step(self._first + slot)
            slots.append(slot)
            rewards.append(float(paid))
            if node or self.reward:
                seen.append(
                    {name: array.copy() for name, array in flatten(self.observation_space, after).items()}
                )
            if node:
                path.append(node)
                parent, key = node, (slot, _key(seen[-1]))
                if (node := parent.children.get(key)) is None:
                    parent.children[key] = self._leaf()
            if ended or truncated:
                break
        ends = (np.arange(len(slots)) == len(slots) - 1) & bool(ended)
        before, then = (stack(seen[:-1]), stack(seen[1:])) if self.reward else ({}, {})
        steps = Batch(before, {"": self._first + np.array(slots)}, then, np.array(rewards), ends, ends)
        total = 0.0
        for time, earned in reversed(list(enumerate(relabel(steps, self.reward, options.discount).tolist()))):
            total = earned + options.discount * total
            if time < len(path):
                visited, slot = path[time], slots[time]
                visited.tries[slot] += 1
                visited.values[slot] += (total - visited.values[slot]) / visited.tries[slot]
                self._range = [min(self._range[0], total), max(self._range[1], total)]

    def _most_promising(self, node: Node) -> int:
        if 0 in node.tries:
            return int(self.rng.choice([slot for slot, tries in enumerate(node.tries) if not tries]))
        weight, log_tries = (
            self._options.exploration * max(self._range[1] - self._range[0], 1e-9),
            math.log(sum(node.tries)),
        )
        return max(
            range(self._count),
            key=lambda slot: node.values[slot] + weight * math.sqrt(log_tries / node.tries[slot]),
        )

    def _leaf(self) -> Node:
        return Node([0] * self._count, [0.0] * self._count)


def _key(observation: Leaves) -> bytes:
    return b"".join(np.asarray(array).tobytes() for array in observation.values())
