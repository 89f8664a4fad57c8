from pathlib import Path

import irlkit
from irlkit.cli.common import print_fields
from irlkit.sweeping.outputs import verdict_on
from irlkit.sweeping.statistics import summary_of


def sweep(file: Path, /, *, out: Path, jobs: int | None = None, scheduler: str | None = None) -> None:
    """Fit and score algorithms × demonstrations × options × seeds. Run again, it does only what is missing or changed.

    Args:
        file: The sweep's TOML file.
        out: The folder for the runs, the tables and the report.
        jobs: Runs at a time; by default one for each core.
        scheduler: The address of a Dask scheduler, or its scheduler file, to run on in place of this machine.
    """
    results = irlkit.sweep(file, out, jobs=jobs, scheduler=scheduler)
    summary, fitted = summary_of(results), results.attrs["fitted"]
    table = summary.dropna(axis="columns", how="all").astype(object).where(summary.notna(), "")
    print(
        table.to_string(index=False, float_format="{:.3g}".format),
        " ".join(verdict_on(results, summary)),
        sep="\n\n",
        end="\n\n",
    )
    runs = f"{fitted:,} now, and {len(results) - fitted:,} from before"
    print_fields({"runs": runs, "results": out / "results.csv", "report": out / "report.html"})
