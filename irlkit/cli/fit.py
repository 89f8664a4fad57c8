from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from cyclopts import App, Parameter

import irlkit
from irlkit.algorithms import ALGORITHMS, Algorithm
from irlkit.cli.common import NO_TASK_FLAGS, TaskFlags, print_fields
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
        out: Path,
        env: str | None = None,
        config: Path | None = None,
        force: bool = False,
        task: TaskFlags = NO_TASK_FLAGS,
        options: Any = defaults,
    ) -> None:
        """
        Args:
            demos: The demonstrations file.
            out: The folder to save the run in.
            env: The environment; by default the demonstrations' own.
            config: A TOML file of options. Flags take precedence.
            force: Replace a run that is already there.
        """
        loaded = irlkit.load_demos(demos)
        given = {name: getattr(options, name) for name in options.model_fields_set}
        chosen = task.apply(env, loaded.schema)
        print_outcome(
            irlkit.fit(algorithm.name, loaded, env=chosen, out=out, force=force, config=config, **given), out
        )

    fit.__annotations__["options"] = Annotated[algorithm.options, Parameter(name="*", group="Options")]
    fit.__doc__ = f"{algorithm.summary}\n{fit.__doc__}"
    return fit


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
