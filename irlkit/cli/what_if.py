from pathlib import Path
from typing import Literal

import irlkit
from irlkit.cli.common import assignments, print_csv
from irlkit.cli.infer import Errors
from irlkit.errors import unknown


def what_if(
    run: Path,
    /,
    *changes: str,
    without: tuple[str, ...] = (),
    features: str | None = None,
    mdp: Path | None = None,
    demos: Path | None = None,
    trips: Path | None = None,
    population: Path | None = None,
    money: str | None = None,
    over: tuple[float, ...] = (),
    errors: Errors = "sandwich",
    csv: Literal["shares", "long_run", "means", "flows", "states", "probabilities", "welfare"] | None = None,
) -> None:
    """Predict choices, frequencies, flows and welfare in a changed world, beside the baseline and with intervals.

    Args:
        run: A run of maxent.
        changes: New values for columns or features, like 'fare = 1.1 * fare'.
        without: Actions that are no longer on offer. In a model, 'state > action' takes one from one state.
        features: Or the changed world's features as a whole.
        mdp: Changed dynamics, for a fit in a table.
        demos: Logs that show changed dynamics, for a fit on rows.
        trips: For the path model, a table of origin, destination and trips. By default the demonstrated trips.
        population: The demonstrations whose situations are asked about. By default the run's own.
        money: The feature in whose units welfare is measured.
        over: Values of a variable x in the changes, for a curve.
        errors: The kind of standard error.
        csv: Print this table whole, as CSV.
    """
    result = irlkit.what_if(
        run,
        assignments(changes, required=True),
        without=without,
        features=features,
        mdp=mdp,
        demos=demos,
        trips=trips,
        population=population,
        money=money,
        over=over or None,
        errors=errors,
    )
    if csv is None:
        print(result)
    elif csv not in result.tables:
        raise unknown("table in this what-if called", csv, result.tables)
    else:
        print_csv(result.tables[csv].reset_index())
