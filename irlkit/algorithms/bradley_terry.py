"""The Bradley–Terry model of comparisons, and its fit as an ensemble of networks or as a linear form.

    P(a ≻ b) = ε + (1 − 2ε) σ(Σₐ r − Σᵦ r)

ε is the chance of a mistaken answer. It bounds what one such answer can cost, so that it cannot distort the reward.
The difference of the two returns, Σₐ r − Σᵦ r, is called a's lead.
"""

import copy
import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize as scipy_minimize
from scipy.special import expit
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from irlkit.data.comparisons import Comparisons
from irlkit.data.demos import Demos
from irlkit.data.spaces import Leaves, row_count, take
from irlkit.errors import listing
from irlkit.models.encoder import training_mode
from irlkit.models.linear_reward import ObservationFeatures
from irlkit.models.networks import linear_layers, minimize, threads_for
from irlkit.models.preference_reward import (
    EnsembleReward,
    LinearPreferenceReward,
    PreferenceReward,
    RewardEnsemble,
)
from irlkit.models.reward import Reward
from irlkit.models.reward_forms import LinearForm
from irlkit.progress import Metrics
from irlkit.stateful import Stateful

_PAIRS_A_BATCH, _STEPS_A_BATCH = 64, 1024
_FEWEST_STEPS, _MOST_STEPS = 8, 64
"""Drawn from a segment. Too few would favour inputs that change slowly, whose mean a small sample gets right."""
_ENDING_SHARE = 0.25
_EPOCHS, _FEWEST_UPDATES, _MOST_UPDATES = 15, 300, 3000
_LEARNING_RATE, _GAIN = 3e-3, 5.0
_WEIGHT_DECAY, _INPUT_DECAY = 0.15, 0.5
_PRIOR_LEAD = 10.0
"""The usual size of a lead, in logits, under the prior of a linear reward."""


def preference_loss(leads: Tensor, preferred: Tensor, error_rate: float) -> Tensor:
    """The cross-entropy of each answer, given a's lead over b. `preferred` is 1 for a, 0 for b and a half for a tie."""

    def log_probability(leads: Tensor) -> Tensor:
        return torch.logaddexp(
            leads.new_tensor(error_rate).log(), math.log1p(-2 * error_rate) + logsigmoid(leads)
        )

    return -(preferred * log_probability(leads) + (1 - preferred) * log_probability(-leads))


class RewardModel(Stateful, ABC):
    """Keeps what it needs of the comparisons so far, and fits a reward to them."""

    def __init__(self, idle_actions: Leaves, error_rate: float) -> None:
        self.idle_actions, self.error_rate = idle_actions, error_rate
        self.preferred = np.zeros(0)

    @abstractmethod
    def add(self, demos: Demos, comparisons: Comparisons) -> None: ...

    @abstractmethod
    def fit(self) -> Metrics: ...

    @abstractmethod
    def reward(self, comparisons: Comparisons | None) -> PreferenceReward:
        """The present reward, which further fits leave unchanged."""

    def diagnostics(self) -> dict[str, Any]:
        return {"comparisons": len(self.preferred), "ties": int(np.sum(self.preferred == 0.5))}


