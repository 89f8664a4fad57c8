"""What a planning method starts from: a model, its features, and the demonstrated choices in it."""

import copy
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium.spaces import Discrete
from pydantic import Field, PositiveInt

from irlkit.data.availability import flag_labels
from irlkit.data.demos import Demos
from irlkit.data.schema import Schema
from irlkit.data.spaces import Categories, Label, discrete_values
from irlkit.envs.env_table import DEFAULT_DISCOUNT, discount_of, has_table, read_table
from irlkit.envs.mdp import MAX_GRID_AXES, TabularMDP, has_few_states
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError, listing
from irlkit.models.feature_sources import build_features, parts_in_model
from irlkit.models.feature_specs import check_source, is_named
from irlkit.models.features import Features, dense
from irlkit.models.policy import Policy
from irlkit.models.reward import Reward
from irlkit.models.reward_forms import LinearForm
from irlkit.options import Input
from irlkit.progress import Diagnostics, Metrics
from irlkit.tabular.discretise import can_discretise, discretise_within
from irlkit.tabular.estimate import Estimate, estimate_mdp
from irlkit.tabular.fitted_model import FittedModel
from irlkit.tabular.index import TabularIndex, has_destination, state_space_of
from irlkit.tabular.indexed import IndexedTransitions, check_dynamics, last_choices
from irlkit.tabular.mdp_sources import read_mdp
from irlkit.tabular.policy import TabularPolicy
from irlkit.tabular.reward import TabularReward
from irlkit.training.algorithm import FitOptions, Problem, Result

PAIRS_NEED_PATHS = (
    "These observations are pairs. If they are a state and a destination, use maxent with --model paths."
)


POLYNOMIAL_NOTE = (
    "Polynomials are of coordinates scaled to 0–1, so a weight is for a column's whole range. For weights in your "
    "own units, name the columns in --features."
)


class ModelOptions(FitOptions):
    sources: ClassVar[tuple[str, ...]] = ("logs",)
    """The words that `mdp` takes in place of a file."""

    mdp: Input = None
    """The model: a table of transitions or of a graph's edges, an .npz of arrays, or "logs" to estimate it.
    By default the environment's table, else a discretised simulator, else the logs."""
    terminal: tuple[str | int, ...] = ()
    """States where episodes end, for a model given as a file."""
    features: Input = None
    """A formula of columns, one-hot, step, action, grid:N, rbf:N or polynomial:N, joined by +; a table; or
    file.py:function. By default the model's own, else one-hot for discrete states and rbf for continuous ones."""
    per_action: bool = False
    """Give each action its own weight for each feature."""
    bins: PositiveInt | None = None
    """Cells along each axis of a continuous observation."""
    discount: float | None = Field(default=None, ge=0, le=1)
    """By default the environment's `discount` attribute, if it has one and no model is given, else 0.99."""

    @property
    def has_given_model(self) -> bool:
        return self.mdp is not None and not (isinstance(self.mdp, str) and self.mdp in self.sources)

    def check(self, demos: Demos, task: Task | None) -> None:
        if self.has_given_model and isinstance(self.mdp, str | os.PathLike) and not Path(self.mdp).is_file():
            raise IrlkitError(f"The model's file {self.mdp} does not exist.")
        if self.terminal and not self.has_given_model:
            raise IrlkitError("--terminal goes with a model that is given as a file.")
        if isinstance(self.features, str | os.PathLike):
            has_model = self.has_given_model or (self.mdp is None and task is not None)
            check_source(os.fspath(self.features), demos.schema, has_model)


@dataclass(frozen=True)
class FoundModel:
    mdp: TabularMDP
    source: str
    discount: float = DEFAULT_DISCOUNT
    env_steps: int = 0
    estimate: Estimate | None = None


def find_model(problem: Problem, options: ModelOptions, only_shape: bool, seen_only: bool) -> FoundModel:
    """Find the model: the user's, the environment's table, a discretised simulator, or one from the logs.

    `only_shape` is for solvers that step the simulator, and need the states but not the dynamics.
    """
    model = None
    if options.has_given_model:
        model = FoundModel(with_labels(as_mdp(options.mdp, options.terminal), problem.demos.schema), "given")
    elif problem.task and options.mdp is None:
        with problem.task.make() as env:
            model = _of_environment(env, options, only_shape)
    model = model or _from_logs(problem, options, seen_only)
    return model if options.discount is None else replace(model, discount=options.discount)


def default_discount(task: Task | None) -> float:
    discount = DEFAULT_DISCOUNT
    if task:
        with task.make() as env:
            discount = discount_of(env)
    return discount


def as_mdp(source: object, terminal: tuple[Label, ...] = ()) -> TabularMDP:
    if isinstance(source, str | os.PathLike | pd.DataFrame):
        return read_mdp(source, terminal)
    if isinstance(source, TabularMDP):
        if terminal:
            raise IrlkitError("Give the terminal states to the TabularMDP itself.")
        return source
    return TabularMDP(source, terminal=list(map(int, terminal)))


def with_labels(mdp: TabularMDP, schema: Schema) -> TabularMDP:
    """Give a model that has no labels the demonstrations' text labels, in their order."""
    mdp = copy.copy(mdp)
    for name, space, count in (
        ("states", state_space_of(schema.observation_space), mdp.n_states),
        ("actions", schema.action_space, mdp.n_actions),
    ):
        if getattr(mdp, name) is not None or not isinstance(space, Discrete):
            continue
        if isinstance(space, Categories) and space.labels.dtype.kind == "U":
            if space.n != count:
                raise IrlkitError(
                    f"The model has {count} {name} and the demonstrations {space.n} ({listing(space.labels)}), so "
                    f"they cannot be matched. Name the model's with `{name}`."
                )
            setattr(mdp, name, space.labels)
        elif space.n == count and not isinstance(space, Categories):
            # The numbers cover the model, although they may not start at 0.
            setattr(mdp, name, discrete_values(space))
    return mdp


def _of_environment(env: gym.Env, options: ModelOptions, only_shape: bool) -> FoundModel | None:
    discount = discount_of(env)
    if has_table(env):
        return FoundModel(read_table(env)[0], "environment", discount)
    if only_shape or not can_discretise(env):
        return None
    mdp, _, steps = discretise_within(env, options.bins, options.steps, options.seed)
    return FoundModel(mdp, "discretised", discount, steps)


def _from_logs(problem: Problem, options: ModelOptions, seen_only: bool) -> FoundModel:
    demos = problem.demos
    if not (has_few_states(demos.observation_space) and isinstance(demos.action_space, Discrete)):
        raise IrlkitError(
            f"A model can be estimated only for one discrete action, and discrete states or at most {MAX_GRID_AXES} "
            f"numbers. These demonstrations have {demos.observation_space} and {demos.action_space}. Give --mdp."
        )
    estimate = estimate_mdp(problem.transitions, options.bins, seen_only=seen_only)
    return FoundModel(estimate.mdp, "logs", default_discount(problem.task), estimate=estimate)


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
