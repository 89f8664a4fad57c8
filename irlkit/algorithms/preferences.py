"""A reward from comparisons (Christiano et al., 2017), or from a ranking of episodes (T-REX; Brown et al., 2019).

The answers come from a table, from the noise that was added to a clone (D-REX; Brown et al., 2020), or from a teacher
who is asked where the ensemble disagrees while a policy learns. The model is in bradley_terry.py.
"""

import math
from collections import deque
from dataclasses import replace

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from irlkit.algorithms.bradley_terry import (
    EnsembleModel,
    LinearModel,
    RewardModel,
    disagreement,
)
from irlkit.algorithms.endings import better_episodes, fit_ending
from irlkit.algorithms.teachers import ask, find_teacher, ranked_by_noise, with_endings_held
from irlkit.algorithms.warm_start import clone, learner_from_policy
from irlkit.data.batch import Batch
from irlkit.data.comparisons import Comparisons, random_pairs, ranked_pairs, read_comparisons, read_ranking
from irlkit.data.demos import Demos
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError
from irlkit.models.encoder import sample_of
from irlkit.models.linear_reward import ObservationFeatures
from irlkit.models.neural_policy import NeuralPolicy
from irlkit.models.preference_reward import AS_THE_FINAL_STATE, PreferenceReward, RewardEnsemble
from irlkit.models.reward import ConstantReward, Reads
from irlkit.models.reward_forms import MAX_COVARIANCE
from irlkit.models.stored import network_factory
from irlkit.options import Input
from irlkit.progress import progress_bar
from irlkit.rl import SOLVERS, DeepSolverName
from irlkit.rl.collector import Collector
from irlkit.rl.learner import Learner, LearnerOptions
from irlkit.stateful import State
from irlkit.training.algorithm import Algorithm, FitOptions, Metrics, Problem, Result, SolverChoice

_FIRST_SHARE = 0.25
"""Of the queries, asked about the demonstrations before any training."""
_ASKING_AT = 0.8 * (np.arange(1, 11) / 10) ** 1.5
"""The shares of the steps after which the other queries are asked. Early on, behaviour changes fastest."""
_CANDIDATES = 10
"""Pairs that are drawn for each one that is asked about."""
_RECENT_STEPS = 8192
_NOISE_SHARE = 0.15
"""Of the steps, spent on playing the clone under noise."""
_IDLE_ACTIONS = 8


