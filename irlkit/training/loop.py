"""Metrics as TensorBoard's events."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import pandas as pd

from irlkit.data.demos import Demos
from irlkit.data.schema import Schema
from irlkit.errors import Diverged, missing_extra, warn
from irlkit.files import PathLike, uninterrupted
from irlkit.progress import progress_bar
from irlkit.runs.manifest import Manifest
from irlkit.runs.run import Run
from irlkit.training.algorithm import Algorithm, Metrics, Result
from irlkit.training.destination import Destination


class Events:
    """Opens only when there is something to write, since its folder may lie inside a run that is yet to be made."""

    def __init__(self, folder: PathLike | None) -> None:
        if folder is not None and not find_spec("tensorboard"):
            raise missing_extra("--tensorboard", "tensorboard")
        self._folder = folder
        self._writer: Any = None
        self.rows_written = 0

    def catch_up(self, metrics: list[dict[str, Any]]) -> None:
        if self._folder is None:
            return
        from torch.utils.tensorboard import SummaryWriter

        self._writer = self._writer or SummaryWriter(self._folder)
        for row in metrics[self.rows_written :]:
            step = row.get("env_steps", row.get("updates", self.rows_written))
            for name, value in row.items():
                if isinstance(value, int | float):
                    self._writer.add_scalar(name, value, step)
            self.rows_written += 1

    def close(self) -> None:
        if self._writer:
            self._writer.close()


Callback = Callable[[Run], bool | None]

CHECKPOINT_SECONDS = 5.0
_SHOWN = ("return", "trial_score", "distance", "error", "training_loss")


@dataclass(frozen=True)
class Supervisor:
    manifest: Manifest
    """What is known before any work."""
    schema: Schema
    destination: Destination
    callback: Callback | None
    events: Events
    demos: Demos | None = None

    def see_through(self, work: Result | Algorithm) -> Run:
        with closing(self.events):
            if isinstance(work, Result):
                self.destination.save(run := self._run_of(work))
                if self.callback:
                    self.callback(run)
            else:
                with closing(work):
                    run = self._train(work)
            self.events.catch_up(work.metrics)
        for note in run.diagnostics.get("notes", ()):
            warn(note)
        if run.manifest.finished and run.diagnostics.get("converged") is False:
            warn(
                f"{run.algorithm} stopped before it converged. See run.metrics, or metrics.csv in the run's folder."
            )
        return run

    def _train(self, trainer: Algorithm) -> Run:
        self.destination.restore(trainer)
        self.events.rows_written = len(trainer.metrics)
        try:
            self._rounds(trainer)
        except (Exception, KeyboardInterrupt) as error:
            if self.destination.holds_checkpoint:
                advice = "" if isinstance(error, Diverged) else " Go on from there with --resume."
                error.add_note(f"{self.destination.folder} holds the last good checkpoint.{advice}")
            raise
        return self._checkpoint(trainer)

    def _rounds(self, trainer: Algorithm) -> None:
        done, next_save = 0, 0.0
        with progress_bar(self.manifest.algorithm, trainer.progress[1]) as advance:
            while not trainer.finished:
                with uninterrupted(patience=1) as interruptions:
                    trainer.advance()
                    if (
                        self.destination.folder
                        and not trainer.finished
                        and (interruptions or time.monotonic() > next_save)
                    ):
                        start = time.monotonic()
                        self._checkpoint(trainer)
                        # A large state is saved less often, so that saving takes a twentieth of the time at most.
                        next_save = start + max(CHECKPOINT_SECONDS, 20 * (time.monotonic() - start))
                if not trainer.finished:
                    self.events.catch_up(trainer.metrics)
                advance(trainer.progress[0] - done, _note(trainer.metrics))
                done = trainer.progress[0]
                if self.callback and self.callback(self._run_of(trainer.result(), trainer.finished)) is False:
                    break

    def _checkpoint(self, trainer: Algorithm) -> Run:
        run = self._run_of(trainer.result(), trainer.finished)
        self.destination.save(run, trainer)
        return run

    def _run_of(self, result: Result, finished: bool = True) -> Run:
        schema = self.schema.with_spaces(result.policy.observation_space, result.policy.action_space)
        facts = {
            "options": self.manifest.options | result.resolved,
            "env_steps": result.env_steps,
            "diagnostics": result.diagnostics,
            "data": schema.to_json(),
            "finished": finished,
        }
        manifest = self.manifest.model_copy(update=facts)
        metrics = pd.DataFrame(result.metrics)
        return Run(
            manifest,
            schema,
            result.policy,
            result.reward,
            metrics,
            result.aggregated,
            result.model,
            self.demos,
        )


def _note(metrics: list[Metrics]) -> str:
    return next(
        (
            f"{name.replace('_', ' ')} {row[name]:.4g}"
            for row in metrics[:-9:-1]
            for name in _SHOWN
            if name in row
        ),
        "",
    )
