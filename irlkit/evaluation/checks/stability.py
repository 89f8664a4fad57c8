"""Fitting a run again, on other episodes or with another seed."""

import warnings
from typing import Any

import numpy as np

from irlkit.algorithms import ALGORITHMS
from irlkit.api.fit import fit
from irlkit.data.demos import Demos
from irlkit.errors import IrlkitError, IrlkitWarning
from irlkit.evaluation.canonical import ExactDistance, Metric, SampledDistance
from irlkit.evaluation.checks import CheckResults
from irlkit.evaluation.context import EvalContext
from irlkit.models.linear_reward import LinearReward
from irlkit.models.reward import Reward
from irlkit.options import is_input
from irlkit.progress import progress_bar

_QUICK_PAIRS, _BEARABLE_PAIRS = 5_000, 100_000
_UNSTABLE = 0.4


def usual_refits(context: EvalContext) -> int:
    """Four where a fit takes about a second, one for a larger table, and none where it steps a simulator."""
    if (
        context.features is None
        or context.model is None
        or context.config.get("solver", "value-iteration") != "value-iteration"
    ):
        return 0
    pairs = context.model.mdp.available.size * (
        20 if context.is_routing or context.config.get("hidden") else 1
    )
    return 4 if pairs <= _QUICK_PAIRS else int(pairs <= _BEARABLE_PAIRS)


def can_refit(context: EvalContext) -> bool:
    if context.run is None or not context.n_fitted or context.run.algorithm not in ALGORITHMS:
        return False
    if isinstance(context.reward, LinearReward):
        return bool(context.reward.features.named or context.reward.features.function)
    return context.features is not None or context.run.algorithm == "airl"


def refit(context: EvalContext, demos: Demos, seed: int | None = None) -> Reward | None:
    """With the run's options, model and features. None if these episodes do not give a reward."""
    assert context.run
    fields = ALGORITHMS[context.run.algorithm].options.model_fields
    options: dict[str, Any] = {
        name: value for name, value in context.config.items() if name in fields and not is_input(fields[name])
    }
    options |= {} if seed is None else {"seed": seed}
    if context.model and context.features:
        options |= {"mdp": context.model.mdp, "terminal": (), "per_action": False}
        options |= {} if options.get("method") == "finite" else {"features": context.features}
    elif isinstance(context.reward, LinearReward):
        options["features"] = context.reward.features.named or context.reward.features.function
    with warnings.catch_warnings(action="ignore", category=IrlkitWarning):
        try:
            return fit(context.run.algorithm, demos, env=context.task, **options).reward
        except IrlkitError:
            return None


def check_stability(context: EvalContext, results: CheckResults, refits: int) -> None:
    assert context.demos
    assert context.reward
    demos, rng = context.demos[: context.n_fitted], context.rng("resamples")
    if context.model and context.choices:
        visited = np.bincount(context.choices.state, minlength=context.model.mdp.n_states) > 0
        measure: ExactDistance | SampledDistance = ExactDistance(context.model, context.discount, visited)
    else:
        measure = SampledDistance(demos, context.discount, context.seed)
    metric: Metric = "starc" if context.choices or demos.has_actions else "epic"
    ours = measure.canonical(context.reward, (metric,))[metric]
    kinds = {"other seeds": [(demos, context.config["seed"] + 1 + each) for each in range(-(-refits // 2))]}
    if len(demos) > 1:
        kinds["resampled episodes"] = [
            (demos[rng.integers(len(demos), size=len(demos))], None) for _ in range(refits)
        ]
    found: dict[str, list[float]] = {kind: [] for kind in kinds}
    with progress_bar("Fitting again", sum(map(len, kinds.values()))) as advance:
        for kind, trial in [(name, each) for name, trials in kinds.items() for each in trials]:
            reward = refit(context, *trial)
            found[kind] += [ours.distance(measure.canonical(reward, (metric,))[metric])] if reward else []
            advance()
    for kind, distances in found.items():
        if len(distances) < len(kinds[kind]):
            results.findings.append(f"With {kind}, some fits found no reward at all.")
        if distances and not np.isnan(distances).any():
            meaning = (
                f"The mean {metric.upper()} distance to {len(distances)} such fit(s), where the expert went."
            )
            results.add(f"change with {kind}", meaning, np.mean(distances), chance=0.5**0.5)
            if np.mean(distances) > _UNSTABLE:
                results.findings.append(f"It changes much with {kind}, so read little into its details.")