class Options(FitOptions, SolverChoice):
    comparisons: Input = None
    """A table with the columns episode_a, start_a, episode_b, start_b, length and preferred (a, b or tie)."""
    ranking: Input = None
    """A table with the columns episode and rank (1 is best) or score. Or returns, to rank by the logged rewards. Or
    noise, to play a clone under rising noise in the simulator."""
    teacher: Input = None
    """A script to ask while a policy learns: reward, which answers from the true reward, or a file.py:function from
    two episodes to "a", "b" or "tie"."""
    queries: PositiveInt = 200
    """How many comparisons to ask the teacher for."""
    length: PositiveInt = 25
    """Steps in each segment that the teacher is shown."""
    teacher_errors: float = Field(default=0.0, ge=0, le=1)
    """The share of the teacher's answers to flip, for experiments."""
    features: Input = None
    """Make the reward linear in these, with standard errors: polynomial:1, rbf, one-hot or file.py:function."""
    error_rate: float | None = Field(default=None, ge=0, lt=0.5)
    """The chance that the model allows for a mistaken answer. By default 0.05, or 0 with features."""
    ensemble: PositiveInt | None = None
    """Networks in the ensemble. By default 8, or 3 if a policy is trained, since each then reads every step."""
    hidden: tuple[PositiveInt, ...] = (64, 64)
    """The sizes of each network's hidden layers."""
    updates: PositiveInt | None = None
    """Gradient steps for each network, and a third as many after new answers. By default 300, or 15 passes."""
    reads: Reads | None = None
    """What the networks read. By default s,a, and s' too where episodes terminate; s with a ranking by noise."""
    reward_network: Input = None
    """Your own feature extractor for each network: file.py:function, from the space of its inputs to a module."""
    solver: DeepSolverName = "ppo"
    """What trains the policy."""
    steps: NonNegativeInt | None = None
    """A ceiling on environment steps, all of them counted. By default the solver's own with a teacher or noise. With
    tables alone it is 0, and the run holds no policy."""

    @property
    def ranks_by(self) -> str | None:
        """The word that stands for a ranking which is not a table."""
        return (
            self.ranking if isinstance(self.ranking, str) and self.ranking in ("noise", "returns") else None
        )

    @property
    def is_interactive(self) -> bool:
        """Whether some of the answers are about episodes that the fit plays itself."""
        return self.teacher is not None or self.ranks_by == "noise"

    @property
    def max_steps(self) -> int:
        return SOLVERS[self.solver].default_steps * self.is_interactive if self.steps is None else self.steps

    def learner_options(self) -> LearnerOptions:
        kind = SOLVERS[self.solver].learner.Options
        # The clone that it starts from is to be outdone, so it is not fine-tuned with the usual care.
        defaults = {"fine_tuning_rate": 1.0} if "fine_tuning_rate" in kind.model_fields else {}
        return kind.checked(defaults | self.solver_options | {"network": self.network}).within(self.max_steps)

    def reads_for(self, demos: Demos) -> Reads:
        if self.ranks_by == "noise":  # The actions would give the noise away, and teach nothing of the task.
            return self.reads or "s"
        shows_endings = (demos.table["terminated"] & demos.table["has_final_observation"]).any()
        return self.reads or ("s,s'" if not demos.has_actions else "s,a,s'" if shows_endings else "s,a")

    def given_comparisons(self, demos: Demos) -> Comparisons | None:
        """Those that the tables, or the logged returns, make of the demonstrations."""
        parts = [] if self.comparisons is None else [read_comparisons(self.comparisons, demos)]
        if self.ranking is not None and self.ranks_by != "noise":
            scores = demos.returns if self.ranks_by == "returns" else read_ranking(self.ranking, demos)
            parts.append(ranked_pairs(demos, scores, np.random.default_rng(self.seed)))
        return Comparisons.concatenate(parts) if parts else None

    def check(self, demos: Demos, task: Task | None) -> None:
        if self.subsample > 1:
            raise IrlkitError("Comparisons are of whole segments, so preferences takes no --subsample.")
        if self.is_interactive and not (task and self.max_steps and demos.has_actions):
            raise IrlkitError(
                "A teacher, or a ranking by noise, needs a simulator (--env), some --steps, and demonstrations with "
                "actions. Without them, give --comparisons or a table as --ranking."
            )
        if self.max_steps and task is None:
            raise IrlkitError("Training a policy needs a simulator. Give --env, or leave --steps out.")
        if "a" in self.reads_for(demos) and not demos.has_actions:
            raise IrlkitError(
                f"--reads {self.reads} needs actions, and these demonstrations hold states only."
            )
        if self.features is not None and (self.reads or self.reward_network):
            raise IrlkitError(
                "--reads and --reward-network describe networks, and --features makes the reward linear."
            )
        is_scripted = self.teacher == "reward" or self.ranks_by == "returns"
        if is_scripted and not demos.table["has_rewards"].all():
            raise IrlkitError(
                "Answering from the true reward needs rewards in every episode, and some have none."
            )
        if self.teacher is not None:
            find_teacher(self.teacher)
        if task and self.max_steps:
            SOLVERS[self.solver].check_actions(task.spaces[1])
            self.learner_options()
        given = self.given_comparisons(demos)
        if given and not (given.is_decided.any() or self.is_interactive):
            raise IrlkitError("Every comparison is a tie, so there is nothing to learn from.")


def fit(problem: Problem, options: Options) -> Algorithm | Result:
    model, given = _new_model(problem, options), options.given_comparisons(problem.demos)
    if given:
        model.add(problem.demos, given)
    if options.max_steps:
        return Preferences(problem, options, model, given)
    with progress_bar("Fitting the reward", None):
        metrics = model.fit()
    assert given
    reward = model.reward(given)
    reward.ending = fit_ending(reward, problem.demos, given)
    return Result(None, [metrics], model.diagnostics(), reward)


