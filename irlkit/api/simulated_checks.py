"""What a simulator whose state can be set tells about a log: how its rows pair up, and where episodes end."""

from dataclasses import replace

import numpy as np

from irlkit.data.demos import Demos
from irlkit.data.editing import end_early, split_episodes
from irlkit.data.transitions import Transitions
from irlkit.envs.probe import Probe
from irlkit.errors import warn

_TRIALS = 200


def states_follow_actions(probe: Probe, demos: Demos) -> bool:
    """Whether the simulator explains the log only if each row holds the state after its action."""
    steps = demos.transitions()
    steps = steps[~steps.is_last]
    if demos.table["has_final_observation"].any() or not len(steps):
        return False
    actions, next_actions = steps.acts[""], replace(steps, steps=steps.steps + 1).acts[""]
    # Only where the action changes can the two pairings differ.
    telling = np.flatnonzero((actions != next_actions).reshape(len(steps), -1).any(1))
    telling = telling[:: max(1, len(telling) // _TRIALS)]
    if not telling.size:
        return False
    as_is, shifted = (
        _simulate(probe, steps[telling], each[telling])[0].mean() for each in (actions, next_actions)
    )
    return bool(shifted > 0.8 and as_is < 0.5)


def with_simulated_endings(probe: Probe, demos: Demos) -> Demos:
    """Part episodes without flags at resets, mark terminations, and drop rows that run on past one."""
    steps = demos.transitions()
    steps = steps[~(demos.table["terminated"] | demos.table["truncated"])[steps.episode]]
    if not steps.has_next.any():
        return demos
    follows, ends = _simulate(probe, steps, steps.acts[""])
    if follows[steps.has_next].mean() < 0.8:  # It is not this simulator's log, or the simulator is random.
        return demos
    if (resets := ~follows & ~steps.is_last & (demos.table["name"] == "")[steps.episode]).any():
        warn(
            f"Started a new episode at {np.count_nonzero(resets):,} row(s) that the simulator shows to be resets."
        )
        demos = split_episodes(demos, steps.steps[resets] + 1)

    endings = demos.transitions()[steps.steps[ends]]
    ended, first = np.unique(endings.episode, return_index=True)
    lengths = demos.lengths.copy()
    lengths[ended] = endings.time[first] + 1
    if (surplus := demos.lengths - lengths).any():
        warn(f"Left out {surplus.sum():,} action(s) past the point where the simulator ends the episode.")
    demos = end_early(demos, lengths)
    demos.table["terminated"][ended] = True
    return demos


def _simulate(probe: Probe, steps: Transitions, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Say for each step whether the simulator reaches the logged next observation, and whether it terminates."""
    reached, _, ends = zip(*map(probe.step, steps.obs[""], actions), strict=True)
    close = np.isclose(reached, steps.next_obs[""], rtol=1e-4, atol=1e-5)
    return np.asarray(close.reshape(len(steps), -1).all(1)), np.array(ends)
