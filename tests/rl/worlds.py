"""Environments whose right answers are known."""

import time
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from irlkit import Reward
from tests.helpers import Quiz, awkward_quiz, picture_quiz


class Treadmill(gym.Env):
    """Pays 1 a step whatever is done, so every value is 1 / (1 − γ); or 1, if each step `terminates`."""

    steps_taken = 0
    actions_seen: ClassVar[list] = []

    def __init__(self, continuous=False, terminates=False, seconds=0.0, pay=1.0):
        self.observation_space = spaces.Box(-1, 1, (1,))
        self.action_space = spaces.Box(10, 14, (1,)) if continuous else spaces.Discrete(3, start=-1)
        self.terminates, self.seconds, self.pay = terminates, seconds, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        Treadmill.steps_taken += 1
        Treadmill.actions_seen.append(float(np.ravel(action)[0]))
        time.sleep(self.seconds) if self.seconds else None
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), self.pay, self.terminates, False, {}


class Ledge(gym.Env):
    """Action 0 stays, and action 1 steps off, which ends the episode."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.array([min(self.time / 20, 1)], np.float32), 1.0, bool(action), False, {}


def gears(continuous=False, mixed=False):
    """Offsets on both sides, a Dict, and lopsided bounds."""
    seen = spaces.Dict({"gear": spaces.Discrete(3, start=1), "noise": spaces.Box(100, 101, (1,))})
    if mixed:
        parts = gears(continuous=True), gears()
        actions = spaces.Tuple([part.action_space for part in parts])
        return Quiz(seen, actions, lambda obs: tuple(part.answer(obs) for part in parts))
    if not continuous:
        return Quiz(seen, spaces.Discrete(3, start=-1), lambda shown: shown["gear"] - 2)
    return Quiz(seen, spaces.Box(10, 14, (1,)), lambda shown: np.array([10.0 + shown["gear"]]))


class Slider(gym.Env):
    """A point on a line, which starts at 1 and is moved by a tenth of the action."""

    observation_space, action_space = spaces.Box(-5, 5, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.place = np.ones(1, np.float32)
        return self.place, {}

    def step(self, action):
        self.place = self.place + 0.1 * np.clip(action, -1, 1).astype(np.float32)
        return self.place, -abs(self.place[0]), False, False, {}


class Function(Reward):
    def __init__(self, env, function, ending=0.0):
        super().__init__(env.observation_space, env.action_space, "s,a")
        self.function, self.ending = function, ending

    def evaluate(self, observations, actions, next_observations):
        return self.function(observations, actions[""].reshape(-1))

    def on_ending(self, final_observations):
        return super().on_ending(final_observations) + self.ending


class Blind(gym.Wrapper):
    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, np.nan, *rest


gym.register("test/Treadmill-v0", Treadmill, max_episode_steps=3)
gym.register("test/Ledge-v0", Ledge, max_episode_steps=20)
gym.register("test/Slider-v0", Slider, max_episode_steps=40)
gym.register("test/Gears-v0", gears, max_episode_steps=10)
gym.register("test/Pictures-v0", picture_quiz, max_episode_steps=10)
gym.register("test/Awkward-v0", awkward_quiz, max_episode_steps=10)
