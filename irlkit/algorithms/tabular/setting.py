"""Demonstrations as indices into a model, with its features."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from irlkit.algorithms.base import Problem, Result
from irlkit.algorithms.tabular.model import Model, find_model
from irlkit.algorithms.tabular.options import ModelOptions
from irlkit.data.spaces import Leaves, discrete_values, flatten, unflatten
from irlkit.data.transitions import Transitions
from irlkit.envs.mdp import TabularMDP
from irlkit.errors import IrlkitError
from irlkit.models.feature_sources import build_features
from irlkit.models.features import Features, dense
from irlkit.models.policy import Policy
from irlkit.models.reward import Reward
from irlkit.models.state_index import TabularIndex, has_destination, state_space_of
from irlkit.solvers.routes import successors


@dataclass(frozen=True, eq=False)
class Setting:
    model: Model
    index: TabularIndex
    features: Features
    steps: Transitions
    state: np.ndarray
    action: np.ndarray
    """The expert's choice, as a column of the model's tables."""
    next_state: np.ndarray
    """Where `steps.has_next` is false, the step's own state."""
    notes: list[str]

    @property
    def mdp(self) -> TabularMDP:
        return self.model.mdp

    @property
    def discount(self) -> float:
        return self.model.discount

    @cached_property
    def counts(self) -> np.ndarray:
        """(S, A): how often the expert chose each action."""
        pairs = self.state * self.mdp.n_actions + self.action
        return np.bincount(pairs, minlength=self.mdp.available.size).reshape(self.mdp.available.shape)

    @cached_property
    def initial(self) -> np.ndarray:
        if self.mdp.initial is not None:
            return self.mdp.initial
        first = self.state[np.diff(self.steps.episode, prepend=-1) > 0]
        return np.bincount(first, minlength=self.mdp.n_states) / len(first)

    @cached_property
    def units(self) -> np.ndarray:
        """What to divide each feature by, so that their discounted sums over an episode are comparable.

        A feature of terminal states is collected only once, so it is made to count for a whole episode's
        steps. Otherwise how episodes end would hardly matter beside where they linger.
        """
        living = np.flatnonzero(
            np.repeat(~self.mdp.is_terminal, self.mdp.n_actions if self.features.per_action else 1)
        )
        collected_once = dense(abs(self.features.matrix[living]).sum(0)) == 0
        duration = np.mean((1 - self.discount**self.steps.demos.lengths) / (1 - self.discount))
        return self.features.scale / np.where(collected_once, duration, 1)

    @cached_property
    def unit_features(self) -> Features:
        return self.features.scaled(self.units)

    def with_features(self, source: Any) -> "Setting":
        return replace(self, features=build_features(source, self.mdp))

    def agreement(self, policy: np.ndarray) -> float:
        """The share of demonstrated actions that are the policy's likeliest."""
        return float(np.mean(policy.argmax(1)[self.state] == self.action))

    def result(
        self,
        policy: Policy,
        reward: Reward,
        metrics: list[dict[str, Any]],
        diagnostics: dict[str, Any],
        env_steps: int = 0,
    ) -> Result:
        model, notes = self.model, self.notes + diagnostics.pop("notes", [])
        about = {"model": model.source, "states": self.mdp.n_states, "features": len(self.features)}
        coverage = {"coverage": model.coverage} if model.coverage else {}
        diagnostics = about | coverage | diagnostics | {"notes": notes}
        chosen: dict[str, Any] = {
            name: diagnostics[name] for name in ("l2", "penalty", "method") if name in diagnostics
        }
        resolved = {"discount": model.discount, **chosen}
        return Result(policy, metrics, diagnostics, reward, model.env_steps + env_steps, resolved)


