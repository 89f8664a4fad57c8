"""The pictures of a page, as data that it can hold."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from irlkit import plots
from irlkit.errors import IrlkitError
from irlkit.evaluation.animation import record_gif
from irlkit.evaluation.candidates import env_table
from irlkit.evaluation.judging import Judgement
from irlkit.plots.style import NothingToDraw
from irlkit.rollout import episode_seeds
from irlkit.runs.display import has_weights
from irlkit.runs.mixed import MixedReward

_FEW_WEIGHTS = 6


@dataclass(frozen=True)
class Picture:
    source: str
    caption: str


def drawn(draw: Callable[..., Axes], caption: str, title: str | None = None) -> Iterator[Picture]:
    """Yield the picture, if it applies. Its labels stay text in an SVG, so the browser sets them in any script."""
    figure = Figure(figsize=(4.55, 3.675), layout="constrained")
    with (
        warnings.catch_warnings(),
        rc_context({"svg.fonttype": "none", "svg.hashsalt": "irlkit"}),
        io.BytesIO() as file,
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        try:
            ax = draw(ax=figure.subplots())
        except NothingToDraw:
            return
        ax.set_title(title or ax.get_title())
        figure.savefig(file, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
        content = file.getvalue()
    yield Picture(_as_data(content, "svg+xml"), caption)


def pictures_of(judgement: Judgement) -> Iterator[Picture]:
    """Yield every picture that applies, starting with the one that matters most."""
    context, run = judgement.context, judgement.context.run
    assert run
    weights = drawn(partial(plots.weights, run), "The weight of each feature.")
    if isinstance(context.reward, MixedReward):
        yield from _types_of(judgement)
        yield from weights
        return
    played = judgement.evaluation
    performance = (
        drawn(partial(plots.performance, played), "The policy, beside the expert and trivial ones.")
        if played
        else iter(())
    )
    ranked = judgement.tables["inputs"].index if "inputs" in judgement.tables else []
    names = [name for name in ranked if name in context.observation_names]
    x, y = sorted(names[:2], key=context.observation_names.index) if len(names) > 1 else (None, None)
    maps = list(_maps_of(judgement))
    if context.reward and has_weights(run) and (not maps or len(run.summary()) <= _FEW_WEIGHTS):
        yield from weights
    if maps:
        yield from maps
    elif context.reward:
        caption = "The reward over the two inputs that matter most, under the demonstrations."
        yield from drawn(partial(plots.reward_slice, judgement, None, x or 0, y or 1), caption)
    else:
        yield from performance
    yield from weights
    yield from performance
    caption = "How much the reward changes when each input is shuffled among the steps."
    yield from drawn(partial(plots.inputs, judgement), caption)
    caption = "The expert's and the learner's. A dot marks each start."
    yield from drawn(partial(plots.trajectories, judgement, None, x, y), caption)
    yield from drawn(
        partial(plots.feature_counts, judgement), "What the expert collects, and what the learner does."
    )
    yield from drawn(partial(plots.learning_curve, run), "How the fit went.")
    if "env_steps" in run.metrics and "return" in run.metrics:
        caption = "The measure by which the policy was chosen, with no true reward."
        yield from drawn(partial(plots.learning_curve, run, "distance"), caption, "Evaluations")
    caption = "This is not independent evidence: the learner was trained to fool it."
    yield from drawn(partial(plots.discriminator_curve, run), caption)


def _types_of(judgement: Judgement) -> Iterator[Picture]:
    run, demos = judgement.context.run, judgement.context.demos
    assert run
    if demos:
        yield from drawn(
            partial(plots.types, run, demos), "The probability of each type, given the whole episode."
        )
    for number, own in enumerate(run.types):
        yield from drawn(
            partial(plots.reward_map, own), "Its level means little.", f"Reward of type {number}"
        )


def _maps_of(judgement: Judgement) -> Iterator[Picture]:
    task = judgement.context.task
    yield from drawn(
        partial(plots.reward_map, judgement),
        "The reward. Its level and scale mean little.",
        "Recovered reward",
    )
    if task and judgement.context.model and "STARC distance" in judgement.checks.index and env_table(task):
        caption = (
            "The environment's own, which the fit never saw. Rewards can differ and lead to the same choices."
        )
        yield from drawn(partial(plots.reward_map, "true", env=task), caption, "True reward")
    yield from drawn(
        partial(plots.value_map, judgement), "The value of each state to an agent that acts on the reward."
    )
    yield from drawn(partial(plots.policy_map, judgement), "What that agent does.")


def animation_of(judgement: Judgement) -> Picture | str | None:
    """Record an episode. If the task claims to render and cannot, return the reason."""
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
