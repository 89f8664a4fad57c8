"""fit: one algorithm on one set of demonstrations."""

from functools import partial
from typing import Any

import numpy as np

from irlkit.algorithms import ALGORITHMS, AlgorithmSpec, find_algorithm
from irlkit.api.conforming import in_task
from irlkit.api.record import expert_session, record_steps
from irlkit.data.demos import Demos
from irlkit.data.store import as_demos
from irlkit.envs.task import EnvLike, Task, as_task, choose_task
from irlkit.errors import IrlkitError
from irlkit.files import PathLike
from irlkit.options import read_toml
from irlkit.runs.manifest import DemosRecord, Manifest
from irlkit.runs.run import Run
from irlkit.training.algorithm import ExpertOptions, FitOptions, Problem
from irlkit.training.destination import Destination
from irlkit.training.loop import Callback, Events, Supervisor


def fit(
    algorithm: str,
    demos: Demos | PathLike | None = None,
    *,
    env: EnvLike | None = None,
    out: PathLike | None = None,
    force: bool = False,
    resume: bool = False,
    config: PathLike | None = None,
    callback: Callback | None = None,
    tensorboard: PathLike | None = None,
    **options: Any,
) -> Run:
    """Learn from demonstrations.

    Args:
        algorithm: A name from `irlkit fit --help`.
        demos: Demonstrations, or the path of their file. dagger can start from none, given `env`.
        env: The environment; by default the demonstrations' own.
        out: A folder to save the run in.
        force: Replace a run that is already there.
        resume: Go on from the checkpoint in `out`, if there is one.
        config: A TOML file of options. Options given here take precedence.
        callback: Is given the run as it stands after each round. Returning False stops the fit.
        tensorboard: A folder to write the metrics to, for TensorBoard.
        options: The flags of `irlkit fit ALGORITHM --help`, with underscores.
    """
    method = find_algorithm(algorithm)
    destination, events = Destination(out, force, resume), Events(tensorboard)
    settings = destination.settings(algorithm, method.options, read_toml(config) | options)
    if is_from_nothing := demos is None:
        demos = _first_lessons(algorithm, env, settings, destination)
    demos, task = _checked(method, as_demos(demos), env, settings)
    manifest = Manifest.begin(
        algorithm, settings.model_dump(mode="json"), demos.schema.to_json(), _record_of(demos)
    )
    if unchanged := destination.check_same(manifest):
        return unchanged
    rng = np.random.default_rng(settings.seed)
    session = (
        partial(expert_session, task, settings) if task and isinstance(settings, ExpertOptions) else None
    )
    problem = Problem(
        demos,
        demos.transitions().subsample(settings.subsample, rng),
        task,
        rng,
        session,
        destination.holds_checkpoint,
        demos.steps * is_from_nothing,
    )
    return Supervisor(manifest, demos.schema, destination, callback, events, demos).see_through(
        method.fit(problem, settings)
    )


def check_fit(algorithm: str, demos: Demos, env: EnvLike | None, options: dict[str, Any]) -> FitOptions:
    """Refuse, with no work done, whatever `fit` can be seen to refuse."""
    method = find_algorithm(algorithm)
    settings = method.options.checked(options)
    demos, task = _checked(method, demos, env, settings)
    if task:
        task.make().close()
    if task and isinstance(settings, ExpertOptions):
        if settings.expert == "keyboard":
            raise IrlkitError("The keyboard cannot be the expert of runs that nobody watches.")
        with expert_session(task, settings):
            pass
    return settings


def _checked(
    method: AlgorithmSpec, demos: Demos, env: EnvLike | None, settings: FitOptions
) -> tuple[Demos, Task | None]:
    if not len(demos):
        raise IrlkitError("The demonstrations hold no episodes.")
    task = choose_task(env, demos.schema)
    if task and env is not None:
        demos = in_task(task, demos)
    given = {name for name, value in settings if value is not None} | ({"env"} if task else set())
    _check_needs(method, demos, given)
    settings.check(demos, task)
    return demos, task


def _first_lessons(algorithm: str, env: EnvLike | None, options: Any, destination: Destination) -> Demos:
    """A round of the expert's own episodes, in place of demonstrations."""
    if not hasattr(options, "expert"):
        raise IrlkitError(
            f"{algorithm} needs demonstrations. Make some with `irlkit record` or `irlkit import`."
        )
    earlier = destination.earlier
    if earlier and earlier.aggregated and earlier.manifest.demos:
        return earlier.aggregated[: earlier.manifest.demos.episodes]
    if env is None or options.expert is None or not options.steps:
        raise IrlkitError(
            f"With no demonstrations, {algorithm} needs --env, --expert, and some steps to take."
        )
    return record_steps(
        as_task(env), options, min(options.round_steps, options.steps), options.seed, options.steps
    )


def _check_needs(method: AlgorithmSpec, demos: Demos, given: set[str]) -> None:
    if lacks := method.lacks(demos, given):
        possible = [name for name, other in ALGORITHMS.items() if not other.lacks(demos, given)]
        raise IrlkitError(
            f"{method.name} needs {'; and '.join(lacks)}. These would work: {', '.join(possible) or 'none'}."
        )


def _record_of(demos: Demos) -> DemosRecord:
    return DemosRecord(
        sha256=demos.content_hash(),
        episodes=len(demos),
        steps=demos.steps,
        mean_return=demos.mean_return,
        versions=demos.versions,
    )
