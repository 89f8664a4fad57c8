"""The families of reward that the likelihood is maximised over."""

from dataclasses import replace
from typing import Any

import numpy as np

from irlkit.algorithms.likelihood.choices import ChoiceModel, Choices
from irlkit.algorithms.likelihood.inference import infer
from irlkit.algorithms.likelihood.optimise import Optimum
from irlkit.errors import IrlkitError
from irlkit.models.features import Features, dense
from irlkit.models.reward_forms import LinearForm, NetworkForm


class Linear:
    """The parameters are weights on features of range 1, so that no penalty depends on their units."""

    penalties: tuple[float, ...] = (10.0, 1.0, 0.1, 0.01, 1e-3, 1e-4)

    def __init__(self, features: Features) -> None:
        self._features, self.scaled = features, features.scaled()
        rows, size = features.matrix.shape
        self.suits_newton = size <= 1_000 and rows * size**2 <= 3e9
        self.is_small = self.suits_newton and size <= min(32, rows / 2)

    def start(self, model: ChoiceModel) -> np.ndarray:
        """Zero if that gives a policy. In a graph with loops, every step must cost something."""
        zero = np.zeros(len(self.scaled))
        if model.accepts(self.reward(zero)):
            return zero
        if not self.suits_newton:
            raise IrlkitError("The path model takes at most some hundreds of features.")
        matrix = dense(self.scaled.matrix)
        costly = np.linalg.lstsq(matrix, -1.0 * matrix.any(1))[0]
        for size in 2.0 ** np.arange(12):
            if model.accepts(self.reward(size * costly)):
                return 1.5 * size * costly
        raise IrlkitError(
            "No weights make every loop costly, so trips would never end. Add the feature `step`."
        )

    def reward(self, parameters: np.ndarray) -> np.ndarray:
        return self.scaled.reward(parameters)

    def vjp(self, parameters: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return self.scaled.totals(gradient)

    def finish(self, optimum: Optimum, choices: Choices, l2: float) -> tuple[LinearForm, dict[str, Any]]:
        names, weights = self._features.names, optimum.parameters / self._features.scale
        if optimum.derivatives is None:
            return LinearForm(names, weights), {"notes": ["There are too many features for standard errors."]}
        found = infer(optimum.derivatives, choices, self._features, l2)
        form = LinearForm(names, weights, found.std_errors, found.clusters)
        return form, {"unidentified": found.unidentified, "notes": found.notes}


class Neural:
    penalties: tuple[float, ...] = (8.0, 4.0, 2.0, 1.0, 0.3, 0.1)
    suits_newton = is_small = False

    def __init__(self, features: Features, hidden: tuple[int, ...], rng: np.random.Generator) -> None:
        self._features, self._matrix = features, dense(features.matrix)
        scale = np.maximum(self._matrix.std(0), 1e-6 * features.scale)
        parameters = NetworkForm.random_parameters(len(features), hidden, rng)
        self._untrained = NetworkForm(features.names, hidden, self._matrix.mean(0), scale, parameters)

    def start(self, model: ChoiceModel) -> np.ndarray:
        return self._untrained.parameters

    def reward(self, parameters: np.ndarray) -> np.ndarray:
        return self._features.table(self._network(parameters)(self._matrix))

    def vjp(self, parameters: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return self._network(parameters).gradient(self._matrix, self._features.row_weights(gradient))

    def finish(self, optimum: Optimum, choices: Choices, l2: float) -> tuple[NetworkForm, dict[str, Any]]:
        return self._network(optimum.parameters), {"notes": []}

    def _network(self, parameters: np.ndarray) -> NetworkForm:
        return replace(self._untrained, parameters=parameters)


Family = Linear | Neural
