"""Replacing a demonstrations file safely, and the journal where finished episodes wait to be merged into it.

Each entry is a demonstrations file of its own, so one that has lost its file is still usable.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from uuid import uuid4

import numpy as np
from filelock import FileLock, Timeout

from irlkit.data.columns import Episodes
from irlkit.data.frames import Frames, Source
from irlkit.data.layout import read_file, read_header, release_file, verify_file, write_file
from irlkit.errors import IrlkitError, warn
from irlkit.files import DEMOS, PathLike, claim_output, replacing


@dataclass(frozen=True)
class Journal:
    file: Path

    @property
    def folder(self) -> Path:
        return self.file.with_name(f"{self.file.name}.journal")

    @contextmanager
    def locked(self, *, wait: bool = True) -> Iterator[None]:
        """Hold the lock that is needed to replace the file or remove entries."""
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.file.with_name(f".{self.file.name}.lock"), blocking=wait):
            yield

    def add(self, demos: Episodes, file_id: str) -> None:
        with replacing(self.folder / f"{file_id}-{time.time_ns():020d}-{uuid4().hex[:8]}.h5") as draft:
            write_file(draft, demos, file_id)

    def entries(self, file_id: str = "") -> list[Path]:
        """List the entries, oldest first. The id keeps out entries of an earlier file that had the same name."""
        try:
            names = sorted(path.name for path in self.folder.iterdir())
        except FileNotFoundError:
            return []
        return [self.folder / name for name in names if name.startswith(file_id) and name.endswith(".h5")]

    def read(self, entry: Path) -> Episodes:
        """Read an entry. Its frames hold no file open, since there may be thousands of entries."""
        demos, _ = read_file(entry)
        ids = tuple(demos.table["id"].tolist())

        def source(name: str) -> Source:
            return lambda row: next(
                Frames.of(_reopen(entry, self.file, ids).columns[name]).select(row).deflated()
            )

        columns = {
            name: Frames.over(source(name), column.shape, column.dtype, column.has_jpeg)
            if isinstance(column, Frames)
            else column
            for name, column in demos.columns.items()
        }
        return replace(demos, columns=columns)

    def announce_writer(self) -> FileLock:
        """Take a lock that tells readers, for as long as it is held, to leave merging to this writer."""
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


def save_demos(demos: Episodes, path: PathLike, *, force: bool = False) -> None:
    journal = Journal(Path(path).resolve())
    with claim_output(path, DEMOS, force=force):
        if journal.folder.is_dir():
            with journal.locked():
                start_afresh(journal, demos)
        else:
            with _replacing(journal.file) as draft:
                _write(draft, demos, uuid4().hex)


def read_with_journal(journal: Journal) -> Episodes:
    # The journal is listed first: whatever a merge takes from it afterwards is in the file by then.
    listed = journal.entries()
    demos, file_id = read_file(journal.file)
    entries = [entry for entry in listed if entry.name.startswith(file_id)]
    if not entries:
        return demos
    try:
        waiting = Episodes.join([journal.read(entry) for entry in entries])
    except FileNotFoundError:
        return read_with_journal(journal)
    unmerged = ~np.isin(waiting.table["id"], demos.table["id"])
    return Episodes.join([demos, waiting[unmerged]])


def merge(journal: Journal) -> None:
    """Move the entries into the file. Call it while `locked`."""
    file_id = read_header(journal.file)[1]
    if entries := journal.entries(file_id):
        with _replacing(journal.file, drafts=journal.folder) as draft:
            _write(draft, read_with_journal(journal), file_id)
        for entry in entries:
            entry.unlink()
    journal.sweep()


def start_afresh(journal: Journal, demos: Episodes) -> str:
    """Write a new file, and drop the journal entries of the one that it replaces."""
    if journal.has_writer():
        raise IrlkitError(f"A recording into {journal.file} is going on. Use another name, or wait for it.")
    replaced = []
    with suppress(IrlkitError, FileNotFoundError):
        replaced = journal.entries(read_header(journal.file)[1])
    file_id = uuid4().hex
    with _replacing(journal.file) as draft:
        _write(draft, demos, file_id)
    for entry in replaced:
        entry.unlink()
    journal.sweep()
    if journal.entries():
        warn(
            f"{journal.folder} holds episodes of an earlier file of this name. `irlkit merge` can join them."
        )
    return file_id


@contextmanager
def _replacing(path: Path, drafts: Path | None = None) -> Iterator[Path]:
    """Like `replacing`, but this process holds neither the file nor a journal entry open at the rename."""
    with replacing(path, drafts=drafts) as draft:
        yield draft
        _reopen.cache_clear()
        release_file(path)


def _write(draft: Path, demos: Episodes, file_id: str) -> None:
    write_file(draft, demos, file_id)
    verify_file(draft, demos)


@lru_cache(maxsize=8)
def _reopen(entry: Path, file: Path, ids: tuple[bytes, ...]) -> Episodes:
    try:
        return read_file(entry)[0]
    except FileNotFoundError:  # It has been merged since it was listed.
        merged, _ = read_file(file)
        positions = {episode_id: index for index, episode_id in enumerate(merged.table["id"].tolist())}
        return merged[[positions[episode_id] for episode_id in ids]]
