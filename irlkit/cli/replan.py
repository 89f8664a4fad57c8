from pathlib import Path

import irlkit
from irlkit.cli.common import NO_TASK_FLAGS, TaskFlags
from irlkit.cli.fit import print_outcome
from irlkit.files import RUN, check_output


def replan(
    run: Path,
    /,
    *,
    out: Path,
    mdp: Path | None = None,
    env: str | None = None,
    demos: Path | None = None,
    features: str | None = None,
    terminal: list[str] | None = None,
    discount: float | None = None,
    force: bool = False,
    task: TaskFlags = NO_TASK_FLAGS,
) -> None:
    """Plan for a recovered reward in a changed world.

    Args:
        run: A run of lp, apprenticeship or maxent.
        out: The folder to save the new run in.
        mdp: The changed model. By default the dynamics stay as they were.
        env: Or a changed environment to take the model from.
        demos: Or, for a reward that was fitted on rows, logs of the changed world.
        features: The changed world's features, if they differ.
        terminal: The changed model's terminal states; by default the run's.
        discount: By default the run's.
        force: Replace a run that is already there.
    """
    check_output(out, RUN, force=force, reads=[run, mdp, demos])
    loaded = irlkit.load_run(run)
    changed = irlkit.replan(
        loaded,
        mdp,
        env=task.apply(env, loaded.schema),
        demos=demos,
        features=features,
        terminal=terminal,
        discount=discount,
    )
    changed.save(out, force=force)
    print_outcome(changed, out)
