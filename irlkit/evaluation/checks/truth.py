"""Is a reward near the environment's own, up to scale and shaping?"""

import numpy as np

from irlkit.evaluation.candidates import TRUE, EnvTable, RewardLike, constants, untrained
from irlkit.evaluation.canonical import METRICS, ExactDistance, SampledDistance
from irlkit.evaluation.checks import Answer, CheckResults
from irlkit.evaluation.context import EvalContext
from irlkit.evaluation.distances import coverage_sample

NEAR, FAR = 0.3, 0.5
_UNTRAINED = 5
_MEANINGS = {
    "epic": "From the true reward: 0 is the same up to shaping, 0.71 unrelated, 1 opposite. A constant has none.",
    "starc": "The same, by the actions' advantages in these dynamics. 0 means that all policies rank alike.",
}


def check_truth(context: EvalContext, results: CheckResults, table: EnvTable | None) -> Answer:
    assert context.reward
    assert context.task
    space: ExactDistance | SampledDistance
    truth: RewardLike
    if table:
        space, truth, sample = ExactDistance(table.model, context.discount), table.true_reward, None
    else:
        episodes = coverage_sample(context.task, context.policy, context.seed)
        space = SampledDistance(episodes, context.discount, context.seed)
        truth = TRUE
        sample = episodes.transitions()[::10]
    true, own = (space.canonical(each, METRICS) for each in (truth, context.reward))
    if np.isnan(true["starc"].distance(true["starc"])):
        return Answer.unchecked("The true reward is constant on the steps that could be compared.")
    rng = context.rng("controls")
    drawn = [untrained(context.reward, rng, sample) for _ in range(1 if results.brief else _UNTRAINED)]
    controls = [space.canonical(each, METRICS) for each in (*constants(context.reward), *drawn)]
    for metric in METRICS:
        value, bonus, cost, *others = (each[metric].distance(true[metric]) for each in (own, *controls))
        low, high = (None, None) if table else space.interval(own[metric], true[metric])
        beside = {"constant": np.fmin(bonus, cost), "untrained": np.median(others), "low": low, "high": high}
        results.add(f"{metric.upper()} distance", _MEANINGS[metric], value, **beside)
    if np.isnan(value):
        return Answer("no", "It is constant up to shaping, and the true reward is not.")
    evidence = (
        f"Its STARC distance is {value:.2f}, where 0 is the same up to scale and shaping, and 0.71 unrelated."
    )
    return Answer(
        "yes" if value <= NEAR else "partly" if value <= FAR else "no",
        evidence,
        "backwards" if value > (1 - NEAR**2) ** 0.5 else None,
    )
