"""Progress bars, on standard error and only where someone is watching."""

from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import current_process
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


class Advance(Protocol):
    def __call__(self, amount: int = 1, note: str = "") -> None: ...


@contextmanager
def progress_bar(title: str, total: int | None) -> Iterator[Advance]:
    console = Console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        # A sweep's workers would draw over one another.
        disable=not (console.is_terminal or console.is_jupyter) or current_process().name != "MainProcess",
    )
    task = bar.add_task(title, total=total, note="")

    def advance(amount: int = 1, note: str = "") -> None:
        bar.update(task, advance=amount, note=note)

    with bar:
        yield advance
