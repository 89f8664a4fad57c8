"""What a planning method starts from: a model, its features, and the demonstrated choices in it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from irlkit.algorithms.model_sources import FoundModel, ModelOptions, find_model
from irlkit.data.availability import flag_labels
from irlkit.envs.mdp import TabularMDP
from irlkit.errors import IrlkitError
from irlkit.models.feature_sources import build_features, parts_in_model
from irlkit.models.feature_specs import is_named
from irlkit.models.features import Features, dense
from irlkit.models.policy import Policy
from irlkit.models.reward import Reward
from irlkit.models.reward_forms import LinearForm
from irlkit.progress import Diagnostics, Metrics
from irlkit.tabular.fitted_model import FittedModel
from irlkit.tabular.index import TabularIndex, has_destination, state_space_of
from irlkit.tabular.indexed import IndexedTransitions, check_dynamics, last_choices
from irlkit.tabular.policy import TabularPolicy
from irlkit.tabular.reward import TabularReward
from irlkit.training.algorithm import Problem, Result

PAIRS_NEED_PATHS = (
    "These observations are pairs. If they are a state and a destination, use maxent with --model paths."
)
POLYNOMIAL_NOTE = (
    "Polynomials are of coordinates scaled to 0–1, so a weight is for a column's whole range. For weights in your "
    "own units, name the columns in --features."
)


@dataclass(frozen=True, eq=False)
class TabularProblem:
    model: FoundModel
    index: TabularIndex
    features: Features
    steps: IndexedTransitions
    """The demonstrated steps that are choices in the model."""
    notes: list[str]
    has_named_features: bool
    """Whether the features can be built again from their names."""
    formula: str | None = None
    """The features' text, if it reads columns and names no file or code."""

    @property
    def mdp(self) -> TabularMDP:
        return self.model.mdp

    @property
    def discount(self) -> float:
        return self.model.discount

    @cached_property
    def counts(self) -> np.ndarray:
        """How often the expert chose each action in each state."""
        pairs = self.steps.state * self.mdp.n_actions + self.steps.action
        return np.bincount(pairs, minlength=self.mdp.available.size).reshape(self.mdp.available.shape)

    @cached_property
    def initial(self) -> np.ndarray:
        if self.mdp.initial is not None:
            return self.mdp.initial
        first = self.steps.state[np.diff(self.steps.view.episode, prepend=-1) > 0]
        return np.bincount(first, minlength=self.mdp.n_states) / len(first)

    @cached_property
    def last_steps(self) -> IndexedTransitions:
        """Each episode's last choice, whether or not subsampling kept it."""
        return last_choices(self.steps.view.demos, self.mdp, self.index)

    @cached_property
    def units(self) -> np.ndarray:
        """The scale of each feature that makes their discounted sums over an episode comparable.

        A feature of terminal states is collected only once, so it is made to count for a whole episode's
        steps. Otherwise how episodes end would hardly matter beside where they linger.
        """
        living = np.flatnonzero(
            np.repeat(~self.mdp.is_terminal, self.mdp.n_actions if self.features.per_action else 1)
        )
        collected_once = dense(abs(self.features.matrix[living]).sum(0)) == 0
        lengths, discount = self.steps.view.demos.lengths, self.discount
        duration = np.mean(lengths if discount == 1 else (1 - discount**lengths) / (1 - discount))
        return self.features.scale / np.where(collected_once, duration, 1)

    @cached_property
    def unit_features(self) -> Features:
        return self.features.scaled(self.units)

    def with_features(self, named: str) -> "TabularProblem":
        return replace(self, features=build_features(named, self.mdp), has_named_features=True, formula=None)

    def agreement(self, policy: np.ndarray) -> float:
        """The share of demonstrated actions that are the policy's likeliest."""
        return float(np.mean(policy.argmax(1)[self.steps.state] == self.steps.action))

    def linear_result(
        self, weights: np.ndarray, policy: np.ndarray, greedy: np.ndarray | None = None, env_steps: int = 0
    ) -> Result:
        reward = TabularReward.over(self.features, self.index, LinearForm(self.features.names, weights))
        return self.result(
            TabularPolicy(self.index, policy, greedy),
            reward,
            [],
            {"agreement": self.agreement(policy)},
            env_steps,
        )

    def result(
        self,
        policy: Policy,
        reward: Reward,
        metrics: list[Metrics],
        diagnostics: Diagnostics,
        env_steps: int = 0,
    ) -> Result:
        model, notes = self.model, self.notes + diagnostics.pop("notes", [])
        about = {"model": model.source, "states": self.mdp.n_states, "features": len(self.features)}
        coverage = {"coverage": model.estimate.coverage} if model.estimate else {}
        diagnostics = about | coverage | diagnostics | {"notes": notes}
        resolved: Diagnostics = {"discount": model.discount}
        resolved |= {"l2": diagnostics["l2"]} if "l2" in diagnostics else {}
        resolved |= {"features": self.formula} if self.formula else {}
        features = None if self.has_named_features else self.features
        kept = FittedModel(self.mdp, self.index, features, self.formula)
        steps = model.env_steps + env_steps
        return Result(
            policy, metrics, diagnostics, reward, steps, resolved, model=kept if kept.is_small else None
        )


