"""Generative adversarial imitation (Ho and Ermon, 2016): reward the policy for passing as the expert.

With D = P(expert | s, a), the reward is log D − log(1 − D). The paper's −log(1 − D) is flat where the policy is
far from the expert, and always positive, so it favours surviving. Also beyond the paper: a cloned start, an
absorbing state, a gradient penalty, and returning the policy that is nearest to the demonstrations.

D measures how this policy differs from the expert just now, so it is saved as a training signal. For a reward
that can be used elsewhere, see airl.
"""

from dataclasses import replace
from typing import Self

import torch
from gymnasium.spaces import Box, Space
from pydantic import PositiveFloat
from torch import Tensor

from irlkit.algorithms.discriminator import AdversarialOptions, Discriminator, input_grads
from irlkit.algorithms.imitation import ImitationSetup
from irlkit.algorithms.traces import Traces
from irlkit.data.spaces import leaves
from irlkit.errors import IrlkitError
from irlkit.models.network_options import MemoryName, MemoryOptions
from irlkit.models.neural_reward import RewardNetwork
from irlkit.models.reward import relabel
from irlkit.rl import SolverSpec
from irlkit.rl.collector import Collector
from irlkit.rl.learner import Learner, LearnerOptions
from irlkit.training.algorithm import Algorithm, Metrics, Problem, Result

_PENALTY_BESIDE_NUMBERS = 0.01
_PPO = {"rollout_steps": 1024, "batch_size": 256, "warm_up": 1024, "activation": "silu"}
"""Short rollouts keep the policy and the discriminator in step. From few steps ReLU generalises worse, and from many
tanh clones less precisely."""
_PPO_FOR_MIXED_ACTIONS = {"learning_rate": 3e-3, "critic_rate": 1.5, "envs": 32, "activation": "relu"}
"""A choice that flips within a narrow range of states needs steep weights, which the usual rate is slow to reach."""


def is_mixed(action_space: Space) -> bool:
    return len({isinstance(leaf, Box) for leaf in leaves(action_space).values()}) == 2


def penalty_weights(network: RewardNetwork) -> Tensor | None:
    """With mixed actions, each input's weight in the gradient penalty. Only the action's numbers keep it in full.

    The logit must be sharp in the state to see where a choice is due. It must stay smooth in the numbers, or
    noise in those that the choice does not use would give the policy away at every step.
    """
    if network.action_encoder is None or not is_mixed(network.action_space):
        return None
    weights = torch.full((network.input_size,), _PENALTY_BESIDE_NUMBERS, device=network.offset.device)
    weights[network.action_columns] = 1
    return weights


def gradient_penalty(logits: Tensor, inputs: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean of (∂ logit / ∂ input)².

    It is a mean over the inputs too, so that few inputs are each held smoother. Otherwise the policy would be
    rewarded for lingering on the demonstrated path.
    """
    squares = input_grads(logits, inputs).square()
    return (squares if weights is None else weights * squares).mean()


class GAILOptions(AdversarialOptions):
    learning_rate: PositiveFloat | None = None  # type: ignore[assignment]
    """The discriminator's learning rate. By default 0.001, or 0.003 for mixed actions."""
    memory: MemoryName | None = None
    """For an expert who uses more than the current observation: lstm, or stack for the last few frames."""

    def for_actions(self, action_space: Space) -> Self:
        """The options with the defaults that depend on the kind of action."""
        mixed = is_mixed(action_space)
        update: dict[str, object] = {"learning_rate": self.learning_rate or (3e-3 if mixed else 1e-3)}
        if self.solver_for(action_space).name == "ppo":
            update["solver_options"] = (_PPO_FOR_MIXED_ACTIONS if mixed else _PPO) | self.solver_options
            if mixed and self.updates is None:
                update["updates"] = 8
        return self.model_copy(update=update)

    def learner_options(self, solver: SolverSpec) -> LearnerOptions:
        options = super().learner_options(solver)
        if self.memory is None:
            return options
        if not isinstance(options, MemoryOptions):
            raise IrlkitError(
                f"--memory needs the solver ppo or a2c, not {solver.name}. drqn and rdpg have an LSTM without it."
            )
        return options.model_copy(update={"memory": self.memory})


class GAIL(Algorithm):
    Options = GAILOptions
    learner: Learner
    collector: Collector
    transient = ("_penalty_weights",)

    def __init__(self, problem: Problem, options: GAILOptions) -> None:
        assert problem.task is not None
        options = options.for_actions(problem.task.spaces[1])
        super().__init__(options)
        self.setup = ImitationSetup(problem, options)
        self.collector = self.setup.collector
        # Replayed steps are labelled one by one, so only fresh rollouts can be judged with their past.
        recalls = self.setup.learner_options.memory_form and not self.setup.is_off_policy
        self.traces = Traces(self.setup.expert, self.rng) if recalls else None
        expert = self.traces.added_to(self.setup.expert) if self.traces else None
        self.discriminator = D = Discriminator(self.setup, options, is_signal=True, expert=expert)
        self._penalty_weights = penalty_weights(D.network)
        self.learner = self.setup.learner(D.reward, warm_start=True, **D.replay)
        self.selection = self.setup.selection(self.learner)

    def step(self) -> Metrics:
        D, metrics = self.discriminator, {}
        rollout = self.collector.collect(self.learner, self.learner.options.steps_per_rollout)
        judged = self.traces.follow(rollout) if self.traces else rollout
        if updates := D.add(judged):
            for _ in range(updates):
                _, inputs = D.sample()
                logits = D.network(inputs)
                metrics = D.update(logits, gradient_penalty(logits, inputs, self._penalty_weights))
            D.update_absorbing_state()
        if self.traces:
            rollout = replace(rollout, rewards=relabel(judged, D.reward, D.reward.discount))
            return self.learner.update(rollout, self.collector.progress) | metrics
        return self.learner.update(rollout, self.collector.progress, D.reward) | metrics

    def result(self) -> Result:
        result = self.setup.completed(super().result())
        result.resolved["learning_rate"] = self.discriminator.options.learning_rate
        if self.traces:  # A `Reward` sees one step at a time.
            return result
        diagnostics = result.diagnostics | {"reward": "a training signal, not a recovered reward"}
        return replace(result, reward=self.discriminator.reward.snapshot(), diagnostics=diagnostics)
