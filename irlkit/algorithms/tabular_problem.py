"""Everything that a planning method starts from: the model, its features, and the expert's choices in it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from irlkit.algorithms.find_model import Model, ModelOptions, find_model
from irlkit.envs.mdp import TabularMDP
from irlkit.errors import IrlkitError
from irlkit.models.feature_sources import build_features, is_named
from irlkit.models.features import Features, dense
from irlkit.models.policy import Policy
from irlkit.models.reward import Reward
from irlkit.models.reward_forms import LinearForm
from irlkit.tabular.fitted_model import FittedModel
from irlkit.tabular.index import TabularIndex, has_destination, state_space_of
from irlkit.tabular.indexed import IndexedTransitions, check_dynamics
from irlkit.tabular.policy import TabularPolicy
from irlkit.tabular.reward import TabularReward
from irlkit.training.algorithm import Problem, Result


@dataclass(frozen=True, eq=False)
class TabularProblem:
    model: Model
    index: TabularIndex
    features: Features
    steps: IndexedTransitions
    """Those that are a choice in the model."""
    notes: list[str]
    has_named_features: bool
    """Whether their names are enough to build them again."""

    @property
    def mdp(self) -> TabularMDP:
        return self.model.mdp

    @property
    def discount(self) -> float:
        return self.model.discount

    @cached_property
    def counts(self) -> np.ndarray:
        """(S, A): how often the expert chose each action."""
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
        every = IndexedTransitions.of(self.steps.view.demos.transitions(), self.mdp, self.index)
        choices = every[~self.mdp.is_terminal[every.state]]
        return choices[np.diff(choices.view.episode, append=-1) != 0]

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
        duration = np.mean((1 - self.discount**self.steps.view.demos.lengths) / (1 - self.discount))
        return self.features.scale / np.where(collected_once, duration, 1)

    @cached_property
    def unit_features(self) -> Features:
        return self.features.scaled(self.units)

    def with_features(self, named: str) -> "TabularProblem":
        return replace(self, features=build_features(named, self.mdp), has_named_features=True)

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
        metrics: list[dict[str, Any]],
        diagnostics: dict[str, Any],
        env_steps: int = 0,
    ) -> Result:
        model, notes = self.model, self.notes + diagnostics.pop("notes", [])
        about = {"model": model.source, "states": self.mdp.n_states, "features": len(self.features)}
        coverage = {"coverage": model.coverage} if model.coverage else {}
        diagnostics = about | coverage | diagnostics | {"notes": notes}
        resolved = {"discount": model.discount} | {
            name: diagnostics[name] for name in ("l2",) if name in diagnostics
        }
        kept = FittedModel(self.mdp, self.index, None if self.has_named_features else self.features)
        steps = model.env_steps + env_steps
        return Result(
            policy, metrics, diagnostics, reward, steps, resolved, model=kept if kept.is_small else None
        )


def place(
    problem: Problem, options: ModelOptions, *, trips: bool = False, only_shape: bool = False
) -> TabularProblem:
    """`trips` is for the path model, whose observations may carry a destination."""
    demos = problem.demos
    if has_destination(demos.observation_space) and not trips:
        raise IrlkitError(
            "These observations are pairs. If they are a state and a destination, use maxent with --model paths."
        )
    model = find_model(problem, options, only_shape=only_shape)
    mdp = model.mdp
    index = TabularIndex.of(mdp, state_space_of(demos.observation_space))
    index = index.with_destinations() if trips else index
    steps, notes = IndexedTransitions.of(problem.transitions, mdp, index), []
    after_end, closed = mdp.is_terminal[steps.state], ~mdp.available[steps.state, steps.action]
    if after_end.any():
        notes.append(
            f"{np.count_nonzero(after_end):,} step(s) are taken in terminal states, and were not used."
        )
    if closed.any():
        if model.source != "logs":
            pair = mdp.pair_name(steps.state[closed][0], steps.action[closed][0])
            raise IrlkitError(f"{pair} is demonstrated, but is not available.")
        notes.append(f"{np.count_nonzero(closed):,} step(s) whose outcome the logs never show were not used.")
    steps = steps[~after_end & ~closed]
    if not len(steps.state):
        raise IrlkitError(
            "None of the demonstrated steps is a choice in the model. Are its terminal states right?"
        )
    if model.source in ("given", "environment") and mdp.grid is None:
        notes += check_dynamics(mdp, steps)
    if model.coverage and not only_shape:
        notes.append(
            f"The dynamics are estimated from the logs, which show {model.coverage['share_of_their_actions_seen']:.0%} "
            "of the actions in the states that they visit. Unseen actions count as unavailable, so only the "
            f"{model.coverage['states_with_a_choice']:,} state(s) where several were seen tell what the expert prefers."
        )
    features = build_features(
        options.features, mdp, tuple(demos.schema.observation_columns), options.per_action
    )
    source = options.features
    if isinstance(source, str) and is_named(source) and "polynomial" in source:
        notes.append(
            "Polynomials are of coordinates scaled to 0–1, so a weight is for a column's whole range."
        )
    named = mdp.features is None if source is None else isinstance(source, str) and is_named(source)
    return TabularProblem(model, index, features, steps, notes, named)


def require_discounting(setting: TabularProblem) -> TabularProblem:
    if setting.discount == 1:
        raise IrlkitError("This method needs a discount below 1.")
    return setting
