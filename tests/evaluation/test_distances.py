import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import irlkit
from irlkit import IrlkitError, IrlkitWarning, TabularMDP, reward_distance
from irlkit.planning import read_table
from tests.helpers import tiered

seeds, metrics = st.integers(0, 2**31), st.sampled_from(["epic", "starc"])
ranks = st.integers(1, 3)
S, A, DISCOUNT = 6, 3, 0.9


def world(seed, terminal=None):
    rng = np.random.default_rng(seed)
    moves = rng.random((S, A, S)) * (rng.random((S, A, S)) < 0.6) + 0.01 * np.eye(S)[:, None]
    return TabularMDP(moves / moves.sum(2, keepdims=True), terminal=terminal), rng


def draw(rng, rank):
    return rng.standard_normal((S, A, S)[:rank])


def whole(reward):
    return np.broadcast_to(reward.reshape(reward.shape + (1,) * (3 - reward.ndim)), (S, A, S))


def shaping(potential):
    return DISCOUNT * potential[None, None, :] - potential[:, None, None]


def distance(mdp, metric, one, other):
    return reward_distance(one, other, mdp=mdp, discount=DISCOUNT, metric=metric)


@given(seeds, metrics, ranks, st.floats(1e-6, 1e6), st.floats(-100, 100))
def test_scale_shift_and_shaping_count_for_nothing_and_negation_for_all(seed, metric, rank, scale, shift):
    mdp, rng = world(seed)
    reward = draw(rng, rank)
    twin = scale * (whole(reward) + shift + shaping(10 * draw(rng, 1)))
    assert distance(mdp, metric, reward, twin) == pytest.approx(0, abs=1e-9)
    assert distance(mdp, metric, reward, -twin) == pytest.approx(1, abs=1e-9)


@given(seeds, metrics, st.sampled_from([None, [0]]))
def test_it_is_symmetric_and_keeps_the_triangle_inequality(seed, metric, terminal):
    mdp, rng = world(seed, terminal)
    x, y, z = (draw(rng, rank) for rank in (1, 2, 3))
    xy, yz, xz = (distance(mdp, metric, *pair) for pair in ((x, y), (y, z), (x, z)))
    assert 0.01 < xy < 1
    assert xy == distance(mdp, metric, y, x)
    assert xz <= xy + yz + 1e-12


@given(seeds, metrics)
def test_where_episodes_end_shaping_is_free_but_a_bonus_for_each_step_is_not(seed, metric):
    mdp, rng = world(seed, terminal=[0])
    reward, potential = draw(rng, 2), draw(rng, 1) * (np.arange(S) > 0)
    assert distance(mdp, metric, reward, whole(reward) + shaping(potential)) == pytest.approx(0, abs=1e-9)
    assert distance(mdp, metric, reward, reward + 5) > 1e-3


@given(seeds)
def test_epic_is_the_papers_formula(seed):
    mdp, rng = world(seed)

    def canonical(r):
        return (
            r + DISCOUNT * r.mean((1, 2))[None, None, :] - r.mean((1, 2))[:, None, None] - DISCOUNT * r.mean()
        )

    x, y = draw(rng, 3), draw(rng, 3)
    covariance = np.cov(
        canonical(x).ravel(), canonical(y).ravel(), aweights=mdp.transitions.toarray().ravel()
    )
    correlation = covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])
    assert distance(mdp, "epic", x, y) == pytest.approx(np.sqrt((1 - correlation) / 2))


@given(seeds)
def test_only_starc_ignores_how_a_reward_is_spread_over_outcomes(seed):
    mdp, rng = world(seed)
    reward = draw(rng, 3)
    expected = (reward * mdp.transitions.toarray().reshape(S, A, S)).sum(2)
    assert distance(mdp, "starc", reward, expected) == pytest.approx(0, abs=1e-9)
    assert distance(mdp, "epic", reward, expected) > 0.05


@pytest.mark.parametrize("metric", ["epic", "starc"])
@pytest.mark.parametrize(
    "constant", [np.zeros(S), np.full((S, A), 7.0), 3 + whole(np.zeros(S)) + shaping(np.arange(S))]
)
def test_a_constant_reward_is_reported_as_such(metric, constant):
    mdp, rng = world(0)
    with pytest.warns(IrlkitWarning, match="'second' is constant"):
        assert np.isnan(distance(mdp, metric, draw(rng, 2), constant))


def test_a_run_a_function_an_array_and_the_truth_agree():
    task = irlkit.Task("irlkit/Gridworld-v0", {"absorbing": True}, time_limit=20)
    run, (mdp, truth) = (
        irlkit.fit("maxent", irlkit.record(task, episodes=20), features="one-hot"),
        read_table(task.make()),
    )
    expected = reward_distance(run.reward.table, truth, mdp, discount=0.9)
    assert 0.01 < expected < 0.5
    assert reward_distance(run, "true") == pytest.approx(expected)
    assert reward_distance(run.reward, lambda s, a, after: truth[s], env=task) == pytest.approx(expected)


def upright(obs, action, after):
    return -(np.arctan2(obs[:, 1], obs[:, 0]) ** 2 + 0.1 * obs[:, 2] ** 2 + 0.001 * action[:, 0] ** 2)


