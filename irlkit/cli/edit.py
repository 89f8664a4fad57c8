"""merge, split and filter. Each writes new files and leaves its sources alone."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import irlkit
from irlkit.cli.common import one_line
from irlkit.errors import IrlkitError
from irlkit.files import refuse_overwrite


def merge(sources: list[Path], /, *, out: Path, force: bool = False) -> None:
    """Join demonstration files of the same task.

    Args:
        sources: The files, in order.
        out: The file to write.
        force: Replace it if it exists.
    """
    refuse_overwrite(out, force)
    _save(irlkit.Demos.concatenate([irlkit.load_demos(path) for path in sources]), out, force)


def split(
    demos: Path, /, *, out: tuple[Path, Path], share: float = 0.2, seed: int = 0, force: bool = False
) -> None:
    """Share the episodes between two files, at random.

    Args:
        demos: The demonstrations file.
        out: The two files to write, like train.h5 test.h5.
        share: The share of episodes that goes into the second.
        seed: Decides which.
        force: Replace them if they exist.
    """
    if out[0].resolve() == out[1].resolve():
        raise IrlkitError("The two files need different names.")
    for path in out:
        refuse_overwrite(path, force)
    for part, path in zip(irlkit.load_demos(demos).split(share, seed=seed), out, strict=True):
        _save(part, path, force)


def filter_(
    demos: Path,
    /,
    *,
    out: Path,
    keep: list[int] | None = None,
    drop: list[int] | None = None,
    min_return: float | None = None,
    max_return: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    ending: Literal["terminated", "truncated"] | None = None,
    success: Annotated[bool | None, Parameter(negative="--no-success")] = None,
    whole: bool = False,
    unique: bool = False,
    force: bool = False,
) -> None:
    """Keep or drop episodes.

    Args:
        demos: The demonstrations file.
        out: The file to write.
        keep: Positions of the episodes to keep, from 0.
        drop: Positions of the episodes to drop.
        min_return: Keep episodes that return at least this.
        max_return: Keep episodes that return at most this.
        min_length: Keep episodes of at least this many steps.
        max_length: Keep episodes of at most this many steps.
        ending: Keep episodes that end this way.
        success: Keep episodes that succeeded; with --no-success, those that failed.
        whole: Drop partial episodes.
        unique: Drop episodes that duplicate an earlier one.
        force: Replace the file if it exists.
    """
    refuse_overwrite(out, force)
    kept = irlkit.load_demos(demos).filter(
        keep=keep,
        drop=drop or (),
        min_return=min_return,
        max_return=max_return,
        min_length=min_length,
        max_length=max_length,
        ending=ending,
        success=success,
        whole=whole,
        unique=unique,
    )
    _save(kept, out, force)


def _save(demos: irlkit.Demos, path: Path, force: bool) -> None:
    demos.save(path, force=force)
    print(f"{path}: {one_line(demos)}")
