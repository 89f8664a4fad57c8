"""Importing demonstrations from tables and other tools, and exporting them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym

from irlkit.api.conforming import checked_against, in_env_spaces
from irlkit.data.demos import Demos
from irlkit.data.formats import lerobot_export, minari
from irlkit.data.formats.options import SourceOptions
from irlkit.data.formats.sources import Source, read_source
from irlkit.data.store import as_demos
from irlkit.data.tables.exporting import write_csv, write_parquet
from irlkit.envs.task import EnvLike, Task, as_task, time_limit_of
from irlkit.errors import IrlkitError, listing, unknown, warn
from irlkit.files import (
    CSV,
    DEMOS,
    MINARI,
    PARQUET,
    PathLike,
    check_output,
    claim_output,
    replacing,
    write_receipt,
)


def import_demos(
    source: Source,
    *,
    env: EnvLike | None = None,
    out: PathLike | None = None,
    force: bool = False,
    **options: object,
) -> Demos:
    """Import demonstrations from a table, arrays, a folder of either, or another tool's data set.

    Args:
        source: A path, a DataFrame, a dict of arrays with a row a step, or a list of those with one an episode.
        env: The environment, which gives the spaces and the time limit.
        out: A file to save them in.
        force: Replace that file if it exists.
        options: The flags of `irlkit import --help`, with underscores.
    """
    settings = SourceOptions.checked(options)
    if out is not None:
        check_output(out, DEMOS, force=force, reads=[source])
    if env is None:
        demos = read_source(source, settings, None)
    else:
        task = as_task(env)
        with task.make() as simulator:
            spaces: Any = {"obs_space": simulator.observation_space, "action_space": simulator.action_space}
            demos = read_source(source, replace(settings, **spaces), time_limit_of(simulator))
            demos = checked_against(simulator, in_env_spaces(simulator, demos), settings.state_after_action)
        demos = replace(demos, schema=replace(demos.schema, task=task.to_json()))
    if out is not None:
        demos.save(out, force=force)
    return demos


_TABLE_WRITERS: dict[str, Callable[[Demos, Path], None]] = {"csv": write_csv, "parquet": write_parquet}


_KINDS = {"csv": CSV, "parquet": PARQUET, "minari": MINARI, "lerobot": lerobot_export.KIND}


def export_demos(
    demos: Demos | PathLike,
    out: PathLike,
    *,
    to: str | None = None,
    fps: int | None = None,
    force: bool = False,
) -> None:
    """Write demonstrations as a table, or as a data set for Minari or LeRobot.

    Args:
        demos: The demonstrations, or their file.
        out: The file to write; for minari and lerobot, a folder.
        to: csv, parquet, minari or lerobot; by default as the name's ending says.
        fps: For lerobot, the steps in a second; by default the environment's frame rate.
        force: Replace what is there.
    """
    out = Path(out)
    to = to or out.suffix.lower().lstrip(".") or None
    if to is None:
        raise IrlkitError(
            f"Cannot tell the format from the name {out}. Add --to and one of {listing(_KINDS)}."
        )
    if to not in _KINDS:
        raise unknown("format for --to", to, _KINDS)
    demos, kind = as_demos(demos), _KINDS[to]
    with claim_output(out, kind, force=force, reads=[demos.file]), replacing(out, ours=kind.names) as draft:
        if to == "minari":
            minari.write(demos, draft, out.resolve().name, _env_spec(demos))
        elif to == "lerobot":
            lerobot_export.write(demos, draft, _frame_rate(demos) if fps is None else fps)
        else:
            _TABLE_WRITERS[to](demos, draft)
    if kind is CSV:
        write_receipt(out)


def _frame_rate(demos: Demos) -> int:
    if demos.schema.task is not None:
        with (
            suppress(ValueError, TypeError, gym.error.Error),
            Task.from_json(demos.schema.task).make() as env,
        ):
            return round(env.metadata.get("render_fps"))  # type: ignore[arg-type]
    warn("For LeRobot: the timestamps assume 30 steps a second. Give the true rate with --fps.")
    return 30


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
