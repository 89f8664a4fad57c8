from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from cyclopts import App

import irlkit
from irlkit.algorithms import ALGORITHMS, Algorithm
from irlkit.cli.common import NO_TASK_FLAGS, RunFlags, TaskFlags, given_options, print_fields, with_options
from irlkit.models.reward_forms import LinearForm
from irlkit.runs.run import Run

_MOST_WEIGHTS = 12

app = App(name="fit", help="Learn a policy, or a reward, from demonstrations.")


def __getattr__(name: str) -> Callable[..., None]:
    """Each algorithm's command, made only when it is wanted, since its options import its libraries."""
    if name not in ALGORITHMS:
        raise AttributeError(name)
    return _command(ALGORITHMS[name])


def _command(algorithm: Algorithm) -> Callable[..., None]:
    defaults = algorithm.options()

    def fit(
        demos: Path,
        /,
        *,
        run: RunFlags,
        env: str | None = None,
        task: TaskFlags = NO_TASK_FLAGS,
        options: Any = defaults,
    ) -> None:
        """
        Args:
            demos: The demonstrations file.
            env: The environment; by default the demonstrations' own.
        """
        loaded = irlkit.load_demos(demos)
        chosen = task.apply(env, loaded.schema)
        print_outcome(
            irlkit.fit(algorithm.name, loaded, env=chosen, **vars(run), **given_options(options)), run.out
        )

    return with_options(fit, algorithm.options, algorithm.summary)


def print_outcome(run: Run, out: Path) -> None:
    diagnostics = {
        name: value for name, value in run.diagnostics.items() if name not in ("notes", "unidentified")
    }
    print_fields({"run": out, "env steps": run.env_steps or None, **diagnostics})
    if isinstance(getattr(run.reward, "form", None), LinearForm):
        table = run.summary().dropna(axis="columns", how="all").drop(columns="identified", errors="ignore")
        if len(table) > _MOST_WEIGHTS:
            print(f"\nThe {_MOST_WEIGHTS} largest of {len(table):,} weights:", end="")
            table = table.iloc[np.argsort(-table["weight"].abs().to_numpy(), kind="stable")[:_MOST_WEIGHTS]]
        print("\n" + table.to_string(float_format="{:.4g}".format, index_names=False))


for position, algorithm in enumerate(ALGORITHMS.values()):
    app.command(
        f"{__name__}:{algorithm.name}", name=algorithm.name, help=algorithm.summary, sort_key=position
    )
