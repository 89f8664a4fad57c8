"""Where a model's states are drawn: on a board, along a line, or as the nodes of a graph."""

from dataclasses import dataclass
from typing import Any, Self

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from scipy import sparse

from irlkit.envs.mdp import TabularMDP
from irlkit.evaluation.checks.behaviour import extends_everywhere, reached_states
from irlkit.evaluation.context import EvalContext
from irlkit.plots.style import COLOURS, MUTED, NothingToDraw, axes, labelled, legend, scale_for, text

_HATCH: dict[str, Any] = {"facecolor": "#e6e6e6", "edgecolor": "#bbbbbb", "hatch": "///"}
_MAX_NAMES, _MAX_NODES, _MAX_TREE_NODES = 25, 300, 2000


@dataclass(frozen=True, eq=False)
class StateLayout:
    context: EvalContext
    mdp: TabularMDP
    points: np.ndarray
    """(S, 1), or (S, 2) as x and y, for the states that can be observed."""
    names: list[str]
    """Of the axes."""
    known: np.ndarray
    """A mask of the states where the data say what the reward is. The others are hatched."""
    is_board: bool = False
    """Whether the points are columns and rows, which count down from the top."""
    edges: np.ndarray | None = None
    """(E, 2): the pairs of states that are joined, if it is drawn as a graph."""

    @classmethod
    def of(cls, context: EvalContext) -> Self:
        if context.model is None or context.reward is None:
            raise NothingToDraw(
                "A map needs a reward over a model's states. For a continuous one, use reward_slice."
            )
        mdp, grid, count = context.model.mdp, context.model.index.grid, context.model.index.n_states
        names = context.observation_names
        known = (
            reached_states(context)
            if context.choices and not extends_everywhere(context)
            else np.ones(count, bool)
        )
        if grid is not None:
            if len(grid.bins) > 2:
                raise NothingToDraw("A map shows two axes at most. Use reward_slice.")
            return cls(context, mdp, grid.centres, names, known)
        moves = mdp.under(mdp.uniform_policy)[:count, :count]
        edges = np.column_stack(sparse.triu(moves + moves.T, 1).nonzero())
        if mdp.coordinates is not None and mdp.coordinates.shape[1] == 2:
            points = mdp.coordinates[:count]
            if (points % 1 == 0).all() and np.prod(np.ptp(points, axis=0) + 1) == count:
                return cls(context, mdp, points[:, ::-1], ["column", "row"], known, is_board=True)
            return cls(context, mdp, points, ["x", "y"], known, edges=edges)
        has_numbers = mdp.states is None or mdp.states.dtype.kind != "U"
        is_chain = has_numbers and np.count_nonzero(np.diff(edges) == 1) >= 0.95 * (count - 1)
        if not is_chain and (positions := _graph_positions(edges, count)) is not None:
            return cls(context, mdp, positions, ["", ""], known, edges=edges)
        numbers = mdp.states if has_numbers and mdp.states is not None else np.arange(count)
        return cls(context, mdp, numbers[:, None], names[:1], known)

    @property
    def is_line(self) -> bool:
        return self.points.shape[1] == 1

    def draw(self, ax: Axes | None, values: np.ndarray, title: str, quantity: str) -> Axes:
        """Draw values of shape (S,) or (S, A)."""
        ax, mdp = axes(ax), self.mdp
        if (
            values.ndim == 2
            and self.is_line
            and mdp.action_labels.ndim == 1
            and mdp.n_actions <= len(COLOURS)
        ):
            by_action = dict(
                zip(map(str, mdp.action_labels), np.where(mdp.available, values, np.nan).T, strict=True)
            )
            return self.finish(ax, title, quantity, self._trace(ax, by_action))
        if values.ndim == 2:
            values, quantity = (mdp.uniform_policy * values).sum(1), f"{quantity}, mean over actions"
        if self.is_line:
            return self.finish(ax, title, quantity, self._trace(ax, {quantity: values}))
        ax.figure.colorbar(self.paint(ax, values, **scale_for(self._masked(values))), ax=ax, label=quantity)
        return self.finish(ax, title, quantity, {})

    def paint(self, ax: Axes, values: np.ndarray, **scale: Any) -> ScalarMappable:
        """Colour each cell or node by its value."""
        if self.edges is not None:
            return self._paint_graph(ax, values, scale)
        (xs, column), (ys, row) = (np.unique(each, return_inverse=True) for each in self.points.T)
        picture = np.full((len(ys), len(xs)), np.nan)
        picture[row, column] = self._masked(values)
        ax.patch.set(**_HATCH)
        mesh = ax.pcolormesh(xs, ys, picture, shading="nearest", rasterized=True, **scale)
        if self.is_board:
            ax.set_aspect("equal")
            ax.yaxis.set_inverted(True)
            for axis in (ax.xaxis, ax.yaxis):
                axis.set_major_locator(MaxNLocator(integer=True))
        return mesh

    def finish(self, ax: Axes, title: str, quantity: str, keys: dict[str, Any]) -> Axes:
        if keys := keys | ({} if self.known.all() else {"never reached": Patch(**_HATCH)}):
            legend(ax, keys.values(), keys)
        return labelled(ax, self.names[0], (*self.names, quantity)[1], title)

    def _masked(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.known, values[: len(self.known)], np.nan)

    def _paint_graph(self, ax: Axes, values: np.ndarray, scale: dict[str, Any]) -> ScalarMappable:
        points, count = self.points, len(self.points)
        size, width = np.clip(4000 / count, 2, 220), np.clip(10 / np.sqrt(count), 0.1, 1)
        ax.add_collection(
            LineCollection(
                list(points[self.edges]), colors="#aaaaaa", linewidths=width, zorder=1, rasterized=True
            )
        )
        ax.scatter(
            points[~self.known, 0],
            points[~self.known, 1],
            s=size,
            linewidth=width / 2,
            rasterized=True,
            **_HATCH,
        )
        colours = values[:count][self.known]
        nodes = ax.scatter(
            points[self.known, 0],
            points[self.known, 1],
            s=size,
            c=colours,
            edgecolor=MUTED,
            linewidth=width / 2,
            rasterized=True,
            **scale,
        )
        for state in range(count) if count <= _MAX_NAMES else ():
            name = text(self.mdp.state_name(state))
            ax.annotate(name, points[state], (0, 9), textcoords="offset points", ha="center", fontsize=8)
        ax.margins(0.12 if count <= _MAX_NAMES else 0.03)
        if self.names[0]:
            ax.set_aspect("equal", "datalim")
        else:
            ax.set_axis_off()
        return nodes

    def _trace(self, ax: Axes, series: dict[str, np.ndarray]) -> dict[str, Any]:
        """Draw each series along the line, and return the keys of a legend."""
        x, labels = self.points[:, 0], self.mdp.states
        is_text = labels is not None and labels.dtype.kind == "U"
        if labels is not None and is_text and len(x) <= _MAX_NAMES:
            ax.set_xticks(x, [text(each) for each in labels], rotation=30, ha="right")
        order, style, size = np.argsort(x), *(("o", 5) if is_text else ("o-", 2))
        ax.set_prop_cycle(color=COLOURS)
        lines = {
            name: ax.plot(x[order], self._masked(values)[order], style, markersize=size, rasterized=True)[0]
            for name, values in series.items()
        }
        if not self.known.all():
            width = np.diff(x[order]).min()
            ax.bar(
                x[~self.known],
                1,
                width,
                transform=ax.get_xaxis_transform(),
                linewidth=0,
                zorder=0,
                rasterized=True,
                **_HATCH,
            )
        return lines if len(lines) > 1 else {}


def _graph_positions(edges: np.ndarray, count: int) -> np.ndarray | None:
    """Lay a tree out in levels and another sparse graph by its distances. None if it would be a tangle."""
    if not 0 < len(edges) <= 3 * count or count > _MAX_TREE_NODES:
        return None
    graph = nx.empty_graph(count)
    graph.add_edges_from(edges.tolist())
    if nx.is_tree(graph):
        positions = nx.bfs_layout(graph, nx.center(graph, usebounds=True)[0], align="horizontal")
        points = np.array([positions[state] for state in range(count)]) * [1, -1]
        for level in np.unique(points[:, 1]):  # Each level is spread over the whole width.
            (nodes,) = np.nonzero(points[:, 1] == level)
            points[nodes[points[nodes, 0].argsort()], 0] = (np.arange(len(nodes)) + 0.5) / len(nodes)
        return points
    if count > _MAX_NODES:
        return None
    distances = nx.floyd_warshall_numpy(graph)
    distances[np.isinf(distances)] = distances[np.isfinite(distances)].max() + 1
    positions = nx.kamada_kawai_layout(
        graph, {state: dict(enumerate(row)) for state, row in enumerate(distances)}
    )
    return np.array([positions[state] for state in range(count)])
