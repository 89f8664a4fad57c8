"""The discriminator of gail and airl. Its logit estimates log ρ_E / ρ_π, the log-ratio of the two occupancies.

A termination leads to an absorbing state (Kostrikov et al., 2019), where an agent stays for 1 / (1 − γ)
steps on average. That state is a single point, so its ratio is counted rather than learned, and the network
is left with the ratio among the other states.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from irlkit.algorithms.imitation import ImitationOptions, ImitationSetup
from irlkit.data.batch import Batch
from irlkit.data.demos import Demos
from irlkit.data.transitions import Transitions
from irlkit.envs.task import Task
from irlkit.errors import Diverged, IrlkitError
from irlkit.models.encoder import UserNetwork, has_images, sample_of
from irlkit.models.networks import check_sane, choose_device, is_heavy, minimize
from irlkit.models.neural_reward import (
    ENDINGS_KEPT,
    MAX_ABSORBING_LOGIT,
    NeuralReward,
    RewardNetwork,
    input_space,
    spacing_of,
)
from irlkit.models.reward import Reads
from irlkit.options import Input
from irlkit.rl.buffer import ReplayBuffer, bytes_per_row
from irlkit.stateful import Stateful
from irlkit.training.algorithm import Metrics

_FIRST_UPDATES = 100
"""So that the critic warms up on a reward that already means something."""
_ENDING_WEIGHT = 30.0
"""How much more the absorbing state's log-ratio counts. At 1, lingering earns almost as much as finishing."""
_MEAN_GRADIENT_WEIGHT = 0.02
_EFFORT_COST = 1.0
"""A network is flat far from its data, where a fresh agent would settle at full force. Learned, this cost grows until
idling beats the expert."""
_IDLE_SHARE = 0.25
"""Of the policy's side of a batch, where effort has a cost. An exploring learner never rests, so nothing else would
show the reward that staying at the start is wrong."""
_RESERVOIR_STEPS, _MOST_BYTES = 100_000, 2**29
_DEMO_SHARE = 0.25
"""Of an off-policy learner's batches. The expert's steps show the critic where the reward is."""


def discriminator_loss(expert_logits: Tensor, policy_logits: Tensor) -> Tensor:
    """−E_expert[log D] − E_policy[log(1 − D)], where D = σ(logit)."""
    return functional.softplus(-expert_logits).mean() + functional.softplus(policy_logits).mean()


def input_grads(logits: Tensor, inputs: Tensor) -> Tensor:
    """The gradient of each logit with respect to its own inputs, ready to be differentiated again."""
    return torch.autograd.grad(logits.sum(), inputs, create_graph=True)[0]


def gradient_variance(rewards: Tensor, inputs: Tensor) -> Tensor:
    """A penalty on the variance of ∇r, which all but spares a linear reward. Bumps would trap a fresh agent."""
    grads = input_grads(rewards, inputs)
    return grads.var(0).sum() + _MEAN_GRADIENT_WEIGHT * grads.mean(0).square().sum()


def absorbed_share(terminations_per_step: float, discount: float) -> float:
    """The share of an agent's time that it spends in the absorbing state."""
    stay = terminations_per_step / (1 - discount)
    return stay / (stay + 1)


