"""Fit a run again, on other episodes or with another seed, and measure how much its reward changes."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from irlkit.algorithms import ALGORITHMS
from irlkit.api.fit import fit
from irlkit.data.demos import Demos
from irlkit.errors import IrlkitWarning
from irlkit.evaluation.canonical import ExactDistance, Metric, SampledDistance
from irlkit.evaluation.checks import CheckResults
from irlkit.evaluation.context import EvalContext
from irlkit.models.linear_reward import LinearReward
from irlkit.options import is_input
from irlkit.progress import progress_bar
from irlkit.runs.run import Run
from irlkit.training.destination import reusable_options

_QUICK_PAIRS, _BEARABLE_PAIRS = 5_000, 100_000
_QUICK_ROWS = 5_000
_UNSTABLE = 0.4


def default_refits(context: EvalContext) -> tuple[int, int]:
    """Return how many folds to hold out, and how many refits to measure stability by.

    That is 4 where a fit takes well under a second, 1 for a slower one, and 0 where it steps a simulator.
    """
    if context.config.get("solver", "value-iteration") != "value-iteration" or context.demos is None:
        return 0, 0
    if context.model is None:
        return 4 if context.demos.steps <= _QUICK_ROWS and not context.config.get("hidden") else 1, 0
    cost = context.model.mdp.available.size * (
        20 if context.is_routing or context.config.get("hidden") else 1
    )
    count = 4 if cost <= _QUICK_PAIRS else int(cost <= _BEARABLE_PAIRS)
    return count, min(count, 1) if _selected(context) else count


def _selected(context: EvalContext) -> list[str]:
    return context.run.diagnostics.get("selected", []) if context.run else []


def refit_weights(context: EvalContext, demos: Demos) -> Run:
    """Fit to other episodes. Features that were selected in a table are kept, since selecting again is slow."""
    if not (context.features and (selected := _selected(context))):
        return refit(context, demos)
    features = context.features.subset(pd.Index(context.features.names).get_indexer(selected))
    return refit(context, demos, features=features, select=False)


def _refit_options(context: EvalContext) -> dict[str, Any] | None:
    """Return the run's options, or None if it was given code or files that it does not hold."""
    if context.run is None or not context.n_fitted or context.run.algorithm not in ALGORITHMS:
        return None
    kind = ALGORITHMS[context.run.algorithm].options
    options = reusable_options(kind, context.config)
    if context.model and context.features:
        options |= {"mdp": context.model.mdp, "terminal": (), "per_action": False}
        options["features"] = None if options.get("method") == "finite" else context.features
    elif isinstance(context.reward, LinearReward):
        options["features"] = context.reward.features.named or context.reward.features.function
    elif hasattr(context.reward, "features"):
        options["features"] = context.reward.features  # type: ignore[union-attr]
    inputs = (
        name for name, field in kind.model_fields.items() if is_input(field) and context.config.get(name)
    )
    return options if all(name in options for name in inputs) else None


def can_refit(context: EvalContext) -> bool:
    return _refit_options(context) is not None


def refit(context: EvalContext, demos: Demos, **changes: Any) -> Run:
    """Fit to other episodes with the run's own options, model and features."""
    options = _refit_options(context)
    assert context.run
    assert options is not None
    with warnings.catch_warnings(action="ignore", category=IrlkitWarning):
        return fit(context.run.algorithm, demos, env=context.task, **options | changes)


def check_stability(context: EvalContext, results: CheckResults, refits: int) -> None:
    assert context.demos
    assert context.reward
    demos, rng = context.demos[: context.n_fitted], context.rng("resamples")
    space: ExactDistance | SampledDistance
    if context.model and context.choices:
        visited = np.bincount(context.choices.state, minlength=context.model.mdp.n_states) > 0
        space = ExactDistance(context.model, context.discount, visited)
    else:
        space = SampledDistance(demos, context.discount, context.seed)
    metric: Metric = "starc" if context.choices or demos.has_actions else "epic"
    own = space.canonical(context.reward, (metric,))[metric]
    seed = context.config["seed"]
    variations = {"other seeds": [(demos, seed + 1 + each) for each in range(-(-refits // 2))]}
    if len(demos) > 1:
        resamples = (demos[rng.integers(len(demos), size=len(demos))] for _ in range(refits))
        variations["resampled episodes"] = [(each, seed) for each in resamples]
    for kind, pairs in variations.items():
        distances = []
        with (
            results.attempt(f"Fitting again with {kind}"),
            progress_bar(f"Fitting with {kind}", len(pairs)) as advance,
        ):
            for episodes, seed in pairs:
                other = space.canonical(refit(context, episodes, seed=seed), (metric,))[metric]
                distances.append(own.distance(other))
                advance()
        if distances and np.isfinite(mean := float(np.mean(distances))):
            meaning = (
                f"The mean {metric.upper()} distance to {len(distances)} such fit(s), where the expert went."
            )
            results.add(f"change with {kind}", meaning, mean, chance=0.5**0.5)
            if mean > _UNSTABLE:
                results.findings.append(f"It varies widely with {kind}, so read little into its details.")
