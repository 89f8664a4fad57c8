"""Deep Q-learning (Mnih et al., 2015): move Q(s, a) towards Σₖ γᵏ rₖ + γⁿ Q⁻(sₙ, a*), where Q⁻ is an older copy.

Four later ideas are options: a* is chosen by Q rather than Q⁻ (double), Q is a value plus centred advantages
(dueling), surprising steps are drawn more often (prioritised), and n may exceed 1.
"""

import copy

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from irlkit.data.spaces import Leaves
from irlkit.errors import Diverged
from irlkit.models.encoder import as_tensors
from irlkit.models.networks import MemoryKind, copy_weights, mlp
from irlkit.models.neural_policy import PolicyNetwork
from irlkit.models.reward import Reward
from irlkit.rl.buffer import Targets
from irlkit.rl.off_policy import OffPolicyOptions, OffPolicySolver
from irlkit.rl.priorities import BONUS, Priorities
from irlkit.rl.q_batches import QBatch, SequenceBatch, StepBatch


class DqnOptions(OffPolicyOptions):
    hidden: tuple[PositiveInt, ...] = (128, 128)
    """The widths of the hidden layers."""
    batch_size: PositiveInt = 64
    """Steps in one update."""
    steps_per_update: PositiveFloat = 4.0
    """Environment steps for each gradient update."""
    double: bool = True
    """Choose the next action with the online network, and value it with the target network."""
    dueling: bool = True
    """Learn the state's value apart from the actions' advantages."""
    prioritised: bool = True
    """Replay steps in proportion to their error."""
    priority_exponent: float = Field(default=0.5, ge=0, le=1)
    """α. With 0, all steps are equally likely."""
    importance_exponent: float = Field(default=0.4, ge=0, le=1)
    """β at the start. It rises to 1."""
    target_period: PositiveInt = 100
    """Updates between copies into the target network."""
    epsilon: float = Field(default=0.02, ge=0, le=1)
    """The least chance of a random action."""
    exploration_share: float = Field(default=0.15, ge=0, le=1)
    """The share of the steps over which that chance falls from 1."""
    memory_size: NonNegativeInt = 0
    """The width of an LSTM. With one, this is drqn."""
    burn_in: NonNegativeInt = 8
    """With an LSTM: steps that only fill it, before those that are learned from."""
    sequence_length: PositiveInt = 8
    """With an LSTM: steps that are learned from in each replayed stretch."""

    @property
    def memory_form(self) -> tuple[MemoryKind, int] | None:
        return ("lstm", self.memory_size) if self.memory_size else None


class QNetwork(nn.Module):
    """The policy's own outputs are the advantages, so the greedy policy needs nothing else."""

    def __init__(self, policy: PolicyNetwork, dueling: bool) -> None:
        super().__init__()
        self.encoder, self.memory = policy.encoder, policy.memory
        self.trunk, self.advantages = policy.body[:-3], policy.body[-3:]
        width = policy.layers[-2:][0].in_features
        self.value = mlp(width, policy.hidden[-1:], 1, policy.activation) if dueling else None

    def forward(self, packed: Tensor) -> Tensor:
        return self._values(self.encoder.convolve(packed))

    def unroll(self, packed: Tensor) -> Tensor:
        """Along (episodes, time), from an empty memory."""
        assert self.memory
        features = self.encoder.convolve(packed.flatten(0, 1)).unflatten(0, packed.shape[:2])
        recalled, _ = self.memory(features, features.new_zeros(len(features), self.memory.state_size))
        return self._values(torch.cat([features, recalled], 2))

    def _values(self, features: Tensor) -> Tensor:
        shared = self.trunk(features)
        advantages = self.advantages(shared)
        if self.value is None:
            return advantages
        return self.value(shared) + advantages - advantages.mean(-1, keepdim=True)


