"""A reward's weights, what it depends on, a slice through it, and its distance from others."""

from typing import Any

import numpy as np
import pandas as pd
from gymnasium.spaces import Box
from matplotlib.axes import Axes
from scipy.spatial import KDTree

from irlkit.data.demos import Demos
from irlkit.data.spaces import take
from irlkit.errors import unknown
from irlkit.evaluation.candidates import RewardLike
from irlkit.evaluation.context import open_context
from irlkit.evaluation.judging import Judgement
from irlkit.plots.style import (
    LEARNER,
    MUTED,
    NothingToDraw,
    axes,
    label_rows,
    labelled,
    legend,
    scale_for,
    text,
)
from irlkit.runs.display import has_weights, largest_weights
from irlkit.runs.run import Run

_MOST_ROWS = 15
_CELLS, _POINTS, _NEIGHBOURS = 60, 1500, 5
_MOST_AXES = 400


def weights(run: Run, *, ax: Axes | None = None) -> Axes:
    """Draw the weights, with 95% intervals where the data identify them. Of many, the largest are drawn."""
    if not has_weights(run):
        raise NothingToDraw(f"This run of {run.algorithm} has no weights.")
    ax, table, count = axes(ax), largest_weights(run, _MOST_ROWS), len(run.summary())
    rows = label_rows(ax, table.index)
    has_interval = table["low"].notna().to_numpy() if "low" in table else np.zeros(len(table), bool)
    ax.axvline(0, color=MUTED, linewidth=0.8)
    keys: dict[str, Any] = {}
    if has_interval.any():
        known = table[has_interval]
        errors = known["high"] - known["weight"]
        keys["with 95% interval"] = ax.errorbar(
            known["weight"], rows[has_interval], xerr=errors, fmt="o", color=LEARNER, capsize=3
        )
    if not has_interval.all():
        keys["no interval can be given"] = ax.scatter(
            table["weight"][~has_interval], rows[~has_interval], facecolor="white", edgecolor=LEARNER
        )
    legend(ax, keys.values(), keys)
    return labelled(
        ax,
        "weight",
        "feature",
        "Weights" if len(table) == count else f"The {len(table)} largest of {count:,} weights",
    )


def inputs(judgement: Judgement, *, ax: Axes | None = None) -> Axes:
    """Draw how much of the reward's variation is owed to each input."""
    if "inputs" not in judgement.tables:
        raise NothingToDraw("This judgement does not say which inputs matter.")
    ax, shares = axes(ax), judgement.tables["inputs"]["share"][:_MOST_ROWS]
    ax.barh(label_rows(ax, shares.index), shares, color=LEARNER)
    return labelled(ax, "share of the variation", "input", "What the reward depends on")


def reward_slice(
    subject: RewardLike | Judgement,
    demos: Demos | None = None,
    x: int | str = 0,
    y: int | str = 1,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw the reward over two numbers of the observation, given by name or position, under the demonstrations.

    At each point, everything else is as in the nearest demonstrated steps.
    """
    context = open_context(subject, demos)
    space = context.demos and context.demos.observation_space
    if not (
        context.reward and context.demos and isinstance(space, Box) and 2 <= space.low.size <= _MOST_AXES
    ):
        raise NothingToDraw(
            "A slice needs a reward, and demonstrations whose observation is a vector of numbers."
        )
    if "a" in context.reward.reads and not context.demos.has_actions:
        raise NothingToDraw("This reward reads actions, and the demonstrations have none.")
    names = context.observation_names
    pair = [position_of(each, names) for each in (x, y)]
    steps = context.demos.transitions()
    batch = steps[np.sort(context.rng("slice").permutation(len(steps))[:_POINTS])].batch()
    obs, next_obs = (each[""].reshape(len(batch), -1) for each in (batch.obs, batch.next_obs))
    points = obs[:, pair].astype(float)
    span = np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    low = np.maximum(points.min(0) - span / 5, np.minimum(space.low.ravel()[pair], points.min(0)))
    high = np.minimum(points.max(0) + span / 5, np.maximum(space.high.ravel()[pair], points.max(0)))
    xs, ys = np.linspace(low, high, _CELLS).T
    cells = np.stack(np.meshgrid(xs, ys), -1).reshape(-1, 2)
    nearest = (
        KDTree(points / span).query(cells / span, min(_NEIGHBOURS, len(points)))[1].reshape(len(cells), -1)
    )
    rewards = []
    for rows in nearest.T:
        shift = np.zeros(obs[rows].shape)
        shift[:, pair] = cells - points[rows]
        before, after = (
            {"": (each[rows] + shift).astype(space.dtype).reshape(-1, *space.shape)}
            for each in (obs, next_obs)
        )
        rewards.append(context.reward.evaluate(before, take(batch.actions, rows), after))
    values, ax = np.mean(rewards, 0), axes(ax)
    mesh = ax.pcolormesh(xs, ys, values.reshape(_CELLS, _CELLS), rasterized=True, **scale_for(values))
    ax.figure.colorbar(mesh, ax=ax, label="reward")
    dots = ax.scatter(
        points[:, 0], points[:, 1], s=9, color="black", edgecolor="white", linewidth=0.4, rasterized=True
    )
    legend(ax, [dots], ["demonstrated"])
    return labelled(
        ax, names[pair[0]], names[pair[1]], "Reward" if len(names) == 2 else "A slice of the reward"
    )


def distance_matrix(distances: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw the table that `irlkit.reward_distances` gives."""
    names = pd.Index(dict.fromkeys([*distances["first"], *distances["second"]]))
    matrix, ax = np.zeros((len(names), len(names))), axes(ax)
    first, second = (names.get_indexer(distances[side]) for side in ("first", "second"))
    matrix[first, second] = matrix[second, first] = distances["distance"]
    picture = ax.imshow(matrix, cmap="cividis", vmin=0, vmax=1)
    for (row, column), value in np.ndenumerate(matrix) if len(names) <= 10 else ():
        label, colour = "none" if np.isnan(value) else f"{value:.2f}", "white" if value < 0.55 else "black"
        ax.text(column, row, label, ha="center", va="center", color=colour)
    ax.set_xticks(label_rows(ax, names), [text(name) for name in names], rotation=30, ha="right")
    ax.figure.colorbar(picture, ax=ax, label="0 the same, 0.71 unrelated, 1 opposite")
    return labelled(ax, "reward", "reward", f"{distances['metric'].iloc[0].upper()} distance")


def position_of(column: int | str, names: list[str]) -> int:
    if column in names:
        return names.index(str(column))
    if isinstance(column, str) or not 0 <= column < len(names):
        raise unknown("observation column", column, names)
    return column
