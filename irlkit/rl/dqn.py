"""Deep Q-learning (Mnih et al., 2015): move Q(s, a) towards Σₖ γᵏ rₖ + γⁿ Q⁻(sₙ, a*), where Q⁻ is an older copy.

Four later ideas are options: a* is chosen by Q rather than Q⁻ (double), Q is a value plus centred advantages
(dueling), steps with a large error are drawn more often (prioritised), and n may exceed 1. With an LSTM it is DRQN
(Hausknecht and Stone, 2015), which replays sequences. Where the actions are a list of sentences it is the DRRN (He et
al., 2016), which scores each against the state, and explores by a softmax over the scores.
"""

import copy
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from irlkit.data.availability import MASK, made_available
from irlkit.data.batch import Batch
from irlkit.data.spaces import Leaves
from irlkit.errors import Diverged
from irlkit.models.encoder import as_tensors
from irlkit.models.masks import masked
from irlkit.models.networks import MemoryKind, minimize, mlp
from irlkit.models.neural_policy import PolicyNetwork
from irlkit.models.reward import Reward, relabel
from irlkit.rl.buffer import NStep
from irlkit.rl.learner import Metrics
from irlkit.rl.off_policy import OffPolicyLearner, OffPolicyOptions
from irlkit.rl.priorities import BONUS, Priorities


class DQNOptions(OffPolicyOptions):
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
    """Replay steps in proportion to their TD error."""
    priority_exponent: float = Field(default=0.5, ge=0, le=1)
    """α of prioritised replay. With 0, all steps are equally likely."""
    importance_exponent: float = Field(default=0.4, ge=0, le=1)
    """β of prioritised replay at the start. It rises to 1."""
    target_period: PositiveInt = 100
    """Updates between copies into the target network."""
    epsilon: float = Field(default=0.02, ge=0, le=1)
    """The final chance of a random action."""
    exploration_share: float = Field(default=0.15, ge=0, le=1)
    """The share of the steps over which that chance falls from 1."""
    temperature: NonNegativeFloat = 0.05
    """With a list of choices: the temperature of softmax exploration, as a share of the largest reward."""
    memory_size: NonNegativeInt = 0
    """The width of an LSTM. With one, this is drqn."""
    burn_in: NonNegativeInt = 8
    """With an LSTM: steps that only fill its state, before those that are learned from."""
    sequence_length: PositiveInt = 8
    """With an LSTM: steps that are learned from in each replayed sequence."""

    @property
    def memory_form(self) -> tuple[MemoryKind, int] | None:
        return ("lstm", self.memory_size) if self.memory_size else None


class DRQNOptions(DQNOptions):
    memory_size: PositiveInt = 64
    """The width of the LSTM."""
    batch_size: PositiveInt = 32
    """Sequences in one update."""
    steps_per_update: PositiveFloat = 8.0
    """Environment steps for each gradient update."""


class DRRNOptions(DQNOptions):
    hidden: tuple[PositiveInt, ...] = (64, 64)
    """The widths of the hidden layers."""
    learning_rate: PositiveFloat = 3e-3
    """The learning rate at the start."""
    discount: float = Field(default=0.9, ge=0, lt=1)
    """The discount factor γ."""
    envs: PositiveInt = 32
    """Copies of the environment that are stepped together."""
    batch_size: PositiveInt = 128
    """Steps in one update."""
    steps_per_update: PositiveFloat = 16.0
    """Environment steps for each gradient update."""
    target_period: PositiveInt = 25
    """Updates between copies into the target network."""


def td_target(returns: Tensor, discounts: Tensor, next_q: Tensor, next_q_selector: Tensor) -> Tensor:
    """y = R + γⁿ Q⁻(s′, argmax_a Q_selector(s′, a)). The last axis of both kinds of value is the action's."""
    return returns + discounts * next_q.gather(-1, next_q_selector.argmax(-1, keepdim=True))[..., 0]


