"""maxent for continuous actions, from logs alone: choose the features and the form of the noise, and fit."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations
from keyword import iskeyword

import numpy as np
from scipy.special import chdtrc

from irlkit.algorithms.likelihood.causal import Choices, Derivatives
from irlkit.algorithms.likelihood.inference import Inference, independent_units, infer
from irlkit.algorithms.likelihood.local import LocalFit, LocalModels, standardised
from irlkit.algorithms.likelihood.local_models import ControlLog
from irlkit.algorithms.likelihood.options import Options
from irlkit.data.schema import Schema
from irlkit.data.spaces import leaves
from irlkit.errors import IrlkitError
from irlkit.models.continuous import (
    FormulaReward,
    Polynomial,
    PolynomialPolicy,
    as_leaves,
    as_matrix,
    evaluate_terms,
)
from irlkit.models.features import Features
from irlkit.models.formulas import split_sum
from irlkit.models.linear_reward import LinearReward, ObservationFeatures
from irlkit.models.reward import Reward
from irlkit.models.reward_forms import LinearForm
from irlkit.progress import Advance, Metrics
from irlkit.training.algorithm import Problem, Result

_MAX_DEFAULT_TERMS = 50
_SHARE_OF_THE_LIKELIHOOD = 0.01
"""Where the noise has a shape of its own, this much of the local likelihood is kept, to set the reward's scale."""
_NEGLIGIBLE = 2e-3
"""A share of the actions' variance that errors in the fitted dynamics can leave unexplained."""
_DRAWS = 30

Candidate = tuple[list[str], Callable[[np.ndarray], np.ndarray], Callable[[LinearForm], Reward]]
"""The names of some features, the function that computes them, and what makes a reward of their weights."""


def fit_on_controls(problem: Problem, options: Options, advance: Advance) -> Result:
    schema, discount = problem.demos.schema, 1.0 if options.discount is None else options.discount
    log = ControlLog(problem.transitions, discount, options.horizon, problem.rng)
    best: tuple[float, LocalFit, Candidate] | None = None
    metrics: list[Metrics] = []
    for candidate in _candidates(options.features, log, schema):
        fit = _fit(_start(log.models(candidate[1]), best[1] if best else None), options.max_iterations or 60)
        score = _log_probs(fit).sum() - len(fit.weights) * np.log(len(log.x)) / 2
        metrics.append({"iteration": len(metrics), "log_likelihood": _log_probs(fit).mean()})
        advance(1, f"{len(fit.weights)} features")
        if best is None or score > best[0]:
            best = score, fit, candidate
        if _explains_the_mean(fit, log):
            break
    assert best
    _, fit, (names, _, reward_of) = best

    inference, action_scale = _infer(fit, names, log, problem.rng), log.scale[log.x.shape[1] :]
    mean = Polynomial.fit(log.x, log.u + fit.policy.offsets * action_scale, log.degree)
    errors = log.u - mean(log.x)
    log_probs = _log_probs(fit) - np.log(action_scale).sum()
    diagnostics = {
        "model": "local",
        "why": "the actions are continuous",
        "discount": discount,
        "dynamics": "linear" if log.degree == 1 else f"a polynomial of degree {log.degree}",
        "noise": "as the reward implies" if fit.share == 1 else "of a shape of its own",
        "features": len(names),
        "explains_the_mean": _explains_the_mean(fit, log),
        "converged": fit.converged,
        "l2": 0.0,
        "decisions": len(log_probs),
        "parameters": round(inference.parameters),
        "log_likelihood": float(log_probs.sum()),
        "log_likelihood_per_step": float(log_probs.mean()),
        "log_likelihood_of_chance": float(_gaussian_log_probs(log.u - log.u.mean(0)).mean()),
        "unidentified": inference.unidentified,
        "notes": inference.notes + _notes(fit, log),
    }
    policy = PolynomialPolicy(schema, mean, errors.T @ errors / len(errors))
    return Result(policy, metrics, diagnostics, reward_of(inference.form), resolved={"discount": discount})


def _candidates(source: object, log: ControlLog, schema: Schema) -> Iterator[Candidate]:
    """Yield the given features or else, in turn: the squares, those with the columns themselves, and all products."""
    columns = schema.observation_columns + schema.action_columns
    if source is None:
        varying = [name for name, spread in zip(columns, np.ptp(log.points, axis=0), strict=True) if spread]
        plain = [name if name.isidentifier() and not iskeyword(name) else f"`{name}`" for name in varying]
        squares = [f"{name}**2" for name in plain]
        larger = [squares + plain, squares + plain + [f"{a}*{b}" for a, b in combinations(plain, 2)]]
        sets = [squares, *(terms for terms in larger if len(terms) <= _MAX_DEFAULT_TERMS)]
    elif isinstance(source, str) and ":" not in source:
        sets = [list(dict.fromkeys(split_sum(source, columns)))]
    elif isinstance(source, str) or callable(source):
        own, n = ObservationFeatures.fitted(source, log.steps, schema.action_space), log.x.shape[1]

        def compute(points: np.ndarray) -> np.ndarray:
            return own(
                as_leaves(schema.observation_space, points[:, :n]),
                as_leaves(schema.action_space, points[:, n:]),
            )

        yield own.names, compute, partial(LinearReward, own)
        return
    else:
        raise IrlkitError(
            "For continuous actions, features are a sum of terms like `x**2 + u**2`, or a function."
        )
    for terms in sets:
        yield terms, partial(evaluate_terms, terms, schema), partial(FormulaReward, schema)


