from collections.abc import Callable
from typing import Any

from cyclopts import App

import irlkit
from irlkit.api.train import options_of
from irlkit.cli.common import NO_TASK_FLAGS, RunFlags, TaskFlags, given_options, with_options
from irlkit.cli.fit import print_outcome
from irlkit.rl import SOLVERS, SolverSpec

app = App(name="train", help="Reinforcement learning, on the environment's reward or a recovered one.")


def __getattr__(name: str) -> Callable[..., None]:
    """Each solver's command, made only when it is wanted, since its options import its libraries."""
    if name not in SOLVERS:
        raise AttributeError(name)
    return _command(SOLVERS[name])


def _command(solver: SolverSpec) -> Callable[..., None]:
    defaults = options_of(solver)()

    def train(
        env: str, /, *, run: RunFlags, task: TaskFlags = NO_TASK_FLAGS, options: Any = defaults
    ) -> None:
        """
        Args:
            env: A Gymnasium id, or module:Id.
        """
        print_outcome(
            irlkit.train(solver.name, task.apply(env) or env, **vars(run), **given_options(options)), run.out
        )

    return with_options(train, type(defaults), solver.summary)


for position, solver in enumerate(SOLVERS.values()):
    app.command(f"{__name__}:{solver.name}", name=solver.name, help=solver.summary, sort_key=position)
