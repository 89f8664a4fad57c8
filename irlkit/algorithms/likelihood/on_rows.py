"""maxent on the rows of a log: set up the features, and repeat the pseudo-likelihood step of ccp.py."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import log_softmax, logsumexp, softmax

from irlkit.algorithms.likelihood.causal import Choices
from irlkit.algorithms.likelihood.ccp import LogitSolution, PseudoLikelihood, Sample
from irlkit.algorithms.likelihood.estimation import Estimator, Linear, Optimum, per_step
from irlkit.algorithms.likelihood.options import Options
from irlkit.algorithms.likelihood.selection import Selection, Selector
from irlkit.algorithms.likelihood.weighting import sampling_weights
from irlkit.data.spaces import Label
from irlkit.data.transitions import Transitions
from irlkit.errors import IrlkitError, listing
from irlkit.models.reward_forms import LinearForm
from irlkit.progress import Advance, Diagnostics, Metrics
from irlkit.rows.basis import times
from irlkit.rows.dynamics import Dynamics, entropy, has_settled
from irlkit.rows.features import RowFeatures
from irlkit.rows.inputs import FormulaInputs, action_labels
from irlkit.rows.logs import MAX_SEARCH_ROWS, Rows, logged_behaviour
from irlkit.rows.reward import LinearRowReward, RowPolicy
from irlkit.training.algorithm import Problem, Result

_FEW_OUTCOMES = 3
_MAX_ROUNDS, _MAX_STEPS = 5, 25


def fit_on_rows(problem: Problem, options: Options, discount: float, advance: Advance) -> Result:
    view, source = problem.transitions, options.features
    rows = Rows.of(view, options.horizon, sampling_weights(options.sampling_weights, view))
    offered = (
        np.full(len(view), rows.n_actions) if rows.available is None else rows.available[rows.state].sum(1)
    )
    if not (chance := -float(np.average(np.log(offered), weights=rows.sampling_weight))):
        raise IrlkitError(
            "The expert never had a choice: each row offers one action. No reward can be estimated."
        )
    if options.hidden and (rows.available is not None or rows.sampling_weight is not None):
        raise IrlkitError("A neural reward on rows takes no masks and no sampling weights. Fit a linear one.")
    if source is None:
        source = "columns" if options.hidden else _candidates(rows, discount, options.per_action)
    behaviour = (
        logged_behaviour(rows)
        if discount
        else lambda x: np.full((len(x), rows.n_actions), 1 / rows.n_actions)
    )
    rows = rows.with_twins(behaviour) if discount else rows
    features, inputs = RowFeatures.fit(source, problem.demos.schema, rows.obs, options.per_action)
    sample = Sample(rows, inputs, rows.logged_policy(behaviour))
    formulas = [each for each in features.inputs if isinstance(each, FormulaInputs)]
    for formula in formulas if view.available is not None else ():
        formula.features(view.masked_obs)  # Refuses what is not finite for an action on offer.
    training, held_out = _split(sample, problem.transitions, options.holdout, problem.rng)
    resolved: dict[str, Any] = {"discount": discount, "select": options.selects}
    if isinstance(source, str) and len(features.inputs) == len(formulas) == 1:
        resolved["features"] = source
    if options.hidden:
        from irlkit.algorithms.likelihood.anchored import Classifier, estimate_anchored

        anchor, resolved["anchor"] = _anchor(rows, options.anchor)
        names = [f"input {k}" for k in range(inputs.shape[1])]
        classifier = Classifier(names, options.hidden, options.max_iterations, problem.rng, advance)
        samples, metrics = (sample, training, held_out), classifier.metrics
        policy, diagnostics = estimate_anchored(
            classifier, features, samples, anchor, options.anchor_reward, discount, options.l2
        )
        diagnostics["notes"].append(
            f"Choices fix a neural reward only up to shaping. This one takes the mean reward of "
            f"{listing(resolved['anchor'])} to be {options.anchor_reward:g} in every state. If you know better, "
            "give --anchor and --anchor-reward: what-ifs about the dynamics depend on them."
        )
    else:
        constants = np.flatnonzero([name == "step" or name.startswith("action: ") for name in features.names])
        kept = tuple(constants.tolist()) if options.selects else None
        ccp = CCP(discount, options.l2, kept, options.max_iterations, advance, options.fixed or {})
        (policy, diagnostics), metrics = ccp.estimate(features, sample, training, held_out), ccp.metrics

    outcomes = np.bincount(rows.executed, rows.weight > 0, rows.n_actions)
    if discount and (unknown := np.array(action_labels(rows.columns.schema))[outcomes < _FEW_OUTCOMES]).size:
        diagnostics["notes"].append(unknown_outcomes_note(unknown))
    about = {
        "model": "rows",
        "features": len(features),
        "log_likelihood_of_chance": chance,
    }
    if rows.is_exogenous is not None:
        about["exogenous"] = [
            name for name, flag in zip(rows.columns.names, rows.is_exogenous, strict=False) if flag
        ]
    resolved["l2"] = options.l2 if options.selects else diagnostics["l2"]
    return Result(policy, metrics, about | diagnostics, policy.reward, resolved=resolved)


@dataclass(frozen=True, eq=False)
class Fit:
    model: PseudoLikelihood
    optimum: Optimum
    is_nested: bool = False
    """Whether the pseudo-likelihood steps reached their fixed point."""

    @cached_property
    def weights(self) -> np.ndarray:
        return self.model.weights(self.optimum.parameters)

    @property
    def policy(self) -> np.ndarray:
        assert isinstance(self.optimum.solution, LogitSolution)
        return self.optimum.solution.policy

    def q_values(self, sample: Sample) -> np.ndarray:
        return sample.q_values(
            self.model.features.loadings @ self.weights, self.model.continuation(self.weights)
        )


@dataclass
class CCP:
    """The nested pseudo-likelihood estimator of a linear reward."""

    discount: float
    l2: float | None
    kept: tuple[int, ...] | None
    """To select among the features, those that are always kept. None uses them all."""
    max_iterations: int | None
    advance: Advance
    fixed: Mapping[str, float] = field(default_factory=dict)
    metrics: list[Metrics] = field(default_factory=list)
    stage: str = "search"

    def estimate(
        self, features: RowFeatures, sample: Sample, training: Sample, held_out: Sample | None
    ) -> tuple[RowPolicy, Diagnostics]:
        """Choose the basis, penalty and features on the training rows, and then fit on all."""
        fit, selected = self._search(features, training, held_out)
        scores = {}
        if held_out:
            solution = LogitSolution(log_softmax(fit.q_values(held_out), 1))
            scores["held_out_log_likelihood"] = per_step(solution, held_out.choices)
        if sample is not training:
            self.stage = "final"
            dynamics = Dynamics(sample.rows, fit.model.dynamics.basis, self.discount)
            policy = softmax(fit.q_values(sample), 1) if fit.is_nested else sample.logged
            fit = self._nested(self._step(dynamics, policy, sample, fit.model.features, fit.optimum), sample)

        form, diagnostics = self._estimator(fit.model).conclude(
            fit.optimum, sample.choices, fit.model.dynamics_covariance(fit.optimum, fit.weights)
        )
        assert isinstance(form, LinearForm)
        diagnostics |= scores | {"basis_terms": len(fit.model.dynamics.basis), "nested": fit.is_nested}
        diagnostics |= {"selected": form.names} if selected else {}
        if not fit.is_nested:
            diagnostics["notes"].append(
                "The nested pseudo-likelihood did not converge, so these are the two-step estimates, from the logged "
                "choice probabilities. The features may miss something, or the discount may be too high."
            )
        reward = LinearRowReward(features, form.among(features.names, self.fixed))
        return RowPolicy(reward, fit.model.continuation(fit.weights)), diagnostics

    def _search(self, features: RowFeatures, training: Sample, held_out: Sample | None) -> tuple[Fit, bool]:
        policy = training.logged
        mean_features = sum(
            policy[:, [a]] * times(training.inputs, features.loadings[:, a]) for a in range(policy.shape[1])
        )
        dynamics = training.first_dynamics(self.discount).grown(
            np.column_stack([mean_features, entropy(policy)])
        )
        fit = self._grown(self._step(dynamics, policy, training, features, None), policy, training, held_out)
        selection = None
        if self.kept is not None and (
            selection := self._selector(fit.model).select(fit.optimum, training.choices)
        ):
            features = features.subset(np.sort(selection.indices))
            fit = self._step(fit.model.dynamics, policy, training, features, None)
        fit = self._nested(fit, training)
        if fit.is_nested and (grown := self._grown(fit, fit.policy, training, held_out)) is not fit:
            fit = again if (again := self._nested(grown, training)).is_nested else fit
        return fit, selection is not None

    def _estimator(self, model: PseudoLikelihood) -> Estimator:
        return Estimator(model, self.max_iterations, self.advance, self.metrics, self.stage)

    def _selector(self, model: PseudoLikelihood) -> Selector:
        def dynamics_covariance(selection: Selection, choices: Choices) -> np.ndarray | None:
            weights = np.zeros(len(model.features))
            weights[selection.indices] = selection.optimum.parameters
            return model.dynamics_covariance(selection.optimum, weights / model.features.scale)

        return Selector(
            self._estimator(model), model.regressors, self.l2, dynamics_covariance, self.kept or ()
        )

    def _step(
        self,
        dynamics: Dynamics,
        policy: np.ndarray,
        sample: Sample,
        features: RowFeatures,
        start: Optimum | None,
    ) -> Fit:
        """Maximise the pseudo-likelihood for one policy."""
        model = PseudoLikelihood(dynamics, policy, sample.inputs, features, self.fixed)
        estimator, choices = self._estimator(model), sample.choices
        family = Linear(model.regressors, max_unpenalised=max(32, len(sample.rows.state) // 50))
        if start and (optimum := estimator.refit(start, choices, family)).converged:
            return Fit(model, optimum)
        return Fit(model, estimator.fit(family, choices, None, self.l2))

    def _grown(self, fit: Fit, policy: np.ndarray, training: Sample, held_out: Sample | None) -> Fit:
        """Grow the basis for the fitted values and refit, while the held-out TD error falls."""
        for _ in range(_MAX_ROUNDS):
            check = (held_out.rows, logsumexp(fit.q_values(held_out), 1)) if held_out else None
            dynamics = fit.model.dynamics.fitted_to(fit.model.values(fit.weights), check)
            if dynamics is fit.model.dynamics:
                break
            fit = self._step(dynamics, policy, training, fit.model.features, fit.optimum)
        return fit

    def _nested(self, first: Fit, sample: Sample) -> Fit:
        """Repeat the step with its own policy until that settles. If it does not, return the first."""
        fit = first
        for _ in range(_MAX_STEPS if self.discount else 0):
            policy = fit.policy
            fit = self._step(fit.model.dynamics, policy, sample, fit.model.features, fit.optimum)
            if has_settled(fit.policy, policy):
                return replace(fit, is_nested=True)
        return replace(first, is_nested=not self.discount)


def unknown_outcomes_note(actions: Any) -> str:
    return (
        f"In many states, the logs do not show what follows the action(s) {listing(actions)}. The fit assumes an "
        "outcome, and widens the intervals of weights that depend on it. If you know the dynamics, give --mdp."
    )


def _candidates(rows: Rows, discount: float, per_action: bool) -> str:
    """Name the features to select among when none are given."""
    if per_action:
        return "step+columns"
    of_the_state = ["columns"] + ["step"] * bool(rows.terminated.any())
    return "+".join(["action", "columns:action", *(of_the_state if discount else ())])


def _split(
    sample: Sample, view: Transitions, holdout: float, rng: np.random.Generator
) -> tuple[Sample, Sample | None]:
    """Take the training and the held-out rows, by episode, with at most `MAX_SEARCH_ROWS` of each."""
    held_out = np.isin(view.steps, view.split(holdout if len(view) > 1 else 0, rng)[1].steps)

    def some(mask: np.ndarray) -> Sample:
        steps = np.flatnonzero(mask)
        # Stretches of consecutive steps share their observations, which halves the work.
        stretches = rng.permutation(1 + len(steps) // 20)[: MAX_SEARCH_ROWS // 20 + 1]
        steps = steps[np.isin(np.arange(len(steps)) // 20, stretches)]
        return sample if len(steps) == len(mask) else sample.take(steps)

    return some(~held_out), some(held_out) if held_out.any() else None


def _anchor(rows: Rows, given: tuple[str | int, ...]) -> tuple[np.ndarray, list[Label]]:
    """Return equal probabilities over the anchor actions, and their labels. The default is the commonest action."""
    labels = action_labels(rows.columns.schema)
    texts = [str(label) for label in labels]
    chosen = [texts.index(str(each)) for each in given] or [int(np.bincount(rows.action).argmax())]
    is_anchor = np.isin(np.arange(len(labels)), chosen)
    return is_anchor / is_anchor.sum(), [labels[k] for k in np.flatnonzero(is_anchor)]