class EnsembleModel(RewardModel):
    """Each member is fitted to its own bootstrap of the comparisons, so they differ where the answers leave room."""

    def __init__(
        self,
        ensemble: RewardEnsemble,
        idle_actions: Leaves,
        error_rate: float,
        updates: int | None,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(idle_actions, error_rate)
        self.ensemble, self.updates, self.rng = ensemble, updates, rng
        self.inputs = torch.zeros(0)
        self.first, self.lengths = np.zeros((0, 2), int), np.zeros((0, 2), int)
        """Where each segment lies among the inputs."""
        self.endings = np.zeros((0, 2), int)
        """For a segment that ends in a termination, where its final state lies, once for each action; else −1."""
        self.bootstrap = np.zeros((0, len(ensemble.members)))
        self.is_fitted = False

    def add(self, demos: Demos, comparisons: Comparisons) -> None:
        blocks, first = comparisons.steps_in(demos)
        batches = (steps.batch() for steps in blocks)
        inputs = [self.ensemble.inputs(batch.obs, batch.actions, batch.next_obs) for batch in batches]
        self.first = np.vstack([self.first, len(self.inputs) + first])
        self.inputs = torch.cat([self.inputs, *inputs])
        self._add_endings(demos, comparisons)
        self.lengths = np.vstack([self.lengths, comparisons.lengths])
        self.preferred = np.append(self.preferred, comparisons.preferred)
        weights = self.rng.exponential(size=(len(comparisons), len(self.ensemble.members)))
        self.bootstrap = np.vstack([self.bootstrap, weights])

    def fit(self) -> Metrics:
        # A ranking of n segments holds n log₂ n answers' worth, however many pairs are made of it.
        segments = len(np.unique(self.first))
        evidence = min(len(self.preferred), segments * math.log2(max(segments, 2)))
        updates = self.updates or int(
            np.clip(_EPOCHS * evidence / _PAIRS_A_BATCH, _FEWEST_UPDATES, _MOST_UPDATES)
        )
        updates = math.ceil(updates / 3) if self.is_fitted else updates
        with threads_for(heavy=bool(self.ensemble.user_network)), training_mode(self.ensemble):
            losses = [
                self._fit_member(member, weights, updates, evidence)
                for member, weights in zip(self.ensemble.members, self.bootstrap.T, strict=True)
            ]
        self.ensemble.standardise_outputs(self.inputs[:: 1 + len(self.inputs) // 20_000])
        self.is_fitted = True
        return {"reward_loss": float(np.mean(losses))}

    def reward(self, comparisons: Comparisons | None) -> EnsembleReward:
        compared = torch.stack(self.inputs.aminmax(dim=0))
        return EnsembleReward(copy.deepcopy(self.ensemble), compared, self.idle_actions, comparisons)

    def _add_endings(self, demos: Demos, comparisons: Comparisons) -> None:
        episodes, actions = comparisons.episodes, self.idle_actions
        is_last = comparisons.starts + comparisons.lengths == demos.lengths[episodes]
        terminates, count = is_last & demos.table["terminated"][episodes], row_count(actions)
        ended = np.unique(episodes[terminates])
        rows = len(self.inputs) + count * np.searchsorted(ended, episodes)
        self.endings = np.vstack([self.endings, np.where(terminates, rows, -1)])
        if ended.size:
            final_obs = demos.transitions()[np.repeat(demos.step_offsets[ended + 1] - 1, count)].next_obs
            each_action = take(actions, np.tile(np.arange(count), len(ended)))
            self.inputs = torch.cat([self.inputs, self.ensemble.inputs(final_obs, each_action, final_obs)])

    def _fit_member(self, member: nn.Module, weights: np.ndarray, updates: int, evidence: float) -> float:
        optimizer = torch.optim.Adam(member.parameters(), _LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 2 * (1 - step / updates)))
        layers, losses = linear_layers(member[-1]), []  # type: ignore[index]
        steps = int(np.clip(self.lengths.mean() / 3, _FEWEST_STEPS, _MOST_STEPS))
        batch_size = min(_PAIRS_A_BATCH, _STEPS_A_BATCH // steps)
        for pairs in self.rng.choice(len(weights), (updates, batch_size), p=weights / weights.sum()):
            inputs = self._sample_steps(pairs, steps)
            mean_a, mean_b = member(inputs.flatten(0, 2)).view(inputs.shape[:3]).mean(2).T
            preferred = torch.from_numpy(self.preferred[pairs]).float()
            loss = preference_loss(_GAIN * (mean_a - mean_b), preferred, self.error_rate).mean()
            minimize(optimizer, loss + _negative_log_prior(layers) / evidence)
            schedule.step()
            losses.append(loss.item())
        return float(np.mean(losses[-20:]))

    def _sample_steps(self, pairs: np.ndarray, steps: int) -> Tensor:
        """Draw (pairs, 2, steps, inputs): equally many steps from every segment, so that its length never shows.

        After a termination, a quarter are spent in the final state. That is how the worth of an ending is learned.
        """
        first, lengths, endings = (each[pairs, :, None] for each in (self.first, self.lengths, self.endings))
        strata = steps * np.where(endings < 0, 1, 1 - _ENDING_SHARE)
        draws = self.rng.random((len(pairs), 2, steps))
        shares = (np.arange(steps) + draws) / strata
        rows = np.where(shares < 1, first + shares * lengths, endings + draws * row_count(self.idle_actions))
        return self.inputs[rows.astype(int)]


def _negative_log_prior(layers: list[nn.Linear]) -> Tensor:
    """Weight decay, and a group lasso that shuts out the inputs which do not matter."""
    decay = sum(layer.weight.square().sum() for layer in layers)
    return _WEIGHT_DECAY * decay + _INPUT_DECAY * layers[0].weight.norm(dim=0).sum()


class LinearModel(RewardModel):
    """r = w · φ, so that the lead is w · (Σₐ φ − Σᵦ φ): a logistic regression on the differences, with no intercept."""

    def __init__(self, features: ObservationFeatures, idle_actions: Leaves, error_rate: float) -> None:
        super().__init__(idle_actions, error_rate)
        self.features = features
        self.differences = np.zeros((0, len(features.names)))
        self.episodes = np.zeros((0, 2), int)
        self.weights = np.zeros(len(features.names))
        """In the features' `units`."""

    def add(self, demos: Demos, comparisons: Comparisons) -> None:
        differences = comparisons.leads(demos, lambda batch: self.features(batch.obs, batch.actions))
        self.differences = np.vstack([self.differences, differences / self.features.units])
        self.episodes = np.vstack([self.episodes, self.episodes.max(initial=-1) + 1 + comparisons.episodes])
        self.preferred = np.append(self.preferred, comparisons.preferred)

    def fit(self) -> Metrics:
        self.weights = fit_linear(self.differences, self.preferred, self.error_rate)
        losses = _derivatives(self.differences @ self.weights, self.preferred, self.error_rate)[0]
        return {"reward_loss": float(losses.mean())}

    def reward(self, comparisons: Comparisons | None) -> LinearPreferenceReward:
        X, units = self.differences, self.features.units
        _, gradients, information = _derivatives(X @ self.weights, self.preferred, self.error_rate)
        scores, prior = gradients[:, None] * X, _l2(X) * np.eye(len(units))
        bread = np.linalg.inv(X.T @ (information[:, None] * X) + prior)
        sandwich = bread @ dyadic_covariance(scores, self.episodes) @ bread
        # Over few episodes the sandwich comes out too small, or even negative, so it is raised to the model's own.
        shortfall, axes = np.linalg.eigh(bread - sandwich)
        sandwich += axes * shortfall.clip(0) @ axes.T
        covariances = {
            "sandwich": sandwich,
            "hessian": bread,
            "opg": np.linalg.inv(scores.T @ scores + prior),
        }
        covariances = {kind: each / np.outer(units, units) for kind, each in covariances.items()}
        null_space, is_identified = self._null_space()
        errors = {
            kind: np.where(is_identified, np.sqrt(each.diagonal()), np.nan)
            for kind, each in covariances.items()
        }
        clusters = max(len(np.unique(self.episodes)), 2)
        form = LinearForm(
            self.features.names, self.weights / units, errors, clusters, covariances, null_space / units
        )
        return LinearPreferenceReward(self.features, form, self.idle_actions, comparisons)

    def diagnostics(self) -> dict[str, Any]:
        unidentified = np.array(self.features.names)[~self._null_space()[1]].tolist()
        leads, notes = self.differences @ self.weights, []
        if unidentified:
            notes.append(
                f"The comparisons cannot identify the weight of {listing(unidentified, 4)}: some change of them, such "
                "as adding a constant to every reward, changes no prediction. They have no standard errors."
            )
        if (leads * (self.preferred - 0.5) > 0).all():
            notes.append(
                "The reward explains every answer, so only the prior bounds the size of the weights. Read their ratios."
            )
        return super().diagnostics() | {"unidentified": unidentified, "notes": notes}

    def _null_space(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a row for each change of the weights that alters no lead, and which weights have no part in any."""
        values, vectors = np.linalg.eigh(self.differences.T @ self.differences)
        null_space = vectors[:, values <= 1e-12 * values.max()].T
        is_identified = (null_space**2).sum(0) < 1e-8
        return null_space * ~is_identified, is_identified


def fit_linear(differences: np.ndarray, preferred: np.ndarray, error_rate: float) -> np.ndarray:
    """Return the likeliest weights, under a prior that only matters where they would otherwise be infinite."""
    scale = math.sqrt(_l2(differences))
    X = differences / scale

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        losses, gradients, _ = _derivatives(X @ weights, preferred, error_rate)
        return losses.sum() + weights @ weights / 2, X.T @ gradients + weights

    def hessian(weights: np.ndarray) -> np.ndarray:
        information = _derivatives(X @ weights, preferred, error_rate)[2]
        return X.T @ (information[:, None] * X) + np.eye(len(weights))

    return (
        scipy_minimize(objective, np.zeros(X.shape[1]), jac=True, hess=hessian, method="trust-exact").x
        / scale
    )


def dyadic_covariance(scores: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """Return Σ sᵢ sⱼᵀ over all comparisons i and j that share an episode, since those may err together."""
    low, high = np.sort(episodes).T
    by_pair = pd.DataFrame(scores).groupby([low, high]).sum()
    low, high = (by_pair.index.get_level_values(level) for level in (0, 1))
    across = by_pair[low != high]
    by_episode = pd.concat([by_pair.droplevel(1), across.droplevel(0)]).groupby(level=0).sum().to_numpy()
    # Comparisons that share both their episodes were counted under each.
    return by_episode.T @ by_episode - across.to_numpy().T @ across.to_numpy()


def _l2(differences: np.ndarray) -> float:
    return float((differences**2).sum(1).mean()) / _PRIOR_LEAD**2 or 1.0


def _derivatives(leads: np.ndarray, preferred: np.ndarray, error_rate: float) -> tuple[np.ndarray, ...]:
    """Return each answer's loss, its gradient in the lead, and the Fisher information of the lead."""
    tensor = torch.tensor(leads, requires_grad=True)
    with torch.enable_grad():
        losses = preference_loss(tensor, torch.tensor(preferred), error_rate)
        (gradients,) = torch.autograd.grad(losses.sum(), tensor)
    sigmoid = expit(leads.clip(-30, 30))
    p = error_rate + (1 - 2 * error_rate) * sigmoid
    information = ((1 - 2 * error_rate) * sigmoid * (1 - sigmoid)) ** 2 / (p * (1 - p))
    return losses.detach().numpy(), gradients.numpy(), information


def disagreement(reward: PreferenceReward, demos: Demos, pairs: Comparisons) -> np.ndarray:
    """Return the variance of P(a ≻ b) among the reward's variants, with the leads on a common scale."""
    leads = pairs.leads(demos, lambda batch: reward.variants(batch.obs, batch.actions, batch.next_obs))
    return expit(3 * leads / (leads.std() or 1)).var(1)


def leads_by(reward: Reward, demos: Demos, pairs: Comparisons) -> np.ndarray:
    """Return each pair's lead: the return of a less that of b, at equal lengths."""
    return pairs.leads(demos, lambda batch: reward.evaluate(batch.obs, batch.actions, batch.next_obs))
