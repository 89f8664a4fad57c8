"""Loading, saving and appending demonstrations without ever changing a file in place.

HDF5 does not survive a crash during a write. So each new episode goes into a journal, and the
journal is merged into a copy that is read back, synced and renamed over the file.
"""

from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from filelock import FileLock

from irlkit.data.demos import Demos
from irlkit.data.journal import Journal, merge, read_with_journal, start_afresh
from irlkit.data.layout import read_header
from irlkit.data.schema import Schema
from irlkit.errors import IrlkitError, warn
from irlkit.files import DEMOS, PathLike, check_output, claim_output, uninterrupted


def load_demos(path: PathLike) -> Demos:
    """Load every finished episode, including those of a recording that is going on or that crashed."""
    path = Path(path)
    if not path.is_file():
        problem = "is a folder, not a demonstrations file" if path.is_dir() else "does not exist"
        raise IrlkitError(f"{path} {problem}. Make one with `irlkit record` or `irlkit import`.")
    journal = Journal(path.resolve())
    if journal.folder.is_dir():
        # Readers see the journal anyway, so read-only media, a full disk or a busy lock is no obstacle.
        with suppress(OSError), journal.locked(wait=False):
            if not journal.has_writer():
                merge(journal)
    stored = read_with_journal(journal)
    return Demos(stored.schema, stored.table, stored.columns, stored.versions, journal.file)


def as_demos(demos: Demos | PathLike) -> Demos:
    return demos if isinstance(demos, Demos) else load_demos(demos)


class Writer:
    """Adds episodes to a file. Each is safe on disk once `add` returns.

    The file is created, or under `force` replaced, only when there is a first episode to put in it.
    Ctrl-C is held back while writing, since inside h5py's callbacks it would be lost.
    """

    def __init__(self, path: PathLike, schema: Schema, *, append: bool = False, force: bool = False) -> None:
        if append and force:
            raise IrlkitError("--append keeps the file's episodes and --force discards them. Choose one.")
        path = Path(path)
        self._journal, self._schema = Journal(path.resolve()), schema
        self._append, self._force = append, force
        self._presence: FileLock | None = None
        self._file_id = ""
        if append and path.is_file():
            self._join()
            check_output(path, DEMOS, force=True)
        elif DEMOS.matches(path) and not force:
            raise IrlkitError(f"{path} already exists. Add to it with --append, or replace it with --force.")
        else:
            check_output(path, DEMOS, force=force)

    @uninterrupted()
    def add(self, demos: Demos) -> None:
        journal = self._journal
        if self._presence is None:
            with journal.locked():
                creating = not (self._append and journal.file.exists())
                if creating:
                    with claim_output(journal.file, DEMOS, force=self._force):
                        self._file_id = start_afresh(journal, demos)
                else:
                    self._file_id = self._join()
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
                merge(journal)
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
