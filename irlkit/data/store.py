"""Loading, saving and appending demonstrations without ever changing a file in place.

HDF5 does not survive a crash during a write. So each new episode goes into a journal, and the
journal is merged into a copy that is read back, synced and renamed over the file.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Self
from uuid import uuid4

import numpy as np
from filelock import FileLock

from irlkit.data.demos import Demos
from irlkit.data.journal import Journal
from irlkit.data.layout import read_file, read_header, verify_file, write_file
from irlkit.data.schema import Schema
from irlkit.errors import IrlkitError, warn
from irlkit.files import PathLike, refuse_overwrite, refuse_unwritable, replacing, uninterrupted


def load_demos(path: PathLike) -> Demos:
    """Every finished episode, including those of a recording that is going on or that crashed."""
    path = Path(path)
    if not path.is_file():
        problem = "is a folder, not a demonstrations file" if path.is_dir() else "does not exist"
        raise IrlkitError(f"{path} {problem}. Make one with `irlkit record` or `irlkit import`.")
    journal = Journal(path.resolve())
    if journal.folder.is_dir():
        # Readers see the journal anyway, so read-only media, a full disk or a busy lock is no obstacle.
        with suppress(OSError), journal.locked(wait=False):
            if not journal.has_writer():
                _merge(journal)
    return replace(_read_with_journal(journal)[0], file=journal.file)


def as_demos(demos: Demos | PathLike) -> Demos:
    return demos if isinstance(demos, Demos) else load_demos(demos)


def save_demos(demos: Demos, path: PathLike, *, force: bool = False) -> None:
    path = Path(path)
    refuse_overwrite(path, force)
    journal = Journal(path.resolve())
    if not journal.folder.is_dir():
        _write(journal.file, demos, uuid4().hex)
        return
    with journal.locked():
        _start_afresh(journal, demos)


class Writer:
    """Adds episodes to a file. Each is safe on disk once `add` returns.

    The file is created, or under `force` replaced, only when there is a first episode to put in it.
    Ctrl-C is held back while writing, since inside h5py's callbacks it would be lost.
    """

    def __init__(self, path: PathLike, schema: Schema, *, append: bool = False, force: bool = False) -> None:
        if append and force:
            raise IrlkitError("--append keeps the file's episodes and --force discards them. Choose one.")
        path = Path(path)
        self._journal, self._schema, self._force = Journal(path.resolve()), schema, force
        self._presence: FileLock | None = None
        self._file_id = ""
        if append and path.is_file():
            refuse_unwritable(path)
            self._join()
        elif path.is_file() and not force:
            raise IrlkitError(f"{path} already exists. Add to it with --append, or replace it with --force.")
        else:
            refuse_overwrite(path, force)

    @uninterrupted()
    def add(self, demos: Demos) -> None:
        journal = self._journal
        if self._presence is None:
            with journal.locked():
                creating = self._force or not journal.file.exists()
                self._file_id = _start_afresh(journal, demos) if creating else self._join()
                self._presence = journal.announce_writer()
            if creating:
                return
        journal.add(demos, self._file_id)

    @uninterrupted()
    def close(self) -> None:
        if self._presence is None:
            return
        journal, presence, self._presence = self._journal, self._presence, None
        try:
            with journal.locked():
                presence.release()
                _merge(journal)
        except OSError as error:
            warn(
                f"Could not merge {journal.folder} into {journal.file.name} ({error}). No episode is lost: "
                "keep the two together, and irlkit reads both and merges them when it can."
            )
        else:
            if read_header(journal.file)[1] != self._file_id and journal.entries(self._file_id):
                raise IrlkitError(
                    f"{journal.file} was replaced during the recording. The recorded episodes are the files "
                    f"in {journal.folder}; join them with `irlkit merge`."
                )
        finally:
            presence.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def _join(self) -> str:
        schema, file_id = read_header(self._journal.file)
        if difference := schema.difference(self._schema):
            raise IrlkitError(f"Cannot append to {self._journal.file}: {difference}. Record to a new file.")
        return file_id


def _read_with_journal(journal: Journal) -> tuple[Demos, str, list[Path]]:
    # The journal is listed first: whatever a merge takes from it afterwards is in the file by then.
    listed = journal.entries()
    demos, file_id = read_file(journal.file)
    entries = [entry for entry in listed if entry.name.startswith(file_id)]
    if not entries:
        return demos, file_id, entries
    try:
        waiting = Demos.concatenate([journal.read(entry) for entry in entries])
    except FileNotFoundError:
        return _read_with_journal(journal)
    unmerged = ~np.isin(waiting.table["id"], demos.table["id"])
    return Demos.concatenate([demos, waiting[unmerged]]), file_id, entries


def _merge(journal: Journal) -> None:
    if journal.entries(read_header(journal.file)[1]):
        demos, file_id, entries = _read_with_journal(journal)
        _write(journal.file, demos, file_id, drafts=journal.folder)
        for entry in entries:
            entry.unlink()
    journal.sweep()


def _start_afresh(journal: Journal, demos: Demos) -> str:
    """Write a new file, and drop the journal entries of the one that it replaces."""
    if journal.has_writer():
        raise IrlkitError(f"A recording into {journal.file} is going on. Use another name, or wait for it.")
    replaced = []
    with suppress(IrlkitError, FileNotFoundError):
        replaced = journal.entries(read_header(journal.file)[1])
    file_id = uuid4().hex
    _write(journal.file, demos, file_id)
    for entry in replaced:
        entry.unlink()
    journal.sweep()
    if journal.entries():
        warn(
            f"{journal.folder} holds episodes of an earlier file of this name. `irlkit merge` can join them."
        )
    return file_id


def _write(path: Path, demos: Demos, file_id: str, drafts: Path | None = None) -> None:
    with replacing(path, drafts=drafts) as draft:
        write_file(draft, demos, file_id)
        verify_file(draft, demos)
