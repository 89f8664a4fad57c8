"""A reward as a function of features: linear, or a small network."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from irlkit.errors import unknown
from irlkit.models.features import Matrix, dense
from irlkit.models.stored import Arrays, Spec, nested, part

ERRORS = ("sandwich", "hessian", "opg")


@dataclass(frozen=True, eq=False)
class LinearForm:
    names: list[str]
    weights: np.ndarray
    std_errors: Arrays = field(default_factory=dict)
    """Standard errors by kind, if the method gives them. They are NaN for weights that are not identified."""
    clusters: int = 0
    """The number of independent units behind the sandwich errors."""

    def __call__(self, features: Matrix) -> np.ndarray:
        return features @ self.weights

    def untrained(self, rng: np.random.Generator, scale: np.ndarray) -> "LinearForm":
        """Return random weights, for features whose sizes are `scale`."""
        return LinearForm(self.names, rng.standard_normal(len(self.names)) / scale)

    def summary(self, errors: str) -> pd.DataFrame:
        if errors not in ERRORS:
            raise unknown("kind of standard error", errors, ERRORS)
        error = self.std_errors.get(errors, np.full(len(self.names), np.nan))
        half_width = error * stdtrit(self.clusters - 1 if errors == "sandwich" else np.inf, 0.975)
        columns = {
            "weight": self.weights,
            "std_error": error,
            "low": self.weights - half_width,
            "high": self.weights + half_width,
        }
        table = pd.DataFrame(columns, pd.Index(self.names, name="feature"))
        return table.assign(identified=~np.isnan(error)) if self.std_errors else table

    def describe(self) -> tuple[Spec, Arrays]:
        return {"names": self.names, "clusters": self.clusters}, {
            "weights": self.weights,
            **nested("error", self.std_errors),
        }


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

    @staticmethod
    def random_parameters(inputs: int, hidden: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        layers = [
            rng.normal(0, before**-0.5, (before + 1) * after)
            for before, after in pairwise([inputs, *hidden, 1])
        ]
        return np.concatenate([np.ones(inputs), *layers[:-1], 0.1 * layers[-1]])

    def __call__(self, features: Matrix) -> np.ndarray:
        return self.with_vjp(features)[0]

    def with_vjp(self, features: Matrix) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """Return the rewards, and the map from a gradient with respect to them to one for the parameters."""
        import torch

        parameters = torch.tensor(self.parameters, requires_grad=True)
        shapes = [(before + 1, after) for before, after in pairwise([len(self.names), *self.hidden, 1])]
        gates, *layers = parameters.split([len(self.names), *map(math.prod, shapes)])
        x = torch.tensor((dense(features) - self.centre) / self.scale) * gates
        for depth, layer in enumerate(map(torch.reshape, layers, shapes)):
            x = torch.addmm(layer[-1], x.relu() if depth else x, layer[:-1])  # The last row is the bias.

        def vjp(gradient: np.ndarray) -> np.ndarray:
            return torch.autograd.grad(x[:, 0], parameters, torch.tensor(gradient))[0].numpy()

        return x[:, 0].detach().numpy(), vjp

    def untrained(self, rng: np.random.Generator, scale: np.ndarray) -> Self:
        return replace(self, parameters=self.random_parameters(len(self.names), self.hidden, rng))

    def describe(self) -> tuple[Spec, Arrays]:
        arrays = {"centre": self.centre, "scale": self.scale, "parameters": self.parameters}
        return {"names": self.names, "hidden": self.hidden}, arrays


Form = LinearForm | NetworkForm


def restore_form(spec: Spec, arrays: Arrays) -> Form:
    if "hidden" in spec:
        return NetworkForm(
            spec["names"], tuple(spec["hidden"]), arrays["centre"], arrays["scale"], arrays["parameters"]
        )
    return LinearForm(spec["names"], arrays["weights"], part("error", arrays), spec["clusters"])
