"""Reinforcement learning: the solvers, and the catalogue that describes them without importing them."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from irlkit.data.spaces import leaves, scalar_count, without_huge_bounds
from irlkit.errors import IrlkitError, unknown

if TYPE_CHECKING:
    from irlkit.rl.learner import Learner


@dataclass(frozen=True)
class Actions:
    description: str
    allows: Callable[[Space], bool]


def _is_bounded(leaf: Space) -> bool:
    return isinstance(leaf, Box) and bool(np.isfinite(without_huge_bounds(leaf.low, leaf.high)).all())


def _is_parameterised(space: Space) -> bool:
    others = [leaf for leaf in leaves(space).values() if not _is_bounded(leaf)]
    if len(others) != 1 or len(leaves(space)) == 1:
        return False
    return not isinstance(others[0], Box) and scalar_count(others[0]) == 1


_ANY = Actions("any actions", lambda space: True)
_DISCRETE = Actions("one discrete action", lambda space: isinstance(space, Discrete))
_BOUNDED = Actions(
    "continuous actions with bounds", lambda space: all(map(_is_bounded, leaves(space).values()))
)
_PARAMETERISED = Actions("one discrete choice and continuous numbers with bounds", _is_parameterised)


@dataclass(frozen=True)
class SolverSpec:
    name: str
    summary: str
    actions: Actions
    family: Literal["tabular", "on-policy", "off-policy", "search"]
    default_steps: int
    target: str = ""
    """Of a deep solver: its `Learner`, as module:class."""

    @property
    def learner(self) -> "type[Learner]":
        return resolve_name(f"{__name__}.{self.target}")

    @property
    def has_density(self) -> bool:
        """Whether it acts by sampling from a policy whose log π(a | s) is known."""
        return self.family == "on-policy" or self.name == "sac"

    def check_actions(self, space: Space) -> None:
        if not self.actions.allows(space):
            others = [name for name, spec in SOLVERS.items() if spec.target and spec.actions.allows(space)]
            raise IrlkitError(
                f"The solver {self.name} needs {self.actions.description}, not {space}. "
                f"These would work: {', '.join(others)}."
            )


# fmt: off
SOLVERS = {spec.name: spec for spec in (
    SolverSpec("ppo", "Proximal policy optimisation: the least wall time.", _ANY, "on-policy", 200_000, "ppo:PPO"),
    SolverSpec("a2c", "Advantage actor-critic.", _ANY, "on-policy", 300_000, "ppo:A2C"),
    SolverSpec("reinforce", "The policy gradient, with a baseline.", _ANY, "on-policy", 300_000, "reinforce:Reinforce"),
    SolverSpec("dqn", "Double dueling DQN, with prioritised replay.", _DISCRETE, "off-policy", 100_000, "dqn:DQN"),
    SolverSpec("drqn", "dqn with an LSTM, for partial observability.", _DISCRETE, "off-policy", 100_000, "dqn:DRQN"),
    SolverSpec("drrn", "dqn with defaults for choosing among sentences.", _DISCRETE, "off-policy", 100_000, "dqn:DRRN"),
    SolverSpec("sac", "Soft actor-critic: the fewest steps.", _BOUNDED, "off-policy", 20_000, "sac:SAC"),
    SolverSpec("td3", "Twin delayed DDPG.", _BOUNDED, "off-policy", 20_000, "sac:TD3"),
    SolverSpec("ddpg", "Deep deterministic policy gradient.", _BOUNDED, "off-policy", 20_000, "sac:DDPG"),
    SolverSpec("rdpg", "td3 with LSTMs, for partial observability.", _BOUNDED, "off-policy", 30_000, "rdpg:RDPG"),
    SolverSpec("paddpg", "ddpg for a choice with its numbers.", _PARAMETERISED, "off-policy", 40_000, "paddpg:PADDPG"),
    SolverSpec("gps", "Guided policy search: few steps, if all is smooth.", _BOUNDED, "off-policy", 10_000, "gps:GPS"),
    SolverSpec("alphazero", "Tree search, guided by networks that learn from it.", _DISCRETE, "search", 20_000),
    SolverSpec("value-iteration", "Exact planning in a table, or on a grid.", _DISCRETE, "tabular", 1_000_000),
    SolverSpec("q-learning", "A table of action values, off-policy.", _DISCRETE, "tabular", 300_000),
    SolverSpec("sarsa", "A table of action values, on-policy.", _DISCRETE, "tabular", 300_000),
)}
# fmt: on
DeepSolverName = Literal[
    "ppo", "a2c", "reinforce", "dqn", "drqn", "drrn", "sac", "td3", "ddpg", "rdpg", "paddpg"
]
SolverName = Literal["value-iteration", "q-learning", "sarsa", DeepSolverName]


def find_solver(name: str) -> SolverSpec:
    if name not in SOLVERS:
        raise unknown("solver", name, SOLVERS)
    return SOLVERS[name]


def make_learner(
    solver: str,
    observation_space: Space,
    action_space: Space,
    *,
    seed: int = 0,
    device: str = "auto",
    **options: object,
) -> "Learner":
    """Build a deep solver's learner, for an algorithm of your own. `options` are those of `irlkit train SOLVER`."""
    spec = find_solver(solver)
    if not spec.target:
        work = "fills a table" if spec.family == "tabular" else "searches in its environment"
        raise IrlkitError(f"{solver} {work}, and has no learner. Use a deep solver, such as dqn.")
    spec.check_actions(action_space)
    return spec.learner(
        observation_space, action_space, spec.learner.Options.checked(options), seed=seed, device=device
    )
