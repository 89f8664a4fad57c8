"""The discount, by profile likelihood: ℓ(γ) is the log-likelihood at the best weights for that γ.

Its 95% interval holds the discounts whose ℓ is within 1.92 of the maximum. The search runs over
u = −log(1 − γ), the logarithm of the planning horizon, in which ℓ is smooth.

Where nobody gave a discount or asked for an estimate, the default one is compared with 0 by the same rule.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import cast

import numpy as np
from scipy.optimize import brentq, minimize_scalar

from irlkit.algorithms.likelihood.options import Options
from irlkit.errors import listing
from irlkit.models.reward_forms import LinearForm
from irlkit.rows.reward import LinearRowReward
from irlkit.tabular.reward import TabularReward
from irlkit.training.algorithm import Result

MAX_DISCOUNT = 0.9999

_Z = 1.959964
_GRID = -np.log1p(-np.array([0, 0.4, 0.7, 0.85, 0.93, 0.97, 0.99, 0.999, MAX_DISCOUNT]))
_TOLERANCE = 0.01


@dataclass(frozen=True, eq=False)
class Profile:
    discount: float
    low: float
    high: float
    shift: np.ndarray
    """How the weights, and last the discount, move with one standard error of the discount."""

    @property
    def is_identified(self) -> bool:
        """Whether the choices rule out any discount at all."""
        return bool(self.low > 0 or self.high < MAX_DISCOUNT)


def with_checked_discount(fit: Callable[[Options], Result], options: Options) -> Result:
    """Fit at the default discount and at 0, and keep the default only where looking ahead may matter.

    Many logs hold one-off choices. So 0 is taken if it is significantly likelier, or gives the same weights.
    """
    forward = fit(options)
    if forward.diagnostics["l2"]:  # Penalised likelihoods cannot be compared.
        return forward
    myopic, default = fit(options.model_copy(update={"discount": 0.0})), forward.resolved["discount"]
    gain = forward.diagnostics["log_likelihood"] - myopic.diagnostics["log_likelihood"]
    if myopic.diagnostics["l2"] or gain > _Z**2 / 2:
        return forward
    changes = _changed_weights(forward, myopic)
    if gain < -(_Z**2) / 2 or not changes:
        myopic.diagnostics["notes"].append(
            f"The discount was set to 0, since looking ahead with the default of {default:g} explains these choices no "
            "better. If the decision makers do look ahead, give --discount or --estimate-discount."
        )
        return myopic
    forward.diagnostics["notes"].append(
        f"The weights and their intervals assume the default discount of {default:g}, which the data cannot confirm. "
        f"A discount of 0 fits as well, and gives other weights to {listing(changes, 4)}. Give --discount: 0 if the "
        "decision makers do not look ahead."
    )
    return forward


def _changed_weights(one: Result, other: Result) -> list[str]:
    """Describe the weights that differ between two fits by more than a standard error."""
    before, after = (cast(TabularReward | LinearRowReward, each.reward).summary() for each in (one, other))
    errors = np.fmin(before["std_error"], after["std_error"]).fillna(1e-6)
    return [
        f"{name} ({new:.3g} in place of {old:.3g})"
        for name, old, new, error in zip(before.index, before["weight"], after["weight"], errors, strict=True)
        if abs(new - old) > error
    ]


def with_estimated_discount(fit: Callable[[Options], Result], options: Options) -> Result:
    """Fit at the estimated discount, and add its error to those of the weights. If not identified, it stays."""

    def profiled(discount: float) -> tuple[float, np.ndarray]:
        result = fit(options.model_copy(update={"discount": discount, "holdout": 0.0, "l2": 0.0}))
        return result.diagnostics["log_likelihood"], result.reward.form.weights  # type: ignore[union-attr]

    profile = profile_discount(profiled)
    result = fit(
        options.model_copy(update={"discount": profile.discount}) if profile.is_identified else options
    )
    diagnostics, reward = result.diagnostics, cast(TabularReward | LinearRowReward, result.reward)
    if profile.is_identified:
        assert isinstance(reward.form, LinearForm)
        reward.form = reward.form.with_discount_shift(profile.shift)
        diagnostics["parameters"] = diagnostics.get("parameters", len(reward.form.names)) + 1
    else:
        diagnostics["notes"].append(
            f"The discount is not identified: every one from 0 to {MAX_DISCOUNT} explains these choices about as well. "
            f"The weights assume {result.resolved['discount']:g}; give your own with --discount."
        )
    diagnostics["discount_interval"] = [profile.low, profile.high]
    diagnostics["discount_identified"] = profile.is_identified
    return result


def profile_discount(fit: Callable[[float], tuple[float, np.ndarray]]) -> Profile:
    """Profile the discount, given a function from it to the maximised log-likelihood and the weights."""

    @cache
    def at(u: float) -> tuple[float, np.ndarray]:
        log_likelihood, weights = fit(discount := _discount(u))
        return log_likelihood, np.append(weights, discount)

    peak = int(np.argmax([at(u)[0] for u in _GRID]))
    bounds = _GRID[max(peak - 1, 0)], _GRID[min(peak + 1, len(_GRID) - 1)]
    found = minimize_scalar(lambda u: -at(u)[0], bounds=bounds, options={"xatol": _TOLERANCE}).x
    best = max(_GRID[peak], found, key=lambda u: at(u)[0])

    def margin(u: float) -> float:
        """The signed root of the likelihood ratio, less its critical value, which is nearly linear in u."""
        return _Z - np.sqrt(2 * max(at(best)[0] - at(u)[0], 0))

    points = np.union1d(_GRID, [best])
    first, last = np.flatnonzero([margin(u) > 0 for u in points])[[0, -1]]
    low, high = (
        brentq(margin, points[inside], points[outside], xtol=_TOLERANCE / 3)
        if 0 <= outside < len(points)
        else points[inside]
        for inside, outside in ((first, first - 1), (last, last + 1))
    )
    # The end that moves the discount most gives the larger, and so the safer, standard error.
    end = max(low, high, key=lambda u: abs(_discount(u) - _discount(best)))
    return Profile(_discount(best), _discount(low), _discount(high), (at(end)[1] - at(best)[1]) / _Z)


def _discount(u: float) -> float:
    return round(float(-np.expm1(-u)), 8) + 0.0
