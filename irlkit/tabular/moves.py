"""Dynamics that share what an action does between states, so that no action is left without an outcome.

A move takes each coordinate of a state by an increment, or resets it to a value. For each action,

    P(· | s) = (counts(s) + m · prior(s)) / (tries(s) + m),
    prior(s) = (1 − ε) Σ_k p_k δ(move_k(s)) + ε · neighbours(s).

The kind of moves, and ε, are those that best predict held-out states. The strength m best predicts each
outcome from the state's other ones. Neighbours are states that the logs connect to s, so that where no
move fits, the guess opens no shortcut.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from scipy import sparse

UNKNOWN_VALUE = 5.0
"""The standard deviation, in nats, that is allowed for the value of an outcome that the logs cannot tell."""

_FOLDS = 5
_MAX_ENTRIES = 4_000_000
_MAX_SEARCH_TRANSITIONS = 3_000
_MIN_GAIN = 2.0
"""The gain in log-likelihood for which a less simple candidate is preferred."""

_STRENGTHS = (1e6, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 1e-9)


@dataclass(frozen=True, eq=False)
class Lattice:
    """The states as points with whole-number coordinates. An added terminal state comes after them."""

    axes: tuple[np.ndarray, ...]
    """The increasing values along each axis."""
    is_ordered: bool
    """False for text, where staying put is the only increment."""

    @cached_property
    def points(self) -> np.ndarray:
        return np.stack(np.meshgrid(*self.axes, indexing="ij"), -1).reshape(-1, len(self.axes))

    def nearest(self, points: np.ndarray) -> np.ndarray:
        positions = [
            np.searchsorted((axis[1:] + axis[:-1]) / 2, points[..., d]) for d, axis in enumerate(self.axes)
        ]
        return np.ravel_multi_index(positions, [len(axis) for axis in self.axes])


@dataclass(frozen=True, eq=False)
class Moves:
    """Move k takes a point x to relative[k] · x + offset[k]. One more move ends the episode."""

    lattice: Lattice
    relative: np.ndarray
    offset: np.ndarray
    stops_at_edge: bool
    """Whether a move that would leave the lattice stops at its edge. Otherwise it is not made."""
    links: sparse.csr_array | None = None
    """If given, a move is made only between states that the logs connect, as in a map with walls."""

    def targets(self, states: np.ndarray) -> np.ndarray:
        """Return the (states, moves) next states."""
        points = self.lattice.points
        moved = points[states, None] * self.relative + self.offset
        targets = self.lattice.nearest(moved)
        if not self.stops_at_edge:
            targets = np.where(((moved < points[0]) | (moved > points[-1])).any(2), states[:, None], targets)
        if self.links is not None and targets.size:
            is_linked = self.links[np.repeat(states, targets.shape[1]), targets.ravel()].reshape(
                targets.shape
            )
            targets = np.where(is_linked, targets, states[:, None])
        return np.column_stack([targets, np.full(len(states), len(points))])

    def held_out_probabilities(self, counts: sparse.coo_array) -> np.ndarray:
        """Return each transition's probability under moves that were fitted to other states."""
        matches, fold = self.matches(counts), np.unique(counts.row, return_inverse=True)[1] % _FOLDS
        probabilities = _move_probabilities(
            matches, counts.data[:, None] * (fold[:, None] != np.arange(_FOLDS))
        )
        predicted = (matches @ probabilities)[np.arange(len(fold)), fold]
        if self.links is None or not counts.nnz:
            return predicted
        return predicted * ((self.links[counts.row, counts.col] > 1) | (counts.row == counts.col))

    def matches(self, counts: sparse.coo_array) -> sparse.csr_array:
        """Return which moves explain each counted transition."""
        states, position = np.unique(counts.row, return_inverse=True)
        return sparse.csr_array(self.targets(states)[position] == counts.col[:, None], dtype=float)


