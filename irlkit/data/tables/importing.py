"""From a table with a row a step to demonstrations."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc
from gymnasium.spaces import Discrete, Space

from irlkit.data.availability import mask_width
from irlkit.data.demos import Demos
from irlkit.data.editing import pair_actions_with_earlier_states
from irlkit.data.episode import episode_table
from irlkit.data.frames import concatenate_rows
from irlkit.data.labels import action_labels, respelled
from irlkit.data.schema import Schema
from irlkit.data.spaces import NO_ACTIONS
from irlkit.data.tables.alternatives import check_for_alternatives, with_a_row_a_decision
from irlkit.data.tables.availability import check_choices, read_masks, with_unchosen_actions
from irlkit.data.tables.boundaries import EpisodeRows, find_episodes, split_at_jumps, usable_episodes
from irlkit.data.tables.cameras import with_cameras
from irlkit.data.tables.cells import CellReader, Column, Selection
from irlkit.data.tables.choices import read_choices, space_of_choices
from irlkit.data.tables.conventions import ANY_ENDING, DOUBTFUL_TIME, matches
from irlkit.data.tables.options import FILE_OPTIONS, ImportOptions, Reading
from irlkit.data.tables.roles import (
    IF_A_FEATURE,
    Roles,
    assign_roles,
    with_full_keys,
    with_sure_observation,
)
from irlkit.data.tables.space_inference import (
    MOST_CHOICES,
    arrange,
    infer_space,
    kinds_of,
    scalar_names,
    text_leaves_of,
)
from irlkit.data.tables.table import Cells, Table
from irlkit.data.tables.totals import check_for_totals, without_totals
from irlkit.data.text import CHOICES, Sentences, TextLeaf, choice_masks, has_choices, numbered_texts
from irlkit.errors import IrlkitError, listing, warn


def import_table(table: Table, options: ImportOptions) -> Demos:
    """Turn a table with a row a step into demonstrations."""
    table = with_cameras(table.with_data(), options)
    options, task = _as_exported(table, options)
    long_format = options.stated("alternative", "available") if options.alternative else {}
    table, options = with_a_row_a_decision(table, options) if long_format else (table, options)
    roles = assign_roles(list(table.columns), options)
    check_for_alternatives(table, roles)
    table = without_totals(table, roles, options)
    choices = {name: (CHOICES,) for name, leaf in roles.texts.items() if isinstance(leaf, Sentences)}
    table = replace(table, keys={**table.keys, **choices})
    reader = CellReader(table, options, roles.obs + roles.next_obs + roles.action + roles.reward + roles.time)
    chooses = options.choices or has_choices(options.obs_space, options.action_space)
    action_kind = "labels" if options.action_labels or chooses else options.action_space
    reader.kinds = kinds_of(roles.obs, options.obs_space) | kinds_of(roles.next_obs, options.obs_space)
    reader.kinds |= kinds_of(roles.action, action_kind) | kinds_of(roles.expert_action, action_kind)
    reader.text_leaves = _text_leaves(table, roles, options)
    reader.actions = roles.action + roles.expert_action
    roles = with_full_keys(reader, roles)
    episodes = find_episodes(reader, roles)
    roles = with_sure_observation(reader, roles, episodes.order, episodes.first)
    _check_roles(reader, roles)
    check_for_totals(reader, roles, episodes)
    if roles.reward and not (options.state_after_action or episodes.has_action.all()):
        _credit_final_rewards(reader, roles.reward[0], episodes)
    episodes = usable_episodes(reader, roles, episodes)

    if roles.next_obs:
        obs = [_stacked(reader, *pair) for pair in zip(roles.obs, roles.next_obs, strict=True)]
        episodes = split_at_jumps(reader, roles, obs, episodes)
        rows, has_final = _rows_with_finals(len(table), obs, episodes)
        obs = [column.take(rows) for column in obs]
    else:
        obs = [reader.values(name).take(episodes.order) for name in roles.obs]
        has_final = ~episodes.has_action[episodes.lasts]
    steps, length = _steps(episodes, bool(options.state_after_action))
    obs_space = infer_space(obs, "obs", options.obs_space, np.inf)
    lists = _column_of_choices(reader, roles, obs_space)
    action_space: Space
    if lists:
        action_space = space_of_choices(lists, options.action_space)
        actions, expert_actions = (
            [read_choices(reader, names, lists, steps, int(action_space.start))] if names else []
            for names in (roles.action, roles.expert_action)
        )
    else:
        actions, expert_actions = (
            _actions(reader, names, steps) for names in (roles.action, roles.expert_action)
        )
        action_space = _action_space(actions, obs_space, roles, options)

    columns = {} if actions else {"actions": np.zeros((length.sum(), 0), NO_ACTIONS.dtype)}
    for group, role, parts, space in (
        ("observations", "obs", obs, obs_space),
        ("actions", "action", actions, action_space),
        ("expert_actions", "action", expert_actions, action_space),
    ):
        if parts:
            columns |= {group + path: array for path, array in arrange(parts, space, role).items()}
    if roles.available:
        columns["available"] = masks = read_masks(reader, roles.available, steps, action_space)
        check_choices(actions[0], action_space, masks, columns["actions"])
    elif lists:
        masks = choice_masks(np.asarray(lists.labels), mask_width(action_space))
        columns["available"] = masks[lists.take(steps).values]
    rewards, has_rewards = _rewards(reader, roles, steps, length)
    names = scalar_names(obs, obs_space), scalar_names(actions, action_space)
    schema = Schema(obs_space, action_space, task, *names, _reading(reader, roles, long_format))
    marks = _marks(reader, roles, episodes) | {"has_final_observation": has_final, "has_rewards": has_rewards}
    demos = Demos(schema, episode_table(length, **marks), columns | rewards).validated()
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


def _text_leaves(table: Table, roles: Roles, options: ImportOptions) -> dict[str, TextLeaf]:
    """Find the columns of text: those that the options name, those that a given space does, and their next values."""
    texts = text_leaves_of(roles.obs, table.keys, options.obs_space) | roles.texts
    pairs = zip(roles.obs, roles.next_obs, strict=False)
    return texts | {next_name: texts[name] for name, next_name in pairs if name in texts}


def _column_of_choices(reader: CellReader, roles: Roles, obs_space: Space) -> Column | None:
    """Return the column of the sentences among which the actions choose, if there is one."""
    given = reader.options.action_space
    if not (roles.action and has_choices(obs_space, given if isinstance(given, Space) else Discrete(1))):
        return None
    lists = [column for column in map(reader.values, roles.obs) if isinstance(column.space, Sentences)]
    named = [column for column in lists if column.key == (CHOICES,) or column.name.endswith(CHOICES)]
    return next(iter(named + lists), None)


def _action_space(actions: list[Column], obs_space: Space, roles: Roles, options: ImportOptions) -> Space:
    # In a graph, an action may be any of the states.
    most_choices = np.inf if isinstance(obs_space, Discrete) else MOST_CHOICES
    space = infer_space(actions, "action", options.action_space, most_choices) if actions else NO_ACTIONS
    is_given = options.action_labels or isinstance(options.action_space, Space)
    return space if is_given else with_unchosen_actions(space, roles.available)


def _check_roles(reader: CellReader, roles: Roles) -> None:
    if not roles.obs:
        raise IrlkitError(f"No feature is left among {listing(reader.table.columns)}. Choose with --obs.")
    if reader.options.state_after_action and roles.next_obs:
        raise IrlkitError("With next observations, the rows cannot also hold the state after the action.")
    if roles.time and not reader.options.time and matches(DOUBTFUL_TIME, roles.time[0]):
        warn(f"Took {roles.time[0]!r} for the time, and not for a feature.")
    if dates := [name for name in roles.obs if reader.values(name).holds_dates]:
        warn(f"Each date or time in {listing(dates)} became a category. To order the rows by it, use --time.")
    if unused := [name for name in roles.unused if not name.startswith("unnamed ")]:
        warn(f"Left out the column(s) {listing(unused, 30)}. To use any, list the features with --obs.")


def _reading(reader: CellReader, roles: Roles, long_format: dict[str, Any]) -> dict[str, Any]:
    columns = {role: names for role, names in vars(roles).items() if isinstance(names, list) and names}
    used = {name for role, names in columns.items() if role != "unused" for name in names}
    columns["unused"] = [name for name in reader.table.columns if name not in used]
    options = long_format | reader.options.stated(
        "missing", "not_missing", "keep_case", "action_labels", "crop", "resize", *FILE_OPTIONS
    )
    options = {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}
    return asdict(
        Reading(len(reader.table), columns, options, reader.numerals.decimal, reader.numerals.units)
    )


def _stacked(reader: CellReader, name: str, next_name: str) -> Column:
    """Put a next-observation column below its observation column, so that row N + i follows row i."""
    obs, next_obs = reader.values(name), reader.values(next_name)
    missing, size = np.concatenate([obs.missing, next_obs.missing]), len(obs.missing)
    parts = [obs, obs if next_obs.missing.all() else next_obs]
    if obs.values.shape != parts[1].values.shape:
        raise IrlkitError(f"The columns {name!r} and {next_name!r} hold different kinds of value.")
    if obs.space:
        codes, texts = numbered_texts(
            np.concatenate([np.asarray(part.labels)[part.values] for part in parts])
        )
        parts = [
            replace(obs, values=half, labels=np.array(texts, object))
            for half in np.split(codes.astype(np.int64), 2)
        ]
        missing[size:] = pc.is_null(reader.table.columns[next_name])
    elif any(part.labels is not None for part in parts):
        parts = [reader.labels(part.name) if part.labels is None else part for part in parts]
        known, more = (np.asarray(part.labels) for part in parts)
        labels = {*known, *(more if reader.options.keep_case else respelled(more, known))}
        parts = [
            part.with_labels(sorted(labels, key=lambda label: (label.casefold(), label))) for part in parts
        ]
    values = concatenate_rows([part.values for part in parts])
    return replace(parts[0], values=values, missing=missing, cell=lambda i: parts[i // size].cell(i % size))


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


def _actions(reader: CellReader, names: list[str], rows: Selection) -> list[Column]:
    """Read the action columns. Stated labels give the order of the text, or the names of a space's numbers."""
    space, labels = reader.options.action_space, reader.options.action_labels
    columns = [reader.values(name).take(rows) for name in names]
    columns = [column.with_labels(labels) for column in columns] if labels else columns
    if labels and type(space) is Discrete:
        return [replace(column, values=column.values + space.start, labels=None) for column in columns]
    return columns


