"""Flags and printing that several commands share."""

import ast
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from irlkit.data.schema import Schema
from irlkit.envs.task import Task, choose_task
from irlkit.errors import IrlkitError
from irlkit.options import BaseOptions


@Parameter(name="*", group="Environment")
@dataclass(frozen=True, kw_only=True)
class TaskFlags:
    env_kwargs: list[str] | None = None
    """Keyword arguments of the environment, like g=5.0 is_slippery=false."""
    time_limit: int | None = None
    """Steps in an episode at most."""
    wrappers: list[str] | None = None
    """HideVelocities, Flicker, module:Class or Gymnasium's, like 'FrameStackObservation(stack_size=4)'."""

    def apply(self, env: str | None, stored: Schema | None = None) -> Task | str | None:
        """The named or stored task, changed as the flags say."""
        if self == TaskFlags():
            return env
        task = choose_task(env, stored) if stored else Task(env) if env else None
        if task is None:
            raise IrlkitError(
                "--env-kwargs, --time-limit and --wrappers need an environment. Name one with --env."
            )
        return replace(
            task,
            kwargs={**task.kwargs, **key_values(self.env_kwargs or [])},
            time_limit=task.time_limit if self.time_limit is None else self.time_limit,
            wrappers=task.wrappers if self.wrappers is None else self.wrappers,
        )


NO_TASK_FLAGS = TaskFlags()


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
    """Go on from the checkpoint in the folder, if there is one."""
    tensorboard: Path | None = None
    """A folder to write the metrics to, for TensorBoard."""


@Parameter(name="*", group="Judging")
@dataclass(frozen=True, kw_only=True)
class JudgingFlags:
    demos: Path | None = None
    """Held-out demonstrations. Or, if they have been moved, those that the run was fitted to."""
    truth: Annotated[bool, Parameter(negative="--no-truth")] = True
    """Use the environment's reward. Turn this off where it is not what the expert wanted."""
    refits: int | None = None
    """How often to fit again, for held-out figures and stability. By default only where a fit is quick."""
    retrain: int = 0
    """Steps for each training afresh, which regret takes where there is no table. Try 150000."""


NO_JUDGING_FLAGS = JudgingFlags()


def with_options(command: Callable[..., None], kind: type[BaseOptions], summary: str) -> Callable[..., None]:
    """Make a flag of each of the fields, for the command's `options`."""
    command.__annotations__["options"] = Annotated[
        kind, Parameter(name="*", group="Options", negative=None, negative_iterable=(), negative_none=())
    ]
    command.__doc__ = f"{summary}\n{command.__doc__}"
    return command


def given_options(options: BaseOptions) -> dict[str, Any]:
    """Those that were typed. In a table of options, text is read as in `key_values`."""
    given = {name: getattr(options, name) for name in options.model_fields_set}
    tables = {name: value for name, value in given.items() if isinstance(value, dict)}
    return given | {
        name: key_values([f"{key}={text}" for key, text in table.items()]) for name, table in tables.items()
    }


def key_values(pairs: Sequence[str]) -> dict[str, Any]:
    """From words like `g=5.0`. A value that is not a Python literal, true or false is text."""
    values = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (key and equals):
            raise IrlkitError(f"Expected key=value, not {pair!r}.")
        try:
            values[key] = ast.literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
        except (ValueError, SyntaxError):
            values[key] = text
    return values


def print_json(content: Mapping[str, Any]) -> None:
    """What is not a finite number becomes null."""
    print(json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=2))


def print_fields(fields: Mapping[str, Any]) -> None:
    """Aligned lines of name and value, leaving out what is None."""
    shown = {name.replace("_", " "): value for name, value in fields.items() if value is not None}
    width = max(map(len, shown), default=0)
    for name, value in shown.items():
        print(f"{name:<{width}}  " + as_text(value).replace("\n", "\n" + " " * (width + 2)))


def as_text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.4g}"
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {as_text(item)}" for key, item in value.items() if item not in (None, []))
    return ", ".join(map(as_text, value)) if isinstance(value, list | tuple) else str(value)


def one_line(demos: Any) -> str:
    mean_return = "" if demos.mean_return is None else f", mean return {as_text(demos.mean_return)}"
    return f"{len(demos):,} episode{'s' * (len(demos) != 1)}, {demos.steps:,} steps{mean_return}"
