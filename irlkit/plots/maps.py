"""A reward, its values and its policy over a model's states. Those never reached are hatched."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from irlkit.data.demos import Demos
from irlkit.envs.task import EnvLike
from irlkit.evaluation.checks.reproduction import reached_states
from irlkit.evaluation.context import EvalContext, open_context
from irlkit.plots.style import COLOURS, MUTED, NothingToDraw, axes, labelled, legend, scale_for, text
from irlkit.tabular.planning import Plan, policy_iteration
from irlkit.tabular.policy import TabularPolicy
from irlkit.tabular.reward import reward_table

_HATCH: dict[str, Any] = {"facecolor": "#e6e6e6", "edgecolor": "#bbbbbb", "hatch": "///"}
_MOST_ARROWS, _MOST_NAMES = 1024, 25
_UNREACHED = "never reached"


@dataclass(frozen=True, eq=False)
class StateLayout:
    """Where each observable state lies: on a plane, or else along a line."""

    context: EvalContext
    points: np.ndarray
    """(S, 1), or (S, 2) as x and y."""
    names: list[str]
    reached: np.ndarray
    has_rows: bool = False
    """Whether y counts down from the top."""

    @classmethod
    def of(cls, subject: Any, demos: Demos | None, env: EnvLike | None) -> "StateLayout":
        context = open_context(subject, demos, env)
        if context.model is None or context.reward is None or context.is_routing:
            raise NothingToDraw(
                "A map needs a reward over a model's states. For a continuous one, use reward_slice."
            )
        mdp, index, count = context.model.mdp, context.model.index, context.model.index.n_states
        reached = reached_states(context) if context.choices else np.ones(count, bool)
        names = context.observation_names
        if index.grid is not None:
            if len(index.grid.bins) > 2:
                raise NothingToDraw("A map shows two axes at most. Use reward_slice.")
            return cls(context, index.grid.centres, names, reached)
        if mdp.coordinates is not None and mdp.coordinates.shape[1] == 2:
            points = mdp.coordinates[:count]
            is_board = (points % 1 == 0).all() and np.prod(np.ptp(points, axis=0) + 1) == count
            if is_board:
                return cls(context, points[:, ::-1], ["column", "row"], reached, has_rows=True)
        numbers = mdp.states if mdp.states is not None and mdp.states.dtype.kind != "U" else np.arange(count)
        return cls(context, numbers[:, None], names[:1], reached)

    @property
    def table(self) -> np.ndarray:
        context = self.context
        assert context.model
        assert context.reward
        return reward_table(context.reward, context.model.mdp, context.model.index, context.discount)

    @property
    def plan(self) -> Plan:
        assert self.context.model
        soft = bool(self.context.policy and self.context.policy.is_soft)
        return policy_iteration(self.context.model.mdp, self.table, self.context.discount, soft=soft)

    def shown(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.reached, values[: len(self.reached)], np.nan)

    def paint(self, ax: Axes, values: np.ndarray, **scale: Any) -> Any:
        (xs, column), (ys, row) = (np.unique(each, return_inverse=True) for each in self.points.T)
        picture = np.full((len(ys), len(xs)), np.nan)
        picture[row, column] = self.shown(values)
        ax.patch.set(**_HATCH)
        mesh = ax.pcolormesh(xs, ys, picture, shading="nearest", rasterized=True, **scale)
        if self.has_rows:
            ax.set_aspect("equal")
            ax.yaxis.set_inverted(True)
            for axis in (ax.xaxis, ax.yaxis):
                axis.set_major_locator(MaxNLocator(integer=True))
        return mesh

    def trace(self, ax: Axes, series: dict[str, np.ndarray]) -> dict[str, Any]:
        """Returns the lines by name."""
        assert self.context.model
        x, labels = self.points[:, 0], self.context.model.mdp.states
        is_text = labels is not None and labels.dtype.kind == "U"
        if is_text and len(x) <= _MOST_NAMES:
            ax.set_xticks(x, [text(each) for each in labels], rotation=30, ha="right")  # type: ignore[union-attr]
        order, dots = np.argsort(x), "o" if is_text else "o-"
        ax.set_prop_cycle(color=COLOURS)
        lines = {
            name: ax.plot(x[order], self.shown(values)[order], dots, markersize=5 if is_text else 2)[0]
            for name, values in series.items()
        }
        if not self.reached.all():
            width = np.diff(x[order]).min()
            ax.bar(
                x[~self.reached],
                1,
                width,
                transform=ax.get_xaxis_transform(),
                linewidth=0,
                zorder=0,
                **_HATCH,
            )
        return lines if len(lines) > 1 else {}

    def finish(self, ax: Axes, title: str, quantity: str, entries: dict[str, Any]) -> Axes:
        entries = entries | ({} if self.reached.all() else {_UNREACHED: Patch(**_HATCH)})
        if entries:
            legend(ax, entries.values(), entries)
        return labelled(ax, self.names[0], (*self.names, quantity)[1], title)

    def draw(self, ax: Axes | None, values: np.ndarray, title: str, quantity: str) -> Axes:
        """`values` is (S,) or (S, A)."""
        assert self.context.model
        ax, mdp = axes(ax), self.context.model.mdp
        if (
            values.ndim == 2
            and self.points.shape[1] == 1
            and mdp.action_labels.ndim == 1
            and mdp.n_actions <= len(COLOURS)
        ):
            series = {
                str(label): np.where(mdp.available[:, a], values[:, a], np.nan)
                for a, label in enumerate(mdp.action_labels)
            }
            return self.finish(ax, title, quantity, self.trace(ax, series))
        if values.ndim == 2:
            values, quantity = (mdp.uniform_policy * values).sum(1), f"{quantity}, mean over actions"
        if self.points.shape[1] == 1:
            return self.finish(ax, title, quantity, self.trace(ax, {quantity: values}))
        ax.figure.colorbar(self.paint(ax, values, **scale_for(self.shown(values))), ax=ax, label=quantity)
        return self.finish(ax, title, quantity, {})


def reward_map(
    subject: Any, demos: Demos | None = None, *, env: EnvLike | None = None, ax: Axes | None = None
) -> Axes:
    """Of a run, a `Judgement`, or a reward or array with `env`. "true" is the environment's own."""
    layout = StateLayout.of(subject, demos, env)
    return layout.draw(ax, layout.table, "Reward", "reward")


