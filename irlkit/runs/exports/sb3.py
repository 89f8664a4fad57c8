"""A network as a Stable-Baselines3 model that takes the environment's raw observations.

Standardisation and the actions' scale are folded into the first and last layers, so the file needs neither
VecNormalize nor irlkit. Only a policy on images needs irlkit installed, for its convolutions.
"""

import copy
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, MultiBinary, Space, Tuple
from scipy.linalg import block_diag
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from irlkit.data.spaces import Categories, Leaves, category_ranges, leaves, scalar_count, unflatten
from irlkit.errors import IrlkitError
from irlkit.files import SIGNATURE
from irlkit.models.encoder import Encoder, Standardise, has_images
from irlkit.models.heads import GaussianHead
from irlkit.models.networks import ACTIVATIONS, copy_weights, linear_layers, seeded
from irlkit.models.neural_policy import NetworkStep, PolicyNetwork
from irlkit.models.pictures import is_image
from irlkit.models.policy import Policy, Step
from irlkit.rl.sb3 import SpacesOnly

_BY_SOLVER: dict[tuple[str | None, str], Any] = {
    ("a2c", "plain"): A2C,
    ("td3", "squashed"): TD3,
    ("ddpg", "squashed"): DDPG,
}
_BY_STYLE: dict[str, Any] = {"plain": PPO, "squashed": SAC, "greedy": DQN}


class PixelExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space: Space) -> None:
        encoder = Encoder(observation_space)
        super().__init__(observation_space, encoder.size)
        self.encoder = encoder

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder({"": images})


def write_sb3(policy: Policy, solver: str | None, path: Path) -> tuple[str, Step]:
    """Write the file. Return the name of the call that opens it, and the file opened by that call."""
    module = policy.as_module()
    if not isinstance(module, NetworkStep) or module.state_size:
        what = "a policy that carries a state" if module else "a policy that is not a network"
        raise IrlkitError(
            f"Stable-Baselines3 cannot express {what}. Export to ONNX, with a name ending in .onnx."
        )
    network = module.network
    if obstacle := _obstacle(network):
        raise IrlkitError(
            f"Stable-Baselines3 cannot express {obstacle}. Export to ONNX, with a name ending in .onnx."
        )
    # A clone that beat its solver keeps its own form.
    kind = _BY_SOLVER.get((solver, network.style), _BY_STYLE[network.style])
    form: dict[str, Any] = {
        "net_arch": list(network.hidden),
        "activation_fn": ACTIVATIONS[network.activation],
    }
    if has_images(network.observation_space):
        form["features_extractor_class"] = PixelExtractor
    if has_images(network.observation_space) or is_image_space(network.observation_space):
        form["normalize_images"] = False
    name = "MultiInputPolicy" if isinstance(network.observation_space, Dict) else "MlpPolicy"
    with seeded(0), torch.no_grad():
        env = SpacesOnly(network.observation_space, network.action_space)
        is_large = len(network.observation_space.shape or ()) > 1
        buffer = {} if network.style == "plain" else {"buffer_size": 10_000 if is_large else 10**6}
        model = kind(name, env, policy_kwargs=form, device="cpu", **buffer)
        _fill(model.policy, copy.deepcopy(network))
    with path.open("wb") as file:
        model.save(file)
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = SIGNATURE.encode()
    with seeded(0), path.open("rb") as written:
        loaded = kind.load(written, device="cpu")

    def step(obs: Leaves, state: None) -> tuple[Leaves, None]:
        return {"": loaded.predict(unflatten(network.observation_space, obs), deterministic=True)[0]}, None

    return f"stable_baselines3.{kind.__name__}.load", step


