"""Finding the demonstrations that a run was fitted to, and any that it has not seen."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from irlkit.api.conforming import in_task
from irlkit.data.demos import Demos
from irlkit.data.spaces import mismatch, scalar_count
from irlkit.data.store import load_demos
from irlkit.envs.task import Task
from irlkit.runs.run import Run

_MOST_STEPS, _MOST_NUMBERS = 200_000, 2**27


def episodes_for(run: Run | None, given: Demos | None, task: Task | None) -> tuple[Demos | None, int]:
    """Those that were fitted to and then any others, with the number of the first. Of very many, a sample."""
    count = run.manifest.demos.episodes if run and run.manifest.demos else 0
    fitted, others = None, [given] if given else []
    for demos in filter(None, [given, _own_demos(run, count)]) if run and count else ():
        if first := _if_fitted_to(run, demos[:count], task):
            fitted, others = first, [each for each in others if each is not demos] + [demos[count:]]
    if fitted:
        others = [each[~np.isin(each.table["id"], fitted.table["id"])] for each in others]
    held_out = next(filter(None, others), None)
    parts = [
        _bounded(each)
        for each in (fitted, in_task(task, held_out) if task and held_out else held_out)
        if each
    ]
    if len(parts) < 2:
        return next(iter(parts), None), len(parts[0]) if fitted else 0
    return Demos.concatenate([replace(each, schema=replace(each.schema, task=None)) for each in parts]), len(
        parts[0]
    )


def _own_demos(run: Run | None, count: int) -> Demos | None:
    if run is None:
        return None
    if isinstance(run.demos, Path):
        return load_demos(run.demos) if run.demos.is_file() else None
    return run.demos or (run.aggregated and run.aggregated[:count])


def _if_fitted_to(run: Run | None, demos: Demos, task: Task | None) -> Demos | None:
    if run is None or (record := run.manifest.demos) is None or demos.steps != record.steps:
        return None
    if demos.content_hash() == record.sha256:
        return demos
    conformed = (
        task and not mismatch(demos.observation_space, run.schema.observation_space) and in_task(task, demos)
    )
    return conformed if conformed and conformed.content_hash() == record.sha256 else None


def _bounded(demos: Demos) -> Demos:
    most = min(_MOST_STEPS, _MOST_NUMBERS // scalar_count(demos.observation_space))
    return demos if demos.steps <= most else demos[:: -(-demos.steps // most)]
