"""imitation's GAIL on its published settings, from nothing or a clone, until it scores 0.9 or is cut off."""

import sys

import numpy as np
import torch
from imitation.algorithms.adversarial.gail import GAIL
from imitation.algorithms.bc import BC
from imitation.data.types import Transitions
from imitation.policies.base import FeedForward32Policy, NormalizeFeaturesExtractor
from imitation.rewards.reward_nets import BasicRewardNet, NormalizedRewardNet
from imitation.util.logger import configure
from imitation.util.networks import RunningNorm
from imitation.util.util import make_vec_env
from imitation_common import Scoreboard, published
from stable_baselines3 import PPO

data, env_id, seed, ceiling = np.load(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
clones, most_seconds = sys.argv[5] == "True", float(sys.argv[6])
hopper = env_id.startswith("Hopper")
settings = published("gail_seals_hopper" if hopper else "gail_seals_half_cheetah")
count = len(data["actions"])
settings["algorithm_kwargs"]["demo_batch_size"] = min(settings["algorithm_kwargs"]["demo_batch_size"], count)

envs = make_vec_env(env_id, rng=np.random.default_rng(seed), n_envs=8)
network = {"activation_fn": torch.nn.ReLU, "net_arch": {"pi": [64, 64], "vf": [64, 64]}} if hopper else {}
learner = PPO(
    "MlpPolicy" if hopper else FeedForward32Policy,
    envs,
    n_steps=settings["rl"]["batch_size"] // envs.num_envs,
    policy_kwargs={"features_extractor_class": NormalizeFeaturesExtractor, **network},
    seed=seed,
    device="cpu",
    **settings["rl"]["rl_kwargs"],
)
reward = BasicRewardNet(envs.observation_space, envs.action_space, normalize_input_layer=RunningNorm)
demonstrations = Transitions(
    data["observations"],
    data["actions"].astype(np.float32),
    np.array([{}] * count),
    data["next_observations"],
    np.zeros(count, bool),
)
trainer = GAIL(
    demonstrations=demonstrations,
    venv=envs,
    gen_algo=learner,
    reward_net=NormalizedRewardNet(reward, RunningNorm),
    allow_variable_horizon=True,
    custom_logger=configure(format_strs=[]),
    **settings["algorithm_kwargs"],
)
with Scoreboard(env_id, *data["anchors"]) as board:
    if clones:
        BC(
            observation_space=envs.observation_space,
            action_space=envs.action_space,
            policy=learner.policy,
            demonstrations=demonstrations,
            rng=np.random.default_rng(seed),
            custom_logger=configure(format_strs=[]),
            device="cpu",
        ).train(n_batches=1000, progress_bar=False)
    while learner.num_timesteps < ceiling and board.seconds < most_seconds:
        trainer.train(6 * trainer.gen_train_timesteps)
        board.check(learner.policy, learner.num_timesteps)
