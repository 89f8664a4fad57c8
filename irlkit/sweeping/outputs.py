"""What a sweep leaves in its folder: two tables, a picture and a page."""

from functools import partial
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from irlkit.data.tables.table import escape
from irlkit.files import replacing
from irlkit.plots import scores
from irlkit.plots.style import NothingToDraw
from irlkit.reporting.page import Overview, write_page
from irlkit.reporting.pictures import drawn
from irlkit.sweeping.statistics import ALL, summary_of

_MOST_PICTURES = 12
_FEW_SEEDS = 5


def write_outputs(results: pd.DataFrame, folder: Path) -> None:
    summary = summary_of(results)
    for name, table in {"results": results, "summary": summary}.items():
        with replacing(folder / f"{name}.csv") as draft:
            table.map(lambda cell: escape(cell) if isinstance(cell, str) else cell).astype(
                table.dtypes
            ).to_csv(draft, index=False)
    _write_picture(summary, folder / "scores.png")
    caption = "Interquartile means over seeds, with 95% intervals."
    pictures = [
        each
        for demos in summary["demos"].unique()[:_MOST_PICTURES]
        for each in drawn(partial(scores, summary, demos), caption)
    ]
    runs = results[["run", "method", "mean_return", "normalised_score", "grade"]].assign(
        verdict=results["verdict"].fillna(results["error"])
    )
    tables = {
        "Interquartile means": summary.dropna(axis="columns", how="all"),
        "Every run": runs.dropna(axis="columns", how="all"),
    }
    tables = {
        title: table.rename(columns=lambda name: name.replace("_", " ")) for title, table in tables.items()
    }
    write_page(folder / "report.html", {}, Overview(tables, pictures, verdict_on(results, summary)))


def verdict_on(results: pd.DataFrame, summary: pd.DataFrame) -> list[str]:
    """Which method leads with the most episodes, and whether that is clear."""
    rows = summary[summary["demos"] == summary["demos"].iloc[0]]
    rows = rows[(rows["episodes"] == rows["episodes"].max()).fillna(True)]
    measure = "score" if rows["score"].notna().any() else "return"
    ranked = rows.dropna(subset=measure).sort_values(measure, ascending=False, kind="stable")
    sentences = [
        "No run has a score that compares, so see each one's own verdict, in results.csv or the report."
    ]
    if len(ranked):
        best, rest = ranked.iloc[0], ranked.iloc[1:]
        what = "normalised score" if measure == "score" else "return"
        where = " over all the files" if best["demos"] == ALL else ""
        figure = f"{best[measure]:.3g}"
        claim = f"the highest {what}{where}, {figure}" if len(rest) else f"a {what} of {figure}{where}"
        sentences = [f"{best['method']} has {claim}."]
        if len(rest) and pd.isna(best[f"{measure}_low"]):
            sentences.append("With one seed, that may be luck.")
        elif len(rest):
            near = rest[~(rest[f"{measure}_high"] < best[f"{measure}_low"])]["method"]
            sentences.append(
                f"It cannot be told from {', '.join(near)}."
                if len(near)
                else "Its interval lies above every other's."
            )
            sentences += [f"With fewer than {_FEW_SEEDS} seeds, intervals are too narrow."] * (
                results["seed"].nunique() < _FEW_SEEDS
            )
    if failed := results["error"].count():
        sentences.append(
            f"{failed:,} of {len(results):,} runs failed or are unfinished, and are left out of the means."
        )
    return sentences


def _write_picture(summary: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(6, 4.5), layout="constrained")
    try:
        scores(summary, ax=figure.subplots())
    except NothingToDraw:
        path.unlink(missing_ok=True)
        return
    with replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=130)
