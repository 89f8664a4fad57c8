"""A MkDocs hook that writes each command's help into its page."""

import io
from typing import Any

from rich.console import Console

from irlkit.algorithms import ALGORITHMS
from irlkit.cli import COMMANDS, app
from irlkit.rl import SOLVERS


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri != "reference/commands.md":
        return markdown
    parts = ["# Commands"]
    for command in COMMANDS:
        for words in (
            [command, *name.split()] for name in {"fit": ALGORITHMS, "train": SOLVERS}.get(command, [""])
        ):
            app.help_print(words, console=Console(file=(text := io.StringIO()), width=100))
            parts += [f"## {' '.join(words)}", f"```text\n{text.getvalue().strip()}\n```"]
    return "\n\n".join(parts)
