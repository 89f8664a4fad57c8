"""imitation's DAgger on its published settings, from one episode, until it scores 0.9 or runs out of steps."""

import sys
from tempfile import TemporaryDirectory

import numpy as np
import torch
from imitation.algorithms.bc import BC
from imitation.algorithms.dagger import ExponentialBetaSchedule, SimpleDAggerTrainer
from imitation.data import rollout
from imitation.data.wrappers import RolloutInfoWrapper
from imitation.policies.base import NormalizeFeaturesExtractor
from imitation.util.logger import configure
from imitation.util.util import make_vec_env
from imitation_common import Scoreboard, published
from stable_baselines3 import SAC
from stable_baselines3.common.policies import ActorCriticPolicy

ENV, width, settings = "HalfCheetah-v4", int(sys.argv[2]), published("dagger_seals_half_cheetah")
rng = np.random.default_rng(0)
torch.manual_seed(0)
envs = make_vec_env(ENV, rng=rng, n_envs=5, post_wrappers=[lambda env, _: RolloutInfoWrapper(env)])
spaces = {"observation_space": envs.observation_space, "action_space": envs.action_space}
expert = SAC.load(
    sys.argv[1],
    custom_objects={**spaces, "lr_schedule": lambda _: 0.0, "learning_rate": 0.0, "buffer_size": 1},
).policy
first = rollout.rollout(expert, envs, rollout.make_min_episodes(1), rng=rng, deterministic_policy=True)[:1]
logger = configure(format_strs=[])
cloning = BC(
    **spaces,
    policy=ActorCriticPolicy(
        **spaces,
        lr_schedule=lambda _: 0.0,
        net_arch=[width, width],
        activation_fn=torch.nn.Tanh if width == 32 else torch.nn.ReLU,
        features_extractor_class=NormalizeFeaturesExtractor,
    ),
    **{name: settings["bc"][name] for name in ("batch_size", "l2_weight", "optimizer_kwargs")},
    rng=rng,
    custom_logger=logger,
    device="cpu",
)
with TemporaryDirectory() as folder, Scoreboard(ENV, *map(float, sys.argv[3:5])) as board:
    trainer = SimpleDAggerTrainer(
        venv=envs,
        scratch_dir=folder,
        expert_policy=expert,
        expert_trajs=first,
        bc_trainer=cloning,
        beta_schedule=ExponentialBetaSchedule(settings["dagger"]["beta_schedule"]["decay_probability"]),
        rng=rng,
        custom_logger=logger,
    )
    training = {
        "n_epochs": settings["bc"]["train_kwargs"]["n_epochs"],
        "log_rollouts_venv": None,
        "progress_bar": False,
    }
    episodes = settings["dagger"]["rollout_round_min_episodes"]
    for steps in range(1000 * episodes, settings["dagger"]["total_timesteps"] + 1, 1000 * episodes):
        trainer.train(1, rollout_round_min_episodes=episodes, bc_train_kwargs=training)
        board.check(cloning.policy, steps)
