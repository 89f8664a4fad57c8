"""The latent type of each episode, or of each step."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch

from irlkit.data.demos import Demos
from irlkit.plots.style import COLOURS, NothingToDraw, axes, labelled, legend
from irlkit.runs.mixed import MixedPolicy
from irlkit.runs.run import Run

_MOST_ROWS, _MOST_COLUMNS, _MOST_SWITCHING_ROWS = 1000, 2000, 60


def types(run: Run, demos: Demos | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw each episode's probability of each type or, if types switch, a row for each episode coloured by its type.

    Of many episodes, an even sample is drawn. `demos` are by default those that the run was fitted to.
    """
    if not isinstance(run.policy, MixedPolicy):
        raise NothingToDraw("This run has one reward. Fit maxent with --types.")
    fitted, ax = run.types, axes(ax)
    colours = np.resize(to_rgba_array(COLOURS), (len(fitted), 4))
    names = [f"type {number} ({share:.0%})" for number, share in fitted.shares.items()]
    legend(ax, [Patch(color=colour) for colour in colours], names)
    if fitted.switches is None:
        posterior = fitted.posterior(demos).to_numpy()
        posterior = posterior[np.lexsort([posterior @ np.arange(len(fitted)), posterior.argmax(1)])]
        places = np.linspace(0, len(posterior), min(len(posterior), _MOST_ROWS) + 1).astype(int)
        ax.stackplot(places, posterior[places.clip(max=len(posterior) - 1)].T, colors=colours, step="post")
        ax.margins(0)
        return labelled(ax, "episodes, sorted by type", "probability", "The type of each episode")
    steps = fitted.posterior(demos, steps=True)
    episode = steps.index.get_level_values("episode").factorize()[0]
    time = steps.index.get_level_values("step")
    down, across = 1 + episode.max() // _MOST_SWITCHING_ROWS, 1 + time.max() // _MOST_COLUMNS
    picture, kept = np.zeros((1 + episode.max() // down, 1 + time.max() // across, 4)), episode % down == 0
    picture[episode[kept] // down, time[kept] // across] = (steps.to_numpy()[kept] @ colours).clip(0, 1)
    ax.imshow(
        picture, aspect="auto", interpolation="nearest", extent=(0, time.max() + 1, len(picture) * down, 0)
    )
    return labelled(ax, "step", "episode", "The type at each step")
