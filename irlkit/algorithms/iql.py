"""Implicit Q-learning (Kostrikov et al., 2022): a better policy from logged steps, with no simulator.

    Q(s, a) = E[r + γ V(s′)]                              so no action outside the log is ever valued
    V(s)    = argminᵥ E[ |τ − 1(Q < v)| (Q(s, a) − v)² ]   an upper expectile of the logged actions' values
    π       = argmax E[ exp(β A) log π(a | s) ]           A = Q − V

The paper fits a network each to Q and V. Its expectile then takes their differing errors for good actions, and adds
them up over the horizon, which ruins small networks. So here a network fits only the small gap G(s, a) = Q(s, a) −
V̂(s), where V̂ is a slowly moving copy of V. A baseline b(s), the expectile of G, takes up the error of V̂(s),
which leaves A = G − b. V is fitted to r + γ V̂(s′) under the weights |τ − 1(A < 0)|. The equations above are the
fixed point of that too.

As in the paper's Algorithm 1, the values are learned first and the policy after them. Values are measured in the
spread of the logged returns, and advantages in their own typical size, so that no option depends on the scale of
the reward.
"""

import copy
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from irlkit.algorithms.cloning import CloningOptions
from irlkit.algorithms.offline import ValueScale, action_inputs, blocks, reward_for, with_rewards
from irlkit.algorithms.representing import RepresentationOptions, describe, find_representation
from irlkit.data.demos import Demos
from irlkit.data.transitions import Transitions
from irlkit.envs.task import Task
from irlkit.errors import Diverged
from irlkit.models.encoder import as_tensors, has_images
from irlkit.models.heads import GaussianHead
from irlkit.models.network_options import NetworkOptions
from irlkit.models.networks import choose_device, is_heavy, mlp, move_towards, threads_for
from irlkit.models.neural_policy import NeuralPolicy, PolicyNetwork
from irlkit.options import Input
from irlkit.runs.run import Run, load_run
from irlkit.training.adam import Adam
from irlkit.training.algorithm import Algorithm, FitOptions, Metrics, Problem, Result

_UPDATES_PER_ROOT_STEP, _FEWEST_UPDATES = 20, 2000
_FEWEST_FOR_CONTROL = 3000
"""Updates of a policy with continuous actions. With fewer it is too imprecise to follow even a single expert."""
_UPDATES_A_ROUND = 200
_LEAST_WEIGHT, _MOST_WEIGHT = 0.3, 100.0
"""The floor keeps every logged state in the policy's training, however poor its actions look."""
_DEGREES_OF_FREEDOM = 500
"""Roughly how many numbers the gap's network fits to the noise in its targets."""
_NO_PREFERENCE = "The rewards give every step the same value, so this policy is a plain clone."


class IQLOptions(NetworkOptions, RepresentationOptions, FitOptions):
    reward: Input = None
    """A run whose recovered reward to learn from, in place of the logged rewards."""
    features: Input = None
    """The file.py:function that this reward was fitted with, if it has no table."""
    reward_network: Input = None
    """The file.py:function of the network that this reward was fitted with, if it was your own."""
    discount: float | None = Field(default=None, ge=0, lt=1)
    """The discount factor γ. By default the one that --reward was fitted with, or else 0.99."""
    expectile: float = Field(default=0.7, ge=0.5, lt=1)
    """τ. With 0.5, V is the value of the logged behaviour; towards 1, that of the best logged actions."""
    beta: NonNegativeFloat = 3.0
    """β, for an advantage of typical size. With 0 the policy is a plain clone."""
    updates: PositiveInt | None = None
    """Updates of the values; the policy gets half as many. By default 20 √steps and 2,000 at least, and
    then a policy with continuous actions gets 3,000 at least."""
    hidden: tuple[PositiveInt, ...] = (128, 128)
    """The widths of the policy's hidden layers."""
    value_hidden: tuple[PositiveInt, ...] = (64, 64)
    """The widths of the hidden layers of the value networks."""
    batch_size: PositiveInt | None = None
    """Steps in one update. By default 256, or 64 for images."""
    learning_rate: PositiveFloat = 3e-3
    """Adam's learning rate. It falls to zero over the second half of each stage."""
    target_rate: float = Field(default=0.15, gt=0, le=1)
    """How far V̂ moves towards V in each update."""

    def check(self, demos: Demos, task: Task | None) -> None:
        CloningOptions().check_spaces(demos.observation_space, demos.action_space)
        self.check_columns(demos.schema)
        reward_for(demos, self.reward, self.features)

    def discount_for(self, source: object) -> float:
        """A recovered reward means what it does under the discount that it was fitted with."""
        candidates = (self.discount, source.config.get("discount") if isinstance(source, Run) else None)
        return next((each for each in candidates if each is not None and each < 1), 0.99)


