from dataclasses import fields
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import irlkit
from irlkit.cli.common import NO_TASK_FLAGS, TaskFlags, one_line, print_fields
from irlkit.data.tables.options import ImportOptions
from irlkit.errors import listing

_DEFAULTS = ImportOptions()


def import_(
    source: Path,
    /,
    *,
    out: Path,
    env: str | None = None,
    force: bool = False,
    options: Annotated[ImportOptions, Parameter(name="*", group="Reading")] = _DEFAULTS,
    task: TaskFlags = NO_TASK_FLAGS,
) -> None:
    """Turn a table, or another tool's data set, into demonstrations.

    Args:
        source: CSV, TSV, Parquet, Excel, JSON Lines or npz; a folder with one such file an episode; or a
            data set of Minari, D4RL, robomimic, LeRobot, imitation or Stable-Baselines.
        out: The demonstrations file to write.
        env: The environment, which gives the spaces and the time limit.
        force: Replace the file if it exists.
    """
    given = {field.name: getattr(options, field.name) for field in fields(options)}
    demos = irlkit.import_demos(source, env=task.apply(env), out=out, force=force, **given)
    schema = demos.schema

    def described(space: object, names: tuple[str, ...] | None) -> str:
        return f"{space}" + (f"\nfrom {listing(names, most=12)}" if names else "")

    print(f"{out}: {one_line(demos)}")
    print_fields(
        {
            "observations": described(demos.observation_space, schema.observation_names),
            "actions": described(demos.action_space, schema.action_names) if demos.has_actions else "none",
            "partial episodes": int(demos.table["partial"].sum()) or None,
        }
    )


def export(
    source: Path,
    /,
    *,
    out: Path,
    to: Literal["csv", "parquet", "minari", "sb3", "onnx"] | None = None,
    force: bool = False,
) -> None:
    """Write demonstrations as a table or a Minari data set, or a run's policy for Stable-Baselines3 or ONNX.

    Args:
        source: A demonstrations file, or a run's folder.
        out: The file to write; for Minari, a folder named like my-data-v0.
        to: The format; by default as the name's ending says (.zip is sb3).
        force: Replace what is there.
    """
    if source.is_dir() or to in ("sb3", "onnx"):
        print(f"{out}: open it with {irlkit.export_policy(source, out, to=to, force=force)}")
    else:
        irlkit.export_demos(source, out, to=to, force=force)
        print(out)
