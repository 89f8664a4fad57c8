"""Seeing a fit through: its progress bar, callback, TensorBoard events and checkpoints."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import pandas as pd

from irlkit.algorithms.base import Result
from irlkit.algorithms.trainer import Row, Trainer
from irlkit.api.destination import Destination
from irlkit.api.events import Events
from irlkit.data.demos import Demos
from irlkit.data.schema import Schema
from irlkit.errors import Diverged, warn
from irlkit.files import uninterrupted
from irlkit.progress import progress_bar
from irlkit.runs.manifest import Manifest
from irlkit.runs.run import Run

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

    def see_through(self, work: Result | Trainer) -> Run:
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

    def _train(self, trainer: Trainer) -> Run:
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

    def _rounds(self, trainer: Trainer) -> None:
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

    def _checkpoint(self, trainer: Trainer) -> Run:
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


def _note(metrics: list[Row]) -> str:
    return next(
        (
            f"{name.replace('_', ' ')} {row[name]:.4g}"
            for row in metrics[:-9:-1]
            for name in _SHOWN
            if name in row
        ),
        "",
    )
