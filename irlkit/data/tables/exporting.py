"""Demonstrations as a table with a row a step, which imports back to the same episodes."""

import json
import math
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from gymnasium.spaces import Space
from pyarrow import parquet

from irlkit.data.demos import Demos
from irlkit.data.limits import MAX_COLUMNS
from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, leaves, scalar_count, shape_of, unflatten
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.roles import assign_roles
from irlkit.data.tables.table import SCHEMA_KEY, escape
from irlkit.errors import IrlkitError, warn


def to_dataframe(demos: Demos) -> pd.DataFrame:
    schema, table, steps = demos.schema, demos.table, demos.transitions()
    if 2 * scalar_count(demos.observation_space) > MAX_COLUMNS:
        raise IrlkitError("These observations have too many numbers for a table. Export to Minari instead.")
    observed, acted = schema.observation_columns, schema.action_columns
    columns = [("episode", _episode_ids(table["name"])[steps.episode]), ("step", steps.time)]
    columns += zip(observed, scalar_columns(demos.observation_space, steps.obs), strict=True)
    columns += zip(acted, scalar_columns(demos.action_space, steps.acts), strict=True)
    if demos.leaves("expert_actions"):
        columns += zip(
            [f"expert_{name}" for name in acted],
            scalar_columns(demos.action_space, steps.expert_acts),
            strict=True,
        )
    if table["has_rewards"].any():
        columns.append(("reward", demos.columns["rewards"][:]))
    columns += [
        ("terminated", steps.terminated),
        ("truncated", steps.is_last & table["truncated"][steps.episode]),
    ]
    if not (table["terminated"] | table["truncated"]).all() or table["partial"].any():
        columns.append(("partial", table["partial"][steps.episode]))
    if table["has_seed"].any():
        columns.append(("seed", _where(table["has_seed"][steps.episode], table["seed"][steps.episode])))
    if table["has_final_observation"].any():
        following = scalar_columns(demos.observation_space, steps.next_obs)
        columns += [
            (f"next_{name}", _where(steps.has_next, values))
            for name, values in zip(observed, following, strict=True)
        ]
    # The user's own names win over irlkit's.
    own = {*observed, *acted}
    positions = range(2, 2 + len(observed) + len(acted))
    return pd.DataFrame(
        {
            f"{name}_" if name in own and i not in positions else name: values
            for i, (name, values) in enumerate(columns)
        }
    )


def spreadsheet_safe(frame: pd.DataFrame) -> pd.DataFrame:
    text = {name: frame[name].map(escape, na_action="ignore") for name in _text_columns(frame)}
    return pd.DataFrame({escape(str(name)): text.get(name, frame[name]) for name in frame})


def write_csv(demos: Demos, path: Path) -> None:
    frame = to_dataframe(demos)
    _note_import_flags(demos.schema, list(frame))
    frame = spreadsheet_safe(frame)
    # Excel takes a file without the byte-order mark for Windows-1252; plain ASCII is the same in both.
    texts = [
        *frame.columns,
        *(text for name in _text_columns(frame) for text in frame[name].dropna().unique()),
    ]
    frame.to_csv(
        path, index=False, encoding="utf-8" if all(text.isascii() for text in texts) else "utf-8-sig"
    )


def _text_columns(frame: pd.DataFrame) -> list[str]:
    return list(frame.select_dtypes(include=["str", "object"]))


def write_parquet(demos: Demos, path: Path) -> None:
    table = pa.Table.from_pandas(to_dataframe(demos), preserve_index=False)
    metadata = table.schema.metadata | {SCHEMA_KEY: json.dumps(demos.schema.to_json())}
    parquet.write_table(table.replace_schema_metadata(metadata), path)


def _note_import_flags(schema: Schema, header: list[str]) -> None:
    """A CSV file has nowhere to say which column is what."""
    with suppress(IrlkitError):
        roles = assign_roles(header, ImportOptions(no_actions=not schema.has_actions))
        if (roles.obs, roles.action) == (schema.observation_columns, schema.action_columns):
            return
    flags = shlex.join(["--obs", *schema.observation_columns, "--action", *schema.action_columns])
    warn(f"The column names do not show their roles. To import this file again, add: {flags}")


def scalar_columns(space: Space, arrays: Leaves) -> list[np.ndarray]:
    columns: list[np.ndarray] = []
    for path, leaf in leaves(space).items():
        values = unflatten(leaf, {"": arrays[path]})
        columns += list(values.reshape(len(values), math.prod(shape_of(leaf))).T)
    return columns


def _episode_ids(names: np.ndarray) -> np.ndarray:
    """The source's own ids where they tell the episodes apart, and otherwise positions."""
    if "" in names or len({name.casefold() for name in names}) < len(names):
        return np.arange(len(names))
    plain_numbers = all(
        name.isascii() and name.isdigit() and str(int(name)) == name and len(name) < 16 for name in names
    )
    return names.astype(np.int64) if plain_numbers else names


def _where(known: np.ndarray, values: np.ndarray) -> Any:
    if known.all():
        return values
    return pd.Series(pd.array(values) if values.dtype.kind in "iub" else values).where(known)
