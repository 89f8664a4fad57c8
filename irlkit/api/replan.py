"""Plan for a recovered reward in a changed world."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from irlkit.algorithms.tabular_problem import as_mdp, with_labels
from irlkit.envs.env_table import has_table, read_table
from irlkit.envs.mdp import TabularMDP
from irlkit.envs.task import EnvLike, Task, choose_task
from irlkit.errors import IrlkitError, listing
from irlkit.models.feature_sources import build_features
from irlkit.models.policy import Policy
from irlkit.runs.run import Run, features_of
from irlkit.tabular.discretise import discretise
from irlkit.tabular.index import TabularIndex, state_space_of
from irlkit.tabular.planning import backward_induction, policy_iteration
from irlkit.tabular.policy import TabularPolicy
from irlkit.tabular.reward import TabularReward
from irlkit.tabular.routes import RoutePolicy, network_of, successors


def replan(
    run: Run,
    mdp: Any = None,
    *,
    env: EnvLike | None = None,
    features: Any = None,
    terminal: Sequence[Any] | None = None,
    discount: float | None = None,
) -> Run:
    """Return a run with the same reward, and the policy that it gives under other dynamics.

    Args:
        run: A run of lp, apprenticeship or maxent.
        mdp: The changed model, in any form that `fit` takes.
        env: Or a changed environment to take the model from.
        features: The changed world's features, if they differ. A model's own are used by default.
        terminal: The changed model's terminal states, for a table or a file; by default the run's.
        discount: By default the run's.
    """
    old, config = run.reward, run.config
    if not isinstance(old, TabularReward):
        raise IrlkitError(
            f"A run of {run.algorithm} has no reward over a model's states, so it cannot be replanned. "
            "For a reward without a table, use `irlkit train SOLVER ENV --reward RUN`."
        )
    if (mdp is None) == (env is None):
        raise IrlkitError("Give the changed world either as a model (--mdp) or as an environment (--env).")
    task = None if env is None else choose_task(env, run.schema)
    if task is None:
        stored = () if isinstance(mdp, TabularMDP) else config["terminal"]
        model = with_labels(as_mdp(mdp, tuple(stored if terminal is None else terminal)), run.schema)
    else:
        model = _model_of(task, old)
    index = TabularIndex.of(model, state_space_of(run.schema.observation_space))
    reward = _carried_over(run, old, model, index, features)

    discount = config["discount"] if discount is None else discount
    soft, converged = getattr(run.policy, "is_soft", False), True
    if isinstance(run.policy, RoutePolicy):
        policy: Policy = RoutePolicy(index, network_of(successors(model), reward.table))
    else:
        if config.get("horizon"):
            plan = backward_induction(model, reward.table, config["horizon"], discount, soft=soft)
        else:
            plan = policy_iteration(model, reward.table, discount, soft=soft)
        policy, converged = TabularPolicy(index, plan.policy, is_soft=soft), plan.converged
    schema = run.schema.with_spaces(policy.observation_space, policy.action_space)
    schema = replace(schema, task=task.to_json() if task else None)
    # What the expert earned in the old world is no yardstick in the new one.
    demos = run.manifest.demos and run.manifest.demos.model_copy(update={"mean_return": None})
    changes = {
        "options": config | {"discount": discount},
        "diagnostics": {"replanned": True, "converged": converged},
    }
    manifest = run.manifest.model_copy(update=changes | {"data": schema.to_json(), "demos": demos})
    return Run(manifest, schema, policy, reward, run.metrics)


def _carried_over(
    run: Run, old: TabularReward, model: TabularMDP, index: TabularIndex, features: Any
) -> TabularReward:
    """Apply the old weights to the new model's features or, if those cannot be built, keep the old table."""
    if features is None:
        built = features_of(run, model)
    else:
        built = build_features(
            features, model, tuple(run.schema.observation_columns), run.config["per_action"]
        )
    if built is not None:
        if set(old.form.names) <= set(built.names):
            columns = pd.Index(built.names).get_indexer(old.form.names)
            return TabularReward.over(
                replace(built, matrix=built.matrix[:, columns], names=old.form.names), index, old.form
            )
        if features is not None:
            raise IrlkitError(
                f"The reward is over the features {listing(old.form.names)}, not {listing(built.names)}."
            )
    same_states = index.state_space == old.index.state_space and model.n_states == len(old.table)
    same_actions = old.table.ndim == 1 or np.array_equal(index.action_codes, old.index.action_codes)
    if not (same_states and same_actions):
        raise IrlkitError(
            "The changed model has other states or actions. Give its features, to carry the reward over."
        )
    return TabularReward(index, old.form, old.table)


def _model_of(task: Task, reward: TabularReward) -> TabularMDP:
    with task.make() as env:
        grid = reward.index.grid
        model, _ = read_table(env) if has_table(env) or grid is None else discretise(env, grid.bins[0])
    return model