def value_map(
    subject: Any, demos: Demos | None = None, *, env: EnvLike | None = None, ax: Axes | None = None
) -> Axes:
    """What each state is worth to an agent that acts on the reward."""
    layout = StateLayout.of(subject, demos, env)
    return layout.draw(ax, layout.plan.values, "Value", "value")


def policy_map(
    subject: Any, demos: Demos | None = None, *, env: EnvLike | None = None, ax: Axes | None = None
) -> Axes:
    """The likeliest action in each state: on a small board as an arrow, and along a line with its probability."""
    layout = StateLayout.of(subject, demos, env)
    assert layout.context.model
    mdp, policy = layout.context.model.mdp, layout.context.policy
    is_own = isinstance(policy, TabularPolicy) and policy.probabilities.shape == mdp.available.shape
    probabilities = policy.probabilities if is_own else layout.plan.policy  # type: ignore[union-attr]
    best = probabilities.argmax(1)
    if mdp.action_labels.ndim > 1 or mdp.n_actions > len(COLOURS):
        raise NothingToDraw(f"A policy map shows at most {len(COLOURS)} actions, the same in every state.")
    if layout.points.shape[1] == 1:
        return layout.draw(
            ax, np.where(mdp.is_terminal[:, None], np.nan, probabilities), "Policy", "probability"
        )
    ax = axes(ax)
    if layout.has_rows and len(layout.points) <= _MOST_ARROWS:
        layout.paint(ax, np.zeros(len(best)), cmap=ListedColormap(["white"]))
        _arrows(ax, layout, best)
        return layout.finish(ax, "Policy", "", {})
    actions = np.where(mdp.is_terminal, np.nan, best)
    layout.paint(ax, actions, cmap=ListedColormap(COLOURS), vmin=-0.5, vmax=len(COLOURS) - 0.5)
    keys = {
        f"action {label}": Patch(color=colour)
        for label, colour in zip(mdp.action_labels, COLOURS, strict=False)
    }
    return layout.finish(ax, "Policy", "", keys)


def _arrows(ax: Axes, layout: StateLayout, best: np.ndarray) -> None:
    """Each points the way that its action moves on average, over the whole board."""
    assert layout.context.model
    mdp, count = layout.context.model.mdp, len(layout.points)
    points = np.vstack([layout.points, np.zeros((mdp.n_states - count, 2))])
    moves = (mdp.expected_next(points) - points[:, None])[~mdp.is_terminal]
    headings = np.median(moves, 0)
    lengths = np.linalg.norm(headings, axis=1, keepdims=True)
    headings = np.where(lengths > 0.1 * lengths.max(), headings / (lengths + 1e-12), 0)
    is_held = mdp.is_terminal | mdp.is_absorbing
    moving, ends = layout.reached & ~is_held[:count], layout.reached & is_held[:count]
    style: dict[str, Any] = {
        "angles": "xy",
        "scale_units": "xy",
        "scale": 1.6,
        "pivot": "middle",
        "color": COLOURS[0],
    }
    ax.quiver(*layout.points[moving].T, *headings[best[:count][moving]].T, **style)
    ax.scatter(*layout.points[ends].T, marker="s", color=MUTED)
