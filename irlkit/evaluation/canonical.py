"""EPIC and STARC. Each maps a reward to a vector that potential shaping leaves alone, and compares directions."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from gymnasium.spaces import Space
from scipy.linalg import solve

from irlkit.data.batch import Batch
from irlkit.data.demos import Demos
from irlkit.data.spaces import Leaves, row_count, scalar_count, take
from irlkit.errors import IrlkitError
from irlkit.evaluation.candidates import RewardLike, as_reward, is_true
from irlkit.models.encoder import Encoder, as_tensors
from irlkit.models.networks import seeded
from irlkit.models.reward import Reward, relabel
from irlkit.runs.run import Run
from irlkit.tabular.fitted_model import FittedModel
from irlkit.tabular.planning import action_rewards
from irlkit.tabular.resolvent import Resolvent
from irlkit.tabular.reward import Edges, actions_for, obs_for, own_table

Metric = Literal["epic", "starc"]
METRICS: tuple[Metric, ...] = ("epic", "starc")

_ROUNDING, _BELLMAN_WEIGHT = 1e-10, 0.03
_MAX_STEPS, _MAX_NUMBERS = 6000, 2**23
_NEXT_STATES, _DRAWS, _RESAMPLES, _BASIS_SIZE = 32, 16, 200, 256


@dataclass(frozen=True, eq=False)
class Canonical:
    vector: np.ndarray
    weights: np.ndarray
    magnitude: float
    """The largest value that went into the vector, against which rounding is judged."""
    as_observed: "Canonical | None" = None
    """Of a sampled reward: the form that it takes if, like an environment's, it is known on real transitions only."""

    def distance(self, other: "Canonical", weights: np.ndarray | None = None) -> float:
        """½ ‖x̂ − ŷ‖, which is √((1 − ρ) / 2) for the correlation ρ. NaN if either reward is constant."""
        weights = self.weights if weights is None else weights
        x, y = (np.sqrt(weights / weights.sum()) * each.vector for each in (self, other))
        x_norm, y_norm = np.linalg.norm(x), np.linalg.norm(y)
        if x_norm <= _ROUNDING * self.magnitude or y_norm <= _ROUNDING * other.magnitude:
            return math.nan
        distance = min(float(np.linalg.norm(x / x_norm - y / y_norm)) / 2, 1.0)
        if (self.as_observed is None) == (other.as_observed is None):
            return distance
        # The environment's reward is unknown on impossible transitions, so no difference may be put down to those.
        like_for_like = (self.as_observed or self).distance(other.as_observed or other, weights)
        return like_for_like if abs(like_for_like**2 - 0.5) > abs(distance**2 - 0.5) else distance


def deshape(
    rewards: np.ndarray, m: np.ndarray, next_m: np.ndarray, discounts: np.ndarray, weights: np.ndarray
) -> Canonical:
    """EPIC's C(R) = R(s, a, s′) + γ M(s′) − M(s) − c, where M(s) = E R(s, A, S′), and γ is 0 at a termination.

    M leaves the shaping by a constant potential, which is projected out. Where nothing ends, that is Pearson's
    centring. Elsewhere it keeps a bonus for each step, which does change what is best.
    """
    shaped, level = rewards + discounts * next_m - m, discounts - 1
    vector = shaped - level * ((weights * level) @ shaped) / ((weights * level) @ level)
    return Canonical(vector, weights, float(np.abs(rewards).max()))


