"""What an algorithm can need. Each function says what is lacking, or returns None."""

from collections.abc import Callable

from gymnasium.spaces import Box, Discrete, Space

from irlkit.data.demos import Demos
from irlkit.data.spaces import leaves, scalar_count, text_leaves
from irlkit.envs.mdp import MAX_GRID_AXES, has_few_states
from irlkit.rl import SOLVERS
from irlkit.tabular.index import has_destination

MAX_COLUMNS, MAX_CONTROL_COLUMNS = 1000, 50

Need = Callable[[Demos, set[str]], str | None]


def has_continuous_actions(demos: Demos) -> bool:
    return demos.has_actions and _is_continuous(demos.action_space)


def _is_continuous(space: Space) -> bool:
    return all(isinstance(leaf, Box) for leaf in leaves(space).values())


def actions(demos: Demos, given: set[str]) -> str | None:
    return None if demos.has_actions else "actions, and these demonstrations hold states only"


def no_text(demos: Demos, given: set[str]) -> str | None:
    return (
        "observations of numbers or labels, and not free text"
        if text_leaves(demos.observation_space)
        else None
    )


def a_model(demos: Demos, given: set[str]) -> str | None:
    """Need a tabular model that is given, or can be read, discretised or estimated."""
    if "mdp" in given:
        return None
    if not demos.has_actions:
        return None if "env" in given else "actions, or a deterministic model (--mdp) to infer them from"
    if not isinstance(demos.action_space, Discrete):
        return f"one discrete action, not {type(demos.action_space).__name__}"
    if has_few_states(demos.observation_space) or (
        has_destination(demos.observation_space) and "env" in given
    ):
        return None
    return f"discrete states, or observations of at most {MAX_GRID_AXES} numbers"


def a_model_or_rows(demos: Demos, given: set[str]) -> str | None:
    """Need a tabular model, or else a log that maxent can fit on rows or by the local likelihood."""
    if lack := no_text(demos, given):
        return lack
    if has_continuous_actions(demos) and "mdp" not in given:
        if not _is_continuous(demos.observation_space):
            return "one discrete action, or else observations that are all continuous numbers"
        count = scalar_count(demos.observation_space) + scalar_count(demos.action_space)
        return (
            None
            if count <= MAX_CONTROL_COLUMNS
            else f"at most {MAX_CONTROL_COLUMNS} columns with continuous actions"
        )
    if "mdp" in given or not (demos.has_actions and isinstance(demos.action_space, Discrete)):
        return a_model(demos, given)
    return (
        None if scalar_count(demos.observation_space) <= MAX_COLUMNS else f"at most {MAX_COLUMNS:,} columns"
    )


def a_model_or_a_simulator(demos: Demos, given: set[str]) -> str | None:
    lack = a_model(demos, given)
    return no_text(demos, given) or (
        lack and a_simulator(demos, given) and f"a simulator (--env), or else {lack}"
    )


def a_simulator(demos: Demos, given: set[str]) -> str | None:
    return None if "env" in given else "a simulator (--env)"


def an_expert(demos: Demos, given: set[str]) -> str | None:
    if "expert" in given:
        return None
    return (
        "an expert to ask (--expert builtin, file.py:function, an SB3 .zip, or keyboard to answer yourself)"
    )


def judgements(demos: Demos, given: set[str]) -> str | None:
    if given & {"comparisons", "ranking", "teacher"}:
        return None
    return "judgements of what is better (--comparisons, which `irlkit compare` collects; --ranking; or --teacher)"


def rewards(demos: Demos, given: set[str]) -> str | None:
    return None if demos.table["has_rewards"].any() else "rewards, and these demonstrations have none"


def some_reward(demos: Demos, given: set[str]) -> str | None:
    if "reward" in given or not rewards(demos, given):
        return None
    return "logged rewards, or a recovered one (--reward RUN, from maxent, airl or preferences)"


def bounded_actions(demos: Demos, given: set[str]) -> str | None:
    if SOLVERS["sac"].actions.allows(demos.action_space) or not demos.has_actions:
        return None
    return "continuous actions with bounds (for a discrete one, fit dqfd)"


def one_discrete_action(demos: Demos, given: set[str]) -> str | None:
    if isinstance(demos.action_space, Discrete) or not demos.has_actions:
        return None
    return "one discrete action (for continuous ones, fit ddpgfd)"
