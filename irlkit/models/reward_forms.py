"""A reward as a function of features: linear, or a small network."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from irlkit.errors import unknown
from irlkit.models.features import Matrix, dense
from irlkit.models.stored import Arrays, Spec, nested, part

if TYPE_CHECKING:
    from torch import Tensor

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

    def among(self, names: list[str]) -> "LinearForm":
        """Return the same reward over more features, the others having weight 0 and no standard error."""

        def spread(values: np.ndarray, fill: float) -> np.ndarray:
            return pd.Series(values, self.names, float).reindex(names, fill_value=fill).to_numpy()

        errors = {kind: spread(values, np.nan) for kind, values in self.std_errors.items()}
        return LinearForm(names, spread(self.weights, 0.0), errors, self.clusters)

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

    @classmethod
    def restore(cls, spec: Spec, arrays: Arrays) -> Self:
        return cls(spec["names"], arrays["weights"], part("error", arrays), spec["clusters"])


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
