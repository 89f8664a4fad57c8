"""A reward, its values and its policy over a model's states."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from irlkit.data.demos import Demos
from irlkit.envs.task import EnvLike
from irlkit.evaluation.candidates import RewardLike
from irlkit.evaluation.context import EvalContext, open_context
from irlkit.evaluation.judging import Judgement
from irlkit.plots.layout import StateLayout
from irlkit.plots.style import COLOURS, MUTED, NothingToDraw, axes
from irlkit.tabular.planning import Plan, policy_iteration
from irlkit.tabular.policy import TabularPolicy

Subject = RewardLike | Judgement

_MAX_ARROWS = 1024


def reward_map(
    subject: Subject,
    demos: Demos | None = None,
    *,
    env: EnvLike | None = None,
    mdp: object = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the reward of a run or a `Judgement`, or a reward or array with `env` or `mdp`.

    "true" is the environment's own. A model that is no board and no chain is drawn as a graph, at its `coordinates`
    if it has any.
    """
    context = open_context(subject, demos, env, mdp)
    layout = StateLayout.of(context)
    assert context.reward
    return layout.draw(ax, context.table_of(context.reward), "Reward", "reward")


def value_map(
    subject: Subject,
    demos: Demos | None = None,
    *,
    env: EnvLike | None = None,
    mdp: object = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw what each state is worth to an agent that acts on the reward."""
    context = open_context(subject, demos, env, mdp)
    return StateLayout.of(context).draw(ax, _plan(context).values, "Value", "value")


def policy_map(
    subject: Subject,
    demos: Demos | None = None,
    *,
    env: EnvLike | None = None,
    mdp: object = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the likeliest action in each state: as an arrow on a board or a graph, or its probability on a line."""
    context = open_context(subject, demos, env, mdp)
    layout, policy = StateLayout.of(context), context.policy
    model = layout.mdp
    if isinstance(policy, TabularPolicy) and policy.probabilities.shape == model.available.shape:
        probabilities = policy.probabilities
    else:
        probabilities = _plan(context).policy
    best = probabilities.argmax(1)
    if (layout.is_board or layout.edges is not None) and len(layout.points) <= _MAX_ARROWS:
        ax = axes(ax)
        layout.paint(ax, np.zeros(len(best)), cmap=ListedColormap(["white"]))
        _arrows(ax, layout, best)
        return layout.finish(ax, "Policy", "", {})
    if model.action_labels.ndim > 1 or model.n_actions > len(COLOURS):
        raise NothingToDraw(f"A policy map shows at most {len(COLOURS)} actions, the same in every state.")
    if layout.is_line:
        return layout.draw(
            ax, np.where(model.is_terminal[:, None], np.nan, probabilities), "Policy", "probability"
        )
    ax = axes(ax)
    actions = np.where(model.is_terminal, np.nan, best)
    layout.paint(ax, actions, cmap=ListedColormap(COLOURS), vmin=-0.5, vmax=len(COLOURS) - 0.5)
    keys = {
        f"action {label}": Patch(color=colour)
        for label, colour in zip(model.action_labels, COLOURS, strict=False)
    }
    return layout.finish(ax, "Policy", "", keys)


def _plan(context: EvalContext) -> Plan:
    assert context.model
    assert context.reward
    if context.is_routing:
        raise NothingToDraw("The values and the policy of routes differ with each destination.")
    soft = bool(context.policy and context.policy.is_soft)
    return policy_iteration(context.model.mdp, context.table_of(context.reward), context.discount, soft=soft)


def _arrows(ax: Axes, layout: StateLayout, best: np.ndarray) -> None:
    """On a graph, an arrow points to where the action leads. On a board, it points the way that it usually moves."""
    mdp, count = layout.mdp, len(layout.points)
    points = np.vstack([layout.points, np.zeros((mdp.n_states - count, 2))])
    moves = mdp.expected_next(points) - points[:, None]
    if layout.is_board:
        headings = np.median(moves[~mdp.is_terminal], 0)
        lengths = np.linalg.norm(headings, axis=1, keepdims=True)
        arrows = np.where(lengths > 0.1 * lengths.max(), headings / (lengths + 1e-12), 0)[best]
    else:
        arrows = moves[np.arange(len(best)), best]
    is_end = (mdp.is_terminal | mdp.is_absorbing)[:count]
    moving, pivot = layout.known & ~is_end, "middle" if layout.is_board else "tail"
    style = {"angles": "xy", "scale_units": "xy", "scale": 1.6, "color": COLOURS[0], "zorder": 3}
    ax.quiver(*layout.points[moving].T, *arrows[:count][moving].T, pivot=pivot, **style)  # type: ignore[arg-type]
    ax.scatter(*layout.points[layout.known & is_end].T, marker="s", color=MUTED)
