"""A scenario's outcomes beside the baseline's, with intervals by the delta method."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from html import escape
from typing import Protocol

import numpy as np
import pandas as pd
from scipy.special import expit, logit, stdtrit

from irlkit.errors import IrlkitError, listing, printable
from irlkit.models.reward_forms import Form, LinearForm
from irlkit.tabular.estimate import clusters

MAX_MEANS = 30
"""Features' means are reported for at most this many features."""

TITLES = {
    "shares": "Shares of the actions, in the logged states",
    "long_run": "Long-run frequencies of the actions",
    "means": "Means of the features",
    "flows": "Flows",
    "states": "States",
    "probabilities": "Choice probabilities",
    "welfare": "Change in welfare",
}
_JACKKNIFE_GROUPS = 10
_STEP = 1e-3
"""The step of the finite differences, in standard errors."""

_MAX_PRINTED_ROWS = 12

Outcomes = dict[str, np.ndarray]


class World(Protocol):
    """Predicts outcomes from a reward."""

    @property
    def labels(self) -> dict[str, pd.Index]:
        """What each number of each outcome is about."""

    def __call__(self, form: Form, discount: float) -> Outcomes: ...


@dataclass(frozen=True, eq=False, repr=False)
class WhatIf:
    """Tables of a baseline, a scenario and the change, each with its 95% interval. They are attributes too."""

    tables: dict[str, pd.DataFrame]
    notes: list[str]

    def __getattr__(self, name: str) -> pd.DataFrame:
        if name in TITLES and name in self.tables:
            return self.tables[name]
        raise AttributeError(f"This what-if has no {name!r}. It has {listing(vars(self).get('tables', ()))}.")

    def _brief(self) -> Iterator[tuple[str, pd.DataFrame]]:
        """Yield the tables that are short enough to read, with each interval beside its number."""
        for name, table in self.tables.items():
            title = TITLES[name]
            if name in ("states", "probabilities"):
                continue
            if len(table) > _MAX_PRINTED_ROWS and name == "flows":
                key = "change" if table["change"].any() else "baseline"
                table = table.iloc[
                    np.argsort(-table[key].abs().to_numpy(), kind="stable")[:_MAX_PRINTED_ROWS]
                ]
                title += f": the {_MAX_PRINTED_ROWS} of largest {key}"
            columns = ["change"] if name == "welfare" else ["baseline", "scenario", "change"]
            yield (
                title,
                pd.DataFrame({column: _with_interval(table, column) for column in columns}, table.index),
            )

    def __repr__(self) -> str:
        parts = [f"{title}\n{table.to_string(index_names=False)}" for title, table in self._brief()]
        return printable("\n\n".join(parts))

    def _repr_html_(self) -> str:
        parts = [f"<b>{title}</b>\n{table.to_html(index_names=False)}" for title, table in self._brief()]
        return "\n".join(parts + [f"<p>{escape(note)}</p>" for note in self.notes])


def _with_interval(table: pd.DataFrame, column: str) -> list[str]:
    return [
        f"{value:.4g}" + ("" if np.isnan(low) else f" [{low:.4g}, {high:.4g}]")
        for value, low, high in table[[column, f"{column}_low", f"{column}_high"]].to_numpy()
    ]


@dataclass(frozen=True, eq=False)
class Contrast:
    """The outcomes of two worlds, lined up. What only one has counts as 0 in the other, and repeats add up."""

    baseline: World
    scenario: World
    money: str | None
    """The feature in whose units welfare is measured."""

    def __call__(self, form: Form, discount: float) -> Outcomes:
        """Return each outcome as three rows: the baseline, the scenario and the change."""
        found, stacked = (self.baseline(form, discount), self.scenario(form, discount)), {}
        for name, (index, positions) in self.labels.items():
            before, after = (
                np.bincount(at, each[name], len(index)).astype(float)
                for at, each in zip(positions, found, strict=True)
            )
            if name == "welfare":  # Its level is arbitrary.
                before, after = np.zeros(1), (after - before) / self._value_of_money(form)
            stacked[name] = np.stack([before, after, after - before])
        return stacked

    @cached_property
    def labels(self) -> dict[str, tuple[pd.Index, list[np.ndarray]]]:
        """Each outcome's labels, and where each world's numbers lie among them."""
        labels = {}
        for name, before in self.baseline.labels.items():
            after = self.scenario.labels[name]
            index = before.unique().union(after.unique(), sort=False)
            labels[name] = index, [index.get_indexer(before), index.get_indexer(after)]
        return labels

    def _value_of_money(self, form: Form) -> float:
        if self.money is None:
            return 1.0
        assert isinstance(form, LinearForm)
        return abs(form.weights[form.names.index(self.money)])


