"""Demonstrated transitions as indices into a TabularMDP, and checks that they agree with it."""

from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box, Discrete, Space
from scipy import sparse

from irlkit.data.demos import Demos
from irlkit.data.labels import respelled
from irlkit.data.spaces import Leaves, discrete_values, flatten, unflatten
from irlkit.data.transitions import Transitions
from irlkit.envs.mdp import TabularMDP
from irlkit.errors import IrlkitError
from irlkit.tabular.index import TabularIndex, has_destination, state_space_of
from irlkit.tabular.routes import successors


@dataclass(frozen=True, eq=False)
class IndexedTransitions:
    view: Transitions
    state: np.ndarray
    action: np.ndarray
    """The expert's choice, as a column of the model's tables."""
    executed: np.ndarray
    """The action that was carried out."""
    next_state: np.ndarray
    """Where `view.has_next` is false, the step's own state."""

    @classmethod
    def of(cls, view: Transitions, mdp: TabularMDP, index: TabularIndex) -> "IndexedTransitions":
        demos = view.demos
        state, next_state = (states_in(index, view, each) for each in (view.obs, view.next_obs))
        if demos.has_actions:
            action, executed = (
                index.action_indices(
                    state, _translated(demos.action_space, index.action_space, each[""], "actions")
                )
                for each in (view.expert_acts, view.acts)
            )
            return cls(view, state, action, executed, next_state)
        action = _inferred_actions(mdp, state, next_state, view.has_next)
        return cls(view, state, action, action, next_state)[view.has_next]

    def __getitem__(self, rows: np.ndarray) -> "IndexedTransitions":
        return IndexedTransitions(*(column[rows] for column in vars(self).values()))


def states_in(index: TabularIndex, view: Transitions, observations: Leaves, path: str = "/0") -> np.ndarray:
    """Return the model's index of each observation. `path` picks the state or the destination of a pair."""
    values = observations[path if path in observations else ""]
    if index.grid is not None:
        return index.states({"": values})
    return index.states(
        _translated(state_space_of(view.demos.observation_space), index.state_space, values, "states")
    )


def destinations(steps: IndexedTransitions, mdp: TabularMDP, index: TabularIndex) -> np.ndarray:
    """Return the destination of each step's trip: as observed, or else where its last action leads."""
    view = steps.view
    if has_destination(view.demos.observation_space):
        return states_in(index, view, view.obs, "/1")
    last = last_choices(view.demos, mdp, index)
    return successors(mdp)[last.state, last.executed][np.searchsorted(last.view.episode, view.episode)]


def last_choices(demos: Demos, mdp: TabularMDP, index: TabularIndex) -> IndexedTransitions:
    """Return each episode's last step that is not taken in a terminal state."""
    steps = IndexedTransitions.of(demos.transitions(), mdp, index)
    steps = steps[~mdp.is_terminal[steps.state]]
    return steps[np.diff(steps.view.episode, append=-1) != 0]


