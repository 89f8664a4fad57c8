"""Guided policy search as mirror descent (Montgomery and Levine, 2016), from whatever starts the episodes have.

Each update draws trajectories from the replay buffer, fits local models along them, and takes two steps:

1. Control. For each trajectory, LQR finds the linear-Gaussian controller p that minimises E[c/η − log π̄] − H(p),
   where π̄ is the network made linear. η is searched for, so that the mean of KL(p ‖ π̄) is at most ε.
2. Projection. The network is regressed on the controllers' means, weighted by their precisions.

A state is a standardised observation, and actions are in the network's units.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from irlkit.data.spaces import Leaves
from irlkit.errors import IrlkitError
from irlkit.models.encoder import as_tensors
from irlkit.models.heads import GaussianHead
from irlkit.models.networks import Activation, minimize
from irlkit.models.reward import Reward
from irlkit.rl.learner import Metrics
from irlkit.rl.off_policy import OffPolicyLearner, OffPolicyOptions
from irlkit.rl.riccati import Controller, CostToGo, LocalModel, riccati_step, times, without_concavity

_MOST_NUMBERS = 60
"""Of a state and an action together. The prior has a term for each pair of them."""
_NEIGHBOURS = 60
_LINEAR_RIDGE, _QUADRATIC_RIDGE, _LOCAL_RIDGE = 1e-3, 0.1, 2.0
_LOG_ETA_RANGE, _BISECTIONS = (-10.0, 15.0), 7
_PROJECTION_UPDATES = 50


class GPSOptions(OffPolicyOptions):
    activation: Activation = "silu"
    """The activation function of the hidden layers."""
    learning_rate: PositiveFloat = 3e-3
    """The learning rate at the start."""
    discount: float = Field(default=0.98, ge=0, lt=1)
    """The discount factor γ."""
    envs: PositiveInt = 1
    """Copies of the environment that are stepped together."""
    batch_size: PositiveInt = 24
    """Trajectories in one update."""
    n_step: PositiveInt = 24
    """Steps in each trajectory, which is how far the controllers look ahead."""
    steps_per_update: PositiveFloat = 48.0
    """Environment steps for each update."""
    buffer_size: PositiveInt = 2000
    """Steps that are kept, and that the local models are fitted to."""
    warm_up: NonNegativeInt = 200
    """Steps before the first update."""
    kl_step: PositiveFloat = 0.5
    """ε: the most that a controller may differ from the network, as a KL divergence in nats a step."""
    noise: PositiveFloat = 0.3
    """Exploration noise at the start, as a share of half the actions' range. It narrows as the controllers' does."""
    final_noise: PositiveFloat = 0.1
    """The least noise. Without any, the effect of an action could not be told from that of the state."""

    @property
    def steps_per_round(self) -> int:
        return 128


class LocalRegression:
    """Linear dynamics and a quadratic cost around sampled steps, from the samples alone.

    A step's neighbours are too few to settle a model. So the prior is one quadratic in z = (x, u) through all the
    steps, and a linear fit to its residuals among the neighbours corrects its slopes.
    """

    def __init__(
        self, states: np.ndarray, actions: np.ndarray, next_states: np.ndarray, costs: np.ndarray
    ) -> None:
        points, targets = np.hstack([states, actions]), np.column_stack([next_states - states, costs])
        self._scale = np.where(np.ptp(points, axis=0) > 1e-6, points.std(0), 1.0)
        self._z = z = (points - points.mean(0)) / self._scale
        size = z.shape[1]
        i, j = np.triu_indices(size)
        design = np.column_stack([np.ones(len(z)), z, z[:, i] * z[:, j]])
        ridge = np.repeat([0.0, _LINEAR_RIDGE, _QUADRATIC_RIDGE], [1, size, len(i)])
        weights = np.linalg.solve(design.T @ design + np.diag(ridge), design.T @ targets)
        upper = np.zeros((targets.shape[1], size, size))
        upper[:, i, j] = weights[1 + size :].T
        self._slopes, self._hessians = weights[1 : 1 + size].T, upper + upper.mT
        self._residuals = targets - design @ weights

    def models(self, steps: np.ndarray) -> LocalModel:
        """Fit a model at each of an array of steps, for deviations from that step and from its outcome."""
        z, n = self._z[steps], len(self._slopes) - 1
        distances = torch.cdist(torch.tensor(z).float(), torch.tensor(self._z).float())
        near = distances.topk(min(_NEIGHBOURS, len(self._z)), largest=False, sorted=False).indices.numpy()
        offsets = self._z[near]
        offsets -= offsets.mean(-2, keepdims=True)
        gram = offsets.mT @ offsets + _LOCAL_RIDGE * np.eye(len(self._scale))
        corrections = np.linalg.solve(gram, offsets.mT @ self._residuals[near]).mT
        slopes = (self._slopes + np.tensordot(z, self._hessians, (-1, -1)) + corrections) / self._scale
        F, g = np.eye(n, len(self._scale)) + slopes[..., :n, :], slopes[..., n, :]
        H = without_concavity(self._hessians[n]) / np.outer(self._scale, self._scale)
        return LocalModel(F, g, H, np.zeros((*steps.shape, n)))


@dataclass(frozen=True, eq=False)
class ControlProblem:
    """Local models along some trajectories, and π̄ = N(k + K x, diag(std²)). Arrays begin with (time, trajectory)."""

    models: LocalModel
    k: np.ndarray
    K: np.ndarray
    std: np.ndarray
    present: np.ndarray
    """Which steps there are, since an episode may end sooner than its trajectory."""
    discount: float

    def solve(self, eta: np.ndarray) -> Controller:
        """Run LQR on the cost c/η − log π̄, with an η for each trajectory. p's precision is the result's `Q_uu`."""
        models, identity = self.models, np.eye(len(self.std))
        # But for a constant, −log π̄ is ½ |A z − k / std|².
        A = np.concatenate([-self.K, np.tile(identity, (*self.present.shape, 1, 1))], -1) / self.std[:, None]
        g = models.g / eta[:, None] - times(A.mT, self.k / self.std)
        H = models.H / eta[:, None, None] + A.mT @ A
        count, n = models.drift.shape[1:]
        value, steps = CostToGo(np.zeros((count, n)), np.zeros((count, n, n))), []
        for t in reversed(range(len(self.present))):
            controller, value = riccati_step(LocalModel(models.F[t], g[t], H[t], models.drift[t]), value)
            steps.append((controller.k, controller.K, controller.Q_uu))
            weights = self.discount * self.present[t, :, None]
            value = CostToGo(weights * value.V_x, weights[..., None] * value.V_xx)
        return Controller(*map(np.array, zip(*steps[::-1], strict=True)))

    def kl_divergence(self, controllers: Controller) -> np.ndarray:
        """KL(p ‖ π̄) at each step's own state."""
        covariance = np.linalg.inv(controllers.Q_uu) / np.outer(self.std, self.std)
        shift = (controllers.k - self.k) / self.std
        spread = np.linalg.trace(covariance) - len(self.std) - np.linalg.slogdet(covariance).logabsdet
        return (spread + (shift**2).sum(-1)) / 2

    @np.errstate(over="ignore", invalid="ignore")
    def solve_within(self, kl_step: float, counted: np.ndarray) -> tuple[Controller, np.ndarray]:
        """Find controllers whose mean KL over the `counted` steps is at most ε, by bisection on log η.

        Also return which trajectories have one. Those whose fitted dynamics explode do not.
        """

        def is_within(controllers: Controller) -> np.ndarray:
            return np.average(self.kl_divergence(controllers), 0, counted) <= kl_step

        low, high = (np.full(counted.shape[1], end) for end in _LOG_ETA_RANGE)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            within = is_within(self.solve(np.exp(middle)))
            low, high = np.where(within, low, middle), np.where(within, middle, high)
        # A trajectory with little left to gain would spend its whole step on the errors of its model.
        controllers = self.solve(np.exp(np.maximum(high, np.median(high))))
        return controllers, is_within(controllers)


