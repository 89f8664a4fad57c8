"""The table of answers. It is the only state, so a restart or a second tab has nothing to lose."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from irlkit.data.comparisons import COLUMNS, Comparisons, read_comparisons
from irlkit.data.demos import Demos
from irlkit.errors import IrlkitError
from irlkit.files import OutputKind, replacing

_HEADER = ",".join(COLUMNS).encode()
COMPARISONS = OutputKind("a table of comparisons", rb"(\xef\xbb\xbf)?%b(\r|\n|\Z)" % _HEADER)


class Stretch(NamedTuple):
    episode: int
    start: int
    length: int


Pair = tuple[Stretch, Stretch]


def pairs_in(comparisons: Comparisons) -> list[Pair]:
    sides = np.stack([comparisons.episodes, comparisons.starts, comparisons.lengths], -1).tolist()
    return [(Stretch(*a), Stretch(*b)) for a, b in sides]


class AnswerFile:
    """The CSV file of answers. Each change replaces it whole, and leaves the other lines' bytes as they were."""

    def __init__(self, path: Path, demos: Demos) -> None:
        self.path, self._demos = path, demos

    def read(self) -> Comparisons:
        if not b"".join(self._lines()[1:]).strip(b", \t"):
            return Comparisons.of_episodes(self._demos, np.zeros((0, 2), int), np.zeros(0))
        return read_comparisons(self.path, self._demos)

    def add(self, pair: Pair, answer: str) -> None:
        self._write([*self._lines(), _line(pair, answer)])

    def remove(self, pair: Pair, answer: str) -> None:
        """Take back the last such answer, whatever has been added since."""
        lines, line = self._lines()[::-1], _line(pair, answer)
        if line in lines:
            lines.remove(line)
            self._write(lines[::-1])

    def _lines(self) -> list[bytes]:
        if not (self.path.exists() and self.path.stat().st_size):
            return [_HEADER]
        if not COMPARISONS.matches(self.path):
            raise IrlkitError(f"{self.path} has been changed, and no longer begins with {_HEADER.decode()}.")
        return self.path.read_bytes().splitlines()

    def _write(self, lines: list[bytes]) -> None:
        with replacing(self.path) as draft:
            draft.write_bytes(b"\n".join([*lines, b""]))


def _line(pair: Pair, answer: str) -> bytes:
    """A row holds numbers and a, b or tie, and never a label. Whole episodes of two lengths have no starts."""
    a, b = pair
    start_a, start_b, length = (a.start, b.start, a.length) if a.length == b.length else ("", "", "")
    return f"{a.episode},{start_a},{b.episode},{start_b},{length},{answer}".encode()
