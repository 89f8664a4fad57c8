"""One type's reward, fitted to choices that each count by the probability that they are that type's."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from scipy import sparse
from scipy.special import entr

from irlkit.algorithms.likelihood.causal import ChoiceModel, Choices, TabularSolution, WithKnownReward
from irlkit.algorithms.likelihood.ccp import LogitSolution, PseudoLikelihood
from irlkit.algorithms.likelihood.estimation import Estimator, Linear, Optimum
from irlkit.algorithms.likelihood.on_rows import fit_on_rows
from irlkit.algorithms.likelihood.on_table import dynamics_covariance
from irlkit.algorithms.likelihood.options import Options
from irlkit.algorithms.likelihood.weighting import split_fixed
from irlkit.algorithms.tabular_problem import TabularProblem
from irlkit.data.availability import with_mask
from irlkit.data.transitions import Transitions
from irlkit.models.feature_sources import build_features
from irlkit.models.reward_forms import LinearForm
from irlkit.progress import Advance
from irlkit.rows.dynamics import Dynamics
from irlkit.rows.logs import Rows, logged_behaviour
from irlkit.rows.reward import LinearRowReward, RowPolicy
from irlkit.runs.mixed import TypePolicy, TypeReward
from irlkit.tabular.reward import TabularReward
from irlkit.training.algorithm import Problem, Result

_LBFGS_STEPS = 15


@dataclass(frozen=True, eq=False)
class TypeFit:
    model: ChoiceModel
    family: Linear
    optimum: Optimum
    choices: Choices
    """Those that it was fitted to, with their weights."""
    log_probs: np.ndarray
    """Of every step's choice."""


class TypeFitter(ABC):
    def __init__(
        self, view: Transitions, situations: tuple[np.ndarray, ...], names: list[str], l2: float
    ) -> None:
        """`situations` has each step's context, state and action."""
        self.view, self.names, self.l2 = view, names, l2
        context, state, action = situations
        self._choices = Choices.tally(context, state, action, np.arange(len(view)))
        self.choice_of_step = self._choices.by_episode.indices

    def improved(self, earlier: TypeFit | None, weights: np.ndarray) -> TypeFit:
        """Raise the weighted likelihood by one Newton step, which is all that the M-step of EM needs."""
        model, family = self._model_after(earlier)
        counts = sparse.csr_array((weights @ self._choices.by_episode)[None])
        choices = replace(self._choices, by_episode=counts)
        steps = (1 if earlier else 4) * (1 if family.suits_newton else _LBFGS_STEPS)
        start = earlier.optimum.parameters if earlier else family.start(model)
        optimum = Estimator(model, steps, lambda *_: None).maximise(family, choices, self.l2, start)
        log_probs = optimum.solution.log_probabilities(choices)[self.choice_of_step]
        return TypeFit(model, family, optimum, choices, log_probs)

    @abstractmethod
    def _model_after(self, earlier: TypeFit | None) -> tuple[ChoiceModel, Linear]: ...

    @abstractmethod
    def dynamics_covariance(self, fit: TypeFit) -> np.ndarray | None:
        """Return the covariance that estimated dynamics add to the type's gradient."""

    @abstractmethod
    def member(self, fit: TypeFit, form: LinearForm) -> tuple[TypePolicy, TypeReward]: ...


class TableFitter(TypeFitter):
    def __init__(
        self, tabular: TabularProblem, model: ChoiceModel, context: np.ndarray, options: Options, l2: float
    ) -> None:
        self._tabular, steps, features = tabular, tabular.steps, tabular.features
        self._model = model
        free, fixed = split_fixed(features.names, options.fixed or {})
        self._family, self._known = Linear(features.subset(free)), features.reward(fixed)
        super().__init__(steps.view, (context, steps.state, steps.action), features.names, l2)

    def _model_after(self, earlier: TypeFit | None) -> tuple[ChoiceModel, Linear]:
        # A model plans from its last values, so each type has a copy.
        model = earlier.model if earlier else WithKnownReward(copy.copy(self._model), self._known)
        return model, self._family

    def dynamics_covariance(self, fit: TypeFit) -> np.ndarray | None:
        return dynamics_covariance(self._tabular, fit.optimum, fit.choices)

    def member(self, fit: TypeFit, form: LinearForm) -> tuple[TypePolicy, TypeReward]:
        index = self._tabular.index
        policy = cast(TabularSolution, fit.optimum.solution).policy(index)
        return cast(TypePolicy, policy), TabularReward.over(self._tabular.features, index, form)


