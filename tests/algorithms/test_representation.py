"""Columns whose raw numbers would mislead a policy."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import irlkit
from experiments.cloning import Reach
from irlkit import Demos, Episode, IrlkitError, Schema
from irlkit.algorithms.representing import RepresentationOptions, describe, find_representation
from irlkit.models.encoder import Standardise
from irlkit.models.policy import RandomPolicy
from irlkit.models.representation import ActionCodec, ActionColumn
from tests.rl.models import seeds

pytestmark = pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")
GRID = np.linspace(-1, 1, 101)[:, None]


def demos_of(obs, actions):
    schema = Schema(*(spaces.Box(-np.inf, np.inf, each.shape[1:], np.float64) for each in (obs, actions)))
    parts = zip(np.array_split(obs, 5), np.array_split(actions, 5), strict=True)
    return Demos.from_episodes([Episode(*part) for part in parts], schema)


def found_in(demos, **options):
    return describe(find_representation(demos, RepresentationOptions(**options)), demos.schema)


def wrapped(angles, start=-np.pi, period=2 * np.pi):
    return (angles - start) % period + start


@pytest.mark.parametrize("still", [0.5, 0.0, 1e4])
def test_a_still_joints_jitter_is_not_magnified(still):
    rng = np.random.default_rng(0)
    obs = np.c_[rng.uniform(-1, 1, 500), still + 1e-7 * rng.standard_normal(500)]
    policy = irlkit.fit("bc", demos_of(obs, obs[:, :1]), max_updates=300).policy
    assert np.abs(policy.predict(np.c_[GRID, 0 * GRID + still + 0.001])[0] - GRID).max() < 0.2


def test_a_column_that_begins_to_vary_is_adapted_anew_and_the_others_are_not():
    part, rng = Standardise(spaces.Box(-9, 9, (2,))), np.random.default_rng(0)
    part.adapt(torch.tensor(rng.normal(size=(99, 2)) * [1, 1e-7]))
    before = part.scale[0].item()
    part.widen(torch.tensor(rng.normal(size=(99, 2)) * [5, 2]))
    assert part.scale.tolist() == [before, pytest.approx(2, rel=0.2)]
    assert part.limit.isinf().all()


@pytest.mark.parametrize(("start", "period"), [(-np.pi, 2 * np.pi), (0, 360)])
def test_a_heading_that_wraps_is_not_averaged(start, period):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (500, 1))
    demos = demos_of(x, wrapped(start + period * (0.03 * x + 0.01 * rng.normal(size=x.shape)), start, period))

    def worst(**options):
        irlkit.fit("bc", demos, max_updates=300, out="run", force=True, **options)
        predicted = irlkit.load_run("run").policy.predict(GRID)[0]
        return np.abs(wrapped((predicted - start) / period - 0.03 * GRID, -0.5, 1)).max()

    assert worst() < 0.02 < 0.2 < worst(angles=["none"])


def test_an_observed_angle_is_continuous_across_its_ends():
    angles = wrapped(np.arange(500)[:, None] * 0.11, 0)
    run = irlkit.fit("bc", demos_of(angles, np.cos(angles)), max_updates=50)
    assert run.diagnostics["angles"] == ["obs_0"]
    below, above = run.policy.predict([[2 * np.pi - 1e-4], [1e-4]])[0]
    assert below == pytest.approx(above, abs=1e-3)


def test_a_two_valued_gripper_among_floats_stays_two_valued():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (500, 1))
    demos = demos_of(x, np.c_[-x, 0.08 * (x + 0.3 * rng.normal(size=x.shape) > 0)])
    grips = irlkit.fit("bc", demos, max_updates=200).policy.predict(GRID)[0][:, 1]
    assert (set(grips[:40]), set(grips[-40:]), set(grips)) == ({0}, {0.08}, {0, 0.08})
    assert len(set(irlkit.fit("bc", demos, max_updates=20, snap=False).policy.predict(GRID)[0][:, 1])) > 2


def test_joint_targets_are_found_and_can_be_overridden():
    demos = irlkit.record("Reach-v0", Reach.expert, 10)
    assert found_in(demos) == {"relative": ["action_0=obs_0", "action_1=obs_1"]}
    assert found_in(demos, relative=["none"], angles=["obs_1"]) == {"angles": ["obs_1"]}
    assert found_in(demos, relative=["action_1=obs_3"]) == {"relative": ["action_1=obs_3"]}
    with pytest.raises(IrlkitError, match="Did you mean 'obs_1'"):
        irlkit.fit("bc", demos, angles=["obs1"])


def test_ordinary_columns_are_left_alone():
    rng = np.random.default_rng(0)
    uniform = rng.uniform(-np.pi, np.pi, (500, 2))
    saturating = np.clip(40 * rng.normal(size=(500, 1)), -np.pi, np.pi)
    assert found_in(demos_of(uniform, np.c_[saturating, uniform[:, :1] / 2])) == {}
    assert found_in(irlkit.record("Pendulum-v1")) == {}


def test_on_peoples_pushing(real_data):
    found = found_in(irlkit.import_demos(real_data / "pusht_human.csv"))
    assert found == {"angles": ["block_angle"], "relative": ["action_x=agent_x", "action_y=agent_y"]}


@given(
    seeds,
    st.lists(st.tuples(st.booleans(), st.sampled_from([None, (-np.pi, 2 * np.pi), (0, 360)])), min_size=1),
)
def test_decoding_undoes_encoding(seed, kinds):
    rng = np.random.default_rng(seed)
    columns = [
        ActionColumn(column=("", i), relative_to=("/q", i % 3) if is_relative else None, window=window)
        for i, (is_relative, window) in enumerate(kinds)
    ]
    start, period = np.array([window or (-50, 100) for _, window in kinds]).T
    actions = torch.tensor(start + period * rng.uniform(0.001, 0.999, (6, len(kinds))))
    codec, obs = (
        ActionCodec(spaces.Box(-400, 400, (len(kinds),)), columns),
        {"/q": torch.tensor(rng.normal(size=(6, 3)))},
    )
    encoded = codec.encode(actions, obs)
    assert encoded.shape[1:] == codec.space.shape
    torch.testing.assert_close(codec.decode(encoded, obs), actions, atol=1e-3, rtol=0)


class Unbounded(gym.Env):
    observation_space = spaces.Box(-1, 1, (1,))
    biggest = 0.0

    def __init__(self, bound):
        self.action_space = spaces.Box(-bound, bound, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.biggest = max(self.biggest, abs(float(action[0])))
        return np.zeros(1, np.float32), 0.0, True, False, {}


@pytest.mark.parametrize("bound", [np.finfo("f").max, 1e10, 1e6])
def test_huge_bounds_stand_for_none(bound):
    irlkit.train("ppo", env := Unbounded(bound), steps=100)
    assert env.biggest < 10
    assert (
        np.abs(RandomPolicy(env.observation_space, env.action_space).predict(np.zeros((50, 1)))[0]).max() < 10
    )
    with pytest.raises(IrlkitError, match="with bounds"):
        irlkit.train("sac", env)


def test_a_clone_with_relative_actions_is_fine_tuned_as_it_is():
    clone = irlkit.fit("bc", irlkit.record("Reach-v0", Reach.expert, 10), max_updates=100)
    tuned, obs = (
        irlkit.train("ppo", "Reach-v0", init=clone, steps=2100, keep="last"),
        np.float32([1, 1, 0.5, 1]),
    )
    assert tuned.policy.predict(obs)[0] == pytest.approx(clone.policy.predict(obs)[0], abs=0.01)
