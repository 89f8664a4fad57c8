from pathlib import Path

import irlkit
from irlkit.cli.common import NO_TASK_FLAGS, TaskFlags


def replay(
    demos: Path,
    /,
    *,
    env: str | None = None,
    episode: list[int] | None = None,
    tolerance: float = 1e-4,
    gif: Path | None = None,
    force: bool = False,
    task: TaskFlags = NO_TASK_FLAGS,
) -> None:
    """Play the stored actions in the environment, and report where it departs from the file.

    Args:
        demos: The demonstrations file.
        env: The environment; by default the demonstrations' own.
        episode: Positions of the episodes to play, from 0; by default all.
        tolerance: How far a number may differ, absolutely and as a share of its size.
        gif: Save an animation of the first episode played here.
        force: Replace the GIF if it exists.
    """
    loaded = irlkit.load_demos(demos)
    table = irlkit.replay(
        loaded, task.apply(env, loaded.schema), episode, tolerance=tolerance, gif=gif, force=force
    )
    diverging = table.dropna(subset="diverges_at")
    print(f"{len(table) - len(diverging):,} of {len(table):,} episodes replay as stored.")
    if len(diverging):
        print(
            diverging.dropna(axis="columns", how="all").to_string(
                index=False, max_rows=40, float_format="{:.4g}".format
            )
        )