class Preferences(Algorithm):
    """Trains a policy on the reward. With a teacher, it stops now and then to ask, and fits the reward again."""

    options: Options
    learner: Learner
    collector: Collector
    reward: PreferenceReward

    def __init__(
        self, problem: Problem, options: Options, model: RewardModel, given: Comparisons | None
    ) -> None:
        assert problem.task
        super().__init__(options)
        learner_options = options.learner_options()
        self.collector = Collector(
            problem.task, options.max_steps, options.seed, learner_options.envs, learner_options.processes
        )
        self.model, self.given = model, given
        self.teacher = None if options.teacher is None else find_teacher(options.teacher)
        self.asked = 0
        self.recent: deque[Batch] = deque(maxlen=-(-_RECENT_STEPS // learner_options.steps_per_rollout))
        self.ending = AS_THE_FINAL_STATE
        solver, start = SOLVERS[options.solver], self._clone(problem, learner_options)
        if not problem.resumes:
            self._fit_first_reward(problem, start)
        if start:
            reward = ConstantReward(*self.collector.spaces) if problem.resumes else self.reward
            self.learner = learner_from_policy(
                start, self.collector, solver, learner_options, options, reward, problem.resumes
            )
        else:
            self.learner = solver.learner(
                *self.collector.spaces, learner_options, seed=options.seed, device=options.device
            )

    def step(self) -> Metrics:
        rollout = self.collector.collect(self.learner, self.learner.options.steps_per_rollout)
        metrics = {}
        if self.teacher:
            self.recent.append(rollout)
        if count := self._queries_due():
            episodes = self._episodes_in(Batch.concatenate(self.recent))
            if candidates := random_pairs(episodes, _CANDIDATES * count, self.options.length, self.rng):
                variances = disagreement(self.reward, episodes, candidates)
                self._ask(episodes, candidates[np.argsort(-variances, kind="stable")[:count]])
                metrics = {"comparisons": len(self.model.preferred)} | self.model.fit()
                self.reward = self.model.reward(self.given)
        return self.learner.update(rollout, self.collector.progress, self.reward) | metrics

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.reward = self.model.reward(self.given)
        self.reward.ending = self.ending

    def result(self) -> Result:
        return replace(
            super().result(),
            reward=self.reward,
            diagnostics=self.model.diagnostics(),
            resolved={"steps": self.collector.max_steps},
        )

    def _clone(self, problem: Problem, learner_options: LearnerOptions) -> NeuralPolicy | None:
        """Clone the better demonstrations, near which the reward is known. A teacher corrects it wherever it goes."""
        options, steps = self.options, problem.transitions
        if not problem.demos.has_actions or (self.teacher and options.ranks_by != "noise"):
            return None
        if self.given:
            steps = steps[better_episodes(problem.demos, self.given)[steps.episode]]
        style = SOLVERS[options.solver].learner.style
        return NeuralPolicy.snapshot(
            clone(steps, learner_options, "plain" if style == "greedy" else style, options, problem.resumes)
        )

    def _fit_first_reward(self, problem: Problem, start: NeuralPolicy | None) -> None:
        options, collector = self.options, self.collector
        episodes, pairs = problem.demos, self.given
        if start and options.ranks_by == "noise":
            episodes, scores = ranked_by_noise(
                start, collector, int(_NOISE_SHARE * collector.max_steps), options.seed
            )
            self.model.add(episodes, pairs := ranked_pairs(episodes, scores, self.rng))
        if self.teacher:
            self._ask_about(problem.demos)
        self.metrics.append({"env_steps": collector.steps} | self.model.fit())
        self.reward = self.model.reward(self.given)
        if pairs and not self.teacher:  # A teacher is shown endings, held, and so judges them directly.
            self.reward.ending = self.ending = fit_ending(self.reward, episodes, pairs)

    def _ask_about(self, demos: Demos) -> None:
        steps = demos[:: math.ceil(demos.steps / _RECENT_STEPS)].transitions()
        episodes = self._episodes_in(replace(steps.batch(), episodes=steps.episode))
        count = math.ceil(_FIRST_SHARE * self.options.queries)
        if not (pairs := random_pairs(episodes, _CANDIDATES * count, self.options.length, self.rng)[:count]):
            raise IrlkitError("The demonstrations hold no two segments to compare. Lower --length.")
        self._ask(episodes, pairs)

    def _queries_due(self) -> int:
        """How many to ask now. None are asked until there are enough recent steps to choose among."""
        if sum(map(len, self.recent)) < np.clip(self.collector.max_steps // 10, 1, _RECENT_STEPS // 4):
            return 0
        share = _FIRST_SHARE + (1 - _FIRST_SHARE) * np.mean(self.collector.progress >= _ASKING_AT)
        return max(math.ceil(share * self.options.queries) - self.asked, 0)

    def _episodes_in(self, batch: Batch) -> Demos:
        return with_endings_held(
            batch, self.collector.schema, self.model.idle_actions, self.options.length, self.rng
        )

    def _ask(self, episodes: Demos, pairs: Comparisons) -> None:
        assert self.teacher
        self.model.add(episodes, ask(self.teacher, episodes, pairs, self.options.teacher_errors, self.rng))
        self.asked += len(pairs)


def _new_model(problem: Problem, options: Options) -> RewardModel:
    demos, sample = problem.demos, sample_of(problem.transitions, problem.rng).batch()
    idle_actions = sample[problem.rng.integers(len(sample), size=_IDLE_ACTIONS)].actions
    if options.features is None:
        spaces, reads = (demos.observation_space, demos.action_space), options.reads_for(demos)
        own = options.reward_network and network_factory(options.reward_network)
        size = options.ensemble or (3 if options.max_steps else 8)
        ensemble = RewardEnsemble(*spaces, reads, options.hidden, size, own)
        ensemble.adapt(sample.obs, sample.actions, sample.next_obs)
        error_rate = 0.05 if options.error_rate is None else options.error_rate
        return EnsembleModel(ensemble, idle_actions, error_rate, options.updates, problem.rng)
    features = ObservationFeatures.fitted(options.features, problem.transitions, demos.action_space)
    if len(features.names) > MAX_COVARIANCE:
        raise IrlkitError(
            f"That is {len(features.names):,} features, and comparisons take {MAX_COVARIANCE}. Name fewer, or leave "
            "--features out for an ensemble of networks."
        )
    return LinearModel(features, idle_actions, options.error_rate or 0.0)
