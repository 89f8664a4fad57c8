"""A sweep's results: the table of runs, interquartile means with intervals, a picture and a page."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import trim_mean

from irlkit.data.tables.exporting import spreadsheet_safe
from irlkit.files import replacing
from irlkit.sweeping.plan import Job
from irlkit.sweeping.workers import Outcome

ALL = "(all)"
_RESAMPLES = 2000
_MAX_PICTURES = 12
_FEW_SEEDS = 5
_JOB_COLUMNS = ["algorithm", "method", "demos", "episodes", "seed"]
_OUTCOME_COLUMNS = [
    "env",
    "success_rate",
    "mean_return",
    "normalised_score",
    "trivial_score",
    "estimated_return",
    "env_steps",
    "seconds",
    "grade",
    "verdict",
    "error",
]


class SweepResults:
    def __init__(self, jobs: list[Job], outcomes: dict[str, Outcome], fitted: int) -> None:
        self.runs = _runs_table(jobs, outcomes)
        self.summary = summary_of(self.runs)
        self.fitted = fitted
        """How many runs were not there from before."""

    def write(self, folder: Path) -> None:
        """Write results.csv, summary.csv, scores.png and report.html."""
        from matplotlib.figure import Figure

        from irlkit.plots import scores
        from irlkit.plots.style import NothingToDraw
        from irlkit.reporting.page import Overview, write_page
        from irlkit.reporting.pictures import drawn

        for name, table in {"results": self.runs, "summary": self.summary}.items():
            with replacing(folder / f"{name}.csv") as draft:
                spreadsheet_safe(table).to_csv(draft, index=False)
        figure = Figure(figsize=(6, 4.5), layout="constrained")
        try:
            scores(self.summary, ax=figure.subplots())
            with replacing(folder / "scores.png") as draft:
                figure.savefig(draft, format="png", dpi=130)
        except NothingToDraw:
            (folder / "scores.png").unlink(missing_ok=True)
        caption = "Interquartile means over seeds, with 95% intervals."
        files = self.summary["demos"].unique()[:_MAX_PICTURES]
        pictures = [each for demos in files for each in drawn(partial(scores, self.summary, demos), caption)]
        runs = self.runs[["run", "method", "success_rate", "mean_return", "normalised_score", "grade"]]
        runs = runs.assign(verdict=self.runs["verdict"].fillna(self.runs["error"]))
        tables = {
            title: table.dropna(axis="columns", how="all").rename(columns=lambda name: name.replace("_", " "))
            for title, table in {"Interquartile means": self.summary, "Every run": runs}.items()
        }
        write_page(folder / "report.html", {}, Overview(tables, pictures, self.verdict()))

    def verdict(self) -> list[str]:
        """Say which method leads at the largest number of episodes, whether that is clear, and how many runs failed."""
        sentences = self._leader()
        if failed := self.runs["error"].count():
            sentences.append(
                f"{failed:,} of {len(self.runs):,} runs failed or are unfinished, and are left out of the means."
            )
        return sentences

    def _leader(self) -> list[str]:
        from irlkit.plots.curves import leading_measure

        rows = self.summary[self.summary["demos"] == self.summary["demos"].iloc[0]]
        rows = rows[(rows["episodes"] == rows["episodes"].max()).fillna(True)]
        measure, what = leading_measure(rows)
        ranked = rows.dropna(subset=measure).sort_values(measure, ascending=False, kind="stable")
        if ranked.empty:
            return [
                "No run has a score that compares, so see each one's own verdict, in results.csv or the report."
            ]
        best, rest = ranked.iloc[0], ranked.iloc[1:]
        where = " over all the files" if best["demos"] == ALL else ""
        if rest.empty:
            return [f"{best['method']} has a {what} of {best[measure]:.3g}{where}."]
        claim = f"{best['method']} has the highest {what}{where}, {best[measure]:.3g}."
        if pd.isna(best[f"{measure}_low"]):
            return [claim, "With one seed, that may be chance."]
        near = ", ".join(rest[~(rest[f"{measure}_high"] < best[f"{measure}_low"])]["method"])
        sentences = [
            claim,
            f"It cannot be told from {near}." if near else "Its interval lies above every other's.",
        ]
        if self.runs["seed"].nunique() < _FEW_SEEDS:
            sentences.append(f"With fewer than {_FEW_SEEDS} seeds, intervals are too narrow.")
        return sentences


def _runs_table(jobs: list[Job], outcomes: dict[str, Outcome]) -> pd.DataFrame:
    rows = [
        {name: getattr(job, name) for name in _JOB_COLUMNS}
        | outcomes.get(job.name, {"error": "The sweep was stopped before this run finished."})
        | {"run": f"runs/{job.name}"}
        for job in jobs
    ]
    varied = pd.DataFrame([job.varied for job in jobs])
    table = pd.DataFrame(rows).reindex(columns=[*_JOB_COLUMNS, *_OUTCOME_COLUMNS, "run"])
    table = table.astype(
        {
            "success_rate": float,
            "mean_return": float,
            "trivial_score": float,
            "estimated_return": float,
            "normalised_score": float,
            "env_steps": "Int64",
            "verdict": object,
            "error": object,
        }
    )
    measures = pd.DataFrame([row.get("measures", {}) for row in rows])
    table = table.join(varied.drop(columns=table.columns, errors="ignore"))
    return table.join(measures.rename(columns=lambda name: f"{name} (measure)" if name in table else name))


def interquartile_mean(strata: Sequence[np.ndarray]) -> tuple[float, float, float]:
    """The mean of the middle half of all the values, and its 95% stratified bootstrap interval.

    Each stratum is resampled by itself (Agarwal et al., 2021), so the interval reflects the seeds and not the
    choice of tasks. With one value in each stratum there is no interval.
    """
    strata = [values for each in strata if len(values := each[np.isfinite(each)])]
    if not strata:
        return np.nan, np.nan, np.nan
    centre, rng = float(trim_mean(np.concatenate(strata), 0.25)), np.random.default_rng(0)
    if max(map(len, strata)) == 1:
        return centre, np.nan, np.nan
    resampled = np.hstack([rng.choice(values, (_RESAMPLES, len(values))) for values in strata])
    low, high = np.percentile(trim_mean(resampled, 0.25, axis=1), [2.5, 97.5])
    return centre, float(low), float(high)


def summary_of(results: pd.DataFrame) -> pd.DataFrame:
    """A row for each method, file and number of episodes. Where there are several files, also one over them all.

    The overall row has normalised scores only, since returns of different tasks do not compare.
    """
    rows = [
        _row(runs, demos, episodes)
        for (demos, _, episodes), runs in results.groupby(["demos", "method", "episodes"], sort=False)
    ]
    if results["demos"].nunique() > 1:
        is_whole = (
            results.groupby("demos")["episodes"].nunique().max() == 1 and results["episodes"].nunique() > 1
        )
        pooled = results.groupby(["method"] if is_whole else ["method", "episodes"], sort=False)
        files = results.dropna(subset="normalised_score")["demos"].nunique()
        rows = [
            _row(_if_complete(runs, files), ALL, np.nan if is_whole else key[-1]) for key, runs in pooled
        ] + rows
    return pd.DataFrame(rows).astype({"episodes": "Int64"})


def _if_complete(runs: pd.DataFrame, files: int) -> pd.DataFrame:
    """Blank the scores of a method that lacks one on some file. It would gain by skipping a hard one."""
    is_complete = runs.dropna(subset="normalised_score")["demos"].nunique() == files
    return runs if is_complete else runs.assign(normalised_score=np.nan)


def _row(runs: pd.DataFrame, demos: str, episodes: float) -> dict[str, object]:
    row = {
        "demos": demos,
        "method": runs["method"].iloc[0],
        "episodes": episodes,
        "runs": len(runs),
        "failed": runs["error"].count(),
    }
    for name, column in {
        "score": "normalised_score",
        "return": "mean_return",
        "success": "success_rate",
    }.items():
        strata = (
            []
            if column not in runs or (name != "score" and demos == ALL)
            else [each.to_numpy(float) for _, each in runs.groupby("demos")[column]]
        )
        row |= dict(zip((name, f"{name}_low", f"{name}_high"), interquartile_mean(strata), strict=True))
    return row
