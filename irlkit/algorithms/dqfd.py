"""Deep Q-learning from demonstrations (Hester et al., 2018): J = J₁ + λ₁ Jₙ + λ₂ J_E + λ₃ ‖θ‖².

J₁ and Jₙ are the one-step and n-step double-Q losses. J_E = maxₐ [Q(s, a) + l(a_E, a)] − Q(s, a_E) applies to
demonstrated steps only. The network is first trained on the demonstrations alone; they then stay in the
buffer for good, with a bonus on their priorities.

The paper's sizes are for Atari, and these are smaller. Rewards are measured in their own typical size, where
the paper takes their logarithm, which changes what is optimal.
"""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor
from torch.nn import functional

from irlkit.algorithms.reinforcement import Reinforcement
from irlkit.errors import IrlkitError
from irlkit.models.encoder import as_tensors
from irlkit.models.examples import sample_of
from irlkit.models.networks import seeded, threads_for
from irlkit.models.reward import Reward
from irlkit.rl.base import Budget, Setup
from irlkit.rl.dqn import DRQN_DEFAULTS, Dqn, DqnOptions
from irlkit.rl.q_batches import QBatch
from irlkit.training.algorithm import FitOptions, Problem
from irlkit.training.selection import ReturnTrials, TrialOptions

_UPDATES_A_ROUND = 500


class DqfdOptions(DqnOptions):
    pretraining: NonNegativeInt = 5000
    """Updates on the demonstrations alone."""
    margin: NonNegativeFloat = 0.8
    """l: how far the expert's action should lead the others, in typical rewards."""
    n_step_weight: NonNegativeFloat = 1.0
    """λ₁."""
    margin_weight: NonNegativeFloat = 1.0
    """λ₂."""
    l2: NonNegativeFloat = 1e-5
    """λ₃."""
    demo_bonus: PositiveFloat = 1.0
    """What is added to a demonstrated step's error to give its priority."""
    n_step: PositiveInt = 10
    """Rewards that Jₙ sums before bootstrapping."""
    priority_exponent: float = Field(default=0.4, ge=0, le=1)
    """α. With 0, all steps are equally likely."""
    importance_exponent: float = Field(default=0.6, ge=0, le=1)
    """β at the start. It rises to 1."""
    epsilon: float = Field(default=0.01, ge=0, le=1)
    """The chance of a random action."""
    warm_up: NonNegativeInt = 0
    """Steps before the first update that follows pre-training."""
    exploration_share: float = Field(default=0.0, ge=0, le=1)
    """The share of the steps over which that chance falls from 1. Demonstrations make this needless."""


class Options(FitOptions, DqfdOptions, TrialOptions):
    steps: NonNegativeInt = 150_000
    """A ceiling on environment steps, all of them counted."""
    solver: Literal["dqn", "drqn"] = "dqn"
    """drqn gives it a memory, and drqn's defaults for the batches."""

    @model_validator(mode="before")
    @classmethod
    def _with_the_solvers_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        return DRQN_DEFAULTS | given if given.get("solver") == "drqn" else given


def fit(problem: Problem, options: Options) -> Reinforcement:
    assert problem.task is not None
    rewarded = problem.transitions[np.isfinite(problem.transitions.rewards)]
    setup = Setup(problem.task, Budget(options.steps), options.seed, options.device, demos=rewarded)
    solver = Dqfd(setup, options)
    return Reinforcement(solver, None, ReturnTrials(setup, solver, None, options))


def margin_loss(values: Tensor, expert: Tensor, margin: float) -> Tensor:
    """J_E for each row of (N, A) values; `expert` is (N, 1)."""
    handicaps = torch.full_like(values, margin).scatter(1, expert, 0.0)
    return (values + handicaps).amax(1) - values.gather(1, expert)[:, 0]


class Dqfd(Dqn):
    options: DqfdOptions

    def __init__(self, setup: Setup, options: DqfdOptions) -> None:
        demos = setup.demos
        if demos is None or not demos.with_known_outcome():
            raise IrlkitError(
                "Q-learning from demonstrations needs steps whose next observation is known. Use bc."
            )
        with seeded(setup.seed):
            network = self.new_network(demos.demos.observation_space, demos.demos.action_space, options)
        network.encoder.adapt(as_tensors(sample_of(demos, np.random.default_rng(setup.seed)).obs))
        self.demo_bonus = options.demo_bonus
        self.weight_decay = 2 * options.l2  # Adam adds this multiple of θ to the gradient.
        super().__init__(replace(setup, start=network), options)

    def prepare(self, reward: Reward | None) -> dict[str, float]:
        updates = min(self.options.pretraining - self.updates, _UPDATES_A_ROUND)
        with threads_for(self.heavy):
            return self.learn(reward, updates) if updates > 0 else {}

    def losses(self, batch: QBatch, reward: Reward | None) -> tuple[Tensor, Tensor]:
        options, rows = self.options, batch.rows
        values, taken, wanted = self.values_and_targets(batch, self.targets(rows, reward, 1, options.n_step))
        one_step, n_step = functional.huber_loss(taken.expand_as(wanted), wanted, reduction="none")
        demonstrated = self.tensor(rows < self.replay.protected)
        imitation = demonstrated * margin_loss(
            values, self.slots(self.replay.expert_actions(rows)), options.margin
        )
        return one_step + options.n_step_weight * n_step + options.margin_weight * imitation, wanted[
            0
        ] - taken