@pytest.mark.parametrize("metric", ["epic", "starc"])
def test_sampled_distances_have_the_same_properties_and_an_interval(metric):
    rewards = {
        "true": "true",
        "formula": upright,
        "shaped": lambda s, a, after: (
            3 * upright(s, a, after) + 1 + 40 * (0.99 * np.cos(after[:, 2]) - np.cos(s[:, 2]))
        ),
        "negated": lambda *step: -upright(*step),
        "other": lambda s, a, after: s[:, 1],
    }
    demos = irlkit.record("Pendulum-v1", episodes=10, noise=1.0)
    table = irlkit.reward_distances(rewards, demos=demos, metric=metric).set_index(["first", "second"])
    assert table["distance"]["formula", "shaped"] < 1e-4
    assert table["distance"]["formula", "negated"] == pytest.approx(1)
    assert table["distance"]["true", "formula"] < 0.1
    other = table.loc["formula", "other"]
    assert 0.4 < other["low"] < other["distance"] < other["high"] < 0.95


@pytest.mark.parametrize("metric", ["epic", "starc"])
@pytest.mark.long
def test_sampling_comes_near_the_exact_distance(metric):
    task = irlkit.Task("irlkit/Gridworld-v0", {"layout": ["...", "...", "..."], "noise": 0.1}, time_limit=50)
    x, y = np.random.default_rng(0).standard_normal((2, 9))
    pair = lambda s, a, after: x[s], lambda s, a, after: (x + y)[s]
    sampled = reward_distance(*pair, demos=irlkit.record(task, "random", 120), discount=0.9, metric=metric)
    assert sampled == pytest.approx(reward_distance(*pair, env=task, metric=metric), abs=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mdp": None}, "Give `mdp`, `env` or `demos`"),
        ({"metric": "epik"}, "Did you mean 'epic'"),
        ({"discount": 1}, "below 1"),
        ({"second": np.ones(S + 1)}, "shape"),
        ({"second": np.full((S, A, S), np.nan)}, "not a finite"),
        ({"second": "true"}, "holds no reward"),
        ({"second": lambda s, a, after: 1.0}, "one number for each step"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(IrlkitError, match=message):
        reward_distance(**{"first": np.arange(S), "second": -np.arange(S), "mdp": world(0)[0]} | arguments)


@pytest.mark.parametrize("metric", ["epic", "starc"])
def test_a_reward_for_arriving_is_the_lakes_own(metric):
    at_the_goal = reward_distance(
        lambda s, a, after: 1.0 * (after == 15), "true", env="FrozenLake-v1", metric=metric
    )
    assert at_the_goal == pytest.approx(0, abs=1e-9)


@pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")
def test_rewards_over_other_states_are_not_matched_by_position():
    def fitted(labels):
        states = [labels[each] for each in (0, 1, 2, 0, 0, 2, 1, 1, 0, 2, 2)]
        return irlkit.fit("maxent", irlkit.Demos.from_arrays(states, [0, 1, 0, 1, 1, 0, 1, 1, 0, 1]))

    with pytest.raises(IrlkitError, match="'a' is not one of the labels"):
        reward_distance(fitted("abc"), fitted("bcd"))


@pytest.mark.parametrize("metric", ["epic", "starc"])
def test_the_true_reward_is_no_distance_from_itself_read_off_the_next_observation(metric):
    class PaysOnArrival(gym.Wrapper):
        def step(self, action):
            obs, _, *rest = self.env.step(action)
            return obs, float(obs[0] - obs[2] ** 2), *rest

    def on_arrival(s, a, after):
        return after[:, 0] - after[:, 2] ** 2

    demos = irlkit.record(PaysOnArrival(gym.make("Pendulum-v1")), "random", 5)
    assert reward_distance(on_arrival, "true", demos=demos, metric=metric) < 1e-4
    assert reward_distance(lambda *step: -on_arrival(*step), "true", demos=demos, metric=metric) > 1 - 1e-4


@pytest.mark.parametrize("seed", tiered(range(3), first=[0]))
def test_no_one_direction_swamps_the_sampled_starc(seed):
    """A target that is fixed within short episodes makes plain LSTD nearly singular."""
    pytest.importorskip("mujoco")
    rewards = {"true": "true", "angle": lambda s, a, after: s[:, 0], "speed": lambda s, a, after: s[:, 7]}
    distances = irlkit.reward_distances(rewards, env="Reacher-v5", seed=seed)["distance"]
    assert distances.between(0.5, 0.87).all()


def test_sampled_episodes_are_read_by_their_labels():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"episode": np.arange(300) // 10, "level": rng.choice(["a", "b", "c"], 300)})
    log["action"] = np.where(rng.random(300) < log["level"].map({"a": 0.1, "b": 0.9, "c": 0.4}), "go", "stay")
    demos, without_a = (
        irlkit.Demos.from_dataframe(rows, obs="level") for rows in (log, log[log["level"] != "a"])
    )
    run = irlkit.fit("maxent", demos, discount=0.5)

    def by_label(obs, action, next_obs):
        return run.reward(obs, action, next_obs)

    assert reward_distance(run, by_label, demos=without_a, metric="epic") == pytest.approx(0, abs=1e-6)
