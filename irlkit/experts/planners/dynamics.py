"""A network that stands in for a simulator: from (s, a) it predicts s′ − s, the reward, and whether it ends."""

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor
from torch.nn import functional

from irlkit.data.batch import Batch
from irlkit.data.demos import Demos
from irlkit.data.episode import Episode
from irlkit.data.spaces import Leaves
from irlkit.errors import IrlkitError
from irlkit.models.encoder import Encoder, as_tensors, has_images
from irlkit.models.networks import mlp, seeded, spread, threads_for
from irlkit.models.reward import Reward, relabel

_HIDDEN, _BATCH_SIZE, _LEARNING_RATE = (64, 64), 256, 5e-3
_FIRST_UPDATES, _LATER_UPDATES = 3000, 1000
_GROWTH = 0.05
"""The network is fitted again once the data have grown by this share."""


class LearnedDynamics:
    def __init__(self, demos: Demos, needs_rewards: bool) -> None:
        space = demos.observation_space
        if not isinstance(space, Box) or has_images(space) or not demos.has_actions:
            raise IrlkitError(
                f"Dynamics are learned from actions, and observations that are vectors. These have {space}."
            )
        if needs_rewards and not demos.table["has_rewards"].any():
            raise IrlkitError(
                "These demonstrations have no rewards to learn and plan for. Give a recovered one: --reward RUN."
            )
        steps = demos.transitions().with_known_outcome()
        if len(steps) < 2:
            raise IrlkitError(
                "Dynamics are learned from steps whose next observation is known, and there are too few."
            )
        self._demos, self._space, self._fitted_to = demos, space, 0
        self._obs_encoder, self._action_encoder = Encoder(space), Encoder(demos.action_space)
        self._obs_encoder.adapt(as_tensors(steps.obs))
        self._action_encoder.adapt(as_tensors(steps.clipped_acts))
        self._mean, self._std = spread(self._targets(steps.batch()).nan_to_num())
        with seeded(0):
            self.network = mlp(
                self._obs_encoder.size + self._action_encoder.size, _HIDDEN, space.low.size + 2, "silu"
            )

    def add(self, episode: Episode) -> None:
        self._demos = self._demos + Demos.from_episodes([episode], self._demos.schema)

    def returns(self, plans: np.ndarray, obs: Leaves, reward: Reward | None, discount: float) -> np.ndarray:
        """The discounted return of each plan. `plans` holds actions, shaped (plans, horizon, ...)."""
        count, horizon = plans.shape[:2]
        with threads_for(heavy=False):
            if self._demos.steps > (1 + _GROWTH) * self._fitted_to:
                self._fit()
            obs = {"": obs[""].repeat(count, 0)}
            batches = []
            for t in range(horizon):
                batches.append(self.step(obs, {"": plans[:, t]}))
                obs = batches[-1].next_obs
        steps = Batch.concatenate(batches)
        ends = steps.terminated.reshape(horizon, count)
        is_alive = ends.cumsum(0) - ends == 0
        return discount ** np.arange(horizon) @ (
            is_alive * relabel(steps, reward, discount).reshape(horizon, count)
        )

    @torch.no_grad()
    def step(self, observations: Leaves, actions: Leaves) -> Batch:
        outputs, space = self.network(self._inputs(observations, actions)), self._space
        changes = (outputs[:, :-1] * self._std + self._mean).numpy()
        next_obs = (observations[""] + changes[:, :-1].reshape(-1, *space.shape)).clip(space.low, space.high)
        ends = (outputs[:, -1] > 0).numpy()
        return Batch(observations, actions, {"": next_obs.astype(space.dtype)}, changes[:, -1], ends, ends)

    def _fit(self) -> None:
        transitions = self._demos.transitions().with_known_outcome()
        steps = transitions.batch()
        inputs, ends = self._inputs(steps.obs, steps.actions), torch.tensor(steps.terminated).float()
        targets = ((self._targets(steps) - self._mean) / self._std).float()
        targets[torch.tensor(~transitions.has_next), :-1] = np.nan
        is_known, targets = targets.isfinite(), targets.nan_to_num()
        optimiser = torch.optim.Adam(self.network.parameters(), fused=True)
        rng = np.random.default_rng(self._fitted_to)
        for share in np.linspace(1, 0, _LATER_UPDATES if self._fitted_to else _FIRST_UPDATES, endpoint=False):
            rows = torch.from_numpy(rng.integers(len(inputs), size=_BATCH_SIZE))
            outputs = self.network(inputs[rows])
            errors = functional.smooth_l1_loss(outputs[:, :-1], targets[rows], reduction="none", beta=0.1)
            loss = (errors * is_known[rows]).mean() + functional.binary_cross_entropy_with_logits(
                outputs[:, -1], ends[rows]
            )
            optimiser.param_groups[0]["lr"] = _LEARNING_RATE * share
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        self._fitted_to = self._demos.steps

    def _inputs(self, observations: Leaves, actions: Leaves) -> Tensor:
        return torch.cat(
            [self._obs_encoder(as_tensors(observations)), self._action_encoder(as_tensors(actions))], 1
        )

    def _targets(self, steps: Batch) -> Tensor:
        """The regression's targets: s′ − s, and the reward."""
        change = steps.next_obs[""].astype(float) - steps.obs[""]
        return torch.tensor(np.column_stack([change.reshape(len(steps), -1), steps.rewards]))
