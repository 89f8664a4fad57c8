import sys
from pathlib import Path

import irlkit
from irlkit.data.tables.exporting import spreadsheet_safe
from irlkit.data.tables.files import read_table
from irlkit.data.tables.options import ImportOptions


def predict(run: Path, table: Path, /) -> None:
    """Print, as CSV, the policy's action for each row of a table.

    Args:
        run: The run's folder.
        table: A table with the observation's columns.
    """
    actions = irlkit.load_run(run).predict(read_table(table, ImportOptions()))
    spreadsheet_safe(actions).to_csv(sys.stdout, index=False)
