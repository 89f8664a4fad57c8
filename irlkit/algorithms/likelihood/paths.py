"""The likelihood of the path model (Ziebart et al., 2008). The context of a choice is its trip's destination.

    log π(a | s, d) = r(s, a) + log Z(s′, d) − log Z(s, d)

Summed over the choices this is Σ N r + Σ c log Z, where c counts arrivals less departures. With
Z = (I − M)⁻¹ and Y = Zᵀ(c / Z), a change in M changes the second sum by Yᵀ ΔM Z.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from irlkit.algorithms.likelihood.causal import Choices, Derivatives
from irlkit.envs.mdp import TabularMDP
from irlkit.models.features import Features
from irlkit.tabular.index import TabularIndex
from irlkit.tabular.routes import Network, RoutePolicy, network_of, successors


class Paths:
    """The path model, over the edges that some trip could use. Loops elsewhere do not limit the weights."""

    def __init__(self, mdp: TabularMDP, origins: np.ndarray, destinations: np.ndarray) -> None:
        graph, self._next_states = mdp.under(mdp.uniform_policy), successors(mdp)
        from_origin, to_destination = (
            np.isfinite(dijkstra(edges, indices=np.unique(ends), min_only=True))
            for edges, ends in ((graph, origins), (graph.T, destinations))
        )
        self._usable = np.where(
            from_origin[:, None] & to_destination[self._next_states], self._next_states, -1
        )

    def accepts(self, reward: np.ndarray) -> bool:
        return self.solve(reward) is not None

    def solve(self, reward: np.ndarray) -> "PathSolution | None":
        network = network_of(self._usable, reward)
        return (
            None if network.factors is None else PathSolution(network, network_of(self._next_states, reward))
        )


@dataclass(frozen=True, eq=False)
class _Destinations:
    """The choices on the way to some of the destinations."""

    network: Network
    rows: np.ndarray
    sums: np.ndarray
    departures: tuple[np.ndarray, np.ndarray]
    """The index into `sums` of the state that each choice leaves."""
    arrivals: tuple[np.ndarray, np.ndarray]

    def balance(self, choices: Choices) -> sparse.coo_array:
        """Return c, the arrivals less the departures, which is non-zero only where trips start and end."""
        counts = choices.counts[self.rows]
        arrivals, departures = (
            sparse.csr_array((counts, places), self.sums.shape) for places in (self.arrivals, self.departures)
        )
        return (arrivals - departures).tocoo()

    def adjoint(self, balance: sparse.coo_array) -> np.ndarray:
        ratios = np.zeros(self.sums.shape, order="F")
        ratios[balance.coords] = balance.data / self.sums[balance.coords]
        return self.network.factors.solve(ratios, "T")

    def flows(self, adjoint: np.ndarray, sums: np.ndarray) -> np.ndarray:
        """Return M(s, a) Σ_d adjoint(s, d) sums(s′, d)."""
        adjoint, sums = np.ascontiguousarray(adjoint), np.ascontiguousarray(sums)
        products = [
            np.einsum("sd,sd->s", adjoint, sums[next_states]) for next_states in self.network.next_states.T
        ]
        return self.network.weights * np.stack(products, 1)


class PathSolution:
    def __init__(self, network: Network, whole: Network) -> None:
        self.network, self._whole = network, whole

    def policy(self, index: TabularIndex) -> RoutePolicy:
        return RoutePolicy(index, self._whole if self._whole.factors else self.network)

    def log_probabilities(self, choices: Choices) -> np.ndarray:
        values = np.empty(len(choices.state))
        for batch in self._batches(choices):
            chosen = batch.network.log_weights[choices.state[batch.rows], choices.action[batch.rows]]
            values[batch.rows] = (
                chosen + np.log(batch.sums[batch.arrivals]) - np.log(batch.sums[batch.departures])
            )
        return values

    def gradient(self, choices: Choices) -> np.ndarray:
        total = np.zeros(self.network.next_states.shape)
        np.add.at(total, (choices.state, choices.action), choices.counts)
        for batch in self._batches(choices):
            total += batch.flows(batch.adjoint(batch.balance(choices)), batch.sums)
        return total

    def derivatives(self, choices: Choices, features: Features) -> Derivatives:
        next_states, size = self.network.next_states, len(features)
        phi = np.broadcast_to(features.of_states(np.arange(len(next_states))), (*next_states.shape, size))
        scores, hessian = phi[choices.state, choices.action], np.zeros((size, size))
        for batch in self._batches(choices):
            network, balance = batch.network, batch.balance(choices)
            adjoint, ends = batch.adjoint(balance), np.empty((balance.nnz, size))
            hessian += np.einsum("sa,sak,sal->kl", batch.flows(adjoint, batch.sums), phi, phi, optimize=True)
            for k in range(size):
                change = network.factors.solve(network.matrix(network.weights * phi[..., k]) @ batch.sums)
                relative = [
                    change[at] / batch.sums[at] for at in (batch.arrivals, batch.departures, balance.coords)
                ]
                scores[batch.rows, k] += relative[0] - relative[1]
                ends[:, k] = relative[2]
                cross = np.tensordot(batch.flows(adjoint, change), phi, 2)
                hessian[k] += cross
                hessian[:, k] += cross
            hessian -= ends.T @ (balance.data[:, None] * ends)
        return Derivatives(choices.counts @ scores, scores.__getitem__, -hessian, -hessian)

    def _batches(self, choices: Choices) -> Iterator[_Destinations]:
        next_states = self.network.next_states[choices.state, choices.action]
        for network, rows, sums, columns in self.network.solved(choices.context, choices.state):
            if len(rows):
                yield _Destinations(
                    network, rows, sums, (choices.state[rows], columns), (next_states[rows], columns)
                )