def _credit_final_rewards(reader: CellReader, name: str, episodes: EpisodeRows) -> None:
    """Give the reward on an episode's final row, which has no action, to a step, so that its return is whole."""
    column, rows, lasts = reader.numbers(name), episodes.table_rows(), episodes.lasts
    values = np.where(column.missing, 0, column.values)
    closing = lasts[~episodes.has_action[lasts] & (lasts > episodes.starts)]
    if not values[rows[closing]].any():
        return
    if len(closing) == len(episodes.starts) and not values[rows[episodes.starts]].any():
        warn(f"Column {name!r} holds each reward on the row that it arrives at, so each was moved up a row.")
        source = np.arange(len(values))
        source[rows[:-1]] = rows[1:]
        reader.columns[name] = column.take(source)
    else:
        warn(f"In column {name!r}, the reward on an episode's final row was added to its last step.")
        values[rows[closing - 1]] += values[rows[closing]]
        reader.columns[name] = replace(column, values=values)


def _rewards(
    reader: CellReader, roles: Roles, rows: Selection, length: np.ndarray
) -> tuple[dict[str, Cells], np.ndarray | bool]:
    """Return the column of rewards, if there is one, and which episodes have them."""
    column = reader.numbers(*roles.reward).take(rows) if roles.reward else None
    if column is None or column.missing.all():
        return {}, False
    values = column.values if column.values.dtype.kind == "f" else column.values.astype(float)
    has_rewards = ~np.logical_and.reduceat(column.missing, np.cumsum(length) - length)
    values = values if has_rewards.all() else np.where(np.repeat(has_rewards, length), values, np.nan)
    return {"rewards": values}, has_rewards


