"""The probabilities that a run gives to actions, in new rows and new demonstrations."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from irlkit.data.availability import with_mask
from irlkit.data.demos import Demos
from irlkit.data.relabelling import recoded
from irlkit.data.spaces import Leaves, mismatch, row_count
from irlkit.data.tables.predicting import NewRows
from irlkit.data.transitions import Transitions
from irlkit.errors import IrlkitError, listing
from irlkit.models.latent import Posterior
from irlkit.models.policy import Policy
from irlkit.rows.basis import blocks
from irlkit.runs.attributes import in_one_table
from irlkit.runs.contents import RunContents
from irlkit.runs.mixed import MixedPolicy
from irlkit.tabular.attributes import AttributePolicy
from irlkit.tabular.indexed import IndexedTransitions, destinations
from irlkit.tabular.policy import TabularPolicy
from irlkit.tabular.routes import RoutePolicy


def action_probabilities(policy: Policy, obs: Leaves, time: np.ndarray | None = None) -> np.ndarray:
    """Return the (N, A) probabilities of one discrete action."""
    if hasattr(policy, "action_probabilities"):
        return policy.action_probabilities(obs, time)
    if not isinstance(space := policy.action_space, Discrete):
        raise IrlkitError(f"Only one discrete action has a table of probabilities, unlike {space}.")
    actions = (np.full(row_count(obs), space.start + action) for action in range(space.n))
    return np.exp(np.column_stack([_log_prob(policy, obs, {"": each}) for each in actions]))


def probabilities_of_rows(run: RunContents, rows: NewRows) -> np.ndarray:
    """Return each row's probabilities. Under a horizon, a row's time is its place in its episode."""

    def act(obs: Leaves, state: Any, starts: np.ndarray, deterministic: bool) -> tuple[Leaves, Any]:
        time = np.where(starts, 0, 0 if state is None else state)
        next_time = time + 1 if run.config.get("horizon") else None
        return {"": action_probabilities(run.require_policy(), obs, time)}, next_time

    return rows.actions(act, has_memory=False)[""]


def step_log_probs(run: RunContents, demos: Demos) -> np.ndarray:
    """Return the log-probability of each decision. Steps in terminal states are left out."""
    if isinstance(run.policy, AttributePolicy):
        run, demos, _ = in_one_table(run, demos)
    policy = run.require_policy()
    if isinstance(policy, MixedPolicy):
        return infer_types(run, demos)[1].log_probs
    if run.model and isinstance(policy, TabularPolicy | RoutePolicy):
        with np.errstate(divide="ignore"):
            return np.log(_in_model(run, policy, demos.transitions()))
    steps = in_spaces_of(run, demos).transitions()
    return np.concatenate([_of_steps(policy, steps[block]) for block in blocks(len(steps))])


def infer_types(run: RunContents, demos: Demos) -> tuple[Transitions, Posterior]:
    """Return the decisions in some demonstrations, and the posterior over a run's types at each."""
    assert isinstance(run.policy, MixedPolicy)
    log_probs = np.column_stack(
        [step_log_probs(replace(run, policy=each), demos) for each in run.policy.members]
    )
    view = demos.transitions()
    if run.model:
        steps = IndexedTransitions.of(view, run.model.mdp, run.model.index)
        view = steps.view[~run.model.mdp.is_terminal[steps.state]]
    return view, run.policy.latent.infer(log_probs, np.diff(view.episode, prepend=-1) > 0)


def in_spaces_of(run: RunContents, demos: Demos) -> Demos:
    """Encode other demonstrations as the run's own were, or refuse them if their columns differ."""
    schema = run.schema
    if problem := mismatch(demos.observation_space, schema.observation_space) or mismatch(
        demos.action_space, schema.action_space
    ):
        raise IrlkitError(f"The logs do not fit the run: {problem}.")
    names = schema.observation_names, demos.schema.observation_names
    if all(names) and names[0] != names[1]:
        raise IrlkitError(f"The logs need the columns {listing(schema.observation_columns)}, in that order.")
    return recoded(demos, schema.observation_space, schema.action_space)


def _of_steps(policy: Policy, steps: Transitions) -> np.ndarray:
    obs, space = with_mask(steps.obs, steps.available), policy.action_space
    if not (hasattr(policy, "action_probabilities") and isinstance(space, Discrete)):
        return _log_prob(policy, obs, steps.expert_acts)
    chosen = np.arange(len(steps)), steps.expert_acts[""] - space.start
    with np.errstate(divide="ignore"):
        return np.log(policy.action_probabilities(obs, steps.time)[chosen])


def _in_model(run: RunContents, policy: TabularPolicy | RoutePolicy, view: Transitions) -> np.ndarray:
    """Return the probability of each step, in demonstrations that may hold states alone."""
    assert run.model
    mdp, index = run.model.mdp, run.model.index
    steps = IndexedTransitions.of(view, mdp, index)
    steps = steps[~mdp.is_terminal[steps.state]]
    if isinstance(policy, RoutePolicy):
        table = policy.towards(steps.state, destinations(steps, mdp, index))
        return table[np.arange(len(table)), steps.action]
    table = policy.probabilities.reshape(-1, *mdp.available.shape)
    return table[steps.view.time.clip(max=len(table) - 1), steps.state, steps.action]


def _log_prob(policy: Policy, obs: Leaves, actions: Leaves) -> np.ndarray:
    if (log_probs := policy.log_prob(obs, actions)) is None:
        raise IrlkitError("This run's policy gives no probability to an action from its row alone.")
    return log_probs
