"""Estimate a TabularMDP from logs alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from scipy import sparse

from irlkit.data.spaces import category_ranges, discrete_values
from irlkit.data.transitions import Transitions
from irlkit.envs.mdp import Grid, TabularMDP, interleaved, transition_matrix
from irlkit.tabular.moves import ActionModel, Lattice, fit_action


@dataclass(frozen=True, eq=False)
class Estimate:
    mdp: TabularMDP
    coverage: dict[str, Any]
    actions: list[ActionModel]
    """How each action's dynamics were estimated. It is empty if the model has only the observed actions."""
    steps: np.ndarray
    """The episode, state, action and next state of each step whose outcome is known, as four rows."""

    def covariance(self, sensitivities: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """Return the covariance, due to the estimated dynamics, of Σ λ(s, a) E[V(s′) | s, a].

        The sum is also over the given pairs of λ, which is (S, A, K), and V.
        """
        episode, state, action, next_state = self.steps
        cluster, size = clusters(episode), self.mdp.n_states
        totals, covariance = np.zeros((cluster.max(initial=0) + 1, sensitivities[0][0].shape[2])), 0
        for a, model in enumerate(self.actions):
            taken, counted = action == a, model.counts.row.astype(np.int64) * size + model.counts.col
            entry = np.searchsorted(counted, state[taken] * size + next_state[taken])
            tally = sparse.csr_array(
                (np.ones(len(entry)), (cluster[taken], entry)), (len(totals), len(counted))
            )
            for sensitivity, values in sensitivities:
                totals += tally @ model.influence(sensitivity[:, a], values)
                covariance += model.prior_covariance(sensitivity[:, a], values)
        return covariance + totals.T @ totals


def estimate_mdp(
    steps: Transitions, bins: int | None = None, *, seen_only: bool = False, grid: Grid | None = None
) -> Estimate:
    """Estimate the dynamics from logged steps.

    Every action is available everywhere, and its outcomes are shared between states where that predicts
    held-out ones. With `seen_only`, an action is unavailable wherever it was never taken. That suits a hard
    planner, which would exploit any guessed shortcut, but it biases a likelihood.
    """
    space: Any = steps.demos.observation_space
    action_space: Any = steps.demos.action_space
    grid = None if isinstance(space, Discrete) else grid or grid_for(steps, bins)
    named = grid.size if grid else int(space.n)

    def states_of(values: np.ndarray) -> np.ndarray:
        return grid.cell_of(values) if grid else values.astype(np.int64) - space.start

    state, action = states_of(steps.obs[""]), steps.acts[""].astype(np.int64) - action_space.start
    next_state, pair = states_of(steps.next_obs[""]), state * int(action_space.n) + action
    # Where a log stops is its final state, numbered negatively, or failing that its last state-action pair.
    stops, continued = (
        np.where(steps.has_next, -1 - next_state, pair),
        np.append(-1 - state, pair[~steps.is_last]),
    )
    ended = steps.terminated | always_last(steps, stops, continued)
    acted_in = np.isin(np.arange(named), state)
    # An ending in a state that is also lived in, or in an unknown one, goes to an added sink.
    to_sink = ended & (~steps.has_next | acted_in[next_state] | (grid is not None))
    next_state = np.where(to_sink, named, next_state)
    shape = named + bool(to_sink.any()), int(action_space.n)
    terminal = np.isin(np.arange(shape[0]), next_state[ended])

    weights = outcome_weights(action, steps.has_next, ended)
    known = np.stack([steps.episode, state, action, next_state])[:, weights > 0]
    counts = transition_matrix(*known[1:], 1.0, shape)  # type: ignore[call-arg]
    tries, models = counts.sum(1).reshape(shape), []
    if seen_only:
        unexplored = (tries.sum(1) == 0) & ~terminal
        commonest = int(np.bincount(action).argmax())
        counts = _smoothed(counts, shape[1]) + _ways_back(known[1], known[3], unexplored, shape, commonest)
    else:
        links, lattice = _links(known[1], known[3], shape[0]), _lattice(space, grid)
        for a in range(shape[1]):
            by_next_state = np.where(terminal, 1, weights[action == a].max(initial=1))
            models.append(fit_action(counts[a :: shape[1]], by_next_state, links, lattice))
        counts = interleaved([model.transitions for model in models])
    totals = counts.sum(1)
    mdp = TabularMDP(
        sparse.diags_array(1 / np.where(totals > 0, totals, 1)) @ counts,
        terminal=terminal,
        available=totals.reshape(shape) > 0,
        states=discrete_values(space) if isinstance(space, Discrete) else None,
        actions=discrete_values(action_space),
        grid=grid,
    )
    mdp.is_estimated = True
    visited = tries.any(1)
    coverage = {
        "states_seen": int(np.count_nonzero((visited | terminal)[:named])),
        "states": named,
        "share_of_their_actions_seen": float((tries[visited] > 0).mean()) if visited.any() else 0.0,
        "pairs_seen_once": int(np.count_nonzero(tries == 1)),
        "states_with_a_choice": int(np.count_nonzero((tries > 0).sum(1) > 1)),
    }
    return Estimate(mdp, coverage, models, known)


def always_last(steps: Transitions, keys: np.ndarray, continued: np.ndarray) -> np.ndarray:
    """Find unflagged last steps that must be terminations: several logs stop at their key, and none goes on."""
    flags = steps.demos.table[steps.episode[steps.is_last]]
    unflagged = steps.is_last.copy()
    unflagged[unflagged] = ~(flags["terminated"] | flags["truncated"] | flags["partial"])
    stops, counts = np.unique(keys[unflagged], return_counts=True)
    # Where logs are short, many steps are last by chance, and it takes more of them to tell.
    share = steps.is_last.mean()
    is_significant = (counts >= 3) & ((share**counts * len(stops) < 0.2) | (share == 1))
    return unflagged & np.isin(keys, np.setdiff1d(stops[is_significant], continued))


def outcome_weights(action: np.ndarray, has_next: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """Weigh each step for estimating what follows it, with 0 where that is unknown.

    A log's last step shows its outcome only if it terminates. So that terminations are not overcounted, the
    action's other continuing steps stand in for those that went on unseen.
    """
    continuing, observed = (np.bincount(action, each) for each in (~terminated, ~terminated & has_next))
    return np.where(terminated, 1.0, has_next * (continuing / np.maximum(observed, 1))[action])


def clusters(episode: np.ndarray) -> np.ndarray:
    """Number groups of steps that count as independent: episodes or, if there are few, short stretches."""
    episodes, cluster = np.unique(episode, return_inverse=True)
    return cluster if len(episodes) >= 30 else np.arange(len(episode)) // (1 + len(episode) // 1000)


def _links(state: np.ndarray, next_state: np.ndarray, size: int) -> sparse.csr_array:
    """Count the steps between each two states, either way. A state with none is linked to itself."""
    moves = state != next_state
    alone = np.setdiff1d(np.arange(size), np.append(state, next_state))
    rows, columns = (
        np.concatenate([a, b[moves], alone]) for a, b in ((state, next_state), (next_state, state))
    )
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), (size, size))


