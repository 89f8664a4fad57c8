"""Writing demonstrations as a CSV or Parquet file, which imports back to the same episodes."""

import json
import shlex
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from irlkit.data.dataframe import to_dataframe
from irlkit.data.demos import Demos
from irlkit.data.labels import action_labels
from irlkit.data.schema import Schema
from irlkit.data.spaces import leaves, scalar_count
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.roles import assign_roles
from irlkit.data.tables.table import SCHEMA_KEY, escape
from irlkit.data.text import CHOICES, TextLeaf, has_choices
from irlkit.errors import IrlkitError, warn


def spreadsheet_safe(frame: pd.DataFrame) -> pd.DataFrame:
    """Keep a spreadsheet from taking the names and the text for formulas or numbers."""
    text = frame.select_dtypes(include=["string", "object"]).map(
        lambda cell: escape(cell) if isinstance(cell, str) else cell
    )
    return pd.DataFrame({escape(str(name)): text.get(name, frame[name]) for name in frame})


def write_csv(demos: Demos, path: Path) -> None:
    frame = to_dataframe(demos)
    _note_import_flags(demos.schema, list(frame))
    frame = spreadsheet_safe(frame)
    # Excel takes a file without the byte-order mark for Windows-1252; plain ASCII is the same in both.
    labels = frame.select_dtypes(include=["string", "object"]).stack().dropna().unique()
    is_ascii = "".join([*frame.columns, *labels]).isascii()
    frame.to_csv(path, index=False, encoding="utf-8" if is_ascii else "utf-8-sig")


def write_parquet(demos: Demos, path: Path) -> None:
    table = pa.Table.from_pandas(to_dataframe(demos), preserve_index=False)
    metadata = table.schema.metadata | {SCHEMA_KEY: json.dumps(demos.schema.to_json())}
    parquet.write_table(table.replace_schema_metadata(metadata), path)


def _note_import_flags(schema: Schema, header: list[str]) -> None:
    """Note the flags that the file needs to be imported again, since a CSV file cannot say which column is what."""
    if text_flags := _text_flags(schema):
        warn(f"To import this file again without --env, add: {shlex.join(text_flags)}")
    if labels := action_labels(schema):
        warn(f"To import this file again with --env, add: --action-labels {shlex.join(labels)}")
    with suppress(IrlkitError):
        roles = assign_roles(header, ImportOptions(no_actions=not schema.has_actions))
        if (roles.obs, roles.action) == (schema.observation_columns, schema.action_columns):
            return
    flags = shlex.join(["--obs", *schema.observation_columns, "--action", *schema.action_columns])
    warn(f"The column names do not show their roles. To import this file again, add: {flags}")


def _text_flags(schema: Schema) -> list[str]:
    parts = leaves(schema.observation_space)
    paths = [path for path, leaf in parts.items() for _ in range(scalar_count(leaf))]
    flags = []
    for name, path in zip(schema.observation_columns, paths, strict=True):
        if path == f"/{CHOICES}" and has_choices(schema.observation_space, schema.action_space):
            flags += ["--choices", name, "--action-space", "discrete"]
        elif isinstance(parts[path], TextLeaf):
            flags += ["--text", name]
    return flags
