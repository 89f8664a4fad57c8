"""Best responses: a policy for given reward weights, and its feature expectations μ = E Σ γᵗ φ(sₜ, aₜ).

Those here are tables, planned in a model or learned in a simulator.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pydantic import PositiveInt
from scipy import sparse

from irlkit.algorithms.model_sources import ModelOptions
from irlkit.algorithms.needs import a_model
from irlkit.algorithms.tabular_problem import TabularProblem
from irlkit.data.demos import Demos
from irlkit.data.episode import Episode
from irlkit.data.schema import Schema
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError
from irlkit.models.features import dense
from irlkit.models.linear_reward import check_named_fit
from irlkit.models.reward_forms import LinearForm
from irlkit.rl import SOLVERS, SolverName, SolverSpec
from irlkit.rl.collector import Collector
from irlkit.rl.td import TemporalDifferenceSolver
from irlkit.stateful import Stateful
from irlkit.tabular.indexed import IndexedTransitions, discounted_visits
from irlkit.tabular.planning import occupancy, policy_iteration
from irlkit.tabular.policy import TabularPolicy, always_best
from irlkit.tabular.reward import TabularReward
from irlkit.training.algorithm import Result, SolverChoice

_TD_STEPS_PER_ROUND = 60_000


class MatchingOptions(ModelOptions, SolverChoice):
    solver: SolverName | None = None
    """The RL solver for each round's policy. By default value-iteration where a table fits the task, else ppo."""
    max_iterations: PositiveInt | None = None
    """The most rounds."""

    def solver_for(self, demos: Demos, task: Task | None) -> SolverSpec:
        has_table = task is None or not self._lack_of_a_table(demos, task)
        return SOLVERS[self.solver or ("value-iteration" if has_table else "ppo")]

    def check(self, demos: Demos, task: Task | None) -> None:
        super().check(demos, task)
        solver = self.solver_for(demos, task)
        if solver.name != "value-iteration" and task is None:
            raise IrlkitError(
                f"The solver {solver.name} needs a simulator. Name one with --env, or use value-iteration."
            )
        if self.discount == 1:
            raise IrlkitError("This method needs a discount below 1.")
        if solver.family != "tabular":
            assert task is not None
            if self.mdp is not None or self.terminal or self.bins or self.per_action:
                raise IrlkitError(
                    f"--mdp, --terminal, --bins and --per-action describe a table, and {solver.name} uses none."
                )
            check_named_fit(self.features, demos.observation_space)
            solver.learner.Options.checked(self.solver_options)
            solver.check_actions(task.spaces[1])
        elif self.solver_options or self.network:
            raise IrlkitError(
                f"--solver-options and --network go with a deep solver, and {solver.name} takes neither."
            )
        elif lack := self._lack_of_a_table(demos, task):
            raise IrlkitError(
                f"The solver {solver.name} needs {lack}. Leave --solver out to use a deep solver."
            )

    def _lack_of_a_table(self, demos: Demos, task: Task | None) -> str | None:
        return a_model(demos, {"mdp"} if self.mdp is not None else {"env"} if task else set())


class Response(NamedTuple):
    weights: np.ndarray
    """On features that are scaled to be comparable, as are the expectations."""
    policy: Any
    """A table of probabilities, or a network's description."""
    visits: np.ndarray | None
    """(S,), discounted, where there is a table."""
    feature_expectations: np.ndarray


@dataclass(frozen=True, eq=False)
class ExpertFeatures:
    feature_expectations: np.ndarray
    variance: np.ndarray
    """The variance of that estimate. It is at least the square of what one more visit would add."""

    @classmethod
    def of(cls, sums: np.ndarray | sparse.sparray, one_visit: np.ndarray | float) -> "ExpertFeatures":
        """Estimate them from each episode's discounted sum of features."""
        mean, episodes = dense(sums.mean(0)), sums.shape[0]
        return cls(mean, (dense((sums * sums).mean(0)) - mean**2 + one_visit**2 / episodes) / episodes)

    def nearest(self, responses: list[Response]) -> Response:
        """Return the response that is nearest in standard errors, so that noisy features count for less."""
        gaps = np.array([each.feature_expectations for each in responses]) - self.feature_expectations
        return responses[int(np.argmin((gaps**2 / self.variance).sum(1)))]


class BestResponse(Stateful, ABC):
    transient = ("steps_a_round",)
    expert: ExpertFeatures
    collector: Collector | None = None

    @property
    def env_steps(self) -> int:
        return self.collector.steps if self.collector else 0

    @property
    def is_exhausted(self) -> bool:
        """Whether too few steps are left for another response."""
        return False

    @abstractmethod
    def __call__(self, weights: np.ndarray) -> Response: ...

    @abstractmethod
    def random(self) -> Response:
        """Return the uniformly random policy."""

    @abstractmethod
    def result_of(self, response: Response) -> Result:
        """Return the response's policy, and the reward that it responds to."""

    @abstractmethod
    def result_of_mixture(self, responses: list[Response], shares: np.ndarray, nearest: Response) -> Result:
        """Return the mixture as the policy, with the reward of `nearest`, scaled to length 1."""


def too_few_steps(steps: int, rounds: int) -> IrlkitError:
    return IrlkitError(
        f"{steps:,} steps are too few for {rounds} rounds. Raise --steps, or lower --max-iterations."
    )


