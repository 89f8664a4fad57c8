"""A reward and a policy for continuous observations and actions, as they are fitted from logs alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any, ClassVar, Self

import numpy as np
from scipy.stats import multivariate_normal

from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, clipped, leaves, row_count, shape_of
from irlkit.models.expressions import Expression
from irlkit.models.policy import Policy
from irlkit.models.reward import Reward
from irlkit.models.reward_forms import HasLinearForm, LinearForm
from irlkit.models.stored import Arrays, Spec


def as_matrix(space: Any, values: Leaves) -> np.ndarray:
    """Put every number of a batch of values in a column of its own."""
    return np.hstack([values[path].reshape(row_count(values), -1) for path in leaves(space)]).astype(float)


def as_leaves(space: Any, matrix: np.ndarray) -> Leaves:
    """Undo `as_matrix`, keeping the precision."""
    shapes = {path: shape_of(leaf) for path, leaf in leaves(space).items()}
    parts = np.hsplit(matrix, np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])[:-1])
    return {path: each.reshape(-1, *shapes[path]) for path, each in zip(shapes, parts, strict=True)}


def evaluate_terms(terms: Sequence[str], schema: Schema, points: np.ndarray) -> np.ndarray:
    """Compute arithmetic on named columns at points that hold an observation and then an action."""
    columns = dict(zip(schema.observation_columns + schema.action_columns, points.T, strict=True))
    return np.column_stack(
        [np.broadcast_to(Expression(term, columns)(columns), len(points)) for term in terms]
    )


class FormulaReward(HasLinearForm, Reward):
    """A weighted sum of terms such as `speed**2`. The names of its form are the terms."""

    kind: ClassVar[str] = "formula-reward"
    schema: Schema

    def __init__(self, schema: Schema, form: LinearForm) -> None:
        super().__init__(schema.observation_space, schema.action_space, "s,a")
        self.schema, self.form = schema, form

    def evaluate(self, observations: Leaves, actions: Leaves, next_observations: Leaves) -> np.ndarray:
        points = np.hstack(
            [as_matrix(self.observation_space, observations), as_matrix(self.action_space, actions)]
        )
        return self.form(evaluate_terms(self.form.names, self.schema, points))

    def describe(self) -> tuple[Spec, Arrays]:
        return self.form.describe()

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        return cls(schema, LinearForm.restore(spec, arrays))


@dataclass(frozen=True, eq=False)
class Polynomial:
    """A polynomial of standardised inputs, with several outputs."""

    centre: np.ndarray
    scale: np.ndarray
    factors: np.ndarray
    """(terms, degree): the inputs that each term multiplies, counting from 1. A 0 stands for the number 1."""
    coefficients: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray, y: np.ndarray, degree: int) -> Self:
        """Fit by least squares."""
        factors = np.array(list(combinations_with_replacement(range(1 + x.shape[1]), degree)))
        centre, scale = x.mean(0), np.where(x.std(0) > 0, x.std(0), 1.0)
        design = cls(centre, scale, factors, np.zeros(0)).terms(x)
        return cls(centre, scale, factors, np.linalg.lstsq(design, y, 1e-6)[0])

    def terms(self, x: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(x)), (x - self.centre) / self.scale])[:, self.factors].prod(2)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.terms(x) @ self.coefficients


class PolynomialPolicy(Policy):
    """Gaussian noise around a polynomial of the observation."""

    kind: ClassVar[str] = "polynomial-policy"
    is_soft = True

    def __init__(self, schema: Schema, mean: Polynomial, covariance: np.ndarray) -> None:
        super().__init__(schema.observation_space, schema.action_space)
        self.mean, self.covariance = mean, covariance

    def act(self, obs: Leaves, state: object, starts: np.ndarray, deterministic: bool) -> tuple[Leaves, None]:
        means = self.mean(as_matrix(self.observation_space, obs))
        if not deterministic:
            means += self.rng.multivariate_normal(np.zeros(means.shape[1]), self.covariance, len(means))
        actions = clipped(self.action_space, as_leaves(self.action_space, means))
        parts = leaves(self.action_space)
        return {path: actions[path].astype(leaf.dtype) for path, leaf in parts.items()}, None

    def log_prob(self, obs: Leaves, actions: Leaves) -> np.ndarray | None:
        errors = as_matrix(self.action_space, actions) - self.mean(as_matrix(self.observation_space, obs))
        return np.atleast_1d(multivariate_normal.logpdf(errors, cov=self.covariance))

    def describe(self) -> tuple[Spec, Arrays]:
        return {}, vars(self.mean) | {"covariance": self.covariance}

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        mean = Polynomial(*(arrays[name] for name in ("centre", "scale", "factors", "coefficients")))
        return cls(schema, mean, arrays["covariance"])
