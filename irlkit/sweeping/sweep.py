"""sweep: these algorithms, on these data, over these seeds."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from irlkit.errors import IrlkitError, warn
from irlkit.files import PathLike, refuse_replacing_folder
from irlkit.progress import progress_bar
from irlkit.sweeping.outputs import write_outputs
from irlkit.sweeping.plan import Job, jobs_of
from irlkit.sweeping.work import Outcome, earlier_outcome
from irlkit.sweeping.workers import locally, on_a_cluster

_MARKER = ".irlkit-sweep"
_WHAT = ["algorithm", "method", "demos", "episodes", "seed"]
_OUTCOME = ["env", "mean_return", "normalised_score", "env_steps", "seconds", "grade", "verdict", "error"]


def sweep(
    source: PathLike | Mapping[str, Any],
    out: PathLike,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> pd.DataFrame:
    """Fit and score every combination that is not done yet, and return the table of results.csv.

    Args:
        source: The sweep's TOML file, or a dict of the same form.
        out: The folder for the runs, the tables and the report.
        jobs: Runs at a time; by default one for each core.
        scheduler: The address of a Dask scheduler, or its scheduler file, to run on in place of this machine.
    """
    if jobs is not None and (jobs < 1 or scheduler):
        raise IrlkitError(
            "--jobs must be at least 1, and does not go with --scheduler, whose workers decide that."
        )
    folder = Path(out).resolve()
    refuse_replacing_folder(folder, force=True, marker=_MARKER, kind="a sweep's folder")
    planned, runs = jobs_of(source), folder / "runs"
    with _claimed(folder):
        outcomes = {
            job.name: outcome for job in planned if (outcome := earlier_outcome(job, runs / job.name))
        }
        missing = [job for job in planned if job.name not in outcomes]
        work = (
            on_a_cluster(missing, runs, scheduler) if scheduler and missing else locally(missing, runs, jobs)
        )
        try:
            with closing(work), progress_bar("Sweeping", len(missing)) as advance:
                for job, outcome in work:
                    outcomes[job.name] = outcome
                    advance(1, job.name)
        finally:
            results = _table(planned, outcomes)
            if outcomes:
                write_outputs(results, folder)
    if len(errors := results["error"].dropna()):
        warn(
            f"{len(errors):,} of {len(results):,} runs failed, to be tried next time. The first: {errors.iloc[0]}"
        )
    results.attrs["fitted"] = len(missing)
    return results


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()
    try:
        lock = FileLock(folder / f"{_MARKER}.lock").acquire(blocking=False)
    except Timeout:
        raise IrlkitError(
            f"Another sweep is at work in {folder}. Wait for it, or choose another --out."
        ) from None
    with lock:
        yield


def _table(jobs: list[Job], outcomes: dict[str, Outcome]) -> pd.DataFrame:
    rows = [
        {name: getattr(job, name) for name in _WHAT}
        | outcomes.get(job.name, {"error": "The sweep was stopped before this run finished."})
        | {"run": f"runs/{job.name}"}
        for job in jobs
    ]
    varied = pd.DataFrame([job.varied for job in jobs])
    table = pd.DataFrame(rows).reindex(columns=[*_WHAT, *_OUTCOME, "run"])
    table = table.astype(
        {
            "mean_return": float,
            "normalised_score": float,
            "env_steps": "Int64",
            "verdict": object,
            "error": object,
        }
    )
    return table.join(varied.drop(columns=table.columns, errors="ignore"))
