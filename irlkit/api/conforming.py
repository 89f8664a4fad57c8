"""Putting imported demonstrations right with what their environment is known to do."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from irlkit.api.simulated_checks import states_follow_actions, with_simulated_endings
from irlkit.data.demos import Demos
from irlkit.data.editing import pair_actions_with_earlier_states
from irlkit.data.relabelling import recoded
from irlkit.data.spaces import leaves
from irlkit.envs.probe import Probe
from irlkit.envs.task import Task, check_fits, time_limit_of
from irlkit.errors import warn

_MOST_STEPS_TO_SIMULATE = 200_000


def in_spaces_of(env: gym.Env, demos: Demos) -> Demos:
    check_fits(demos.schema, env, "the demonstrations")
    return recoded(
        demos, env.observation_space, env.action_space if demos.has_actions else demos.action_space
    )


def in_task(task: Task, demos: Demos) -> Demos:
    with task.make() as env:
        demos = with_time_limit(in_spaces_of(env, demos), time_limit_of(env))
    return replace(demos, schema=replace(demos.schema, task=task.to_json()))


def with_time_limit(demos: Demos, limit: int | None) -> Demos:
    """An episode that lasts exactly as long as the limit was cut off by it."""
    table = demos.table.copy()
    at_limit = demos.lengths == limit
    if table["truncated"].any():  # The source tells the two apart itself.
        at_limit &= ~table["terminated"]
    table["truncated"] |= at_limit
    table["terminated"] &= ~at_limit
    table["partial"] &= ~at_limit
    ended = table["terminated"] | table["truncated"]
    table["partial"][-1] |= len(table) > 1 and ended[:-1].all() and not ended[-1]
    return replace(demos, table=table)


def checked_against(env: gym.Env, demos: Demos, state_after_action: bool | None) -> Demos:
    limit, shifted = time_limit_of(env), bool(state_after_action)
    if demos.has_actions and demos.steps <= _MOST_STEPS_TO_SIMULATE and Probe.works_on(env):
        probe = Probe(env)
        if state_after_action is None and states_follow_actions(probe, demos):
            warn(
                "The simulator shows that each row holds the state after its action, so actions were paired with "
                "the row before, and each episode's first action was left out. To undo this, add "
                "--no-state-after-action."
            )
            demos, shifted = pair_actions_with_earlier_states(demos), True
        demos = with_simulated_endings(probe, demos)
    if limit and demos.lengths.max() > limit + 1:
        warn(
            f"An episode has {demos.lengths.max():,} steps, past the limit of {limit:,}. Is a boundary unmarked?"
        )
    # Rows that hold the state after their action have lost the first step by now.
    demos = with_time_limit(demos, limit and limit - (shifted and limit not in demos.lengths))
    _note_clipping(demos)
    return _marking_a_late_start(env, demos)


def _marking_a_late_start(env: gym.Env, demos: Demos) -> Demos:
    """A log can begin mid-episode. Then its first observation is far from every reset, unlike the others'."""
    column = demos.columns.get("observations")
    if len(demos) < 3 or not isinstance(env.observation_space, Box) or not isinstance(column, np.ndarray):
        return demos
    resets = np.array([np.array(env.reset(seed=seed)[0]) for seed in range(30)], float)
    starts = np.concatenate([resets, column[demos.observation_offsets[1:-1]]])
    low, high, first = starts.min(0), starts.max(0), column[0]
    margin = 2 * (high - low) + 1e-3
    if ((first < low - margin) | (first > high + margin)).any():
        warn("The first episode starts far from where the environment does, so it is marked as partial.")
        demos = replace(demos, table=demos.table.copy())
        demos.table["partial"][0] = True
    return demos


def _note_clipping(demos: Demos) -> None:
    for path, leaf in leaves(demos.action_space).items():
        actions = demos.columns[f"actions{path}"]
        if (
            isinstance(leaf, Box)
            and isinstance(actions, np.ndarray)
            and actions.size
            and (share := np.mean((actions < leaf.low) | (actions > leaf.high)))
        ):
            warn(
                f"{share:.0%} of the action values lie outside the bounds. "
                "They are stored as they are, and learned from as clipped."
            )
