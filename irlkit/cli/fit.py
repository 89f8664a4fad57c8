from collections.abc import Callable
from pathlib import Path
from typing import Any

from cyclopts import App

import irlkit
from irlkit.algorithms import ALGORITHMS, AlgorithmSpec, find_algorithm
from irlkit.cli.common import NO_TASK_FLAGS, RunFlags, TaskFlags, given_options, print_fields, with_options
from irlkit.runs.display import has_weights, largest_weights
from irlkit.runs.run import Run

app = App(
    name="fit",
    help="Learn a policy, or a reward, from demonstrations. Your own algorithm is named as file.py:Class.",
)


def __getattr__(name: str) -> Callable[..., None]:
    """Each algorithm's command, made only when it is wanted, since its options import its libraries."""
    if name not in ALGORITHMS:
        raise AttributeError(name)
    return _command(ALGORITHMS[name])


def _command(algorithm: AlgorithmSpec) -> Callable[..., None]:
    defaults = algorithm.options.model_construct()

    def fit(
        demos: Path | None = None,
        /,
        *,
        run: RunFlags,
        env: str | None = None,
        task: TaskFlags = NO_TASK_FLAGS,
        options: Any = defaults,
    ) -> None:
        """
        Args:
            demos: The demonstrations file. Only dagger can do without.
            env: The environment; by default the demonstrations' own.
        """
        loaded = None if demos is None else irlkit.load_demos(demos)
        chosen = task.apply(env, None if loaded is None else loaded.schema)
        print_outcome(
            irlkit.fit(
                algorithm.name if isinstance(algorithm.entry, str) else algorithm.entry,
                loaded,
                env=chosen,
                **vars(run),
                **given_options(options),
            ),
            run.out,
        )

    return with_options(fit, algorithm.options, algorithm.summary)


def add_command(reference: str) -> None:
    """Add the command of the user's own algorithm, which is named as file.py:Class."""
    if reference in app:
        del app[reference]
    app.command(_command(find_algorithm(reference)), name=reference, show=False)


def print_outcome(run: Run, out: Path) -> None:
    diagnostics = {
        name: value for name, value in run.diagnostics.items() if name not in ("notes", "unidentified")
    }
    print_fields({"run": out, "env steps": run.env_steps or None, **diagnostics})
    if has_weights(run):
        table = largest_weights(run)
        if len(table) < (count := len(run.summary())):
            print(f"\nThe {len(table)} largest of {count:,} weights:", end="")
        print("\n" + table.to_string(float_format="{:.4g}".format, index_names=False))


for position, algorithm in enumerate(ALGORITHMS.values()):
    app.command(
        f"{__name__}:{algorithm.name}", name=algorithm.name, help=algorithm.summary, sort_key=position
    )
