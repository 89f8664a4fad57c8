"""How often `judge` grades generated rewards and policies rightly, with the true reward and without it."""

import os
import subprocess
import sys
import warnings
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import cyclopts

import irlkit
from experiments.common import QUICK, report
from experiments.verdict_cases import TASKS, Case

GOOD, BAD = 0.8, 0.5
SEEDS = {"tuning": 100, "test": 0}

app = cyclopts.App()


def worth(case: Case) -> str:
    if case.score < GOOD:
        return "bad" if case.score < BAD else "middling"
    return "good" if case.changed_score >= BAD else "fragile"


@app.default
def grade(half: Literal["tuning", "test"], subjects: Literal["rewards", "policies"], *tasks: str) -> None:
    """Count the grades by worth, for each task."""
    warnings.simplefilter("ignore", irlkit.IrlkitWarning)
    for name in tasks or TASKS[half]:
        counts: dict[str, Counter[str]] = {"with": Counter(), "without": Counter()}
        for case in getattr(TASKS[half][name], subjects)(SEEDS[half]):
            grades = [
                irlkit.judge(case.subject, truth=truth, brief=True, **case.options).grade
                for truth in (True, False)
            ]
            print(
                f"{name}: {case.kind}, {case.score:.2f}, {case.changed_score:.2f}:", *grades, file=sys.stderr
            )
            for counter, given in zip(counts.values(), grades, strict=True):
                counter[f"{worth(case)}: {given}"] += 1
            if QUICK:
                break
        if counts["with"]:
            report(
                "verdicts",
                {
                    f"{half}, {subjects}, {name}": {
                        truth: dict(sorted(each.items())) for truth, each in counts.items()
                    }
                },
            )


@app.command
def timing(release: Path, repeats: int = 1) -> None:
    """CPU seconds of `irlkit eval`, here and in a checkout of an earlier release. Each fits its own runs."""
    fits = {
        "bc on Pendulum-v1": ("Pendulum-v1", 10, "bc d.h5 --max-updates 300"),
        "airl on Pendulum-v1": ("Pendulum-v1", 10, "airl d.h5 --steps 3000"),
        "maxent on FrozenLake8x8-v1": ("FrozenLake8x8-v1", 50, "maxent d.h5"),
    }
    seconds: dict[str, dict[str, float]] = {name: {} for name in fits}
    for (name, (env, episodes, fit)), (version, code) in product(
        fits.items(), {"before": release, "now": Path.cwd()}.items()
    ):
        with TemporaryDirectory() as folder:
            commands = [f"record {env} --episodes {episodes} --out d.h5", f"fit {fit} --out run"]
            python = partial(_cpu_seconds, folder, code.resolve())
            python("-c", f"from irlkit.cli import main; [main(each.split()) for each in {commands}]")
            seconds[name][version] = min(python("-m", "irlkit", "eval", "run") for _ in range(repeats))
    report("verdicts", {"timing": seconds})


def _cpu_seconds(folder: str, code: Path, *arguments: str) -> float:
    start, variables = os.times(), os.environ | {"PYTHONPATH": str(code)}
    subprocess.run([sys.executable, *arguments], cwd=folder, env=variables, check=True, capture_output=True)
    return sum(os.times()[2:4]) - sum(start[2:4])


if __name__ == "__main__":
    app()
