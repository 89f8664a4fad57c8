"""A reward as a function of features: linear, or a small network."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from irlkit.errors import IrlkitError, unknown
from irlkit.models.features import Matrix, dense
from irlkit.models.stored import Arrays, Spec, nested, part

if TYPE_CHECKING:
    from torch import Tensor

ERRORS = ("sandwich", "hessian", "opg")
MAX_COVARIANCE = 500
"""A run keeps the covariance of at most this many weights."""


@dataclass(frozen=True, eq=False)
class LinearForm:
    names: list[str]
    weights: np.ndarray
    std_errors: Arrays = field(default_factory=dict)
    """Standard errors by kind, if the method gives them. They are NaN for weights that are not identified."""
    clusters: int = 0
    """The number of independent units behind the sandwich errors."""
    covariances: Arrays = field(default_factory=dict)
    """By kind. They hold for functions of the weights that do not change along the `null_space`."""
    null_space: np.ndarray | None = None
    """A row for each way of changing the weights that alters no choice, of about a nat's size."""
    fixed: tuple[str, ...] = ()
    """The features whose weights were given."""
    discount_shift: np.ndarray | None = None
    """If the discount was estimated: how the weights, and last the discount, move with one standard error of it."""

    def __call__(self, features: Matrix) -> np.ndarray:
        return features @ self.weights

    def untrained(self, rng: np.random.Generator, scale: np.ndarray) -> "LinearForm":
        """Return random weights, for features whose sizes are `scale`."""
        return LinearForm(self.names, rng.standard_normal(len(self.names)) / scale)

    def among(self, names: list[str], fixed: Mapping[str, float] | None = None) -> "LinearForm":
        """Return the weights of other features, by name. New ones have no error, and weight 0 unless `fixed`."""
        source = pd.Index(self.names).get_indexer(pd.Index(names))

        def reindexed(values: np.ndarray, fill: float = 0.0) -> np.ndarray:
            return np.concatenate([values, np.full((*values.shape[:-1], 1), fill)], -1)[..., source]

        shift, has_room = self.discount_shift, len(names) <= MAX_COVARIANCE
        return LinearForm(
            names,
            reindexed(self.weights) + [(fixed or {}).get(name, 0.0) for name in names],
            {kind: reindexed(values, np.nan) for kind, values in self.std_errors.items()},
            self.clusters,
            {kind: reindexed(reindexed(values).T) for kind, values in self.covariances.items() if has_room},
            None if self.null_space is None else reindexed(self.null_space),
            (*self.fixed, *(fixed or ())),
            None if shift is None else np.append(reindexed(shift[:-1]), shift[-1]),
        )

    def with_discount_shift(self, shift: np.ndarray) -> "LinearForm":
        """Add the error of an estimated discount."""
        return replace(
            self,
            std_errors={kind: np.hypot(errors, shift[:-1]) for kind, errors in self.std_errors.items()},
            covariances={
                kind: each + np.outer(shift[:-1], shift[:-1]) for kind, each in self.covariances.items()
            },
            discount_shift=shift,
        )

    def degrees_of_freedom(self, errors: str) -> float:
        """Return the degrees of freedom of the t distribution behind intervals and p-values."""
        if errors not in ERRORS:
            raise unknown("kind of standard error", errors, ERRORS)
        return self.clusters - 1 if errors == "sandwich" else np.inf

    def covariance(self, errors: str) -> np.ndarray:
        self.degrees_of_freedom(errors)
        if errors not in self.covariances:
            raise IrlkitError(
                f"This run has no covariance. maxent gives one for up to {MAX_COVARIANCE} features; a run from an "
                "earlier irlkit must be fitted again."
            )
        return self.covariances[errors]

    def summary(self, errors: str) -> pd.DataFrame:
        error = self.std_errors.get(errors, np.full(len(self.names), np.nan))
        table = intervals(self.weights, error, self.degrees_of_freedom(errors))
        table = table.rename(columns={"estimate": "weight"}).set_axis(pd.Index(self.names, name="feature"))
        if not self.std_errors:
            return table.drop(columns=["z", "p"])
        table["identified"] = ~np.isnan(error)
        return table.assign(fixed=table.index.isin(self.fixed)) if self.fixed else table

    def describe(self) -> tuple[Spec, Arrays]:
        optional = {"null_space": self.null_space, "discount_shift": self.discount_shift}
        arrays = {"weights": self.weights} | {
            name: each for name, each in optional.items() if each is not None
        }
        arrays |= nested("error", self.std_errors) | nested("covariance", self.covariances)
        return {"names": self.names, "clusters": self.clusters, "fixed": self.fixed}, arrays

    @classmethod
    def restore(cls, spec: Spec, arrays: Arrays) -> Self:
        return cls(
            spec["names"],
            arrays["weights"],
            part("error", arrays),
            spec["clusters"],
            part("covariance", arrays),
            arrays.get("null_space"),
            tuple(spec.get("fixed", ())),
            arrays.get("discount_shift"),
        )


