"""A fit that goes on for a while. It advances a round at a time, and can be saved between any two."""

from abc import ABC, abstractmethod
from typing import Any

from irlkit.algorithms.base import Result
from irlkit.resumable import Resumable

Row = dict[str, Any]


class Trainer(Resumable, ABC):
    remembered = "metrics"

    def __init__(self) -> None:
        self.metrics: list[Row] = []

    def advance(self) -> None:
        if row := self._round():
            self.metrics.append(row)

    def finish(self) -> None:
        while not self.finished:
            self.advance()

    @property
    @abstractmethod
    def finished(self) -> bool: ...

    @property
    @abstractmethod
    def progress(self) -> tuple[int, int | None]:
        """What is done, and the most that there can be, for a progress bar."""

    @abstractmethod
    def result(self) -> Result:
        """The best that it has so far. Asking changes nothing."""

    def close(self) -> None:
        """Release environments and windows."""

    @abstractmethod
    def _round(self) -> Row | None:
        """A second or so of work, and its row of the learning curve."""