class AdversarialOptions(ImitationOptions):
    hidden: tuple[PositiveInt, ...] = (64, 64)
    """The widths of the discriminator's hidden layers."""
    reward_network: Input = None
    """Your own network before those layers: file.py:function, from a Dict of the inputs' spaces to a module."""
    learning_rate: PositiveFloat = 1e-3
    """The discriminator's learning rate."""
    batch_size: PositiveInt | None = None
    """Steps of each side in one update of the discriminator. By default 256, or 32 for images."""
    updates: NonNegativeFloat | None = None
    """Updates of the discriminator for each 1,000 steps. By default 4 for gail and 8 otherwise, or 16 off-policy."""
    gradient_penalty: NonNegativeFloat = 12.0
    """The weight of the logit's mean squared gradient, which keeps the discriminator smooth."""
    absorbing: bool = True
    """Learn what ending an episode is worth. Without this, the reward's sign decides whether to survive."""
    reads: Reads | None = None
    """The discriminator's inputs. By default s,a; or s,s' where there are no actions."""

    def reads_for(self, demos: Demos) -> Reads:
        return self.reads or ("s,a" if demos.has_actions else "s,s'")

    def needs_next_obs(self, demos: Demos) -> bool:
        return "s'" in self.reads_for(demos)

    def check(self, demos: Demos, task: Task | None) -> None:
        super().check(demos, task)
        if "a" in self.reads_for(demos) and not demos.has_actions:
            raise IrlkitError(
                f"--reads {self.reads} needs actions, and these demonstrations hold states only."
            )
        if self.needs_next_obs(demos) and not demos.transitions().with_known_outcome():
            raise IrlkitError(
                "No demonstrated step has its next observation, and this discriminator reads that."
            )