class TabularBestResponse(BestResponse):
    def __init__(self, tabular: TabularProblem) -> None:
        self._tabular, self._features = tabular, tabular.unit_features
        visits = discounted_visits(tabular.mdp, tabular.discount, tabular.steps, tabular.last_steps)
        self.expert = ExpertFeatures.of(
            visits @ self._features.by_pair(), tabular.features.scale / tabular.units
        )

    def result_of(self, response: Response) -> Result:
        weights = response.weights / self._tabular.units
        return self._tabular.linear_result(weights, response.policy, env_steps=self.env_steps)

    def result_of_mixture(self, responses: list[Response], shares: np.ndarray, nearest: Response) -> Result:
        policy = mixed_policy(responses, shares)
        weights = nearest.weights / np.linalg.norm(nearest.weights) / self._tabular.units
        greedy = self._deterministic(policy, nearest).argmax(1)
        return self._tabular.linear_result(weights, policy, greedy, self.env_steps)

    def _deterministic(self, mixture: np.ndarray, nearest: Response) -> np.ndarray:
        """Return the nearest member's policy, since the mixture's likeliest actions can go round in circles."""
        return nearest.policy

    def _response(self, weights: np.ndarray, policy: np.ndarray, visits: np.ndarray) -> Response:
        return Response(weights, policy, visits.sum(1), self._features.totals(visits))


class PlannedBestResponse(TabularBestResponse):
    """Finds the exact best response, by policy iteration in the model."""

    _values: np.ndarray | None = None

    def __call__(self, weights: np.ndarray) -> Response:
        tabular, reward = self._tabular, self._features.reward(weights / np.linalg.norm(weights))
        plan = policy_iteration(tabular.mdp, reward, tabular.discount, start=self._values, tolerance=1e-7)
        self._values = plan.values
        return self._measure(weights, always_best(plan.q))

    def random(self) -> Response:
        return self._measure(np.zeros(len(self._features)), self._tabular.mdp.uniform_policy)

    def _measure(self, weights: np.ndarray, policy: np.ndarray) -> Response:
        tabular = self._tabular
        return self._response(
            weights, policy, occupancy(tabular.mdp, policy, tabular.discount, tabular.initial)
        )

    def _deterministic(self, mixture: np.ndarray, nearest: Response) -> np.ndarray:
        """The mixture's likeliest actions, if the model shows that they come nearer than its nearest member."""
        return self.expert.nearest([self._measure(nearest.weights, always_best(mixture)), nearest]).policy


class TDBestResponse(TabularBestResponse):
    """Learns the response by Q-learning or SARSA. A fifth of each round's steps measure its feature expectations."""

    collector: Collector

    def __init__(
        self, tabular: TabularProblem, task: Task, on_policy: bool, steps: int | None, rounds: int, seed: int
    ) -> None:
        super().__init__(tabular)
        steps = _TD_STEPS_PER_ROUND * (rounds + 1) if steps is None else steps
        self.collector = Collector(task, steps)
        self.steps_a_round = steps // (rounds + 1)
        if self.steps_a_round < 10 * self.collector.num_envs:
            raise too_few_steps(steps, rounds)
        self._rng = np.random.default_rng([seed + 1, *b"train"])
        self._solver = TemporalDifferenceSolver(
            self.collector.env, tabular.index, tabular.discount, on_policy=on_policy, seed=seed
        )

    @property
    def is_exhausted(self) -> bool:
        return self.collector.steps_left < self.steps_a_round

    def __call__(self, weights: np.ndarray) -> Response:
        form = LinearForm(self._features.names, weights / np.linalg.norm(weights))
        steps = (self.steps_a_round - self.steps_a_round // 5) // self.collector.num_envs
        self._solver.improve(TabularReward.over(self._features, self._tabular.index, form), steps)
        table = self._solver.policy().probabilities
        return self._measure(weights, np.vstack([table, table[: self._tabular.mdp.n_states - len(table)]]))

    def random(self) -> Response:
        shape = self._tabular.mdp.available.shape
        return self._measure(np.zeros(len(self._features)), np.full(shape, 1 / shape[1]))

    def _measure(self, weights: np.ndarray, policy: np.ndarray) -> Response:
        tabular, index = self._tabular, self._tabular.index
        seeds = iter(lambda: int(self._rng.integers(2**31)), None)
        episodes = self.collector.play(TabularPolicy(index, policy), seeds, self.steps_a_round // 5, False)
        schema = Schema(index.observation_space, index.action_space)
        transitions = Demos.from_episodes(map(Episode.without_rewards, episodes), schema).transitions()
        steps = IndexedTransitions.of(transitions, tabular.mdp, index)
        visits = discounted_visits(tabular.mdp, tabular.discount, steps, steps[transitions.is_last])
        return self._response(weights, policy, visits.mean(0).reshape(policy.shape))


def mixed_policy(responses: list[Response], shares: np.ndarray) -> np.ndarray:
    """One table with the same occupancy, and so the same value, as drawing a policy by `shares` at the start."""
    occupancies = [
        share * (np.maximum(np.asarray(each.visits), 0) + 1e-12)[:, None] * each.policy
        for share, each in zip(shares, responses, strict=True)
        if share
    ]
    pairs = np.sum(occupancies, 0)
    return pairs / pairs.sum(1, keepdims=True)
