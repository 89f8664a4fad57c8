"""Plan for a recovered reward in a changed world."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from gymnasium.spaces import Discrete

from irlkit.algorithms.model_sources import as_mdp, with_labels
from irlkit.data.demos import Demos
from irlkit.data.spaces import Label, Leaves
from irlkit.data.store import as_demos
from irlkit.envs.env_table import has_table, read_table
from irlkit.envs.mdp import TabularMDP
from irlkit.envs.task import EnvLike, Task, choose_task
from irlkit.errors import IrlkitError, listing, warn
from irlkit.files import PathLike
from irlkit.models.feature_sources import build_features
from irlkit.models.features import Features
from irlkit.models.policy import Policy
from irlkit.models.reward import Reward
from irlkit.rows.dynamics import LoggedDynamics
from irlkit.rows.features import RowFeatures
from irlkit.rows.reward import LinearRowReward, RowPolicy, RowReward
from irlkit.runs.contents import features_of
from irlkit.runs.mixed import MixedReward
from irlkit.runs.probabilities import in_spaces_of
from irlkit.runs.run import Run
from irlkit.tabular.discretise import discretise
from irlkit.tabular.index import TabularIndex, state_space_of
from irlkit.tabular.planning import backward_induction, policy_iteration
from irlkit.tabular.policy import TabularPolicy
from irlkit.tabular.reward import TabularReward, obs_for, reward_table
from irlkit.tabular.routes import RoutePolicy, network_of, successors


def replan(
    run: Run,
    mdp: object = None,
    *,
    env: EnvLike | None = None,
    demos: Demos | PathLike | None = None,
    features: object = None,
    terminal: Sequence[Label] | None = None,
    discount: float | None = None,
) -> Run:
    """Return a run with the same weights, and the policy that they give in a changed world.

    Args:
        run: A run of lp, apprenticeship or maxent.
        mdp: The changed model, in any form that `fit` takes. By default the dynamics stay as they were.
        env: Or a changed environment to take the model from.
        demos: Or, for a reward that was fitted on rows, logs of the changed world.
        features: The changed world's features, if they differ. A model's own are used by default.
        terminal: The changed model's terminal states, for a table or a file; by default the run's.
        discount: By default the run's.
    """
    old, config = run.reward, run.config
    if isinstance(old, MixedReward):
        raise IrlkitError(
            "Replan one type at a time: run.types[0], or `irlkit types RUN --take 0 --out RUN0`."
        )
    if not isinstance(old, TabularReward | RowReward):
        raise IrlkitError(
            f"A run of {run.algorithm} has no reward over a model's states, so it cannot be replanned. "
            "For a reward without a table, use `irlkit train SOLVER ENV --reward RUN`."
        )
    if sum(each is not None for each in (mdp, env, demos)) > 1:
        raise IrlkitError(
            "Give the changed world once: as a model (--mdp), an environment (--env) or logs (--demos)."
        )
    if terminal is not None and mdp is None:
        raise IrlkitError("--terminal names the terminal states of a changed model. Give that with --mdp.")
    if all(each is None for each in (mdp, env, demos, features, discount)):
        raise IrlkitError("Say what has changed, with --mdp, --env, --demos, --features or --discount.")
    discount = config["discount"] if discount is None else discount
    task = None if env is None else choose_task(env, run.schema)
    reward: Reward
    if isinstance(old, RowReward) and mdp is None and task is None:
        policy, reward, converged = _on_rows(run, old, demos, features, discount)
    else:
        model = _model_of(task, old) if task else _given_or_stored(run, mdp, terminal, demos)
        policy, reward, converged = _in_model(run, old, model, features, discount)

    schema = run.schema.with_spaces(policy.observation_space, policy.action_space)
    if mdp is not None or env is not None or demos is not None:
        schema = replace(schema, task=task.to_json() if task else None)
    # What the expert earned in the old world is no yardstick in the new one.
    record = run.manifest.demos and run.manifest.demos.model_copy(update={"mean_return": None})
    notes = (
        []
        if converged
        else ["Planning did not converge, so the policy is only a step towards the optimal one."]
    )
    changes = {
        "options": config | {"discount": discount},
        "diagnostics": {"replanned": True, "converged": converged, "notes": notes},
    }
    for note in notes:
        warn(note)
    manifest = run.manifest.model_copy(update=changes | {"data": schema.to_json(), "demos": record})
    return Run(manifest, schema, policy, reward, run.metrics)


def _in_model(
    run: Run, old: TabularReward | RowReward, model: TabularMDP, features: object, discount: float
) -> tuple[Policy, Reward, bool]:
    space = state_space_of(run.schema.observation_space)
    index = TabularIndex.of(model, space)
    reward: Reward
    if isinstance(old, TabularReward):
        reward = _carried_over(run, old, model, index, features)
    elif model.grid is None and not isinstance(space, Discrete):
        raise IrlkitError(
            "This reward reads columns, which the model's states lack. Give logs with --demos instead."
        )
    else:
        reward = reward_with_features(run, old, features, obs_for(old, index, np.arange(index.n_states)))
    table, soft = reward_table(reward, model, index, discount), run.require_policy().is_soft
    if isinstance(run.policy, RoutePolicy):
        return RoutePolicy(index, network_of(successors(model), table)), reward, True
    if horizon := run.config.get("horizon"):
        plan = backward_induction(model, table, horizon, discount, soft=soft)
    else:
        plan = policy_iteration(model, table, discount, soft=soft)
    return TabularPolicy(index, plan.policy, is_soft=soft), reward, plan.converged


def _on_rows(
    run: Run, old: RowReward, demos: Demos | PathLike | None, features: object, discount: float
) -> tuple[Policy, Reward, bool]:
    horizon = run.config["horizon"]
    if (logs := run.fitted_demos() if demos is None else as_demos(demos)) is None:
        raise IrlkitError(
            "This reward is planned for on logs, and the run's own are not at hand. Give --demos."
        )
    if not (0 <= discount < 1 or (discount == 1 and horizon)):
        raise IrlkitError(f"The discount must be at least 0 and below 1, not {discount}.")
    dynamics = LoggedDynamics(in_spaces_of(run, logs).transitions(), discount, horizon)
    reward = reward_with_features(run, old, features, dynamics.rows.obs)
    continuation, converged = dynamics.plan(reward)
    return RowPolicy(reward, continuation), reward, converged


def reward_with_features(run: Run, old: RowReward, source: object, obs: Leaves) -> RowReward:
    """Apply the old weights to changed features."""
    if source is None:
        return old
    if not isinstance(old, LinearRowReward):
        raise IrlkitError("A neural reward on rows has no weights to carry over to other features.")
    features = RowFeatures.fit(source, run.schema, obs, run.config["per_action"])[0]
    if not set(old.weights.index[old.weights != 0]) <= set(features.names):
        raise IrlkitError(
            f"The reward is over the features {listing(old.form.names)}, not {listing(features.names)}."
        )
    return LinearRowReward(features, old.form.among(features.names))


def _given_or_stored(run: Run, mdp: object, terminal: Sequence[Label] | None, demos: object) -> TabularMDP:
    if mdp is None:
        if run.model is None or demos is not None:
            raise IrlkitError("Give the changed world as a model (--mdp) or as an environment (--env).")
        return run.model.mdp
    return given_model(run, mdp, terminal)


def given_model(run: Run, mdp: object, terminal: Sequence[Label] | None) -> TabularMDP:
    stored = () if isinstance(mdp, TabularMDP) else run.config["terminal"]
    return with_labels(as_mdp(mdp, tuple(stored if terminal is None else terminal)), run.schema)


def features_in(run: Run, names: list[str], model: TabularMDP, source: object) -> Features | None:
    """Build these features in a model, from `source` or else as the run did. Returns None if that cannot be done."""
    axes = tuple(run.schema.observation_columns)
    built = (
        features_of(run, model)
        if source is None
        else build_features(source, model, axes, run.config["per_action"])
    )
    # An edge table with a constant column has no feature "step".
    if built is not None and "step" in set(names) - set(built.names):
        built = Features.concatenate([built, build_features("step", model)])
    if built is not None and set(names) <= set(built.names):
        return built.named(names)
    if built is not None and source is not None:
        raise IrlkitError(f"The reward is over the features {listing(names)}, not {listing(built.names)}.")
    return None


def _carried_over(
    run: Run, old: TabularReward, model: TabularMDP, index: TabularIndex, features: object
) -> TabularReward:
    """Apply the old weights to the new model's features or, if those cannot be built, keep the old table."""
    if (built := features_in(run, old.form.names, model, features)) is not None:
        return TabularReward.over(built, index, old.form)
    same_states = index.state_space == old.index.state_space and model.n_states == len(old.table)
    same_actions = old.table.ndim == 1 or np.array_equal(index.action_codes, old.index.action_codes)
    if not (same_states and same_actions):
        raise IrlkitError(
            "The changed model has other states or actions. Give its features, to carry the reward over."
        )
    return TabularReward(index, old.form, old.table)


def _model_of(task: Task, reward: TabularReward | RowReward) -> TabularMDP:
    with task.make() as env:
        grid = reward.index.grid if isinstance(reward, TabularReward) else None
        model, _ = read_table(env) if has_table(env) or grid is None else discretise(env, grid.bins[0])
    return model
