"""What airl and gcl share: choosing what a reward reads, and mending it with fresh learners.

A learner that trains beside a changing reward is pushed out of each local optimum as the reward learns of it. A later
user gets no such help. So once that learner is done, the reward is frozen and a new learner trains on it. Its steps
show the reward network where the frozen reward leads, and the next learner gets the mended one.

One learner's success does not end this, since the next often fails on the same reward.
"""

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from pydantic import NonNegativeInt

from irlkit.algorithms.discriminator import AdversarialOptions, Discriminator
from irlkit.algorithms.imitation import ImitationSetup
from irlkit.data.demos import Demos
from irlkit.data.spaces import leaves, without_huge_bounds
from irlkit.models.neural_reward import NeuralReward
from irlkit.models.policy import Policy
from irlkit.models.reward import Reads
from irlkit.rl.learner import Learner
from irlkit.training.algorithm import Result
from irlkit.training.distance_selection import FAR, NEAR, DistanceSelection

_LONGEST_LIFE = 2.5
"""A learner's most steps, in units of the patience, while enough are left for another."""


class RecoveryOptions(AdversarialOptions):
    reads: Reads | None = None
    """The reward's inputs. By default s, which carries over to other dynamics; or s,a if the expert saves effort."""
    restarts: NonNegativeInt = 3
    """The most fresh learners to train on the reward, so that it learns where it leads them."""

    def reads_for(self, demos: Demos) -> Reads:
        return self.reads or ("s,a" if saves_effort(demos) else "s")


def saves_effort(demos: Demos) -> bool:
    """Whether the continuous actions hardly ever come near their bounds.

    A reward of the state alone cannot explain that, since it is earned soonest at full force.
    """
    if not demos.has_actions:
        return False
    demonstrated, shares = demos.transitions().acts, []
    for path, leaf in leaves(demos.action_space).items():
        if isinstance(leaf, Box):
            low, high = without_huge_bounds(leaf.low, leaf.high)
            has_range = np.isfinite(low) & np.isfinite(high) & (low < high)
            low, high, actions = low[has_range], high[has_range], demonstrated[path][:, has_range]
            shares += np.quantile(np.abs(2 * (actions - low) / (high - low) - 1), 0.99, axis=0).tolist()
    return max(shares, default=1) < 0.9


class RewardSelection(DistanceSelection):
    """Holds the learner, and replaces it by a fresh one when it is done."""

    transient = ("_setup", "_discriminator", "_most_restarts")
    _most_patience = 1.0  # A far learner gives way to a fresh one.

    def __init__(self, setup: ImitationSetup, discriminator: Discriminator, options: RecoveryOptions) -> None:
        self._setup, self._discriminator, self._most_restarts = setup, discriminator, options.restarts
        self._restarts = self._started_at = 0
        self._frozen_network = copy.deepcopy(discriminator.network)
        self._fresh_distance: float | None = None
        """The least that any learner reached on a frozen reward."""
        self.learner = self._new_learner()
        settings = setup.selection_settings(self.learner)
        super().__init__(setup.collector, lambda: self.learner.policy(), **settings)

    @property
    def is_testing(self) -> bool:
        return self._restarts > 0

    @property
    def reward(self) -> NeuralReward:
        """What the present learner trains on."""
        live = self._discriminator.reward
        return NeuralReward(self._frozen_network, live.discount, is_signal=False) if self.is_testing else live

    @property
    def progress(self) -> float:
        """The present learner's, which its schedules follow."""
        return (self.collector.steps - self._started_at) / max(self.collector.max_steps - self._started_at, 1)

    def evaluate(self, policy: Policy | None = None) -> dict[str, float]:
        metrics = super().evaluate(policy)
        if not metrics or policy is not None:
            return metrics
        metrics["restarts"] = self._restarts
        age = self.collector.steps - self._started_at
        if self.is_testing:
            self.has_stalled = False  # A later user's learner would not be widened either.
        # A young learner can be near by chance, before it has found the reward's faults.
        if self.is_testing and age > self._patience / 2:
            self._fresh_distance = min(
                metrics["distance"], math.inf if self._fresh_distance is None else self._fresh_distance
            )
        if (self.has_plateaued or age > _LONGEST_LIFE * self._patience) and self._can_restart:
            self._restart()
        return metrics

    def completed(self, result: Result) -> Result:
        """The result with the latest reward, which has learned from every learner."""
        reward, result = self._discriminator.reward.snapshot(), self._setup.completed(result)
        return replace(result, reward=reward, resolved=result.resolved | {"reads": reward.reads})

    def diagnostics(self) -> dict[str, Any]:
        diagnostics = super().diagnostics()
        # A skilled agent can be as far as 0.4, where it has a gait of its own.
        if (
            self.seeds
            and self._most_restarts
            and (self._fresh_distance is None or self._fresh_distance > 2 * FAR)
        ):
            diagnostics["notes"].append(self._untested_note())
        return diagnostics | {"restarts": self._restarts, "fresh_learner_distance": self._fresh_distance}

    @property
    def _can_restart(self) -> bool:
        return self._restarts < self._most_restarts and self.collector.steps_left > self._patience / 2

    def _restart(self) -> None:
        self._frozen_network.load_state_dict(self._discriminator.network.state_dict())
        self._restarts += 1
        self._started_at = self.collector.steps
        self.learner = self._new_learner()
        self.collector.restart()
        self._expect_new_learner()

    def _new_learner(self) -> Learner:
        replay = self._discriminator.replay
        return self._setup.learner(None, warm_start=False, restarts=self._restarts, **replay)

    def _untested_note(self) -> str:
        found = (
            "The steps ran out before a fresh learner could test the reward."
            if self._fresh_distance is None
            else f"No fresh learner imitated the demonstrations on this reward: the least distance was "
            f"{self._fresh_distance:.2f}, and a close imitation's is under {NEAR}."
        )
        return f"{found} Allow more --steps, or check it with `irlkit eval --retrain STEPS` before you rely on it."
