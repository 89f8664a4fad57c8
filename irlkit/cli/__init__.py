"""The command line. One file a command; each parses and prints, and nothing else."""

import io
import os
import re
import sys
import warnings
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Any, TextIO, cast

from cyclopts import App, CycloptsError, Parameter, UnknownOptionError
from pydantic import ValidationError
from rich.console import Console

from irlkit import __version__
from irlkit.cli.stand_ins import skip_slow_imports
from irlkit.errors import (
    IrlkitError,
    IrlkitWarning,
    blame_of,
    describe_error,
    describe_with_place,
    on_the_command_line,
    printable,
)
from irlkit.options import describe_invalid, our_name_for

# Commands are imported when they are run.
COMMANDS = {
    "record": ("record:record", "Record an expert's episodes."),
    "import": ("exchange:import_", "Turn a table, or another tool's data set, into demonstrations."),
    "info": ("info:info", "Describe demonstrations or a run."),
    "compare": ("compare:compare", "Say which of two clips is better, on a local web page."),
    "fit": ("fit:app", "Learn a policy, or a reward, from demonstrations."),
    "train": ("train:app", "Reinforcement learning, on the environment's reward or a recovered one."),
    "eval": ("evaluate:evaluate", "Score a run's policy, and judge its reward."),
    "report": ("report:report", "Write a page with a verdict on each run, and the evidence."),
    "sweep": ("sweep:sweep", "Fit and score many runs, here or on a cluster."),
    "predict": ("predict:predict", "Give a run's action for each row of a table."),
    "table": ("infer:table", "Put runs' weights and fit side by side, as text, HTML or LaTeX."),
    "test": ("infer:run_test", "Test hypotheses about a run's weights, or one run against another."),
    "what-if": ("what_if:what_if", "Predict shares, flows and welfare in a changed world, with intervals."),
    "types": ("types:types", "Assign episodes to a run's latent types, or save one type as a run."),
    "replan": ("replan:replan", "Plan for a recovered reward under changed dynamics."),
    "replay": ("replay:replay", "Play the stored actions in the environment."),
    "merge": ("edit:merge", "Join demonstration files."),
    "split": ("edit:split", "Split the episodes between two files."),
    "filter": ("edit:filter_", "Keep or drop episodes."),
    "export": (
        "exchange:export",
        "Write demonstrations as a table, Minari or LeRobot, or a policy for SB3 or ONNX.",
    ),
}

_COMMANDS_THAT_LOAD_RUNS = ("record", "compare", "eval", "report", "predict", "export")
_NETWORKS_HELP = (
    "A run with your own networks also needs --network FILE.py:NAME or --reward-network FILE.py:NAME."
)

app = App(
    name="irlkit",
    help="Imitation learning and inverse reinforcement learning.",
    version=__version__,
    suppress_keyboard_interrupt=False,
    default_parameter=Parameter(consume_multiple=True, negative=()),
)
for position, (name, (target, summary)) in enumerate(COMMANDS.items()):
    epilogue: dict[str, Any] = {"help_epilogue": _NETWORKS_HELP} if name in _COMMANDS_THAT_LOAD_RUNS else {}
    app.command(
        f"irlkit.cli.{target}",
        name=name,
        help=summary,
        sort_key=position,
        **epilogue,
    )


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code. Without `arguments`, this process is the command, and ends with it."""
    if arguments is None:
        arguments = sys.argv[1:]
        if (
            {"--help", "-h"} & set(arguments)
            and "--" not in arguments
            and not _names_own_algorithm(arguments)
        ):
            skip_slow_imports()
    help_console = Console(file=sys.stdout)  # Its colours bypass the filter.
    with (
        on_the_command_line(),
        warnings.catch_warnings(),
        redirect_stdout(cast(TextIO, _PrintableStream(sys.stdout))),
    ):
        warnings.showwarning = _show_warning
        warnings.filterwarnings("always", category=IrlkitWarning)
        _shown.clear()
        try:
            _run(list(arguments), help_console)
        except KeyboardInterrupt as interruption:
            print("Interrupted.", *_notes_on(interruption), file=sys.stderr)
            return 130
        except BrokenPipeError:  # The reader, such as `head`, has seen enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except Exception as error:
            if (message := _explain(error)) is None:
                raise
            print(printable(" ".join(["error:", message, *_notes_on(error)])), file=sys.stderr)
            return 2
    return 0


def _names_own_algorithm(arguments: Sequence[str]) -> bool:
    return len(arguments) > 1 and arguments[0] == "fit" and ":" in arguments[1] and arguments[1][0] != "-"


def _run(arguments: list[str], console: Console) -> None:
    """Run a command, with the user's own algorithm or networks if it names any."""
    context: AbstractContextManager[None] = nullcontext()
    if _names_own_algorithm(arguments):
        from irlkit.cli.fit import add_command

        add_command(arguments[1])
    elif arguments and arguments[0] in _COMMANDS_THAT_LOAD_RUNS:
        parser = ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--network", nargs="?")
        parser.add_argument("--reward-network", nargs="?")
        networks, arguments = parser.parse_known_args(arguments)
        if any(vars(networks).values()):
            from irlkit.runs.run import with_networks

            context = with_networks(vars(networks))
    with context:
        app(arguments, console=console, exit_on_error=False, print_error=False, result_action="return_value")


class _PrintableStream:
    """Standard output with control characters spelt out, whichever command prints them."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        # Windows gives files and pipes a code page that lacks most letters.
        if isinstance(stream, io.TextIOWrapper):
            keeps_encoding = stream.isatty() or "PYTHONIOENCODING" in os.environ
            stream.reconfigure(encoding=None if keeps_encoding else "utf-8", errors="backslashreplace")

    def write(self, text: str) -> int:
        # pandas ends its rows as the platform does, and the stream would do so again.
        return self._stream.write(printable(text.replace(os.linesep, "\n")))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _notes_on(error: BaseException) -> list[str]:
    """Return the error's notes. An IrlkitError omits the note that says whose code raised it."""
    notes = getattr(error, "__notes__", [])
    return [note for note in notes if not (isinstance(error, IrlkitError) and note == blame_of(error))]


def _explain(error: Exception) -> str | None:
    """Return the message for a user's mistake, or None for a fault in irlkit, which keeps its traceback."""
    if isinstance(error, CycloptsError) and isinstance(error.__cause__, ValidationError):
        return describe_invalid(error.__cause__)
    if isinstance(error, UnknownOptionError):
        flag = (error.token.keyword or error.token.value).partition("=")[0]
        known = {
            each.lstrip("-").replace("-", "_")
            for option in error.argument_collection
            for each in option.names
        }
        if ours := our_name_for(flag.lstrip("-").replace("-", "_"), known):
            return f"Unknown option: {flag}. Did you mean --{ours.replace('_', '-')}?"
    if isinstance(error, IrlkitError | CycloptsError):
        return str(error)
    if blame_of(error):
        return f"{describe_with_place(error)}."
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else describe_error(error)
    return None


_shown: set[str] = set()


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    if str(message) not in _shown:
        _shown.add(str(message))
        # Gymnasium colours its warnings.
        print("note:", printable(re.sub(r"\x1b\[\d*m", "", str(message))), file=sys.stderr)
