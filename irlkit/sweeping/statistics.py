"""Interquartile means, with stratified bootstrap intervals (Agarwal et al., 2021)."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.stats import trim_mean

ALL = "(all)"
_RESAMPLES = 2000


def interquartile_mean(strata: Sequence[np.ndarray]) -> tuple[float, float, float]:
    """The mean of the middle half of all the values, and its 95% interval.

    Each stratum is resampled by itself, so the interval is of the luck of the seeds and not of the choice of
    tasks. With one value in each there is none.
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

    That is of normalised scores only, since returns of different tasks do not compare.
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
    """A method that has no score on some file would gain by that, if it is a hard one. So it gets none over all."""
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
    for name, column in {"score": "normalised_score", "return": "mean_return"}.items():
        strata = (
            []
            if name == "return" and demos == ALL
            else [each.to_numpy(float) for _, each in runs.groupby("demos")[column]]
        )
        row |= dict(zip((name, f"{name}_low", f"{name}_high"), interquartile_mean(strata), strict=True))
    return row