class QNetwork(nn.Module):
    """Q-values whose advantages are the policy network's outputs, so that the greedy policy needs nothing else."""

    def __init__(self, policy: PolicyNetwork, dueling: bool) -> None:
        super().__init__()
        self.policy = policy
        self.trunk, self.advantages = policy.body[:-3], policy.body[-3:]
        width = policy.layers[-2:][0].in_features
        self.value = mlp(width, policy.hidden[-1:], 1, policy.activation) if dueling else None

    def forward(self, inputs: Tensor) -> Tensor:
        """Q-values for inputs of (steps, size) or, from an empty memory, of (sequences, time, size)."""
        features = self.policy.encoder.extract(inputs.flatten(0, -2)).unflatten(0, inputs.shape[:-1])
        if self.policy.memory:
            features, _ = self.policy.unroll(features, self.policy.initial_state(len(features)))
        shared = self.trunk(features)
        advantages = self.advantages(shared)
        if self.value is None:
            return advantages
        return self.value(shared) + advantages - advantages.mean(-1, keepdim=True)


@dataclass(frozen=True, eq=False)
class QEstimates:
    """What the losses need for a minibatch, with a row for each step that is learned from."""

    rows: np.ndarray
    """In the buffer."""
    q_values: Tensor
    q_taken: Tensor
    td_targets: Tensor
    """With a first axis for each length of window."""
    sequences: np.ndarray | None = None
    """With an LSTM: the drawn sequence to which each step belongs."""

    def mean_by_draw(self, values: Tensor) -> Tensor:
        """One value for each row that was drawn."""
        if self.sequences is None:
            return values
        belongs = torch.from_numpy(self.sequences == np.arange(self.sequences[-1] + 1)[:, None]).to(values)
        return belongs @ values / belongs.sum(1)


