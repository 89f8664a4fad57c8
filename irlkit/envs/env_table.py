"""Read the TabularMDP of an environment that publishes its transition table."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from irlkit.data.spaces import discrete_values
from irlkit.envs.mdp import TabularMDP, transition_matrix
from irlkit.envs.task import has_own_spaces
from irlkit.errors import IrlkitError, warn

DEFAULT_DISCOUNT = 0.99


def discount_of(env: gym.Env) -> float:
    """Return the environment's discount, which the built-in expert plans with and a fit assumes."""
    return getattr(env.unwrapped, "discount", DEFAULT_DISCOUNT)


def has_table(env: gym.Env) -> bool:
    """Whether the environment has a `tabular_model` method, or a table `P` as Gymnasium's toy-text ones do."""
    core = env.unwrapped
    discrete = isinstance(core.observation_space, Discrete) and isinstance(core.action_space, Discrete)
    return has_own_spaces(env) and (hasattr(core, "tabular_model") or (discrete and hasattr(core, "P")))


def read_table(env: gym.Env) -> tuple[TabularMDP, np.ndarray]:
    """Return the environment's dynamics and, separately so that learners never see it, its (S, A) reward."""
    if not has_table(env):
        raise IrlkitError(f"{env.unwrapped} has no transition table, or a wrapper has changed its spaces.")
    core = env.unwrapped
    if hasattr(core, "tabular_model"):
        return core.tabular_model()
    if getattr(core, "fickle_passenger", False):
        warn("The environment's table leaves out the fickle passenger, so the model does too.")
    assert isinstance(core.observation_space, Discrete)
    assert isinstance(core.action_space, Discrete)
    states, actions = discrete_values(core.observation_space), discrete_values(core.action_space)
    rows = [
        (s, a, next_value - states[0], probability, reward, terminated)
        for s, state_value in enumerate(states.tolist())
        for a, action_value in enumerate(actions.tolist())
        for probability, next_value, reward, terminated in core.P[state_value][action_value]  # type: ignore[attr-defined]
        if probability > 0
    ]
    state, action, next_state, probability, reward, terminated = (
        np.array(column) for column in zip(*rows, strict=True)
    )
    terminated = terminated.astype(bool)
    initial = getattr(core, "initial_state_distrib", None)
    if initial is None:  # Any state that no episode ends in may be a start, and so is whatever `reset` gives.
        resets = [int(core.reset(seed=seed)[0]) - states[0] for seed in range(20)]
        starts = np.union1d(np.setdiff1d(np.arange(len(states)), next_state[terminated]), resets)
    else:
        starts = np.flatnonzero(initial)
    terminal = _states_that_always_end(state, next_state, terminated, starts, len(states))

    # An edge that ends the episode in a state that is otherwise lived in goes to an added sink.
    to_sink = terminated & ~terminal[next_state] & ~terminal[state]
    if to_sink.any():
        next_state, terminal = np.where(to_sink, len(states), next_state), np.append(terminal, True)
        initial = None if initial is None else np.append(initial, 0)
    shape = len(terminal), len(actions)
    rewards = np.zeros(shape)
    np.add.at(rewards, (state, action), probability * reward)
    rewards[terminal] = 0
    mdp = TabularMDP(
        transition_matrix(state, action, next_state, probability, shape),
        initial,
        terminal,
        states=states,
        actions=actions,
        coordinates=_map_positions(core, len(states), shape[0]),
    )
    return mdp, rewards


def rewards_on_arrival(env: gym.Env) -> dict[int, float] | None:
    """Return each state's reward if the table `P` rewards only the state that is reached, as FrozenLake's does."""
    table, rewards = getattr(env.unwrapped, "P", {}), dict[int, float]()
    for state, actions in table.items():
        for probability, reached, reward, terminated in (
            each for outcomes in actions.values() for each in outcomes
        ):
            if (
                probability > 0
                and not (terminated and reached == state)
                and rewards.setdefault(reached, reward) != reward
            ):
                return None
    return rewards or None


def _states_that_always_end(
    state: np.ndarray, next_state: np.ndarray, terminated: np.ndarray, starts: np.ndarray, count: int
) -> np.ndarray:
    """Find the states that an episode enters only to end, ignoring edges that no episode can take."""
    going_on = sparse.csr_array(
        (np.ones((~terminated).sum()), (state[~terminated], next_state[~terminated])), (count, count)
    )
    entered_to_end = np.isin(np.arange(count), next_state[terminated])
    lived_in = np.isfinite(dijkstra(going_on, indices=starts, min_only=True))
    return entered_to_end & ~lived_in


def _map_positions(core: gym.Env, count: int, total: int) -> np.ndarray | None:
    """Return each state's row and column, if the states are the cells of a map."""
    shape = np.shape(getattr(core, "desc", ())) if hasattr(core, "desc") else getattr(core, "shape", ())
    if len(shape) != 2 or np.prod(shape) != count:
        return None
    return np.stack(np.unravel_index(np.minimum(np.arange(total), count - 1), shape), 1)
