import gymnasium as gym
import pytest

import irlkit


@pytest.mark.parametrize(
    ("env", "episodes", "good"),
    [
        ("CartPole-v1", 3, 499),
        ("Pendulum-v1", 10, -230),
        ("MountainCar-v0", 10, -108),
        ("MountainCarContinuous-v0", 3, 95),
        ("Acrobot-v1", 10, -100),
        ("LunarLander-v3", 10, 200),
        ("LunarLanderContinuous-v3", 5, 250),
        ("FrozenLake8x8-v1", 40, 0.7),
        ("Taxi-v4", 10, 5),
        ("CliffWalking-v1", 1, -13.5),
    ],
)
def test_the_expert_is_good(env, episodes, good):
    assert irlkit.record(env, "builtin", episodes).mean_return > good


def test_the_plan_follows_a_moved_goal():
    task = irlkit.Task("FrozenLake-v1", {"desc": ["FFS", "FHF", "GFH"], "is_slippery": False})
    assert irlkit.record(task, "builtin", 1)[0].observations.tolist() == [2, 1, 0, 3, 6]


def test_no_expert_is_offered_where_it_would_misread_the_observations():
    with pytest.raises(irlkit.IrlkitError, match="wrapper"):
        irlkit.record(gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 2))
    with pytest.raises(irlkit.IrlkitError, match="wrapper"):
        irlkit.record(irlkit.Task("Pendulum-v1", wrappers=["RescaleAction(min_action=0.0, max_action=1.0)"]))
    with pytest.raises(irlkit.IrlkitError, match="no built-in expert for Blackjack-v1"):
        irlkit.record("Blackjack-v1")


def test_it_sees_under_a_tasks_own_wrappers():
    stacked = irlkit.Task("CartPole-v1", wrappers=["FrameStackObservation(stack_size=2)"])
    assert irlkit.record(stacked, episodes=1).mean_return == 500
