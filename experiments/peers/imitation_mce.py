"""imitation's MCE IRL with its default optimiser, until its feature gap is as small as is asked."""

import json
import sys
import time

import numpy as np
import torch
from imitation.algorithms import mce_irl
from imitation.rewards.reward_nets import BasicRewardNet
from imitation.util.logger import configure
from seals.base_envs import TabularModelPOMDP

torch.set_num_threads(1)
data, wanted_gap = np.load(sys.argv[1]), float(sys.argv[2])
features, visits = data["features"].astype(np.float32), data["visits"]
env = TabularModelPOMDP(
    transition_matrix=data["transitions"],
    observation_matrix=features,
    reward_matrix=np.zeros(len(features)),
    horizon=int(data["horizon"]),
    initial_state_dist=data["initial"],
)
network = BasicRewardNet(env.observation_space, env.action_space, use_action=False, hid_sizes=[])
torch.nn.init.zeros_(next(network.parameters()))
trainer = mce_irl.MCEIRL(
    visits, env, network, np.random.default_rng(0), custom_logger=configure(format_strs=[])
)
start = time.process_time()
for iteration in range(1, 5001):  # noqa: B007
    _, found = trainer._train_step(torch.as_tensor(features))  # One iteration of `train`, less its logging.
    gap = np.linalg.norm((found - visits) @ features) / np.linalg.norm(visits @ features)
    if gap <= wanted_gap:
        break
print(json.dumps({"seconds": time.process_time() - start, "iterations": iteration, "gap": gap}))
