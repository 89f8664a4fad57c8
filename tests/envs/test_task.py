import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from irlkit import IrlkitError, Recorder, Task, evaluate, load_demos, record
from irlkit.envs.task import as_task, choose_task, time_limit_of

OWN_ENV = """
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv
open("imported", "w").close()
gym.register("Own-v0", CartPoleEnv, max_episode_steps=5)
class Wrapper(gym.Wrapper): pass
"""


def test_a_task_survives_json():
    task = Task("Pendulum-v1", {"g": 5.0}, 7, ["FrameStackObservation(stack_size=2)"])
    env = Task.from_json(task.to_json()).make()
    assert (env.unwrapped.g, env.spec.max_episode_steps, env.observation_space.shape) == (5.0, 7, (2, 3))


def test_an_environment_object_is_described_by_what_differs():
    env = gym.wrappers.FlattenObservation(gym.make("FrozenLake8x8-v1", is_slippery=False))
    assert (
        Task.of(env).to_json()
        == Task("FrozenLake8x8-v1", {"is_slippery": False}, None, ["FlattenObservation"]).to_json()
    )


@pytest.mark.parametrize(
    "task",
    [
        Task("own_env:Own-v0"),
        Task("CartPole-v1", wrappers=["own_env:Wrapper"]),
        Task("CartPole-v1", wrappers=["RecordVideo"]),
    ],
)
def test_a_stored_task_runs_nothing_that_it_names(task, monkeypatch):
    Path("own_env.py").write_text(OWN_ENV)
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(IrlkitError, match=r"a file names|no wrapper"):
        Task.from_json(task.to_json()).make()
    assert not Path("imported").exists()


def test_the_user_can_name_their_own_module(cli):
    Path("own_env.py").write_text(OWN_ENV)
    try:
        cli("record own_env:Own-v0 --expert random --episodes 2 --time-limit 3 --out d.h5")
        cli("fit bc d.h5 --out run --max-updates 2")
        del sys.modules["own_env"], gym.registry["Own-v0"]
        assert "--env own_env:Own-v0" in cli("eval run", code=2).err
        assert cli("eval run --env own_env:Own-v0 --json").json["mean_length"] == 3
    finally:
        sys.modules.pop("own_env", None)
        gym.registry.pop("Own-v0", None)


def test_an_id_is_the_same_task_with_its_module_and_without():
    prefixed = "gymnasium.envs:CartPole-v1"
    demos = record("CartPole-v1", episodes=1, out="d.h5")
    assert len(record(prefixed, episodes=1, out="d.h5", append=True)) == 2
    with pytest.raises(IrlkitError, match="the environment's id"):
        record(prefixed, episodes=1) + record("gymnasium:CartPole-v1", episodes=1)
    for env, expert_return in ((prefixed, demos.mean_return), (Task(prefixed, time_limit=9), None)):
        assert evaluate(lambda obs: 0, env, 2, demos=demos).expert_return == expert_return


def test_an_environment_that_cannot_be_made_says_why(monkeypatch):
    def broken():
        raise AssertionError

    with pytest.raises(IrlkitError, match="name that module too, as in your_module:FetchPush-v4"):
        Task("FetchPush-v4").make()
    monkeypatch.setitem(gym.registry, "Broken-v0", gym.envs.registration.EnvSpec("Broken-v0", broken))
    with pytest.raises(IrlkitError, match=r"AssertionError \(test_task.py, line \d+\)"):
        Task("Broken-v0").make()


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setattr("irlkit.envs.task.find_spec", lambda name: None)
    for name, extra in {"Hopper-v5": "mujoco", "LunarLander-v3": "box2d", "ALE/Pong-v5": "atari"}.items():
        with pytest.raises(IrlkitError, match=rf'pip install "\.\[{extra}\]"'):
            Task(name).make()


@pytest.mark.parametrize(
    "env", [gym.make("CartPole-v1", max_episode_steps=-1), gym.make("CartPole-v1").unwrapped]
)
def test_a_task_without_a_time_limit_stays_so(env):
    assert time_limit_of(Task.from_json(Task.of(env).to_json()).make()) is None


def test_wrappers_that_only_watch_do_not_hide_the_task():
    from stable_baselines3.common.monitor import Monitor

    env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1", g=5.0), np.float32(0), np.float32(1))
    env = Recorder(gym.wrappers.RecordEpisodeStatistics(Monitor(env)), "inner.h5")
    with Recorder(env, "d.h5") as recorder:
        recorder.reset()
        recorder.step(np.float32([1]))
    expected = Task("Pendulum-v1", {"g": 5.0}, wrappers=["RescaleAction(min_action=0.0, max_action=1.0)"])
    assert load_demos("d.h5").schema.task == expected.to_json()


def test_a_vector_environments_task_has_its_copies_wrappers():
    envs = gym.make_vec("CartPole-v1", 2, "sync", wrappers=[gym.wrappers.FlattenObservation])
    assert as_task(envs).to_json() == Task("CartPole-v1", wrappers=["FlattenObservation"]).to_json()


def test_a_wrapper_that_cannot_be_made_again_is_named_and_never_left_out():
    schema = record(
        gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: 0), "random", 1
    ).schema
    assert (schema.env, schema.task["wrappers"]) == (
        "CartPole-v1",
        [{"name": "TransformReward", "kwargs": None}],
    )
    assert choose_task(None, schema) is None


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
def test_running_statistics_are_refused_unless_they_are_frozen(name):
    env = getattr(gym.wrappers, name)(gym.make("CartPole-v1"))
    for attempt in (
        Task("CartPole-v1", wrappers=[name]).make,
        lambda: record(env),
        lambda: record(gym.vector.SyncVectorEnv([lambda: env])),
        lambda: Recorder(env, "d.h5"),
    ):
        with pytest.raises(IrlkitError, match=f"{name} normalises by running statistics"):
            attempt()
    env.update_running_mean = False
    assert choose_task(None, record(env, "random", 1).schema) is None


class Modern(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, "f"), {}

    def step(self, action):
        return np.zeros(2, "f"), 1.0, True, False, {}


@pytest.mark.parametrize(
    "old",
    [
        {"step": lambda self, action: (np.zeros(2, "f"), 1.0, False, {"t": 1})},
        {"reset": lambda self, **_: np.zeros(2, "f")},
        {"reset": lambda self: np.zeros(2, "f")},
    ],
)
def test_the_old_gym_api_is_named(old, monkeypatch):
    kind = type("Old", (Modern,), old)
    monkeypatch.setitem(
        gym.registry, "Old-v0", gym.envs.registration.EnvSpec("Old-v0", kind, max_episode_steps=9)
    )
    for env in (kind(), "Old-v0"):
        with pytest.raises(IrlkitError, match="old Gym API"):
            record(env, "random", 1)
    with pytest.raises(IrlkitError, match="old Gym API"):
        record(type("Env", (), {"__module__": "gym.core"})(), "random", 1)


@pytest.mark.parametrize("error", [AssertionError, NotImplementedError])
def test_an_error_with_no_text_names_its_type(error, cli, monkeypatch):
    def fail():
        raise error

    monkeypatch.setitem(gym.registry, "Broken-v0", gym.envs.registration.EnvSpec("Broken-v0", fail))
    assert error.__name__ in cli("record Broken-v0 --out d.h5", code=2).err
