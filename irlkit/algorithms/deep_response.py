"""Best responses by a deep solver, with no table of states or transitions."""

from itertools import islice

import numpy as np
from scipy import sparse

from irlkit.algorithms.best_response import (
    BestResponse,
    ExpertFeatures,
    MatchingOptions,
    Response,
    too_few_steps,
)
from irlkit.data.demos import Demos
from irlkit.data.episode import Episode
from irlkit.data.transitions import Transitions
from irlkit.envs.env_table import discount_of
from irlkit.models.linear_reward import LinearReward, ObservationFeatures
from irlkit.models.mixture_policy import MixturePolicy
from irlkit.models.neural_policy import NeuralPolicy
from irlkit.models.policy import Policy, RandomPolicy
from irlkit.models.reward_forms import LinearForm
from irlkit.models.stored import restore_like
from irlkit.rl import SolverSpec
from irlkit.rl.collector import Collector
from irlkit.rollout import episode_seeds
from irlkit.rows.basis import blocks
from irlkit.tabular.indexed import discounted_weights
from irlkit.training.algorithm import Problem, Result

_MAX_EPISODES = 50
_STEPS_AT_ONCE = 4096


class DeepBestResponse(BestResponse):
    """Keeps training one learner across the rounds. Up to two fifths of a round's steps evaluate its policy."""

    collector: Collector

    def __init__(self, problem: Problem, options: MatchingOptions, solver: SolverSpec, rounds: int) -> None:
        assert problem.task is not None
        steps = 3 * solver.default_steps if options.steps is None else options.steps
        given = solver.learner.Options.checked(options.solver_options | {"network": options.network})
        self.collector = Collector(problem.task, steps, options.seed, given.envs, given.processes)
        self.steps_a_round = steps * 2 // (2 * rounds + 1)
        if self.steps_a_round < 4 * self.collector.num_envs:
            raise too_few_steps(steps, rounds)
        self._discount = discount_of(self.collector.env) if options.discount is None else options.discount
        learner_options = given.checked(
            {"discount": self._discount, "network": options.network} | options.solver_options
        )
        self.learner = solver.learner(
            *self.collector.spaces, learner_options.within(steps), seed=options.seed, device=options.device
        )
        self._features = ObservationFeatures.fitted(
            options.features, problem.transitions, self.collector.spaces[1]
        )
        self.expert = ExpertFeatures.of(self._discounted_sums(problem.transitions), 1.0)
        # From the expert's own starts, the difference in features is the policy's doing and not the start's.
        table = problem.demos.table
        seeds = table["seed"].tolist() if table["has_seed"].all() else episode_seeds(options.seed, "trial")
        self._seeds = list(islice(seeds, _MAX_EPISODES))

    @property
    def is_exhausted(self) -> bool:
        return self.collector.steps_left < self.steps_a_round // 2

    def __call__(self, weights: np.ndarray) -> Response:
        collector, learner, reward = self.collector, self.learner, self._reward(weights)
        steps = min(self.steps_a_round, collector.steps_left)
        for_measuring = min(steps * 2 // 5, collector.cost(1, collector.horizon) * len(self._seeds))
        collector.reserved = collector.steps_left - steps + for_measuring
        learner.expect_new_reward()
        with learner.threads():
            while not collector.exhausted:
                rollout = collector.collect(learner, learner.options.steps_per_rollout)
                learner.update(rollout, collector.progress, reward)
        learner.check_sane()
        policy = learner.policy()
        return Response(weights, policy.describe(), None, self._measure(policy, for_measuring))

    def random(self) -> Response:
        mu = self._measure(RandomPolicy(*self.collector.spaces), self.steps_a_round * 2 // 5)
        return Response(np.zeros(len(mu)), None, None, mu)

    def result_of(self, response: Response) -> Result:
        return self._result(self._policy(response), response.weights)

    def result_of_mixture(self, responses: list[Response], shares: np.ndarray, nearest: Response) -> Result:
        members = [self._policy(each) for each, share in zip(responses[1:], shares[1:], strict=True) if share]
        # The first response is the random policy, whose share a mixture takes last.
        policy = MixturePolicy(self._policy(nearest), members, np.r_[shares[1:][shares[1:] > 0], shares[0]])
        return self._result(policy, nearest.weights / np.linalg.norm(nearest.weights))

    def _measure(self, policy: Policy, steps: int) -> np.ndarray:
        episodes = map(Episode.without_rewards, self.collector.play(policy, self._seeds, steps))
        transitions = Demos.from_episodes(episodes, self.collector.schema).transitions()
        return self._discounted_sums(transitions).mean(0)

    def _discounted_sums(self, steps: Transitions) -> np.ndarray:
        """Σ γᵗ φ for each episode. Nothing is collected after a termination."""
        kept, episode = np.unique(steps.episode, return_inverse=True)
        table = steps.demos.table[kept]
        weights = discounted_weights(
            steps.time, episode, table["length"], ~table["terminated"], self._discount
        )
        by_episode = sparse.csc_array((weights, (episode, np.arange(len(steps)))))
        sums = sum(
            by_episode[:, rows] @ self._features(steps[rows].obs, steps[rows].clipped_acts)
            for rows in blocks(len(steps), _STEPS_AT_ONCE)
        )
        return sums / self._features.units

    def _reward(self, weights: np.ndarray) -> LinearReward:
        return LinearReward(self._features, LinearForm(self._features.names, weights / self._features.units))

    def _policy(self, response: Response) -> NeuralPolicy:
        return restore_like(NeuralPolicy(self.learner.network), self.collector.schema, *response.policy)

    def _result(self, policy: Policy, weights: np.ndarray) -> Result:
        resolved = {"discount": self._discount}
        return Result(policy, [], {"features": len(weights)}, self._reward(weights), self.env_steps, resolved)
