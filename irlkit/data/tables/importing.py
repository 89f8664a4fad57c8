"""From a table with a row a step to demonstrations."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, Space

from irlkit.data.demos import Demos
from irlkit.data.editing import pair_actions_with_earlier_states
from irlkit.data.episode import episode_table
from irlkit.data.frames import concatenate_rows
from irlkit.data.labels import action_labels, respelled
from irlkit.data.schema import Schema
from irlkit.data.spaces import NO_ACTIONS, Categories
from irlkit.data.tables.boundaries import EpisodeRows, find_episodes, split_at_jumps, usable_episodes
from irlkit.data.tables.cells import CellReader, Column, Selection
from irlkit.data.tables.conventions import ANY_ENDING, DOUBTFUL_TIME, matches
from irlkit.data.tables.options import FILE_OPTIONS, ImportOptions, Reading
from irlkit.data.tables.roles import Roles, assign_roles, with_full_keys, with_sure_observation
from irlkit.data.tables.space_inference import (
    MOST_CHOICES,
    arrange,
    complaint,
    expect_kinds,
    infer_space,
    scalar_names,
    with_label_order,
)
from irlkit.data.tables.table import Cells, Table, holds_episodes
from irlkit.errors import IrlkitError, listing, warn


@dataclass(frozen=True)
class _Part:
    """The observations or the actions, ready to store."""

    space: Space
    columns: dict[str, Cells]
    names: tuple[str, ...] | None


def import_table(table: Table, options: ImportOptions) -> Demos:
    """Turn a table with a row a step into demonstrations."""
    table = table.with_data()
    options, task = _as_exported(table, options)
    roles = assign_roles(list(table.columns), options)
    reader = CellReader(
        table, options, [*roles.obs, *roles.next_obs, *roles.action, *roles.reward, *roles.time]
    )
    for names in (roles.obs, roles.next_obs):
        expect_kinds(reader, names, options.obs_space)
    for names in (roles.action, roles.expert_action):
        expect_kinds(reader, names, "labels" if options.action_labels else options.action_space)
    roles = with_full_keys(reader, roles)
    episodes = find_episodes(reader, roles)
    roles = with_sure_observation(reader, roles, episodes.order, episodes.first)
    _check_roles(reader, roles)
    if roles.reward and not (options.state_after_action or episodes.has_action.all()):
        _credit_final_rewards(reader, roles.reward[0], episodes)
    episodes = usable_episodes(reader, roles, episodes)

    rows: Selection
    if roles.next_obs:
        obs = [_stacked(reader, *pair) for pair in zip(roles.obs, roles.next_obs, strict=True)]
        episodes = split_at_jumps(reader, obs, episodes)
        rows, has_final = _rows_with_finals(len(table), obs, episodes)
    else:
        obs = [reader.values(name) for name in roles.obs]
        rows, has_final = episodes.order, ~episodes.has_action[episodes.lasts]
    observations = _part(
        reader, "observations", [column.take(rows) for column in obs], rows, options.obs_space
    )

    steps, length = _steps(episodes, bool(options.state_after_action))
    # In a graph, an action may be any of the states.
    most_choices = np.inf if isinstance(observations.space, Discrete) else MOST_CHOICES
    actions = _actions(reader, roles, steps, int(length.sum()), most_choices)
    rewards, has_rewards = _rewards(reader, roles, steps, length)
    marks = _marks(reader, roles, episodes)
    demos = Demos(
        Schema(
            observations.space,
            actions.space,
            task,
            observations.names,
            actions.names,
            _reading(reader, roles),
        ),
        episode_table(length, has_final_observation=has_final, has_rewards=has_rewards, **marks),
        observations.columns | actions.columns | rewards,
    ).validated()
    return pair_actions_with_earlier_states(demos) if options.state_after_action else demos


def _as_exported(table: Table, options: ImportOptions) -> tuple[ImportOptions, dict[str, Any] | None]:
    """Take the options and the task from the schema that a table carries, unless the user chooses other columns."""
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
        action_labels=options.action_labels or tuple(action_labels(schema)),
        keep_case=True,
    )
    return known, schema.task


def _check_roles(reader: CellReader, roles: Roles) -> None:
    if not roles.obs:
        raise IrlkitError(
            f"No column is left for the observation. Choose from {listing(reader.table.columns)} with --obs."
        )
    first_columns = (reader.values(names[0]).values for names in (roles.obs, roles.action))
    if (
        roles.action
        and reader.table.source is None
        and not reader.table.keys
        and holds_episodes(*first_columns)
    ):
        raise IrlkitError(
            f"Each row seems to hold a whole episode: {roles.obs[0]!r} and {roles.action[0]!r} are lists of about the "
            "same length. Give a row a step, or pass a list of episodes to Demos.from_arrays."
        )
    if reader.options.state_after_action and roles.next_obs:
        raise IrlkitError(
            "With next-observation columns, the rows cannot also hold the state after the action."
        )
    if roles.time and not reader.options.time and matches(DOUBTFUL_TIME, roles.time[0]):
        warn(f"Took {roles.time[0]!r} for the time, and not for a feature.")
    if dates := [name for name in roles.obs if reader.values(name).holds_dates]:
        warn(
            f"Each date or time in {listing(dates)} became a category. To order the rows by it instead, use --time."
        )
    if unused := [name for name in roles.unused if not name.startswith("unnamed ")]:
        warn(
            f"Left out the column(s) {listing(unused, 30)}. To use any, list the observation's columns with --obs."
        )


def _reading(reader: CellReader, roles: Roles) -> dict[str, Any]:
    columns = {role: names for role, names in asdict(roles).items() if isinstance(names, list) and names}
    used = {name for role, names in columns.items() if role != "unused" for name in names}
    columns["unused"] = [name for name in reader.table.columns if name not in used]
    options = reader.options.stated("missing", "keep_case", "action_labels", *FILE_OPTIONS)
    options = {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}
    # Points are taken for decimal points anyway, and having seen some says nothing about a new file's commas.
    decimal = reader.decimal if reader.decimal == "," else reader.options.decimal
    return asdict(Reading(len(reader.table), columns, options, decimal, reader.units))


def _stacked(reader: CellReader, name: str, next_name: str) -> Column:
    """Put a next-observation column below its observation column, so that row N + i follows row i."""
    obs, next_obs = reader.values(name), reader.values(next_name)
    missing = np.concatenate([obs.missing, next_obs.missing])
    next_obs = obs if next_obs.missing.all() else next_obs
    if obs.values.shape != next_obs.values.shape:
        raise IrlkitError(f"The columns {name!r} and {next_name!r} hold different kinds of value.")
    if obs.labels is None and next_obs.labels is None:
        return replace(obs, values=concatenate_rows([obs.values, next_obs.values]), missing=missing)
    parts = [each if each.labels is not None else reader.labels(each.name) for each in (obs, next_obs)]
    spelled = [np.asarray(each.labels) for each in parts]
    if not reader.options.keep_case:
        spelled[1] = respelled(spelled[1], spelled[0])
    labels = np.array(sorted({*spelled[0], *spelled[1]}, key=lambda label: (label.casefold(), label)))
    values = [Categories(labels).codes(own)[each.values] for own, each in zip(spelled, parts, strict=True)]
    return replace(obs, values=np.concatenate(values), missing=missing, labels=labels)


def _rows_with_finals(
    size: int, stacked: list[Column], episodes: EpisodeRows
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the stacked columns with each final observation in place, and which episodes have one."""
    rows, lasts = episodes.table_rows(), episodes.lasts
    finals = rows[lasts] + size
    gains = episodes.has_action[lasts] & ~np.any([column.missing[finals] for column in stacked], 0)
    return np.insert(rows, lasts[gains] + 1, finals[gains]), gains | ~episodes.has_action[lasts]


