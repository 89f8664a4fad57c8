"""All the algorithms on common tasks and at ten times the data, and what a second core gives a sweep."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cyclopts

import irlkit
from experiments.common import QUICK, report
from experiments.scoring import anchors, normalised
from irlkit.options import read_toml
from irlkit.sweeping.results import interquartile_mean

app = cyclopts.App()

EPISODES = 10
BRIEFLY = {
    "bc": {"max_updates": 50},
    "dagger": {"steps": 100, "max_updates": 50, "round_updates": 20},
    "gail": {"steps": 1000},
    "airl": {"steps": 1000},
    "sqil": {"steps": 300},
    "dqfd": {"steps": 100, "pretraining": 20},
}


def configured(name: str, folder: Path, episodes: int = EPISODES) -> dict[str, Any]:
    """A committed sweep, with the built-in expert's episodes recorded for it."""
    sweep = read_toml(Path(__file__).parent / "sweeps" / f"{name}.toml")
    if QUICK:
        options = {name: sweep["options"].get(name, {}) | each for name, each in BRIEFLY.items()}
        sweep |= {"demos": sweep["demos"][:1], "seeds": [0], "eval_episodes": 2, "options": options}
    for file in sweep["demos"]:
        irlkit.record(Path(file).stem, episodes=episodes, out=folder / file, force=True)
    return sweep | {"demos": [str(folder / file) for file in sweep["demos"]]}


@app.command
def common(folder: Path = Path(QUICK or "out") / "common", jobs: int | None = None) -> None:
    """Scores are against the expert's mean, and not that of its ten episodes. The folder is kept, so this resumes."""
    results = irlkit.sweep(configured("common", folder), folder / "sweep", jobs=jobs)
    assert results["error"].isna().all(), results["error"].dropna().iloc[0]
    returns = {env: anchors(env, 0, 10 if QUICK else 500) for env in results["env"].unique()}
    for algorithm, runs in results.groupby("algorithm", sort=False):
        scores = {
            env: normalised(each["mean_return"].to_numpy(), returns[env])
            for env, each in runs.groupby("env", sort=False)
        }
        row = {
            "scores": scores,
            "iqm": interquartile_mean(list(scores.values())),
            "seconds": runs["seconds"].median(),
        }
        report("common", {algorithm: row})


@app.command
def scale() -> None:
    """The whole command, start-up included, on 10 and on 100 episodes of the last of the common tasks."""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sweeps = {
            count: configured("common", folder / str(count), count) for count in (EPISODES, 10 * EPISODES)
        }
        for algorithm in sweeps[EPISODES]["algorithms"][: 1 if QUICK else None]:
            row = {}
            for count, sweep in sweeps.items():
                flags = [
                    f"--{name.replace('_', '-')}={value}"
                    for name, value in sweep["options"].get(algorithm, {}).items()
                ]
                command = [
                    "-m",
                    "irlkit",
                    "fit",
                    algorithm,
                    sweep["demos"][-1],
                    "--out",
                    folder / "run",
                    "--force",
                    *flags,
                ]
                process = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL)
                _, status, usage = os.wait4(process.pid, 0)
                process.returncode = os.waitstatus_to_exitcode(status)
                assert not process.returncode
                row[count] = {
                    "seconds": usage.ru_utime + usage.ru_stime,
                    "gigabytes": usage.ru_maxrss * 1024 / 1e9,
                }
            report("scale", {algorithm: row})


@app.command
def two_jobs() -> None:
    """Wall time of the whole sweep, checks and report included. The machine must be otherwise idle."""
    with TemporaryDirectory() as scratch:
        sweep, seconds = configured("speed", Path(scratch)), {}
        for jobs in (1, 2):
            start = time.perf_counter()
            irlkit.sweep(sweep, out := Path(scratch, "sweep"), jobs=jobs)
            seconds[jobs] = time.perf_counter() - start
            shutil.rmtree(out)
    report("two_jobs", {"seconds": seconds, "ratio": seconds[1] / seconds[2]})


if __name__ == "__main__":
    app()
