"""A person at the keyboard as a policy."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from irlkit.data.spaces import Leaves
from irlkit.envs.env_table import has_table
from irlkit.errors import IrlkitError
from irlkit.experts.callables import checked_action
from irlkit.experts.key_maps import NO_KEY, KeyMap, key_map_for
from irlkit.experts.window import Window
from irlkit.models.policy import InterveningExpert, stack
from irlkit.rollout import DiscardEpisode, StopRecording

_HELP = "P pause     Backspace discard episode     + / - speed     Esc finish"
_SPEED_KEYS = {"+": 1.25, "=": 1.25, "[+]": 1.25, "-": 0.8, "[-]": 0.8}
_CONTROLS = {"p", "backspace", "escape", *_SPEED_KEYS}


@contextmanager
def open_keyboard(env: gym.Env, keys: Mapping[str, Any] | None, speed: float) -> Iterator["Keyboard"]:
    key_map = key_map_for(env, keys)
    if speed <= 0:
        raise IrlkitError(f"The speed must be above 0, not {speed}.")
    if env.render_mode != "rgb_array" or "rgb_array" not in env.metadata.get("render_modes", ()):
        raise IrlkitError('The keyboard expert needs an environment with render_mode="rgb_array".')
    with closing(Window(f"irlkit: {env.spec.id if env.spec else 'recording'}")) as window:
        actions = {key if key == NO_KEY else window.canonical(key): a for key, a in key_map.actions.items()}
        if taken := sorted(_CONTROLS & actions.keys()):
            raise IrlkitError(f"The key {taken[0]} controls the recording ({_HELP}). Map another.")
        yield Keyboard(env, window, replace(key_map, actions=actions), speed)


class Keyboard(InterveningExpert):
    """Each episode waits for the first key. Where no action means "no key", the last one is repeated,
    except in tabular worlds, which wait for a key at every step."""

    def __init__(self, env: gym.Env, window: Window, key_map: KeyMap, speed: float) -> None:
        super().__init__(env.observation_space, env.action_space)
        self._env, self._window, self._key_map, self._speed = env, window, key_map, speed
        self._by_turns = has_table(env) and key_map.action([]) is None
        self._paused, self._waiting = False, True
        self._episode = self._step = 0
        self._last_action: Any = None
        self._last_time = 0.0
        self._overseeing = self._in_control = False

    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        self._waiting = bool(starts[0]) or self._by_turns
        return self._action_of(self._next_keys(starts)), None

    def correct(self, observations: Leaves, starts: np.ndarray) -> Leaves | None:
        """The learner drives, except while an action's key is down or Tab has taken control."""
        self._overseeing, self._waiting = True, self._in_control and self._by_turns
        keys = self._next_keys(starts)
        if not keys and not (
            self._in_control and (self._key_map.action([]) is not None or self._last_action is not None)
        ):
            return None
        return self._action_of(keys)

    def _next_keys(self, starts: np.ndarray) -> list[str]:
        if starts[0]:
            self._episode, self._step = self._episode + 1, 0
        tapped = self._wait_for_next_step()
        self._step += 1
        # A tap shorter than a frame still counts.
        return [key for key in (*self._window.held, *tapped) if key in self._key_map.actions]

    def _action_of(self, keys: list[str]) -> Leaves:
        action = self._key_map.action(keys)
        self._last_action = self._last_action if action is None else action
        return stack([checked_action(self.action_space, self._last_action)])

    def _wait_for_next_step(self) -> list[str]:
        frame: np.ndarray = np.asarray(self._env.render())
        legend = [
            ("no key" if key == NO_KEY else key, str(action)) for key, action in self._key_map.actions.items()
        ]
        tapped: list[str] = []
        while True:
            self._window.draw(frame, legend, self._status(), _HELP)
            tapped += [key for key in self._window.pressed() if self._handle(key)]
            period = 1 / (self._env.metadata.get("render_fps", 30) * self._speed)
            is_their_turn = self._by_turns and (self._in_control or not self._overseeing)
            remaining = 0 if is_their_turn else self._last_time + period - time.monotonic()
            if self._paused or self._waiting:
                remaining = 0.02
            elif remaining <= 0:
                self._last_time = time.monotonic()
                return tapped
            time.sleep(min(remaining, 0.02))

    def _handle(self, key: str) -> bool:
        """Act on a control key; say whether the key is an action."""
        if key == "escape":
            raise StopRecording
        if key == "backspace":
            self._episode, self._paused = self._episode - 1, False
            raise DiscardEpisode
        if key == "p":
            self._paused = not self._paused
        if key == "tab" and self._overseeing:
            self._in_control, self._waiting = not self._in_control, False
        self._speed *= _SPEED_KEYS.get(key, 1)
        is_action = key in self._key_map.actions and not self._paused
        self._waiting = self._waiting and not is_action
        return is_action

    def _status(self) -> str:
        prompt = "PAUSED" if self._paused else "Press a key to move" if self._waiting else ""
        if self._overseeing and not prompt:
            prompt = "You drive (Tab: let go)" if self._in_control else "Learner drives (Tab: take over)"
        return f"Episode {self._episode}     step {self._step}     speed {self._speed:.2f}×     {prompt}"
