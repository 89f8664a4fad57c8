"""What the pictures share."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.text import Text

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
    """Shorten a user's label, and escape its dollar signs, between which matplotlib would read maths."""
    words = " ".join(str(label).split())
    return (words if len(words) <= _LONGEST_LABEL else words[: _LONGEST_LABEL - 1] + "…").replace("$", r"\$")


def scale_for(values: np.ndarray) -> dict[str, Any]:
    """Choose colours: blue above zero and red below, equally far each way, or a plain scale for one sign."""
    known = values[np.isfinite(values)]
    if len(known) and known.min() <= 0 <= known.max() and known.any():
        return {"cmap": "RdBu", "norm": CenteredNorm(0, np.abs(known).max())}
    return {"cmap": "cividis"}


def labelled(ax: Axes, x: object, y: object, title: str) -> Axes:
    ax.set(xlabel=text(x), ylabel=text(y), title=title)
    ax.spines[["top", "right"]].set_visible(False)
    for label in ax.findobj(Text):
        if fallbacks := sorted(set(filter(None, map(_font_with, label.get_text())))):
            label.set_fontfamily([*label.get_fontfamily(), *fallbacks])
    return ax


@cache
def _font_with(character: str) -> str | None:
    """Name an installed font that has a character which the default font lacks."""

    def has_it(path: str) -> bool:
        return bool(font_manager.get_font(path).get_char_index(ord(character)))

    if character.isspace() or has_it(font_manager.findfont(font_manager.FontProperties())):
        return None
    plain = (
        font for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400)
    )
    fonts = sorted(plain, key=lambda font: ("Sans" not in font.name, font.name))
    return next((font.name for font in fonts if "Last Resort" not in font.name and has_it(font.fname)), None)


def legend(ax: Axes, handles: Iterable[Any], names: Iterable[object]) -> None:
    """Put a legend below the axes, where it hides nothing."""
    labels = list(map(text, names))
    ax.legend(
        list(handles),
        labels,
        loc="upper center",
        bbox_to_anchor=(0.5, -0.16),
        ncols=3 if sum(map(len, labels)) < 12 * len(labels) else 2,
        frameon=False,
    )


def label_rows(ax: Axes, names: Iterable[object]) -> np.ndarray:
    """Label a row for each name, from the top, and return their positions."""
    labels = list(map(text, names))
    ax.set_yticks(np.arange(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    return np.arange(len(labels))
