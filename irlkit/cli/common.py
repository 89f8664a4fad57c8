"""Flags and printing that several commands share."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from pydantic import field_validator

from irlkit.envs.task import TaskOptions
from irlkit.errors import IrlkitError
from irlkit.options import BaseOptions, parse_literal

if TYPE_CHECKING:
    import pandas as pd

    from irlkit.data.demos import Demos


class _TypedTaskOptions(TaskOptions):
    @field_validator("env_kwargs", mode="before")
    @classmethod
    def _parse_values(cls, given: object) -> object:
        """Read --env-kwargs.slippery false as --env-kwargs slippery=false is read."""
        return _with_literals(given)


TaskFlags = Annotated[
    _TypedTaskOptions, Parameter(name="*", group="Environment", negative_iterable=(), negative_none=())
]
NO_TASK_FLAGS = _TypedTaskOptions()


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class RunFlags:
    out: Path
    """The folder to save the run in."""
    config: Path | None = None
    """A TOML file of options. Flags take precedence."""
    force: bool = False
    """Replace a run that is already there."""
    resume: bool = False
    """Continue from the checkpoint in the folder, if there is one."""
    tensorboard: Path | None = None
    """A folder to write the metrics to, for TensorBoard."""


@Parameter(name="*", group="Judging")
@dataclass(frozen=True, kw_only=True)
class JudgingFlags:
    demos: Path | None = None
    """Held-out demonstrations. Or, if they have been moved, those that the run was fitted to."""
    comparisons: Path | None = None
    """For a run of preferences: a table of answers about episodes that the fit did not compare."""
    features: str | None = None
    """The file.py:function that the run's reward was fitted with, if it has no table."""
    reward: Path | None = None
    """With no environment: a run whose reward to estimate a policy's return by, in place of the logged one."""
    truth: Annotated[bool, Parameter(negative="--no-truth")] = True
    """Use the environment's reward. Turn this off where it is not what the expert wanted."""
    refits: int | None = None
    """How many times to refit, for held-out figures and stability. By default only where a fit is quick."""
    retrain: int = 0
    """Steps for training a new policy on the reward, which is the test where there is no tabular model. Try 150000."""
    success: str | None = None
    """A file.py:function that says whether an episode succeeded. By default the environment's info does."""
    measures: tuple[str, ...] = ()
    """Measures of your own, each a file.py:function from an episode to a number."""


NO_JUDGING_FLAGS = JudgingFlags()


def with_options(command: Callable[..., None], kind: type[BaseOptions], summary: str) -> Callable[..., None]:
    """Make a flag of each of the fields, for the command's `options`."""
    command.__annotations__["options"] = Annotated[
        kind, Parameter(name="*", group="Options", negative=None, negative_iterable=(), negative_none=())
    ]
    command.__doc__ = f"{summary}\n{command.__doc__}"
    return command


def given_options(options: BaseOptions) -> dict[str, Any]:
    """Return the options that were typed. Text in a table of options is read as in `parse_literal`."""
    return {name: _with_literals(getattr(options, name)) for name in options.model_fields_set}


def _with_literals(value: object) -> object:
    return {key: parse_literal(text) for key, text in value.items()} if isinstance(value, dict) else value


def assignments(texts: Iterable[str], required: bool = False) -> dict[str, str]:
    """Read words like 'name = expression'. An expression that is alone is its own name, unless one is `required`."""
    named: dict[str, str] = {}
    for text in texts:
        match = re.fullmatch(r"\s*(?:`([^`]*)`|([^=<>!]*?))\s*=(?!=)(.*)", text, re.DOTALL)
        if not match and required:
            raise IrlkitError(
                f"Write a change as 'name = new value', like 'fare = 1.1 * fare', not {text!r}."
            )
        named |= {match[1] or match[2]: match[3].strip()} if match else {text: text}
    return named


def print_json(content: Mapping[str, object]) -> None:
    """Print JSON, with null for any number that is not finite."""
    print(json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=2))


def print_csv(table: "pd.DataFrame", float_format: str | None = None) -> None:
    """Print a table without its index, as CSV whose text stays text in a spreadsheet."""
    from irlkit.data.tables.exporting import spreadsheet_safe

    spreadsheet_safe(table).to_csv(sys.stdout, index=False, float_format=float_format)


def print_fields(fields: Mapping[str, object]) -> None:
    """Print aligned lines of name and value, leaving out what is None."""
    from irlkit.data.review import as_text  # It brings pandas, which --help should not wait for.

    present = {name.replace("_", " "): value for name, value in fields.items() if value is not None}
    width = max(map(len, present), default=0)
    for name, value in present.items():
        print(f"{name:<{width}}  " + as_text(value).replace("\n", "\n" + " " * (width + 2)))


def one_line(demos: "Demos") -> str:
    from irlkit.data.review import as_text

    mean_return = "" if demos.mean_return is None else f", mean return {as_text(demos.mean_return)}"
    return f"{len(demos):,} episode{'s' * (len(demos) != 1)}, {demos.steps:,} steps{mean_return}"
