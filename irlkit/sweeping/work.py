"""One job: fit, score, and leave a note that it is done."""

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
from irlkit.evaluation.judging.verdict import on_policy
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
    """That of a finished run with the same inputs."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((folder / _RESULT).read_bytes())
        if stored["inputs"] == job.inputs and (folder / FILE).is_file():
            return dict(stored["outcome"])
    return None


def do(job: Job, folder: Path) -> Outcome:
    """From the beginning and on one thread, so that the result is the same wherever and however often it runs."""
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
    played = None
    if run.env:
        # The whole file's return is the yardstick, so that runs on fewer episodes compare.
        yardstick = demos.mean_return if demos.schema.task in (None, run.schema.task) else None
        played = evaluate(run, job.env, job.eval_episodes, seed=job.seed, expert_return=yardstick)
        outcome |= {name: played.to_dict()[name] for name in ("mean_return", "normalised_score")}
    if played and played.normalised_score is not None and (run.reward is None or run.reward.is_signal):
        grade, verdict = on_policy(played, {}, None)
    else:
        judgement = judge(run, demos, env=job.env, refits=0, seed=job.seed, evaluation=played)
        grade, verdict = judgement.grade, " ".join([judgement.verdict, *judgement.findings])
    return outcome | {"grade": grade, "verdict": verdict}