def _steps(episodes: EpisodeRows, state_after_action: bool) -> tuple[Selection, np.ndarray]:
    """Return the table's rows that hold a step, and how many each episode has."""
    has_action = episodes.has_action
    length = np.add.reduceat(has_action | state_after_action, episodes.starts, dtype=np.int64)
    if has_action.all():
        return episodes.order, length
    if state_after_action:  # A first row borrows the action below it, which is later dropped.
        return episodes.table_rows()[np.arange(len(has_action)) + ~has_action], length
    return episodes.table_rows()[has_action], length


def _part(
    reader: CellReader,
    group: str,
    columns: list[Column],
    rows: Selection,
    given: Space | str | None,
    most_values: float = np.inf,
) -> _Part:
    role = "obs" if group == "observations" else "action"
    space = given if isinstance(given, Space) else infer_space(columns, role, given, most_values)
    arrays = arrange(columns, space, role, complaint(reader, rows))
    return _Part(space, {group + path: array for path, array in arrays.items()}, scalar_names(columns, space))


def _actions(reader: CellReader, roles: Roles, rows: Selection, count: int, most_choices: float) -> _Part:
    if not roles.action:
        return _Part(NO_ACTIONS, {"actions": np.zeros((count, 0), NO_ACTIONS.dtype)}, None)
    given, labels = reader.options.action_space, reader.options.action_labels

    def read(name: str) -> Column:
        column = reader.values(name).take(rows)
        if not labels:
            return column
        column = with_label_order(column, labels, complaint(reader, rows))
        return (
            Column(name, column.values + given.start, column.missing) if type(given) is Discrete else column
        )

    actions = _part(reader, "actions", [read(name) for name in roles.action], rows, given, most_choices)
    if not roles.expert_action:
        return actions
    expert = _part(
        reader, "expert_actions", [read(name) for name in roles.expert_action], rows, actions.space
    )
    return replace(actions, columns=actions.columns | expert.columns)


