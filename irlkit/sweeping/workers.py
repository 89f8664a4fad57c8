"""Running a sweep's jobs, in local processes or on a Dask cluster."""

import json
import os
import re
import threading
import time
import warnings
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import loky
from threadpoolctl import threadpool_limits

from irlkit.api.fit import fit
from irlkit.data.store import load_demos
from irlkit.digests import digest_of
from irlkit.envs.user_code import search_also
from irlkit.errors import IrlkitError, IrlkitWarning, describe_error, missing_extra
from irlkit.evaluation.judging import judge
from irlkit.evaluation.returns import evaluate
from irlkit.files import replacing
from irlkit.models.networks import threads_for
from irlkit.sweeping.plan import Job

Outcome = dict[str, Any]

_RESULT = "result.json"
# torch has one random state for a whole process, so two fits at once would change each other.
_ONE_AT_A_TIME = threading.Lock()


def earlier_outcome(job: Job, folder: Path) -> Outcome | None:
    """Return the stored outcome of a finished run whose inputs and own files are unchanged."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((folder / _RESULT).read_bytes())
        if stored["inputs"] == job.inputs and stored["run"] == digest_of(folder):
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
            draft.write_text(json.dumps({"inputs": job.inputs, "run": digest_of(folder), "outcome": outcome}))
    except (Exception, SystemExit) as error:
        return failure(error)
    return outcome


def failure(error: BaseException) -> Outcome:
    text = str(error) if isinstance(error, IrlkitError) else f"{type(error).__name__}: {error}"
    return {"error": " ".join(text.split()).removesuffix(":")}


def _fit_and_score(job: Job, folder: Path) -> Outcome:
    search_also(job.home)
    demos = load_demos(job.home / job.demos)
    if job.digest(demos) != job.inputs:
        raise IrlkitError("Its inputs have changed since the sweep began.")
    start = time.process_time()
    run = fit(job.source, demos[: job.episodes], env=job.env, out=folder, force=True, **job.fit_options)
    outcome: Outcome = {
        "env": run.env,
        "env_steps": run.env_steps,
        "seconds": round(time.process_time() - start, 2),
    }
    evaluation = None
    if run.env and run.policy:
        # The whole file is the yardstick, so that runs on fewer episodes compare.
        evaluation = evaluate(
            run,
            job.env,
            job.eval_episodes,
            seed=job.seed,
            success=job.success,
            measures=job.measures,
            demos=demos,
        )
        figures = evaluation.to_dict()
        outcome |= {
            name: figures[name]
            for name in ("success_rate", "mean_return", "normalised_score", "trivial_score")
        }
        outcome["measures"] = evaluation.measures["mean"].to_dict()
    judgement = judge(
        run,
        demos,
        env=job.env,
        refits=0 if run.policy else None,  # Refits are all that there is to judge a lone reward by.
        seed=job.seed,
        success=job.success,
        evaluation=evaluation,
        brief=True,
    )
    outcome["estimated_return"] = judgement.estimate and judgement.estimate.value
    return outcome | {"grade": judgement.grade, "verdict": " ".join([judgement.verdict, *judgement.findings])}


_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_CONNECT_SECONDS, _FILE_SECONDS = 10, 120


def run_locally(jobs: list[Job], runs: Path, count: int | None) -> Generator[tuple[Job, Outcome], None, None]:
    """Run jobs in local processes. Each has its own pool, since a process that dies fails its whole pool."""
    waiting, limit = jobs[::-1], count or loky.cpu_count()
    idle: list[loky.ProcessPoolExecutor] = []
    busy: dict[Future, tuple[Job, loky.ProcessPoolExecutor]] = {}
    lifeline, held_end = Pipe(duplex=False)
    try:
        while waiting or busy:
            while waiting and len(busy) < limit:
                job = waiting.pop()
                pool = (
                    idle.pop()
                    if idle
                    else loky.ProcessPoolExecutor(
                        1, initializer=_exit_with_parent, initargs=(lifeline,), env=_ONE_THREAD
                    )
                )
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
        held_end.close()


def _exit_with_parent(lifeline: Connection) -> None:
    """End this worker once the pipe's other end closes, as it does however the sweep's process dies."""

    def watch() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv_bytes()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def run_on_cluster(jobs: list[Job], runs: Path, scheduler: str) -> Generator[tuple[Job, Outcome], None, None]:
    """Run jobs on Dask, which gives a lost worker's job to another. `scheduler` is an address or a scheduler file."""
    if not find_spec("distributed"):
        raise missing_extra("--scheduler", "cluster")
    from distributed import Client, as_completed

    is_address = re.fullmatch(r"\w+://.+|[^/\\]*:\d+", scheduler) and not Path(scheduler).is_file()
    deadline = time.monotonic() + _FILE_SECONDS
    # A scheduler that was started just now has yet to write its file.
    while not (is_address or Path(scheduler).is_file()):
        if time.monotonic() > deadline:
            raise IrlkitError(
                f"No scheduler file has appeared at {scheduler}. Start `dask scheduler --scheduler-file {scheduler}`, "
                "or give an address like tcp://HOST:8786."
            )
        time.sleep(0.1)
    where = {"address" if is_address else "scheduler_file": scheduler}
    try:
        client = Client(**where, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise IrlkitError(f"No Dask scheduler answers at {scheduler}: {describe_error(error)}") from error
    with client:
        futures = {client.submit(run_job, job, runs / job.name, pure=False): job for job in jobs}
        for future in as_completed(futures, loop=client.loop):
            try:
                outcome = future.result()
            except Exception as error:
                outcome = failure(error)
            yield futures[future], outcome