def _start(models: LocalModels, smaller: LocalFit | None) -> LocalFit:
    """Start from the fit of fewer features, or else from a cost that is like a sum of squares, scaled to the noise."""
    hessians, n = models.hessians.mean(0), models.transitions.shape[1] - 1
    if smaller and (
        start := LocalFit.at(models, np.pad(smaller.weights, (0, len(hessians) - len(smaller.weights))))
    ):
        return start
    for block in (hessians, hessians[:, n:, n:]):
        weights = np.linalg.lstsq(block.reshape(len(block), -1).T, -np.eye(block.shape[1]).ravel(), 1e-6)[0]
        if np.abs(np.tensordot(weights, block, 1)).max() > 1e-3 and (start := LocalFit.at(models, weights)):
            k = start.policy.offsets
            sharpness = k.size / np.einsum("ni,nij,nj->", k, start.policy.precisions, k)
            return LocalFit.at(models, sharpness * weights) or start
    raise IrlkitError(
        "No weights of these features were found under which one action is best. Add a cost of each action, such as "
        "its square."
    )


def _fit(start: LocalFit, max_iterations: int) -> LocalFit:
    """Maximise the local likelihood. If the noise is clearly not shaped as it says, fit the mean action instead."""
    fit = free = start.maximised(max_iterations)
    m = fit.policy.offsets.shape[1]
    if m == 1:
        return fit
    for _ in range(2):
        k = free.policy.offsets
        free = replace(free, noise_precision=np.linalg.inv(k.T @ k / len(k)), share=_SHARE_OF_THE_LIKELIHOOD)
        free = replace(free, converged=False).maximised(max_iterations)
    gain = _log_probs(free).sum() - _log_probs(fit).sum()
    return free if chdtrc(m * (m + 1) // 2 - 1, max(2 * gain, 0)) < 1e-3 else fit


def _log_probs(fit: LocalFit) -> np.ndarray:
    return fit.log_probs if fit.share == 1 else _gaussian_log_probs(fit.policy.offsets)


def _gaussian_log_probs(errors: np.ndarray) -> np.ndarray:
    """Return the log-densities of errors under the likeliest Gaussian around 0."""
    covariance = errors.T @ errors / len(errors)
    squares = np.sum(errors @ np.linalg.inv(covariance) * errors, 1)
    return -(squares + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2


def _explains_the_mean(fit: LocalFit, log: ControlLog) -> bool:
    """Whether a linear function of the observation tells nothing more about the action than the reward does."""
    k = fit.policy.offsets
    missed = Polynomial.fit(log.x, k, 1)(log.x)
    gain = np.sum(_gaussian_log_probs(k - missed) - _gaussian_log_probs(k))
    return bool(
        np.mean(missed**2) < _NEGLIGIBLE or chdtrc(k.shape[1] * (1 + log.x.shape[1]), 2 * gain) > 1e-4
    )


def _infer(fit: LocalFit, names: list[str], log: ControlLog, rng: np.random.Generator) -> Inference:
    """Compute the standard errors, with those of the dynamics from draws of them."""
    scores, jacobian = fit.scores()
    units, information = standardised(jacobian)
    shifts = []
    for dynamics in log.sampled_dynamics(_DRAWS, rng):
        policy = replace(fit.models, transitions=log.transitions(dynamics)).policy(fit.weights[None])
        shifts.append(fit.distance_to(policy).ravel() @ jacobian / units)
    unit, steps = independent_units(log.steps.time == 0, 3 * len(names) + 10), np.arange(len(scores))
    inference = infer(
        fit.weights * units,
        Derivatives(scores.sum(0) / units, (scores / units).__getitem__, information, information),
        Choices.tally(0 * steps, steps, 0 * steps, unit),
        Features(np.zeros((0, len(names))), names, 1, False, units),
        0.0,
        np.array(shifts).T @ shifts / _DRAWS,
    )
    if fit.share == 1:
        return inference
    form = inference.form  # What was maximised is no likelihood, so only the sandwich holds.
    errors, covariances = (
        dict.fromkeys(each, each["sandwich"]) for each in (form.std_errors, form.covariances)
    )
    return replace(inference, form=replace(form, std_errors=errors, covariances=covariances))


def _notes(fit: LocalFit, log: ControlLog) -> list[str]:
    space, notes = log.steps.demos.action_space, []
    bounds = {path: np.stack([leaf.low, leaf.high]) for path, leaf in leaves(space).items()}  # type: ignore[attr-defined]
    if (share := (log.u[:, None] == as_matrix(space, bounds)).any((1, 2)).mean()) > 0.05:
        notes.append(
            f"{share:.0%} of the actions lie on a bound. The local likelihood treats them as unconstrained, so it "
            "overstates the cost of acting."
        )
    if fit.share < 1:
        notes.append(
            "The expert's noise is not shaped as a soft-optimal one's would be, so the weights were fitted to its "
            "mean actions. Read their ratios; their common scale only reflects the size of the noise."
        )
    if not _explains_the_mean(fit, log):
        notes.append(
            "A linear function of the observation predicts the actions better than this reward does, so do not rely "
            "on it. Try other --features, a --discount or a --horizon."
        )
    return notes