def _credit_final_rewards(reader: CellReader, name: str, episodes: EpisodeRows) -> None:
    """Give the reward on an episode's final row, which has no action, to a step, so that its return is whole."""
    column, rows, lasts = reader.numbers(name), episodes.table_rows(), episodes.lasts
    if column.labels is not None or column.values.ndim > 1:
        return
    values = np.where(column.missing, 0, column.values)
    closing = lasts[~episodes.has_action[lasts] & (lasts > episodes.starts)]
    if not values[rows[closing]].any():
        return
    if len(closing) == len(episodes.starts) and not values[rows[episodes.starts]].any():
        warn(
            f"Column {name!r} holds each reward on the row that it arrives at, so each was moved up to its action."
        )
        source = np.arange(len(values))
        source[rows[:-1]] = rows[1:]
        reader.correct(column.take(source))
    else:
        warn(f"In column {name!r}, the reward on an episode's final row was added to its last step.")
        values[rows[closing - 1]] += values[rows[closing]]
        reader.correct(replace(column, values=values))


def _rewards(
    reader: CellReader, roles: Roles, rows: Selection, length: np.ndarray
) -> tuple[dict[str, Cells], np.ndarray | bool]:
    """Return the column of rewards, if there is one, and which episodes have them."""
    if not roles.reward or reader.numbers(*roles.reward).missing.all():
        return {}, False
    column = reader.numbers(*roles.reward).take(rows)
    if column.values.ndim > 1:
        raise IrlkitError(f"Column {column.name!r} holds vectors, but a reward is one number.")
    values = column.values if column.values.dtype.kind == "f" else column.values.astype(float)
    has_rewards = ~np.logical_and.reduceat(column.missing, np.cumsum(length) - length)
    if not has_rewards.all():
        values = np.where(np.repeat(has_rewards, length), values, np.nan)
    return {"rewards": values}, has_rewards


def _marks(reader: CellReader, roles: Roles, episodes: EpisodeRows) -> dict[str, np.ndarray]:
    """Return the fields of the episode table, but for those of observations and rewards."""
    any_in_episode, order = episodes.any_in_episode, episodes.order
    terminated, truncated = any_in_episode(episodes.terminated), any_in_episode(episodes.truncated)
    partial = _partial(reader, roles, episodes, terminated | truncated) | any_in_episode(episodes.at_gap)
    names = np.array(episodes.group_names, object)[episodes.group[episodes.starts]]
    marks = {"terminated": terminated, "truncated": truncated, "partial": partial, "name": names}
    for name in roles.seed:
        seeds = reader.numbers(name).take(episodes.table_rows()[episodes.starts])
        if seeds.is_integer and seeds.values.ndim == 1:
            marks |= {"has_seed": ~seeds.missing & (seeds.values >= 0), "seed": np.maximum(seeds.values, 0)}
    for name in roles.success:
        with suppress(IrlkitError):  # A score of some other kind.
            marks["success"] = any_in_episode(reader.flags(name)[order])
            marks["has_success"] = any_in_episode(~reader.values(name).missing[order])
    return marks


def _partial(reader: CellReader, roles: Roles, episodes: EpisodeRows, ended: np.ndarray) -> np.ndarray:
    if roles.partial:
        return episodes.any_in_episode(reader.flags(*roles.partial)[episodes.order])
    # Where the flags mark every kind of ending, an episode without one was not seen to its end.
    only_flags_part_them = not roles.episode and reader.table.source is None
    if roles.truncated or only_flags_part_them or any(matches(ANY_ENDING, name) for name in roles.terminated):
        return ~ended & ended.any()
    # Otherwise a time limit may have ended it, unless it is the last and the only one without a flag.
    is_last = np.arange(len(ended)) == len(ended) - 1
    return is_last & ~ended & ended[:-1].all() & ended.any()
