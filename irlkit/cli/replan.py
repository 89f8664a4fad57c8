from pathlib import Path

import irlkit
from irlkit.cli.common import NO_TASK_FLAGS, TaskFlags
from irlkit.cli.fit import print_outcome
from irlkit.runs.run import check_run_destination


def replan(
    run: Path,
    /,
    *,
    out: Path,
    mdp: Path | None = None,
    env: str | None = None,
    features: str | None = None,
    terminal: list[str] | None = None,
    discount: float | None = None,
    force: bool = False,
    task: TaskFlags = NO_TASK_FLAGS,
) -> None:
    """Plan for a recovered reward under changed dynamics.

    Args:
        run: A run of lp, apprenticeship or maxent.
        out: The folder to save the new run in.
        mdp: The changed model.
        env: Or a changed environment to take the model from.
        features: The changed world's features, if they differ.
        terminal: The changed model's terminal states; by default the run's.
        discount: By default the run's.
        force: Replace a run that is already there.
    """
    check_run_destination(out, force)
    loaded = irlkit.load_run(run)
    changed = irlkit.replan(
        loaded,
        mdp,
        env=task.apply(env, loaded.schema),
        features=features,
        terminal=terminal,
        discount=discount,
    )
    changed.save(out, force=force)
    print_outcome(changed, out)
