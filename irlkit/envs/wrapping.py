"""Wrappers as data: a name and keyword arguments."""

import ast
from dataclasses import dataclass, field
from typing import Any, Self

import gymnasium as gym

from irlkit.envs.partial import WRAPPERS
from irlkit.envs.user_code import import_object
from irlkit.errors import IrlkitError, unknown

# These write files or open windows, which no stored task may ask for.
_WITH_SIDE_EFFECTS = {"RecordVideo", "HumanRendering", "vector"}


@dataclass(frozen=True)
class WrapperSpec:
    name: str
    """A class of `gymnasium.wrappers`, HideVelocities, Flicker, or `module:Class`."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    from_file: bool = field(default=False, compare=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `Name` or `Name(key=value, ...)`. The values are literals; nothing is evaluated."""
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

    def wrap(self, env: gym.Env) -> gym.Env:
        return self._wrapper_class()(env, **self.kwargs)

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