def _marks(reader: CellReader, roles: Roles, episodes: EpisodeRows) -> dict[str, np.ndarray]:
    """Return the fields of the episode table, but for those of observations and rewards."""
    any_in_episode, order = episodes.any_in_episode, episodes.order
    terminated, truncated = any_in_episode(episodes.terminated), any_in_episode(episodes.truncated)
    partial = _partial(reader, roles, episodes, terminated | truncated) | any_in_episode(episodes.at_gap)
    names = np.array(episodes.group_names, object)[episodes.group[episodes.starts]]
    marks = {"terminated": terminated, "truncated": truncated, "partial": partial, "name": names}
    for name in roles.partial + roles.seed:  # Each has one value for an episode.
        column = reader.values(name).take(order)
        firsts = column.take(episodes.starts)
        is_integer = firsts.is_integer and firsts.values.ndim == 1
        if roles.obs_guessed and column.values.ndim == 1:
            is_odd = column.values != episodes.for_each_row(firsts.values)
            is_odd |= name in roles.seed and column.labels is not None
            column.refuse(is_odd & ~column.missing, f"is not its whole episode's {name}", IF_A_FEATURE)
        if is_integer and name in roles.seed:
            marks |= {
                "has_seed": ~firsts.missing & (firsts.values >= 0),
                "seed": np.maximum(firsts.values, 0),
            }
    for name in roles.success:
        try:
            marks["success"] = any_in_episode(reader.flags(name)[order])
            marks["has_success"] = any_in_episode(~reader.values(name).missing[order])
        except IrlkitError:  # A score of some other kind.
            if roles.obs_guessed:
                raise
            warn(f"Left out the column {name!r}, which holds no flags.")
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
