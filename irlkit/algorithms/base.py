"""What every algorithm is given, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from irlkit.data.demos import Demos
from irlkit.data.transitions import Transitions
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError, unknown
from irlkit.models.policy import Policy

if TYPE_CHECKING:
    from irlkit.models.reward import Reward


class Config(BaseModel):
    """Options that all algorithms take. A subclass gives the Python options, the flags and the saved JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    seed: int = Field(default=0, ge=0, lt=2**32)
    """The same seed gives the same run."""
    steps: NonNegativeInt | None = None
    """A ceiling on environment steps, all of them counted."""
    subsample: PositiveInt = 1
    """Keep one transition in this many."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """auto, cpu or cuda. auto takes a GPU, if there is one, for images and large networks only."""

    @classmethod
    def checked(cls, options: Mapping[str, Any]) -> Self:
        for name in options.keys() - cls.model_fields.keys():
            raise unknown("option", name, cls.model_fields)
        try:
            return cls(**options)
        except ValidationError as error:
            raise IrlkitError(describe_invalid(error)) from None


def describe_invalid(error: ValidationError) -> str:
    first = error.errors()[0]
    if not first["loc"]:
        return first["msg"].removeprefix("Value error, ")
    return f"The option {first['loc'][0]} cannot be {first['input']!r:.60}. {first['msg']}."


@dataclass(frozen=True)
class Problem:
    demos: Demos
    transitions: Transitions
    """The demonstrated steps, after subsampling."""
    task: Task | None
    rng: np.random.Generator


@dataclass(frozen=True)
class Result:
    policy: Policy
    metrics: list[dict[str, Any]]
    """Rows of the learning curve."""
    diagnostics: dict[str, Any] = field(default_factory=dict)
    """How the fit went, as JSON. "notes" is a list of sentences that the user should read."""
    reward: "Reward | None" = None
    env_steps: int = 0
    resolved: dict[str, Any] = field(default_factory=dict)
    """The values that were taken for options left open."""
