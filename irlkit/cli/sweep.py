from pathlib import Path

from irlkit.cli.common import print_fields
from irlkit.sweeping import run_sweep


def sweep(file: Path, /, *, out: Path, jobs: int | None = None, scheduler: str | None = None) -> None:
    """Fit and score algorithms × demonstrations × options × seeds. Run again, it does only what is missing or changed.

    Args:
        file: The sweep's TOML file.
        out: The folder for the runs, the tables and the report.
        jobs: Runs at a time; by default one for each core.
        scheduler: The address of a Dask scheduler, or its scheduler file, to run on in place of this machine.
    """
    results = run_sweep(file, out, jobs, scheduler)
    table = (
        results.summary.dropna(axis="columns", how="all").astype(object).where(results.summary.notna(), "")
    )
    print(table.to_string(index=False, float_format="{:.3g}".format), end="\n\n")
    print(*results.verdict(), end="\n\n")
    runs = f"{results.fitted:,} now, and {len(results.runs) - results.fitted:,} from before"
    print_fields({"runs": runs, "results": out / "results.csv", "report": out / "report.html"})
