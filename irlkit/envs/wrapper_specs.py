"""Wrappers as data: a name and keyword arguments."""

import ast
import json
from dataclasses import dataclass, field
from typing import Any, Self

import gymnasium as gym
import numpy as np

from irlkit.envs.user_code import import_object
from irlkit.envs.wrappers import Flicker, HideVelocities, Transparent, has_running_statistics, layers_of
from irlkit.errors import IrlkitError, unknown

WRAPPERS = {kind.__name__: kind for kind in (Flicker, HideVelocities)}
# These write files or open windows, which no stored task may ask for.
_WITH_SIDE_EFFECTS = {"RecordVideo", "HumanRendering", "vector"}
_PASSIVE = {
    "TimeLimit",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "HumanRendering",
    "RenderCollection",
    "Monitor",
}
"""Gymnasium's and SB3's wrappers that a description leaves out. It has a field of its own for the time limit."""


@dataclass(frozen=True)
class WrapperSpec:
    name: str
    """A class of `gymnasium.wrappers`, HideVelocities, Flicker, or `module:Class`."""
    kwargs: dict[str, Any] | None = field(default_factory=dict)
    """None where they are unknown or are not data, so that the wrapper cannot be made again."""
    from_file: bool = field(default=False, compare=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `Name` or `Name(key=value, ...)`. The values are literals; nothing is evaluated."""
        name, bracket, arguments = text.strip().partition("(")
        try:
            call = ast.parse(f"f({arguments if bracket else ')'}", mode="eval").body
            if not isinstance(call, ast.Call) or call.args:
                raise ValueError
            return cls(name, {str(word.arg): ast.literal_eval(word.value) for word in call.keywords})
        except (SyntaxError, ValueError):
            raise IrlkitError(
                f"Cannot read the wrapper {text!r}. Write it like 'FrameStackObservation(stack_size=4)'."
            ) from None

    @classmethod
    def all_of(cls, env: gym.Env) -> list[Self]:
        """Describe the wrappers that were put around what `gym.make` returned, from the inside out."""
        # A vector environment's copy is known by its spec alone.
        spec = env.unwrapped.spec
        wrappers = [(each.entry_point, each.kwargs) for each in (spec.additional_wrappers if spec else ())]
        layers = layers_of(env)[-2::-1]
        # `gym.make` puts OrderEnforcing around whatever the entry point built.
        first = next(
            (i for i, layer in enumerate(layers) if isinstance(layer, gym.wrappers.OrderEnforcing)), 0
        )
        for layer in layers[first:]:
            if not isinstance(layer, Transparent):
                kwargs = None if has_running_statistics(layer) else getattr(layer, "_saved_kwargs", None)
                wrappers.append((f"{type(layer).__module__}:{type(layer).__name__}", kwargs))
        specs = []
        for entry_point, kwargs in wrappers:
            is_known = entry_point.startswith(("gymnasium.", "irlkit.", "stable_baselines3.common.monitor"))
            name = entry_point.rpartition(":")[2] if is_known else entry_point
            if name not in _PASSIVE:
                specs.append(cls(name, _as_data(kwargs)))
        return specs

    def wrap(self, env: gym.Env) -> gym.Env:
        return self._wrapper_class()(env, **self.kwargs or {})

    def _wrapper_class(self) -> Any:
        if ":" not in self.name:
            names = [*WRAPPERS, *sorted(set(gym.wrappers.__all__) - _WITH_SIDE_EFFECTS)]
            if self.name not in names:
                raise unknown("wrapper", self.name, names)
            return WRAPPERS.get(self.name) or getattr(gym.wrappers, self.name)
        if self.from_file:
            raise IrlkitError(
                f"The stored task uses the wrapper {self.name}, and irlkit runs no code that a file names. "
                "If you trust it, give the wrappers again with --wrappers."
            )
        return import_object(self.name)


def _as_data(saved: dict[str, Any] | None) -> dict[str, Any] | None:
    if saved is None:
        return None
    kwargs = {key: value.item() if isinstance(value, np.generic) else value for key, value in saved.items()}
    kwargs.pop("env", None)
    try:
        json.dumps(kwargs, allow_nan=False)
    except (TypeError, ValueError):
        return None
    return kwargs