class ExactDistance:
    """Canonical rewards in a model. Every available action of every non-terminal state in `states` counts alike."""

    def __init__(self, model: FittedModel, discount: float, states: np.ndarray | bool = True) -> None:
        self._model, self._mdp, self._discount = model, model.mdp, discount
        self._edges = Edges.of(model.mdp)
        if not len(self._edges.state):
            raise IrlkitError("Every state of the model is terminal, so rewards have nothing to differ on.")
        self._weights = (~model.mdp.is_terminal & states)[:, None] * model.mdp.uniform_policy
        self._resolvent = Resolvent(model.mdp, model.mdp.uniform_policy, discount)

    def canonical(self, source: RewardLike, metrics: tuple[Metric, ...]) -> dict[Metric, Canonical]:
        mdp, index, edges = self._mdp, self._model.index, self._edges
        reward = None
        if isinstance(source, Run) or callable(source):
            reward = as_reward(source, index.observation_space, index.action_space, self._model)
            source = own_table(reward, mdp)  # type: ignore[assignment]
        if reward and source is None:
            rewards = edges.rewards(reward, index, self._discount)
            m = self._mean_rewards(reward) if "epic" in metrics else None
        else:
            rewards, m = self._from_array(np.asarray(source, float))
        forms: dict[Metric, Canonical] = {}
        if m is not None:
            weights = self._weights[edges.state, edges.action] * edges.probability
            discounts = self._discount * ~edges.ends
            forms["epic"] = deshape(rewards, m[edges.state], m[edges.next_state], discounts, weights)
        # STARC's vector is the advantage of the uniform policy.
        expected = edges.expected(rewards)
        values = self._resolvent.values((mdp.uniform_policy * expected).sum(1))
        advantages = expected + self._discount * mdp.expected_next(values) - values[:, None]
        magnitude = float(max(np.abs(rewards).max(), np.abs(values).max()))
        return forms | {"starc": Canonical(advantages.ravel(), self._weights.ravel(), magnitude)}

    def interval(self, one: Canonical, other: Canonical) -> tuple[float, float]:
        return (one.distance(other),) * 2

    def _from_array(self, array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each edge's reward, a terminal state's included, and M(s)."""
        mdp, edges = self._mdp, self._edges
        if array.shape == (mdp.n_states, mdp.n_actions, mdp.n_states):
            if not np.isfinite(array).all():
                raise IrlkitError("The reward holds a value that is not a finite number.")
            rewards, table = array[edges.state, edges.action, edges.next_state], array.mean(2)
            terminal_rewards = np.einsum("sas->s", array) / mdp.n_actions
        else:
            table = np.where(mdp.available, action_rewards(mdp, array), 0)
            rewards, terminal_rewards = table[edges.state, edges.action], table[:, 0]
        rewards = rewards + self._discount * edges.ends * terminal_rewards[edges.next_state]
        return rewards, (mdp.uniform_policy * table).sum(1)

    def _mean_rewards(self, reward: Reward) -> np.ndarray:
        """Return M(s). Shaping cancels exactly whichever next states are taken, so a few will do."""
        mdp, index = self._mdp, self._model.index
        state, action = np.nonzero(mdp.available & ~mdp.is_terminal[:, None])
        obs, actions = obs_for(reward, index, state), actions_for(reward, index, state, action)
        next_states = np.linspace(0, index.n_states - 1, _NEXT_STATES if "s'" in reward.reads else 1)
        rewards = [
            reward.evaluate(obs, actions, obs_for(reward, index, np.full(len(state), each)))
            for each in np.unique(next_states.astype(int))
        ]
        return np.bincount(state, mdp.uniform_policy[state, action] * np.mean(rewards, 0), mdp.n_states)


def mean_rewards(reward: Reward, obs: Leaves, draws: Batch) -> np.ndarray:
    """Return M(s) = E R(s, A, S′), over the actions and next observations of `draws`."""
    rows = (np.full(row_count(obs), row) for row in range(1 if reward.reads == "s" else len(draws)))
    return np.mean([reward.evaluate(obs, take(draws.actions, i), take(draws.next_obs, i)) for i in rows], 0)


class FourierBasis:
    """Random Fourier features. A smooth function of the inputs is nearly a weighted sum of them."""

    def __init__(self, spaces: list[Space], samples: list[Leaves], rng: np.random.Generator) -> None:
        with seeded(0):
            self._encoders = [Encoder(space) for space in spaces]
        for encoder, sample in zip(self._encoders, samples, strict=True):
            encoder.adapt_untrained(as_tensors(sample))
        points = self._encode(samples)
        count, spread = min(_BASIS_SIZE, len(points) // 4), np.sqrt(points.var(0).sum()) or 1
        self._frequencies = rng.standard_normal((points.shape[1], count)) * 1.5 / spread
        self._phases = rng.uniform(0, 2 * np.pi, count)

    def __call__(self, *batches: Leaves) -> np.ndarray:
        waves = np.cos(self._encode(list(batches)) @ self._frequencies + self._phases)
        return np.column_stack([waves, np.ones(len(waves))])

    @torch.no_grad()
    def _encode(self, batches: list[Leaves]) -> np.ndarray:
        parts = [encoder(as_tensors(batch)) for encoder, batch in zip(self._encoders, batches, strict=True)]
        return torch.cat(parts, 1).double().numpy()


def _ridge_solver(inputs: np.ndarray, instruments: np.ndarray) -> np.ndarray:
    """Return the matrix that takes targets to ridge-regression weights. The last input is not penalised."""
    ridge = np.diag([1e-6 * len(inputs)] * (inputs.shape[1] - 1) + [0])
    return solve(instruments.T @ inputs + ridge, instruments.T)


class SampledDistance:
    """Canonical rewards on a sample of episodes, with intervals from resampling the episodes."""

    def __init__(self, episodes: Demos, discount: float, seed: int) -> None:
        self._schema, self._discount, self._rng = episodes.schema, discount, np.random.default_rng(seed)
        steps = episodes.transitions().with_known_outcome()
        if len(steps) < 8:
            raise IrlkitError(f"{len(steps)} steps are too few to compare rewards on.")
        count = min(len(steps), _MAX_STEPS, max(64, _MAX_NUMBERS // scalar_count(episodes.observation_space)))
        steps = steps[np.sort(self._rng.choice(len(steps), count, replace=False))]
        self._batch, self._draws = steps.batch(), steps.sample(_DRAWS, self._rng)
        self._discounts = discount * ~self._batch.terminated
        _, episode = np.unique(steps.episode, return_inverse=True)
        self._cluster = episode if episode.max() >= 4 else np.arange(count) * 8 // count

    def canonical(self, source: RewardLike, metrics: tuple[Metric, ...]) -> dict[Metric, Canonical]:
        batch, schema = self._batch, self._schema
        if is_true(source):
            if not np.isfinite(batch.rewards).all():
                raise IrlkitError("The true reward is not known on these episodes. Give `env`.")
            rewards = batch.rewards.astype(float)
            return self._forms(rewards, *self._regressed_means(rewards), metrics)
        reward = as_reward(source, schema.observation_space, schema.action_space, None)
        if "a" in reward.reads and not schema.has_actions:
            raise IrlkitError("The reward reads actions, and these demonstrations have none. Give `env`.")
        rewards = relabel(batch, reward, self._discount)
        m, next_m = (mean_rewards(reward, obs, self._draws) for obs in (batch.obs, batch.next_obs))
        forms = self._forms(rewards, m, next_m, metrics)
        if not (schema.has_actions and np.isfinite(batch.rewards).all()):
            return forms
        observed = self._forms(rewards, *self._regressed_means(rewards), metrics)
        return {metric: replace(form, as_observed=observed[metric]) for metric, form in forms.items()}

    def _forms(
        self, rewards: np.ndarray, m: np.ndarray, next_m: np.ndarray, metrics: tuple[Metric, ...]
    ) -> dict[Metric, Canonical]:
        epic = deshape(rewards, m, next_m, self._discounts, np.ones(len(rewards)))
        return {
            metric: epic if metric == "epic" else replace(epic, vector=self._advantages(epic.vector))
            for metric in metrics
        }

    def interval(self, one: Canonical, other: Canonical) -> tuple[float, float]:
        """Return the 95% interval of the distance, by the percentile bootstrap."""
        clusters = self._cluster.max() + 1
        counts = np.random.default_rng(0).multinomial(clusters, np.full(clusters, 1 / clusters), _RESAMPLES)
        distances = np.array([one.distance(other, 1.0 * each[self._cluster]) for each in counts])
        if np.isnan(distances).all():
            return np.nan, np.nan
        low, high = np.nanpercentile(distances, [2.5, 97.5])
        return float(low), float(high)

    def _regressed_means(self, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return M(s) and M(s′) by regression on (s, a), for a reward that is known only on real transitions."""
        if np.ptp(rewards) == 0:
            return rewards, rewards
        weights = self._pair_regression[2] @ rewards
        return self._mean_features[0] @ weights, self._mean_features[1] @ weights

    def _advantages(self, rewards: np.ndarray) -> np.ndarray:
        """Return the sampled behaviour's advantages. V is by LSTD, and the mean over outcomes by regression."""
        differences, lstd = self._lstd
        _, features, solver = self._pair_regression
        td_errors = rewards - differences @ (lstd @ rewards)
        return features @ (solver @ td_errors)

    @cached_property
    def _lstd(self) -> tuple[np.ndarray, np.ndarray]:
        """Return φ(s) − γ φ(s′), and the matrix that takes rewards to the weights of V.

        The weights minimise the projected Bellman error, as LSTD does, plus a little of the whole Bellman error.
        Without that, cut-off episodes can make the system nearly singular, and one direction swamps every reward.
        """
        basis = FourierBasis([self._schema.observation_space], [self._batch.obs], self._rng)
        features = basis(self._batch.obs)
        differences = features - self._discounts[:, None] * basis(self._batch.next_obs)
        projected = features @ (_ridge_solver(features, features) @ differences)
        return differences, _ridge_solver(differences, instruments=projected + _BELLMAN_WEIGHT * differences)

    @cached_property
    def _pair_regression(self) -> tuple[FourierBasis, np.ndarray, np.ndarray]:
        schema, samples = self._schema, [self._batch.obs, self._batch.actions]
        if not schema.has_actions:
            raise IrlkitError("This needs actions, and these demonstrations have none. Give `env`.")
        basis = FourierBasis(
            [schema.observation_space, schema.action_space], samples, np.random.default_rng(0)
        )
        features = basis(*samples)
        return basis, features, _ridge_solver(features, features)

    @cached_property
    def _mean_features(self) -> list[np.ndarray]:
        """E φ(s, A) at each observation, and at each next observation."""
        basis, batch = self._pair_regression[0], self._batch
        actions = [take(self._draws.actions, np.full(len(batch), row)) for row in range(_DRAWS)]
        return [sum(basis(obs, each) for each in actions) / _DRAWS for obs in (batch.obs, batch.next_obs)]  # type: ignore[misc]
