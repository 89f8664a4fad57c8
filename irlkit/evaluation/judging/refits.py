"""Fitting a run again, on other episodes or with another seed."""

import warnings
from typing import Any

import numpy as np

from irlkit.algorithms import ALGORITHMS
from irlkit.api.fit import fit
from irlkit.data.demos import Demos
from irlkit.errors import IrlkitError, IrlkitWarning
from irlkit.evaluation.distances.exact import Exact
from irlkit.evaluation.distances.geometry import Metric
from irlkit.evaluation.distances.sampled import Sampled
from irlkit.evaluation.judging.case import EvalContext
from irlkit.evaluation.judging.dossier import CheckResults
from irlkit.models.linear_reward import LinearReward
from irlkit.models.reward import Reward
from irlkit.options import is_input
from irlkit.progress import progress_bar

_QUICK_PAIRS, _BEARABLE_PAIRS = 5_000, 100_000
_UNSTABLE = 0.4


def usual_refits(case: EvalContext) -> int:
    """Four where a fit takes about a second, one for a larger table, and none where it steps a simulator."""
    if (
        case.features is None
        or case.model is None
        or case.config.get("solver", "value-iteration") != "value-iteration"
    ):
        return 0
    pairs = case.model.mdp.available.size * (20 if case.is_routing or case.config.get("hidden") else 1)
    return 4 if pairs <= _QUICK_PAIRS else int(pairs <= _BEARABLE_PAIRS)


def can_refit(case: EvalContext) -> bool:
    if case.run is None or not case.seen or case.run.algorithm not in ALGORITHMS:
        return False
    if isinstance(case.reward, LinearReward):
        return bool(case.reward.features.named or case.reward.features.function)
    return case.features is not None or case.run.algorithm == "airl"


def refit(case: EvalContext, demos: Demos, seed: int | None = None) -> Reward | None:
    """With the run's options, model and features. None if these episodes do not give a reward."""
    assert case.run
    fields = ALGORITHMS[case.run.algorithm].options.model_fields
    options: dict[str, Any] = {
        name: value for name, value in case.config.items() if name in fields and not is_input(fields[name])
    }
    options |= {} if seed is None else {"seed": seed}
    if case.model and case.features:
        options |= {"mdp": case.model.mdp, "terminal": (), "per_action": False}
        options |= {} if options.get("method") == "finite" else {"features": case.features}
    elif isinstance(case.reward, LinearReward):
        options["features"] = case.reward.features.named or case.reward.features.function
    with warnings.catch_warnings(action="ignore", category=IrlkitWarning):
        try:
            return fit(case.run.algorithm, demos, env=case.task, **options).reward
        except IrlkitError:
            return None


def check_stability(case: EvalContext, dossier: CheckResults, refits: int) -> None:
    assert case.demos
    demos, rng = case.demos[: case.seen], case.rng("resamples")
    if case.model and case.choices:
        visited = np.bincount(case.choices.state, minlength=case.model.mdp.n_states) > 0
        ruler: Exact | Sampled = Exact(case.model, case.discount, visited)
    else:
        ruler = Sampled(demos, case.discount, case.seed)
    metric: Metric = "starc" if case.choices or demos.has_actions else "epic"
    ours = ruler.canonical(case.reward, metric)
    kinds = {"other seeds": [(demos, case.config["seed"] + 1 + each) for each in range(-(-refits // 2))]}
    if len(demos) > 1:
        kinds["resampled episodes"] = [
            (demos[rng.integers(len(demos), size=len(demos))], None) for _ in range(refits)
        ]
    found: dict[str, list[float]] = {kind: [] for kind in kinds}
    with progress_bar("Fitting again", sum(map(len, kinds.values()))) as advance:
        for kind, trial in [(name, each) for name, trials in kinds.items() for each in trials]:
            reward = refit(case, *trial)
            found[kind] += [ruler.distance(ours, ruler.canonical(reward, metric), metric)] if reward else []
            advance()
    for kind, distances in found.items():
        if len(distances) < len(kinds[kind]):
            dossier.findings.append(f"With {kind}, some fits found no reward at all.")
        if distances and not np.isnan(distances).any():
            meaning = (
                f"The mean {metric.upper()} distance to {len(distances)} such fit(s), where the expert went."
            )
            dossier.add(f"change with {kind}", meaning, np.mean(distances), chance=0.5**0.5)
            if np.mean(distances) > _UNSTABLE:
                dossier.findings.append(f"It changes much with {kind}, so read little into its details.")
