"""What the pictures share."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm

from irlkit.errors import IrlkitError

# Okabe and Ito's colours, which the colour-blind can tell apart.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#f0e442"]
LEARNER, EXPERT, MUTED = COLOURS[0], COLOURS[1], "#777777"

_LONGEST_LABEL = 32


class NothingToDraw(IrlkitError):
    """This kind of picture does not apply to this run."""


def axes(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(5.4, 4), layout="constrained")[1]
    return ax


def text(label: object) -> str:
    """Users' labels stay text: between dollar signs, matplotlib would read maths."""
    words = " ".join(str(label).split())
    return (words if len(words) <= _LONGEST_LABEL else words[: _LONGEST_LABEL - 1] + "…").replace("$", r"\$")


def scale_for(values: np.ndarray) -> dict[str, Any]:
    """Blue above zero and red below, equally far each way. Values of one sign get a plain scale."""
    known = values[np.isfinite(values)]
    if len(known) and known.min() <= 0 <= known.max() and known.any():
        return {"cmap": "RdBu", "norm": CenteredNorm(0, np.abs(known).max())}
    return {"cmap": "cividis"}


def labelled(ax: Axes, x: object, y: object, title: str) -> Axes:
    ax.set(xlabel=text(x), ylabel=text(y), title=title)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def legend(ax: Axes, handles: Iterable[Any], names: Iterable[object]) -> None:
    """Below the axes, where it hides nothing."""
    labels = list(map(text, names))
    ax.legend(
        list(handles),
        labels,
        loc="upper center",
        bbox_to_anchor=(0.5, -0.16),
        ncols=3 if sum(map(len, labels)) < 12 * len(labels) else 2,
        frameon=False,
    )


def down_the_side(ax: Axes, names: Iterable[object]) -> np.ndarray:
    """A row for each name, from the top. Returns their positions."""
    labels = list(map(text, names))
    ax.set_yticks(np.arange(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    return np.arange(len(labels))