@dataclass(frozen=True, eq=False)
class ActionModel:
    """What one action does. Its arrays have a row for each state."""

    counts: sparse.coo_array
    transitions: sparse.csr_array
    tries: np.ndarray
    strength: float
    prior_share: np.ndarray
    """m / (tries + m)."""
    miss: float
    """The share of held-out states' outcomes that no shared move explains."""
    uncertainty: float
    """Roughly the chance that the prior is wrong about a state where the action was never tried."""
    targets: np.ndarray
    """(states, moves)."""
    responsibilities: sparse.csr_array
    """(counted transitions, moves): the posterior probability of each move, times 1 − ε."""

    def influence(self, sensitivity: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return how one more of each counted transition changes Σ_s sensitivity(s) E[values(s′) | s]."""
        state, counts = self.counts.row, self.counts.data
        residual = values[self.counts.col] - (self.transitions @ values)[state]
        own = sensitivity[state] * (residual / (self.tries + self.strength)[state])[:, None]
        by_move = (values[self.targets] * self.prior_share[: len(self.targets), None]).T @ sensitivity[
            : len(self.targets)
        ]
        shared = self.responsibilities @ by_move
        explained, total = self.responsibilities.sum(1), max(counts @ self.responsibilities.sum(1), 1e-300)
        return own + (shared - np.outer(explained, counts @ shared / total)) / max(counts.sum(), 1)

    def prior_covariance(self, sensitivity: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the covariance of the same sum that comes from guessing, where there were few tries."""
        centred = values - values.mean()
        next_variance = (self.transitions @ centred**2 - (self.transitions @ centred) ** 2).clip(0)
        share, unknown = self.prior_share, self.miss * self.prior_share * UNKNOWN_VALUE
        variance = next_variance * share / (self.tries + self.strength + 1) + unknown**2
        common = unknown @ sensitivity
        return sensitivity.T @ (variance[:, None] * sensitivity) + np.outer(common, common)


def fit_action(
    counts: sparse.csr_array, weights: np.ndarray, links: sparse.csr_array, lattice: Lattice
) -> ActionModel:
    """Estimate one action's dynamics from its (S, S) counts.

    `weights` scales the counts by next state, and `links` counts the logs' steps between states, either way.
    """
    entries, tries, size = counts.tocoo(), counts.sum(1), counts.shape[0]
    degree = np.diff(links.indptr)
    # Leaving a transition out removes its link too, unless another step made the same one.
    is_neighbour = links[entries.row, entries.col] > 1 if entries.nnz else np.zeros(0)
    local = is_neighbour / degree[entries.row]
    floor, per_state = 1e-3 / size, entries.data / tries[entries.row]

    searched = (
        np.searchsorted(np.flatnonzero(tries), entries.row) % (1 + entries.nnz // _MAX_SEARCH_TRANSITIONS)
        == 0
    )
    sample = sparse.coo_array(
        (entries.data[searched], (entries.row[searched], entries.col[searched])), counts.shape
    )
    candidates = _candidate_moves(
        entries, lattice, links, max_moves=int(np.clip(_MAX_ENTRIES // (4 * size), 4, 200))
    )
    predictions = [moves.held_out_probabilities(sample) for moves in candidates]
    options = list(product((0.0, 0.1, 0.5, 1.0), range(len(candidates))))
    scores = [
        per_state[searched] @ np.log((1 - epsilon) * predictions[index] + epsilon * local[searched] + floor)
        for epsilon, index in options
    ]
    epsilon, index = options[_simplest(scores)] if entries.nnz else (1.0, 0)
    moves = candidates[index]
    matches = moves.matches(entries)
    shared = (1 - epsilon) * moves.held_out_probabilities(entries)
    prior = shared + epsilon * local + floor
    scores = [
        entries.data @ np.log((entries.data - 1 + m * prior) / (tries[entries.row] - 1 + m))
        for m in _STRENGTHS
    ]
    strength = _STRENGTHS[_simplest(scores)]

    weighted = entries.data * weights[entries.col]
    probabilities = _move_probabilities(matches, weighted[:, None])[:, 0]
    kept = np.flatnonzero(probabilities * weighted.sum() > 0.01)
    epsilon = epsilon if kept.size else 1.0
    probabilities = probabilities[kept] / probabilities[kept].sum()
    targets = moves.targets(np.arange(len(lattice.points)))[:, kept]
    origins = np.repeat(np.arange(len(targets)), len(kept))
    by_moves = sparse.csr_array(
        (np.tile(probabilities, len(targets)), (origins, targets.ravel())), counts.shape
    )
    priors = (1 - epsilon) * by_moves + epsilon * _normalised(links.sign())
    prior_share = np.where((tries > 0) & (strength < 1e-3), 0, strength / (tries + strength))
    own = _normalised(counts @ sparse.diags_array(weights))
    transitions = sparse.diags_array(1 - prior_share) @ own + sparse.diags_array(prior_share) @ priors

    miss = float(per_state @ (shared < floor) / per_state.sum()) if entries.nnz else 1.0
    uncertainty = min(1.0, miss + (1 - probabilities @ probabilities) / (strength + 1))
    responsibilities = (1 - epsilon) * _normalised(matches[:, kept] @ sparse.diags_array(probabilities))
    return ActionModel(
        entries, transitions, tries, strength, prior_share, miss, uncertainty, targets, responsibilities
    )


def _candidate_moves(
    counts: sparse.coo_array, lattice: Lattice, links: sparse.csr_array, max_moves: int
) -> list[Moves]:
    """List the kinds of moves: each choice of increments or resets by axis, a mixture, and increments within walls."""
    points, dimensions = lattice.points, len(lattice.axes)
    within = counts.col < len(points)
    points_before, points_after = points[counts.row[within]], points[counts.col[within]]

    def commonest(relative: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        offsets, which = np.unique(points_after - points_before * relative, axis=0, return_inverse=True)
        offsets = offsets[np.argsort(-np.bincount(which, counts.data[within]), kind="stable")[:max_moves]]
        offsets = offsets if lattice.is_ordered or not any(relative) else offsets[~offsets.any(1)]
        return np.broadcast_to(relative, offsets.shape), offsets

    kinds = [commonest(relative) for relative in product((1, 0), repeat=dimensions)]
    kinds.append(tuple(np.vstack(pair) for pair in zip(kinds[0], kinds[-1], strict=True)))  # type: ignore[arg-type]
    candidates = [Moves(lattice, *kind, stops_at_edge) for kind in kinds for stops_at_edge in (True, False)]
    return [*candidates, Moves(lattice, *kinds[0], stops_at_edge=False, links=links)]


def _move_probabilities(matches: sparse.csr_array, counts: np.ndarray) -> np.ndarray:
    """Fit the moves' probabilities by EM for each column of counts, since several can explain one transition."""
    probabilities, transposed = np.ones((matches.shape[1], counts.shape[1])), matches.T.tocsr()
    for _ in range(40 if np.diff(matches.indptr).max(initial=0) > 1 else 1):
        probabilities *= transposed @ (counts / np.maximum(matches @ probabilities, 1e-300))
        probabilities /= np.maximum(probabilities.sum(0), 1e-300)
    return probabilities


def _simplest(scores: list[float]) -> int:
    """Return the first candidate whose log-likelihood is about as good as the best."""
    return int(np.argmax(np.array(scores) >= max(scores) - _MIN_GAIN))


def _normalised(matrix: sparse.csr_array) -> sparse.csr_array:
    return sparse.diags_array(1 / np.maximum(matrix.sum(1), 1e-300)) @ matrix
