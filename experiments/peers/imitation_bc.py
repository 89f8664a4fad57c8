"""imitation's cloning on its defaults, stopped from outside as soon as it is as good as irlkit's clone."""

import json
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from imitation.algorithms.bc import BC
from imitation.data.types import Transitions
from imitation.util.logger import configure

torch.set_num_threads(1)
data, name, seed = np.load(sys.argv[1]), sys.argv[2], int(sys.argv[3])
target, ceiling = float(sys.argv[4]), float(sys.argv[5])
obs, actions, envs = data["observations"], data["actions"], [gym.make(name) for _ in data["seeds"]]
torch.manual_seed(seed)
trainer = BC(
    observation_space=envs[0].observation_space,
    action_space=envs[0].action_space,
    demonstrations=Transitions(
        obs, actions, np.array([{}] * len(actions)), obs, np.zeros(len(actions), bool)
    ),
    rng=np.random.default_rng(seed),
    custom_logger=configure(format_strs=[]),
    device="cpu",
)


def mean_return() -> float:
    obs = np.array([env.reset(seed=int(seed))[0] for env, seed in zip(envs, data["seeds"], strict=True)])
    total, running = 0.0, np.ones(len(envs), bool)
    while running.any():
        actions, _ = trainer.policy.predict(obs, deterministic=True)
        for i in np.flatnonzero(running):
            obs[i], reward, terminated, truncated, _ = envs[i].step(actions[i])
            total += reward
            running[i] = not (terminated or truncated)
    return total / len(envs)


seconds, updates, reached = 0.0, 0, False
while not reached and seconds < ceiling:
    more, start = max(100, updates // 2), time.process_time()
    trainer.train(n_batches=more, progress_bar=False)
    seconds += time.process_time() - start
    updates += more
    reached = bool(mean_return() >= target)
print(json.dumps({"seconds": seconds, "updates": updates, "reached": reached}))