def check_dynamics(mdp: TabularMDP, steps: IndexedTransitions) -> list[str]:
    """Refuse a model whose actions are mixed up, and note transitions that it rules out."""
    steps = steps[steps.view.has_next & ~steps.view.terminated]
    if not len(steps.state):
        return []
    sample = steps[np.arange(0, len(steps.state), max(1, len(steps.state) // 50_000))]
    rows = sample.state[:, None] * mdp.n_actions + np.arange(mdp.n_actions)
    probabilities = mdp.transitions[rows.ravel(), np.repeat(sample.next_state, mdp.n_actions)].reshape(
        rows.shape
    )
    for action in np.unique(sample.executed):
        fits = np.log(probabilities[sample.executed == action] + 0.01)
        lead = fits.sum(0) - fits[:, action].sum()
        if lead.max() > max(20, 0.3 * len(fits)):
            state = sample.state[sample.executed == action][0]
            raise IrlkitError(
                f"What follows the action {mdp.action_name(state, action)} in the demonstrations is what the model "
                f"expects of {mdp.action_name(state, int(lead.argmax()))}. Are its actions numbered as in the "
                "demonstrations? Text is matched alphabetically unless the model's `actions` are named."
            )
    impossible = mdp.transitions[steps.state * mdp.n_actions + steps.executed, steps.next_state] == 0
    if not impossible.any():
        return []
    first = impossible.argmax()
    message = (
        f"{np.count_nonzero(impossible):,} of {len(impossible):,} demonstrated transitions are impossible in the "
        f"model. {mdp.pair_name(steps.state[first], steps.executed[first])} cannot lead to "
        f"{mdp.state_name(steps.next_state[first])}."
    )
    if impossible.mean() > 0.9 and len(impossible) >= 10:
        raise IrlkitError(f"{message} Are its states numbered as in the demonstrations?")
    return [message]


def _translated(demo_space: Space, model_space: Discrete, stored: np.ndarray, what: str) -> Leaves:
    """Convert stored values from the demonstrations' space to the model's, matching them by label."""
    if not (isinstance(demo_space, Discrete) or (isinstance(demo_space, Box) and demo_space.low.size == 1)):
        raise IrlkitError(f"The model's {what} are {model_space}, but the demonstrations' are {demo_space}.")
    values = unflatten(demo_space, {"": stored}).reshape(-1)
    allowed = discrete_values(model_space)
    if allowed.dtype.kind == "U":
        values = respelled(values, allowed)
    if (unknown := values[~np.isin(values, allowed)]).size:
        raise IrlkitError(
            f"The demonstrations have {unknown[0]} among their {what}, but the model's are {model_space}."
        )
    return flatten(model_space, values.astype(allowed.dtype))


def _inferred_actions(
    mdp: TabularMDP, state: np.ndarray, next_state: np.ndarray, known: np.ndarray
) -> np.ndarray:
    if np.diff(mdp.transitions.indptr).max() > 1:
        raise IrlkitError(
            "These demonstrations hold no actions, which only a deterministic model can infer from the states."
        )
    leads_there = successors(mdp)[state] == next_state[:, None]
    if (gaps := np.flatnonzero(known & ~leads_there.any(1) & ~mdp.is_terminal[state])).size:
        ends = mdp.state_name(state[gaps[0]]), mdp.state_name(next_state[gaps[0]])
        raise IrlkitError(
            "The demonstrations go from {} to {}, but no action of the model does.".format(*ends)
        )
    return leads_there.argmax(1)


def discounted_visits(
    mdp: TabularMDP, discount: float, steps: IndexedTransitions, last: IndexedTransitions
) -> sparse.csr_array:
    """Return each episode's discounted visits to each (s, a), with shape (episodes, S·A).

    A learner's sum runs for ever, so an episode's must be completed. A terminal state counts once, and an
    absorbing one at every later step.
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
    """Return each step's discount weight. A truncated episode is taken to go on as in its second half."""
    # A kept step also takes the weight of the steps after it that subsampling dropped.
    is_first, is_last = np.diff(episode, prepend=-1) > 0, np.diff(episode, append=len(length)) > 0
    since = np.where(is_first, 0, time)
    until = np.where(is_last, length[episode], np.roll(time, -1))
    late = (2 * until > length[episode]) & cut_off[episode]
    tail = discount**length / (1 - discount)
    return (discount**since - discount**until) / (1 - discount) + late * (
        tail / np.maximum(np.bincount(episode, late), 1)
    )[episode]


def _endings(mdp: TabularMDP, last: IndexedTransitions) -> sparse.csr_array:
    """Return the (episodes, S) distribution of where each episode ended. A truncated one has an empty row."""
    flags, count = last.view.demos.table[last.view.episode], len(last.state)
    is_end = mdp.is_terminal | mdp.is_absorbing
    observed = last.view.has_next & is_end[last.next_state]
    # A log that stops just where the model can end probably did end, unless it is marked otherwise.
    inferred = ~observed & (
        flags["terminated"] | ~(last.view.has_next | flags["truncated"] | flags["partial"])
    )
    probabilities = mdp.outcomes(last.state, last.action) @ sparse.diags_array(1.0 * is_end)
    total = probabilities.sum(1)
    endings = sparse.diags_array(inferred / np.where(total > 0, total, np.inf)) @ probabilities
    endings += sparse.csr_array((1.0 * observed, (np.arange(count), last.next_state)), endings.shape)
    # A grid's added sink takes the endings that the model cannot otherwise explain.
    if mdp.grid is not None and mdp.is_terminal[-1]:
        stray = flags["terminated"] & (endings.sum(1) == 0)
        endings += sparse.csr_array(
            (1.0 * stray, (np.arange(count), np.full(count, mdp.n_states - 1))), endings.shape
        )
    return endings


def _any_pair(mdp: TabularMDP, states: np.ndarray) -> np.ndarray:
    return states * mdp.n_actions + mdp.available[states].argmax(1)