class GPS(OffPolicyLearner):
    Options = GPSOptions
    options: GPSOptions
    transient = ("_heads",)  # The network holds them.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._heads = [head for head in self.network.heads.values() if isinstance(head, GaussianHead)]
        self.std = np.full(self.network.layers[-1].out_features, self.options.noise)
        if self.network.encoder.texts:
            raise IrlkitError(
                "gps fits linear models of the observations, so they cannot hold text. Use sac."
            )
        if (numbers := sum(self.network.encoder.input_sizes) + len(self.std)) > _MOST_NUMBERS:
            raise IrlkitError(
                f"gps fits models over at most {_MOST_NUMBERS} numbers of an observation and an action, and here "
                f"there are {numbers:,}. Use sac."
            )
        self.optimizer = torch.optim.Adam(self.network.to(self.device).parameters(), fused=True)
        self.follow_schedule(self.optimizer)
        self._set_noise(self.std)

    @torch.no_grad()
    def act(self, obs: Leaves, starts: np.ndarray) -> tuple[Leaves, Leaves]:
        means = self._clipped(self._means(self.inputs(obs)))
        samples = means + self.tensor(self.std * self.rng.standard_normal(means.shape))
        return self.network.actions(self.network.split_actions(samples), as_tensors(obs, self.device)), {}

    def _train(self, updates: int, reward: Reward | None) -> Metrics:
        options, buffer = self.options, self.buffer
        rows = buffer.step_rows()
        batch = buffer.batch(rows)
        states, next_states = self.inputs(batch.obs), self.inputs(batch.next_obs)
        targets = self.network.targets(
            *(as_tensors(each, self.device) for each in (batch.actions, batch.obs))
        )
        actions = _array(torch.cat([*targets.values()], 1))
        costs = -buffer.rewards(rows, reward, self.discount) / self._scale_of(reward)
        regression, metrics = LocalRegression(_array(states), actions, _array(next_states), costs), {}
        for _ in range(updates):
            # Stepping back gives the first steps of episodes their share.
            first, _ = buffer.earlier(buffer.sample_rows(options.batch_size, self.rng), options.n_step // 4)
            window, present = buffer.windows(first, options.n_step)
            steps = rows.searchsorted(window)
            means, K = self._linearised(states[steps])
            problem = ControlProblem(
                regression.models(steps), means - actions[steps], K, self.std, present, self.discount
            )
            # Only the first half of a trajectory gives targets, since the second does not look far enough ahead.
            is_target = present & (np.arange(options.n_step) < options.n_step / 2)[:, None]
            controllers, is_solved = problem.solve_within(options.kl_step, is_target)
            is_target &= is_solved
            if is_target.any():
                guided, precisions = (actions[steps] + controllers.k)[is_target], controllers.Q_uu[is_target]
                metrics["loss"] = self._project(states[steps[is_target]], guided, precisions)
                metrics["kl"] = float(problem.kl_divergence(controllers)[is_target].mean())
                self._set_noise(np.maximum(precisions.mean(0).diagonal() ** -0.5, options.final_noise))
        return metrics | {"noise": float(self.std.mean())}

    def _project(self, states: Tensor, guided: np.ndarray, precisions: np.ndarray) -> float:
        """Minimise Σ (μ(x) − u)ᵀ precision (μ(x) − u) over the network, for the controllers' actions u."""
        targets = self._clipped(self.tensor(guided))
        weights = self.tensor(precisions / np.linalg.trace(precisions).mean())
        for _ in range(_PROJECTION_UPDATES):
            errors = self._means(states) - targets
            loss = (errors[:, None] @ weights @ errors[..., None]).mean()
            minimize(self.optimizer, loss)
        return loss.item()

    def _linearised(self, states: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The network's action in each state, and its Jacobian."""
        states = states.detach().requires_grad_()
        means = self._clipped(self._means(states.flatten(0, 1))).unflatten(0, states.shape[:2])
        jacobian = [torch.autograd.grad(each.sum(), states, retain_graph=True)[0] for each in means.unbind(2)]
        return _array(means), _array(torch.stack(jacobian, 2))

    def _means(self, inputs: Tensor) -> Tensor:
        return self.network.body(self.network.encoder.extract(inputs))

    def _clipped(self, actions: Tensor) -> Tensor:
        low, high = torch.cat([head.targets(torch.stack([head.low, head.high])) for head in self._heads], 1)
        return actions.clamp(low, high)

    def _set_noise(self, std: np.ndarray) -> None:
        """Set the noise with which it explores, and with which the saved policy samples."""
        self.std = std
        log_stds = self.tensor(np.log(std)).split([head.size for head in self._heads])
        for head, log_std in zip(self._heads, log_stds, strict=True):
            head.log_std.data.copy_(log_std)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()
