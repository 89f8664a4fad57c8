"""Importing demonstrations from tables and other tools, and exporting them."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import pandas as pd

from irlkit.api.conforming import checked_against, in_spaces_of
from irlkit.data.demos import Demos
from irlkit.data.formats import minari_export, read_source
from irlkit.data.formats.arrays import table_of
from irlkit.data.store import load_demos
from irlkit.data.tables.exporting import write_csv, write_parquet
from irlkit.data.tables.importing import import_table
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.table import Table
from irlkit.envs.task import EnvLike, Task, as_task, time_limit_of
from irlkit.errors import IrlkitError, unknown, warn
from irlkit.files import PathLike, refuse_overwrite, refuse_replacing_folder, replacing


def import_demos(
    source: PathLike | pd.DataFrame | Mapping[str, Any] | list[Any],
    *,
    env: EnvLike | None = None,
    out: PathLike | None = None,
    force: bool = False,
    **options: Any,
) -> Demos:
    """Demonstrations from a table, a folder of tables, or another tool's data set.

    Args:
        source: A path, a DataFrame, a dict of arrays with a row a step, or a list of those with one an episode.
        env: The environment, which gives the spaces and the time limit.
        out: A file to save them in.
        force: Replace that file if it exists.
        options: The flags of `irlkit import --help`, with underscores.
    """
    settings = ImportOptions.checked(options)
    if out is not None:
        refuse_overwrite(Path(out), force)
        _refuse_replacing(source, Path(out))
    if env is None:
        demos = _read(source, settings, None)
    else:
        task = as_task(env)
        with task.make() as simulator:
            spaces: Any = {"obs_space": simulator.observation_space, "action_space": simulator.action_space}
            demos = in_spaces_of(
                simulator, _read(source, replace(settings, **spaces), time_limit_of(simulator))
            )
            demos = checked_against(simulator, demos, settings.state_after_action)
        demos = replace(demos, schema=replace(demos.schema, task=task.to_json()))
    if out is not None:
        demos.save(out, force=force)
    return demos


def _refuse_replacing(source: Any, out: Path) -> None:
    if isinstance(source, str | os.PathLike) and Path(source).resolve() == out.resolve():
        raise IrlkitError("The output would replace its own source. Choose another name.")


def _read(source: Any, options: ImportOptions, time_limit: int | None) -> Demos:
    if isinstance(source, str | os.PathLike):
        return read_source(Path(source), options, time_limit)
    if isinstance(source, list | tuple) and source:
        return import_table(
            Table.concatenate({str(i): _table(part, f"episode {i}") for i, part in enumerate(source)}),
            options,
        )
    return import_table(_table(source, "the arrays"), options)


def _table(source: Any, name: str) -> Table:
    if isinstance(source, pd.DataFrame):
        return Table.of_dataframe(source)
    if isinstance(source, Mapping):
        return table_of(source, name)
    raise IrlkitError(
        f"Cannot import a {type(source).__name__}. Give a path, a DataFrame or a dict of arrays."
    )


_TABLE_WRITERS: dict[str, Callable[[Demos, Path], None]] = {"csv": write_csv, "parquet": write_parquet}


def export_demos(
    demos: Demos | PathLike, out: PathLike, *, to: str | None = None, force: bool = False
) -> None:
    """Write demonstrations as csv, parquet or minari (a folder); by default as the name's ending says."""
    out = Path(out)
    to = to or out.suffix.lower().lstrip(".") or None
    if to is None:
        raise IrlkitError(f"Cannot tell the format from the name {out}. Add --to csv, parquet or minari.")
    if to not in (*_TABLE_WRITERS, "minari"):
        raise unknown("format for --to", to, [*_TABLE_WRITERS, "minari"])
    if to == "minari":
        refuse_replacing_folder(out, force, marker="data/metadata.json", kind="a Minari data set")
    else:
        refuse_overwrite(out, force)
    if not isinstance(demos, Demos):
        _refuse_replacing(demos, out)
        demos = load_demos(demos)
    with replacing(out) as draft:
        if to == "minari":
            minari_export.write(demos, draft, out.name, _env_spec(demos))
        else:
            _TABLE_WRITERS[to](demos, draft)


def _env_spec(demos: Demos) -> str | None:
    if demos.schema.task is None:
        return None
    try:
        with Task.from_json(demos.schema.task).make() as env:
            spec = env.spec
        return spec.to_json() if spec else None
    except (ValueError, TypeError, gym.error.Error) as error:
        warn(f"The data set will not say how to make its environment. {error}")
        return None