def compare(
    contrast: Contrast, form: Form, discount: float, errors: str, jackknife: Sequence[Contrast] = ()
) -> WhatIf:
    """Tabulate the contrast. `jackknife` holds it under dynamics that were estimated without some episodes."""
    centre, notes = contrast(form, discount), []
    variance = {name: np.zeros(values.shape) for name, values in centre.items()}
    is_identified = {name: np.ones(values.shape, bool) for name, values in centre.items()}

    def changes(shift: np.ndarray) -> Outcomes:
        assert isinstance(form, LinearForm)
        moved = contrast(replace(form, weights=form.weights + shift[:-1]), discount + shift[-1])
        return {name: moved[name] - centre[name] for name in centre}

    if isinstance(form, LinearForm) and form.covariances:
        for shift in _error_directions(form, errors, discount):
            for name, change in changes(_STEP * shift).items():
                variance[name] += (change / _STEP) ** 2
        if form.null_space is not None and len(form.null_space):
            mixture = np.random.default_rng(0).standard_normal(len(form.null_space)) @ form.null_space
            for name, change in changes(0.01 * np.append(mixture, 0)).items():
                is_identified[name] = ~(np.abs(change) > 1e-6 + 1e-8 * np.abs(centre[name]))
        quantile = stdtrit(form.degrees_of_freedom(errors), 0.975)
    else:
        quantile = np.nan
        notes.append("This reward has no covariance, so the answers have no intervals.")
    for name, spread in _jackknife_variance(jackknife, form, discount, centre).items():
        variance[name] += spread
        # An answer that is lost with a tenth of the logs was found by luck.
        centre[name] = np.where(np.isnan(spread), np.nan, centre[name])

    if unidentified := [name for name, flags in is_identified.items() if not flags.all()]:
        notes.append(
            f"Some of the answers ({listing(unidentified)}) depend on a normalisation that the data cannot identify: "
            "other weights fit just as well, and answer differently. Those have no interval, and `identified` is false."
        )
    tables = {}
    for name, values in centre.items():
        half_width = np.where(is_identified[name], quantile * np.sqrt(variance[name]), np.nan)
        scale = "count" if "flows" in centre and name in ("flows", "states") else name
        tables[name] = _table(values, half_width, scale, contrast.labels[name][0]).assign(
            identified=is_identified[name][1:].all(0)
        )
    return WhatIf({name: tables[name] for name in TITLES if name in tables}, notes)


def jackknife_groups(episode: np.ndarray) -> np.ndarray:
    """Return each step's group, of at most ten."""
    return clusters(episode) % _JACKKNIFE_GROUPS


def _jackknife_variance(
    jackknife: Sequence[Contrast], form: Form, discount: float, centre: Outcomes
) -> Outcomes:
    """Sum the replicates one at a time, since each has a probability for every logged step."""
    if not (n := len(jackknife)):
        return {}
    moments = {name: np.zeros((2, *values.shape)) for name, values in centre.items()}
    for contrast in jackknife:
        for name, values in contrast(form, discount).items():
            deviation = values - centre[name]
            moments[name] += np.stack([deviation, deviation**2]) / n
    return {name: (n - 1) * (square - mean**2).clip(0) for name, (mean, square) in moments.items()}


def _error_directions(form: LinearForm, errors: str, discount: float) -> list[np.ndarray]:
    """Return independent shifts of the weights and the discount, each of one standard error."""
    covariance, joint = form.covariance(errors), []
    if (shift := form.discount_shift) is not None:
        covariance = covariance - np.outer(shift[:-1], shift[:-1])
        joint = [shift * (1 if 0 <= discount + _STEP * shift[-1] < 1 else -1)]
    sizes = np.sqrt(np.abs(covariance.diagonal())) + 1e-300
    values, vectors = np.linalg.eigh(covariance / sizes / sizes[:, None])
    directions = (sizes[:, None] * vectors * np.sqrt(values.clip(0)))[:, values > 1e-12].T
    return [np.append(each, 0) for each in directions] + joint


def _table(values: np.ndarray, half_width: np.ndarray, scale: str, index: pd.Index) -> pd.DataFrame:
    """Take intervals of probabilities on the logit scale and of counts on the log scale, so that they stay in range."""
    sides, levels = np.array([-1, 1])[:, None, None] * half_width, values[:2]
    ends = values + sides
    with np.errstate(all="ignore"):
        if scale == "count":
            ends[:, :2] = np.where(
                levels > 1e-9,
                levels * np.exp((sides[:, :2] / levels).clip(max=50)),
                levels + 0 * sides[:, :2],
            )
        elif scale not in ("welfare", "means"):
            spread = levels * (1 - levels)
            ends[:, :2] = np.where(
                spread > 1e-12, expit(logit(levels) + sides[:, :2] / spread), levels + 0 * sides[:, :2]
            )
    columns: Outcomes = {}
    for row, name in enumerate(("baseline", "scenario", "change")):
        columns |= {name: values[row], f"{name}_low": ends[0, row], f"{name}_high": ends[1, row]}
    return pd.DataFrame(columns, index)


def along(results: dict[float, WhatIf]) -> WhatIf:
    """Stack what-ifs for several values of x, which becomes each table's first index level."""
    names = next(iter(results.values())).tables
    tables = {
        name: pd.concat({x: each.tables[name] for x, each in results.items()}, names=["x"]) for name in names
    }
    return WhatIf(tables, list(dict.fromkeys(note for each in results.values() for note in each.notes)))


def with_x(values: Mapping[str, np.ndarray], x: float) -> dict[str, np.ndarray]:
    """Add a curve's variable `x` to what a change can read. It is NaN where there is no curve."""
    if np.isnan(x):
        return dict(values)
    if "x" in values:
        raise IrlkitError(
            "--over gives values to x, but a column or feature has that name too. Ask one what-if for each value."
        )
    return {"x": np.array(x), **values}


def numeric(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype.kind == "U":
        raise IrlkitError(f"{name} holds numbers, and cannot be changed to text.")
    return values.astype(float)


def common_labels(form: Form) -> dict[str, pd.Index]:
    labels = {"welfare": pd.Index(["welfare"])}
    has_means = isinstance(form, LinearForm) and len(form.names) <= MAX_MEANS
    return labels | ({"means": pd.Index(form.names, name="feature")} if has_means else {})
