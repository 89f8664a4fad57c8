"""DDPG for parameterised actions (Hausknecht and Stone, 2016): a discrete choice k, and continuous parameters x.

The actor gives a score for each choice and every parameter, and the highest score is taken. Its outputs are linear,
and inverted gradients hold them within their bounds. The critic's target is β G + (1 − β) y, where G is the Monte Carlo
return and y the bootstrapped one.

The paper's critic reads the scores. A replayed or demonstrated step holds only the choice that was made, so this
critic has an output Qₖ(s, x) for each choice, as in P-DQN, and the actor ascends Σₖ softmax(scores)ₖ Qₖ(s, x). The
multi-pass critic (Bester et al., 2019) computes each Qₖ with the other choices' parameters set to zero.
"""

import copy
from typing import Any, Literal

import numpy as np
import torch
from gymnasium.spaces import Space
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from irlkit.data.spaces import Leaves
from irlkit.errors import Diverged, IrlkitError
from irlkit.models.encoder import as_tensors
from irlkit.models.heads import GaussianHead
from irlkit.models.networks import minimize, mlp, move_towards
from irlkit.models.neural_policy import PolicyNetwork
from irlkit.models.reward import Reward
from irlkit.rl.learner import LearnerOptions, Metrics
from irlkit.rl.sac import DDPG, ActorCriticOptions, OffPolicyActorCritic

_SHARPNESS = 2.0
"""Of the softmax. Scores lie from −1 to 1, so the worst choice keeps a fiftieth of the best one's weight."""


class PADDPGOptions(ActorCriticOptions):
    discount: float = Field(default=0.95, ge=0, lt=1)
    """The discount factor γ."""
    envs: PositiveInt = 16
    """Copies of the environment that are stepped together."""
    steps_per_update: PositiveFloat = 4.0
    """Environment steps for each gradient update."""
    n_step: PositiveInt = 1
    """Rewards that are summed before bootstrapping."""
    noise: NonNegativeFloat = 0.1
    """Exploration noise on the parameters, as a share of half their range."""
    epsilon: float = Field(default=0.1, ge=0, le=1)
    """The final chance of a random choice with random parameters."""
    exploration_share: float = Field(default=0.3, ge=0, le=1)
    """The share of the steps over which that chance falls from 1."""
    bounding: Literal["invert", "zero", "squash"] = "invert"
    """How the actor is kept within bounds: invert its gradients near them, zero those that lead beyond, or tanh."""
    monte_carlo: float = Field(default=0.2, ge=0, le=1)
    """β, the Monte Carlo return's share of the critic's target."""
    monte_carlo_steps: PositiveInt = 50
    """The most rewards in that return. The critic stands in for the rest."""
    multi_pass: bool = False
    """Value each choice by its own parameters alone. The action space must have a Box for each choice, in order."""


