"""Options as documented, frozen fields. One class gives the Python options, the flags, the help and the saved JSON."""

import ast
import hashlib
import os
import re
import sys
import tomllib
from collections.abc import Collection, Iterable, Mapping
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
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

from irlkit.errors import IrlkitError, unknown

_RUN_FILES = ("run.json", "metrics.csv", "policy.safetensors", "reward.safetensors", "model.safetensors")
_WORDS = ("builtin", "random", "keyboard", "lqr", "ilqr", "cem", "mcts", "logs", "none")
"""Values of input options that mean something of their own, even beside a file of that name."""


def describe_input(value: Any) -> str | None:
    """What a run records of an input: the last part of its name or its type and, for data, a digest."""
    if value is None or isinstance(value, str | os.PathLike):
        return None if value is None else Path(value).name
    name = getattr(value, "__name__", type(value).__name__)
    is_data = hasattr(value, "shape") or hasattr(value, "is_terminal")
    return f"{name}, sha256 {digest_of(value)[:16]}" if is_data else name


def input_path(value: Any, folder: Path = Path()) -> Path | None:
    """Find the file or folder that an input comes from, relative to `folder`. Nothing is imported."""
    value = getattr(value, "file", value)  # Demonstrations know their file.
    if not isinstance(value, str | os.PathLike) or value in _WORDS:
        return None
    source = os.fspath(value).rpartition(":")[0]
    candidates: list[Path] = [folder / value]
    if source.endswith(".py"):
        candidates.append(folder / source)
    elif re.fullmatch(r"\w+(\.\w+)*", source):
        module = source.replace(".", "/")
        roots = [*map(Path, sys.path), folder]
        candidates += [root / f"{module}{end}" for root in roots for end in (".py", "/__init__.py")]
    return next(filter(os.path.exists, candidates), None)


def digest_of(value: Any) -> str:
    """SHA-256 of an input's contents, wherever it lies and whatever its file is called."""
    return hashlib.sha256(_contents(value)).hexdigest()


def _contents(value: Any) -> bytes:
    import pandas as pd
    from scipy import sparse

    parts: Iterable[Any]
    if isinstance(value, str | os.PathLike) and (path := input_path(value)):
        if path.is_dir():  # A run, whatever else has been put in its folder since.
            parts = [path / name for name in _RUN_FILES if (path / name).exists()]
        else:
            with path.open("rb") as file:
                name = str(value).rpartition(":")[2] if path.suffix == ".py" else ""
                return hashlib.file_digest(file, "sha256").digest() + name.encode()
    elif isinstance(value, bytes):
        return value
    elif value is None or isinstance(value, str | os.PathLike | Number):
        return str(value).encode()
    elif isinstance(value, np.ndarray):
        parts = [value.shape, str(value.dtype), value.tolist() if value.dtype == object else value.tobytes()]
    elif isinstance(value, pd.DataFrame | pd.Series):
        parts = [list(getattr(value, "columns", ())), pd.util.hash_pandas_object(value).to_numpy()]
    elif sparse.issparse(value):
        matrix = value.tocsr()
        parts = [matrix.shape, matrix.indptr, matrix.indices, matrix.data]
    elif isinstance(value, Mapping | list | tuple):
        parts = value.items() if isinstance(value, Mapping) else value
    elif isinstance(value, FunctionType):
        parts = [value.__code__, value.__defaults__]
    elif isinstance(value, CodeType):
        parts = [value.co_code, value.co_consts, value.co_names]
    else:
        parts = _parts_of(value)
    return "".join(map(digest_of, parts)).encode()


def _parts_of(value: Any) -> list[Any]:
    """What decides how an object behaves, as far as it can be told."""
    if hasattr(value, "content_hash"):
        return [value.content_hash()]
    if hasattr(value, "manifest"):
        return [value.policy, value.reward]
    if hasattr(value, "describe") and hasattr(value, "restore"):
        return list(value.describe())
    if hasattr(value, "is_terminal"):
        names = "transitions initial is_terminal available states actions coordinates features"
        return [getattr(value, name) for name in names.split()]
    return [getattr(value, "__name__", type(value).__name__)]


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
    def checked(cls, options: Mapping[str, Any]) -> Self:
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
    """Its keys may have hyphens for underscores."""
    if path is None:
        return {}
    try:
        options = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise IrlkitError(f"{path} is not valid TOML: {error}") from None
    return {name.replace("-", "_"): value for name, value in options.items()}
