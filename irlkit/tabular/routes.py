"""Ziebart's path model on a deterministic graph: P(path) ∝ exp Σ r, among the paths to a destination.

With M(s, s′) = exp r(s → s′), the sum over all paths from s to d is Z(s, d) = (I − M)⁻¹(s, d), so one
factorisation serves every destination, and π(a | s, d) = exp r(s, a) · Z(s′, d) / Z(s, d).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves
from irlkit.envs.mdp import TabularMDP
from irlkit.errors import IrlkitError
from irlkit.models.policy import Policy
from irlkit.models.stored import Arrays, Spec
from irlkit.tabular.index import TabularIndex
from irlkit.tabular.policy import choose
from irlkit.tabular.resolvent import factorise

_UNDERFLOW = 1e-200
_NUMBERS_AT_ONCE = 2**19


def successors(mdp: TabularMDP) -> np.ndarray:
    """(S, A): where each action leads; −1 where there is none."""
    outcomes = np.diff(mdp.transitions.indptr)
    if outcomes.max() > 1:
        raise IrlkitError(
            "This needs deterministic dynamics, and an action here has several outcomes. Use --model causal."
        )
    following = np.full(len(outcomes), -1)
    following[outcomes == 1] = mdp.transitions.indices
    return following.reshape(mdp.available.shape)


@dataclass(frozen=True, eq=False)
class Network:
    """Edges with their log-weights, −inf where there is none."""

    following: np.ndarray
    log_weights: np.ndarray

    @cached_property
    def weights(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.exp(self.log_weights)

    def matrix(self, values: np.ndarray) -> sparse.csr_array:
        """(S, S), from a value for each (s, a)."""
        state, action = np.nonzero(np.isfinite(self.log_weights))
        size = len(self.following)
        return sparse.csr_array((values[state, action], (state, self.following[state, action])), (size, size))

    @cached_property
    def factors(self) -> Any:
        """Of I − M; None if loops pay so well that the sum over paths is infinite."""
        size = len(self.following)
        try:
            factors = factorise(sparse.eye_array(size) - self.matrix(self.weights))
        except RuntimeError:
            return None
        sums = factors.solve(np.ones(size))
        return factors if (sums > 0.5).all() and np.isfinite(sums).all() else None

    def path_sums(self, destinations: np.ndarray) -> np.ndarray:
        ends = np.zeros((len(self.following), len(destinations)), order="F")
        ends[destinations, np.arange(len(destinations))] = 1
        return self.factors.solve(ends)

    def towards(self, destination: int) -> "Network":
        """The same model for one destination, shaped by the cheapest route so that its sums cannot underflow."""
        costs = self.matrix(np.maximum(-self.log_weights, 0) + 1e-9)
        distance = dijkstra(costs.T, indices=destination)
        usable = np.isfinite(distance)[self.following] & np.isfinite(self.log_weights)
        distance[np.isinf(distance)] = 0
        return Network(
            self.following,
            np.where(usable, self.log_weights + distance[:, None] - distance[self.following], -np.inf),
        )

    def solved(
        self, destinations: np.ndarray, states: np.ndarray
    ) -> Iterator[tuple["Network", np.ndarray, np.ndarray, np.ndarray]]:
        """For pairs of a destination and a state: a network, the pairs that it serves, Z, and their columns in it."""
        distinct, position = np.unique(destinations, return_inverse=True)
        size = max(1, _NUMBERS_AT_ONCE // len(self.following))
        for start in range(0, len(distinct), size):
            sums = self.path_sums(distinct[start : start + size])
            pairs = np.flatnonzero((position >= start) & (position < start + size))
            columns = position[pairs] - start
            remote = np.unique(columns[sums[states[pairs], columns] < _UNDERFLOW])
            near = ~np.isin(columns, remote)
            yield self, pairs[near], sums, columns[near]
            for column in remote:
                shaped, served = self.towards(distinct[start + column]), pairs[columns == column]
                yield shaped, served, shaped.path_sums(distinct[[start + column]]), np.zeros(len(served), int)


def network_of(following: np.ndarray, reward: np.ndarray) -> Network:
    return Network(following, np.where(following >= 0, reward.reshape(len(following), -1), -np.inf))


class RoutePolicy(Policy):
    """Observes a pair: the state, and the destination."""

    kind: ClassVar[str] = "routes"

    def __init__(self, index: TabularIndex, network: Network) -> None:
        super().__init__(index.with_destinations().observation_space, index.action_space)
        if network.factors is None:
            raise IrlkitError("Under this reward some loop pays so well that trips would never end.")
        self.index, self._network = index, network
        self._latest: dict[int, np.ndarray] = {}

    def probabilities(self, destination: int) -> np.ndarray:
        """(S, A), for a destination's index in the model. Zeros where it cannot be reached."""
        if destination not in self._latest:
            network = self._network
            sums = network.path_sums(np.array([destination]))[:, 0]
            if sums.min() < _UNDERFLOW:
                network = network.towards(destination)
                sums = network.path_sums(np.array([destination]))[:, 0]
            odds = network.weights * sums[network.following]
            self._latest = dict(list(self._latest.items())[-31:])
            self._latest[destination] = odds / np.maximum(odds.sum(1, keepdims=True), np.finfo(float).tiny)
        return self._latest[destination]

    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        states, destinations = (self.index.states({"": observations[path]}) for path in ("/0", "/1"))
        rows = np.array([self.probabilities(int(d))[s] for s, d in zip(states, destinations, strict=True)])
        if (lost := np.flatnonzero((rows.sum(1) == 0) & (states != destinations))).size:
            ends = (self.index.state_label(each[lost[0]]) for each in (states, destinations))
            raise IrlkitError("No route leads from {} to {}.".format(*ends))
        return self.index.actions(states, choose(rows, None if deterministic else self.rng)), None

    def describe(self) -> tuple[Spec, Arrays]:
        network = self._network
        return {}, {
            "following": network.following,
            "log_weights": network.log_weights,
            **self.index.describe(),
        }

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        return cls(TabularIndex.restore(schema, arrays), Network(arrays["following"], arrays["log_weights"]))
