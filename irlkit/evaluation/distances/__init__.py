"""How far apart rewards are, once scale and potential shaping are set aside."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from irlkit.data.demos import Demos
from irlkit.data.store import as_demos
from irlkit.envs.task import EnvLike, Task, as_task
from irlkit.errors import IrlkitError, unknown, warn
from irlkit.evaluation.behaviours import Simulator
from irlkit.evaluation.candidates import (
    given_model,
    is_true,
    loaded,
    published_model,
    true_reward,
    usual_discount,
)
from irlkit.evaluation.distances.exact import Exact
from irlkit.evaluation.distances.geometry import METRICS, Metric
from irlkit.evaluation.distances.sampled import Sampled
from irlkit.files import PathLike
from irlkit.runs.run import Run


def reward_distance(
    first: Any,
    second: Any,
    mdp: Any = None,
    *,
    env: EnvLike | None = None,
    demos: Demos | PathLike | None = None,
    discount: float | None = None,
    metric: Metric = "starc",
    seed: int = 0,
) -> float:
    """0 for rewards that differ only by scale and shaping, about 0.71 for unrelated ones, and 1 for opposites.

    A constant reward has no distance from any other: the result is NaN, with a warning.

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
    rewards: Mapping[str, Any],
    mdp: Any = None,
    *,
    env: EnvLike | None = None,
    demos: Demos | PathLike | None = None,
    discount: float | None = None,
    metric: Metric = "starc",
    seed: int = 0,
) -> pd.DataFrame:
    """`reward_distance` for each pair of named rewards, with a 95% interval where it is sampled."""
    if metric not in METRICS:
        raise unknown("metric", metric, METRICS)
    if len(rewards) < 2:
        raise IrlkitError("Give at least two rewards to compare.")
    sources = {name: loaded(source) for name, source in rewards.items()}
    run = next((source for source in sources.values() if isinstance(source, Run)), None)
    task = (
        as_task(env)
        if env is not None
        else Task.from_json(run.schema.task)
        if run and run.schema.task
        else None
    )
    discount = usual_discount(list(sources.values()), task) if discount is None else discount
    if not 0 <= discount < 1:
        raise IrlkitError(f"The discount must be at least 0 and below 1, not {discount}.")
    ruler = _ruler_for(sources, run, mdp, task, None if demos is None else as_demos(demos), discount, seed)
    forms = {name: ruler.canonical(source, metric) for name, source in sources.items()}
    for name, form in forms.items():
        if np.isnan(ruler.distance(form, form, metric)):
            warn(
                f"The reward {name!r} is constant, but for shaping. It prefers nothing, so it has no distance."
            )
    rows = [
        (one, other, metric, ruler.distance(x, y, metric), *ruler.interval(x, y, metric))
        for (one, x), (other, y) in combinations(forms.items(), 2)
    ]
    return pd.DataFrame(rows, columns=["first", "second", "metric", "distance", "low", "high"])


def _ruler_for(
    sources: dict[str, Any],
    run: Run | None,
    mdp: Any,
    task: Task | None,
    demos: Demos | None,
    discount: float,
    seed: int,
) -> Exact | Sampled:
    """In a table, the true reward among `sources` is replaced by what the table pays."""
    wanted = [name for name, source in sources.items() if is_true(source)]
    if mdp is not None:
        if wanted:
            raise IrlkitError("A model holds no reward. For the true one, give `env` in place of `mdp`.")
        return Exact(given_model(mdp, run.schema if run else None), discount)
    if demos is not None:
        return Sampled(demos, discount, seed)
    if task and (published := published_model(task)):
        sources |= dict.fromkeys(wanted, true_reward(task, published[1]))
        return Exact(published[0], discount)
    if run and run.model and not wanted:
        return Exact(run.model, discount)
    if task is None and wanted:
        raise IrlkitError("There is no environment, and so no true reward. Give `env`.")
    if task is None:
        raise IrlkitError("Rewards are compared in some world. Give `mdp`, `env` or `demos`.")
    played = Simulator(task, None, seed).mixed(run.policy if run else None)
    return Sampled(Demos.concatenate(list(played.values())), discount, seed)
