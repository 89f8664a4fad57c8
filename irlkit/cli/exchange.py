from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import irlkit
from irlkit.cli.common import NO_TASK_FLAGS, TaskFlags, one_line, print_fields
from irlkit.data.formats.options import SourceOptions
from irlkit.data.tables.options import Reading
from irlkit.errors import listing

_DEFAULTS = SourceOptions()


def import_(
    source: Path,
    /,
    *,
    out: Path,
    env: str | None = None,
    force: bool = False,
    options: Annotated[SourceOptions, Parameter(name="*", group="Reading")] = _DEFAULTS,
    task: TaskFlags = NO_TASK_FLAGS,
) -> None:
    """Turn a table, or another tool's data set, into demonstrations.

    Args:
        source: A table (CSV, Parquet, Excel, JSON Lines), a file of arrays (HDF5, zarr, npz, MATLAB), a folder
            with one such file an episode, or a data set of Minari, LeRobot, imitation or RLlib.
        out: The demonstrations file to write.
        env: The environment, which gives the spaces and the time limit.
        force: Replace the file if it exists.
    """
    demos = irlkit.import_demos(source, env=task.apply(env), out=out, force=force, **vars(options))
    print(f"{out}: {one_line(demos)}")
    print_fields(_what_became_of_the_source(demos))


def _what_became_of_the_source(demos: irlkit.Demos) -> dict[str, object]:
    schema, reading = demos.schema, Reading(**demos.schema.reading)

    def described(space: object, role: str, names: tuple[str, ...] | None) -> str:
        columns = reading.columns.get(role, names)
        return f"{space}" + (f"\nfrom {listing(columns, most=100)}" if columns else "")

    # Without next-observation columns, each final observation took up a row.
    finals = 0 if "next_obs" in reading.columns else int(demos.table["has_final_observation"].sum())
    rows = {
        "steps": demos.steps,
        "final observations": finals,
        "left out": reading.rows - demos.steps - finals,
    }
    others = {role: names for role, names in reading.columns.items() if role not in ("obs", "action")}
    return {
        "observations": described(demos.observation_space, "obs", schema.observation_names),
        "actions": described(demos.action_space, "action", schema.action_names)
        if demos.has_actions
        else "none",
        **{role: listing(names, most=100) or None for role, names in others.items()},
        "rows": ", ".join(f"{count:,} {fate}" for fate, count in rows.items() if count)
        if reading.rows
        else None,
        "partial episodes": int(demos.table["partial"].sum()) or None,
    }


def export(
    source: Path,
    /,
    *,
    out: Path,
    to: Literal["csv", "parquet", "minari", "lerobot", "sb3", "onnx"] | None = None,
    fps: int | None = None,
    force: bool = False,
) -> None:
    """Write demonstrations as a table or for Minari or LeRobot, or a run's policy for Stable-Baselines3 or ONNX.

    Args:
        source: A demonstrations file, or a run's folder.
        out: The file to write; for Minari, a folder named like my-data-v0, and for LeRobot any folder.
        to: The format; by default as the name's ending says (.zip is sb3).
        fps: For LeRobot, the steps in a second; by default the environment's frame rate.
        force: Replace what is there.
    """
    if source.is_dir() or to in ("sb3", "onnx"):
        print(f"{out}: open it with {irlkit.export_policy(source, out, to=to, force=force)}")
    else:
        irlkit.export_demos(source, out, to=to, fps=fps, force=force)
        print(out)