def _lattice(space: Discrete, grid: Grid | None) -> Lattice:
    if grid:
        return Lattice(tuple(map(np.arange, grid.bins)), is_ordered=True)
    values = discrete_values(space)
    is_ordered = values.dtype.kind != "U" and bool((np.diff(values) > 0).all())
    return Lattice((values.astype(np.int64) if is_ordered else np.arange(len(values)),), is_ordered)


def _smoothed(counts: sparse.csr_array, n_actions: int) -> sparse.csr_array:
    """Spread a few pseudo-tries of each seen action over the places that its state is known to lead to.

    Otherwise a risky action that was tried once, and went well, looks safe. How many is decided by how
    well each try is predicted from the others, which comes to none in a deterministic world.
    """
    tries, entries = counts.sum(1), counts.tocoo()
    neighbours = (
        sparse.csr_array((entries.data, (entries.row // n_actions, entries.col)), (counts.shape[1],) * 2) > 0
    )
    share = 1 / np.maximum(neighbours.sum(1), 1)

    def left_out_likelihood(pseudocount: float) -> float:
        chance = (entries.data - 1 + pseudocount * share[entries.row // n_actions]) / (
            tries[entries.row] - 1 + pseudocount
        )
        return entries.data @ np.log(chance)

    pseudocount = max([1e-9, 0.1, 0.3, 1.0, 3.0], key=left_out_likelihood) if counts.nnz else 0
    if pseudocount < 0.1:
        return counts
    state = np.arange(len(tries)) // n_actions
    return counts + sparse.diags_array(pseudocount * share[state] * (tries > 0)) @ neighbours[state].astype(
        float
    )


def _ways_back(
    state: np.ndarray, next_state: np.ndarray, unexplored: np.ndarray, shape: tuple[int, int], action: int
) -> sparse.csr_array:
    """Send a state where a log stops back to where it was reached from, so that it does not act as a terminal state."""
    frontier = unexplored[next_state]
    never_reached = np.setdiff1d(np.flatnonzero(unexplored), next_state)
    origins = np.concatenate([next_state[frontier], never_reached])
    targets = np.concatenate([state[frontier], never_reached])
    return transition_matrix(origins, np.full(len(origins), action), targets, 1.0, shape)


def grid_for(steps: Transitions, bins: int | None) -> Grid:
    """Divide the data's range into cells of about ten steps. Whole numbers get a cell each if they can."""
    space = steps.demos.observation_space
    if not isinstance(space, Box):
        start, count = category_ranges(space)
        return Grid(start - 0.5, start + count - 0.5, tuple(count.tolist()))
    points = steps.demos.columns["observations"][:].reshape(-1, space.low.size).astype(float)
    low, high = points.min(0), points.max(0)
    usual = bins or int(np.clip((len(steps) / 10) ** (1 / len(low)), 2, 10_000 ** (1 / len(low))))
    whole = (points % 1 == 0).all(0) & (high - low < (bins or 100_000 ** (1 / len(low))))
    counts = np.where(whole | (high == low), high - low + 1, usual).astype(int)
    margin = np.where(whole | (high == low), 0.5, 0)
    return Grid(low - margin, high + margin, tuple(counts.tolist()))
