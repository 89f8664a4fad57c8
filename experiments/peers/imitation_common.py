"""imitation's published settings, and a clock that stops while a policy is scored."""

import json
import time
from importlib.resources import files

import gymnasium as gym
import numpy as np
import torch

torch.set_num_threads(1)


def published(name):
    return json.loads((files("imitation.scripts.config") / f"tuned_hps/{name}_best_hp_eval.json").read_text())


class Reached(Exception):
    pass


class Scoreboard:
    """Prints the curve as JSON on leaving. `check` ends the training once the score is 0.9."""

    def __init__(self, env_id, expert_return, random_return):
        self.envs = [gym.make(env_id) for _ in range(5)]
        self.expert_return, self.random_return = expert_return, random_return
        self.curve = []

    def __enter__(self):
        self.seconds, self.since = 0.0, time.process_time()
        return self

    def __exit__(self, kind, error, trace):
        print(json.dumps({"curve": self.curve}))
        return kind is Reached

    def check(self, policy, steps):
        self.seconds += time.process_time() - self.since
        total, playing = 0.0, {env: env.reset(seed=number)[0] for number, env in enumerate(self.envs)}
        while playing:
            actions = policy.predict(np.array(list(playing.values())), deterministic=True)[0]
            for env, action in zip(list(playing), actions, strict=True):
                playing[env], reward, terminated, truncated, _ = env.step(action)
                total += reward
                if terminated or truncated:
                    del playing[env]
        score = (total / len(self.envs) - self.random_return) / (self.expert_return - self.random_return)
        self.curve.append({"env_steps": steps, "seconds": self.seconds, "score": float(score)})
        if score >= 0.9:
            raise Reached
        self.since = time.process_time()
