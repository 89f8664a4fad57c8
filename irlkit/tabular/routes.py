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
    """Return the (S, A) next state of each action in a deterministic model, or −1 where there is none."""
    outcomes = np.diff(mdp.transitions.indptr)
    if outcomes.max() > 1:
        raise IrlkitError(
            "The path model needs deterministic dynamics, and an action here has several outcomes. Use --model causal."
        )
    next_states = np.full(len(outcomes), -1)
    next_states[outcomes == 1] = mdp.transitions.indices
    return next_states.reshape(mdp.available.shape)


@dataclass(frozen=True, eq=False)
class Network:
    """A graph whose edges have log-weights, which are −inf where there is no edge."""

    next_states: np.ndarray
    log_weights: np.ndarray
    shaping: np.ndarray | None = None
    """If the weights are shaped towards a destination, what that adds to each state's log Z."""

    @cached_property
    def weights(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.exp(self.log_weights)

    def matrix(self, values: np.ndarray) -> sparse.csr_array:
        """Arrange a value for each (s, a) as an (S, S) matrix."""
        state, action = np.nonzero(np.isfinite(self.log_weights))
        size = len(self.next_states)
        return sparse.csr_array(
            (values[state, action], (state, self.next_states[state, action])), (size, size)
        )

    @cached_property
    def factors(self) -> Any:
        """The LU factors of I − M, or None if the sum over paths is infinite."""
        size = len(self.next_states)
        try:
            factors = factorise(sparse.eye_array(size) - self.matrix(self.weights))
        except RuntimeError:
            return None
        sums = factors.solve(np.ones(size))
        return factors if (sums > 0.5).all() and np.isfinite(sums).all() else None

    def path_sums(self, destinations: np.ndarray) -> np.ndarray:
        ends = np.zeros((len(self.next_states), len(destinations)), order="F")
        ends[destinations, np.arange(len(destinations))] = 1
        return self.factors.solve(ends)

    def adjoint(self, balance: sparse.coo_array, sums: np.ndarray) -> np.ndarray:
        """Return Y = Zᵀ(c / Z), for counts c of states by destination."""
        ratios = np.zeros(sums.shape, order="F")
        ratios[balance.coords] = balance.data / sums[balance.coords]
        return self.factors.solve(ratios, "T")

    def flows(self, adjoint: np.ndarray, sums: np.ndarray) -> np.ndarray:
        """Return M(s, a) Σ_d adjoint(s, d) sums(s′, d)."""
        adjoint, sums = np.ascontiguousarray(adjoint), np.ascontiguousarray(sums)
        products = [np.einsum("sd,sd->s", adjoint, sums[next_states]) for next_states in self.next_states.T]
        return self.weights * np.stack(products, 1)

    def towards(self, destination: int) -> "Network":
        """Shape the weights by the cheapest route to one destination, so that path sums cannot underflow."""
        costs = self.matrix(np.maximum(-self.log_weights, 0) + 1e-9)
        distance = dijkstra(costs.T, indices=destination)
        usable = np.isfinite(distance)[self.next_states] & np.isfinite(self.log_weights)
        distance[np.isinf(distance)] = 0
        return Network(
            self.next_states,
            np.where(usable, self.log_weights + distance[:, None] - distance[self.next_states], -np.inf),
            distance,
        )

    def solved(
        self, destinations: np.ndarray, states: np.ndarray
    ) -> Iterator[tuple["Network", np.ndarray, np.ndarray, np.ndarray]]:
        """Solve for Z in batches of destinations. Yields a network, the rows that it serves, Z, and their columns."""
        distinct, position = np.unique(destinations, return_inverse=True)
        size = max(1, _NUMBERS_AT_ONCE // len(self.next_states))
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


def usable_edges(mdp: TabularMDP, origins: np.ndarray, destinations: np.ndarray) -> np.ndarray:
    """Return the successors, without the edges that none of these trips could use."""
    graph, next_states = mdp.under(mdp.uniform_policy), successors(mdp)
    from_origin, to_destination = (
        np.isfinite(dijkstra(edges, indices=np.unique(ends), min_only=True))
        for edges, ends in ((graph, origins), (graph.T, destinations))
    )
    return np.where(from_origin[:, None] & to_destination[next_states], next_states, -1)


def network_of(next_states: np.ndarray, reward: np.ndarray) -> Network:
    return Network(next_states, np.where(next_states >= 0, reward.reshape(len(next_states), -1), -np.inf))


class RoutePolicy(Policy):
    """The path model's policy. It observes a pair: the state and the destination."""

    kind: ClassVar[str] = "routes"
    is_soft = True

    def __init__(self, index: TabularIndex, network: Network) -> None:
        super().__init__(index.with_destinations().observation_space, index.action_space)
        if network.factors is None:
            raise IrlkitError(
                "Under these weights some loop has so high a reward that trips would never end."
            )
        self.index, self._network = index, network
        self._cache: dict[int, np.ndarray] = {}

    def probabilities(self, destination: int) -> np.ndarray:
        """Return the (S, A) probabilities towards a destination, with zeros where it cannot be reached."""
        if destination not in self._cache:
            network = self._network
            sums = network.path_sums(np.array([destination]))[:, 0]
            if sums.min() < _UNDERFLOW:
                network = network.towards(destination)
                sums = network.path_sums(np.array([destination]))[:, 0]
            odds = network.weights * sums[network.next_states]
            self._cache = dict(list(self._cache.items())[-31:])
            self._cache[destination] = odds / np.maximum(odds.sum(1, keepdims=True), np.finfo(float).tiny)
        return self._cache[destination]

    def towards(self, states: np.ndarray, destinations: np.ndarray) -> np.ndarray:
        """Return the (N, A) probabilities in each state, on the way to its own destination."""
        rows = np.empty((len(states), self._network.next_states.shape[1]))
        for destination in np.unique(destinations).tolist():
            bound = destinations == destination
            rows[bound] = self.probabilities(destination)[states[bound]]
        return rows

    def action_probabilities(self, obs: Leaves, time: np.ndarray | None = None) -> np.ndarray:
        """Return the (N, A) probabilities of the actions, in the order of their space."""
        states, destinations = self._ends(obs)
        return self.index.by_label(states, self.towards(states, destinations))

    def _ends(self, obs: Leaves) -> list[np.ndarray]:
        return [self.index.states({"": obs[path]}) for path in ("/0", "/1")]

    def act(
        self, observations: Leaves, state: object, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, None]:
        states, destinations = self._ends(observations)
        rows = self.towards(states, destinations)
        if (lost := np.flatnonzero((rows.sum(1) == 0) & (states != destinations))).size:
            ends = (self.index.state_label(each[lost[0]]) for each in (states, destinations))
            raise IrlkitError("No route leads from {} to {}.".format(*ends))
        return self.index.actions(states, choose(rows, None if deterministic else self.rng)), None

    def describe(self) -> tuple[Spec, Arrays]:
        network = self._network
        return {}, {
            "following": network.next_states,
            "log_weights": network.log_weights,
            **self.index.describe(),
        }

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        return cls(TabularIndex.restore(schema, arrays), Network(arrays["following"], arrays["log_weights"]))
