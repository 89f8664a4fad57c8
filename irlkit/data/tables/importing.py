"""A table with a row a step, as demonstrations."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, Space

from irlkit.data.demos import Demos
from irlkit.data.editing import pair_actions_with_earlier_states
from irlkit.data.episode import episode_table
from irlkit.data.schema import Schema
from irlkit.data.spaces import NO_ACTIONS
from irlkit.data.tables.arrival_rewards import credit_final_rewards
from irlkit.data.tables.bookkeeping import with_episode_column, without_bookkeeping
from irlkit.data.tables.boundaries import Layout, find_episodes
from irlkit.data.tables.cells import CellReader, Column
from irlkit.data.tables.conventions import ANY_ENDING, DOUBTFUL_TIME, matches
from irlkit.data.tables.gaps import usable_episodes
from irlkit.data.tables.next_observations import rows_with_finals, split_at_jumps, stacked_with_next
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.roles import Roles, assign_roles
from irlkit.data.tables.space_inference import (
    MOST_CHOICES,
    Complaint,
    arrange,
    infer_space,
    scalar_names,
    with_label_order,
)
from irlkit.data.tables.table import Table, holds_episodes
from irlkit.errors import IrlkitError, listing, warn


@dataclass(frozen=True)
class _Part:
    """The observations or the actions, ready to store."""

    space: Space
    columns: dict[str, Any]
    names: tuple[str, ...] | None


def import_table(table: Table, options: ImportOptions) -> Demos:
    if not len(table):
        raise IrlkitError("The table has no rows of data.")
    options, task = _as_exported(table, options)
    reader = CellReader(table, options)
    roles = with_episode_column(reader, assign_roles(list(table.columns), options), options.date_format)
    layout = find_episodes(reader, roles, options)
    roles = without_bookkeeping(reader, roles, layout.order, layout.first)
    _check_roles(reader, roles, options)
    if roles.reward and not (options.state_after_action or layout.acts.all()):
        credit_final_rewards(reader, roles.reward, layout)
    layout = usable_episodes(reader, roles, layout, options.on_missing)

    has_final = ~layout.acts[layout.lasts]
    if roles.next_obs:
        stacked = stacked_with_next(reader, roles)
        layout = split_at_jumps(reader, stacked, layout)
        rows, gains = rows_with_finals(reader, stacked, layout)
        seen, has_final = [column.take(rows) for column in stacked], ~layout.acts[layout.lasts] | gains
    else:
        rows = layout.order
        seen = [reader.values(name).take(rows) for name in roles.obs]
    observations = _part(reader, "observations", seen, rows, options.obs_space)

    steps, length = _steps(layout, bool(options.state_after_action))
    # In a graph, an action may be any of the states.
    most_choices = np.inf if isinstance(observations.space, Discrete) else MOST_CHOICES
    actions = _actions(reader, roles, steps, int(length.sum()), options, most_choices)
    rewards, has_rewards = _rewards(reader, roles, steps, length)
    marks = _marks(reader, roles, layout)
    demos = Demos(
        Schema(observations.space, actions.space, task, observations.names, actions.names),
        episode_table(length, has_final_observation=has_final, has_rewards=has_rewards, **marks),
        observations.columns | actions.columns | rewards,
    ).validated()
    return pair_actions_with_earlier_states(demos) if options.state_after_action else demos


def _as_exported(table: Table, options: ImportOptions) -> tuple[ImportOptions, dict[str, Any] | None]:
    """A table that carries its schema needs no guessing, unless the user chooses other columns."""
    schema = table.schema
    if schema is None or options.obs or options.action or options.ignore:
        return options, None
    known = replace(
        options,
        obs=schema.observation_columns,
        action=schema.action_columns,
        no_actions=options.no_actions or not schema.has_actions,
        obs_space=schema.observation_space if options.obs_space is None else options.obs_space,
        action_space=schema.action_space if options.action_space is None else options.action_space,
        keep_case=True,
    )
    return known, schema.task


def _check_roles(reader: CellReader, roles: Roles, options: ImportOptions) -> None:
    table = reader.table
    if not roles.obs:
        raise IrlkitError(
            f"No column is left for the observation. Choose from {listing(table.columns)} with --obs."
        )
    if roles.action and holds_episodes(
        *(reader.values(names[0]).values for names in (roles.obs, roles.action))
    ):
        raise IrlkitError(
            f"Each row seems to hold a whole episode: {roles.obs[0]!r} and {roles.action[0]!r} are lists of about the "
            "same length. Give a row a step, or pass a list of episodes to Demos.from_arrays."
        )
    if options.state_after_action and roles.next_obs:
        raise IrlkitError(
            "With next-observation columns, the rows cannot also hold the state after the action."
        )
    if roles.time and options.time is None and matches(DOUBTFUL_TIME, roles.time):
        warn(f"Took {roles.time!r} for the time, and not for a feature.")
    if unused := [name for name in roles.unused if not name.startswith("unnamed ")]:
        warn(
            f"Left out the column(s) {listing(unused)}. To use any, list the observation's columns with --obs."
        )


def _steps(layout: Layout, state_after_action: bool) -> tuple[Any, np.ndarray]:
    """The table's rows that hold a step, and how many each episode has."""
    length = np.add.reduceat(layout.acts | state_after_action, layout.starts, dtype=np.int64)
    if layout.acts.all():
        return layout.order, length
    if state_after_action:  # A first row borrows the action below it, which is later dropped.
        return layout.table_rows()[np.arange(len(layout.acts)) + ~layout.acts], length
    return layout.table_rows()[layout.acts], length


