"""The checks that need the environment's own reward."""

from typing import Any

import numpy as np
import pandas as pd

from irlkit.data.demos import Demos
from irlkit.envs.task import Task
from irlkit.evaluation.candidates import true_reward
from irlkit.evaluation.controls import constants, untrained
from irlkit.evaluation.distances.exact import Exact
from irlkit.evaluation.distances.geometry import METRICS
from irlkit.evaluation.distances.sampled import Sampled
from irlkit.evaluation.judging.case import EvalContext
from irlkit.evaluation.judging.dossier import CheckResults, CheckScore
from irlkit.evaluation.regret import planned, retrained, table_for
from irlkit.tabular.fitted_model import FittedModel

Table = tuple[FittedModel, np.ndarray]

_UNTRAINED = 9
_FAR = 0.5
_MEANINGS = {
    "epic": "From the true reward: 0 is the same but for shaping, 0.71 unrelated, 1 opposite. A constant has none.",
    "starc": "The same, by what each action is worth in these dynamics. 0 means that all policies rank alike.",
}


def true_table(case: EvalContext, task: Task) -> Table | None:
    table = table_for(task, case.reward, case.seed)
    return table if table and table[0].is_small and np.isfinite(table[1]).all() and table[1].any() else None


def check_distances(case: EvalContext, dossier: CheckResults, world: Table | Demos) -> None:
    assert case.reward
    assert case.task
    ruler: Exact | Sampled
    truth: Any
    if isinstance(world, Demos):
        ruler, truth, sample = Sampled(world, case.discount, case.seed), "true", world.transitions()[::10]
    else:
        ruler, truth, sample = Exact(world[0], case.discount), true_reward(case.task, world[1]), None
    rng = case.rng("controls")
    drawn = [untrained(case.reward, rng, case.features, sample) for _ in range(_UNTRAINED)]
    for metric in METRICS:
        true = ruler.canonical(truth, metric)
        ours, *forms = (
            ruler.canonical(each, metric) for each in (case.reward, *constants(case.reward), *drawn)
        )
        value, bonus, cost, *others = (ruler.distance(each, true, metric) for each in (ours, *forms))
        low, high = ruler.interval(ours, true, metric) if isinstance(ruler, Sampled) else (None, None)
        beside = {"constant": np.fmin(bonus, cost), "untrained": np.median(others), "low": low, "high": high}
        dossier.add(f"{metric.upper()} distance", _MEANINGS[metric], value, **beside)
        if metric == "starc" and value > _FAR:
            dossier.findings.append(
                f"It is far from the true reward (STARC {value:.2f}), so trust it only for what was shown."
            )


def regrets(case: EvalContext, task: Task, table: Table | None, steps: int) -> pd.DataFrame | None:
    """None where it would take training, and no steps are allowed for that."""
    assert case.reward
    if table is not None:
        return planned(case.reward, *table, case.features, case.discount, case.seed)
    return retrained(case.reward, task, case.features, "ppo", steps, case.seed) if steps else None


def check_regret(dossier: CheckResults, table: pd.DataFrame, where: str = "") -> CheckScore | None:
    score = table["score"]
    if np.isnan(score["reward"]):
        dossier.gaps.append(f"Regret{where}: acting on the true reward did no better than acting at random.")
        return None
    meaning = (
        "What acting on it loses by the true reward: 0 is nothing, and 1 is as much as acting at random."
    )
    lost = 1 - score
    dossier.add(
        f"regret{where}",
        meaning,
        lost["reward"],
        constant=lost["constant"],
        untrained=lost["untrained"],
        chance=1,
    )
    return CheckScore(
        "leads to a policy that does well by the true reward",
        score["reward"],
        0,
        score["constant"],
        score[["untrained"]].to_numpy(),
        0.1,
    )
