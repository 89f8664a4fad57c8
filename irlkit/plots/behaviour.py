"""The learner's episodes beside the expert's."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from matplotlib.axes import Axes

from irlkit.data.demos import Demos
from irlkit.data.spaces import flatten, scalar_count
from irlkit.evaluation.candidates import PolicyLike
from irlkit.evaluation.context import EvalContext, open_context
from irlkit.evaluation.episodes import PlayedEpisodes
from irlkit.evaluation.judging import Judgement
from irlkit.evaluation.returns import Evaluation
from irlkit.plots.rewards import position_of
from irlkit.plots.style import EXPERT, LEARNER, MUTED, NothingToDraw, axes, label_rows, labelled, legend

_EPISODES, _MAX_STEPS, _MAX_ROWS, _MAX_NUMBERS = 6, 2000, 15, 400


def performance(evaluation: Evaluation, *, ax: Axes | None = None) -> Axes:
    """Draw a policy's success rate or else its returns, beside the expert's and the trivial policies'."""
    if evaluation.success_rate is None:
        measure, mean, interval = "return", evaluation.mean_return, evaluation.interval
        expert = None if evaluation.unlike_horizons else evaluation.expert_return
    else:
        measure, mean, interval = "success", evaluation.success_rate, evaluation.success_interval
        expert = evaluation.expert_measures.get("success")
    if not np.isfinite(mean):
        raise NothingToDraw("The returns are not finite numbers.")
    trivial = evaluation.baselines[measure].fillna(0)[::-1].to_dict()
    others = trivial if expert is None else {"expert": expert} | trivial
    ax = axes(ax)
    rows = label_rows(ax, ["this policy", *others])
    if measure == "return":
        returns = evaluation.episodes["return"]
        spread = np.random.default_rng(0).uniform(-0.2, 0.2, len(returns))
        ax.scatter(returns, spread, 10, LEARNER, alpha=0.3, linewidth=0, rasterized=True)
    else:
        ax.set_xlim(-0.04, 1.04)
    errors = np.abs(np.subtract(interval or (mean, mean), mean))[:, None]
    ax.errorbar(mean, 0, xerr=errors, fmt="o", color=LEARNER, capsize=5, markersize=8)
    ax.scatter(
        list(others.values()), rows[1:], 64, [EXPERT if name == "expert" else MUTED for name in others]
    )
    ax.grid(axis="y", color="#eeeeee")
    ax.set_axisbelow(True)
    quantity = "return" if measure == "return" else "success rate"
    return labelled(ax, f"{quantity}, with 95% interval", "", f"{len(evaluation.episodes):,} episodes")


def trajectories(
    subject: PolicyLike | Judgement,
    demos: Demos | None = None,
    x: int | str | None = None,
    y: int | str | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw the first 2,000 steps of a few episodes of a run or a `Judgement`, and of the expert.

    `x` and `y` are numbers of the observation, by name or position. `y` alone is drawn against time.
    """
    context = open_context(subject, demos)
    played = subject.reproduced if isinstance(subject, Judgement) else PlayedEpisodes(context).reproduced
    if context.test_demos is None or played is None or scalar_count(played.observation_space) > _MAX_NUMBERS:
        raise NothingToDraw(
            "This needs demonstrations that are not pictures, and somewhere to play the policy."
        )
    names, board = context.observation_names, _board_of(context)
    if board is not None:
        names, x, y = ["column", "row"], 0, 1
    elif y is None and isinstance(played.observation_space, Box) and len(names) == 2:
        x, y = 0, 1
    elif y is None:
        y = 0 if x is None else len(names) - 1
    ax, rng, keys = axes(ax), context.rng("trajectories"), {}
    sides = {"expert": (context.test_demos, EXPERT, "o-"), "learner": (played, LEARNER, "o--")}
    for side, (episodes, colour, style) in sides.items():
        space = episodes.observation_space
        for episode in episodes[:_EPISODES]:
            values = np.hstack(
                [each.reshape(len(each), -1) for each in flatten(space, episode.observations).values()]
            )[:_MAX_STEPS]
            if board is not None:  # Each path is moved a little, so that none hides another.
                values = board[values[:, 0] - getattr(space, "start", 0), ::-1] + rng.uniform(-0.25, 0.25, 2)
            across = np.arange(len(values)) if x is None else values[:, position_of(x, names)]
            up = values[:, position_of(y, names)]
            (keys[side],) = ax.plot(
                across, up, style, color=colour, alpha=0.75, lw=1.3, markevery=[0], ms=4, rasterized=True
            )
    if board is not None:
        ax.set_aspect("equal")
        ax.yaxis.set_inverted(True)
    legend(ax, keys.values(), keys)
    return labelled(
        ax, "step" if x is None else names[position_of(x, names)], names[position_of(y, names)], "Episodes"
    )


def feature_counts(judgement: Judgement, *, ax: Axes | None = None) -> Axes:
    """Draw the demonstrated and the reproduced feature counts. Of many, the largest are drawn."""
    if "feature counts" not in judgement.tables or not judgement.context.features:
        raise NothingToDraw("This judgement has no counts of a reward's features.")
    counts, ax = judgement.tables["feature counts"], axes(ax)
    counts = counts.iloc[np.sort(np.argsort(-counts.abs().max(axis=1).to_numpy(), kind="stable")[:_MAX_ROWS])]
    rows = label_rows(ax, counts.index)
    bars = [
        ax.barh(rows + shift, counts[side], 0.4, color=colour)
        for side, shift, colour in zip(counts, (-0.2, 0.2), (EXPERT, LEARNER), strict=True)
    ]
    legend(ax, bars, counts)
    return labelled(ax, "sum over an episode", "feature", "Feature counts")


def _board_of(context: EvalContext) -> np.ndarray | None:
    """Return the two coordinates of each state, if they have any."""
    positions = context.model.mdp.coordinates if context.model else None
    is_discrete = context.demos is not None and isinstance(context.demos.observation_space, Discrete)
    return positions if is_discrete and positions is not None and positions.shape[1] == 2 else None
