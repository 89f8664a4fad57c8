"""The likelihood of the path model (Ziebart et al., 2008). The context of a choice is its trip's destination.

    log π(a | s, d) = r(s, a) + log Z(s′, d) − log Z(s, d)

Summed over the choices this is Σ N r + Σ c log Z, where c counts arrivals less departures. With
Z = (I − M)⁻¹ and Y = Zᵀ(c / Z), a change in M changes the second sum by Yᵀ ΔM Z.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from irlkit.algorithms.likelihood.causal import Choices, Derivatives
from irlkit.envs.mdp import TabularMDP
from irlkit.models.features import Features
from irlkit.tabular.index import TabularIndex
from irlkit.tabular.routes import Network, RoutePolicy, network_of, successors, usable_edges

_MAX_CACHED = 2**24


class Paths:
    """The path model, over the edges that some trip could use. Loops elsewhere do not limit the weights."""

    def __init__(self, mdp: TabularMDP, origins: np.ndarray, destinations: np.ndarray) -> None:
        self._next_states, self._usable = successors(mdp), usable_edges(mdp, origins, destinations)
        self._latest: tuple[np.ndarray, PathSolution | None] | None = None

    def accepts(self, reward: np.ndarray) -> bool:
        return self.solve(reward) is not None

    def solve(self, reward: np.ndarray) -> "PathSolution | None":
        if self._latest is None or not np.array_equal(self._latest[0], reward):
            network, whole = network_of(self._usable, reward), network_of(self._next_states, reward)
            self._latest = reward, None if network.factors is None else PathSolution(network, whole)
        return self._latest[1]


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


class PathSolution:
    def __init__(self, network: Network, whole: Network) -> None:
        self.network, self._whole = network, whole
        self._cached: tuple[Choices, list[_Destinations]] | None = None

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
        total = choices.table(self.network.next_states.shape)
        for batch in self._batches(choices):
            total += batch.network.flows(
                batch.network.adjoint(batch.balance(choices), batch.sums), batch.sums
            )
        return total

    def derivatives(self, choices: Choices, features: Features) -> Derivatives:
        next_states, size = self.network.next_states, len(features)
        phi = np.broadcast_to(features.of_states(np.arange(len(next_states))), (*next_states.shape, size))
        scores, hessian = phi[choices.state, choices.action], np.zeros((size, size))
        for batch in self._batches(choices):
            network, balance = batch.network, batch.balance(choices)
            adjoint, ends = network.adjoint(balance, batch.sums), np.empty((balance.nnz, size))
            hessian += np.einsum(
                "sa,sak,sal->kl", network.flows(adjoint, batch.sums), phi, phi, optimize=True
            )
            for k in range(size):
                change = network.factors.solve(network.matrix(network.weights * phi[..., k]) @ batch.sums)
                relative = [
                    change[at] / batch.sums[at] for at in (batch.arrivals, batch.departures, balance.coords)
                ]
                scores[batch.rows, k] += relative[0] - relative[1]
                ends[:, k] = relative[2]
                cross = np.tensordot(network.flows(adjoint, change), phi, 2)
                hessian[k] += cross
                hessian[:, k] += cross
            hessian -= ends.T @ (balance.data[:, None] * ends)
        return Derivatives(choices.counts @ scores, scores.__getitem__, -hessian, -hessian)

    def _batches(self, choices: Choices) -> Iterable[_Destinations]:
        """Solve for each destination. The latest choices' solutions are cached, if they are not too large."""
        if self._cached and self._cached[0].state is choices.state:  # A split changes only the counts.
            return self._cached[1]
        next_states = self.network.next_states[choices.state, choices.action]
        batches = (
            _Destinations(network, rows, sums, (choices.state[rows], columns), (next_states[rows], columns))
            for network, rows, sums, columns in self.network.solved(choices.context, choices.state)
            if len(rows)
        )
        if len(self.network.next_states) * len(np.unique(choices.context)) > _MAX_CACHED:
            return batches
        self._cached = choices, list(batches)
        return self._cached[1]
