"""Build a TabularMDP from a small continuous simulator, by trying each action from points in each cell."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from scipy.stats import qmc

from irlkit.data.spaces import discrete_values
from irlkit.envs.mdp import MAX_GRID_AXES, Grid, TabularMDP, transition_matrix
from irlkit.envs.probe import Probe
from irlkit.errors import IrlkitError
from irlkit.progress import progress_bar

DEFAULT_CELLS = 10_000
DEFAULT_SAMPLES = 8


def can_discretise(env: gym.Env) -> bool:
    space = env.observation_space
    small = (
        isinstance(space, Box)
        and len(space.shape) == 1
        and space.shape[0] <= MAX_GRID_AXES
        and space.is_bounded()
    )
    return small and isinstance(env.action_space, Discrete) and Probe.works_on(env)


def grid_over(space: Box, bins: int | None) -> Grid:
    bins = bins or round(DEFAULT_CELLS ** (1 / space.low.size))
    return Grid(space.low.astype(float).ravel(), space.high.astype(float).ravel(), (bins,) * space.low.size)


def discretise(
    env: gym.Env, bins: int | None = None, *, samples: int = DEFAULT_SAMPLES, seed: int = 0
) -> tuple[TabularMDP, np.ndarray]:
    """Return the model and its mean (S, A) reward. Terminations lead to an added terminal state."""
    (grid, actions), probe = _cells_and_actions(env, bins), Probe(env)
    env.reset(seed=seed)
    rng = np.random.default_rng(seed)
    # Evenly spread points, shifted afresh in each cell so that their errors do not line up.
    within = qmc.LatinHypercube(len(grid.bins), rng=rng).random(samples) + rng.random(
        (grid.size, 1, len(grid.bins))
    )
    points = grid.centres[:, None] + (within % 1 - 0.5) * grid.widths
    outcomes = []
    with progress_bar("Discretising", grid.size) as advance:
        for cell in points:
            outcomes += [probe.step(point, action) for action in actions.tolist() for point in cell]
            advance()
    next_obs, reward, terminated = (np.array(column) for column in zip(*outcomes, strict=True))
    state, action, _ = np.indices((grid.size, len(actions), samples)).reshape(3, -1)
    sink, shape = grid.size, (grid.size + 1, len(actions))
    matrix = transition_matrix(
        state, action, np.where(terminated, sink, grid.cell_of(next_obs)), 1 / samples, shape
    )
    rewards = np.vstack([reward.reshape(grid.size, -1, samples).mean(2), np.zeros(len(actions))])
    return TabularMDP(matrix, terminal=[sink], actions=actions, grid=grid), rewards


def discretise_within(
    env: gym.Env, bins: int | None, steps: int | None, seed: int
) -> tuple[TabularMDP, np.ndarray, int]:
    """Discretise with as many samples as `steps` allow, and also return the steps taken."""
    grid, actions = _cells_and_actions(env, bins)
    pairs = grid.size * len(actions)
    samples = DEFAULT_SAMPLES if steps is None else min(DEFAULT_SAMPLES, steps // pairs)
    if not samples:
        raise IrlkitError(
            f"Discretising the simulator takes {pairs:,} steps at least. Raise --steps, or lower --bins."
        )
    return *discretise(env, bins, samples=samples, seed=seed), pairs * samples


def _cells_and_actions(env: gym.Env, bins: int | None) -> tuple[Grid, np.ndarray]:
    if not can_discretise(env):
        raise IrlkitError(
            f"Only an environment with discrete actions, whose `state` is a bounded observation of at most "
            f"{MAX_GRID_AXES} numbers, can be discretised."
        )
    assert isinstance(env.observation_space, Box)
    assert isinstance(env.action_space, Discrete)
    return grid_over(env.observation_space, bins), discrete_values(env.action_space)
