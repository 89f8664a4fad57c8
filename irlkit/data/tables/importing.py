"""A table with a row a step, as demonstrations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, Space

from irlkit.data.demos import Demos
from irlkit.data.editing import pair_actions_with_earlier_states
from irlkit.data.episode import episode_table
from irlkit.data.frames import concatenate_rows
from irlkit.data.schema import Schema
from irlkit.data.spaces import Categories
from irlkit.data.tables.bookkeeping import with_episode_column, without_bookkeeping
from irlkit.data.tables.boundaries import Layout, find_episodes, split_at_jumps
from irlkit.data.tables.cells import CellReader, Column
from irlkit.data.tables.conventions import CONVENTIONS, matches
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.roles import Roles, assign_roles
from irlkit.data.tables.space_inference import (
    MOST_CHOICES,
    arrange,
    infer_space,
    scalar_names,
    with_label_order,
)
from irlkit.data.tables.table import Table
from irlkit.errors import IrlkitError, listing, warn


def import_table(table: Table, options: ImportOptions) -> Demos:
    if not len(table):
        raise IrlkitError("The table has no rows of data.")
    reader = CellReader(table, options)
    roles = with_episode_column(reader, assign_roles(list(table.columns), options), options.date_format)
    layout = find_episodes(reader, roles, options)
    roles = without_bookkeeping(reader, roles, layout.order, layout.first)
    if not roles.obs:
        raise IrlkitError(
            f"No column is left for the observation. Choose from {listing(table.columns)} with --obs."
        )
    if unused := [name for name in roles.unused if not name.startswith("unnamed ")]:
        warn(
            f"Left out the column(s) {listing(unused)}. To use any, list the observation's columns with --obs."
        )
    demos = _Assembly(reader, roles, layout, options).demos()
    return pair_actions_with_earlier_states(demos) if options.state_after_action else demos


class _Assembly:
    def __init__(self, reader: CellReader, roles: Roles, layout: Layout, options: ImportOptions) -> None:
        self.reader, self.roles, self.options = reader, roles, options
        self.rewarded = bool(roles.reward and not reader.numbers(roles.reward).missing.all())
        if options.state_after_action and roles.next_obs:
            raise IrlkitError(
                "With next-observation columns, the rows cannot also hold the state after the action."
            )
        self.layout = self._usable_episodes(layout)
        if roles.next_obs:
            pairs = [self._comparable(*names) for names in zip(roles.obs, roles.next_obs, strict=True)]
            self.layout = split_at_jumps(self.layout, pairs, reader.table.place)

    def demos(self) -> Demos:
        layout, roles = self.layout, self.roles
        step_rows = self._step_rows()
        observations, has_final, observation_rows = self._observations()
        observation_space, arrays = self._fit(observations, "obs", self.options.obs_space, observation_rows)
        columns = {f"observations{path}": array for path, array in arrays.items()}
        action_columns, action_space = self._actions(step_rows, observation_space)
        columns |= action_columns[1]
        length = np.add.reduceat(
            layout.acts | bool(self.options.state_after_action), layout.starts, dtype=np.int64
        )
        has_rewards = np.zeros(len(length), bool)
        if self.rewarded and roles.reward:
            rewards = self.reader.numbers(roles.reward).take(step_rows)
            if rewards.values.ndim > 1:
                raise IrlkitError(f"Column {roles.reward!r} holds vectors, but a reward is one number.")
            has_rewards = ~np.logical_and.reduceat(rewards.missing, np.cumsum(length) - length)
            values = rewards.values if rewards.values.dtype.kind == "f" else rewards.values.astype(float)
            columns["rewards"] = (
                values if has_rewards.all() else np.where(np.repeat(has_rewards, length), values, np.nan)
            )
        table = episode_table(
            length, has_final_observation=has_final, has_rewards=has_rewards, **self._marks(length)
        )
        names = scalar_names(observations, observation_space), scalar_names(action_columns[0], action_space)
        return Demos(Schema(observation_space, action_space, None, *names), table, columns).validated()

    def _usable_episodes(self, layout: Layout) -> Layout:
        """Deal with missing cells, and with episodes that hold no step."""
        reader, roles, policy = self.reader, self.roles, self.options.on_missing
        episode = np.cumsum(layout.first, dtype=np.int32) - 1
        unusable = np.zeros(episode[-1] + 1, bool)
        for name in [
            *roles.obs,
            *roles.action,
            *roles.expert_action,
            *([roles.reward] if self.rewarded else []),
        ]:
            column = reader.values(str(name))
            if not column.missing.any():
                continue
            gaps = column.missing[layout.order] & (True if name in roles.obs else layout.acts)
            if name == roles.reward:  # Rewards are optional, episode by episode.
                gaps &= np.logical_or.reduceat(~gaps & layout.acts, layout.starts)[episode]
            if policy == "previous" and gaps.any():
                gaps = reader.repeat_previous(column.name, layout.table_rows(), gaps, layout.first)
            if gaps.any() and policy != "skip-episode":
                raise reader.bad_cell(column.name, layout.table_rows()[gaps.argmax()], "is missing")
            unusable[episode[gaps]] = True
        if unusable.any():
            warn(f"Left out {np.count_nonzero(unusable):,} episode(s) with missing values.")
        if (empty := ~np.logical_or.reduceat(layout.acts, layout.starts)).any():
            row = int(layout.table_rows()[layout.starts[empty.argmax()]])
            warn(
                f"Left out {np.count_nonzero(empty):,} episode(s) with no action, first at {reader.table.place(row)}."
            )
        if (unusable | empty).all():
            raise IrlkitError("No episode is left to import.")
        return layout.keep(~(unusable | empty)[episode]) if (unusable | empty).any() else layout

    def _step_rows(self) -> Any:
        layout = self.layout
        if layout.acts.all():
            return layout.order
        if self.options.state_after_action:  # A first row borrows the action below it, which is then dropped.
            return layout.table_rows()[np.arange(len(layout.acts)) + ~layout.acts]
        return layout.table_rows()[layout.acts]

    def _comparable(self, name: str, next_name: str) -> tuple[np.ndarray, np.ndarray]:
        order, (joined, size) = self.layout.order, self._joined(name, next_name)
        return joined.values[:size][order], joined.values[size:][order]

    def _joined(self, name: str, next_name: str) -> tuple[Column, int]:
        """A column followed by its next-observation column, with labels in common."""
        now, then = self.reader.values(name), self.reader.values(next_name)
        missing = np.concatenate([now.missing, then.missing])
        if then.missing.all():
            return Column(name, concatenate_rows([now.values] * 2), missing, now.labels), len(now.missing)
        if (now.labels is None) != (then.labels is None) or now.values.shape != then.values.shape:
            raise IrlkitError(f"The columns {name!r} and {next_name!r} hold different kinds of value.")
        if now.labels is None or then.labels is None:
            return Column(name, concatenate_rows([now.values, then.values]), missing), len(now.missing)
        labels = np.array(sorted({*now.labels, *then.labels}, key=lambda label: (label.casefold(), label)))
        values = [Categories(labels).codes(each.labels)[each.values] for each in (now, then)]
        return Column(name, np.concatenate(values), missing, labels), len(now.missing)

    def _observations(self) -> tuple[list[Column], np.ndarray, Any]:
        """The columns with each episode's final observation in place, which episodes have one, and their rows."""
        layout, roles = self.layout, self.roles
        last = np.append(layout.starts[1:], len(layout.first)) - 1
        has_final = ~layout.acts[last] & (not self.options.state_after_action)
        if not roles.next_obs:
            return (
                [self.reader.values(name).take(layout.order) for name in roles.obs],
                has_final,
                layout.order,
            )
        rows, size = layout.table_rows(), len(self.reader.table)
        adding = ~has_final & ~np.any(
            [self.reader.values(name).missing[rows[last]] for name in roles.next_obs], 0
        )
        rows = np.insert(rows, last[adding] + 1, rows[last[adding]] + size)
        columns = [
            self._joined(*names)[0].take(rows) for names in zip(roles.obs, roles.next_obs, strict=True)
        ]
        return columns, has_final | adding, rows % size

    def _actions(
        self, rows: Any, observation_space: Space
    ) -> tuple[tuple[list[Column], dict[str, Any]], Space]:
        roles, options = self.roles, self.options
        columns = [self.reader.values(name).take(rows) for name in roles.action]
        if not columns:
            steps = len(self.layout.acts) if isinstance(rows, slice) else len(rows)
            return ([], {"actions": np.zeros((steps, 0), np.float32)}), infer_space([], "action", None, 0)
        given = options.action_space
        labels = [self.reader.values(name).take(rows) for name in roles.expert_action]
        if options.action_labels:
            columns, labels = (
                [with_label_order(c, options.action_labels, self._complaint(rows)) for c in each]
                for each in (columns, labels)
            )
            if isinstance(given, Discrete) and not isinstance(given, Categories):
                columns, labels = (
                    [Column(c.name, c.values + given.start, c.missing) for c in each]
                    for each in (columns, labels)
                )
        # In a graph, an action may be any of the states.
        most = np.inf if isinstance(observation_space, Discrete) else MOST_CHOICES
        space, arrays = self._fit(columns, "action", given, rows, most)
        stored = {f"actions{path}": array for path, array in arrays.items()}
        if labels:
            arrays = arrange(labels, space, "action", self._complaint(rows))
            stored |= {f"expert_actions{path}": array for path, array in arrays.items()}
        return (columns, stored), space

    def _fit(
        self, columns: Sequence[Column], role: str, given: Any, rows: Any, most_values: float = np.inf
    ) -> tuple[Space, dict[str, Any]]:
        space = given if isinstance(given, Space) else infer_space(columns, role, given, most_values)
        return space, arrange(columns, space, role, self._complaint(rows))

    def _complaint(self, rows: Any) -> Any:
        def complain(name: str, row: int, problem: str) -> IrlkitError:
            name = name if name in self.reader.table.columns else name.rpartition("_")[0]
            return self.reader.bad_cell(name, row if isinstance(rows, slice) else rows[row], problem)

        return complain

    def _marks(self, length: np.ndarray) -> dict[str, Any]:
        layout, roles, reader = self.layout, self.roles, self.reader
        starts, rows = layout.starts, layout.table_rows()
        terminated, truncated = (
            np.logical_or.reduceat(flags, starts) for flags in (layout.terminated, layout.truncated)
        )
        ended = terminated | truncated
        # Where the flags mark every kind of ending, an episode without one was not seen to its end.
        marks_all = (
            roles.truncated
            or not roles.episode
            or matches(CONVENTIONS["terminated"][1], roles.terminated or "")
        )
        partial = ~ended & ended.any() & bool((marks_all and reader.table.source is None) or roles.truncated)
        partial[-1] |= ~ended[-1] & ended[:-1].all() & (len(ended) > 1) & (length[-1] <= length.max())
        if roles.partial:
            partial = np.logical_or.reduceat(reader.flags(roles.partial)[layout.order], starts)
        marks = {"terminated": terminated, "truncated": truncated, "partial": partial}
        if roles.seed and (seeds := reader.values(roles.seed).take(rows[starts])).is_integer:
            marks |= {"has_seed": ~seeds.missing & (seeds.values >= 0), "seed": np.maximum(seeds.values, 0)}
        return marks | {"name": np.array(layout.group_names, object)[layout.group[starts]]}