def expectile_loss(errors: Tensor, advantages: Tensor, expectile: float) -> Tensor:
    """E[|τ − 1(A < 0)| error²]. Where the errors are the advantages themselves, it is the paper's L₂^τ."""
    return (torch.where(advantages < 0, 1 - expectile, expectile) * errors.square()).mean()


def advantage_weights(advantages: np.ndarray, beta: float, noise: float = 0.0) -> np.ndarray:
    """exp(β A) within bounds. A is measured from its median, in its mean absolute deviation.

    If `noise` is larger than that, all the exponents shrink in proportion, so that no outlier of the noise stands out.
    """
    centred = advantages - np.median(advantages)
    typical = np.abs(centred).mean() or 1
    exponents = (beta * centred / typical).clip(math.log(_LEAST_WEIGHT), math.log(_MOST_WEIGHT))
    return np.exp(exponents * typical / max(typical, noise))


class StateValue(nn.Module):
    """V, on a copy of the policy's encoder."""

    def __init__(self, policy: PolicyNetwork, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(policy.encoder)
        self.head = mlp(self.encoder.size, hidden, 1, policy.activation)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.encoder.extract(inputs))[:, 0]


class Advantage(nn.Module):
    """The gap G(s, a) and the baseline b(s), on a copy of the policy's encoder."""

    def __init__(self, policy: PolicyNetwork, hidden: tuple[int, ...], action_size: int) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(policy.encoder)
        self.gap = mlp(self.encoder.size + action_size, hidden, 1, policy.activation)
        self.baseline = mlp(self.encoder.size, hidden, 1, policy.activation)

    def forward(self, inputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return G and A. The gradient of A reaches only b, so that the baseline follows the gap."""
        features = self.encoder.extract(inputs)
        gaps = self.gap(torch.cat([features, actions], 1))[:, 0]
        return gaps, gaps.detach() - self.baseline(features)[:, 0]


class IQL(Algorithm):
    Options = IQLOptions
    options: IQLOptions
    transient = ("_rewards", "_discounts", "_probabilities", "_representation")

    def __init__(self, problem: Problem, options: IQLOptions) -> None:
        super().__init__(options)
        demos = problem.demos
        source = load_run(options.reward) if isinstance(options.reward, str | os.PathLike) else options.reward
        self.discount = options.discount_for(source)
        reward = reward_for(demos, source, options.features)
        steps, rewards = with_rewards(problem.transitions, reward, self.discount)
        has_outcome = steps.has_next | steps.terminated
        self.steps, rewards = steps[has_outcome], rewards[has_outcome]
        self.scale = ValueScale.of(self.steps, rewards, self.discount)
        # A time limit is no ending: the value of the final observation is still added.
        self._discounts = self.discount * ~self.steps.terminated
        self._rewards = self.scale.rewards(rewards, self._discounts)
        self.gap_unit = float(np.sqrt(np.mean(self._rewards**2))) or 1.0

        representation = find_representation(demos, options)
        self._representation = describe(representation, demos.schema)
        self.network = network = PolicyNetwork.for_demos(
            steps, options, self.rng, representation=representation
        )
        if demos.available is not None:
            for rows in blocks(steps):
                network.masks.note(as_tensors(steps[rows].masked_obs))
        action_size = action_inputs(network, steps[:1].acts, steps[:1].obs).shape[1]
        self.value = StateValue(network, options.value_hidden)
        self.target_value = copy.deepcopy(self.value)
        self.advantage = Advantage(network, options.value_hidden, action_size)

        self.batch_size = options.batch_size or (64 if has_images(demos.observation_space) else 256)
        self.is_heavy = is_heavy(network, self.batch_size)
        self.device = choose_device(options.device, self.is_heavy)
        nn.ModuleList([network, self.value, self.target_value, self.advantage]).to(self.device)
        self.value_optimizer = Adam(nn.ModuleList([self.value, self.advantage]), 0.0)
        self.policy_optimizer = Adam(network, 0.0)
        usual = max(_FEWEST_UPDATES, round(_UPDATES_PER_ROOT_STEP * math.sqrt(len(self.steps))))
        self.value_updates = options.updates or usual
        is_continuous = any(isinstance(head, GaussianHead) for head in network.heads.values())
        fewest = _FEWEST_FOR_CONTROL if is_continuous and not options.updates else 0
        self.total = self.value_updates + max(fewest, math.ceil(self.value_updates / 2))
        self.updates, self.gap_loss = 0, 0.0

    def step(self) -> Metrics:
        is_fitting_values = self.updates < self.value_updates
        first, last = (0, self.value_updates) if is_fitting_values else (self.value_updates, self.total)
        updates = np.arange(self.updates, min(self.updates + _UPDATES_A_ROUND, last))
        rates = self.options.learning_rate * np.minimum(1, 2 * (last - updates) / (last - first))
        with threads_for(self.is_heavy):
            metrics = self._learn_values(rates) if is_fitting_values else self._learn_policy(rates)
        self.updates += len(updates)
        if not np.isfinite(list(metrics.values())).all():
            raise Diverged(f"the loss is not finite after {self.updates:,} updates")
        if self.finished:
            self._calibrate()
        return {"updates": self.updates} | metrics

    def _learn_values(self, rates: np.ndarray) -> Metrics:
        expectile = self.options.expectile
        history = []
        for rate, batch in zip(rates.tolist(), self._batches(len(rates)), strict=True):
            inputs, actions, rewards, discounts, next_inputs = batch
            with torch.no_grad():
                values, next_values = self.target_value(torch.cat([inputs, next_inputs])).chunk(2)
                td_targets = rewards + discounts * next_values
            gaps, advantages = self.advantage(inputs, actions)
            gap_loss = functional.mse_loss(gaps, (td_targets - values) / self.gap_unit)
            baseline_loss = expectile_loss(advantages, advantages, expectile)
            value_loss = expectile_loss(td_targets - self.value(inputs), advantages, expectile)
            self.value_optimizer.minimize(gap_loss + baseline_loss + value_loss, rate)
            move_towards(self.target_value, self.value, self.options.target_rate)
            history.append(torch.stack([gap_loss, value_loss, values.mean()]).detach())
        self.gap_loss, value, level = torch.stack(history).mean(0).tolist()
        return {
            "gap_loss": self.gap_loss,
            "value_loss": value,
            "mean_value": self.scale.centre + self.scale.spread * level,
        }

    def _learn_policy(self, rates: np.ndarray) -> Metrics:
        """Drawing steps in proportion to their weights gives the weighted loss, with less noise."""
        draws = self.rng.choice(len(self.steps), (len(rates), self.batch_size), p=self._probabilities)
        losses = []
        for rate, rows in zip(rates.tolist(), draws, strict=True):
            loss = self.network.loss(self.steps[rows].batch())
            self.policy_optimizer.minimize(loss, rate)
            losses.append(loss.detach())
        return {"training_loss": torch.stack(losses).mean().item()}

    @property
    def progress(self) -> tuple[int, int]:
        return self.updates, self.total

    def policy(self) -> NeuralPolicy:
        return NeuralPolicy.snapshot(self.network)

    def result(self) -> Result:
        diagnostics = {"updates": self.updates, "device": str(self.device), **self._representation}
        if self.finished:
            diagnostics["effective_steps"] = round(1 / float(self._probabilities @ self._probabilities))
        if not self.scale.spread:
            diagnostics["notes"] = [_NO_PREFERENCE]
        return replace(super().result(), diagnostics=diagnostics, resolved={"discount": self.discount})

    def _batches(self, count: int) -> Iterator[tuple[Tensor, ...]]:
        """Draw batches of (s, a, r, γ, s′). Many are read at once, which is much quicker."""
        draws = self.rng.integers(len(self.steps), size=count * self.batch_size)
        drawn = self.steps[draws]
        for rows in blocks(drawn, self.batch_size):
            rewards, discounts = (
                torch.tensor(each[draws[rows]], dtype=torch.float32, device=self.device)
                for each in (self._rewards, self._discounts)
            )
            next_inputs = self.network.encoder.standardise(as_tensors(drawn[rows].next_obs, self.device))
            columns = (*self._inputs(drawn[rows]), rewards, discounts, next_inputs)
            yield from zip(*(column.split(self.batch_size) for column in columns), strict=True)

    def _inputs(self, steps: Transitions) -> tuple[Tensor, Tensor]:
        obs = steps.obs
        inputs = self.network.encoder.standardise(as_tensors(obs, self.device))
        return inputs, action_inputs(self.network, steps.clipped_acts, obs)

    @cached_property
    @torch.no_grad()
    def _probabilities(self) -> np.ndarray:
        """Each step's share of the policy's training, once the values are learned."""
        advantages = [self.advantage(*self._inputs(self.steps[rows]))[1] for rows in blocks(self.steps)]
        beta = self.options.beta if self.scale.spread else 0
        # The standard error of a regression. Where all logged actions are as good, advantages are no more than that.
        noise = math.sqrt(self.gap_loss * _DEGREES_OF_FREEDOM / len(self.steps))
        weights = advantage_weights(torch.cat(advantages).double().cpu().numpy(), beta, noise)
        return weights / weights.sum()

    @torch.no_grad()
    def _calibrate(self) -> None:
        """Set the noise with which the policy samples continuous actions."""
        network, count = self.network, next(blocks(self.steps)).stop
        steps = self.steps[self.rng.choice(len(self.steps), count, p=self._probabilities)]
        obs = as_tensors(steps.obs, self.device)
        targets = network.targets(as_tensors(steps.acts, self.device), obs)
        for path, outputs in network.outputs(network.encoder(obs)).items():
            network.heads[path].calibrate(outputs, targets[path])