def place(
    problem: Problem, options: ModelOptions, *, trips: bool = False, only_shape: bool = False
) -> Setting:
    """`trips` is for the path model, whose observations may carry a destination."""
    demos, steps = problem.demos, problem.transitions
    if has_destination(demos.observation_space) and not trips:
        raise IrlkitError(
            "These observations are pairs. If they are a state and a destination, use maxent with --model paths."
        )
    model = find_model(problem, options, only_shape=only_shape)
    mdp, space = model.mdp, state_space_of(demos.observation_space)
    index = TabularIndex.of(mdp, space)
    index = index.with_destinations() if trips else index
    state, next_state = (
        states_in(index, space, each) for each in (steps.observations, steps.next_observations)
    )
    if demos.has_actions:
        action, done = (
            _slots(index, state, demos.action_space, each) for each in (steps.expert_actions, steps.actions)
        )
        known = np.ones(len(steps), bool)
    else:
        action = done = _inferred_actions(mdp, state, next_state, steps.has_next)
        known = steps.has_next

    notes = []
    if (after_end := mdp.is_terminal[state] & known).any():
        notes.append(
            f"{np.count_nonzero(after_end):,} step(s) are taken in terminal states, and were not used."
        )
    if (closed := ~mdp.available[state, action] & known).any():
        if model.source != "logs":
            raise IrlkitError(
                f"{mdp.pair_name(state[closed][0], action[closed][0])} is demonstrated, but is not available."
            )
        notes.append(f"{np.count_nonzero(closed):,} step(s) whose outcome the logs never show were not used.")
    used = known & ~after_end & ~closed
    if not used.any():
        raise IrlkitError(
            "None of the demonstrated steps is a choice in the model. Are its terminal states right?"
        )
    if model.source in ("given", "environment") and mdp.grid is None:
        notes += _check_dynamics(mdp, state, done, next_state, used & steps.has_next & ~steps.terminated)
    if model.coverage and not only_shape:
        notes.append(
            f"The dynamics are estimated from the logs, which show {model.coverage['share_of_their_actions_seen']:.0%} "
            "of the actions in the states that they visit. Unseen actions count as unavailable, so only the "
            f"{model.coverage['states_with_a_choice']:,} state(s) where several were seen tell what the expert prefers."
        )
    features = build_features(
        options.features, mdp, tuple(demos.schema.observation_columns), options.per_action
    )
    return Setting(model, index, features, steps[used], state[used], action[used], next_state[used], notes)


def require_discounting(setting: Setting) -> Setting:
    if setting.discount == 1:
        raise IrlkitError("This method needs a discount below 1.")
    return setting


def states_in(index: TabularIndex, space: Space, observations: Leaves, path: str = "/0") -> np.ndarray:
    values = observations.get("", observations.get(path))
    if index.grid is not None:
        return index.states({"": np.asarray(values)})
    return index.states(_translated(space, index.state_space, values, "states"))


def _slots(index: TabularIndex, states: np.ndarray, space: Space, actions: Leaves) -> np.ndarray:
    return index.slots(states, _translated(space, index.action_space, actions.get(""), "actions"))


def _translated(ours: Space, theirs: Any, stored: Any, what: str) -> Leaves:
    """From the demonstrations' space to the model's, by the values that users see."""
    if not (isinstance(ours, Discrete) or (isinstance(ours, Box) and ours.low.size == 1)):
        raise IrlkitError(f"The model's {what} are {theirs}, but the demonstrations' are {ours}.")
    values = unflatten(ours, {"": stored}).reshape(-1)
    distinct = np.unique(values)
    if hasattr(theirs, "labels") and theirs.labels.dtype.kind == "U":
        spelling = {label.casefold(): label for label in theirs.labels} | {
            label: label for label in theirs.labels
        }
        respelled = [spelling.get(text, spelling.get(text.casefold(), text)) for text in distinct.astype(str)]
        values, distinct = np.array(respelled)[np.searchsorted(distinct, values)], np.array(respelled)
    allowed = discrete_values(theirs)
    if (strangers := distinct[~np.isin(distinct, allowed)]).size:
        raise IrlkitError(
            f"The demonstrations have {strangers[0]} among their {what}, but the model's are {theirs}."
        )
    return flatten(theirs, values.astype(allowed.dtype))


def _inferred_actions(
    mdp: TabularMDP, state: np.ndarray, next_state: np.ndarray, known: np.ndarray
) -> np.ndarray:
    if np.diff(mdp.transitions.indptr).max() > 1:
        raise IrlkitError(
            "These demonstrations hold no actions, and with random dynamics the states do not tell them."
        )
    leads_there = successors(mdp)[state] == next_state[:, None]
    if (gaps := np.flatnonzero(known & ~leads_there.any(1) & ~mdp.is_terminal[state])).size:
        ends = mdp.state_name(state[gaps[0]]), mdp.state_name(next_state[gaps[0]])
        raise IrlkitError(
            "The demonstrations go from {} to {}, but no action of the model does.".format(*ends)
        )
    return leads_there.argmax(1)


def _check_dynamics(
    mdp: TabularMDP, state: np.ndarray, action: np.ndarray, next_state: np.ndarray, checkable: np.ndarray
) -> list[str]:
    if not checkable.any():
        return []
    state, action, next_state = state[checkable], action[checkable], next_state[checkable]
    impossible = mdp.transitions[state * mdp.n_actions + action, next_state] == 0
    if not impossible.any():
        return []
    first = impossible.argmax()
    message = (
        f"{np.count_nonzero(impossible):,} of {len(state):,} demonstrated transitions are impossible in the model. "
        f"{mdp.pair_name(state[first], action[first])} cannot lead to {mdp.state_name(next_state[first])}."
    )
    # One action that is nearly always wrong gives a mix-up away, however rare it is.
    tries, failures = np.bincount(action), np.bincount(action, impossible)
    if ((failures > 0.9 * tries) & (tries >= 10)).any():
        raise IrlkitError(f"{message} Are its states and actions numbered as in the demonstrations?")
    return [message]
