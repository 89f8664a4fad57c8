import sys
from pathlib import Path

import gymnasium as gym
import pytest

from irlkit import IrlkitError, Task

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


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setattr("irlkit.envs.task.find_spec", lambda name: None)
    for name, extra in {"Hopper-v5": "mujoco", "LunarLander-v3": "box2d", "ALE/Pong-v5": "atari"}.items():
        with pytest.raises(IrlkitError, match=rf'pip install "\.\[{extra}\]"'):
            Task(name).make()
