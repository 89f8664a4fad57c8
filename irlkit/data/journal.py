"""The folder beside a file where finished episodes wait to be merged into it.

Each entry is a demonstrations file of its own, so one that has lost its file is still usable.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from irlkit.data.demos import Demos
from irlkit.data.frames import Frames, Source
from irlkit.data.layout import read_file, write_file
from irlkit.files import replacing


@dataclass(frozen=True)
class Journal:
    file: Path

    @property
    def folder(self) -> Path:
        return self.file.with_name(f"{self.file.name}.journal")

    @contextmanager
    def locked(self, *, wait: bool = True) -> Iterator[None]:
        """Be the only one who may replace the file or remove entries."""
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.file.with_name(f".{self.file.name}.lock"), blocking=wait):
            yield

    def add(self, demos: Demos, file_id: str) -> None:
        with replacing(self.folder / f"{file_id}-{time.time_ns():020d}-{uuid4().hex[:8]}.h5") as draft:
            write_file(draft, demos, file_id)

    def entries(self, file_id: str = "") -> list[Path]:
        """Oldest first. The id keeps out entries of an earlier file that had the same name."""
        try:
            names = sorted(path.name for path in self.folder.iterdir())
        except FileNotFoundError:
            return []
        return [self.folder / name for name in names if name.startswith(file_id) and name.endswith(".h5")]

    def read(self, entry: Path) -> Demos:
        """An entry whose frames hold no file open, since there may be thousands of entries."""
        demos, _ = read_file(entry)
        ids = tuple(demos.table["id"].tolist())

        def source(name: str) -> Source:
            return lambda row: next(
                Frames.of(_reopen(entry, self.file, ids).columns[name]).select(row).deflated()
            )

        columns = {
            name: Frames.over(source(name), column.shape, column.dtype)
            if isinstance(column, Frames)
            else column
            for name, column in demos.columns.items()
        }
        return replace(demos, columns=columns)

    def announce_writer(self) -> FileLock:
        """A lock that tells readers, for as long as it is held, that merging is someone's job."""
        self.folder.mkdir(exist_ok=True)
        presence = FileLock(self.folder / f"{uuid4().hex}.writer", thread_local=False)
        presence.acquire()
        return presence

    def has_writer(self) -> bool:
        for marker in self.folder.glob("*.writer"):
            try:
                with FileLock(marker, blocking=False):
                    pass
            except Timeout:
                return True
        return False

    def sweep(self) -> None:
        """Remove what dead writers left, and the folder once it is empty. Call it while `locked`."""
        if not self.has_writer():
            for leftover in (*self.folder.glob("*.writer"), *self.folder.glob(".*.draft")):
                leftover.unlink()
            with suppress(OSError):
                self.folder.rmdir()


@lru_cache(maxsize=8)
def _reopen(entry: Path, file: Path, ids: tuple[bytes, ...]) -> Demos:
    try:
        return read_file(entry)[0]
    except FileNotFoundError:  # It has been merged since it was listed.
        merged, _ = read_file(file)
        positions = {episode_id: index for index, episode_id in enumerate(merged.table["id"].tolist())}
        return merged[[positions[episode_id] for episode_id in ids]]
