from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces

import irlkit
from irlkit import IrlkitError
from irlkit.data.spaces import flatten, take, unflatten
from irlkit.experts import builtin_expert
from irlkit.models.encoder import as_tensors
from irlkit.runs.exports.onnx import LookupTable
from tests.helpers import Quiz, awkward_quiz, picture_quiz, samples

pytestmark = pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")


def parts_quiz():
    obs = {
        "a": spaces.MultiBinary(2),
        "b": spaces.Discrete(3),
        "c": spaces.Box(5, 9, (2, 2)),
        "d": spaces.MultiDiscrete([2, 3]),
    }
    return Quiz(
        spaces.Dict(obs),
        spaces.MultiDiscrete([2, 3]),
        lambda s: np.array([s["a"][0], (s["b"] + s["d"][1]) % 3]),
    )


def lopsided():
    return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(10), np.float32(14))


def clone_of(env, max_updates=60, **options):
    return irlkit.fit(
        "bc", irlkit.record(env, getattr(env, "answer", "random"), 5), max_updates=max_updates, **options
    )


def relabelled(run, **options):
    return replace(run, manifest=run.manifest.model_copy(update={"options": options}))


RUNS = {
    "PPO of a clone": lambda: clone_of(lopsided()),
    "PPO of parts": lambda: clone_of(parts_quiz()),
    "PPO of pictures": lambda: clone_of(picture_quiz()),
    "PPO of a picture too small to convolve": lambda: clone_of(
        Quiz(spaces.Box(0, 255, (7, 7, 3), np.uint8), spaces.Discrete(3), lambda obs: obs[0, 1].argmax())
    ),
    "PPO of a clone that beat td3": lambda: relabelled(clone_of(lopsided()), solver="td3"),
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
    obs = observations_for(run)
    expected = run.policy.predict(obs)[0]
    exported = getattr(stable_baselines3, kind).load("policy.zip").predict(obs, deterministic=True)[0]
    np.testing.assert_allclose(exported, expected, atol=1e-4)
    assert len(np.unique(expected)) > 1


def test_sb3_can_go_on_learning_from_it(cli):
    irlkit.fit("bc", irlkit.record("Pendulum-v1", episodes=1), max_updates=20, out="run")
    assert "PPO.load" in cli("export run --out policy.zip").out
    model = stable_baselines3.PPO.load("policy.zip", gym.make("Pendulum-v1"), n_steps=64)
    model.set_logger(stable_baselines3.common.logger.Logger(None, []))
    assert model.learn(64).num_timesteps == 64
    assert "already exists" in cli("export run --out policy.zip", code=2).err


def run_onnx(run, observations):
    """Drive the exported file through a batch of observations for each step, as the manual does."""
    import onnxruntime

    irlkit.export_policy(run, "policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    inputs, state = session.get_inputs(), []
    for obs in observations:
        arrays = list(flatten(run.policy.observation_space, obs).values())
        if inputs[-1].name == "state" and not state:
            state = [np.zeros((len(arrays[0]), inputs[-1].shape[1]), np.float32)]
        outputs = session.run(
            None, {each.name: array for each, array in zip(inputs, arrays + state, strict=True)}
        )
        state = state and [outputs.pop()]
        yield outputs


def own_network(space):
    return torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.LayerNorm(8), torch.nn.Dropout(0.5))


@pytest.mark.parametrize(
    "make",
    [
        lambda: clone_of(awkward_quiz(), memory="stack", chunk=4, execute=3),
        pytest.param(lambda: clone_of(picture_quiz(), memory="lstm"), marks=pytest.mark.long),
        pytest.param(
            lambda: irlkit.train("sac", lopsided(), steps=100, network=own_network), marks=pytest.mark.long
        ),
        lambda: irlkit.fit("maxent", irlkit.record("FrozenLake-v1", episodes=20, time_limit=5), horizon=5),
    ],
)
def test_onnx_acts_alike_from_step_to_step(make):
    run = make()
    batch = flatten(run.policy.observation_space, observations_for(run))
    steps = [unflatten(run.policy.observation_space, take(batch, slice(t, t + 3))) for t in range(8)]
    state, chosen = None, []
    for obs, outputs in zip(steps, run_onnx(run, steps), strict=True):
        actions, state = run.policy.predict(obs, state)
        for got, expected in zip(outputs, flatten(run.policy.action_space, actions).values(), strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-4, strict=True)
        chosen.append(outputs[-1])
    assert len(np.unique(chosen)) > 1


@pytest.mark.parametrize(
    "task",
    [irlkit.Task("irlkit/ContinuousGrid-v0", {"bins": 7}), irlkit.Task("irlkit/RoadNetwork-v0", {"size": 3})],
)
def test_a_grids_or_a_routes_policy_becomes_a_table(task):
    with task.make() as env:
        policy = builtin_expert(env)
    policy.observation_space.seed(0)
    obs = flatten(policy.observation_space, samples(policy.observation_space, 100))
    actions, _ = LookupTable(policy)(as_tensors(obs), torch.zeros(100, 0))
    np.testing.assert_array_equal(actions[""], policy.act(obs, None, np.ones(100, bool), True)[0][""])


def test_an_export_that_acts_otherwise_is_not_written(monkeypatch):
    monkeypatch.setattr("irlkit.runs.exports.sb3._fill", lambda *_: None)
    with pytest.raises(IrlkitError, match="chose other actions for"):
        irlkit.export_policy(clone_of(lopsided()), "policy.zip")
    assert not list(Path().iterdir())


def test_what_sb3_cannot_express_is_refused():
    offset = Quiz(spaces.Box(0, 1, (1,)), spaces.Discrete(3, start=-1), lambda obs: 0)
    refused = {
        "do not count from 0": clone_of(offset, max_updates=1),
        "carries a state": clone_of(lopsided(), max_updates=1, chunk=2),
        "your own network": clone_of(lopsided(), max_updates=1, network=own_network),
        "not a network": irlkit.train("value-iteration", "FrozenLake-v1"),
    }
    for cause, run in refused.items():
        with pytest.raises(IrlkitError, match=f"{cause}. Export to ONNX"):
            irlkit.export_policy(run, "policy.zip")