def intervals(estimates: np.ndarray, errors: np.ndarray, degrees_of_freedom: float) -> pd.DataFrame:
    """Tabulate estimates with their 95% intervals, and the two-sided test of each against 0."""
    half_width = errors * stdtrit(degrees_of_freedom, 0.975)
    z = estimates / np.where(errors > 0, errors, np.nan)
    columns = {
        "estimate": estimates,
        "std_error": errors,
        "low": estimates - half_width,
        "high": estimates + half_width,
    }
    return pd.DataFrame(columns | {"z": z, "p": 2 * stdtr(degrees_of_freedom, -np.abs(z))})


@dataclass(frozen=True, eq=False)
class NetworkForm:
    """A ReLU perceptron over standardised features. Its parameters are one vector, for SciPy's optimisers.

    Each feature first passes a learned gate. Under an L2 penalty that acts as a group lasso, which shuts
    out features that do not matter; they would otherwise let the network memorise places.
    """

    names: list[str]
    hidden: tuple[int, ...]
    centre: np.ndarray
    scale: np.ndarray
    parameters: np.ndarray
    outputs: int = 1

    @staticmethod
    def random_parameters(
        inputs: int, hidden: tuple[int, ...], rng: np.random.Generator, outputs: int = 1
    ) -> np.ndarray:
        layers = [
            rng.normal(0, before**-0.5, (before + 1) * after)
            for before, after in pairwise([inputs, *hidden, outputs])
        ]
        return np.concatenate([np.ones(inputs), *layers[:-1], 0.1 * layers[-1]])

    def __call__(self, features: Matrix) -> np.ndarray:
        return self.with_vjp(features)[0]

    def with_vjp(self, features: Matrix) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """Return the outputs, and the map from a gradient with respect to them to one for the parameters."""
        import torch

        parameters = torch.tensor(self.parameters, requires_grad=True)
        outputs = self.forward(parameters, torch.tensor((dense(features) - self.centre) / self.scale))

        def vjp(gradient: np.ndarray) -> np.ndarray:
            return torch.autograd.grad(outputs, parameters, torch.tensor(gradient))[0].numpy()

        return outputs.detach().numpy(), vjp

    def forward(self, parameters: "Tensor", standardised: "Tensor") -> "Tensor":
        """Compute the (N,) outputs, or (N, outputs) if there are several."""
        shapes = [
            (before + 1, after) for before, after in pairwise([len(self.names), *self.hidden, self.outputs])
        ]
        gates, *layers = parameters.split([len(self.names), *map(math.prod, shapes)])
        x = standardised * gates
        for depth, (flat, shape) in enumerate(zip(layers, shapes, strict=True)):
            weights, bias = flat.view(shape).split([shape[0] - 1, 1])
            x = bias.addmm(x.relu() if depth else x, weights)
        return x.squeeze(1)

    def untrained(self, rng: np.random.Generator, scale: np.ndarray) -> Self:
        return replace(
            self, parameters=self.random_parameters(len(self.names), self.hidden, rng, self.outputs)
        )

    def describe(self) -> tuple[Spec, Arrays]:
        arrays = {"centre": self.centre, "scale": self.scale, "parameters": self.parameters}
        return {"names": self.names, "hidden": self.hidden, "outputs": self.outputs}, arrays

    @classmethod
    def restore(cls, spec: Spec, arrays: Arrays) -> Self:
        outputs = spec.get("outputs", 1)  # The first files did not store this.
        return cls(
            spec["names"],
            tuple(spec["hidden"]),
            arrays["centre"],
            arrays["scale"],
            arrays["parameters"],
            outputs,
        )


Form = LinearForm | NetworkForm


def restore_form(spec: Spec, arrays: Arrays) -> Form:
    return (NetworkForm if "hidden" in spec else LinearForm).restore(spec, arrays)


class HasLinearForm:
    """Gives a reward whose `form` is linear its weights and their table."""

    form: LinearForm

    @property
    def weights(self) -> pd.Series:
        return self.summary()["weight"]

    def summary(self, errors: str = "sandwich") -> pd.DataFrame:
        return self.form.summary(errors)
