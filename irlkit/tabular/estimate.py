"""A TabularMDP from logs alone.

Only what was seen can happen. An action never taken in a state is unavailable there, since any guess at
its outcome could be a shortcut that the planner would seize on.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from scipy import sparse

from irlkit.data.spaces import category_ranges, discrete_values
from irlkit.data.transitions import Transitions
from irlkit.envs.mdp import Grid, TabularMDP, transition_matrix


@dataclass(frozen=True)
class Estimate:
    mdp: TabularMDP
    coverage: dict[str, Any]


def estimate_mdp(steps: Transitions, bins: int | None = None) -> Estimate:
    space: Any = steps.demos.observation_space
    action_space: Any = steps.demos.action_space
    grid = None if isinstance(space, Discrete) else _grid_for(steps, bins)
    named = grid.size if grid else int(space.n)

    def states_of(values: np.ndarray) -> np.ndarray:
        return grid.cell_of(values) if grid else values.astype(np.int64) - space.start

    state, action = states_of(steps.obs[""]), steps.acts[""].astype(np.int64) - action_space.start
    next_state, ended = states_of(steps.next_obs[""]), steps.terminated
    ended = ended | _always_last(steps, state, state * int(action_space.n) + action, next_state)
    acted_in = np.isin(np.arange(named), state)
    # An ending in a state that is also lived in, or in an unknown one, goes to an added sink.
    to_sink = ended & (~steps.has_next | acted_in[next_state] | (grid is not None))
    next_state = np.where(to_sink, named, next_state)
    shape = named + bool(to_sink.any()), int(action_space.n)
    terminal = np.isin(np.arange(shape[0]), next_state[ended])

    known = steps.has_next | ended
    counts = transition_matrix(state[known], action[known], next_state[known], 1.0, shape)
    tries = counts.sum(1).reshape(shape)
    counts = _smoothed(counts, shape[1])
    unexplored = (tries.sum(1) == 0) & ~terminal
    counts = counts + _ways_back(
        state[known], next_state[known], unexplored, shape, int(np.bincount(action).argmax())
    )
    totals = counts.sum(1)
    mdp = TabularMDP(
        sparse.diags_array(1 / np.where(totals > 0, totals, 1)) @ counts,
        terminal=terminal,
        available=totals.reshape(shape) > 0,
        states=discrete_values(space) if isinstance(space, Discrete) else None,
        actions=discrete_values(action_space),
        grid=grid,
    )
    visited = tries.any(1)
    return Estimate(
        mdp,
        {
            "states_seen": int(np.count_nonzero((visited | terminal)[:named])),
            "states": named,
            "share_of_their_actions_seen": float((tries[visited] > 0).mean()) if visited.any() else 0.0,
            "pairs_seen_once": int(np.count_nonzero(tries == 1)),
            "states_with_a_choice": int(np.count_nonzero((tries > 0).sum(1) > 1)),
        },
    )


def _always_last(
    steps: Transitions, state: np.ndarray, pair: np.ndarray, next_state: np.ndarray
) -> np.ndarray:
    """Unflagged last steps that must be terminations: three or more logs stop there, and none goes on."""
    marks = steps.demos.table[steps.episode[steps.is_last]]
    unflagged = steps.is_last.copy()
    unflagged[unflagged] = ~(marks["terminated"] | marks["truncated"] | marks["partial"])
    # Where a log stops is its final state, numbered negatively, or failing that its last state-action pair.
    keys = np.where(steps.has_next, -1 - next_state, pair)
    stops, counts = np.unique(keys[unflagged], return_counts=True)
    goes_on = np.concatenate([-1 - state, pair[~steps.is_last]])
    return unflagged & np.isin(keys, np.setdiff1d(stops[counts >= 3], goes_on))


def _smoothed(counts: sparse.csr_array, n_actions: int) -> sparse.csr_array:
    """Spread a few imagined tries of each seen action over the places that its state is known to lead to.

    Otherwise a risky action that was tried once, and went well, looks safe. How many is decided by how
    well each try is predicted from the others, which comes to none in a deterministic world.
    """
    tries, entries = counts.sum(1), counts.tocoo()
    neighbours = (
        sparse.csr_array((entries.data, (entries.row // n_actions, entries.col)), (counts.shape[1],) * 2) > 0
    )
    share = 1 / np.maximum(neighbours.sum(1), 1)

    def left_out_likelihood(imagined: float) -> float:
        chance = (entries.data - 1 + imagined * share[entries.row // n_actions]) / (
            tries[entries.row] - 1 + imagined
        )
        return entries.data @ np.log(chance)

    imagined = max([1e-9, 0.1, 0.3, 1.0, 3.0], key=left_out_likelihood) if counts.nnz else 0
    if imagined < 0.1:
        return counts
    state = np.arange(len(tries)) // n_actions
    return counts + sparse.diags_array(imagined * share[state] * (tries > 0)) @ neighbours[state].astype(
        float
    )


def _ways_back(
    state: np.ndarray, next_state: np.ndarray, unexplored: np.ndarray, shape: tuple[int, int], action: int
) -> sparse.csr_array:
    """A state where the log stops leads back where it was reached from: no free exit, and no place to linger."""
    frontier = unexplored[next_state]
    never_reached = np.setdiff1d(np.flatnonzero(unexplored), next_state)
    origins = np.concatenate([next_state[frontier], never_reached])
    targets = np.concatenate([state[frontier], never_reached])
    return transition_matrix(origins, np.full(len(origins), action), targets, 1.0, shape)


def _grid_for(steps: Transitions, bins: int | None) -> Grid:
    """Cells over the data's range, with about ten steps for each. Whole numbers get a cell each if they can."""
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