def _part(
    reader: CellReader, group: str, columns: list[Column], rows: Any, given: Any, most_values: float = np.inf
) -> _Part:
    role = "obs" if group == "observations" else "action"
    space = given if isinstance(given, Space) else infer_space(columns, role, given, most_values)
    arrays = arrange(columns, space, role, _complaint(reader, rows))
    return _Part(space, {group + path: array for path, array in arrays.items()}, scalar_names(columns, space))


def _actions(
    reader: CellReader, roles: Roles, rows: Any, count: int, options: ImportOptions, most_choices: float
) -> _Part:
    if not roles.action:
        return _Part(NO_ACTIONS, {"actions": np.zeros((count, 0), NO_ACTIONS.dtype)}, None)
    given = options.action_space

    def read(name: str) -> Column:
        column = reader.values(name).take(rows)
        if not options.action_labels:
            return column
        column = with_label_order(column, options.action_labels, _complaint(reader, rows))
        return (
            Column(name, column.values + given.start, column.missing) if type(given) is Discrete else column
        )

    done = _part(reader, "actions", [read(name) for name in roles.action], rows, given, most_choices)
    if not roles.expert_action:
        return done
    chosen = _part(reader, "expert_actions", [read(name) for name in roles.expert_action], rows, done.space)
    return replace(done, columns=done.columns | chosen.columns)


def _rewards(reader: CellReader, roles: Roles, rows: Any, length: np.ndarray) -> tuple[dict[str, Any], Any]:
    """The column, if there is one, and which episodes have rewards."""
    if not roles.reward or reader.values(roles.reward).missing.all():
        return {}, False
    column = reader.numbers(roles.reward).take(rows)
    if column.values.ndim > 1:
        raise IrlkitError(f"Column {roles.reward!r} holds vectors, but a reward is one number.")
    values = column.values if column.values.dtype.kind == "f" else column.values.astype(float)
    has_rewards = ~np.logical_and.reduceat(column.missing, np.cumsum(length) - length)
    if not has_rewards.all():
        values = np.where(np.repeat(has_rewards, length), values, np.nan)
    return {"rewards": values}, has_rewards


def _marks(reader: CellReader, roles: Roles, layout: Layout) -> dict[str, Any]:
    terminated, truncated = layout.any_in_episode(layout.terminated), layout.any_in_episode(layout.truncated)
    names = np.array(layout.group_names, object)[layout.group[layout.starts]]
    partial = _partial(reader, roles, layout, terminated | truncated)
    marks = {"terminated": terminated, "truncated": truncated, "partial": partial, "name": names}
    if (
        roles.seed
        and (seeds := reader.values(roles.seed).take(layout.table_rows()[layout.starts])).is_integer
    ):
        marks |= {"has_seed": ~seeds.missing & (seeds.values >= 0), "seed": np.maximum(seeds.values, 0)}
    return marks


def _partial(reader: CellReader, roles: Roles, layout: Layout, ended: np.ndarray) -> np.ndarray:
    if roles.partial:
        return layout.any_in_episode(reader.flags(roles.partial)[layout.order])
    # Where the flags mark every kind of ending, an episode without one was not seen to its end.
    only_flags_part_them = not roles.episode and reader.table.source is None
    if roles.truncated or only_flags_part_them or matches(ANY_ENDING, roles.terminated or ""):
        return ~ended & ended.any()
    # Otherwise a time limit may have ended it, unless it is the last and the only one without a flag.
    is_last = np.arange(len(ended)) == len(ended) - 1
    return is_last & ~ended & ended[:-1].all() & ended.any()


def _complaint(reader: CellReader, rows: Any) -> Complaint:
    def complain(name: str, row: int, problem: str) -> IrlkitError:
        name = name if name in reader.table.columns else name.rpartition("_")[0]
        return reader.bad_cell(
            name, row if isinstance(rows, slice) else rows[row] % len(reader.table), problem
        )

    return complain
