"""Learning curves, and a sweep's scores."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from irlkit.plots.style import (
    COLOURS,
    EXPERT,
    LEARNER,
    MUTED,
    NothingToDraw,
    axes,
    label_rows,
    labelled,
    legend,
    text,
)
from irlkit.runs.run import Run

_MEASURES = {
    "return": "return in training",
    "held_out_loss": "held-out loss",
    "log_likelihood": "log-likelihood of a choice",
    "distance": "distance from the expert",
    "error": "error",
    "agreement": "agreement",
    "training_loss": "training loss",
}
_PROGRESS = {"iteration": "iteration", "env_steps": "environment steps", "updates": "updates"}
_POINTS = 50


def learning_curve(
    runs: Run | Mapping[str, Run], measure: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw a column of `run.metrics`, for one run or several by name. By default it is the most telling one."""
    named = {runs.algorithm: runs} if isinstance(runs, Run) else runs

    def shared(column: str) -> bool:
        return all(column in run.metrics and run.metrics[column].count() > 1 for run in named.values())

    measure = measure or next(filter(shared, _MEASURES), None)
    progress = next(filter(shared, _PROGRESS), None)
    if measure is None or progress is None or not shared(measure):
        raise NothingToDraw(
            f"There is no curve of {measure or 'learning'} in the metrics of {', '.join(named)}."
        )
    ax = axes(ax)
    ax.set_prop_cycle(color=COLOURS)
    keys = {name: _line(ax, run, progress, measure) for name, run in named.items()}
    demos = next(iter(named.values())).manifest.demos
    if measure == "return" and demos and demos.mean_return is not None:
        keys["the demonstrations"] = ax.axhline(
            demos.mean_return, color=EXPERT if len(keys) == 1 else MUTED, linestyle="--"
        )
    if len(keys) > 1:
        legend(ax, keys.values(), keys)
    return labelled(ax, _PROGRESS[progress], _MEASURES.get(measure, measure.replace("_", " ")), "Learning")


def discriminator_curve(run: Run, *, ax: Axes | None = None) -> Axes:
    """Draw the discriminator's loss and accuracy, which falls to a half as the learner passes for the expert."""
    if "discriminator_accuracy" not in run.metrics:
        raise NothingToDraw(f"This run of {run.algorithm} has trained no discriminator.")
    ax = axes(ax)
    ax.set_prop_cycle(color=COLOURS)
    keys = {name: _line(ax, run, "env_steps", f"discriminator_{name}") for name in ("accuracy", "loss")}
    keys["accuracy of a guess"] = ax.axhline(0.5, color=MUTED, linestyle="--")
    legend(ax, keys.values(), keys)
    return labelled(ax, _PROGRESS["env_steps"], "accuracy, and loss in nats", "The discriminator")


def _line(ax: Axes, run: Run, x: str, y: str) -> object:
    rows = run.metrics[[x, y]].dropna().reset_index(drop=True)
    rows = rows.groupby(rows.index // max(1, len(rows) // _POINTS)).mean()
    if rows[x].max() >= 10_000:
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    return ax.plot(rows[x], rows[y], marker="o" if len(rows) < 15 else None)[0]


_MARKERS = "osD^v"


def leading_measure(summary: pd.DataFrame) -> tuple[str, str]:
    """Return the column that runs are compared by, and its name: the success rate if any run succeeds."""
    if "success" in summary and (summary["success"] > 0).any():
        return "success", "success rate"
    return ("score", "normalised score") if summary["score"].notna().any() else ("return", "return")


def scores(summary: pd.DataFrame, demos: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw a sweep's summary.csv for one file, by default the first, against the number of episodes if that varies."""
    demos = summary["demos"].iloc[0] if demos is None else demos
    rows = summary[summary["demos"] == demos]
    measure, label = leading_measure(rows)
    if (rows := rows.dropna(subset=measure)).empty:
        raise NothingToDraw("No run has a score or a return.")

    def errors(part: pd.DataFrame) -> np.ndarray:
        return np.array(
            [part[measure] - part[f"{measure}_low"], part[f"{measure}_high"] - part[measure]]
        ).clip(0)

    ax = axes(ax)
    if rows["episodes"].nunique() <= 1:
        ax.errorbar(
            rows[measure],
            label_rows(ax, rows["method"]),
            xerr=errors(rows),
            fmt="o",
            color=LEARNER,
            capsize=3,
        )
        return labelled(ax, label, "method", text(demos))
    keys = {}
    for number, (method, part) in enumerate(
        rows.sort_values("episodes", kind="stable").groupby("method", sort=False)
    ):
        style: dict[str, Any] = {
            "color": COLOURS[number % len(COLOURS)],
            "marker": _MARKERS[number % len(_MARKERS)],
        }
        keys[method] = ax.errorbar(
            part["episodes"].astype(int), part[measure], yerr=errors(part), capsize=3, **style
        )
    ax.set_xscale("log")
    ax.set_xticks(counts := sorted(set(rows["episodes"])), [f"{count:,}" for count in counts])
    ax.minorticks_off()
    legend(ax, keys.values(), keys)
    return labelled(ax, "demonstrated episodes", label, text(demos))
