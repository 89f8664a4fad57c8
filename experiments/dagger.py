"""DAgger beside cloning on as many labels, beside imitation's, and asking only when unsure."""

from pathlib import Path

import cyclopts

import irlkit
from experiments.common import SEEDS, report, run_peer
from experiments.scoring import Stopwatch, anchors, mean_return, normalised, race_result

app = cyclopts.App()

CHEETAH, RETURNS = "HalfCheetah-v5", (9427, -262)


def score(run: irlkit.Run, episodes: int = 10) -> float:
    return normalised(mean_return(run, episodes), RETURNS)


@app.command
def half_cheetah(data: Path) -> None:
    expert, results = data / "sac_halfcheetah.zip", []
    for seed in SEEDS:
        run = irlkit.fit("dagger", irlkit.record(CHEETAH, expert, 1, seed=seed), expert=expert, seed=seed)
        clone = irlkit.fit(
            "bc", irlkit.record(CHEETAH, expert, run.aggregated.steps // 1000, seed=seed), seed=seed
        )
        curve = run.metrics.dropna(subset="return")[["env_steps", "return"]].to_numpy()
        results.append(
            {"dagger": score(run), "labels": run.aggregated.steps, "cloning": score(clone), "curves": curve}
        )
    report("dagger", {CHEETAH: {name: [each[name] for each in results] for name in results[0]}})


@app.command
def race(data: Path, peer_python: Path, widths: tuple[int, ...] = (32,)) -> None:
    """imitation's published network is 32 wide, and irlkit's 128."""
    expert = data / "sac_halfcheetah.zip"
    demos, watch = irlkit.record(CHEETAH, expert, 1), Stopwatch(lambda run: score(run, 5), stop_at=0.9)
    irlkit.fit("dagger", demos, expert=expert, callback=watch)
    for width in widths:
        theirs = run_peer(peer_python, "imitation_dagger.py", expert, width, *RETURNS)["curve"]
        report("dagger", {f"race, width {width}": race_result(watch.curve, theirs)})


@app.command
def unsure(env: str = "LunarLander-v3", steps: int = 10_000, seeds: tuple[int, ...] = tuple(SEEDS)) -> None:
    for ask in ("always", "unsure"):
        runs = [
            irlkit.fit(
                "dagger",
                irlkit.record(env, episodes=1, seed=seed),
                expert="builtin",
                ask=ask,
                steps=steps,
                seed=seed,
            )
            for seed in seeds
        ]
        scores = [normalised(mean_return(run), anchors(env, run.config["seed"])) for run in runs]
        report(
            "dagger",
            {f"{env}, {ask}": {"scores": scores, "queries": [run.diagnostics["queries"] for run in runs]}},
        )


if __name__ == "__main__":
    app()
