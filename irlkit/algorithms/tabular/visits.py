"""Discounted visits of sampled episodes, comparable with a policy's exact ones."""

import numpy as np
from scipy import sparse

from irlkit.algorithms.tabular.placing import Placed
from irlkit.envs.mdp import TabularMDP


def discounted_visits(mdp: TabularMDP, discount: float, steps: Placed, last: Placed) -> sparse.csr_array:
    """(episodes, S·A), from some of the episodes' steps and the last one of each.

    A learner's sum runs for ever, so an episode's must be completed. A terminal state counts once, and an
    absorbing one for good.
    """
    kept, episode = np.unique(steps.view.episode, return_inverse=True)
    last = last[np.searchsorted(last.view.episode, kept)]
    length, endings = last.view.time + 1, _endings(mdp, last)
    weight = discounted_weights(steps.view.time, episode, length, endings.sum(1) == 0, discount)
    tail = discount**length / (1 - discount)
    ends = endings.tocoo()
    stay = np.where(mdp.is_terminal[ends.col], 1 - discount, 1) * tail[ends.row] * ends.data
    rows = np.concatenate([episode, ends.row])
    pairs = np.concatenate([steps.state * mdp.n_actions + steps.action, _any_pair(mdp, ends.col)])
    return sparse.csr_array((np.concatenate([weight, stay]), (rows, pairs)), (len(kept), mdp.available.size))


def discounted_weights(
    time: np.ndarray, episode: np.ndarray, length: np.ndarray, cut_off: np.ndarray, discount: float
) -> np.ndarray:
    """What each step counts for. An episode that was merely cut off is taken to go on as in its second half."""
    # Steps that were subsampled away are stood in for by the kept one before them.
    is_first, is_last = np.diff(episode, prepend=-1) > 0, np.diff(episode, append=len(length)) > 0
    since = np.where(is_first, 0, time)
    until = np.where(is_last, length[episode], np.roll(time, -1))
    late = (2 * until > length[episode]) & cut_off[episode]
    tail = discount**length / (1 - discount)
    return (discount**since - discount**until) / (1 - discount) + late * (
        tail / np.maximum(np.bincount(episode, late), 1)
    )[episode]


def _endings(mdp: TabularMDP, last: Placed) -> sparse.csr_array:
    """(episodes, S): the terminal or absorbing state where each ended; an empty row if it was cut off."""
    marks, count = last.view.demos.table[last.view.episode], len(last.state)
    is_end = mdp.is_terminal | np.isclose(mdp.under(mdp.uniform_policy).diagonal(), 1)
    seen = last.view.has_next & is_end[last.next_state]
    # A log that stops just where the model can end probably did end, unless it is marked otherwise.
    inferred = ~seen & (marks["terminated"] | ~(last.view.has_next | marks["truncated"] | marks["partial"]))
    chances = mdp.outcomes(last.state, last.action) @ sparse.diags_array(1.0 * is_end)
    total = chances.sum(1)
    endings = sparse.diags_array(inferred / np.where(total > 0, total, np.inf)) @ chances
    endings += sparse.csr_array((1.0 * seen, (np.arange(count), last.next_state)), endings.shape)
    # A grid's added sink takes the endings that the model cannot otherwise explain.
    if mdp.grid is not None and mdp.is_terminal[-1]:
        stray = marks["terminated"] & (endings.sum(1) == 0)
        endings += sparse.csr_array(
            (1.0 * stray, (np.arange(count), np.full(count, mdp.n_states - 1))), endings.shape
        )
    return endings


def _any_pair(mdp: TabularMDP, states: np.ndarray) -> np.ndarray:
    return states * mdp.n_actions + mdp.available[states].argmax(1)
