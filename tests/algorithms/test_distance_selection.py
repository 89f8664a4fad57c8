"""When gail and its relatives stop, which policy they keep, and what they say of it."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest

import irlkit
from irlkit import IrlkitWarning, Task
from irlkit.experts.callables import as_policy
from irlkit.rl.collector import Collector
from irlkit.training.distance_selection import DistanceSelection
from irlkit.training.trajectory_distance import TrajectoryDistance
from tests.rl.worlds import Ledge

LEDGE = Task("test/Ledge-v0")


class Crumbling(Ledge):
    def step(self, action):
        return super().step(self.time == 5)


gym.register("test/Crumbling-v0", Crumbling, max_episode_steps=20)


@pytest.fixture
def selection():
    """For an expert that never steps off the ledge, with a patience of 6,000 steps."""
    expert = irlkit.record(LEDGE, lambda obs: 0, 3).transitions()
    with closing(Collector(LEDGE, 10**6)) as collector:
        yield DistanceSelection(
            collector, None, None, start_is_learners=False, expert=expert, patience=6000, seed=0, keep="best"
        )


def falling_at(place):
    return as_policy(lambda obs: int(obs[0] >= place()), LEDGE.make())


def evaluate_after(selection, steps, policy):
    selection.collector.count(steps)
    return selection.evaluate(policy)["distance"]


@pytest.mark.parametrize(("place_on_fresh_starts", "stops"), [(2.0, True), (0.5, False)])
def test_a_lucky_policy_does_not_end_the_fit(selection, place_on_fresh_starts, stops):
    place = [2.0]
    kept, starts = falling_at(lambda: place[0]), len(selection.seeds)
    assert evaluate_after(selection, 0, kept) == 0
    place[0] = place_on_fresh_starts
    evaluate_after(selection, 7000, falling_at(lambda: 0.2))
    assert selection.best is kept
    assert selection.has_plateaued == stops
    assert (len(selection.seeds) == starts) == stops
    assert (selection.diagnostics()["distance"] == 0) == stops


def test_a_far_learner_is_given_longer(selection):
    far = falling_at(lambda: 0.2)
    for steps, stops in ((0, False), (7000, False), (12_000, True)):
        evaluate_after(selection, steps, far)
        assert selection.has_plateaued == stops


def test_of_equals_the_later_is_kept_but_not_a_worse_one(selection):
    first, equal, worse = (falling_at(lambda place=place: place) for place in (0.8, 0.8, 0.5))
    for policy, kept in ((first, first), (equal, equal), (worse, equal)):
        evaluate_after(selection, 100, policy)
        assert selection.best is kept


@pytest.mark.parametrize(
    ("places", "stalls"), [((0.5, 0.5, 0.5), True), ((0.2, 0.4, 0.6), False), ((2.0, 2.0, 2.0), False)]
)
def test_only_a_learner_that_is_far_and_level_has_stalled(selection, places, stalls):
    found = []
    for place in places:
        evaluate_after(selection, 1000, falling_at(lambda place=place: place))
        found.append(selection.has_stalled)
    assert any(found) == stalls


def test_a_stalled_fit_explores_more_and_says_that_it_failed():
    """The episodes end early whatever it does, and it is too slow to learn anything."""
    demos = irlkit.record("test/Ledge-v0", lambda obs: 0, 3)
    frozen = {"learning_rate": 1e-9, "epochs": 1, "exploration": 0.01}
    with pytest.warns(IrlkitWarning, match="still unlike the demonstrations: it ends its episodes sooner"):
        run = irlkit.fit(
            "gail", demos, env="test/Crumbling-v0", patience=7000, updates=0, solver_options=frozen
        )
    entropy = run.metrics["entropy"].dropna()
    assert entropy.iloc[0] < 0.1 < 0.35 < entropy.iloc[-1]


def test_a_policy_that_shakes_in_the_same_places_is_far():
    def steady(obs):
        return np.clip(-2 * obs, -0.4, 0.4)

    def shaking(obs):
        return steady(obs) + 0.6 * np.sign(np.cos(1e4 * obs))

    task = Task("test/Slider-v0")
    expert = irlkit.record(task, steady, 3).transitions()
    with closing(Collector(task, 10**6)) as collector:
        selection = DistanceSelection(
            collector, None, None, start_is_learners=False, expert=expert, patience=6000, seed=0, keep="best"
        )
        near, far = (
            selection.evaluate(as_policy(each, task.make()))["distance"] for each in (steady, shaking)
        )
    by_states = TrajectoryDistance(expert, 40).distance(irlkit.record(task, shaking, 3))
    assert near < 0.02
    assert far > 2 * by_states
