"""Running a sweep's jobs, in local processes or on a Dask cluster."""

import json
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from irlkit.api.fit import fit
from irlkit.data.store import load_demos
from irlkit.envs.user_code import search_also
from irlkit.errors import IrlkitError, IrlkitWarning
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
