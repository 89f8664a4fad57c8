import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import irlkit
from irlkit.api.record import RecordOptions
from irlkit.cli.common import given_options, one_line

_DEFAULTS = RecordOptions()


def record(
    env: str,
    /,
    *,
    out: Path,
    options: Annotated[
        RecordOptions, Parameter(name="*", negative_iterable=(), negative_none=())
    ] = _DEFAULTS,
) -> None:
    """Record an expert's episodes. Each is safe on disk as soon as it ends.

    Args:
        env: A Gymnasium id, or module:Id.
        out: The demonstrations file.
    """
    before = out.stat().st_mtime_ns if out.exists() else None
    try:
        demos = irlkit.record(env, out=out, **given_options(options))
    except BaseException:
        if out.is_file() and out.stat().st_mtime_ns != before:
            print(f"The finished episodes are in {out}. Add more with --append.", file=sys.stderr)
        raise
    print(f"{out}: {one_line(demos)}")
