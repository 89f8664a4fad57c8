import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from irlkit import Demos, Episode, Reward, Schema
from irlkit.data.batch import Batch
from irlkit.rl.buffer import ReplayBuffer
from irlkit.rl.priorities import Priorities, SumTree
from tests.rl.models import seeds

NUMBERS, CHOICE = spaces.Box(0, 1e6, (1,)), spaces.Discrete(2)


class Doubled(Reward):
    def __init__(self):
        super().__init__(NUMBERS, CHOICE, "s")

    def evaluate(self, observations, actions, next_observations):
        return 2.0 * observations[""][:, 0]

    def on_ending(self, final_observations):
        return np.full(len(final_observations[""]), 7.0)


def fill(replay, rng, ticks, envs=3, each=lambda rows: None):
    """Every observation is a new number, which is also its step's reward. Returns what follows each."""
    counter, story = iter(range(1, 10**6)), {}
    episodes = now = np.array([next(counter) for _ in range(envs)])
    for _ in range(ticks):
        after, dones = np.array([next(counter) for _ in now]), rng.random(envs) < 0.25
        terminated = dones & (rng.random(envs) < 0.5)
        story |= {s: rest for s, *rest in zip(now, after, terminated, dones, strict=True)}
        each(
            replay.add(
                Batch(
                    {"": now[:, None]},
                    {"": now % 2},
                    {"": after[:, None]},
                    now,
                    terminated,
                    dones,
                    {},
                    episodes,
                )
            )
        )
        now = np.where(dones, [next(counter) for _ in now], after)
        episodes = np.where(dones, now, episodes)
    return story


def shown(length=4):
    episode = Episode(
        np.arange(1000, 1001 + length)[:, None], np.ones(length, int), np.ones(length), truncated=True
    )
    return Demos.from_episodes([episode], Schema(NUMBERS, CHOICE)).transitions()


@given(seeds, st.integers(1, 5), st.integers(12, 200), st.booleans())
def test_n_step_targets_equal_a_walk_along_the_episode(seed, length, capacity, relabel):
    rng, replay = np.random.default_rng(seed), ReplayBuffer(NUMBERS, CHOICE, capacity)
    story, rows = fill(replay, rng, 30), replay.sample_rows(40, rng)
    window, present = replay.windows(rows, length)
    targets = replay.n_step(window, present, replay.rewards(window, Doubled() if relabel else None, 0.9), 0.9)
    seen, ahead = (replay.obs(each)[""][:, 0] for each in (rows, targets.next_rows))
    for row, state in enumerate(seen):
        total, discount, over = 0.0, 1.0, False
        for _ in range(length):
            if state in story and not over:
                following, terminated, over = story[state]
                total += discount * (2 * state + 0.9 * 7 * terminated if relabel else state)
                state, discount = following, discount * 0.9 * (not terminated)
        assert (targets.returns[row], targets.discounts[row], ahead[row]) == pytest.approx(
            (total, discount, state)
        )


def test_demonstrations_outlast_the_buffer_and_can_be_half_of_a_batch():
    rng, replay = np.random.default_rng(0), ReplayBuffer(NUMBERS, CHOICE, 12, shown())
    fill(replay, rng, 50)
    seen = replay.obs(replay.sample_rows(200, rng, demo_share=0.5))[""][:, 0]
    assert (set(seen[seen >= 1000]), np.mean(seen >= 1000)) == ({1000, 1001, 1002, 1003}, 0.5)


def test_a_window_stops_at_a_gap_that_subsampling_left():
    replay = ReplayBuffer(NUMBERS, CHOICE, 12, shown(6)[[0, 1, 4]])
    assert replay.windows(replay.demo_rows, 5)[1].sum(0).tolist() == [2, 1, 1]


@given(seeds, st.sampled_from([1, 7, 5000, 70_000]))
def test_the_sum_tree_equals_a_search_of_the_running_sum(seed, size):
    rng, tree, weights = np.random.default_rng(seed), SumTree(size), np.zeros(size)
    for _ in range(3):
        indices = rng.choice(size, min(size, 300), replace=False)
        tree[indices] = weights[indices] = rng.random(len(indices)) * (rng.random(len(indices)) < 0.7)
    tree[np.array([size // 2])] = weights[size // 2] = 0.3
    shares = np.r_[0, rng.random(50)]
    assert (
        tree.find(shares).tolist() == weights.cumsum().searchsorted(shares * weights.sum(), "right").tolist()
    )
    assert weights[tree.find(np.array([np.nextafter(1, 0)]))] > 0


def test_priorities_follow_errors_and_bonuses_and_weights_undo_them():
    rng, replay = np.random.default_rng(0), ReplayBuffer(NUMBERS, CHOICE, 20, shown())
    priorities = Priorities(replay, alpha=0.5, demo_bonus=1.0)
    fill(replay, rng, 40, each=priorities.admit)
    steps = replay.step_rows()
    errors = rng.normal(size=len(steps))
    priorities.update(steps, errors)
    rows, weights = priorities.sample(100_000, 1.0, rng)
    wanted = np.sqrt(np.abs(errors) + np.where(steps < 4, 1, 0.001))
    assert set(rows) == set(steps)
    np.testing.assert_allclose(np.bincount(rows)[steps] / len(rows), wanted / wanted.sum(), atol=1e-4)
    corrected = np.bincount(rows, weights)[steps]
    np.testing.assert_allclose(corrected, corrected.mean(), rtol=0.01)


def test_each_frame_of_a_stack_is_held_once():
    frames = np.random.default_rng(0).integers(256, size=(54, 32, 32), dtype=np.uint8)
    stacks = np.stack([frames[t : t + 4] for t in range(51)])
    space, no = spaces.Box(0, 255, (4, 32, 32), np.uint8), np.zeros(1, bool)
    demos = Demos.from_episodes([Episode(stacks[:21], np.zeros(20, int))], Schema(space, CHOICE))
    replay = ReplayBuffer(space, CHOICE, 40, demos.transitions())
    for t in range(25, 50):
        replay.add(
            Batch(
                {"": stacks[t, None]},
                {"": 0},
                {"": stacks[t + 1, None]},
                np.zeros(1),
                no,
                no,
                {},
                np.zeros(1, int),
            )
        )
    np.testing.assert_array_equal(replay.obs(replay.step_rows())[""], stacks[np.r_[:20, 25:50]])
    assert replay.frame_bytes == (24 + 29) * 32 * 32


@pytest.mark.parametrize(("is_reservoir", "mean"), [(True, 5000), (False, 9000)])
def test_it_keeps_the_latest_steps_or_a_uniform_sample(is_reservoir, mean):
    rng = np.random.default_rng(0)
    replay = ReplayBuffer(NUMBERS, CHOICE, 2000, reservoir=rng if is_reservoir else None)
    for numbers in np.arange(10_000).reshape(100, -1):
        obs, next_obs, no = {"": numbers[:, None]}, {"": numbers[:, None] + 1}, numbers < 0
        replay.add(Batch(obs, {"": numbers % 2}, next_obs, numbers, no, no, {}, 0 * numbers))
    batch = replay.sample(5000, rng)
    assert batch.obs[""].mean() == pytest.approx(mean, abs=300)
    np.testing.assert_array_equal(batch.next_obs[""], batch.obs[""] + 1)
