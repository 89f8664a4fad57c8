"""EPIC and STARC on a sample of episodes, with intervals from resampling those."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.linalg import solve

from irlkit.data.batch import Batch
from irlkit.data.demos import Demos
from irlkit.data.spaces import Leaves, row_count, scalar_count, take
from irlkit.errors import IrlkitError
from irlkit.evaluation.candidates import as_reward, is_true
from irlkit.evaluation.distances.geometry import Canonical, Metric, deshaped, distance_between
from irlkit.models.encoder import Encoder, as_tensors
from irlkit.models.networks import seeded
from irlkit.models.reward import Reward, relabel

_MOST_STEPS, _MOST_NUMBERS = 6000, 2**23
_DRAWS, _RESAMPLES, _BASIS = 16, 200, 256


def potential(reward: Reward, observations: Leaves, draws: Batch) -> np.ndarray:
    """M(s) = E R(s, A, S′), over the actions and next observations of `draws`."""
    count = row_count(observations)
    rows = (np.full(count, row) for row in range(1 if reward.reads == "s" else len(draws)))
    paid = [
        reward.evaluate(observations, take(draws.actions, each), take(draws.next_obs, each)) for each in rows
    ]
    return np.mean(paid, 0)


class Basis:
    """Random Fourier features: a smooth function of the inputs is nearly a weighted sum of them."""

    def __init__(self, spaces: list[Any], samples: list[Leaves], rng: np.random.Generator) -> None:
        with seeded(0):
            self._encoders = [Encoder(space) for space in spaces]
        for encoder, sample in zip(self._encoders, samples, strict=True):
            encoder.adapt_untrained(as_tensors(sample))
        points = self._encoded(samples)
        count = min(_BASIS, len(points) // 4)
        self._waves = (
            rng.standard_normal((points.shape[1], count)) * 1.5 / (np.sqrt(points.var(0).sum()) or 1)
        )
        self._phases = rng.uniform(0, 2 * np.pi, count)

    def __call__(self, *batches: Leaves) -> np.ndarray:
        waves = np.cos(self._encoded(list(batches)) @ self._waves + self._phases)
        return np.column_stack([waves, np.ones(len(waves))])

    @torch.no_grad()
    def _encoded(self, batches: list[Leaves]) -> np.ndarray:
        parts = [encoder(as_tensors(batch)) for encoder, batch in zip(self._encoders, batches, strict=True)]
        return torch.cat(parts, 1).double().numpy()


def _weights_for(
    inputs: np.ndarray, targets: np.ndarray, instruments: np.ndarray | None = None
) -> np.ndarray:
    """Ridge regression, with the last input free."""
    instruments = inputs if instruments is None else instruments
    ridge = np.diag([1e-6 * len(inputs)] * (inputs.shape[1] - 1) + [0])
    return solve(instruments.T @ inputs + ridge, instruments.T @ targets)


class Sampled:
    def __init__(self, episodes: Demos, discount: float, seed: int) -> None:
        self._schema, self._discount, self._rng = episodes.schema, discount, np.random.default_rng(seed)
        steps = episodes.transitions().with_known_outcome()
        if len(steps) < 8:
            raise IrlkitError(f"{len(steps)} steps are too few to compare rewards on.")
        count = min(
            len(steps), _MOST_STEPS, max(64, _MOST_NUMBERS // scalar_count(episodes.observation_space))
        )
        steps = steps[np.sort(self._rng.choice(len(steps), count, replace=False))]
        self._steps, self._draws = steps.batch(), steps[self._rng.integers(count, size=_DRAWS)].batch()
        _, episode = np.unique(steps.episode, return_inverse=True)
        self._unit = episode if episode.max() >= 4 else np.arange(count) * 8 // count

    def canonical(self, source: Any, metric: Metric) -> Canonical:
        steps, schema, discount = self._steps, self._schema, self._discount
        if is_true(source):
            paid, before, after = self._true_reward()
        else:
            reward = as_reward(source, schema.observation_space, schema.action_space, None)
            if "a" in reward.reads and not schema.has_actions:
                raise IrlkitError("The reward reads actions, and these demonstrations have none. Give `env`.")
            paid = relabel(steps, reward, discount)
            before, after = (potential(reward, each, self._draws) for each in (steps.obs, steps.next_obs))
        plain = deshaped(paid, before, after, steps.terminated, np.ones(len(paid)), discount)
        return plain if metric == "epic" else replace(plain, vector=self._advantages(plain.vector))

    def distance(self, one: Canonical, other: Canonical, metric: Metric) -> float:
        return distance_between(one, other, np.ones(len(self._unit)))

    def interval(self, one: Canonical, other: Canonical, metric: Metric) -> tuple[float, float]:
        """95%, by the percentile bootstrap."""
        units = self._unit.max() + 1
        counts = np.random.default_rng(0).multinomial(units, np.full(units, 1 / units), _RESAMPLES)
        distances = np.array([distance_between(one, other, 1.0 * each[self._unit]) for each in counts])
        if np.isnan(distances).all():
            return np.nan, np.nan
        low, high = np.nanpercentile(distances, [2.5, 97.5])
        return float(low), float(high)

    def _true_reward(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """An environment pays only for steps that happen, so M(s) comes from a regression on (s, a)."""
        steps, (basis, features) = self._steps, self._pair_basis
        if not np.isfinite(steps.rewards).all():
            raise IrlkitError("The true reward is not known on these episodes. Give `env`.")
        weights, paid = _weights_for(features, steps.rewards), steps.rewards.astype(float)
        if np.ptp(paid) == 0:
            return paid, paid, paid
        actions = [take(self._draws.actions, np.full(len(steps), row)) for row in range(_DRAWS)]
        before, after = (
            np.mean([basis(seen, each) @ weights for each in actions], 0)
            for seen in (steps.obs, steps.next_obs)
        )
        return paid, before, after

    def _advantages(self, rewards: np.ndarray) -> np.ndarray:
        """Those of the sampled behaviour. V is by least-squares TD, and the mean over outcomes by regression."""
        now, change = self._temporal_differences
        errors = rewards - change @ _weights_for(change, rewards, instruments=now)
        _, pairs = self._pair_basis
        return pairs @ _weights_for(pairs, errors)

    @cached_property
    def _temporal_differences(self) -> tuple[np.ndarray, np.ndarray]:
        steps = self._steps
        basis = Basis([self._schema.observation_space], [steps.obs], self._rng)
        now = basis(steps.obs)
        return now, now - self._discount * ~steps.terminated[:, None] * basis(steps.next_obs)

    @cached_property
    def _pair_basis(self) -> tuple[Basis, np.ndarray]:
        schema, samples = self._schema, [self._steps.obs, self._steps.actions]
        if not schema.has_actions:
            raise IrlkitError("This needs actions, and these demonstrations have none. Give `env`.")
        basis = Basis([schema.observation_space, schema.action_space], samples, self._rng)
        return basis, basis(*samples)
