"""Learners respect masks of the available actions."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import irlkit
from irlkit.data.availability import MASK
from irlkit.envs.vector import VectorStream
from irlkit.errors import IrlkitError, IrlkitWarning


class Doors(gym.Env):
    """Door k pays k. Each is locked half of the time, at random, and trying a locked one raises an error."""

    observation_space, action_space = Discrete(2), Discrete(4, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time = 0
        return self._draw(), {}

    def step(self, action):
        assert self._open[action - 1], "locked"
        self._time += 1
        return self._draw(), float(action), False, self._time == 5, {}

    def action_masks(self):
        return self._open

    def _draw(self):
        self._open = self.np_random.random(4) < 0.5
        self._open[self.np_random.integers(4)] = True
        return int(self.np_random.integers(2))


gym.register("Doors-v0", Doors, max_episode_steps=5)


def best_door(obs, action_masks):
    return 1 + np.flatnonzero(action_masks)[-1]


@pytest.fixture(scope="module")
def demos():
    return irlkit.record("Doors-v0", best_door, 30, noise=0.3)


def choices(policy):
    masks = np.tril(np.ones((4, 4), bool))
    return policy.predict(np.zeros(4, int), action_masks=masks)[0].tolist()


@pytest.mark.parametrize(
    ("solver", "options"),
    [
        ("ppo", {"steps": 1500, "rollout_steps": 256, "batch_size": 64, "entropy": 0.01, "discount": 0}),
        ("dqn", {"steps": 800, "discount": 0.1, "n_step": 1, "hidden": (16,), "learning_rate": 0.01}),
        ("q-learning", {"steps": 2000, "discount": 0.1}),
    ],
)
def test_solvers_learn_the_best_available_action_and_try_no_other(solver, options):
    assert choices(irlkit.train(solver, "Doors-v0", **options).policy) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("bc", {"max_updates": 20, "chunk": 4}),
        ("bc", {"max_updates": 10, "memory": "lstm"}),
        ("dagger", {"max_updates": 20, "round_updates": 10, "steps": 60, "expert": best_door}),
        ("dqfd", {"pretraining": 10, "steps": 100, "solver": "drqn"}),
        ("airl", {"steps": 400, "clone": False}),
    ],
)
def test_imitators_try_no_unavailable_action(demos, algorithm, options, tmp_path):
    irlkit.fit(algorithm, demos, out=tmp_path / "run", **options)
    assert irlkit.record("Doors-v0", tmp_path / "run", 5, stochastic=True).steps == 25


def test_a_clone_is_not_misled_by_how_rarely_an_action_is_available():
    rng = np.random.default_rng(0)
    has_car = rng.random(400) < 0.2
    trips = pd.DataFrame({"km": rng.random(400), "mode": np.where(has_car, "car", "bus"), "bus_av": 1})
    trips = trips.assign(car_av=has_car, episode=np.arange(400))
    run = irlkit.fit(
        "bc", irlkit.Demos.from_dataframe(trips, action="mode", available="*_av"), max_updates=100
    )
    assert (run.predict(trips)["mode"] == trips["mode"]).all()
    assert (run.policy.predict(trips)[0] == trips["mode"]).all()
    with pytest.warns(IrlkitWarning, match="action_masks"):
        assert run.policy.predict([0.5])[0] == "car"
    with pytest.raises(IrlkitError, match="No action is available"):
        run.policy.predict([0.5], action_masks=[False, False])


def test_an_exported_policy_takes_the_masks_that_it_needs():
    onnxruntime = pytest.importorskip("onnxruntime")
    trips = pd.DataFrame(
        {"km": [0.5, 1.5] * 20, "mode": "car", "bus_av": 1, "car_av": 1, "episode": range(40)}
    )
    trips.loc[::4, ["mode", "car_av"]] = "bus", 0
    run = irlkit.fit(
        "bc", irlkit.Demos.from_dataframe(trips, action="mode", available="*_av"), max_updates=50
    )
    irlkit.export_policy(run, "policy.onnx")
    obs = np.full((2, 1), 0.5, run.policy.observation_space.dtype)
    feed = {"obs": obs, "action_masks": np.array([[True, True], [True, False]])}
    assert onnxruntime.InferenceSession("policy.onnx").run(None, feed)[0].tolist() == [1, 0]
    with pytest.raises(IrlkitError, match="cannot express masks"):
        irlkit.export_policy(run, "policy.zip")


def test_an_export_takes_masks_that_vary_within_a_state_and_gives_up_a_chunk_for_them(demos, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    irlkit.fit("bc", demos, max_updates=20, chunk=4, execute=4, out=tmp_path / "run")
    irlkit.export_policy(tmp_path / "run", "policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    state = np.zeros((1, session.get_inputs()[-1].shape[1]), np.float32)
    for door in (4, 1, 2, 1, 3):
        feed = {"obs": np.zeros(1, int), "action_masks": np.arange(1, 5)[None] == door, "state": state}
        action, state = session.run(None, feed)
        assert action.tolist() == [door]


@pytest.mark.parametrize("chunk", [1, 4])
def test_a_policy_recalls_the_masks_of_discrete_states(chunk, tmp_path):
    demos = irlkit.record("Taxi-v4", "random", 3, time_limit=30)
    irlkit.fit("bc", demos, max_updates=2, chunk=chunk, out=tmp_path / "run")
    policy, state = irlkit.load_run(tmp_path / "run").policy, None
    assert not policy.needs_masks
    for obs, available in zip(demos.transitions().obs[""], demos.available, strict=True):
        action, state = policy.predict(obs, state)
        assert available[action]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environments_masks_stay_with_their_observations(mode):
    taxi = gym.make("Taxi-v4").unwrapped
    makers = [lambda limit=limit: gym.make("Taxi-v4", max_episode_steps=limit) for limit in (2, 3)]
    stream = VectorStream(SyncVectorEnv(makers, autoreset_mode=mode))
    stream.reset(0)
    for _ in range(8):
        assert stream.obs[MASK].tolist() == [taxi.action_mask(state).tolist() for state in stream.obs[""]]
        stream.step({"": stream.obs[MASK].argmax(1)})
