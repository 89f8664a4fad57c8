import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
from gymnasium import spaces

import irlkit
from irlkit import IrlkitError
from irlkit.data.spaces import flatten
from tests.helpers import Quiz, awkward_quiz, picture_quiz, samples

pytestmark = pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")


def parts_quiz():
    seen = {
        "a": spaces.MultiBinary(2),
        "b": spaces.Discrete(3),
        "c": spaces.Box(5, 9, (2, 2)),
        "d": spaces.MultiDiscrete([2, 3]),
    }
    return Quiz(
        spaces.Dict(seen),
        spaces.MultiDiscrete([2, 3]),
        lambda s: np.array([s["a"][0], (s["b"] + s["d"][1]) % 3]),
    )


def lopsided():
    return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(10), np.float32(14))


def clone_of(env):
    return irlkit.fit("bc", irlkit.record(env, getattr(env, "answer", "random"), 5), max_updates=60)


RUNS = {
    "PPO of a clone": lambda: clone_of(lopsided()),
    "PPO of parts": lambda: clone_of(parts_quiz()),
    "PPO of pictures": lambda: clone_of(picture_quiz()),
    "A2C": lambda: irlkit.train("a2c", "CartPole-v1", steps=600),
    "DQN": lambda: irlkit.train("dqn", "CartPole-v1", steps=600),
    "SAC": lambda: irlkit.train("sac", lopsided(), steps=100),
    "TD3": lambda: irlkit.train("td3", lopsided(), steps=100),
    "DDPG": lambda: irlkit.train("ddpg", lopsided(), steps=100),
}


def observations_for(run):
    space = run.policy.observation_space
    if space.shape == (20, 24, 3):
        return irlkit.record(picture_quiz(), "random", 2)[1].observations
    space = spaces.Box(-0.2, 0.2, (4,)) if space.shape == (4,) else space
    space.seed(0)
    return samples(space, 50)


@pytest.mark.parametrize("name", RUNS)
def test_sb3_loads_the_policy_and_acts_alike(name):
    run, kind = RUNS[name](), name.split()[0]
    assert irlkit.export_policy(run, "policy.zip") == f"stable_baselines3.{kind}.load"
    seen = observations_for(run)
    ours = run.policy.predict(seen)[0]
    theirs = getattr(stable_baselines3, kind).load("policy.zip").predict(seen, deterministic=True)[0]
    np.testing.assert_allclose(theirs, ours, atol=1e-4)
    assert len(np.unique(ours)) > 1


def test_sb3_can_go_on_learning_from_it(cli):
    irlkit.fit("bc", irlkit.record("Pendulum-v1", episodes=1), max_updates=20, out="run")
    assert "PPO.load" in cli("export run --out policy.zip").out
    model = stable_baselines3.PPO.load("policy.zip", gym.make("Pendulum-v1"), n_steps=64)
    model.set_logger(stable_baselines3.common.logger.Logger(None, []))
    assert model.learn(64).num_timesteps == 64
    assert "already exists" in cli("export run --out policy.zip", code=2).err


@pytest.mark.parametrize("make", [lambda: clone_of(awkward_quiz()), RUNS["PPO of pictures"], RUNS["SAC"]])
def test_onnx_acts_alike(make):
    import onnxruntime

    run = make()
    irlkit.export_policy(run, "policy.onnx")
    session, seen = onnxruntime.InferenceSession("policy.onnx"), observations_for(run)
    inputs = zip(session.get_inputs(), flatten(run.policy.observation_space, seen).values(), strict=True)
    theirs = session.run(None, {slot.name: array for slot, array in inputs})
    for got, wanted in zip(
        theirs, flatten(run.policy.action_space, run.policy.predict(seen)[0]).values(), strict=True
    ):
        np.testing.assert_allclose(got, wanted, atol=1e-4, strict=True)


def test_what_cannot_be_exported_is_refused():
    offset = Quiz(spaces.Box(0, 1, (1,)), spaces.Discrete(3, start=-1), lambda seen: 0)
    with pytest.raises(IrlkitError, match=r"do not count from 0\. Export to \.onnx"):
        irlkit.export_policy(clone_of(offset), "policy.zip")
    with pytest.raises(IrlkitError, match="is a table"):
        irlkit.export_policy(irlkit.train("value-iteration", "FrozenLake-v1"), "policy.onnx")
