"""Samples a second of imitation's cloning, with a 32 × 32 tanh network, which is its default."""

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
data, batch_size, updates = np.load(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
observations, actions = data["observations"], data["actions"]
trainer = BC(
    observation_space=gym.spaces.Box(-np.inf, np.inf, observations.shape[1:]),
    action_space=gym.spaces.Box(-2, 2, actions.shape[1:]) if actions.ndim == 2 else gym.spaces.Discrete(2),
    demonstrations=Transitions(
        observations, actions, np.array([{}] * len(actions)), observations, np.zeros(len(actions), bool)
    ),
    batch_size=batch_size,
    rng=np.random.default_rng(0),
    custom_logger=configure(format_strs=[]),
    device="cpu",
)
trainer.train(n_batches=20, progress_bar=False)
start = time.process_time()
trainer.train(n_batches=updates, progress_bar=False)
print(json.dumps({"samples_per_second": updates * batch_size / (time.process_time() - start)}))
