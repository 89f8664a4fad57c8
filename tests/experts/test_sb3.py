import base64
import json
import os
import pickle
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import irlkit
from irlkit import IrlkitError
from irlkit.experts.sb3 import _without_shared_layers
from tests.helpers import picture_quiz


def assert_acts_like(model, env, normalise=lambda x: x, **options):
    model.save("expert.zip")
    episode = irlkit.record(env, "expert.zip", 1, **options)[0]
    expected, _ = model.predict(normalise(episode.observations[:-1]), deterministic=True)
    np.testing.assert_allclose(episode.actions, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        (sb3.A2C, "CartPole-v1", {}),
        (
            sb3.PPO,
            "Pendulum-v1",
            {"use_sde": True, "policy_kwargs": {"activation_fn": torch.nn.ELU, "net_arch": [9]}},
        ),
        (sb3.DQN, "FrozenLake-v1", {}),
        (sb3.DDPG, "Pendulum-v1", {}),
        (sb3.TD3, "Pendulum-v1", {"policy_kwargs": {"net_arch": {"pi": [5], "qf": [6]}}}),
        (sb3.SAC, "Pendulum-v1", {"use_sde": True}),
    ],
)
def test_each_standard_algorithm(algorithm, env, options):
    assert_acts_like(algorithm("MlpPolicy", env, seed=0, **options), env)


def test_pictures():
    env = gym.wrappers.TransformObservation(
        picture_quiz(), lambda x: x.repeat(2, 0).repeat(2, 1), gym.spaces.Box(0, 255, (40, 48, 3), np.uint8)
    )
    assert_acts_like(sb3.A2C("CnnPolicy", env, seed=0), env)


def test_vecnormalize_statistics_are_used_and_cannot_be_forgotten():
    env = VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]), clip_obs=1.5)
    model = sb3.A2C("MlpPolicy", env, seed=0).learn(50)
    env.save("stats.pkl")
    assert_acts_like(model, "Pendulum-v1", env.normalize_obs, vecnormalize="stats.pkl")
    with pytest.raises(IrlkitError, match="--vecnormalize"):
        irlkit.record("Pendulum-v1", "expert.zip", 1)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("field", ["policy_class", "policy_kwargs", "observation_space", "lr_schedule"])
def test_no_pickle_is_run(field):
    sb3.A2C("MlpPolicy", "CartPole-v1").save("good.zip")
    with zipfile.ZipFile("good.zip") as good, zipfile.ZipFile("bad.zip", "w") as bad:
        payload = {"activation_fn": Trap()} if field == "policy_kwargs" else Trap()
        data = json.loads(good.read("data")) | {
            field: {":serialized:": base64.b64encode(pickle.dumps(payload)).decode()}
        }
        bad.writestr("data", json.dumps(data))
        bad.writestr("policy.pth", good.read("policy.pth"))
    Path("stats.pkl").write_bytes(pickle.dumps(Trap()))
    if field.startswith("policy"):
        with pytest.raises(IrlkitError, match="--trust"):
            irlkit.record("CartPole-v1", "bad.zip", 1)
    else:
        assert len(irlkit.record("CartPole-v1", "bad.zip", 1)) == 1
    with pytest.raises(IrlkitError, match="VecNormalize"):
        irlkit.record("CartPole-v1", "good.zip", 1, vecnormalize="stats.pkl")
    assert not Path("sprung").exists()


def test_a_custom_activation_needs_trust():
    class Sine(torch.nn.Module):
        def forward(self, x):
            return x.sin()

    model = sb3.A2C("MlpPolicy", "Pendulum-v1", policy_kwargs={"activation_fn": Sine})
    with pytest.raises(IrlkitError, match="--trust"):
        assert_acts_like(model, "Pendulum-v1")
    assert_acts_like(model, "Pendulum-v1", trust=True)


def test_a_model_of_another_environment_is_refused():
    sb3.A2C("MlpPolicy", "CartPole-v1").save("expert.zip")
    with pytest.raises(IrlkitError, match="not trained on spaces like"):
        irlkit.record("Acrobot-v1", "expert.zip", 1)


def test_old_shared_layers_go_in_front_of_both_branches():
    options = {"net_arch": [8, {"pi": [4]}]}
    old = {
        "mlp_extractor.shared_net.0.weight": 1,
        "mlp_extractor.policy_net.0.weight": 2,
        "action_net.bias": 3,
    }
    assert _without_shared_layers(old, options) == {
        "mlp_extractor.policy_net.0.weight": 1,
        "mlp_extractor.value_net.0.weight": 1,
        "mlp_extractor.policy_net.2.weight": 2,
        "action_net.bias": 3,
    }
    assert options["net_arch"] == {"pi": [8, 4], "vf": [8]}


def test_real_files_from_old_versions(real_data):
    assert irlkit.record("HalfCheetah-v5", real_data / "sac_halfcheetah.zip", 1).mean_return > 9000
    model, statistics = real_data / "ppo_mountaincar.zip", real_data / "ppo_mountaincar_vecnormalize.pkl"
    assert irlkit.record("MountainCar-v0", model, 10, vecnormalize=statistics).mean_return > -125
    assert irlkit.record("MountainCar-v0", model, 2, vecnormalize="none").mean_return == -200
