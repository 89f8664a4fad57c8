"""Options as documented, frozen fields. One class gives the Python options, the flags, the help and the saved JSON."""

import ast
import os
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PlainSerializer,
    ValidationError,
)
from pydantic.fields import FieldInfo

from irlkit.digests import digest_of, input_path
from irlkit.errors import IrlkitError, unknown


def describe_input(value: object) -> str | None:
    """Describe an input for a run's record: a file by its name, an object by its type and, if it is data, a digest."""
    if value is None or (isinstance(value, str) and not input_path(value)):
        return value  # Such as a formula, whose slashes divide.
    if isinstance(value, str | os.PathLike):
        return Path(value).name
    name = getattr(value, "__name__", type(value).__name__)
    is_data = hasattr(value, "shape") or hasattr(value, "is_terminal")
    return f"{name}, sha256 {digest_of(value)[:16]}" if is_data else name


_DESCRIBED = PlainSerializer(describe_input)
Input = Annotated[Any, _DESCRIBED]
"""An option that is a file, code or an object. A run describes it, but cannot give it back."""


def is_input(field: FieldInfo) -> bool:
    return _DESCRIBED in field.metadata


def parse_literal(text: object) -> Any:
    """Read a flag's value as a Python literal, true or false. Anything else stays as it is."""
    if not isinstance(text, str):
        return text
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text


def _as_dict(given: object) -> object:
    if not isinstance(given, str | list):
        return given
    pairs = [str(word).partition("=") for word in ([given] if isinstance(given, str) else given)]
    if not all(key and equals for key, equals, _ in pairs):
        raise ValueError("Write each as key=value")
    return {key: parse_literal(text) for key, _, text in pairs}


if TYPE_CHECKING:
    KeyValues = dict[str, Any] | None
else:
    KeyValues = Annotated[list[str] | dict[str, Any] | None, BeforeValidator(_as_dict)]
    """An option that is a dict, and may be given as words like `g=5.0`."""


_OTHER_NAMES = {
    "activation": "activation_fn",
    "batch_size": "demo_batch_size minibatch_size",
    "discount": "gamma beta",
    "entropy": "ent_coef ent_weight entropy_coef",
    "envs": "n_envs num_envs",
    "epochs": "n_epochs",
    "epsilon": "exploration_final_eps",
    "exploration_share": "exploration_fraction",
    "gae_lambda": "lam",
    "hidden": "net_arch hid_sizes hidden_sizes layers",
    "learning_rate": "lr",
    "network": "policy features_extractor features_extractor_class",
    "reward_network": "discriminator reward_net",
    "rollout_steps": "n_steps",
    "seed": "rng random_state",
    "steps": "total_timesteps timesteps",
    "steps_per_update": "train_freq",
    "target_period": "target_update_interval",
    "warm_up": "learning_starts",
    "weight_decay": "l2_weight",
}
"""What other libraries call irlkit's options."""


def our_name_for(name: str, known: Collection[str]) -> str | None:
    """Return the option that another library calls `name`, among those known or else among the solver's."""
    ours = next((ours for ours, others in _OTHER_NAMES.items() if name in (ours, *others.split())), None)
    if ours is None or ours in known:
        return ours
    return f"solver_options.{ours}" if "solver_options" in known else None


class BaseOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @classmethod
    def checked(cls, options: Mapping[str, object]) -> Self:
        for name in options.keys() - cls.model_fields.keys():
            if ours := our_name_for(name, cls.model_fields):
                raise IrlkitError(f"There is no option {name!r}. Did you mean {ours!r}?")
            raise unknown("option", name, cls.model_fields)
        try:
            return cls(**options)
        except ValidationError as error:
            raise IrlkitError(describe_invalid(error)) from None

    def inputs(self) -> dict[str, Any]:
        """The options that are files, code or objects, where they are given."""
        fields = type(self).model_fields
        return {name: value for name, value in self if is_input(fields[name]) and value is not None}

    def input_paths(self) -> list[Path | None]:
        return [input_path(value) for value in self.inputs().values()]


class RunOptions(BaseOptions):
    """What every `fit` and `train` takes."""

    seed: int = Field(default=0, ge=0, lt=2**32)
    """The same seed gives the same run."""
    steps: NonNegativeInt | None = None
    """A ceiling on environment steps, all of them counted."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """auto, cpu or cuda. auto takes a GPU, if there is one, for images and large networks only."""


def describe_invalid(error: ValidationError) -> str:
    first = error.errors()[0]
    reason = first["msg"].removeprefix("Value error, ")
    if not first["loc"]:
        return reason
    if first["type"] == "missing":
        return f"The option {first['loc'][0]} is missing."
    return f"The option {first['loc'][0]} cannot be {first['input']!r:.60}. {reason}."


def read_toml(path: str | os.PathLike[str] | None) -> dict[str, Any]:
    """Read options from a TOML file, whose keys may have hyphens for underscores."""
    if path is None:
        return {}
    try:
        options = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise IrlkitError(f"{path} is not valid TOML: {error}") from None
    return {name.replace("-", "_"): value for name, value in options.items()}