class DQN(OffPolicyLearner):
    Options: ClassVar[type[DQNOptions]] = DQNOptions
    options: DQNOptions
    style = "greedy"
    transient = ("_lstm_state", "_temperature", "_scales_by_largest", "network")  # q_network holds the last.

    def __init__(
        self, *args: Any, demo_bonus: float = BONUS, weight_decay: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        options = self.options
        # With a list of choices it is the DRRN, which differs in three ways. Its scores are the values themselves,
        # it explores by a softmax, and its rewards are divided by the largest so far: in units of the usual step's
        # cost, Huber's loss would take a game's rare ending for an outlier.
        is_drrn = self.network.has_choices
        self._temperature = options.temperature if is_drrn else None
        self._scales_by_largest = is_drrn and not self.is_fine_tuning
        self.q_network = QNetwork(self.network, options.dueling and not is_drrn).to(self.device)
        self.target_network = copy.deepcopy(self.q_network).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.q_network.parameters(), weight_decay=weight_decay, fused=True)
        self.follow_schedule(self.optimizer)
        self.priorities = (
            Priorities(self.buffer, options.priority_exponent, demo_bonus) if options.prioritised else None
        )
        self._lstm_state: Tensor | None = None

    @property
    def epsilon(self) -> float:
        share = self.options.exploration_share
        return max(self.options.epsilon, 1 - self.progress / share if share else 0)

    @torch.no_grad()
    def act(self, obs: Leaves, starts: np.ndarray) -> tuple[Leaves, Leaves]:
        tensors = as_tensors(obs, self.device)
        features, self._lstm_state = self.network.features(tensors, self._lstm_state, starts)
        advantages = masked(self.network.body(features), tensors.get(MASK)).cpu().numpy()
        if self._temperature is not None:  # The Gumbel-max trick.
            advantages = advantages + self._temperature * self.rng.gumbel(size=advantages.shape)
        explores = self.rng.random(len(starts)) < self.epsilon
        indices = np.where(
            explores, self.rng.integers(advantages.shape[1], size=len(starts)), advantages.argmax(1)
        )
        actions = self.network.actions({"": torch.from_numpy(indices).to(self.device)})
        return made_available(self.network.action_space, obs.get(MASK), actions, self.rng), {}

    def update(self, batch: Batch, progress: float, reward: Reward | None = None) -> Metrics:
        if self._scales_by_largest:
            largest = float(np.abs(relabel(batch, reward, self.discount)).max())
            self.reward_scale = max(self.reward_scale or 0, largest) or None
        return super().update(batch, progress, reward)

    def loss(self, rows: np.ndarray, reward: Reward | None) -> tuple[Tensor, Tensor]:
        """The loss and the absolute TD error of each drawn row."""
        estimates = self.estimates(rows, reward, self.options.n_step)
        (td_targets,) = estimates.td_targets
        losses = functional.huber_loss(estimates.q_taken, td_targets, reduction="none")
        return estimates.mean_by_draw(losses), estimates.mean_by_draw((td_targets - estimates.q_taken).abs())

    def estimates(self, rows: np.ndarray, reward: Reward | None, *lengths: int) -> QEstimates:
        """Q-values at the drawn rows, and their targets over windows of each length."""
        if self.network.memory:
            return self._sequence_estimates(rows, reward, lengths)
        windows = self.n_step_returns(rows, reward, *lengths)
        inputs = self.inputs(self.buffer.obs(np.concatenate([rows, *(each.next_rows for each in windows)])))
        with torch.no_grad():
            next_inputs = inputs[len(rows) :].unflatten(0, (len(windows), -1))
            next_q = self.target_network(next_inputs)
            selector = self.q_network(next_inputs) if self.options.double else next_q
        return self._estimates(rows, self.q_network(inputs[: len(rows)]), windows, next_q, selector)

    def action_indices(self, actions: Leaves) -> Tensor:
        """(N, 1): the column of each action among the Q-values."""
        return self.network.targets(as_tensors(actions, self.device))[""]

    def expect_new_reward(self) -> None:
        super().expect_new_reward()
        if self.priorities:
            self.priorities.reset()

    def _store(self, batch: Batch) -> None:
        changed = self.buffer.add(batch)
        if self.priorities:
            self.priorities.admit(changed)

    def _train(self, updates: int, reward: Reward | None) -> Metrics:
        options = self.options
        beta = options.importance_exponent + (1 - options.importance_exponent) * self.progress
        for update in range(self.updates, self.updates + updates):
            if update % options.target_period == 0:
                self.target_network.load_state_dict(self.q_network.state_dict())
            if self.priorities:
                rows, weights = self.priorities.sample(options.batch_size, beta, self.rng)
            else:
                rows = self.buffer.sample_rows(options.batch_size, self.rng, self.demo_share)
                weights = np.ones(len(rows))
            losses, td_errors = self.loss(rows, reward)
            if self.priorities:
                self.priorities.update(rows, _finite(td_errors))
            loss = losses @ self.tensor(weights / len(rows))
            minimize(self.optimizer, loss)
        return {"loss": loss.item(), "epsilon": self.epsilon}

    def _sequence_estimates(
        self, drawn: np.ndarray, reward: Reward | None, lengths: tuple[int, ...]
    ) -> QEstimates:
        """Return the Q-values and targets of the sequence that starts at each drawn row."""
        options = self.options
        replayed = self.buffer.sequences(drawn, options.burn_in, options.sequence_length, max(lengths))
        rows, sequence, time = replayed.rows, replayed.sequence, replayed.time
        windows = self.n_step_returns(rows, reward, *lengths)
        inputs = self.inputs(self.buffer.obs(replayed.obs_rows.ravel())).unflatten(0, replayed.obs_rows.shape)
        next_time = np.array([time + each.lengths for each in windows])
        q_values = self.q_network(inputs)
        with torch.no_grad():
            next_q = self.target_network(inputs)[sequence, next_time]
            selector = q_values[sequence, next_time] if options.double else next_q
        return self._estimates(rows, q_values[sequence, time], windows, next_q, selector, sequence)

    def _estimates(
        self,
        rows: np.ndarray,
        q_values: Tensor,
        windows: list[NStep],
        next_q: Tensor,
        selector: Tensor,
        sequences: np.ndarray | None = None,
    ) -> QEstimates:
        returns, discounts = self.tensor(
            np.array([(each.returns, each.discounts) for each in windows])
        ).unbind(1)
        q_taken = q_values.gather(1, self.action_indices(self.buffer.actions(rows)))[:, 0]
        if self.buffer.has_masks:
            next_masks = self.buffer.masks(np.array([each.next_rows for each in windows]))
            selector = masked(selector, self.tensor(next_masks) > 0)
            q_values = masked(q_values, self.tensor(self.buffer.masks(rows)) > 0)
        return QEstimates(rows, q_values, q_taken, td_target(returns, discounts, next_q, selector), sequences)


class DRQN(DQN):
    Options = DRQNOptions


class DRRN(DQN):
    Options = DRRNOptions


def _finite(td_errors: Tensor) -> np.ndarray:
    values = td_errors.detach().cpu().numpy()
    if not np.isfinite(values).all():
        raise Diverged("the Q-values are not finite")
    return values
