"""A run's reward, for use in an environment."""

from typing import Any

from irlkit.data.schema import Schema
from irlkit.data.spaces import mismatch
from irlkit.errors import IrlkitError, warn
from irlkit.models.linear_reward import LinearReward
from irlkit.models.reward import Reward
from irlkit.runs.run import Run


def reward_in(source: Any, features: Any, schema: Schema) -> Reward | None:
    reward = source.reward if isinstance(source, Run) else source
    if features is not None:
        if not isinstance(reward, LinearReward) or reward.features.named:
            raise IrlkitError(
                "--features goes with a --reward that was fitted with a feature function and a deep solver."
            )
        reward = reward.with_features(features)
    if source is None:
        return None
    if reward is None:
        raise IrlkitError(
            f"A run of {source.algorithm} has no reward. Give one of airl, maxent, lp or apprenticeship."
        )
    if not isinstance(reward, Reward):
        raise IrlkitError(f"The reward must be a run or an irlkit.Reward, not {type(reward).__name__}.")
    for name in ("observation_space", "action_space")[: 1 + ("a" in reward.reads)]:
        if problem := mismatch(getattr(schema, name), getattr(reward, name)):
            raise IrlkitError(
                f"The environment's {name.replace('_', ' ')} does not fit the reward's: {problem}."
            )
    if reward.is_signal:
        warn(
            "GAIL's discriminator steered one learner, and is not a recovered reward. airl gives one to train on."
        )
    return reward