class Dqn(OffPolicySolver):
    remembered = "q target _optimiser priorities"
    style = "greedy"
    Options = DqnOptions
    options: DqnOptions
    demo_bonus, weight_decay = BONUS, 0.0

    def _build(self) -> None:
        super()._build()
        options = self.options
        self.q = QNetwork(self.network, options.dueling).to(self.device)
        self.target = copy.deepcopy(self.q).requires_grad_(False)
        self._optimiser = torch.optim.Adam(self.q.parameters(), weight_decay=self.weight_decay, fused=True)
        self.follow_schedule(self._optimiser)
        self.priorities = (
            Priorities(self.replay, options.priority_exponent, self.demo_bonus)
            if options.prioritised
            else None
        )
        self._memory: Tensor | None = None
        ((self._path, self._head),) = self.network.heads.items()

    @property
    def epsilon(self) -> float:
        share = self.options.exploration_share
        return max(self.options.epsilon, 1 - self.budget.progress / share if share else 0)

    def expect_new_reward(self) -> None:
        super().expect_new_reward()
        if self.priorities:
            self.priorities.reset()

    def batch_of(self, rows: np.ndarray) -> QBatch:
        return SequenceBatch(self, rows) if self.network.memory else StepBatch(self, rows)

    def losses(self, batch: QBatch, reward: Reward | None) -> tuple[Tensor, Tensor]:
        """Each step's loss, and its TD error."""
        _, taken, (wanted,) = self.values_and_targets(
            batch, self.targets(batch.rows, reward, self.options.n_step)
        )
        return functional.huber_loss(taken, wanted, reduction="none"), wanted - taken

    def values_and_targets(self, batch: QBatch, windows: list[Targets]) -> tuple[Tensor, Tensor, Tensor]:
        """Q(s, ·), Q(s, a), and a row of targets for each length of window."""
        values, choosing, later = batch.values(windows)
        returns, discounts = self.tensor(
            np.array([(each.returns, each.discounts) for each in windows])
        ).unbind(1)
        wanted = returns + discounts * later.gather(1, choosing.argmax(1, keepdim=True)).view_as(returns)
        return values, values.gather(1, self.slots(self.replay.actions(batch.rows)))[:, 0], wanted

    def slots(self, actions: Leaves) -> Tensor:
        """(N, 1): the column of each action."""
        return self._head.targets(torch.from_numpy(actions[self._path]).to(self.device))

    def _statistics_set(self) -> None:
        self.target.load_state_dict(self.q.state_dict())

    def _admit(self, steps: np.ndarray, overwritten: np.ndarray) -> None:
        if self.priorities:
            self.priorities.admit(steps, overwritten)

    def _explore(self, observations: Leaves) -> Leaves:
        count = self.sampler.count
        seen = as_tensors(observations, self.device)
        features, self._memory = self.network.read(seen, self._memory, self.sampler.starts)
        best = self.network.body(features).argmax(1).cpu().numpy()
        choices = np.where(
            self.rng.random(count) < self.epsilon, self.rng.integers(self._head.size, size=count), best
        )
        return self.network.actions({self._path: torch.from_numpy(choices).to(self.device)})

    def _learn(self, reward: Reward | None, updates: int) -> dict[str, float]:
        options = self.options
        correction = options.importance_exponent + (1 - options.importance_exponent) * self.budget.progress
        for update in range(self.updates, self.updates + updates):
            if update % options.target_period == 0:
                copy_weights([self.q], [self.target])
            if self.priorities:
                rows, weights = self.priorities.sample(options.batch_size, correction, self.rng)
            else:
                rows = self.replay.sample(options.batch_size, self.rng, self.demo_share)
                weights = np.ones(len(rows))
            batch = self.batch_of(rows)
            losses, errors = batch.by_sample(*self.losses(batch, reward))
            loss = losses @ self.tensor(weights / len(rows))
            if self.priorities:
                self.priorities.update(rows, _finite(errors))
            self._optimiser.zero_grad()
            loss.backward()
            self._optimiser.step()
        return {"loss": loss.item(), "epsilon": self.epsilon}


def _finite(errors: Tensor) -> np.ndarray:
    values = errors.detach().cpu().numpy()
    if not np.isfinite(values).all():
        raise Diverged("the action values are not finite")
    return values


class DrqnOptions(DqnOptions):
    memory_size: PositiveInt = 64
    """The width of the LSTM."""
    batch_size: PositiveInt = 32
    """Stretches in one update."""
    steps_per_update: PositiveFloat = 8.0
    """Environment steps for each gradient update."""


DRQN_DEFAULTS = DrqnOptions().model_dump(include=set(DrqnOptions.__annotations__))
"""Where they differ from DQN's."""


class Drqn(Dqn):
    Options = DrqnOptions