class RowFitter(TypeFitter):
    """The types share the regressions of what follows an action. Each M-step is also a pseudo-likelihood step."""

    def __init__(
        self, view: Transitions, single: RowPolicy, options: Options, discount: float, l2: float
    ) -> None:
        """`single` is the policy of one reward for all, whose features and basis are reused."""
        rows = Rows.of(view, options.horizon)
        rows = rows.with_twins(logged_behaviour(rows)) if discount else rows
        self._features, self._fixed = single.reward.features, options.fixed or {}
        self._inputs = self._features.inputs_of(rows.obs)
        self._dynamics = Dynamics(rows, single.continuation.basis, discount)
        self._first = self._following(
            single.action_probabilities(with_mask(rows.obs, rows.available), rows.time)
        )
        super().__init__(view, (np.zeros_like(rows.state), rows.state, rows.action), self._features.names, l2)

    def _model_after(self, earlier: TypeFit | None) -> tuple[ChoiceModel, Linear]:
        if earlier is None or not self._dynamics.discount:
            return self._first
        return self._following(cast(LogitSolution, earlier.optimum.solution).policy)

    def _following(self, policy: np.ndarray) -> tuple[PseudoLikelihood, Linear]:
        model = PseudoLikelihood(self._dynamics, policy, self._inputs, self._features, self._fixed)
        return model, Linear(model.regressors)

    def dynamics_covariance(self, fit: TypeFit) -> np.ndarray | None:
        model = cast(PseudoLikelihood, fit.model)
        if_alone = model.dynamics_covariance(fit.optimum, model.weights(fit.optimum.parameters))
        return None if if_alone is None else if_alone * (fit.choices.counts.sum() / len(self.view)) ** 2

    def member(self, fit: TypeFit, form: LinearForm) -> tuple[TypePolicy, TypeReward]:
        reward = LinearRowReward(self._features, form)
        return RowPolicy(reward, cast(PseudoLikelihood, fit.model).continuation(form.weights)), reward


def table_fitter(
    tabular: TabularProblem,
    model: ChoiceModel,
    context: np.ndarray,
    options: Options,
    fit_one: Callable[[TabularProblem, Options], Result],
) -> tuple[TypeFitter, Result]:
    """Fit one reward for all, which settles the features and the penalty, and set up the types' fits."""
    # A graph with no columns gets a weight for each node.
    if options.features is None and tabular.features.names == ["step"] and options.model == "causal":
        tabular = replace(tabular.with_features("one-hot"), has_named_features=False)
    single = fit_one(tabular, options)
    if (selected := single.diagnostics.get("selected")) is not None:
        features = cast(TabularReward, single.reward).find_features()
        assert features
        kept = np.flatnonzero([name in selected or name.startswith("action: ") for name in features.names])
        candidates = [features.subset(kept) if selected else features]
        if (
            options.features is None
            and tabular.model.estimate
            and np.asarray(tabular.mdp.states).dtype.kind != "U"
        ):
            # A selection for one reward picks states to patch over the types' differences, so the columns go first.
            source = "action+columns" if tabular.discount else "action+columns:action"
            candidates.insert(
                0,
                build_features(
                    source, tabular.mdp, tuple(tabular.steps.view.demos.schema.observation_columns)
                ),
            )
        by_frequency = -entr(tabular.counts.sum(0) / tabular.counts.sum()).sum()
        least = 0.7 * single.diagnostics["log_likelihood_per_step"] + 0.3 * by_frequency
        for each in candidates:
            tabular = replace(tabular, features=each, has_named_features=False)
            single = fit_one(tabular, options.model_copy(update={"select": False}))
            if single.diagnostics["log_likelihood_per_step"] > least:
                break
    return TableFitter(tabular, model, context, options, single.diagnostics["l2"]), single


def row_fitter(
    problem: Problem, options: Options, discount: float, advance: Advance
) -> tuple[TypeFitter, Result]:
    """Fit one reward for all on rows, and set up the types' fits.

    Every feature is kept, since opposite tastes cancel in one reward.
    """
    single = fit_on_rows(problem, options.model_copy(update={"select": False}), discount, advance)
    policy, l2 = cast(RowPolicy, single.policy), single.diagnostics["l2"]
    return RowFitter(problem.transitions, policy, options, discount, l2), single
