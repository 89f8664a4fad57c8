"""A sweep's scores."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from irlkit.plots.style import COLOURS, LEARNER, NothingToDraw, axes, down_the_side, labelled, legend, text

_MARKERS = "osD^v"


def scores(summary: pd.DataFrame, demos: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Of summary.csv, for one file or by default the first: against the number of demonstrations, if that varies."""
    demos = summary["demos"].iloc[0] if demos is None else demos
    rows = summary[summary["demos"] == demos]
    measure, label = ("score", "normalised score") if rows["score"].notna().any() else ("return", "return")
    if (rows := rows.dropna(subset=measure)).empty:
        raise NothingToDraw("No run has a score or a return.")

    def reach(part: pd.DataFrame) -> np.ndarray:
        return np.array(
            [part[measure] - part[f"{measure}_low"], part[f"{measure}_high"] - part[measure]]
        ).clip(0)

    ax = axes(ax)
    if rows["episodes"].nunique() <= 1:
        ax.errorbar(
            rows[measure],
            down_the_side(ax, rows["method"]),
            xerr=reach(rows),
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
            part["episodes"].astype(int), part[measure], yerr=reach(part), capsize=3, **style
        )
    ax.set_xscale("log")
    ax.set_xticks(counts := sorted(set(rows["episodes"])), [f"{count:,}" for count in counts])
    ax.minorticks_off()
    legend(ax, keys.values(), keys)
    return labelled(ax, "demonstrated episodes", label, text(demos))
