"""Checking imported demonstrations against their environment, and correcting them where it knows better."""

from collections.abc import Mapping
from dataclasses import replace

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Space

from irlkit.data.demos import Demos
from irlkit.data.editing import end_early, pair_actions_with_earlier_states, split_episodes
from irlkit.data.frames import Column
from irlkit.data.relabelling import recoded
from irlkit.data.spaces import flatten, leaves
from irlkit.data.transitions import Transitions
from irlkit.envs.probe import Probe
from irlkit.envs.task import Task, check_fits, time_limit_of
from irlkit.errors import IrlkitError, warn

_MOST_STEPS_TO_SIMULATE = 200_000
_STEPS_TO_TEST = 200
_ROUNDING = 1e-3


def in_env_spaces(env: gym.Env, demos: Demos) -> Demos:
    """Store the demonstrations in the environment's own spaces, which they must fit."""
    check_fits(demos.schema, env, "the demonstrations")
    return recoded(
        demos, env.observation_space, env.action_space if demos.has_actions else demos.action_space
    )


def in_task(task: Task, demos: Demos) -> Demos:
    """Tie demonstrations to a task."""
    with task.make() as env:
        demos = with_time_limit(in_env_spaces(env, demos), time_limit_of(env))
        if demos.schema.task is None:
            _check_bounds(env, demos)
    return replace(demos, schema=replace(demos.schema, task=task.to_json()))


def with_time_limit(demos: Demos, limit: int | None) -> Demos:
    """Mark the episodes that last exactly as long as the limit as truncated."""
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
    """Refuse data that are not of this environment, and correct how rows are paired and how episodes end."""
    if clipped := _check_bounds(env, demos):
        warn(
            f"{clipped:.0%} of the action values lie outside the bounds. "
            "They are stored as they are, and learned from as clipped."
        )
    limit, shifted = time_limit_of(env), bool(state_after_action)
    if demos.has_actions and demos.steps <= _MOST_STEPS_TO_SIMULATE and Probe.works_on(env):
        probe = Probe(env)
        if state_after_action is None and _states_follow_actions(probe, demos):
            warn(
                "The simulator shows that each row holds the state after its action, so actions were paired with "
                "the row before, and each episode's first action was left out. To undo this, add "
                "--no-state-after-action."
            )
            demos, shifted = pair_actions_with_earlier_states(demos), True
        demos = _with_simulated_endings(probe, demos)
    if limit and demos.lengths.max() > limit + 1:
        warn(
            f"An episode has {demos.lengths.max():,} steps, past the limit of {limit:,}. Is a boundary unmarked?"
        )
    # Rows that hold the state after their action have lost the first step by now.
    demos = with_time_limit(demos, limit and limit - (shifted and limit not in demos.lengths))
    return _marking_a_late_start(env, demos)


def _states_follow_actions(probe: Probe, demos: Demos) -> bool:
    """Whether the simulator explains the log only if each row holds the state after its action."""
    steps = demos.transitions()
    steps = steps[~steps.is_last]
    if demos.table["has_final_observation"].any() or not len(steps):
        return False
    actions, next_actions = steps.acts[""], replace(steps, steps=steps.steps + 1).acts[""]
    # Only where the action changes can the two pairings differ.
    changes = np.flatnonzero((actions != next_actions).reshape(len(steps), -1).any(1))
    changes = changes[:: max(1, len(changes) // _STEPS_TO_TEST)]
    if not changes.size:
        return False
    as_is, shifted = (
        _simulate(probe, steps[changes], each[changes])[0].mean() for each in (actions, next_actions)
    )
    return bool(shifted > 0.8 and as_is < 0.5)


def _with_simulated_endings(probe: Probe, demos: Demos) -> Demos:
    """Part episodes without flags at resets, mark terminations, and drop rows that run on past one."""
    steps = demos.transitions()
    steps = steps[~(demos.table["terminated"] | demos.table["truncated"])[steps.episode]]
    if not steps.has_next.any():
        return demos
    follows, ends = _simulate(probe, steps, steps.acts[""])
    if follows[steps.has_next].mean() < 0.8:  # It is not this simulator's log, or the simulator is random.
        return demos
    if (resets := ~follows & ~steps.is_last & (demos.table["name"] == "")[steps.episode]).any():
        warn(
            f"Started a new episode at {np.count_nonzero(resets):,} row(s) that the simulator shows to be resets."
        )
        demos = split_episodes(demos, steps.steps[resets] + 1)

    endings = demos.transitions()[steps.steps[ends]]
    ended, first = np.unique(endings.episode, return_index=True)
    lengths = demos.lengths.copy()
    lengths[ended] = endings.time[first] + 1
    if (surplus := demos.lengths - lengths).any():
        warn(f"Left out {surplus.sum():,} action(s) past the point where the simulator ends the episode.")
    demos = end_early(demos, lengths)
    demos.table["terminated"][ended] = True
    return demos


def _simulate(probe: Probe, steps: Transitions, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Say for each step whether the simulator reaches the logged next observation, and whether it terminates."""
    reached, _, ends = zip(*map(probe.step, steps.obs[""], actions), strict=True)
    close = np.isclose(reached, steps.next_obs[""], rtol=1e-4, atol=1e-5)
    return np.asarray(close.reshape(len(steps), -1).all(1)), np.array(ends)


def _marking_a_late_start(env: gym.Env, demos: Demos) -> Demos:
    """Mark the first episode as partial if it starts far from every reset, as when a log begins mid-episode."""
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


def _check_bounds(env: gym.Env, demos: Demos) -> float:
    """Refuse data that lie mostly outside the bounds, and return the share of the action values that do."""
    space, schema = env.observation_space, demos.schema
    obs = _share_outside(space, demos.leaves("observations"))
    if obs.max() > 0.5:  # Some environments overstep their own bounds.
        reset = {path: array[None] for path, array in flatten(space, env.reset(seed=0)[0]).items()}
        obs[_share_outside(space, reset) > 0] = 0
    if obs.max() > 0.5:
        raise IrlkitError(
            f"{obs.max():.0%} of the values of {schema.observation_columns[obs.argmax()]!r} lie outside the "
            f"environment's bounds, {space}. List the columns in the environment's order with --obs, check their "
            "units, or leave out --env."
        )
    if not demos.has_actions:
        return 0.0
    # A policy's raw output often oversteps, and the simulator clips it. Other units overstep nearly always.
    actions = _share_outside(demos.action_space, demos.leaves("actions"))
    if actions.mean() > 0.5 or actions.max() > 0.9:
        raise IrlkitError(
            f"{actions.max():.0%} of the values of {schema.action_columns[actions.argmax()]!r} lie outside the "
            f"environment's bounds, {demos.action_space}. Check the columns' order and units. If the environment "
            "clipped them, clip them in the table too."
        )
    return float(actions.mean())


def _share_outside(space: Space, columns: Mapping[str, Column]) -> np.ndarray:
    """Return, for each scalar of the space, the share of its values that lie outside the bounds."""
    shares = []
    for path, leaf in leaves(space).items():
        values, share = columns[path], np.zeros(leaf.shape or ())
        if isinstance(leaf, Box) and isinstance(values, np.ndarray):
            share = ((values < leaf.low - _ROUNDING) | (values > leaf.high + _ROUNDING)).mean(0)
        shares.append(share.ravel())
    return np.concatenate(shares)
