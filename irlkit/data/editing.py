"""Edits within episodes: shifting actions, cutting, and splitting."""

from dataclasses import replace

import numpy as np

from irlkit.data.columns import E, rows_of
from irlkit.data.episode import episode_table
from irlkit.errors import IrlkitError, warn

_OF_THE_ENDING = ("terminated", "truncated", "partial", "has_final_observation", "has_success", "success")


def pair_actions_with_earlier_states(demos: E) -> E:
    """Pair each action with the row before, in logs that hold the state *after* it. The first action is dropped."""
    if demos.table["has_final_observation"].any():
        raise IrlkitError(
            "These episodes have T + 1 observations, so their rows cannot hold the state after the action."
        )
    if (short := demos.lengths < 2).all():
        raise IrlkitError("No episode has two rows, so no action has a state before it.")
    if short.any():
        warn(
            f"Left out {np.count_nonzero(short):,} episode(s) of one row, whose action has no state before it."
        )
        demos = demos[~short]
    table = demos.table.copy()
    table["length"] -= 1
    table["has_final_observation"], table["has_seed"] = True, False
    return cut(demos, table, demos.step_offsets[:-1] + 1, demos.observation_offsets[:-1])


def end_early(demos: E, lengths: np.ndarray) -> E:
    """Cut episodes to the given lengths. Those that get shorter are marked as terminated."""
    table, is_cut = demos.table.copy(), lengths < demos.lengths
    table["length"] = lengths
    for name, value in {
        "terminated": True,
        "truncated": False,
        "partial": False,
        "has_final_observation": True,
    }.items():
        table[name][is_cut] = value
    return cut(demos, table, demos.step_offsets[:-1], demos.observation_offsets[:-1])


def split_episodes(demos: E, steps: np.ndarray) -> E:
    """Start new episodes at the given steps. An ending stays with the last piece, and a seed with the first."""
    starts = np.union1d(demos.step_offsets[:-1], steps)
    origin = np.searchsorted(demos.step_offsets, starts, "right") - 1
    old, is_last = demos.table[origin], np.diff(origin, append=len(demos)) > 0
    marks = {name: old[name] & is_last for name in _OF_THE_ENDING}
    marks |= {name: old[name] for name in ("has_rewards", "seed", "expert", "name")}
    has_seed = old["has_seed"] & (starts == demos.step_offsets[origin])
    return replace(
        demos, table=episode_table(np.diff(starts, append=demos.steps), has_seed=has_seed, **marks)
    )


def stretches(episode: E, kept: np.ndarray) -> E:
    """Make each run of kept steps of one episode a partial episode of its own."""
    if kept.all():
        return episode
    edges = np.diff(kept.astype(int), prepend=0, append=0)
    starts, ends = np.flatnonzero(edges > 0), np.flatnonzero(edges < 0)
    (old,) = episode.table
    marks = {name: old[name] & (ends == len(kept)) for name in ("terminated", "truncated")}
    table = episode_table(
        ends - starts,
        partial=True,
        has_final_observation=True,
        has_rewards=old["has_rewards"],
        expert=old["expert"],
        **marks,
    )
    return replace(
        episode, table=table, columns=episode.rows(np.flatnonzero(kept), rows_of(starts, ends - starts + 1))
    )


def cut(demos: E, table: np.ndarray, first_steps: np.ndarray, first_obs: np.ndarray) -> E:
    """Cut the episodes of a new table out of the columns, from these rows on. Those with no steps are dropped."""
    kept = table["length"] > 0
    table = table[kept]
    steps = rows_of(first_steps[kept], table["length"])
    observations = rows_of(first_obs[kept], table["length"] + table["has_final_observation"])
    return replace(demos, table=table, columns=demos.rows(steps, observations))
