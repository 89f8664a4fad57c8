"""Every figure in the docs: runs the experiments, and writes docs/benchmarks.md from their results."""

import json
import os
import shlex
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cyclopts
import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "benchmarks.md"

app = cyclopts.App(help=__doc__)


@app.default
def run(
    *only: str,
    data: Path | None = None,
    peer: Path | None = None,
    lerobot: Path | None = None,
    econirl: Path | None = None,
    d3rlpy: Path | None = None,
    wheel: Path | None = None,
    quick: bool = False,
) -> None:
    """A full run takes about a day on two cores.

    Args:
        only: Run just the commands that start with one of these.
        data: The folder of third-party files. Without it, the figures that need them stay as they are.
        peer: The Python that has `imitation`. Likewise.
        lerobot: The Python that has LeRobot. Likewise.
        econirl: The Python that has econirl. Likewise.
        d3rlpy: The Python that has d3rlpy. Likewise.
        wheel: Biogeme's wheel, which holds the Swissmetro survey. Likewise.
        quick: Run the quick commands at a small size, to show that they work, and change no file.
    """
    commands = tomllib.loads((HERE / "scoreboard.toml").read_text())
    given = {
        "DATA": data,
        "D3RLPY": d3rlpy,
        "ECONIRL": econirl,
        "PEER": peer,
        "LEROBOT": lerobot,
        "WHEEL": wheel,
    }
    with TemporaryDirectory() as scratch:
        for line in commands["quick" if quick else "full"]:
            words = [given.get(word, word) for word in shlex.split(line)]
            if only and not line.startswith(only):
                continue
            if None in words:
                print(f"Left as it is, for want of the data or a peer: {line}", file=sys.stderr)
                continue
            variables = os.environ | ({"IRLKIT_QUICK": scratch} if quick else {})
            subprocess.run(
                [sys.executable, "-m", f"experiments.{words[0]}", *words[1:]],
                check=True,
                cwd=HERE.parent,
                env=variables,
            )
    if not quick:
        write()


@app.command
def write() -> None:
    """Only write the page, from the stored results."""
    PAGE.write_text(page(), encoding="utf-8")


def page() -> str:
    templates = Environment(
        loader=FileSystemLoader(HERE), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters |= {
        "n": number,
        "mean": mean,
        "worst": worst,
        "span": span,
        "each": each,
        "pc": percent,
    }
    results = {
        path.stem: json.loads(path.read_text(encoding="utf-8")) for path in (HERE / "results").glob("*.json")
    }
    template = templates.get_template("benchmarks.md.jinja")
    return template.render(results, measured=partial(measured, results["commits"]))


def measured(commits: dict[str, str], *names: str) -> str:
    """Name the commits behind some results, given as "file", or as "file: start of a key"."""
    prefixes = tuple(name if ":" in name else f"{name}:" for name in names)
    found = dict.fromkeys(f"`{commit}`" for key, commit in commits.items() if key.startswith(prefixes))
    assert found, f"No commit is known for {names}."
    return f"*Measured at {', '.join(found)}.*"


def number(value: float, digits: int = 2) -> str:
    return f"{round(value, digits) + 0:,.{max(digits, 0)}f}".replace("-", "−")


def percent(value: float, digits: int = 0) -> str:
    return f"{number(100 * value, digits)}%"


def mean(values: Any, digits: int = 2) -> str:
    return number(np.mean(list(values)), digits)


def worst(values: Any, digits: int = 2) -> str:
    """The mean, and in brackets the lowest."""
    return f"{mean(values, digits)} ({number(min(values), digits)})"


def span(values: Any, digits: int = 2) -> str:
    values = list(values)
    return " to ".join(dict.fromkeys(number(end(values), digits) for end in (min, max)))


def each(values: Any, digits: int = 2, between: str = ", ") -> str:
    return between.join(number(value, digits) for value in values)


if __name__ == "__main__":
    app()
