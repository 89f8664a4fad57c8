"""Every algorithm on every kind of space: it works, or it is refused before any work, with the reason."""

import zlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import irlkit
from irlkit.algorithms import ALGORITHMS
from irlkit.api.fit import check_fit

pytestmark = pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")

KINDS = {
    "vector": lambda: spaces.Box(2, 5, (2,)),
    "unbounded": lambda: spaces.Box(-np.inf, np.inf, (5,)),
    "matrix": lambda: spaces.Box(-1, 1, (2, 3)),
    "integers": lambda: spaces.Box(0, 4, (1,), np.int32),
    "discrete": lambda: spaces.Discrete(3, start=-1),
    "multi-discrete": lambda: spaces.MultiDiscrete([2, 3], start=[1, -1]),
    "multi-binary": lambda: spaces.MultiBinary(2),
    "dict": lambda: spaces.Dict({"a": spaces.Box(0, 1, (2,)), "b": spaces.Discrete(2)}),
    "tuple": lambda: spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]),
    "image": lambda: spaces.Box(0, 255, (20, 20, 3), np.uint8),
}
PAIRS = [(seen, "discrete") for seen in KINDS] + [
    ("vector", done) for done in KINDS if done not in ("discrete", "image")
]
TINY = {"solver_options": {"hidden": (4,)}}
OPTIONS = {
    "bc": {"max_updates": 4},
    "flow": {"max_updates": 4, "hidden": (8,)},
    "dagger": {"max_updates": 4, "round_updates": 2, "steps": 20, "expert": "random"},
    "maxent": {"max_iterations": 3},
    "lp": {"max_iterations": 1, "steps": 400},
    "apprenticeship": {"max_iterations": 1, "steps": 400},
    "gail": TINY | {"steps": 150, "clone": False, "batch_size": 4},
    "airl": TINY | {"steps": 150, "clone": False, "batch_size": 4},
    "sqil": TINY | {"steps": 100},
    "dqfd": {"steps": 40, "pretraining": 2},
}


class Noise(gym.Env):
    def __init__(self, seen, done):
        self.observation_space, self.action_space = KINDS[seen](), KINDS[done]()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        # What is done stirs what is seen next, or no reward could explain anything.
        self.observation_space.seed(int(self.np_random.integers(3)) + zlib.crc32(str(action).encode()))
        return (
            self.observation_space.sample(),
            self.np_random.random(),
            self.np_random.random() < 0.1,
            False,
            {},
        )


gym.register("test/Noise-v0", Noise, max_episode_steps=8)


def is_refused(algorithm, seen, done):
    if algorithm == "maxent":
        return done not in ("discrete", "vector", "unbounded", "matrix", "integers") or seen == "image"
    if algorithm == "sqil":
        return done not in ("discrete", "vector", "matrix", "integers")
    return (
        done != "discrete"
        if algorithm == "dqfd"
        else algorithm in ("lp", "apprenticeship") and seen == "image"
    )


@pytest.mark.parametrize(("seen", "done"), PAIRS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_it_works_or_is_refused_up_front(algorithm, seen, done):
    habit, rng = KINDS[done](), np.random.default_rng(0)

    def expert(_):
        habit.seed(0 if rng.random() < 0.8 else int(rng.integers(2**31)))
        return habit.sample()

    demos = irlkit.record(irlkit.Task("test/Noise-v0", {"seen": seen, "done": done}), expert, 8, out="d.h5")
    if is_refused(algorithm, seen, done):
        with pytest.raises(irlkit.IrlkitError, match=r"needs|Give --features"):
            check_fit(algorithm, demos, None, OPTIONS[algorithm])
        return
    run = irlkit.fit(algorithm, demos, out="run", **OPTIONS[algorithm])
    assert irlkit.evaluate("run", episodes=2).episodes.equals(irlkit.evaluate(run, episodes=2).episodes)
    if algorithm in ("maxent", "airl"):
        assert irlkit.report("run", "r.html", episodes=2, refits=0)["run"].checks["untrained"].notna().any()


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        ("airl", {"solver": "dqn", "subtract_log_prob": True}, "ppo or sac"),
        ("maxent", {"model": "paths", "hidden": (4,)}, "path model"),
        ("lp", {"method": "finite", "features": "step"}, "takes no features"),
        ("lp", {"method": "linear", "solver": "sarsa"}, "needs a table"),
        ("apprenticeship", {"solver": "ppo", "bins": 3}, "describe a table"),
        ("apprenticeship", {"discount": 1}, "below 1"),
        ("dagger", {"expert": "builtin", "memory": "lstm", "ask": "unsure"}, "every step"),
        ("dagger", {"expert": "builtin", "mixture": 2}, "continuous actions"),
        ("gail", {"network": "absent.py:make"}, "does not exist"),
        ("gail", {"solver_options": {"network": "a.py:make"}}, "option of its own"),
    ],
)
def test_options_that_do_not_go_together_fail_the_check_before_any_work(algorithm, options, message):
    with pytest.raises(irlkit.IrlkitError, match=message):
        check_fit(algorithm, irlkit.record("FrozenLake-v1", episodes=1), None, options)
