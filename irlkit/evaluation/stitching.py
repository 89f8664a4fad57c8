"""A policy's episodes, stitched together from logged steps (after Fonteneau et al., 2013).

    (s′ − s, r) = (s′ⱼ − sⱼ, rⱼ) + f(s, a) − f(sⱼ, aⱼ)        j is the logged step that is nearest to (s, a)

So chance, endings and discrete values come from the log itself, and the network f only bridges the small distance to
it. Its errors have other causes than those of fitted Q evaluation, which makes it a check on that.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional

from irlkit.data.spaces import Leaves, leaves, row_count, take
from irlkit.data.transitions import Transitions
from irlkit.models.networks import mlp
from irlkit.models.policy import Policy
from irlkit.training.adam import Adam

_UPDATES, _BATCH_SIZE, _LEARNING_RATE = 1500, 256, 1e-2
_STITCHED_STEPS, _MOST_EPISODES = 40_000, 4000
_HELD_OUT_SHARE, _PROBES = 0.2, 2000
_SEARCHED_AXES, _CATEGORY_AXES, _APART = 12, 4, 1e4
_EXACT = 0.03
"""f is nearly exact if its mean error in each column is below this share of that column's deviation."""


@dataclass(frozen=True, eq=False)
class Log:
    """Logged steps whose outcome is known."""

    steps: Transitions
    rewards: np.ndarray
    rewards_after: np.ndarray
    """For a termination, the reward of each further step. Otherwise 0."""
    encode: Callable[[Leaves, Leaves], Tensor]
    """From observations and actions to one standardised vector (s, a) a row."""


class Stitched(NamedTuple):
    mean_return: float
    strayed: float
    """The share of the episodes that came to a state and action far from every logged one."""
    is_exact: bool
    """Whether f predicted the rewards and continuous observations of held-out episodes nearly exactly."""


