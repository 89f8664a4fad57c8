"""Best responses that are tables: planned in a model, or learned in a simulator."""

from itertools import islice

import gymnasium as gym
import numpy as np

from irlkit.algorithms.matching.responses import BestResponse, Expert, Response
from irlkit.algorithms.tabular_problem import TabularProblem
from irlkit.data.demos import Demos
from irlkit.data.episode import Episode
from irlkit.data.schema import Schema
from irlkit.models.reward_forms import LinearForm
from irlkit.rl.td import TemporalDifferenceSolver
from irlkit.rollout import episode_seeds, run_episodes
from irlkit.tabular.indexed import IndexedTransitions, discounted_visits
from irlkit.tabular.planning import occupancy, policy_iteration
from irlkit.tabular.policy import TabularPolicy, always_best
from irlkit.tabular.reward import TabularReward
from irlkit.training.algorithm import Result


class TabularResponder(BestResponse):
    def __init__(self, setting: TabularProblem) -> None:
        self._setting, self._features = setting, setting.unit_features
        pairs = discounted_visits(setting.mdp, setting.discount, setting.steps, setting.last_steps)
        self.expert = Expert.of(pairs @ self._features.by_pair(), setting.features.scale / setting.units)

    def alone(self, response: Response) -> Result:
        return self._setting.linear_result(
            response.weights / self._setting.units, response.policy, env_steps=self.env_steps
        )

    def mixed(self, responses: list[Response], shares: np.ndarray, nearest: Response) -> Result:
        policy, weights = mixed_policy(responses, shares), nearest.weights / np.linalg.norm(nearest.weights)
        greedy = self._deterministic(policy, nearest).argmax(1)
        return self._setting.linear_result(weights / self._setting.units, policy, greedy, self.env_steps)

    def _deterministic(self, mixture: np.ndarray, nearest: Response) -> np.ndarray:
        """The mixture's likeliest actions can go round in circles, so its nearest member acts in their place."""
        return nearest.policy


class Planner(TabularResponder):
    """Exact, in the model."""

    remembered = "_values"
    env_steps, is_exact = 0, True
    _values: np.ndarray | None = None

    def random(self) -> Response:
        return self.assess(np.zeros(len(self._features)), self._setting.mdp.uniform_policy)

    def respond(self, weights: np.ndarray) -> Response:
        setting, reward = self._setting, self._features.reward(weights / np.linalg.norm(weights))
        plan = policy_iteration(setting.mdp, reward, setting.discount, start=self._values, tolerance=1e-7)
        self._values = plan.values
        return self.assess(weights, always_best(plan.q))

    def assess(self, weights: np.ndarray, policy: np.ndarray) -> Response:
        setting = self._setting
        pairs = occupancy(setting.mdp, policy, setting.discount, setting.initial)
        return Response(weights, policy, pairs.sum(1), self._features.totals(pairs))

    def _deterministic(self, mixture: np.ndarray, nearest: Response) -> np.ndarray:
        """Unless the model shows that they do better."""
        return self.expert.most_alike([self.assess(nearest.weights, always_best(mixture)), nearest]).policy


class Simulator(TabularResponder):
    """Learned and measured by stepping the environment. A fifth of each round's steps measure."""

    remembered = "_solver _measuring_steps"

    def __init__(
        self,
        setting: TabularProblem,
        env: gym.Env,
        on_policy: bool,
        steps_a_round: int,
        seed: int,
        ceiling: int | None,
    ) -> None:
        super().__init__(setting)
        self._env, self._steps, self._ceiling = env, steps_a_round, ceiling
        self._seeds = episode_seeds(seed + 1, "train")
        self._solver = TemporalDifferenceSolver(
            env, setting.index, setting.discount, on_policy=on_policy, seed=seed
        )
        self._measuring_steps = 0

    @property
    def env_steps(self) -> int:  # type: ignore[override]
        return self._solver.env_steps + self._measuring_steps

    @property
    def is_spent(self) -> bool:
        return self._ceiling is not None and self.env_steps + self._steps > self._ceiling

    def close(self) -> None:
        self._env.close()

    def random(self) -> Response:
        shape = self._setting.mdp.available.shape
        return self.assess(np.zeros(len(self._features)), np.full(shape, 1 / shape[1]))

    def respond(self, weights: np.ndarray) -> Response:
        form = LinearForm(self._features.names, weights / np.linalg.norm(weights))
        self._solver.improve(
            TabularReward.over(self._features, self._setting.index, form), self._steps - self._steps // 5
        )
        table = self._solver.policy().probabilities
        return self.assess(weights, np.vstack([table, table[: self._setting.mdp.n_states - len(table)]]))

    def assess(self, weights: np.ndarray, table: np.ndarray) -> Response:
        setting, index, episodes, left = self._setting, self._setting.index, [], self._steps // 5
        for seed in islice(self._seeds, left):
            if left > 0:
                episodes += run_episodes(
                    [self._env], TabularPolicy(index, table), [seed], deterministic=False, step_limit=left
                )
                left -= len(episodes[-1])
        self._measuring_steps += self._steps // 5 - left
        # The last episode was probably cut short by the budget.
        steps = Demos.from_episodes(
            map(Episode.without_rewards, episodes[:-1] or episodes),
            Schema(index.observation_space, index.action_space),
        ).transitions()
        placed = IndexedTransitions.of(steps, setting.mdp, index)
        visits = discounted_visits(setting.mdp, setting.discount, placed, placed[steps.is_last])
        pairs = visits.mean(0).reshape(table.shape)
        return Response(weights, table, pairs.sum(1), self._features.totals(pairs))


def mixed_policy(responses: list[Response], weights: np.ndarray) -> np.ndarray:
    """One table with the same occupancy, and so the same value, as drawing a policy by `weights` at the start."""
    shares = [
        weight * (np.maximum(np.asarray(each.visits), 0) + 1e-12)
        for weight, each in zip(weights, responses, strict=True)
    ]
    pairs = np.sum(
        [share[:, None] * each.policy for share, each in zip(shares, responses, strict=True) if share.any()],
        0,
    )
    return pairs / pairs.sum(1, keepdims=True)
