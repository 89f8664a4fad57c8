"""What follows from a run's weights and their covariance: functions of them, and tests of hypotheses."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc

from irlkit.errors import IrlkitError, listing, unknown, user_code_errors, warn
from irlkit.models.expressions import Expression, with_backticks
from irlkit.models.formulas import split_sum
from irlkit.models.reward_forms import LinearForm, intervals
from irlkit.runs.contents import RunContents

Function = str | Callable[[pd.Series], float]
Functions = Function | Sequence[Function] | Mapping[str, Function]


def linear_form(run: RunContents) -> LinearForm:
    if not isinstance(form := getattr(run.reward, "form", None), LinearForm):
        raise IrlkitError(
            f"This run of {run.algorithm} has no single linear reward, and so no weights to infer from."
        )
    return form


def covariance(form: LinearForm, errors: str) -> pd.DataFrame:
    values, names = form.covariance(errors), pd.Index(form.names, name="feature")
    is_known = ~np.isnan(form.std_errors[errors]) | names.isin(form.fixed)
    return pd.DataFrame(np.where(np.outer(is_known, is_known), values, np.nan), names, names)


def named_functions(functions: Functions) -> dict[str, Function]:
    if isinstance(functions, Mapping):
        return dict(functions)
    many = [functions] if isinstance(functions, str) or callable(functions) else functions
    named: dict[str, Function] = {}
    for number, each in enumerate(many, 1):
        name = each if isinstance(each, str) else getattr(each, "__name__", "function")
        named[name if named.get(name, each) == each else f"{name} {number}"] = each
    return named


def estimate(form: LinearForm, functions: Functions, errors: str) -> pd.DataFrame:
    """Tabulate functions of the weights, with errors by the delta method."""
    named = named_functions(functions)
    values, variance, identified = _linearised(form, list(named.values()), errors)
    if not identified.all():
        warn(_not_identified([name for name, known in zip(named, identified, strict=True) if not known]))
    error = np.where(identified & (variance.diagonal() > 0), np.sqrt(np.abs(variance.diagonal())), np.nan)
    return intervals(values, error, form.degrees_of_freedom(errors)).set_axis(pd.Index(named))


def wald_test(form: LinearForm, hypotheses: str | Sequence[str], errors: str) -> pd.Series:
    """Test equations jointly. With clustered errors, the statistic over its degrees of freedom is taken as F."""
    text = with_backticks(hypotheses if isinstance(hypotheses, str) else ", ".join(hypotheses), form.names)
    differences: list[Function] = []
    for equation in split_sum(text, at=","):
        sides = list(filter(None, split_sum(equation, at="=")))
        if not sides or sides[0][-1] in "<>!":
            raise IrlkitError(f"A hypothesis is an equation, such as `time = 2 * cost`, not {equation!r}.")
        differences += [f"({a}) - ({b})" for a, b in pairwise(sides if sides[1:] else [*sides, "0"])]
    values, variance, identified = _linearised(form, differences, errors)
    if not identified.all():
        raise IrlkitError(_not_identified([text]))
    sizes = np.sqrt(np.abs(variance.diagonal()))
    if not sizes.all() or np.linalg.eigvalsh(variance / np.outer(sizes, sizes)).min() < 1e-8:
        raise IrlkitError(
            "These hypotheses repeat one another, or concern only weights that were fixed or not selected."
        )
    statistic, count = values @ np.linalg.solve(variance, values), len(values)
    residual_df = form.degrees_of_freedom(errors) - count + 1
    p = (
        chdtrc(count, statistic)
        if np.isinf(residual_df)
        else fdtrc(count, residual_df, statistic / count * residual_df / (residual_df + count - 1))
    )
    return pd.Series({"statistic": statistic, "degrees_of_freedom": count, "p": p}, name="Wald test")


def likelihood_ratio_test(one: RunContents, other: RunContents) -> pd.Series:
    """Test the run with fewer parameters against the one with more, of which it must be a special case."""
    small, large = sorted((one, other), key=lambda run: _likelihood_of(run)[1])
    (restricted, fewer), (full, more) = _likelihood_of(small), _likelihood_of(large)
    data = {
        (run.manifest.demos and run.manifest.demos.sha256, run.diagnostics["decisions"])
        for run in (one, other)
    }
    if len(data) > 1:
        raise IrlkitError("A likelihood-ratio test needs two fits to the same decisions.")
    if any(run.diagnostics["l2"] or "selected" in run.diagnostics for run in (one, other)):
        raise IrlkitError(
            "A likelihood-ratio test does not hold under a penalty or a selection. Name the --features, with --l2 0."
        )
    has_same_discount = small.config["discount"] == large.config["discount"] or large.config.get(
        "estimate_discount"
    )
    if (
        len({(run.diagnostics.get("types", 1), bool(run.config.get("switching"))) for run in (one, other)})
        > 1
    ):
        raise IrlkitError(
            "A likelihood-ratio test does not hold between numbers of types. Use --types auto, or BIC."
        )
    # On rows, each fit has its own regressions of the dynamics, so more features can fit a little worse.
    may_fit_worse = (
        large.diagnostics.get("model") == "rows"
        and large.config["discount"] > 0
        and not large.diagnostics.get("types")
        and set(linear_form(small).names) <= set(linear_form(large).names)
    )
    if fewer == more or not has_same_discount or (full < restricted - 0.01 and not may_fit_worse):
        raise IrlkitError(
            "Neither run is a special case of the other, which would have fewer parameters, the same discount "
            "and no higher a likelihood. Compare their AIC or BIC, or their log-likelihood on new demonstrations."
        )
    statistic = max(2 * (full - restricted), 0)
    return pd.Series(
        {"statistic": statistic, "degrees_of_freedom": more - fewer, "p": chdtrc(more - fewer, statistic)},
        name="likelihood-ratio test",
    )


def information_criteria(run: RunContents) -> dict[str, float]:
    log_likelihood, parameters = _likelihood_of(run)
    return {
        "AIC": 2 * parameters - 2 * log_likelihood,
        "BIC": float(np.log(run.diagnostics["decisions"])) * parameters - 2 * log_likelihood,
    }


def has_likelihood(run: RunContents) -> bool:
    """Whether the run has a true log-likelihood, and a count of parameters to go with it."""
    known = {"log_likelihood", "parameters", "decisions"} <= run.diagnostics.keys()
    return known and not run.config.get("sampling_weights")


def _likelihood_of(run: RunContents) -> tuple[float, float]:
    if not has_likelihood(run):
        raise IrlkitError(
            "AIC, BIC and the likelihood-ratio test need a linear reward from this version's maxent, without "
            "sampling weights. A Wald test allows for those."
        )
    return run.diagnostics["log_likelihood"], run.diagnostics["parameters"]


def _linearised(
    form: LinearForm, functions: list[Function], errors: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the functions' values and covariance, and which of them the data identify."""
    variance, null_space = form.covariance(errors), form.null_space
    assert null_space is not None
    calls = [_as_call(each, form.names) for each in functions]

    def at(weights: np.ndarray) -> np.ndarray:
        return np.array([call(weights) for call in calls], float)

    sizes = np.abs(form.weights) + np.sqrt(np.abs(variance.diagonal())) + np.abs(null_space).sum(0)
    steps = 1e-6 * np.where(sizes > 0, sizes, 1)
    values = at(form.weights)
    jacobian = np.column_stack(
        [at(form.weights + each) - at(form.weights - each) for each in np.diag(steps)]
    ) / (2 * steps)
    if not (np.isfinite(values).all() and np.isfinite(jacobian).all()):
        raise IrlkitError("A function is not finite at these weights. Does it divide by a weight of 0?")
    identified = (np.abs(jacobian @ null_space.T) <= 1e-4 * np.abs(jacobian) @ np.abs(null_space.T)).all(1)
    return values, jacobian @ variance @ jacobian.T, identified


def _as_call(function: Function, names: list[str]) -> Callable[[np.ndarray], Any]:
    if isinstance(function, str):
        expression = Expression(function, names)
        for name in set(expression.names) - set(names):
            raise unknown("weight", name, names)
        return lambda weights: expression(dict(zip(names, weights, strict=True)))

    def call(weights: np.ndarray) -> Any:
        with user_code_errors("the function of the weights"):
            return function(pd.Series(weights, names))

    return call


def _not_identified(names: list[str]) -> str:
    return (
        f"The data cannot identify {listing(names)}: it changes with a normalisation that alters no choice. Use "
        "differences of the weights that are not identified, or fix one with --fixed."
    )
