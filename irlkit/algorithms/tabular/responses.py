"""Best responses: a policy for given weights, and its feature expectations μ = E Σ γᵗ φ(sₜ, aₜ)."""

from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import numpy as np
from scipy.optimize import nnls

from irlkit.algorithms.base import Problem
from irlkit.algorithms.tabular.placing import Placed
from irlkit.algorithms.tabular.setting import Setting
from irlkit.algorithms.tabular.visits import discounted_visits
from irlkit.data.demos import Demos
from irlkit.data.schema import Schema
from irlkit.errors import IrlkitError
from irlkit.models.features import dense
from irlkit.models.reward_forms import LinearForm
from irlkit.models.tabular_policy import TabularPolicy, always_best
from irlkit.models.tabular_reward import TabularReward
from irlkit.rollout import episode_seeds, run_episodes
from irlkit.solvers.planning import occupancy, policy_iteration
from irlkit.solvers.td import TemporalDifferenceSolver

SolverName = Literal["value-iteration", "q-learning", "sarsa"]
DEFAULT_STEPS_A_ROUND = 60_000


@dataclass(frozen=True, eq=False)
class Response:
    weights: np.ndarray
    """On `Setting.unit_features`, as are the expectations."""
    policy: np.ndarray
    visits: np.ndarray
    """(S,), discounted."""
    expectations: np.ndarray


@dataclass(frozen=True, eq=False)
class Expert:
    expectations: np.ndarray
    variance: np.ndarray
    """Of that estimate; never less than one visit more or less would make it."""

    @classmethod
    def of(cls, setting: Setting) -> "Expert":
        pairs = discounted_visits(setting.mdp, setting.discount, setting.steps, setting.last_steps)
        sums, episodes = pairs @ setting.unit_features.by_pair(), pairs.shape[0]
        mean, one_visit = dense(sums.mean(0)), setting.features.scale / setting.units
        return cls(mean, (dense((sums * sums).mean(0)) - mean**2 + one_visit**2 / episodes) / episodes)

    def most_alike(self, responses: list[Response]) -> Response:
        """By standard errors, so that no policy wins by copying the sample's luck."""
        return min(
            responses, key=lambda each: np.sum((each.expectations - self.expectations) ** 2 / self.variance)
        )


class Planner:
    """Exact, in the model."""

    env_steps, is_exact = 0, True

    def __init__(self, setting: Setting) -> None:
        self._setting, self._features = setting, setting.unit_features
        self._values: np.ndarray | None = None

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


class Simulator:
    """Learned and measured by stepping the environment. A fifth of each round's steps measure."""

    is_exact = False

    def __init__(self, setting: Setting, env: Any, solver: SolverName, steps_a_round: int, seed: int) -> None:
        self._setting, self._env, self._steps = setting, env, steps_a_round
        self._features, self._seeds = setting.unit_features, episode_seeds(seed + 1, "train")
        self._solver = TemporalDifferenceSolver(
            env, setting.index, setting.discount, on_policy=solver == "sarsa", seed=seed
        )
        self._measuring_steps = 0

    @property
    def env_steps(self) -> int:
        return self._solver.env_steps + self._measuring_steps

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
            episodes[:-1] or episodes, Schema(index.observation_space, index.action_space)
        ).transitions()
        placed = Placed.of(steps, setting.mdp, index)
        visits = discounted_visits(setting.mdp, setting.discount, placed, placed[steps.is_last])
        pairs = visits.mean(0).reshape(table.shape)
        return Response(weights, table, pairs.sum(1), self._features.totals(pairs))


Responder = Planner | Simulator


def open_responder(
    problem: Problem, setting: Setting, solver: SolverName, steps: int | None, rounds: int, seed: int
) -> tuple[Responder, AbstractContextManager[Any]]:
    if solver == "value-iteration":
        return Planner(setting), ExitStack()
    if problem.task is None:
        raise IrlkitError(
            f"The solver {solver} needs a simulator. Name one with --env, or use value-iteration."
        )
    steps_a_round = DEFAULT_STEPS_A_ROUND if steps is None else steps // (rounds + 1)
    if steps_a_round < 10:
        raise IrlkitError(
            f"{steps:,} steps are too few for {rounds} rounds. Raise --steps, or lower --max-iterations."
        )
    env = problem.task.make()
    return Simulator(setting, env, solver, steps_a_round, seed), env


def mixture_weights(gaps: np.ndarray) -> np.ndarray:
    """The convex weights λ that minimise ‖Σ λⱼ gapsⱼ‖."""
    # Minimising ‖Gᵀλ‖² + (Σλ − 1)² over λ ≥ 0 finds the same point, but for its scale.
    system = np.vstack([gaps.T / (np.linalg.norm(gaps, axis=1).min() or 1), np.ones(len(gaps))])
    weights, _ = nnls(system, np.eye(1, len(system), len(system) - 1)[0], maxiter=100 * len(gaps))
    return weights / weights.sum()


def mixed_policy(responses: list[Response], weights: np.ndarray) -> np.ndarray:
    """One table with the same occupancy, and so the same value, as drawing a policy by `weights` at the start."""
    shares = [
        weight * (np.maximum(each.visits, 0) + 1e-12) for weight, each in zip(weights, responses, strict=True)
    ]
    pairs = np.sum(
        [share[:, None] * each.policy for share, each in zip(shares, responses, strict=True) if share.any()],
        0,
    )
    return pairs / pairs.sum(1, keepdims=True)
