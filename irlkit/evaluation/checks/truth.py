"""The checks that need the environment's own reward."""

import numpy as np
import pandas as pd

from irlkit.data.demos import Demos
from irlkit.envs.task import Task
from irlkit.evaluation.candidates import EnvTable, RewardLike, constants, untrained
from irlkit.evaluation.canonical import METRICS, ExactDistance, SampledDistance
from irlkit.evaluation.checks import CheckResults, CheckScore
from irlkit.evaluation.context import EvalContext
from irlkit.evaluation.regret import planned, retrained, table_for

_UNTRAINED = 9
_FAR = 0.5
_MEANINGS = {
    "epic": "From the true reward: 0 is the same but for shaping, 0.71 unrelated, 1 opposite. A constant has none.",
    "starc": "The same, by what each action is worth in these dynamics. 0 means that all policies rank alike.",
}


def true_table(context: EvalContext, task: Task) -> EnvTable | None:
    table = table_for(task, context.reward, context.seed)
    return (
        table
        if table and table.model.is_small and np.isfinite(table.rewards).all() and table.rewards.any()
        else None
    )


def check_distances(context: EvalContext, results: CheckResults, world: EnvTable | Demos) -> None:
    assert context.reward
    assert context.task
    measure: ExactDistance | SampledDistance
    truth: RewardLike
    if isinstance(world, Demos):
        measure, truth, sample = (
            SampledDistance(world, context.discount, context.seed),
            "true",
            world.transitions()[::10],
        )
    else:
        measure, truth, sample = ExactDistance(world.model, context.discount), world.true_reward, None
    rng = context.rng("controls")
    drawn = [untrained(context.reward, rng, sample) for _ in range(_UNTRAINED)]
    true, own, *controls = (
        measure.canonical(each, METRICS)
        for each in (truth, context.reward, *constants(context.reward), *drawn)
    )
    for metric in METRICS:
        value, bonus, cost, *others = (each[metric].distance(true[metric]) for each in (own, *controls))
        low, high = measure.interval(own[metric], true[metric]) if sample else (None, None)
        beside = {"constant": np.fmin(bonus, cost), "untrained": np.median(others), "low": low, "high": high}
        results.add(f"{metric.upper()} distance", _MEANINGS[metric], value, **beside)
        if metric == "starc" and value > _FAR:
            results.findings.append(
                f"It is far from the true reward (STARC {value:.2f}), so trust it only for what was shown."
            )


def regrets(context: EvalContext, task: Task, table: EnvTable | None, steps: int) -> pd.DataFrame | None:
    """None where it would take training, and no steps are allowed for that."""
    assert context.reward
    if table is not None:
        return planned(context.reward, table, context.discount, context.seed)
    return retrained(context.reward, task, "ppo", steps, context.seed) if steps else None


def check_regret(results: CheckResults, table: pd.DataFrame, where: str = "") -> CheckScore | None:
    score = table["score"]
    if np.isnan(score["reward"]):
        results.gaps.append(f"Regret{where}: acting on the true reward did no better than acting at random.")
        return None
    meaning = (
        "What acting on it loses by the true reward: 0 is nothing, and 1 is as much as acting at random."
    )
    lost = 1 - score
    results.add(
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
