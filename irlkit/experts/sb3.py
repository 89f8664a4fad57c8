"""A Stable-Baselines3 zip as an expert. Its policy is rebuilt without running the pickles in it."""

import base64
import io
import json
import pickle
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.spaces import Dict, Discrete, Space
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common import torch_layers
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecTransposeImage

from irlkit.data.inert_pickle import StandIn, as_array, name_of, read_inertly
from irlkit.data.limits import check_zip
from irlkit.data.spaces import Leaves, flatten, leaves, unflatten
from irlkit.errors import IrlkitError, warn
from irlkit.files import PathLike
from irlkit.models.networks import seeded, threads_for
from irlkit.models.policy import Policy


def load_sb3_expert(path: Path, env: gym.Env, vecnormalize: PathLike | None, trust: bool) -> Policy:
    archive = Archive.read(path)
    if vecnormalize is None and (vecnormalize := statistics_beside(path)):
        warn(f"Using the observation statistics in {vecnormalize}. To do without, pass --vecnormalize none.")
    if vecnormalize is None and archive.used_vecnormalize:
        raise IrlkitError(
            f"{path} was trained under VecNormalize and would act badly without its statistics. Give them with "
            "--vecnormalize FILE; if only rewards were normalised, pass --vecnormalize none."
        )
    statistics = None if vecnormalize in (None, "none") else Statistics.read(Path(vecnormalize or ""))
    network = archive.policy(_sb3_space(env.observation_space), _sb3_space(env.action_space), trust)
    return SB3Expert(env, network, statistics)


class SB3Expert(Policy):
    def __init__(self, env: gym.Env, network: BasePolicy, statistics: "Statistics | None") -> None:
        super().__init__(env.observation_space, env.action_space)
        self._network, self._statistics = network, statistics

    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        from_zero = {
            path: observations[path] - _start(leaf) for path, leaf in leaves(self.observation_space).items()
        }
        batch = unflatten(self.observation_space, from_zero)
        if self._statistics:
            batch = self._statistics.normalise(batch)
        with threads_for(heavy=False):
            if deterministic:
                actions, state = self._network.predict(batch, state, starts, deterministic=True)
            else:
                with seeded(int(self.rng.integers(2**31))):
                    actions, state = self._network.predict(batch, state, starts, deterministic=False)
        return flatten(self.action_space, actions + _start(self.action_space)), state


def _start(leaf: Space) -> Any:
    """A discrete space's first value. SB3 counts from zero, wherever the space starts."""
    return getattr(leaf, "start", 0)


def _sb3_space(space: Any) -> Any:
    if isinstance(space, Dict):
        return Dict([(key, _sb3_space(part)) for key, part in space.items()])
    if is_image_space(space) and not is_image_space_channels_first(space):
        return VecTransposeImage.transpose_space(space)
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
_TRAINING_ONLY = ("optimizer_class", "optimizer_kwargs", "sde_net_arch")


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

    @property
    def used_vecnormalize(self) -> bool:
        """Whether the file shows signs of VecNormalize. Only on-policy algorithms leave any."""
        return (
            "n_steps" in self.data
            and "buffer_size" not in self.data
            and bool(self.data.get("_last_original_obs"))
        )

    def policy(self, observation_space: spaces.Space, action_space: spaces.Space, trust: bool) -> BasePolicy:
        try:
            policy_class = _POLICIES.get(name_of(self._field("policy_class")))
            if policy_class is None:
                raise NeedsTrust(self.path, "its policy class is not one of Stable-Baselines3's own")
            stored = self._field("policy_kwargs")
            options = {key: self._vetted(value) for key, value in stored.items() if key not in _TRAINING_ONLY}
        except NeedsTrust:
            if not trust:
                raise
            policy_class, options = (self._unpickled(key) for key in ("policy_class", "policy_kwargs"))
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
                    f"{str(error).strip().splitlines()[-1].strip()}"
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

    def _vetted(self, value: Any) -> Any:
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


@dataclass(frozen=True)
class Statistics:
    """The observation statistics in a VecNormalize file."""

    by_key: dict[str | None, tuple[np.ndarray, np.ndarray]]
    """Mean and deviation for each normalised key of a Dict, or under None for a plain space."""
    clip: float

    @classmethod
    def read(cls, path: Path) -> Self:
        pickled = read_inertly(path.read_bytes(), str(path))
        try:
            state = pickled.state
            running = state["obs_rms"] if state["norm_obs"] else {}
            by_key = {
                key: (
                    as_array(each.state["mean"]),
                    np.sqrt(as_array(each.state["var"]) + as_array(state["epsilon"])),
                )
                for key, each in ({None: running} if isinstance(running, StandIn) else running).items()
            }
            return cls(by_key, float(as_array(state["clip_obs"])))
        except (AttributeError, LookupError, TypeError, ValueError):
            raise IrlkitError(f"{path} does not hold VecNormalize statistics.") from None

    def normalise(self, observations: Any) -> Any:
        if isinstance(observations, dict):
            return {key: self._apply(key, values) for key, values in observations.items()}
        return self._apply(None, observations)

    def _apply(self, key: str | None, values: np.ndarray) -> np.ndarray:
        if key not in self.by_key:
            return values
        mean, deviation = self.by_key[key]
        if mean.shape != values.shape[1:]:
            raise IrlkitError(
                f"The VecNormalize statistics have shape {mean.shape}, but the observations have {values.shape[1:]}."
            )
        return np.clip((values - mean) / deviation, -self.clip, self.clip).astype(np.float32)


def statistics_beside(model: Path) -> Path | None:
    """Find a VecNormalize file that is named after the model, or laid out as RL Zoo does."""
    candidates = model.with_name(f"{model.stem}_vecnormalize.pkl"), model.with_suffix("") / "vecnormalize.pkl"
    return next((path for path in candidates if path.is_file()), None)
