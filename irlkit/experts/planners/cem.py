"""Model-predictive control by the cross-entropy method: sample plans, refit to the best, and take the first action.

As in Pinneri et al. (2020), the noise is smooth in time, the best plans are kept, and it acts on the best of all.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from pydantic import Field, PositiveInt
from scipy.ndimage import gaussian_filter1d

from irlkit.data.demos import Demos
from irlkit.data.episode import Episode
from irlkit.data.spaces import Leaves
from irlkit.errors import IrlkitError
from irlkit.experts.planners.copies import Copier
from irlkit.experts.planners.planner import Planner
from irlkit.models.reward import Reward
from irlkit.options import BaseOptions

_ELITE_SHARE = 0.15
_SIMULATED, _IMAGINED = 24, 200


class CemOptions(BaseOptions):
    horizon: PositiveInt = 25
    """Steps that it looks ahead."""
    samples: int | None = Field(default=None, ge=4)
    """Plans in each iteration. By default 24 in a simulator, and 200 in a network."""
    iterations: PositiveInt = 3
    """Of sampling and refitting, at each step."""
    discount: float = Field(default=0.99, gt=0, le=1)
    """What a reward is worth for each step that it lies ahead."""


class Cem(Planner):
    """A plan is numbers: for a continuous action −1 to 1 across its bounds, and for a discrete one a score for each."""

    Options = CemOptions

    def __init__(
        self, env: gym.Env, reward: Reward | None, options: CemOptions, dynamics: Demos | None = None
    ) -> None:
        super().__init__(env, reward)
        space = env.action_space
        if not (isinstance(space, Discrete) or (isinstance(space, Box) and space.is_bounded())):
            raise IrlkitError(f"cem needs one discrete action, or continuous ones with bounds, not {space}.")
        self._options, self._width = options, int(space.n) if isinstance(space, Discrete) else space.low.size
        self._samples = options.samples or (_SIMULATED if dynamics is None else _IMAGINED)
        self._model: Any
        if dynamics is None:
            self._model = Copier(env)
            self.rng = self._model.rng
        else:
            from irlkit.experts.planners.dynamics import LearnedDynamics

            self._model = LearnedDynamics(dynamics, needs_rewards=reward is None)

    def take_in(self, episode: Episode) -> None:
        if not isinstance(self._model, Copier):
            self._model.add(episode)

    def _plan(self, observation: Leaves, carried: Any) -> tuple[Any, Any]:
        options, shape = self._options, (self._options.horizon, self._width)
        elites = (
            np.zeros((1, *shape)) if carried is None else np.concatenate([carried[:, 1:], carried[:, -1:]], 1)
        )
        mean, spread = elites.mean(0), np.ones(shape)
        for _ in range(options.iterations * (3 if carried is None else 1)):
            # Some plans stray far and some hardly at all, so that it both explores and refines.
            reach = spread * np.geomspace(0.05, 1.5, self._samples - 2)[:, None, None]
            plans = np.concatenate([elites[:1], mean[None], mean + reach * self._noise(len(reach))]).clip(
                -1, 1
            )
            returns = self._model.play({"": self._actions(plans)}, observation, self.reward, options.discount)
            elites = plans[np.argsort(-returns, kind="stable")[: max(2, round(_ELITE_SHARE * len(plans)))]]
            mean, spread = elites.mean(0), (spread + elites.std(0)) / 2
        return self._actions(elites[:1, :1]), elites

    def _noise(self, count: int) -> np.ndarray:
        white = self.rng.standard_normal((count, self._options.horizon, self._width))
        smooth = gaussian_filter1d(white, max(self._options.horizon / 10, 0.5), axis=1)
        return smooth / smooth.std() + 0.2 * white

    def _actions(self, plans: np.ndarray) -> np.ndarray:
        space: Any = self.action_space
        if isinstance(space, Discrete):
            return space.start + plans.argmax(2)
        actions = space.low + (plans.reshape(*plans.shape[:2], *space.shape) + 1) / 2 * (
            space.high - space.low
        )
        return (actions if space.dtype.kind == "f" else actions.round()).astype(space.dtype)
