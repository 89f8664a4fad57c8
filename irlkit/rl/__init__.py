"""Ways to find a good policy for a reward, and the catalogue that describes them without importing them."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal

from gymnasium.spaces import Box, Discrete, Space

from irlkit.data.spaces import leaves
from irlkit.errors import IrlkitError, unknown


@dataclass(frozen=True)
class Actions:
    description: str
    allows: Callable[[Space], bool]


def _is_bounded(leaf: Space) -> bool:
    return isinstance(leaf, Box) and leaf.is_bounded()


_ANY = Actions("any actions", lambda space: True)
_ONE_CHOICE = Actions("one discrete action", lambda space: isinstance(space, Discrete))
_BOUNDED = Actions(
    "continuous actions with bounds", lambda space: all(map(_is_bounded, leaves(space).values()))
)
_UNMIXED = Actions(
    "actions that are all discrete or all continuous",
    lambda space: len({isinstance(leaf, Box) for leaf in leaves(space).values()}) == 1,
)


@dataclass(frozen=True)
class SolverKind:
    name: str
    summary: str
    target: str
    """Its class, which has `Options` and is made from a `Setup` and those."""
    actions: Actions
    family: Literal["tabular", "on-policy", "off-policy"]
    default_steps: int

    @property
    def implementation(self) -> Any:
        return resolve_name(f"{__name__}.{self.target}")

    def check_actions(self, space: Space) -> None:
        if not self.actions.allows(space):
            others = [
                name
                for name, kind in SOLVERS.items()
                if kind.family != "tabular" and kind.actions.allows(space)
            ]
            raise IrlkitError(
                f"The solver {self.name} needs {self.actions.description}, not {space}. "
                f"These would work: {', '.join(others)}."
            )


SOLVERS = {
    kind.name: kind
    for kind in (
        SolverKind(
            "ppo",
            "Proximal policy optimisation: the least wall time.",
            "ppo:Ppo",
            _UNMIXED,
            "on-policy",
            200_000,
        ),
        SolverKind("a2c", "Advantage actor-critic.", "ppo:A2c", _UNMIXED, "on-policy", 300_000),
        SolverKind(
            "reinforce",
            "The plain policy gradient, with a baseline.",
            "reinforce:Reinforce",
            _ANY,
            "on-policy",
            300_000,
        ),
        SolverKind(
            "dqn",
            "Deep Q-learning: double, dueling, prioritised, n-step.",
            "dqn:Dqn",
            _ONE_CHOICE,
            "off-policy",
            100_000,
        ),
        SolverKind(
            "drqn",
            "dqn with a memory, for tasks that hide part of their state.",
            "dqn:Drqn",
            _ONE_CHOICE,
            "off-policy",
            100_000,
        ),
        SolverKind(
            "sac",
            "Soft actor-critic: the fewest steps.",
            "sac:Sac",
            _BOUNDED,
            "off-policy",
            20_000,
        ),
        SolverKind("td3", "Twin delayed DDPG.", "sac:Td3", _BOUNDED, "off-policy", 20_000),
        SolverKind(
            "ddpg",
            "Deep deterministic policy gradient.",
            "sac:Ddpg",
            _BOUNDED,
            "off-policy",
            20_000,
        ),
        SolverKind(
            "value-iteration",
            "Exact planning in the environment's table, or on a grid.",
            "tabular:Planning",
            _ONE_CHOICE,
            "tabular",
            1_000_000,
        ),
        SolverKind(
            "q-learning",
            "A table of action values, off-policy.",
            "tabular:QLearning",
            _ONE_CHOICE,
            "tabular",
            300_000,
        ),
        SolverKind(
            "sarsa", "A table of action values, on-policy.", "tabular:Sarsa", _ONE_CHOICE, "tabular", 300_000
        ),
    )
}

DeepSolverName = Literal["ppo", "a2c", "reinforce", "dqn", "drqn", "sac", "td3", "ddpg"]
SolverName = Literal["value-iteration", "q-learning", "sarsa", DeepSolverName]


def find_solver(name: str) -> SolverKind:
    if name not in SOLVERS:
        raise unknown("solver", name, SOLVERS)
    return SOLVERS[name]


def usual_deep_solver(actions: Space) -> str:
    return "ppo" if SOLVERS["ppo"].actions.allows(actions) else "reinforce"
