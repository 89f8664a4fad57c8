"""Deep Q-learning from demonstrations (Hester et al., 2018): J = J₁ + λ₁ Jₙ + λ₂ J_E + λ₃ ‖θ‖².

J₁ and Jₙ are the one-step and n-step double-Q losses. J_E = maxₐ [Q(s, a) + l(a_E, a)] − Q(s, a_E) applies to
demonstrated steps only. The network is first trained on the demonstrations alone; they then stay in the
buffer for good, with a bonus on their priorities.
"""

from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor
from torch.nn import functional

from irlkit.algorithms.logged_steps import require_outcomes, rewarded, with_likely_endings
from irlkit.data.demos import Demos
from irlkit.data.transitions import Transitions
from irlkit.envs.task import Task
from irlkit.models.encoder import as_tensors, sample_of
from irlkit.models.reward import Reward
from irlkit.rl.collector import Collector
from irlkit.rl.dqn import DQN, DQNOptions, DRQNOptions
from irlkit.training.algorithm import Algorithm, FitOptions, Metrics, Problem
from irlkit.training.selection import ReturnSelection, SelectionOptions

_PRETRAINING_UPDATES_A_STEP = 16


class DQfDLearnerOptions(DQNOptions):
    pretraining: NonNegativeInt = 5000
    """Updates on the demonstrations alone."""
    margin: NonNegativeFloat = 0.8
    """l: the margin by which the expert's action should lead the others, in units of a typical reward."""
    n_step_weight: NonNegativeFloat = 1.0
    """λ₁, the weight of the n-step loss."""
    margin_weight: NonNegativeFloat = 1.0
    """λ₂, the weight of the margin loss."""
    l2: NonNegativeFloat = 1e-5
    """λ₃, the weight of the L2 penalty."""
    demo_bonus: PositiveFloat = 1.0
    """What is added to a demonstrated step's error to give its priority."""
    n_step: PositiveInt = 10
    """Rewards that Jₙ sums before bootstrapping."""
    priority_exponent: float = Field(default=0.4, ge=0, le=1)
    """α of prioritised replay. With 0, all steps are equally likely."""
    importance_exponent: float = Field(default=0.6, ge=0, le=1)
    """β of prioritised replay at the start. It rises to 1."""
    epsilon: float = Field(default=0.01, ge=0, le=1)
    """The chance of a random action."""
    warm_up: NonNegativeInt = 0
    """Steps before the first update that follows pre-training."""
    exploration_share: float = Field(default=0.0, ge=0, le=1)
    """The share of the steps over which that chance falls from 1. Demonstrations make this needless."""


class DQfDOptions(FitOptions, DQfDLearnerOptions, SelectionOptions):
    steps: NonNegativeInt = 150_000
    """A ceiling on environment steps, all of them counted."""
    solver: Literal["dqn", "drqn"] = "dqn"
    """drqn gives it a memory, and drqn's defaults for the batches."""

    @model_validator(mode="before")
    @classmethod
    def _with_the_solvers_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        recurrent = DRQNOptions().model_dump(include=set(DRQNOptions.__annotations__))
        return recurrent | given if given.get("solver") == "drqn" else given

    def check(self, demos: Demos, task: Task | None) -> None:
        require_outcomes(rewarded(demos.transitions()))


def margin_loss(q_values: Tensor, expert_actions: Tensor, margin: float) -> Tensor:
    """J_E for each row of (N, A) values; `expert_actions` is (N, 1)."""
    margins = torch.full_like(q_values, margin).scatter(1, expert_actions, 0.0)
    return (q_values + margins).amax(1) - q_values.gather(1, expert_actions)[:, 0]


class DQfDLearner(DQN):
    Options = DQfDLearnerOptions
    options: DQfDLearnerOptions

    def __init__(
        self, demos: Transitions, options: DQfDLearnerOptions, *, seed: int = 0, **kwargs: Any
    ) -> None:
        require_outcomes(demos)
        spaces = (demos.demos.observation_space, demos.demos.action_space)
        network = self.new_network(*spaces, options)
        sample = as_tensors(sample_of(demos, np.random.default_rng(seed)).masked_obs)
        network.encoder.adapt(sample)
        network.masks.note(sample)
        # Adam adds weight_decay · θ to the gradient, and that of λ₃ ‖θ‖² is 2 λ₃ θ.
        kwargs |= {"demo_bonus": options.demo_bonus, "weight_decay": 2 * options.l2}
        super().__init__(*spaces, options, seed=seed, start=network, demos=demos, **kwargs)

    def loss(self, rows: np.ndarray, reward: Reward | None) -> tuple[Tensor, Tensor]:
        options = self.options
        estimates = self.estimates(rows, reward, 1, options.n_step)
        q_taken, td_targets = estimates.q_taken, estimates.td_targets
        one_step, n_step = functional.huber_loss(q_taken.expand_as(td_targets), td_targets, reduction="none")
        is_demo = self.tensor(estimates.rows < self.buffer.protected)
        expert_actions = self.action_indices(self.buffer.expert_actions(estimates.rows))
        margin = is_demo * margin_loss(estimates.q_values, expert_actions, options.margin)
        losses = one_step + options.n_step_weight * n_step + options.margin_weight * margin
        return estimates.mean_by_draw(losses), estimates.mean_by_draw((td_targets[0] - q_taken).abs())


class DQfD(Algorithm):
    Options = DQfDOptions
    options: DQfDOptions
    learner: DQfDLearner
    collector: Collector
    selection: ReturnSelection

    def __init__(self, problem: Problem, options: DQfDOptions) -> None:
        super().__init__(options)
        assert problem.task
        self.collector = Collector(problem.task, options.steps, options.seed, options.envs, options.processes)
        self.learner = DQfDLearner(
            rewarded(with_likely_endings(problem.transitions)),
            options.within(options.steps),
            seed=options.seed,
            device=options.device,
        )
        self.selection = ReturnSelection(
            self.collector,
            self.policy,
            None,
            reward=None,
            discount=options.discount,
            seed=options.seed,
            keep=options.keep,
        )

    def step(self) -> Metrics:
        if self._pretraining_left:
            metrics = self.learner.train(min(self._pretraining_left, _PRETRAINING_UPDATES_A_STEP))
            return metrics if self._pretraining_left else metrics | self.selection.evaluate()
        rollout = self.collector.collect(self.learner, self.options.steps_per_rollout)
        return self.learner.update(rollout, self.collector.progress)

    @property
    def finished(self) -> bool:
        return not self._pretraining_left and super().finished

    @property
    def _pretraining_left(self) -> int:
        return max(0, self.options.pretraining - self.learner.updates)
