"""A Stable-Baselines3 zip as an expert. Its policy is rebuilt without running the pickles in it."""

import base64
import io
import json
import pickle
import warnings
import zipfile
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Space
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common import torch_layers
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecTransposeImage

from irlkit.data.inert_pickle import StandIn, as_array, name_of, read_inertly
from irlkit.data.limits import check_zip
from irlkit.data.spaces import Leaves, flatten, leaves, mismatch_either_way, unflatten
from irlkit.errors import IrlkitError, describe_error
from irlkit.experts.callables import UserPolicy, check_bounds
from irlkit.experts.vecnormalize import Statistics, statistics_for
from irlkit.models.networks import seeded, threads_for
from irlkit.models.policy import Policy
from irlkit.training.algorithm import ExpertOptions


def load_sb3_expert(path: Path, env: gym.Env, options: ExpertOptions) -> Policy:
    archive = Archive.read(path)
    env_spaces = {"observation": _sb3_space(env.observation_space), "action": _sb3_space(env.action_space)}
    for kind, space in env_spaces.items():
        if (stored := archive.space(f"{kind}_space")) is None:
            continue
        if mismatch_either_way(stored, space):
            raise IrlkitError(
                f"{path} was made for the {kind} space {stored}, and the environment's is {space}."
            )
        if not options.ignore_bounds:
            check_bounds(kind, stored, space, str(path))
    statistics = statistics_for(path, options.vecnormalize, env.observation_space, archive.was_normalised)
    network = archive.policy(env_spaces["observation"], env_spaces["action"], options.trust)
    return SB3Expert(env, network, statistics, archive.data)


class SB3Expert(UserPolicy):
    """Acts as the model's own `predict` does after SB3's `load`."""

    def __init__(
        self, env: gym.Env, network: BasePolicy, statistics: Statistics | None, data: dict[str, Any]
    ) -> None:
        super().__init__(env, network, network.predict)
        self._statistics = statistics
        self._uses_sde = data.get("use_sde", False)
        self._exploration_rate = data.get("exploration_rate", 0.0)

    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        from_zero = {
            path: observations[path] - _start(leaf) for path, leaf in leaves(self.observation_space).items()
        }
        obs = unflatten(self.observation_space, from_zero)
        if self._statistics:
            obs = self._statistics.normalise(obs)
        with (
            threads_for(heavy=False),
            nullcontext() if deterministic else seeded(int(self.rng.integers(2**31))),
        ):
            if self._uses_sde and starts.any():
                self._expert.reset_noise()  # Until then, the noise is that of an untrained policy.
            actions, state = self._ask(
                obs, False, slice(None), state=state, episode_start=starts, deterministic=deterministic
            )
        if (
            not deterministic
            and isinstance(self.action_space, Discrete)
            and self.rng.random() < self._exploration_rate
        ):
            actions = self.rng.integers(self.action_space.n, size=len(starts))
        return flatten(self.action_space, actions + _start(self.action_space)), state


def _start(leaf: Space) -> Any:
    """A discrete space's first value. SB3 counts from zero, wherever the space starts."""
    return getattr(leaf, "start", 0)


def _sb3_space(space: Any) -> Any:
    if isinstance(space, Dict):
        return Dict([(key, _sb3_space(part)) for key, part in space.items()])
    if is_image_space(space) and not is_image_space_channels_first(space):
        return VecTransposeImage.transpose_space(space)
    if isinstance(space, MultiDiscrete):
        return MultiDiscrete(space.nvec)
    return Discrete(space.n) if isinstance(space, Discrete) else space


def _by_name(*classes: Any) -> dict[str, Any]:
    return {f"{each.__module__}.{each.__name__}": each for each in classes}


# A2C shares PPO's policies, and DDPG shares TD3's.
_POLICIES = _by_name(
    *(policy for algorithm in (PPO, DQN, SAC, TD3) for policy in algorithm.policy_aliases.values())
)
_PARTS = _by_name(
    torch_layers.FlattenExtractor,
    torch_layers.NatureCNN,
    torch_layers.CombinedExtractor,
    *(getattr(torch.nn, name) for name in torch.nn.modules.activation.__all__),
)
_TRAINING_ONLY = ("optimizer_class", "optimizer_kwargs", "sde_net_arch", "device")


