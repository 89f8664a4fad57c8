"""Monte Carlo tree search with upper confidence bounds (Kocsis and Szepesvári, 2006), and random play at the leaves.

A node's children are told apart by the observation that followed, so luck is planned for. The subtree of what
really happened is kept, which lets the search reach further than one step's simulations could.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete
from pydantic import Field, NonNegativeFloat, PositiveInt

from irlkit.data.spaces import Leaves, flatten, take
from irlkit.errors import IrlkitError, blaming
from irlkit.models.policy import stack
from irlkit.models.reward import Reward
from irlkit.options import Settings
from irlkit.solvers.base import Steps
from irlkit.solvers.control.copies import Copier
from irlkit.solvers.control.planner import Planner


class MctsOptions(Settings):
    simulations: PositiveInt = 30
    """New ones at each step."""
    horizon: PositiveInt = 100
    """The most steps in a simulation."""
    exploration: NonNegativeFloat = 0.5
    """The weight of the confidence bound, against values that are scaled from 0 to 1."""
    discount: float = Field(default=0.99, gt=0, le=1)
    """What a reward is worth for each step that it lies ahead."""


@dataclass(eq=False)
class Node:
    tries: list[int]
    values: list[float]
    """The mean return that followed each action."""
    children: dict[tuple[int, bytes], "Node"] = field(default_factory=dict)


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
        self._range = [math.inf, -math.inf]

    def _plan(self, observation: Leaves, carried: Any) -> tuple[Any, Any]:
        seen = take(observation, 0)
        # Someone else may have acted, so the last root's children are matched by what is seen alone.
        kept = [child for (_, key), child in carried.children.items() if key == _key(seen)] if carried else []
        root = max(kept, key=lambda node: sum(node.tries)) if kept else self._leaf()
        self._range = [math.inf, -math.inf]
        for _ in range(self._options.simulations):
            self._simulate(root, seen)
        return self._first + max(
            range(self._count), key=lambda slot: (root.tries[slot], root.values[slot])
        ), root

    def _simulate(self, root: Node, start: Leaves) -> None:
        twin, options = self._copier.fresh(), self._options
        node: Node | None = root
        path, seen, slots, rewards, ended = [], [start], [], [], False
        for slot in self.rng.integers(self._count, size=options.horizon).tolist():
            slot = self._most_promising(node) if node else slot
            with blaming("the environment"):
                after, paid, ended, _, _ = twin.step(self._first + slot)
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
            if ended:
                break
        ends = (np.arange(len(slots)) == len(slots) - 1) & bool(ended)
        before, then = (stack(seen[:-1]), stack(seen[1:])) if self.reward else ({}, {})
        steps = Steps(before, {"": self._first + np.array(slots)}, then, np.array(rewards), ends, ends)
        total = 0.0
        for time, earned in reversed(list(enumerate(steps.paid(self.reward, options.discount).tolist()))):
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
