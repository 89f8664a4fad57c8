"""Where jobs run: in processes here, or wherever a Dask scheduler sends them."""

from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from importlib.util import find_spec
from pathlib import Path

import loky

from irlkit.errors import IrlkitError, missing_extra
from irlkit.sweeping.plan import Job
from irlkit.sweeping.work import Outcome, do, failure

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_CONNECT_SECONDS = 10


def locally(jobs: list[Job], runs: Path, count: int | None) -> Generator[tuple[Job, Outcome], None, None]:
    """Each process has a pool to itself, since one that dies takes its whole pool's work with it."""
    waiting, limit = jobs[::-1], count or loky.cpu_count()
    idle: list[loky.ProcessPoolExecutor] = []
    busy: dict[Future, tuple[Job, loky.ProcessPoolExecutor]] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < limit:
                job, pool = (
                    waiting.pop(),
                    idle.pop() if idle else loky.ProcessPoolExecutor(1, env=_ONE_THREAD),
                )
                busy[pool.submit(do, job, runs / job.name)] = job, pool
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                job, pool = busy.pop(future)
                if future.exception():
                    pool.shutdown(kill_workers=True)
                    yield (
                        job,
                        {"error": "Its process died. Did it run out of memory, or did the simulator crash?"},
                    )
                else:
                    idle.append(pool)
                    yield job, future.result()
    finally:
        for pool in (*idle, *(pool for _, pool in busy.values())):
            pool.shutdown(kill_workers=True)


def on_a_cluster(jobs: list[Job], runs: Path, scheduler: str) -> Generator[tuple[Job, Outcome], None, None]:
    """Dask gives a lost worker's job to another. `scheduler` is an address, or a scheduler file."""
    if not find_spec("distributed"):
        raise missing_extra("--scheduler", "cluster")
    from distributed import Client, as_completed

    where = {"scheduler_file" if Path(scheduler).is_file() else "address": scheduler}
    try:
        client = Client(**where, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise IrlkitError(f"No Dask scheduler answers at {scheduler}: {error}") from error
    with client:
        futures = {client.submit(do, job, runs / job.name, pure=False): job for job in jobs}
        for future in as_completed(futures, loop=client.loop):
            try:
                outcome = future.result()
            except Exception as error:
                outcome = failure(error)
            yield futures[future], outcome
