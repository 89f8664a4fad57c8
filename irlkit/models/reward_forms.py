"""A reward as a function of features: linear, or a small network."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from irlkit.errors import unknown
from irlkit.models.features import dense
from irlkit.models.stored import Arrays, Spec, nested, part

ERRORS = ("sandwich", "hessian", "opg")


@dataclass(frozen=True, eq=False)
class LinearForm:
    names: list[str]
    weights: np.ndarray
    std_errors: Arrays = field(default_factory=dict)
    """By kind, where the method gives them. NaN for a weight that the data cannot identify."""
    clusters: int = 0
    """The independent units behind the sandwich errors."""

    def __call__(self, features: Any) -> np.ndarray:
        return features @ self.weights

    def summary(self, errors: str) -> pd.DataFrame:
        if errors not in ERRORS:
            raise unknown("kind of standard error", errors, ERRORS)
        error = self.std_errors.get(errors, np.full(len(self.names), np.nan))
        reach = error * stdtrit(self.clusters - 1 if errors == "sandwich" else np.inf, 0.975)
        columns = {
            "weight": self.weights,
            "std_error": error,
            "low": self.weights - reach,
            "high": self.weights + reach,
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

    def __call__(self, features: Any) -> np.ndarray:
        return self._activations(features)[-1][:, 0]

    def gradient(self, features: Any, row_weights: np.ndarray) -> np.ndarray:
        """Σ row_weights · ∂reward / ∂parameters, by backpropagation."""
        (standardised, *inputs, _), gradients, signal = self._activations(features), [], row_weights[:, None]
        for depth, layer in reversed(list(enumerate(self._layers()))):
            gradients.append(np.vstack([inputs[depth].T @ signal, signal.sum(0)]).ravel())
            signal = (signal @ layer[:-1].T) * (inputs[depth] > 0 if depth else standardised)
        return np.concatenate([signal.sum(0), *gradients[::-1]])

    def describe(self) -> tuple[Spec, Arrays]:
        arrays = {"centre": self.centre, "scale": self.scale, "parameters": self.parameters}
        return {"names": self.names, "hidden": self.hidden}, arrays

    def _layers(self) -> list[np.ndarray]:
        """Each is weights with the biases as a last row."""
        shapes = [(before + 1, after) for before, after in pairwise([len(self.names), *self.hidden, 1])]
        pieces = np.split(
            self.parameters[len(self.names) :], np.cumsum([rows * size for rows, size in shapes])[:-1]
        )
        return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]

    def _activations(self, features: Any) -> list[np.ndarray]:
        standardised, (*inner, last) = (dense(features) - self.centre) / self.scale, self._layers()
        values = [standardised, standardised * self.parameters[: len(self.names)]]
        for layer in inner:
            values.append(np.maximum(values[-1] @ layer[:-1] + layer[-1], 0))
        return [*values, values[-1] @ last[:-1] + last[-1]]


Form = LinearForm | NetworkForm


def restore_form(spec: Spec, arrays: Arrays) -> Form:
    if "hidden" in spec:
        return NetworkForm(
            spec["names"], tuple(spec["hidden"]), arrays["centre"], arrays["scale"], arrays["parameters"]
        )
    return LinearForm(spec["names"], arrays["weights"], part("error", arrays), spec["clusters"])