class Discriminator(Stateful):
    """The reward network, its optimizer, and the expert's and the policy's steps that it learns to tell apart."""

    transient = ("_first_update_at",)

    def __init__(
        self,
        setup: ImitationSetup,
        options: AdversarialOptions,
        *,
        is_signal: bool,
        expert: Transitions | None = None,
    ) -> None:
        """A discriminator that `is_signal` only guides its own learner, and is no reward to use elsewhere.

        `expert` has the demonstrated steps in another observation space, in which the policy's steps must come too.
        """
        spaces = setup.collector.spaces
        if expert is None:
            expert = setup.expert
        else:
            spaces = (expert.demos.observation_space, spaces[1])
        demos, reads = expert.demos, options.reads_for(expert.demos)
        self.options, self.rng = options, np.random.default_rng([options.seed, *b"discriminator"])
        self.expert = expert.with_known_outcome() if options.needs_next_obs(demos) else expert
        if not self.expert:
            raise IrlkitError("Subsampling left no step with its next observation. Lower --subsample.")
        user_network = UserNetwork.of(options.reward_network, input_space(*spaces, reads))
        self.network = RewardNetwork(
            *spaces, reads, options.hidden, user_network, effort_cost=0.0 if is_signal else _EFFORT_COST
        )
        sample = sample_of(expert, self.rng)
        self.network.adapt(sample.obs, sample.clipped_acts)
        self.device = choose_device(options.device, is_heavy(self.network, 256))
        self.optimizer = torch.optim.Adam(
            self.network.to(self.device).parameters(), options.learning_rate, fused=True
        )
        self.reward = NeuralReward(self.network, setup.learner_options.discount, is_signal)
        # A logit needs no rescaling, and the untrained network would not show its scale yet.
        self.replay: dict[str, Any] = {"demos": setup.expert, "demo_share": _DEMO_SHARE, "reward_scale": 1.0}
        """How an off-policy learner is to replay steps for this reward."""
        # A replayed step, and a reward that is to be reused, must be judged right long after the policy moved on.
        keeps_old_steps = setup.is_off_policy or not is_signal
        round_steps = max(setup.learner_options.steps_per_round, setup.learner_options.steps_per_rollout)
        capacity = 2 * (round_steps + setup.collector.num_envs)
        if keeps_old_steps:
            capacity = max(capacity, min(2 * _RESERVOIR_STEPS, _MOST_BYTES // bytes_per_row(spaces[0])))
        idling = setup.idle_steps() if self.network.effort_cost else None
        self.buffer = ReplayBuffer(*spaces, capacity, idling, reservoir=self.rng if keeps_old_steps else None)
        self.batch_size = options.batch_size or (32 if has_images(spaces[0]) else 256)
        usual_updates = 16 if setup.is_off_policy else 4 if is_signal else 8
        updates = usual_updates if options.updates is None else options.updates
        self._updates_per_step = updates / 1000
        self._updates_due = float(_FIRST_UPDATES * bool(updates))
        self._first_update_at = min(round_steps - setup.collector.num_envs, setup.collector.max_steps // 10)

    def add(self, rollout: Batch) -> int:
        """Keep the policy's steps, and return how many updates are now due."""
        self.buffer.add(rollout)
        if self.buffer.steps_added < self._first_update_at:
            return 0
        updates, self._updates_due = divmod(self._updates_due + len(rollout) * self._updates_per_step, 1)
        if updates and not (self.optimizer.state or self.reward.is_signal):
            # A fresh agent will start where this one did, so the reward must have a gradient there too.
            sample = self.buffer.sample(256, self.rng, demo_share=0)
            self.network.track(sample.obs, sample.actions, share=0.5)
        return int(updates)

    def sample(self) -> tuple[Batch, Tensor]:
        """A batch whose first half is the expert's and second half the policy's, and the network's inputs for it."""
        expert_batch = self.expert.sample(self.batch_size, self.rng)
        idle_share = _IDLE_SHARE if self.buffer.protected else 0
        policy_batch = self.buffer.sample(self.batch_size, self.rng, idle_share)
        if not self.expert.demos.has_actions:  # They are not read, and only fill the column.
            expert_batch = replace(expert_batch, actions=policy_batch.actions)
        batch = Batch.concatenate([expert_batch, policy_batch])
        return batch, self.inputs(batch).requires_grad_()

    def inputs(self, batch: Batch) -> Tensor:
        return self.network.inputs(batch.obs, batch.actions, batch.next_obs)

    def update(self, logits: Tensor, penalty: Tensor) -> Metrics:
        """Take a gradient step on the logits of a batch from `sample`."""
        expert_logits, policy_logits = logits.chunk(2)
        loss = self.minimize(discriminator_loss(expert_logits, policy_logits), penalty)
        accuracy = ((expert_logits > 0).float().mean() + (policy_logits <= 0).float().mean()) / 2
        return {"discriminator_loss": loss, "discriminator_accuracy": accuracy.item()}

    def minimize(self, loss: Tensor, penalty: Tensor) -> float:
        """Take a gradient step on the loss and its weighted gradient penalty, and return the loss."""
        minimize(self.optimizer, loss + self.options.gradient_penalty * penalty)
        if not math.isfinite(loss.item()):
            raise Diverged("the reward network's loss is not finite")
        return loss.item()

    def also_train(self, module: nn.Module) -> None:
        self.optimizer.add_param_group({"params": module.to(self.device).parameters()})

    def update_absorbing_state(self) -> None:
        """Set its logit from how often the expert terminates, and how often the policy does so in the same way.

        The policy's other endings lead to a state of their own. Were they counted, crashing would devalue landing.
        """
        network, demos, discount = self.network, self.expert.demos, self.reward.discount
        check_sane(network)
        if not self.options.absorbing:
            return
        expert_share = absorbed_share(demos.table["terminated"].sum() / demos.steps, discount)
        if expert_share and not network.absorbs:
            every = demos.transitions()
            last, usual = (steps[_spaced(len(steps))] for steps in (every[every.terminated], self.expert))
            network.approaches, network.endings = network.encode(last.obs), network.encode(last.next_obs)
            network.spacing = spacing_of(network.encode(usual.obs))
        network.absorbs.fill_(True)
        rows, rate = self.buffer.terminations()
        network.offset.fill_(math.log((1 - expert_share) / (1 - absorbed_share(rate, discount))))
        if expert_share and rate:
            endings = self.buffer.batch(np.unique(rows[_spaced(len(rows))]))
            rate *= 1 - network.failure(endings.next_obs, endings.obs).mean().item()
        policy_share = absorbed_share(rate, discount)
        log_ratio = math.log(expert_share / (policy_share or 1e-9)) if expert_share else -math.inf
        network.absorbing.fill_(
            float(np.clip(_ENDING_WEIGHT * log_ratio, -MAX_ABSORBING_LOGIT, MAX_ABSORBING_LOGIT))
        )


def _spaced(count: int) -> np.ndarray:
    """`ENDINGS_KEPT` evenly spaced positions among so many."""
    return np.linspace(0, count - 1, ENDINGS_KEPT).round().astype(int)
