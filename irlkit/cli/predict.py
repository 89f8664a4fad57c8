from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import irlkit
from irlkit.cli.common import print_csv
from irlkit.data.tables.options import ImportOptions

_DEFAULTS = ImportOptions()


def predict(
    run: Path,
    table: Path,
    /,
    *,
    probabilities: bool = False,
    options: Annotated[ImportOptions, Parameter(name="*", group="Reading")] = _DEFAULTS,
) -> None:
    """Print, as CSV, the policy's action for each row of a table, beside the row's ids.

    The table is read as the demonstrations' was, and import's flags change that. --obs names the columns if they
    are called otherwise, and --episode and --time name the ids to print.

    Args:
        run: The run's folder.
        table: A table with the observation's columns.
        probabilities: Print each action's probability instead.
    """
    answers = irlkit.load_run(run).predict(table, probabilities=probabilities, **vars(options))
    has_ids = answers.index.names != [None]
    print_csv(answers.reset_index(drop=not has_ids))