class Stitcher:
    """Plays a policy in the log, by jumping at each step to the nearest logged state and action."""

    def __init__(self, log: Log, rng: np.random.Generator) -> None:
        self.log, self.rng, self.batch = log, rng, log.steps.batch()
        obs, next_obs, space = self.batch.obs, self.batch.next_obs, log.steps.demos.observation_space
        self.boxes = {path: leaf for path, leaf in leaves(space).items() if isinstance(leaf, Box)}
        self.is_whole = {path: (obs[path] % 1 == 0).all(0) for path in self.boxes}
        changes = [
            (next_obs[path].astype(float) - obs[path]).reshape(len(log.steps), -1) for path in self.boxes
        ]
        self.outcomes = np.column_stack([*changes, log.rewards])
        self.pairs = log.encode(obs, self.batch.actions)

        # A search tree needs few axes. Unlike categories lie far apart on theirs.
        pairs = self.pairs.numpy()
        self.is_category = ((pairs == 0) | (pairs == 1)).all(0)
        numbers = pairs[:, ~self.is_category].astype(float)
        self.axes = np.linalg.eigh(numbers.T @ numbers)[1][:, -_SEARCHED_AXES:]
        self.category_axes = _APART * rng.normal(size=(self.is_category.sum(), _CATEGORY_AXES))
        points, self.groups = np.unique(self._points(pairs).round(6), axis=0, return_inverse=True)
        self.tree = KDTree(points)
        self.reach = self._reach()

    def play(self, policy: Policy, weights: np.ndarray, horizon: int) -> Stitched:
        """Stitch episodes of up to `horizon` steps. The starts, and steps that are equally near, go by `weights`."""
        log, rng = self.log, self.rng
        predict, is_exact = self._fit(weights)
        order = np.argsort(self.groups, kind="stable")
        cumulative = weights[order].cumsum()
        bounds = np.append(0, np.bincount(self.groups, weights).cumsum())
        count, probabilities = (
            min(_STITCHED_STEPS // horizon, _MOST_EPISODES),
            weights * (log.steps.time == 0),
        )
        obs = take(self.batch.obs, rng.choice(len(weights), count, p=probabilities / probabilities.sum()))
        total, running, strayed = 0.0, np.arange(count), np.zeros(count, bool)
        for steps_left in reversed(range(horizon)):
            pairs = log.encode(obs, policy.decide(obs, None, np.ones(row_count(obs), bool), True)[0])
            groups = self.tree.query(self._points(pairs.numpy()), eps=1)[1]
            rows = order[cumulative[:-1].searchsorted(rng.uniform(bounds[groups], bounds[groups + 1]))]
            strayed[running] |= self._distances(pairs, rows) > self.reach
            outcomes = self.outcomes[rows] + predict(pairs) - predict(self.pairs[rows])
            total += outcomes[:, -1].sum() + steps_left * log.rewards_after[rows].sum()
            goes_on = ~self.batch.terminated[rows]
            obs, running = take(self._next_obs(obs, rows, outcomes), goes_on), running[goes_on]
            if not running.size:
                break
        return Stitched(float(total / count), float(strayed.mean()), is_exact)

    def _next_obs(self, obs: Leaves, rows: np.ndarray, outcomes: np.ndarray) -> Leaves:
        next_obs, first = take(self.batch.next_obs, rows), 0
        for path, box in self.boxes.items():
            moved = obs[path] + outcomes[:, first : first + box.low.size].reshape(obs[path].shape)
            moved = np.where(self.is_whole[path], moved.round(), moved)
            next_obs[path] = moved.clip(box.low, box.high).astype(obs[path].dtype)
            first += box.low.size
        return next_obs

    def _fit(self, weights: np.ndarray) -> tuple[Callable[[Tensor], np.ndarray], bool]:
        """Return f, up to a constant, and whether it is nearly exact."""
        if self.is_category.all():
            return lambda pairs: np.zeros(1), True
        is_known = np.ones(self.outcomes.shape, bool)
        is_known[:, :-1] = self.log.steps.has_next[:, None]
        scale = self.outcomes.std(0)
        standardised = (self.outcomes - self.outcomes.mean(0)) / np.where(scale > 0, scale, 1)
        targets, counts = torch.tensor(standardised).float(), torch.tensor(is_known & (scale > 0))
        is_held_out = self._some_episodes()
        probabilities = weights * ~is_held_out
        draws = self.rng.choice(len(weights), (_UPDATES, _BATCH_SIZE), p=probabilities / probabilities.sum())
        network = mlp(self.pairs.shape[1], (64, 64), len(scale), "silu")
        optimizer = Adam(network, 0.0)
        for update, rows in enumerate(torch.from_numpy(draws)):
            losses = functional.smooth_l1_loss(
                network(self.pairs[rows]), targets[rows], reduction="none", beta=0.1
            )
            optimizer.minimize((losses * counts[rows]).mean(), _LEARNING_RATE * (1 - update / _UPDATES))
        network.requires_grad_(False)
        tested = is_held_out & ~self.batch.terminated
        errors = ((network(self.pairs[tested]) - targets[tested]) * counts[tested]).abs().mean(0)
        return lambda pairs: scale * network(pairs).numpy(), bool((errors < _EXACT).all())

    def _reach(self) -> float:
        """Twice as far as nearly all logged steps lie from those of other episodes, and one deviation at least."""
        is_probed = self._some_episodes()
        probes, others = self.rng.permutation(np.flatnonzero(is_probed))[:_PROBES], np.flatnonzero(~is_probed)
        others = others[np.unique(self.groups[others], return_index=True)[1]]
        nearest = KDTree(self.tree.data[self.groups[others]]).query(
            self.tree.data[self.groups[probes]], eps=1
        )[1]
        distances = self._distances(self.pairs[probes], others[nearest])
        return max(1.0, 2 * float(np.quantile(np.nan_to_num(distances, posinf=0), 0.99)))

    def _some_episodes(self) -> np.ndarray:
        episodes = self.rng.permutation(np.unique(self.log.steps.episode))
        return np.isin(self.log.steps.episode, episodes[: round(_HELD_OUT_SHARE * len(episodes))])

    def _points(self, pairs: np.ndarray) -> np.ndarray:
        return np.hstack(
            [pairs[:, ~self.is_category] @ self.axes, pairs[:, self.is_category] @ self.category_axes]
        )

    def _distances(self, pairs: Tensor, rows: np.ndarray) -> np.ndarray:
        """From each (s, a) to a logged one. It is infinite if a category differs."""
        gaps = (pairs - self.pairs[rows]).numpy()
        return np.where(gaps[:, self.is_category].any(1), np.inf, np.linalg.norm(gaps, axis=1))