class NeedsTrust(IrlkitError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(
            f"{path} cannot be read without running code from it: {reason}. If you trust its source, add --trust."
        )


@dataclass(frozen=True)
class Archive:
    path: Path
    data: dict[str, Any]
    weights: bytes

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            check_zip(path)
            with zipfile.ZipFile(path) as archive:
                return cls(path, dict(json.loads(archive.read("data"))), archive.read("policy.pth"))
        except (zipfile.BadZipFile, KeyError, json.JSONDecodeError, TypeError) as error:
            raise IrlkitError(f"{path} is not a model saved by Stable-Baselines3: {error}") from None

    def space(self, key: str) -> Space | None:
        """The stored observation or action space; None if it is not one that can be read without running code."""
        try:
            return _sb3_space(_space_of(self._field(key)))
        except (AssertionError, AttributeError, LookupError, TypeError, ValueError):
            return None

    @property
    def was_normalised(self) -> bool | None:
        """Whether it was trained under VecNormalize; None if the file does not tell."""
        if not self.data.get("_last_obs"):
            return None
        if "buffer_size" not in self.data:  # On-policy algorithms keep the raw observation only then.
            return bool(self.data.get("_last_original_obs"))
        # Off-policy ones always keep it. A last observation beyond the bounds gives them away.
        if isinstance(space := self.space("observation_space"), Box):
            with suppress(TypeError, ValueError):
                last, raw = (as_array(self._field(key)) for key in ("_last_obs", "_last_original_obs"))
                if (raw.clip(space.low, space.high) == raw).all() and (
                    last.clip(space.low, space.high) != last
                ).any():
                    return True
        return None

    def policy(self, observation_space: Space, action_space: Space, trust: bool) -> BasePolicy:
        try:
            policy_class = _POLICIES.get(name_of(self._field("policy_class")))
            if policy_class is None:
                raise NeedsTrust(self.path, "its policy class is not one of Stable-Baselines3's own")
            stored = self._field("policy_kwargs")
            options = {key: self._vetted(value) for key, value in stored.items() if key not in _TRAINING_ONLY}
        except NeedsTrust:
            if not trust:
                raise
            policy_class, stored = (self._unpickled(key) for key in ("policy_class", "policy_kwargs"))
            options = {key: value for key, value in stored.items() if key not in _TRAINING_ONLY}
        if issubclass(policy_class, PPO.policy_aliases["MlpPolicy"]):
            options["use_sde"] = self.data.get("use_sde", False)
        try:
            weights = torch.load(io.BytesIO(self.weights), map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError):
            raise IrlkitError(
                f"The policy.pth in {self.path} is damaged, or holds more than weights."
            ) from None
        weights = _without_shared_layers(weights, options)
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            try:
                policy = policy_class(observation_space, action_space, lambda _: 0.0, **options)
                missing = policy.load_state_dict(weights, strict=False).missing_keys
            except (RuntimeError, AssertionError, TypeError, AttributeError, NotImplementedError) as error:
                raise IrlkitError(
                    f"{self.path} was not trained on spaces like {observation_space} and {action_space}: "
                    f"{describe_error(error).splitlines()[-1].strip()}"
                ) from error
        # Old files lack these two, which are other names for `features_extractor`.
        if missing := [
            key for key in missing if not key.startswith(("pi_features_extractor", "vf_features_extractor"))
        ]:
            raise IrlkitError(
                f"{self.path} lacks the weights {missing[0]}, so it does not fit this environment."
            )
        return policy

    def _field(self, key: str) -> Any:
        pickled = self._pickle_of(key)
        return self.data.get(key, {}) if pickled is None else read_inertly(pickled, f"{key} in {self.path}")

    def _unpickled(self, key: str) -> Any:
        pickled = self._pickle_of(key)
        try:
            return self.data[key] if pickled is None else pickle.loads(pickled)
        except (ImportError, AttributeError) as error:
            raise IrlkitError(f"{self.path} needs code that is not installed here: {error}") from error

    def _pickle_of(self, key: str) -> bytes | None:
        value = self.data.get(key)
        return (
            base64.b64decode(value[":serialized:"])
            if isinstance(value, dict) and ":serialized:" in value
            else None
        )

    def _vetted(self, value: object) -> Any:
        """Plain data, with the names of known classes replaced by the classes."""
        if isinstance(value, dict):
            return {key: self._vetted(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._vetted(item) for item in value]
        if name_of(value) in _PARTS:
            return _PARTS[name_of(value)]
        if isinstance(value, type | StandIn):
            raise NeedsTrust(self.path, f"its policy uses {name_of(value) or 'a class or object of its own'}")
        return value


def _space_of(pickled: StandIn) -> Space:
    """Rebuild a pickled space of Gymnasium or Gym from its numbers."""
    state = pickled.state
    match pickled.name.rpartition(".")[2]:
        case "Box":
            low, high = as_array(state["low"]), as_array(state["high"])
            return Box(low, high, dtype=low.dtype.type)
        case "Discrete":
            return Discrete(int(as_array(state["n"])))
        case "MultiDiscrete":
            return MultiDiscrete(as_array(state["nvec"]))
        case "Dict":
            parts = state["spaces"].items if isinstance(state["spaces"], StandIn) else state["spaces"]
            return Dict({key: _space_of(part) for key, part in parts.items()})
    raise ValueError(pickled.name)


def _without_shared_layers(
    weights: dict[str, torch.Tensor], options: dict[str, Any]
) -> dict[str, torch.Tensor]:
    """Give actor and critic each a copy of the first layers, which they could share before SB3 1.8."""
    shared = {key: value for key, value in weights.items() if key.startswith("mlp_extractor.shared_net.")}
    if not shared:
        return weights
    *widths, separate = (
        options["net_arch"] if isinstance(options["net_arch"][-1], dict) else [*options["net_arch"], {}]
    )
    options["net_arch"] = {side: [*widths, *separate.get(side, [])] for side in ("pi", "vf")}
    renamed = {key: value for key, value in weights.items() if not key.startswith("mlp_extractor.")}
    for key in weights.keys() - renamed.keys():
        _, branch, position, kind = key.split(".")
        for target in ("policy_net", "value_net") if key in shared else (branch,):
            offset = 0 if key in shared else 2 * len(widths)
            renamed[f"mlp_extractor.{target}.{int(position) + offset}.{kind}"] = weights[key]
    return renamed