def invert_gradients(grads: Tensor, outputs: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """Scale each direction of ascent by the share of the range that is left that way. Past a bound, it reverses."""
    return grads * torch.where(grads > 0, high - outputs, outputs - low) / (high - low + 1e-12)


def zero_gradients(grads: Tensor, outputs: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Drop the gradients of outputs that are out of bounds."""
    return grads * ((low < outputs) & (outputs < high))


class ParameterisedActor(nn.Module):
    """The policy network, whose outputs are the scores and the parameters in the order of the action's leaves."""

    is_score: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, network: PolicyNetwork) -> None:
        super().__init__()
        self.network = network
        is_score, bounds = [], []
        for head in network.heads.values():
            is_score += [not isinstance(head, GaussianHead)] * head.size
            if isinstance(head, GaussianHead):
                bounds.append(head.targets(torch.stack([head.low, head.high])))
            else:
                bounds.append(torch.tensor([[-1.0], [1.0]]).expand(2, head.size))
        self.register_buffer("is_score", torch.tensor(is_score))
        for name, bound in zip(("low", "high"), torch.cat(bounds, 1), strict=True):
            self.register_buffer(name, bound.clone())
        self._scores = slice(is_score.index(True), is_score.index(True) + sum(is_score))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.network.body(self.network.encoder.extract(inputs))
        return outputs.tanh() if self.network.style == "squashed" else outputs

    def split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The scores and the parameters."""
        scores = self._scores
        return outputs[:, scores], torch.cat([outputs[:, : scores.start], outputs[:, scores.stop :]], 1)

    def decide(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The choice, of shape (N, 1), and the parameters within their bounds."""
        scores, _ = self.split(outputs)
        _, parameters = self.split(outputs.clamp(self.low, self.high))
        return scores.argmax(1, keepdim=True), parameters


class ParameterisedCritic(nn.Module):
    """Qₖ(s, x) for each choice k."""

    owns: Tensor | None
    """With multiple passes: for each choice, which parameters are its own."""

    def __init__(self, policy: PolicyNetwork, options: PADDPGOptions) -> None:
        super().__init__()
        sizes = [head.size for head in policy.heads.values() if isinstance(head, GaussianHead)]
        choices = policy.layers[-1].out_features - sum(sizes)
        if options.multi_pass and len(sizes) != choices:
            raise IrlkitError(
                f"--multi-pass needs a Box of parameters for each of the {choices} choices, and "
                f"{policy.action_space} has {len(sizes)}. Leave it out."
            )
        self.encoder = copy.deepcopy(policy.encoder)
        inputs = self.encoder.size + sum(sizes)
        self.body = mlp(inputs, policy.hidden, choices, policy.activation, options.layer_norm)
        owns = torch.eye(len(sizes)).repeat_interleave(torch.tensor(sizes), 1)
        self.register_buffer("owns", owns if options.multi_pass else None)

    def forward(self, inputs: Tensor, parameters: Tensor) -> Tensor:
        features = self.encoder.extract(inputs)
        if self.owns is None:
            return self.body(torch.cat([features, parameters], 1))
        passes = [features[:, None].expand(-1, len(self.owns), -1), parameters[:, None] * self.owns]
        return self.body(torch.cat(passes, 2)).diagonal(dim1=1, dim2=2)


class PADDPG(OffPolicyActorCritic):
    Options = PADDPGOptions
    options: PADDPGOptions
    style = "greedy"
    transient = ("network",)  # The actor holds it.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.is_fine_tuning and self.options.bounding == "squash":
            raise IrlkitError("--bounding squash cannot start from a cloned policy. Leave it out.")
        self.actor = ParameterisedActor(self.network).to(self.device)
        self.critic = ParameterisedCritic(self.network, self.options).to(self.device)
        self.actor_target, self.critic_target = copy.deepcopy(self.actor), copy.deepcopy(self.critic)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), fused=True)
        self.follow_schedule(self.actor_optimizer, self.actor_rate)
        self.follow_schedule(self.critic_optimizer)

    @classmethod
    def new_network(
        cls, observation_space: Space, action_space: Space, options: LearnerOptions
    ) -> PolicyNetwork:
        assert isinstance(options, PADDPGOptions)
        if options.bounding == "squash":
            return DDPG.new_network(observation_space, action_space, options)
        return super().new_network(observation_space, action_space, options)

    @property
    def epsilon(self) -> float:
        share = 0 if self.is_fine_tuning else self.options.exploration_share
        return max(self.options.epsilon, 1 - self.progress / share if share else 0)

    @torch.no_grad()
    def act(self, obs: Leaves, starts: np.ndarray) -> tuple[Leaves, Leaves]:
        actor, outputs = self.actor, self.actor(self.inputs(obs))
        noise = self.tensor(self.rng.standard_normal(outputs.shape)) * ~actor.is_score
        noisy = outputs + self.options.noise * (actor.high - actor.low) / 2 * noise
        uniform = actor.low.lerp(actor.high, self.tensor(self.rng.random(outputs.shape)))
        explores = self.tensor(self.rng.random((len(starts), 1))) < self.epsilon
        shares = torch.where(explores, uniform, noisy).split(
            [head.size for head in self.network.heads.values()], 1
        )
        samples = {
            path: share if isinstance(head, GaussianHead) else share.argmax(1, keepdim=True)
            for (path, head), share in zip(self.network.heads.items(), shares, strict=True)
        }
        return self.network.actions(samples), {}

    @torch.no_grad()
    def td_targets(self, rows: np.ndarray, reward: Reward | None) -> Tensor:
        """β G + (1 − β) y. Where the episode was cut off or is still going on, the critic completes G too."""
        options, beta = self.options, self.options.monte_carlo
        lengths = [options.n_step, options.monte_carlo_steps] if beta else [options.n_step]
        windows = self.n_step_returns(rows, reward, *lengths)
        next_inputs = self.inputs(self.buffer.obs(np.concatenate([each.next_rows for each in windows])))
        choices, parameters = self.actor.decide(self.actor_target(next_inputs))
        next_q = self.critic_target(next_inputs, parameters).gather(1, choices).view(len(windows), -1)
        returns, discounts = self.tensor(
            np.array([(each.returns, each.discounts) for each in windows])
        ).unbind(1)
        targets = returns + discounts * next_q
        return beta * targets[-1] + (1 - beta) * targets[0]

    def _train(self, updates: int, reward: Reward | None) -> Metrics:
        for _ in range(updates):
            rows = self.buffer.sample_rows(self.options.batch_size, self.rng, self.demo_share)
            inputs = self.inputs(self.buffer.obs(rows))
            choices, parameters = self._taken(rows)
            q_taken = self.critic(inputs, parameters).gather(1, choices)[:, 0]
            critic_loss = functional.mse_loss(q_taken, self.td_targets(rows, reward))
            minimize(self.critic_optimizer, critic_loss)
            value = self._improve_actor(inputs)
            move_towards(self.actor_target, self.actor, self.options.tau)
            move_towards(self.critic_target, self.critic, self.options.tau)
        if not critic_loss.isfinite():
            raise Diverged("the loss is not finite")
        return {"critic_loss": critic_loss.item(), "actor_loss": -value.item(), "epsilon": self.epsilon}

    def _taken(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """The replayed choices and parameters, in the network's units."""
        targets = self.network.targets(as_tensors(self.buffer.actions(rows), self.device)).values()
        (choices,) = (each for each in targets if not each.is_floating_point())
        return choices, torch.cat([each for each in targets if each.is_floating_point()], 1)

    def _improve_actor(self, inputs: Tensor) -> Tensor:
        """Take a gradient step up the critic, and return the mean value before it."""
        actor, outputs = self.actor, self.actor(inputs)
        scores, parameters = actor.split(outputs)
        value = ((_SHARPNESS * scores).softmax(1) * self.critic(inputs, parameters)).sum(1).mean()
        (grads,) = torch.autograd.grad(value, outputs)
        if self.options.bounding != "squash":
            bound = invert_gradients if self.options.bounding == "invert" else zero_gradients
            grads = bound(grads, outputs.detach(), actor.low, actor.high)
        minimize(self.actor_optimizer, -(grads * outputs).sum())
        return value
