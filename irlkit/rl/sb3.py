"""A Stable-Baselines3 model that sees packed observations and actions in a network's units.

Its own `learn` is never called. That loop rounds budgets up, restarts schedules at each call, reseeds the
process, ignores a Discrete's start, and stores actions that the environment never got.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Space
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor
from torch.distributions import Distribution

from irlkit.errors import Diverged
from irlkit.models.encoder import Encoder
from irlkit.models.networks import ACTIVATIONS
from irlkit.models.neural_policy import PolicyNetwork

Model = TypeVar("Model", bound=BaseAlgorithm)


class SpacesOnly(gym.Env):
    """A model takes its spaces from an environment."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space


class Extractor(BaseFeaturesExtractor):
    def __init__(self, observation_space: Space, encoder: Encoder) -> None:
        super().__init__(observation_space, encoder.size)
        self.encoder = copy.deepcopy(encoder)

    def forward(self, packed: Tensor) -> Tensor:
        return self.encoder.convolve(packed)


def model_like(
    kind: type[Model],
    network: PolicyNetwork,
    action_space: Space,
    device: torch.device,
    **settings: Any,
) -> Model:
    """With an actor and a critic of the network's shape."""
    policy_kwargs = {
        "net_arch": list(network.hidden),
        "activation_fn": ACTIVATIONS[network.activation],
        "features_extractor_class": Extractor,
        "features_extractor_kwargs": {"encoder": network.encoder},
        "share_features_extractor": False,
        "optimizer_kwargs": {"fused": True},
    }
    env = SpacesOnly(Box(-np.inf, np.inf, (sum(network.encoder.packed_sizes),)), action_space)
    model = kind("MlpPolicy", env, policy_kwargs=policy_kwargs, device=device, **settings)
    model.set_logger(Logger(None, []))  # Its default makes a temporary folder.
    return model


def share_statistics(model: BaseAlgorithm, encoder: Encoder) -> None:
    for part in model.policy.modules():
        if isinstance(part, Extractor):
            for theirs, ours in zip(part.encoder.buffers(), encoder.buffers(), strict=True):
                theirs.copy_(ours)


@contextmanager
def training(rng: np.random.Generator) -> Iterator[None]:
    """Seed the global generator that SB3 shuffles with, and spare it torch's slow checks of distributions."""
    before, checks = np.random.get_state(), Distribution._validate_args  # noqa: NPY002
    np.random.seed(rng.integers(2**31))  # noqa: NPY002
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        np.random.set_state(before)  # noqa: NPY002
        Distribution.set_default_validate_args(checks)


def logged(model: BaseAlgorithm, **names: str) -> dict[str, float]:
    """What the last update recorded, under irlkit's names."""
    values = model.logger.name_to_value
    metrics = {
        ours: float(values[f"train/{theirs}"])
        for ours, theirs in names.items()
        if f"train/{theirs}" in values
    }
    if not np.isfinite(list(metrics.values())).all():
        raise Diverged("the loss is not finite")
    return metrics
