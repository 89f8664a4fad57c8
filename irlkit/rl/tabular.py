"""The table-based solvers, set up from a task like the others."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from pydantic import Field, PositiveInt

from irlkit.data.spaces import discrete_values
from irlkit.envs.env_table import discount_of, has_table, read_table
from irlkit.envs.mdp import MAX_GRID_AXES, has_few_states
from irlkit.errors import IrlkitError
from irlkit.models.reward import Reward
from irlkit.options import BaseOptions
from irlkit.rl.base import Setup, Solver
from irlkit.rl.td import TemporalDifferenceSolver
from irlkit.tabular.discretise import discretise_within, grid_over
from irlkit.tabular.index import TabularIndex, has_destination
from irlkit.tabular.planning import policy_iteration
from irlkit.tabular.policy import TabularPolicy, always_best
from irlkit.tabular.reward import table_of


class TabularOptions(BaseOptions):
    bins: PositiveInt | None = None
    """Cells along each axis of a continuous observation."""
    discount: float | None = Field(default=None, ge=0, lt=1)
    """By default the environment's `discount` attribute if it has one, else 0.99."""


class Planning(Solver):
    """Takes no steps, but for those that discretise a continuous simulator."""

    remembered = "_q settled"
    Options = TabularOptions
    round_steps = smallest_round = 0

    def __init__(self, setup: Setup, options: TabularOptions) -> None:
        with setup.task.make() as env:
            self.discount = discount_of(env) if options.discount is None else options.discount
            if has_destination(env.observation_space):
                raise IrlkitError("Each trip here has its own destination. Plan routes with `irlkit replan`.")
            if has_table(env):
                self._mdp, self._true_reward = read_table(env)
            else:
                self._mdp, self._true_reward, steps = discretise_within(
                    env, options.bins, setup.budget.left, setup.seed
                )
                setup.budget.used += steps
            self._index = TabularIndex.of(self._mdp, env.observation_space)
        self._q = np.zeros(self._mdp.available.shape)

    def improve(self, reward: Reward | None, steps: int) -> dict[str, float]:
        table = (
            self._true_reward if reward is None else table_of(reward, self._mdp, self._index, self.discount)
        )
        plan = policy_iteration(self._mdp, table, self.discount)
        self._q, self.settled = plan.q, True
        return {"mean_value": float(plan.values.mean())}

    def policy(self) -> TabularPolicy:
        return TabularPolicy(self._index, always_best(self._q))


class QLearning(TemporalDifferenceSolver):
    Options = TabularOptions
    _is_on_policy = False

    def __init__(self, setup: Setup, options: TabularOptions) -> None:
        env = setup.task.make()
        discount = discount_of(env) if options.discount is None else options.discount
        index = _index_over(env, options.bins)
        super().__init__(
            env, index, discount, on_policy=self._is_on_policy, seed=setup.seed, budget=setup.budget
        )

    def close(self) -> None:
        self._env.close()


class Sarsa(QLearning):
    _is_on_policy = True


def _index_over(env: gym.Env, bins: int | None) -> TabularIndex:
    space, actions = env.observation_space, env.action_space
    assert isinstance(actions, Discrete)
    if isinstance(space, Discrete):
        return TabularIndex(space, actions, discrete_values(actions))
    if isinstance(space, Box) and space.is_bounded() and has_few_states(space):
        return TabularIndex(space, actions, discrete_values(actions), grid_over(space, bins))
    raise IrlkitError(
        f"A table needs one discrete state, or at most {MAX_GRID_AXES} bounded numbers, not {space}. Use dqn."
    )
