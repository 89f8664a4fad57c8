"""The folder that a fit writes to and, when resumed, reads from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from irlkit.errors import IrlkitError
from irlkit.files import PathLike
from irlkit.options import RunOptions, is_input
from irlkit.runs import checkpoint
from irlkit.runs.manifest import FILE, Manifest
from irlkit.runs.run import Run, check_run_destination, load_run
from irlkit.training.algorithm import Algorithm

Options = TypeVar("Options", bound=RunOptions)

_MAY_CHANGE = ("steps", "device", "processes", "max_iterations", "speed", "trust")


class Destination:
    def __init__(self, out: PathLike | None, force: bool, resume: bool) -> None:
        if resume and out is None:
            raise IrlkitError("There is no run to resume. Give `out`.")
        if resume and force:
            raise IrlkitError("--resume keeps the run and --force discards it. Choose one.")
        self.folder, self._force = None if out is None else Path(out), force
        self.earlier = (
            load_run(self.folder) if resume and self.folder and (self.folder / FILE).exists() else None
        )
        """The run that is being resumed. Where there is none yet, `resume` starts one."""
        self.holds_checkpoint = bool(
            self.earlier and self.folder and (self.folder / checkpoint.FILE).exists()
        )
        if self.folder and not self.earlier:
            check_run_destination(self.folder, force)

    def settings(self, algorithm: str, kind: type[Options], given: Mapping[str, Any]) -> Options:
        """A resumed run keeps the options that are not given again, except inputs, which may name code."""
        if self.earlier is None:
            return kind.checked(given)
        if self.earlier.algorithm != algorithm:
            raise IrlkitError(
                f"{self.folder} is a run of {self.earlier.algorithm}, so {algorithm} cannot resume it."
            )
        stored = self.earlier.config
        kept = {
            name: stored[name]
            for name, field in kind.model_fields.items()
            if name in stored and not is_input(field)
        }
        kept.pop("trust", None)  # Only the user can give that, never a file.
        return kind.checked(kept | dict(given))

    def check_same(self, manifest: Manifest) -> Run | None:
        """Refuse to resume as something else. Returns the earlier run if there is nothing to go on with."""
        if self.earlier is None:
            return None
        before = self.earlier.manifest
        if (before.demos and before.demos.sha256) != (manifest.demos and manifest.demos.sha256):
            raise IrlkitError(
                f"{self.folder} was begun on other demonstrations, so it cannot be resumed on these."
            )
        then, now = ({"environment": each.data["task"], **each.options} for each in (before, manifest))
        for name, value in now.items():
            if name not in _MAY_CHANGE and value != then.get(name, value):
                raise IrlkitError(
                    f"{self.folder} was begun with {name} {then[name]}, and this is {value}. "
                    "Resume it with the same, or start again with --force."
                )
        if (now["steps"] or before.env_steps) < before.env_steps:
            raise IrlkitError(
                f"{self.folder} has taken {before.env_steps:,} steps already, so --steps cannot be lower."
            )
        if not self.holds_checkpoint and (now != then or not before.finished):
            raise IrlkitError(
                f"{self.folder} has no {checkpoint.FILE} to go on from. Start again with --force."
            )
        return self.earlier if before.finished and now == then else None

    def restore(self, trainer: Algorithm) -> None:
        if self.earlier and self.folder:
            state = checkpoint.read_checkpoint(self.folder)
            try:
                trainer.load_state_dict(state | {"aggregated": self.earlier.aggregated})
            except (LookupError, ValueError, TypeError, RuntimeError) as error:
                raise IrlkitError(
                    f"The checkpoint in {self.folder} does not fit this fit ({error!r:.200}). Start again with --force."
                ) from error

    def save(self, run: Run, trainer: Algorithm | None = None) -> None:
        if self.folder is None:
            return
        state = trainer.state_dict() if trainer else None
        if self.holds_checkpoint:
            run.update(self.folder, state)
        else:
            run.save(self.folder, force=self._force, state=state)
        self.holds_checkpoint = trainer is not None