def _obstacle(network: PolicyNetwork) -> str | None:
    if network.masks.is_incomplete:
        return "masks of the available actions"
    if network.components > 1:
        return "a mixture"
    if network.style not in _BY_STYLE or network.camera != "cnn":
        return "a flow policy, or keypoints"
    if network.representation:
        return "angles, relative or two-valued actions (fit with --angles none --relative none --no-snap)"
    if network.encoder.user_network:
        return "your own network"
    obs_space, action_space = network.observation_space, network.action_space
    parts = list(obs_space.values()) if isinstance(obs_space, Dict) else [obs_space]
    if any(isinstance(space, Dict | Tuple) for space in (*parts, action_space)):
        return "nested observations, or actions in several parts"
    if isinstance(obs_space, Dict) and any(is_image(part) or is_image_space(part) for part in parts):
        return "this network's way of joining images with other observations"
    for leaf in (*parts, action_space):
        if isinstance(leaf, Categories) or (not isinstance(leaf, Box) and category_ranges(leaf)[0].any()):
            return f"{leaf}, whose values do not count from 0"
    if isinstance(action_space, MultiBinary) or (
        isinstance(action_space, Box)
        and not (action_space.is_bounded() and action_space.low.dtype.kind == "f")
    ):
        return f"this network's actions in {action_space}"
    if any(
        isinstance(part, Standardise) and (part.mean.abs() > 1e4 * part.scale).any()
        for part in network.encoder.parts
    ):
        return "observations that vary so little for their size, in single precision"
    return None


def _fill(policy: Any, network: PolicyNetwork) -> None:
    first, last, (head,) = network.layers[0], network.layers[-1], network.heads.values()
    if has_images(network.observation_space):
        for part in policy.modules():
            if isinstance(part, PixelExtractor):
                part.encoder.load_state_dict(network.encoder.state_dict())
    else:
        matrix, offset = _encoder_as_affine(network)
        if policy.observation_space.shape != (shape := network.observation_space.shape):
            # SB3 takes any three axes of bytes for a picture, however small, and puts its channels first.
            matrix = matrix.unflatten(1, shape).movedim(3, 1).flatten(1)
        first.bias.data = (first.bias + first.weight.double() @ offset).float()
        first.weight.data = (first.weight.double() @ matrix).float()
    if network.style == "plain":
        if isinstance(head, GaussianHead):
            last.weight.data = (head.scale[:, None] * last.weight).float()
            last.bias.data = (head.centre + head.scale * last.bias).float()
            policy.log_std.copy_(head.log_std + head.scale.log())
        copy_weights(network.layers, linear_layers(policy.mlp_extractor.policy_net, policy.action_net))
    elif network.style == "greedy":
        for values in (policy.q_net, policy.q_net_target):
            copy_weights(network.layers, linear_layers(values.q_net))
    elif hasattr(policy, "actor_target"):
        for actor in (policy.actor, policy.actor_target):
            copy_weights(network.layers, linear_layers(actor.mu))
    else:
        copy_weights(network.layers, linear_layers(policy.actor.latent_pi, policy.actor.mu))
        nn.init.zeros_(policy.actor.log_std.weight)
        policy.actor.log_std.bias.copy_(head.log_std)


def _encoder_as_affine(network: PolicyNetwork) -> tuple[Tensor, Tensor]:
    """(A, b) such that irlkit's features are A · SB3's + b."""
    blocks, offsets = [], []
    for part, leaf in zip(network.encoder.parts, leaves(network.observation_space).values(), strict=True):
        if isinstance(part, Standardise):
            blocks.append(np.diag(1 / part.scale.numpy()))
            offsets.append(-(part.mean / part.scale).numpy())
        elif isinstance(leaf, MultiBinary):  # A bit x is the pair (1 − x, x) here.
            blocks.append(np.kron(np.eye(scalar_count(leaf)), [[-1], [1]]))
            offsets.append(np.tile([1.0, 0.0], scalar_count(leaf)))
        else:
            blocks.append(np.eye(size := category_ranges(leaf)[1].sum()))
            offsets.append(np.zeros(size))
    return torch.from_numpy(block_diag(*blocks)), torch.from_numpy(np.concatenate(offsets))
