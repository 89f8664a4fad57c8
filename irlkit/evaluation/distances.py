"""The distance between rewards, up to scale and potential shaping."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
import pandas as pd

from irlkit.data.demos import Demos
from irlkit.data.store import as_demos
from irlkit.envs.task import EnvLike, Task, choose_task
from irlkit.errors import IrlkitError, unknown, warn
from irlkit.evaluation.candidates import (
    RewardLike,
    default_discount,
    env_table,
    given_model,
    is_true,
    loaded,
)
from irlkit.evaluation.canonical import METRICS, ExactDistance, Metric, SampledDistance
from irlkit.evaluation.context import in_spaces
from irlkit.evaluation.rollouts import SimulatorRollouts
from irlkit.files import PathLike
from irlkit.models.policy import Policy
from irlkit.runs.run import Run

_STEPS_A_KIND = 2000


def reward_distance(
    first: RewardLike,
    second: RewardLike,
    mdp: object = None,
    *,
    env: EnvLike | None = None,
    demos: Demos | PathLike | None = None,
    discount: float | None = None,
    metric: Metric = "starc",
    seed: int = 0,
) -> float:
    """Measure how far apart two rewards are.

    The result is 0 for rewards that differ only by scale and shaping, about 0.71 for unrelated ones, and 1 for
    opposites. A constant reward has no distance from any other: the result is NaN, with a warning.

    Args:
        first: A run or its folder; a `Reward`; a `function(obs, action, next_obs)` of batches; an array (S,),
            (S, A) or (S, A, S); or "true" for the environment's own.
        second: The same.
        mdp: The model, in any form that `fit` takes. By default the environment's table, or a run's model.
        env: By default a run's own. Without a table the distance is sampled, on episodes of mixed quality.
        demos: Episodes to sample on in place of those.
        discount: By default that of a run or of the environment, or 0.99.
        metric: starc, which is 0 exactly when all policies are ranked alike, or epic.
        seed: Decides the sample.
    """
    rewards = {"first": first, "second": second}
    table = reward_distances(rewards, mdp, env=env, demos=demos, discount=discount, metric=metric, seed=seed)
    return float(table["distance"].iloc[0])


def reward_distances(
    rewards: Mapping[str, RewardLike],
    mdp: object = None,
    *,
    env: EnvLike | None = None,
    demos: Demos | PathLike | None = None,
    discount: float | None = None,
    metric: Metric = "starc",
    seed: int = 0,
) -> pd.DataFrame:
    """Give `reward_distance` for each pair of named rewards, with a 95% interval where it is sampled."""
    if metric not in METRICS:
        raise unknown("metric", metric, METRICS)
    if len(rewards) < 2:
        raise IrlkitError("Give at least two rewards to compare.")
    sources = {name: loaded(source) for name, source in rewards.items()}
    run = next((source for source in sources.values() if isinstance(source, Run)), None)
    task = choose_task(env, run.schema if run else None)
    discount = default_discount(list(sources.values()), task) if discount is None else discount
    if not 0 <= discount < 1:
        raise IrlkitError(f"The discount must be at least 0 and below 1, not {discount}.")
    measure = _measure_for(
        sources, run, mdp, task, None if demos is None else as_demos(demos), discount, seed
    )
    forms = {name: measure.canonical(source, (metric,))[metric] for name, source in sources.items()}
    for name, form in forms.items():
        if np.isnan(form.distance(form)):
            warn(f"The reward {name!r} is constant up to shaping. It prefers nothing, so it has no distance.")
    rows = [
        (one, other, metric, x.distance(y), *measure.interval(x, y))
        for (one, x), (other, y) in combinations(forms.items(), 2)
    ]
    return pd.DataFrame(rows, columns=["first", "second", "metric", "distance", "low", "high"])


def _measure_for(
    sources: dict[str, RewardLike],
    run: Run | None,
    mdp: object,
    task: Task | None,
    demos: Demos | None,
    discount: float,
    seed: int,
) -> ExactDistance | SampledDistance:
    """Choose where to compare. In a table, "true" among `sources` is replaced by the table's reward."""
    true_names = [name for name, source in sources.items() if is_true(source)]
    if mdp is not None:
        if true_names:
            raise IrlkitError("A model holds no reward. For the true one, give `env` in place of `mdp`.")
        return ExactDistance(given_model(mdp, run.schema if run else None), discount)
    if demos is not None:
        if run:
            demos = in_spaces(demos, run.schema.observation_space, run.schema.action_space)
        return SampledDistance(demos, discount, seed)
    if task and (table := env_table(task)):
        sources |= dict.fromkeys(true_names, table.true_reward)
        return ExactDistance(table.model, discount)
    if run and run.model and not true_names:
        return ExactDistance(run.model, discount)
    if task is None and true_names:
        raise IrlkitError("There is no environment, and so no true reward. Give `env`.")
    if task is None:
        raise IrlkitError("Comparing rewards needs states and dynamics. Give `mdp`, `env` or `demos`.")
    return SampledDistance(coverage_sample(task, run.policy if run else None, seed), discount, seed)


def coverage_sample(task: Task, policy: Policy | None, seed: int) -> Demos:
    """Play the episodes that a distance is sampled on. They owe nothing to any demonstrations that are at hand."""
    return Demos.concatenate(list(SimulatorRollouts(task, None, seed, _STEPS_A_KIND).mixed(policy).values()))
