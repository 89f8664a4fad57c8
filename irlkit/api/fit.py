"""fit: one algorithm on one set of demonstrations."""

import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from irlkit.algorithms import ALGORITHMS, Algorithm, find_algorithm
from irlkit.algorithms.base import Problem
from irlkit.api.conforming import in_spaces_of, with_time_limit
from irlkit.data.demos import Demos
from irlkit.data.store import load_demos
from irlkit.envs.task import EnvLike, choose_task, time_limit_of
from irlkit.errors import IrlkitError, warn
from irlkit.files import PathLike
from irlkit.runs.manifest import DemosRecord, Manifest
from irlkit.runs.run import Run, check_run_destination
from irlkit.versions import installed_versions


def fit(
    algorithm: str,
    demos: Demos | PathLike,
    *,
    env: EnvLike | None = None,
    out: PathLike | None = None,
    force: bool = False,
    config: PathLike | None = None,
    **options: Any,
) -> Run:
    """Learn from demonstrations.

    Args:
        algorithm: A name from `irlkit fit --help`.
        demos: Demonstrations, or the path of their file.
        env: The environment; by default the demonstrations' own.
        out: A folder to save the run in.
        force: Replace a run that is already there.
        config: A TOML file of options. Options given here take precedence.
        options: The flags of `irlkit fit ALGORITHM --help`, with underscores.
    """
    method = find_algorithm(algorithm)
    settings = method.options.checked(read_options(config) | options)
    if out is not None:
        check_run_destination(Path(out), force)
    if not isinstance(demos, Demos):
        demos = load_demos(demos)
    if not len(demos):
        raise IrlkitError("The demonstrations hold no episodes.")
    task = choose_task(env, demos.schema)
    if task and env is not None:
        with task.make() as simulator:
            demos = with_time_limit(in_spaces_of(simulator, demos), time_limit_of(simulator))
        demos = replace(demos, schema=replace(demos.schema, task=task.to_json()))
    given = {name for name, value in settings if value is not None} | ({"env"} if task else set())
    _check_needs(method, demos, given)

    rng = np.random.default_rng(settings.seed)
    result = method.fit(
        Problem(demos, demos.transitions().subsample(settings.subsample, rng), task, rng), settings
    )
    schema = demos.schema.with_spaces(result.policy.observation_space, result.policy.action_space)
    manifest = Manifest(
        algorithm=algorithm,
        options=settings.model_dump(mode="json") | result.resolved,
        env_steps=result.env_steps,
        diagnostics=result.diagnostics,
        demos=_record_of(demos),
        versions=installed_versions(),
        data=schema.to_json(),
    )
    run = Run(manifest, schema, result.policy, result.reward, pd.DataFrame(result.metrics))
    if out is not None:
        run.save(out, force=force)
    for note in result.diagnostics.get("notes", ()):
        warn(note)
    if result.diagnostics.get("converged") is False:
        warn(f"{algorithm} stopped before it converged. See run.metrics, or metrics.csv in the run's folder.")
    return run


def read_options(path: PathLike | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        options = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise IrlkitError(f"{path} is not valid TOML: {error}") from None
    return {name.replace("-", "_"): value for name, value in options.items()}


def _check_needs(method: Algorithm, demos: Demos, given: set[str]) -> None:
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
