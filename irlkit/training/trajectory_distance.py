"""How far some episodes are from the demonstrations, judged with no reward."""

import math

import numpy as np
import torch
from torch import Tensor

from irlkit.data.demos import Demos
from irlkit.data.spaces import Leaves, clipped
from irlkit.data.transitions import Transitions
from irlkit.models.encoder import Encoder, Tensors, as_tensors, has_images, sample_of
from irlkit.models.networks import seeded
from irlkit.models.neural_reward import novelty, spacing_of

_MOST_POINTS = 2000


def energy_distance(x: Tensor, y: Tensor) -> float:
    """2 E‖X − Y‖ − E‖X − X′‖ − E‖Y − Y′‖ as a share of its first term: 0 for equal samples, and 1 at most."""
    between = 2 * torch.cdist(x, y).mean()
    within = torch.cdist(x, x).mean() + torch.cdist(y, y).mean()
    return max(0.0, float(1 - within / between)) if between > 0 else 0.0


def time_alive(demos: Demos, horizon: int) -> float:
    """The mean number of steps before a termination. An episode that was cut off counts as the whole horizon."""
    table = demos.table[~demos.table["partial"]] if not demos.table["partial"].all() else demos.table
    return float(np.where(table["terminated"], table["length"], horizon).clip(max=horizon).mean())


class TrajectoryDistance:
    """The sum of three terms: for where the episodes go, how long they last, and where they end."""

    def __init__(self, expert: Transitions, horizon: int, with_actions: bool = False) -> None:
        """`with_actions` makes the first term compare pairs of an observation and an action."""
        self._horizon = horizon
        self._expert_time_alive = time_alive(expert.demos, horizon)
        self._has_images = has_images(expert.demos.observation_space)
        with seeded(0):  # Images are compared by the features of untrained convolutions.
            self._encoder = Encoder(expert.demos.observation_space)
        sample = sample_of(expert, np.random.default_rng(0))
        self._encoder.adapt_untrained(as_tensors(sample.obs))
        self._action_encoder = Encoder(expert.demos.action_space) if with_actions else None
        if self._action_encoder:
            self._action_encoder.adapt(_actions_of(sample))
        self._expert_visits = self._visits(expert)
        self._spacing = spacing_of(self._expert_visits[:, : self._encoder.size])
        self._expert_endings = self._endings(expert.demos)  # Subsampling spares endings.

    def distance(self, episodes: Demos) -> float:
        return sum(self.terms(episodes))

    def terms(self, episodes: Demos) -> tuple[float, float, float]:
        alive, expert_alive = time_alive(episodes, self._horizon), self._expert_time_alive
        return (
            math.sqrt(energy_distance(self._visits(episodes.transitions()), self._expert_visits)),
            2 * abs(alive - expert_alive) / max(alive, expert_alive),
            self._novelty_of_endings(episodes),
        )

    def _novelty_of_endings(self, episodes: Demos) -> float:
        """Tells a crash from a landing, by the observations on either side of each terminating step."""
        endings = self._endings(episodes)
        if not (endings and self._expert_endings):
            return 0.0
        before, after = (
            novelty(*pair, self._spacing) for pair in zip(endings, self._expert_endings, strict=True)
        )
        return float(before.maximum(after).mean()) * float(episodes.table["terminated"].mean())

    def _endings(self, demos: Demos) -> tuple[Tensor, Tensor] | None:
        steps = demos.transitions()
        last = self._thinned(steps[steps.terminated])
        return (self._points(last.obs), self._points(last.next_obs)) if last else None

    def _visits(self, steps: Transitions) -> Tensor:
        steps = self._thinned(steps)
        points = self._points(steps.obs)
        return (
            torch.cat([points, self._action_encoder(_actions_of(steps))], 1)
            if self._action_encoder
            else points
        )

    @torch.no_grad()
    def _points(self, obs: Leaves) -> Tensor:
        return self._encoder(as_tensors(obs))

    def _thinned(self, steps: Transitions) -> Transitions:
        """Few enough of the steps, taken at random, since a fixed stride could beat with a gait."""
        most = _MOST_POINTS // 4 if self._has_images else _MOST_POINTS
        if len(steps) <= most:
            return steps
        return steps[np.sort(np.random.default_rng(0).choice(len(steps), most, replace=False))]


def _actions_of(steps: Transitions) -> Tensors:
    return as_tensors(clipped(steps.demos.action_space, steps.expert_acts))
