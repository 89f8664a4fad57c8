"""The dynamics and features that a reward was fitted with, which a run keeps for evaluation and refits."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from scipy import sparse

from irlkit.data.schema import Schema
from irlkit.data.spaces import discrete_values, unflatten
from irlkit.envs.mdp import TabularMDP
from irlkit.models.feature_sources import own_features
from irlkit.models.features import Features, dense
from irlkit.models.stored import Arrays, Spec, nested, part
from irlkit.tabular.index import TabularIndex

MAX_ENTRIES = 2_000_000


@dataclass(frozen=True, eq=False)
class FittedModel:
    kind: ClassVar[str] = "mdp"

    mdp: TabularMDP
    index: TabularIndex
    features: Features | None = None
    """None if the run's options name the features, so that they can be built again."""
    formula: str | None = None
    """The text that the features came from, if it reads columns. The model's own features are then kept too."""
    visits: np.ndarray | None = None
    """For what-ifs: how often the demonstrations were in each state, and where episodes start."""
    starts: np.ndarray | None = None

    @property
    def is_small(self) -> bool:
        return self.mdp.transitions.nnz + (self.features.matrix.size if self.features else 0) <= MAX_ENTRIES

    def describe(self) -> tuple[Spec, Arrays]:
        mdp, features = self.mdp, self.features
        given = {name: getattr(mdp, name) for name in ("initial", "coordinates", "available", "is_terminal")}
        given |= {"visits": self.visits, "starts": self.starts}
        arrays = {name: array for name, array in given.items() if array is not None}
        arrays |= nested("transitions", _entries(mdp.transitions)) | self.index.describe()
        spec: Spec = {"is_estimated": mdp.is_estimated, "formula": self.formula}
        if self.formula and (own := own_features(mdp)) is not None:
            spec["columns"], arrays["columns"] = own.names, dense(own.matrix)
        if features is None:
            return spec, arrays
        spec |= {"names": features.names, "per_action": features.per_action}
        matrix = features.matrix
        return spec, arrays | (
            nested("features", _entries(matrix)) if sparse.issparse(matrix) else {"features": matrix}
        )

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        index, (states, actions) = TabularIndex.restore(schema, arrays), arrays["available"].shape
        mdp = TabularMDP(
            _matrix(part("transitions", arrays), (states * actions, states)),
            arrays.get("initial"),
            arrays["is_terminal"],
            available=arrays["available"],
            states=None if index.grid else discrete_values(index.state_space),
            actions=unflatten(index.action_space, {"": index.action_codes}),
            coordinates=arrays.get("coordinates"),
            grid=index.grid,
        )
        # The first files did not store this.
        mdp.is_estimated = spec.get("is_estimated", not mdp.available.all())
        if "columns" in spec:
            mdp.features = Features(
                arrays["columns"], spec["columns"], actions, len(arrays["columns"]) > states
            )
        logged = arrays.get("visits"), arrays.get("starts")
        if "names" not in spec:
            return cls(mdp, index, None, None, *logged)
        shape = states * (actions if spec["per_action"] else 1), len(spec["names"])
        matrix = arrays["features"] if "features" in arrays else _matrix(part("features", arrays), shape)
        features = Features(matrix.reshape(shape), spec["names"], actions, spec["per_action"])
        return cls(mdp, index, features, spec.get("formula"), *logged)


def _entries(matrix: sparse.sparray) -> Arrays:
    entries = matrix.tocoo()
    return {"value": entries.data, "row": entries.row, "column": entries.col}


def _matrix(entries: Arrays, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((entries["value"], (entries["row"], entries["column"])), shape)
