"""Putting imported demonstrations right with what their environment is known to do."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from irlkit.data.demos import Demos
from irlkit.data.editing import end_early, pair_actions_with_earlier_states
from irlkit.data.frames import Frames
from irlkit.data.spaces import flatten, leaves, unflatten
from irlkit.data.transitions import Transitions
from irlkit.envs.probe import Probe
from irlkit.envs.task import check_fits, time_limit_of
from irlkit.errors import warn

_TRIALS = 200


def in_spaces_of(env: gym.Env, demos: Demos) -> Demos:
    schema = demos.schema
    check_fits(schema, env, "the demonstrations")
    columns = dict(demos.columns)
    action_space = env.action_space if demos.has_actions else demos.action_space
    for group, ours, theirs in (
        ("observations", demos.observation_space, env.observation_space),
        ("actions", demos.action_space, action_space),
        ("expert_actions", demos.action_space, action_space),
    ):
        for path, column in demos.leaves(group).items():
            if not isinstance(column, Frames):
                columns[group + path] = flatten(
                    leaves(theirs)[path], unflatten(leaves(ours)[path], {"": column})
                )[""]
    same_order = list(leaves(demos.observation_space)) == list(leaves(env.observation_space))
    names = schema.observation_names if same_order else None
    schema = replace(
        schema, observation_space=env.observation_space, action_space=action_space, observation_names=names
    )
    return replace(demos, schema=schema, columns=columns)


def with_time_limit(demos: Demos, limit: int | None) -> Demos:
    """An episode that lasts exactly as long as the limit was cut off by it."""
    table = demos.table.copy()
    at_limit = demos.lengths == limit
    if table["truncated"].any():  # The source tells the two apart itself.
        at_limit &= ~table["terminated"]
    table["truncated"] |= at_limit
    table["terminated"] &= ~at_limit
    table["partial"] &= ~at_limit
    return replace(demos, table=table)


def checked_against(env: gym.Env, demos: Demos, state_after_action: bool | None) -> Demos:
    limit = time_limit_of(env)
    if limit and demos.lengths.max() > limit + 1:
        warn(
            f"An episode has {demos.lengths.max():,} steps, past the limit of {limit:,}. Is a boundary unmarked?"
        )
    # Rows that hold the state after their action have lost the first step by now.
    demos = with_time_limit(demos, limit and limit - bool(state_after_action and limit not in demos.lengths))
    demos = _marking_a_late_start(env, demos)
    _note_clipping(demos)
    if not (demos.has_actions and Probe.works_on(env)):
        return demos
    probe = Probe(env)
    if state_after_action is None and _states_follow_actions(probe, demos):
        warn(
            "The simulator shows that each row holds the state after its action, so actions were paired with the "
            "row before, and each episode's first action was left out. To undo this, add --no-state-after-action."
        )
        demos = pair_actions_with_earlier_states(demos)
    return (
        _ending_where_the_simulator_does(probe, demos)
        if _agreement(probe, demos.transitions(), 0) > 0.9
        else demos
    )


def _agreement(probe: Probe, steps: Transitions, lag: int) -> float:
    """The share of steps that the simulator reproduces, with the action taken from `lag` rows later."""
    steps = steps[~steps.is_last]
    # Only where the action changes can the two pairings differ.
    telling = (
        np.flatnonzero(
            (steps.actions[""] != replace(steps, steps=steps.steps + 1).actions[""])
            .reshape(len(steps), -1)
            .any(1)
        )
        if len(steps)
        else np.zeros(0, int)
    )
    steps = steps[telling[:: max(1, len(telling) // _TRIALS)]]
    if not len(steps):
        return 0.0
    actions = replace(steps, steps=steps.steps + lag).actions[""]
    trials = zip(steps.observations[""], actions, steps.next_observations[""], strict=True)
    return float(
        np.mean(
            [
                np.allclose(probe.step(now, action)[0], then, rtol=1e-4, atol=1e-5)
                for now, action, then in trials
            ]
        )
    )


def _states_follow_actions(probe: Probe, demos: Demos) -> bool:
    steps = demos.transitions()
    return (
        not demos.table["has_final_observation"].any()
        and _agreement(probe, steps, 1) > 0.9 > _agreement(probe, steps, 0) + 0.4
    )


def _ending_where_the_simulator_does(probe: Probe, demos: Demos) -> Demos:
    """For episodes without flags: mark a termination, and drop rows that run on past it."""
    lengths, reached = demos.lengths.copy(), np.zeros(len(demos), bool)
    for index in np.flatnonzero(~(demos.table["terminated"] | demos.table["truncated"])):
        episode = demos[index]
        steps = zip(episode.observations, episode.actions, strict=False)
        end = next((t for t, (now, action) in enumerate(steps, 1) if probe.step(now, action)[2]), None)
        lengths[index], reached[index] = end or lengths[index], end is not None
    if dropped := int((demos.lengths - lengths).sum()):
        warn(f"Left out {dropped:,} row(s) that run on past the point where the simulator ends the episode.")
    demos = end_early(demos, lengths)
    demos.table["terminated"] |= reached
    return demos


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
