"""One self-contained page: the verdicts first, and then the evidence."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from irlkit import plots
from irlkit.data.demos import Demos
from irlkit.data.review import as_text
from irlkit.envs.task import EnvLike
from irlkit.errors import IrlkitError, IrlkitWarning
from irlkit.evaluation.distances import reward_distances
from irlkit.evaluation.judging import Judgement, judge
from irlkit.files import REPORT, PathLike, claim_output, replacing
from irlkit.reporting.pictures import Picture, animation_of, drawn, pictures_of
from irlkit.runs.display import facts_of, has_weights, largest_weights
from irlkit.runs.run import Run, as_run

Runs = Run | PathLike | Sequence[Run | PathLike] | Mapping[str, Run | PathLike]

_MOST_ROWS = 25
_TABLES = {
    "inputs": "What the reward depends on",
    "feature counts": "Sums over an episode, demonstrated and reproduced",
    "visits": "Shares of time in each state",
    "unreached": "What the demonstrations never reached",
}


@dataclass(frozen=True, eq=False)
class Overview:
    """What several runs show together."""

    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    pictures: list[Picture] = field(default_factory=list)
    verdict: list[str] = field(default_factory=list)


def report(
    runs: Runs,
    out: PathLike,
    demos: Demos | PathLike | None = None,
    *,
    force: bool = False,
    env: EnvLike | Callable[[Run], EnvLike | None] | None = None,
    **options: Any,
) -> dict[str, Judgement]:
    """Judge runs, write one HTML page, and return the judgements by name.

    Args:
        runs: A run or its folder, a list of them, or a dict that names them.
        out: The page's file.
        demos: As for `judge`.
        force: Replace the file if it exists.
        env: As for `judge`, or a function that gives it for each run.
        options: Those of `judge`.
    """
    with claim_output(out, REPORT, force=force):
        named = _named(runs)
        judgements = {
            name: judge(run, demos, env=env(run) if callable(env) else env, **options)
            for name, run in named.items()
        }
        write_page(Path(out), judgements, _comparison(judgements) if len(judgements) > 1 else Overview())
    return judgements


def write_page(out: Path, judgements: dict[str, Judgement], overview: Overview) -> None:
    templates = Environment(
        loader=PackageLoader("irlkit.reporting", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["cell"] = as_text
    sections = [_section(name, judgement) for name, judgement in judgements.items()]
    page = templates.get_template("page.html").render(sections=sections, overview=overview)
    with replacing(out) as draft:
        draft.write_text(page, encoding="utf-8")


def _named(runs: Runs) -> dict[str, Run]:
    if isinstance(runs, Mapping):
        named = {str(name): as_run(run) for name, run in runs.items()}
    else:
        runs = [runs] if isinstance(runs, Run | str | os.PathLike) else list(runs)
        names = [run.algorithm if isinstance(run, Run) else Path(run).resolve().name for run in runs]
        counts = Counter(names)
        named = {
            name if counts[name] == 1 else f"{name} ({number})": as_run(run)
            for number, (name, run) in enumerate(zip(names, runs, strict=True), 1)
        }
    if not named:
        raise IrlkitError("Give at least one run to report on.")
    return named


def _section(name: str, judgement: Judgement) -> dict[str, Any]:
    run, animation = judgement.context.run, animation_of(judgement)
    assert run
    tables = {"Weights": largest_weights(run, _MOST_ROWS)} if has_weights(run) else {}
    for key, title in _TABLES.items():
        if len(table := judgement.tables.get(key, ())):
            cut = f" ({_MOST_ROWS} of {len(table):,})" * (len(table) > _MOST_ROWS)
            tables[title + cut] = (
                table.nlargest(_MOST_ROWS, "demonstrated") if cut and "demonstrated" in table else table
            )[:_MOST_ROWS]
    played = judgement.evaluation
    measures = played.measures.rename_axis("measure") if played and len(played.measures) else None
    return {
        "name": name,
        "measures": measures,
        "judgement": judgement,
        "returns": _returns(judgement),
        "figures": judgement.figures,
        "pictures": [*pictures_of(judgement), *[animation] * isinstance(animation, Picture)],
        "notes": [*run.diagnostics.get("notes", ()), *[animation] * isinstance(animation, str)],
        "tables": tables,
        "facts": facts_of(run),
        "options": {name: value for name, value in run.config.items() if value not in (None, {}, [])},
    }


def _returns(judgement: Judgement) -> dict[str, Any]:
    played = judgement.evaluation
    if played is None or pd.isna(played.mean_return):
        return {}
    figures = {
        "success rate": played.success_rate,
        "its 95% interval": _span(played.success_interval),
        "expert's success rate": None
        if played.success_rate is None
        else played.expert_measures.get("success"),
        "mean return": played.mean_return,
        "95% interval": _span(played.interval),
        "expert, over another horizon" if played.unlike_horizons else "expert": played.expert_return,
        "random": played.random_return,
        "best trivial policy": played.trivial_policy,
        "its return": played.trivial_return,
        "normalised score": played.normalised_score,
        "the trivial policy's score": played.trivial_score,
    }
    return {name: value for name, value in figures.items() if value is not None}


def _span(interval: tuple[float, float] | None) -> str | None:
    return " to ".join(map(as_text, interval)) if interval else None


def _comparison(judgements: dict[str, Judgement]) -> Overview:
    rows = {
        name: _returns(each)
        | (each.evaluation.measures["mean"].to_dict() if each.evaluation else {})
        | each.figures["value"].to_dict()
        for name, each in judgements.items()
    }
    table = pd.DataFrame(rows).drop(["95% interval", "its 95% interval"], errors="ignore").rename_axis("")
    runs = {name: each.context.run for name, each in judgements.items() if each.context.run}
    trained = {name: run for name, run in runs.items() if "return" in run.metrics}
    pictures = list(_distance_matrix(judgements))
    if len(trained) > 1 and len({run.env for run in trained.values()}) == 1:
        pictures += drawn(
            partial(plots.learning_curve, trained), "Returns while training, exploration included."
        )
    expert_returns = {each.evaluation.expert_return for each in judgements.values() if each.evaluation} - {
        None
    }
    caution = ["These runs had different experts, so compare their returns and not their scores."]
    return Overview({"Side by side": table}, pictures, caution * (len(expert_returns) > 1))


def _distance_matrix(judgements: dict[str, Judgement]) -> Iterator[Picture]:
    """Draw the distances between the rewards that are of the first one's task."""
    contexts = {
        name: each.context
        for name, each in judgements.items()
        if len(each.checks) and each.context.reward and each.context.run
    }
    if not contexts:
        return
    name, first = next(iter(contexts.items()))
    assert first.run
    rewards: dict[str, Any] = {
        name: context.run
        for name, context in contexts.items()
        if context.run and not context.run.schema.difference(first.run.schema)
    }
    if "STARC distance" in judgements[name].checks.index:
        rewards["the true reward"] = "true"
    if len(rewards) > 1 and (first.task or first.model) and not first.is_routing:
        with warnings.catch_warnings(action="ignore", category=IrlkitWarning):
            distances = reward_distances(rewards, env=first.task, seed=first.seed)
        yield from drawn(
            partial(plots.distance_matrix, distances), "How differently the rewards rank policies."
        )
