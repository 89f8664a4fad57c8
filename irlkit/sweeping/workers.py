"""Running a sweep's jobs, in local processes or on a Dask cluster."""

import json
import threading
import time
import warnings
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import loky
from threadpoolctl import threadpool_limits

from irlkit.api.fit import fit
from irlkit.data.store import load_demos
from irlkit.envs.user_code import search_also
from irlkit.errors import IrlkitError, IrlkitWarning, missing_extra
from irlkit.evaluation.judging import judge
from irlkit.evaluation.returns import evaluate
from irlkit.files import replacing
from irlkit.models.networks import threads_for
from irlkit.runs.manifest import FILE
from irlkit.sweeping.plan import Job

Outcome = dict[str, Any]

_RESULT = "result.json"
# torch has one random state for a whole process, so two fits at once would change each other.
_ONE_AT_A_TIME = threading.Lock()


def earlier_outcome(job: Job, folder: Path) -> Outcome | None:
    """Return the stored outcome of a finished run with the same inputs, if there is one."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((folder / _RESULT).read_bytes())
        if stored["inputs"] == job.inputs and (folder / FILE).is_file():
            return dict(stored["outcome"])
    return None


def run_job(job: Job, folder: Path) -> Outcome:
    """Fit and score one job. It starts afresh and uses one thread, so the result does not depend on where it runs."""
    try:
        with (
            _ONE_AT_A_TIME,
            threadpool_limits(1),
            threads_for(heavy=False),
            warnings.catch_warnings(action="ignore", category=IrlkitWarning),
        ):
            (folder / _RESULT).unlink(missing_ok=True)
            outcome = _fit_and_score(job, folder)
        with replacing(folder / _RESULT) as draft:
            draft.write_text(json.dumps({"inputs": job.inputs, "outcome": outcome}))
    except (Exception, SystemExit) as error:
        return failure(error)
    return outcome


def failure(error: BaseException) -> Outcome:
    return {
        "error": " ".join(
            (str(error) if isinstance(error, IrlkitError) else f"{type(error).__name__}: {error}").split()
        )
    }


def _fit_and_score(job: Job, folder: Path) -> Outcome:
    search_also(job.home)
    demos, start = load_demos(job.home / job.demos), time.process_time()
    run = fit(job.algorithm, demos[: job.episodes], env=job.env, out=folder, force=True, **job.fit_options)
    outcome: Outcome = {
        "env": run.env,
        "env_steps": run.env_steps,
        "seconds": round(time.process_time() - start, 2),
    }
    evaluation = None
    if run.env:
        # The whole file's return is the yardstick, so that runs on fewer episodes compare.
        expert_return = demos.mean_return if demos.schema.task in (None, run.schema.task) else None
        evaluation = evaluate(run, job.env, job.eval_episodes, seed=job.seed, expert_return=expert_return)
        outcome |= {name: evaluation.to_dict()[name] for name in ("mean_return", "normalised_score")}
    judgement = judge(run, demos, env=job.env, refits=0, seed=job.seed, evaluation=evaluation)
    return outcome | {"grade": judgement.grade, "verdict": " ".join([judgement.verdict, *judgement.findings])}


_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_CONNECT_SECONDS = 10


def run_locally(jobs: list[Job], runs: Path, count: int | None) -> Generator[tuple[Job, Outcome], None, None]:
    """Run jobs in local processes. Each has its own pool, since a process that dies fails its whole pool."""
    waiting, limit = jobs[::-1], count or loky.cpu_count()
    idle: list[loky.ProcessPoolExecutor] = []
    busy: dict[Future, tuple[Job, loky.ProcessPoolExecutor]] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < limit:
                job = waiting.pop()
                pool = idle.pop() if idle else loky.ProcessPoolExecutor(1, env=_ONE_THREAD)
                busy[pool.submit(run_job, job, runs / job.name)] = job, pool
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                job, pool = busy.pop(future)
                if future.exception():
                    pool.shutdown(kill_workers=True)
                    yield job, {"error": "Its process died. Did memory run out, or the simulator crash?"}
                else:
                    idle.append(pool)
                    yield job, future.result()
    finally:
        for pool in (*idle, *(pool for _, pool in busy.values())):
            pool.shutdown(kill_workers=True)


def run_on_cluster(jobs: list[Job], runs: Path, scheduler: str) -> Generator[tuple[Job, Outcome], None, None]:
    """Run jobs on Dask, which gives a lost worker's job to another. `scheduler` is an address or a scheduler file."""
    if not find_spec("distributed"):
        raise missing_extra("--scheduler", "cluster")
    from distributed import Client, as_completed

    where = {"scheduler_file" if Path(scheduler).is_file() else "address": scheduler}
    try:
        client = Client(**where, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise IrlkitError(f"No Dask scheduler answers at {scheduler}: {error}") from error
    with client:
        futures = {client.submit(run_job, job, runs / job.name, pure=False): job for job in jobs}
        for future in as_completed(futures, loop=client.loop):
            try:
                outcome = future.result()
            except Exception as error:
                outcome = failure(error)
            yield futures[future], outcome
