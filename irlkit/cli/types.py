from pathlib import Path

import irlkit
from irlkit.cli.common import print_csv
from irlkit.errors import IrlkitError


def types(
    run: Path,
    demos: Path | None = None,
    /,
    *,
    steps: bool = False,
    take: int | None = None,
    out: Path | None = None,
    force: bool = False,
) -> None:
    """Print, as CSV, each episode's likeliest type and the probability of each. Or save one type as a run.

    Args:
        run: A run of maxent with --types.
        demos: The episodes to assign; by default those that it was fitted to.
        steps: Print a row for each decision, to see when the type switches.
        take: The type to save, for eval, replan or a what-if. Types count from 0.
        out: The folder to save it in.
        force: Replace a run that is already there.
    """
    if (take is None) != (out is None):
        raise IrlkitError("--take and --out go together: they save one type as a run of its own.")
    fitted = irlkit.load_run(run).types
    if take is not None and out is not None:
        if out.resolve() == run.resolve():
            raise IrlkitError(f"Saving one type over {run} would lose the others. Choose another --out.")
        fitted[take].save(out, force=force)
        print(f"{out}: type {take}, with a share of {fitted.shares[take]:.1%}")
        return
    posterior = fitted.posterior(demos, steps=steps)
    table = posterior.add_prefix("p_").assign(type=posterior.idxmax(axis=1))
    print_csv(table.reset_index(), float_format="%.6g")
