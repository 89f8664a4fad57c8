"""The pictures of a page, as data that it can hold."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from matplotlib.figure import Figure

from irlkit import plots
from irlkit.errors import IrlkitError
from irlkit.evaluation.candidates import env_table
from irlkit.evaluation.judging import Judgement
from irlkit.evaluation.replay import record_gif
from irlkit.plots.style import NothingToDraw
from irlkit.rollout import episode_seeds


@dataclass(frozen=True)
class Picture:
    source: str
    caption: str


def drawn(draw: Callable[..., Any], caption: str, title: str | None = None) -> Iterator[Picture]:
    """Nothing, where the picture does not apply."""
    figure = Figure(figsize=(4.55, 3.675), layout="constrained")
    with warnings.catch_warnings(), io.BytesIO() as file:
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # The page's own text has the label too.
        try:
            ax = draw(ax=figure.subplots())
        except NothingToDraw:
            return
        ax.set_title(title or ax.get_title())
        figure.savefig(file, format="png", dpi=150, metadata={"Software": None})
        yield Picture(_as_data(file.getvalue(), "png"), caption)


def pictures_of(judgement: Judgement) -> Iterator[Picture]:
    context, run = judgement.context, judgement.context.run
    assert run
    maps = list(
        drawn(
            partial(plots.reward_map, judgement),
            "The reward. Its level and scale mean little.",
            "Recovered reward",
        )
    )
    yield from maps
    if maps and context.task and "STARC distance" in judgement.checks.index and env_table(context.task):
        truth = partial(plots.reward_map, "true", env=context.task)
        yield from drawn(
            truth,
            "The environment's own, which the fit never saw. Rewards can differ and still lead to the same choices.",
            "True reward",
        )
    if maps:
        yield from drawn(
            partial(plots.value_map, judgement),
            "What each state is worth to an agent that acts on the reward.",
        )
        yield from drawn(partial(plots.policy_map, judgement), "What that agent does.")
    ranked = judgement.tables["inputs"].index if "inputs" in judgement.tables else []
    names = [name for name in ranked if name in context.observation_names]
    pair: Any = sorted(names[:2], key=context.observation_names.index) if len(names) > 1 else ()
    if not maps and context.reward:
        yield from drawn(
            partial(plots.reward_slice, judgement, None, *pair),
            "The reward over the two inputs that matter most, under the demonstrations.",
        )
    yield from drawn(partial(plots.weights, run), "The weight of each feature.")
    yield from drawn(
        partial(plots.inputs, judgement),
        "How much the reward changes when each input is shuffled among the steps.",
    )
    yield from drawn(
        partial(plots.trajectories, judgement, None, *pair),
        "The expert's and the learner's. A dot marks each start.",
    )
    yield from drawn(
        partial(plots.feature_counts, judgement), "What the expert collects, and what the learner does."
    )
    yield from drawn(partial(plots.learning_curve, run), "How the fit went.")
    if "env_steps" in run.metrics and "return" in run.metrics:
        yield from drawn(
            partial(plots.learning_curve, run, "distance"),
            "The measure by which the policy was chosen, with no true reward.",
            "Trials",
        )
    yield from drawn(
        partial(plots.discriminator_curve, run),
        "It is no independent evidence: the learner was trained to fool it.",
    )


def animation_of(judgement: Judgement) -> Picture | str | None:
    """Or why there is none, where the task claims to render."""
    context = judgement.context
    if context.policy is None or context.task is None:
        return None
    with context.task.make() as env:
        if "rgb_array" not in env.metadata.get("render_modes", ()) or (
            context.task.instance and env.render_mode != "rgb_array"
        ):
            return None
    with TemporaryDirectory() as folder:
        try:
            record_gif(
                context.task,
                context.policy,
                next(episode_seeds(context.seed, "evaluate")),
                True,
                path := Path(folder, "episode.gif"),
            )
        except IrlkitError as error:
            return f"There is no animation. {error}"
        return Picture(_as_data(path.read_bytes(), "gif"), "One episode of the policy.")


def _as_data(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
