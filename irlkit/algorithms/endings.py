"""The value of a termination, for a reward from comparisons.

The reward of a step is fitted without regard to length, so it does not say whether terminating is good. A solver
might then fall over as the best episodes did, or stop short of a goal. So that is decided afterwards, from the
comparisons among the better episodes alone: an early crash is no evidence against an early landing.
"""

import numpy as np

from irlkit.data.comparisons import Comparisons
from irlkit.data.demos import Demos
from irlkit.models.preference_reward import PreferenceReward

_CLEAR_SHARE, _FEWEST_PAIRS = 0.75, 10


def fit_ending(reward: PreferenceReward, demos: Demos, pairs: Comparisons) -> np.ndarray:
    """Return the reward's `ending`. The cap is the best ending that was compared, since no better one is known.

    If the episode that ends sooner clearly tends to win, the bonus lifts a good ending above every compared step. If it
    clearly tends to lose, the bonus puts every ending below them.
    """
    is_last = pairs.starts + pairs.lengths == demos.lengths[pairs.episodes]
    terminates = is_last & demos.table["terminated"][pairs.episodes]
    if not (ended := np.unique(pairs.episodes[terminates])).size:
        return reward.ending
    final = reward.staying_in(demos.transitions()[demos.step_offsets[ended + 1] - 1].next_obs)
    batches = (steps.batch() for steps in pairs.steps_in(demos)[0])
    rewards = np.concatenate([reward.evaluate(batch.obs, batch.actions, batch.next_obs) for batch in batches])

    is_better = better_episodes(demos, pairs)
    ends_sooner = terminates & (pairs.lengths < pairs.lengths[:, ::-1])
    margins = _margins(pairs)[ends_sooner & is_better[pairs.episodes].all(1, keepdims=True)]
    clear, bonus = _CLEAR_SHARE * max(len(margins), _FEWEST_PAIRS), 0.0
    if np.sum(margins > 0) >= clear:
        bonus = max(0, rewards.max() + rewards.std() - np.median(final[is_better[ended]]))
    elif np.sum(margins < 0) >= clear:
        bonus = min(0, rewards.min() - rewards.std() - final.max())
    return np.array([final.max(), bonus])


def better_episodes(demos: Demos, pairs: Comparisons) -> np.ndarray:
    """Return a flag for each episode: whether it wins at least as often as it loses."""
    return np.bincount(pairs.episodes.ravel(), _margins(pairs).ravel(), len(demos)) >= 0


def _margins(pairs: Comparisons) -> np.ndarray:
    """For each segment, a half if it wins, minus a half if it loses, and 0 for a tie."""
    return (pairs.preferred[:, None] - 0.5) * [1, -1]