def tabular_problem(
    problem: Problem,
    options: ModelOptions,
    *,
    trips: bool = False,
    only_shape: bool = False,
    seen_only: bool = True,
) -> TabularProblem:
    """Find the model and index the demonstrations in it.

    `trips` allows observations with a destination. `seen_only` keeps a model from the logs to what they show.
    """
    demos = problem.demos
    if has_destination(demos.observation_space) and not trips:
        raise IrlkitError(PAIRS_NEED_PATHS)
    model = find_model(problem, options, only_shape, seen_only)
    index = TabularIndex.of(model.mdp, state_space_of(demos.observation_space))
    index = index.with_destinations() if trips else index
    steps, notes = IndexedTransitions.of(problem.transitions, model.mdp, index), []
    # An environment's masks are only advice, and a model that keeps to what was seen has no need of any.
    if not (problem.task or (model.estimate and seen_only)) and (masks := steps.view.available) is not None:
        model = replace(model, mdp=_with_masks(model.mdp, index, steps, masks))
    mdp = model.mdp
    after_end, unavailable = mdp.is_terminal[steps.state], ~mdp.available[steps.state, steps.action]
    if after_end.any():
        notes.append(
            f"{np.count_nonzero(after_end):,} step(s) are taken in terminal states, and were not used."
        )
    if unavailable.any():
        if not mdp.is_estimated:
            pair = mdp.pair_name(steps.state[unavailable][0], steps.action[unavailable][0])
            raise IrlkitError(f"{pair} is demonstrated, but is not available.")
        notes.append(
            f"{np.count_nonzero(unavailable):,} step(s) whose outcome the logs never show were not used."
        )
    steps = steps[~after_end & ~unavailable]
    if not len(steps.state):
        raise IrlkitError(
            "None of the demonstrated steps is a choice in the model. Are its terminal states right?"
        )
    if model.source in ("given", "environment") and mdp.grid is None and not mdp.is_estimated:
        notes += check_dynamics(mdp, steps)
    if model.estimate and seen_only and not only_shape:
        coverage = model.estimate.coverage
        notes.append(
            f"The dynamics are estimated from the logs, which show {coverage['share_of_their_actions_seen']:.0%} "
            "of the actions in the states that they visit. Unseen actions count as unavailable, so only the "
            f"{coverage['states_with_a_choice']:,} state(s) where several were seen show what the expert prefers."
        )
    if model.estimate and mdp.grid is not None and not np.allclose(mdp.grid.widths, 1) and not seen_only:
        notes.append(
            "Features are taken at the centres of cells, which can bias the weights. --mdp rows does not."
        )
    source, axes = options.features, tuple(demos.schema.observation_columns)
    features = build_features(source, mdp, axes, options.per_action)
    if isinstance(source, str) and is_named(source) and "polynomial" in source:
        notes.append(POLYNOMIAL_NOTE)
    named = mdp.features is None if source is None else isinstance(source, str) and is_named(source)
    is_formula = isinstance(source, str) and not named and not parts_in_model(source, mdp, axes).outside
    return TabularProblem(model, index, features, steps, notes, named, source if is_formula else None)


def _with_masks(
    mdp: TabularMDP, index: TabularIndex, steps: IndexedTransitions, masks: np.ndarray
) -> TabularMDP:
    """Remove from each visited state the actions that the demonstrations' masks rule out there."""
    offered = np.zeros(mdp.available.shape, bool)
    labels = flag_labels(steps.view.demos.action_space).astype(str)
    columns = pd.Index(labels).get_indexer(
        np.broadcast_to(mdp.action_labels, offered.shape).astype(str).ravel()
    )
    # An action that the demonstrations do not know stays as the model has it.
    by_step = np.take_along_axis(
        np.column_stack([masks, np.ones(len(masks), bool)]), columns.reshape(offered.shape)[steps.state], 1
    )
    np.logical_or.at(offered, steps.state, by_step)
    if (varying := (offered[steps.state] != by_step).any(1)).any():
        raise IrlkitError(
            f"The available actions differ between visits to state {mdp.state_name(steps.state[varying][0])}, "
            "which a table cannot hold. Use maxent with --mdp rows."
        )
    return mdp.offering(offered | ~offered.any(1, keepdims=True))


def require_discounting(tabular: TabularProblem) -> TabularProblem:
    if tabular.discount == 1:
        raise IrlkitError("This method needs a discount below 1.")
    return tabular
