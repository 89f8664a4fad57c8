"""Best responses by a deep solver, with no table of states or transitions."""

from contextlib import ExitStack
from itertools import islice

import numpy as np
from scipy import sparse

from irlkit.algorithms.find_model import ModelOptions
from irlkit.algorithms.matching.responses import BestResponse, Expert, Response
from irlkit.data.demos import Demos
from irlkit.data.episode import Episode
from irlkit.data.schema import Schema
from irlkit.data.transitions import Transitions
from irlkit.envs.env_table import discount_of
from irlkit.envs.task import longest_episode
from irlkit.errors import IrlkitError
from irlkit.models.linear_reward import LinearReward, ObservationFeatures
from irlkit.models.mixture_policy import MixturePolicy
from irlkit.models.neural_policy import NeuralPolicy
from irlkit.models.policy import Policy, RandomPolicy
from irlkit.models.reward_forms import LinearForm
from irlkit.rl import SolverKind
from irlkit.rl.base import Budget, Setup
from irlkit.rollout import episode_seeds, opened, run_episodes
from irlkit.tabular.indexed import discounted_weights
from irlkit.training.algorithm import Problem, Result

_MOST_EPISODES = 50
_STEPS_AT_ONCE = 4096


class DeepLearner(BestResponse):
    """One solver goes on from round to round. Up to two fifths of each round's steps measure its policy."""

    remembered = "_budget _solver"

    def __init__(
        self, problem: Problem, options: ModelOptions, kind: SolverKind, solver_options: dict, rounds: int
    ) -> None:
        assert problem.task is not None
        if options.mdp is not None or options.terminal or options.bins or options.per_action:
            raise IrlkitError(
                f"--mdp, --terminal, --bins and --per-action describe a table, and {kind.name} uses none."
            )
        self._budget = Budget(3 * kind.default_steps if options.steps is None else options.steps)
        self._steps_a_round = self._budget.total * 2 // (2 * rounds + 1)
        with ExitStack() as stack:
            (self._env,) = stack.enter_context(opened(problem.task, 1))
            self._discount = discount_of(self._env) if options.discount is None else options.discount
            if self._discount == 1:
                raise IrlkitError("This method needs a discount below 1.")
            settings = kind.implementation.Options.checked({"discount": self._discount} | solver_options)
            self._schema = Schema(self._env.observation_space, self._env.action_space)
            self._features = ObservationFeatures.fitted(
                options.features, problem.transitions, self._env.action_space
            )
            self.expert = Expert.of(self._sums(problem.transitions), 1.0)
            self._solver = kind.implementation(
                Setup(problem.task, self._budget, options.seed, options.device), settings
            )
            stack.callback(self._solver.close)
            if self._steps_a_round < 4 * self._solver.smallest_round:
                raise IrlkitError(
                    f"{self._budget.total:,} steps are too few for {rounds} rounds. "
                    "Raise --steps, or lower --max-iterations."
                )
            self._stack = stack.pop_all()
        # From the expert's own starts, the difference in features is the policy's doing and not the start's.
        table = problem.demos.table
        known = table["seed"].tolist() if table["has_seed"].all() else []
        self._seeds = known[:_MOST_EPISODES] or list(
            islice(episode_seeds(options.seed, "trial"), _MOST_EPISODES)
        )
        self._shares_env = problem.task.instance is not None

    @property
    def env_steps(self) -> int:  # type: ignore[override]
        return self._budget.used

    @property
    def is_spent(self) -> bool:
        return self._budget.left < self._steps_a_round // 2

    def random(self) -> Response:
        policy = RandomPolicy(self._env.observation_space, self._env.action_space)
        return Response(
            np.zeros(len(self._features.names)),
            None,
            None,
            self._measure(policy, self._steps_a_round * 2 // 5),
        )

    def respond(self, weights: np.ndarray) -> Response:
        end = min(self._budget.used + self._steps_a_round, self._budget.total)
        for_measuring = min((end - self._budget.used) * 2 // 5, len(self._seeds) * self._longest)
        self._solver.expect_new_reward()
        self._solver.improve(self._reward(weights), end - self._budget.used - for_measuring)
        policy = self._solver.policy()
        return Response(weights, policy.describe(), None, self._measure(policy, for_measuring))

    def alone(self, response: Response) -> Result:
        return self._result(self._policy(response), response.weights)

    def mixed(self, responses: list[Response], shares: np.ndarray, nearest: Response) -> Result:
        members = [
            self._policy(each) for each, share in zip(responses, shares, strict=True) if share and each.policy
        ]
        chance = shares[0]  # The first response is the random policy.
        policy = MixturePolicy(self._policy(nearest), members, np.r_[shares[1:][shares[1:] > 0], chance])
        return self._result(policy, nearest.weights / np.linalg.norm(nearest.weights))

    def close(self) -> None:
        self._stack.close()

    @property
    def _longest(self) -> int:
        return longest_episode(self._env)

    def _measure(self, policy: Policy, steps: int) -> np.ndarray:
        episodes: list[Episode] = []
        for seed in self._seeds:
            if steps > 0 and (not episodes or steps >= np.mean([len(each) for each in episodes])):
                episodes += run_episodes([self._env], policy, [seed], step_limit=min(steps, self._longest))
                steps, self._budget.used = steps - len(episodes[-1]), self._budget.used + len(episodes[-1])
        if self._shares_env:
            self._solver.start_new_episodes()
        return self._sums(
            Demos.from_episodes(map(Episode.without_rewards, episodes), self._schema).transitions()
        ).mean(0)

    def _sums(self, steps: Transitions) -> np.ndarray:
        """(episodes, K). Nothing is collected after a termination."""
        kept, episode = np.unique(steps.episode, return_inverse=True)
        table = steps.demos.table[kept]
        weights = discounted_weights(
            steps.time, episode, table["length"], ~table["terminated"], self._discount
        )
        gather = sparse.csc_array((weights, (episode, np.arange(len(steps)))))
        blocks = (slice(start, start + _STEPS_AT_ONCE) for start in range(0, len(steps), _STEPS_AT_ONCE))
        return (
            sum(
                gather[:, rows] @ self._features(steps[rows].obs, steps[rows].clipped_acts) for rows in blocks
            )
            / self._features.units
        )

    def _reward(self, weights: np.ndarray) -> LinearReward:
        return LinearReward(self._features, LinearForm(self._features.names, weights / self._features.units))

    def _policy(self, response: Response) -> NeuralPolicy:
        return NeuralPolicy.restore(self._schema, *response.policy)

    def _result(self, policy: Policy, weights: np.ndarray) -> Result:
        resolved = {"discount": self._discount}
        return Result(policy, [], {"features": len(weights)}, self._reward(weights), self.env_steps, resolved)
