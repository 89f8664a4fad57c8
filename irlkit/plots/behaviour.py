"""The expert's episodes beside the learner's."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from matplotlib.axes import Axes

from irlkit.data.demos import Demos
from irlkit.data.spaces import flatten, scalar_count
from irlkit.evaluation.context import EvalContext, open_context
from irlkit.evaluation.judging import Checks, Judgement
from irlkit.plots.rewards import position_of
from irlkit.plots.style import EXPERT, LEARNER, NothingToDraw, axes, down_the_side, labelled, legend

_EPISODES, _MOST_ROWS, _MOST_NUMBERS = 6, 15, 400


def trajectories(
    subject: Any,
    demos: Demos | None = None,
    x: int | str | None = None,
    y: int | str | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Of a run or a `Judgement`: two numbers of the observation, by name or position, or `y` alone against time."""
    context = open_context(subject, demos)
    played = subject.reproduced if isinstance(subject, Judgement) else Checks(context, None).reproduced
    if context.demos is None or played is None or scalar_count(played.observation_space) > _MOST_NUMBERS:
        raise NothingToDraw(
            "This needs demonstrations that are not pictures, and somewhere to play the policy."
        )
    names, board = context.observation_names, _board_of(context)
    if board is not None:
        names, x, y = ["column", "row"], 0, 1
    elif y is None:
        x, y = (
            (0, 1)
            if isinstance(played.observation_space, Box) and len(names) == 2
            else (x, len(names) - 1 if x is not None else 0)
        )
    ax, rng, keys = axes(ax), context.rng("trajectories"), {}
    sides = {
        "expert": (context.test_demos or context.demos, EXPERT, "-"),
        "learner": (played, LEARNER, "--"),
    }
    for side, (episodes, colour, dashes) in sides.items():
        for episode in episodes[:_EPISODES]:
            values = np.hstack(
                [
                    each.reshape(len(each), -1)
                    for each in flatten(episodes.observation_space, episode.observations).values()
                ]
            )
            if board is not None:  # Each path is moved a little, so that none hides another.
                values = board[
                    values[:, 0] - getattr(episodes.observation_space, "start", 0), ::-1
                ] + rng.uniform(-0.25, 0.25, 2)
            across = np.arange(len(values)) if x is None else values[:, position_of(x, names)]
            up = values[:, position_of(y, names)]
            (keys[side],) = ax.plot(
                across,
                up,
                dashes,
                color=colour,
                alpha=0.75,
                linewidth=1.3,
                marker="o",
                markevery=[0],
                markersize=4,
            )
    if board is not None:
        ax.set_aspect("equal")
        ax.yaxis.set_inverted(True)
    legend(ax, keys.values(), keys)
    return labelled(
        ax, "step" if x is None else names[position_of(x, names)], names[position_of(y, names)], "Episodes"
    )


def feature_counts(judgement: Judgement, *, ax: Axes | None = None) -> Axes:
    """Demonstrated against reproduced. Of many, the largest."""
    if "feature counts" not in judgement.tables or not judgement.context.features:
        raise NothingToDraw("This judgement has no counts of a reward's features.")
    counts, ax = judgement.tables["feature counts"], axes(ax)
    counts = counts.iloc[
        np.sort(np.argsort(-counts.abs().max(axis=1).to_numpy(), kind="stable")[:_MOST_ROWS])
    ]
    rows = down_the_side(ax, counts.index)
    bars = [
        ax.barh(rows + shift, counts[side], 0.4, color=colour)
        for side, shift, colour in zip(counts, (-0.2, 0.2), (EXPERT, LEARNER), strict=True)
    ]
    legend(ax, bars, counts)
    return labelled(ax, "sum over an episode", "feature", "Feature counts")


def _board_of(context: EvalContext) -> np.ndarray | None:
    """The row and column of each state, where they have any."""
    positions = context.model and context.model.mdp.coordinates
    is_discrete = context.demos is not None and isinstance(context.demos.observation_space, Discrete)
    return (
        positions if is_discrete and isinstance(positions, np.ndarray) and positions.shape[1] == 2 else None
    )
