"""Every deep solver on its defaults, DQN's options one by one, DQN's speed, and fine-tuning."""

from functools import partial
from pathlib import Path

import cyclopts
import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger

import irlkit
from experiments.common import SEEDS, report, timed
from experiments.scoring import anchors, mean_return, normalised, training_curve

app = cyclopts.App()

PLAIN = {"double": False, "dueling": False, "prioritised": False, "n_step": 1}


def measure(solver: str, env: str, seeds: range, **options: object) -> dict[str, object]:
    seconds, runs = zip(
        *(timed(partial(irlkit.train, solver, env, seed=seed, **options)) for seed in seeds), strict=True
    )
    returns = [mean_return(run) for run in runs]
    return {"returns": returns, "seconds": np.mean(seconds), "curves": [training_curve(run) for run in runs]}


@app.command
def learning(*solvers: str) -> None:
    for solver in solvers or ("ppo", "a2c", "reinforce", "dqn", "sac", "td3", "ddpg"):
        env = "Pendulum-v1" if solver in ("sac", "td3", "ddpg") else "CartPole-v1"
        report("solvers", {solver: measure(solver, env, SEEDS[:3])})


@app.command
def ablation() -> None:
    """On a short budget and with no model selection, so that differences show."""
    variants = {"all four": {}} | {f"no {name}": {name: off} for name, off in PLAIN.items()} | {"none": PLAIN}
    for name, options in variants.items():
        report(
            "dqn_ablation", {name: measure("dqn", "CartPole-v1", SEEDS, steps=25_000, keep="last", **options)}
        )


@app.command
def speed(steps: int = 8000, repeats: int = 3) -> None:
    """The whole loop, with one environment and an update after each step. The three take turns."""
    shared = {"batch_size": 64, "buffer_size": 10**6}

    def theirs() -> None:
        form = {"net_arch": [128, 128]}
        model = DQN(
            "MlpPolicy",
            "CartPole-v1",
            learning_starts=0,
            train_freq=1,
            policy_kwargs=form,
            device="cpu",
            **shared,
        )
        model.set_logger(Logger(None, []))
        model.learn(steps)

    ours = partial(
        irlkit.train,
        "dqn",
        "CartPole-v1",
        steps=steps,
        envs=1,
        steps_per_update=1,
        warm_up=0,
        keep="last",
        **shared,
        **PLAIN,
    )
    work = {"sb3": theirs, "plain": ours, "prioritised": partial(ours, prioritised=True)}
    sb3, plain, prioritised = np.min([[timed(each)[0] for each in work.values()] for _ in range(repeats)], 0)
    rates = dict(zip(work, steps / np.array([sb3, plain, prioritised]), strict=True))
    report(
        "solvers",
        {"updates a second": rates | {"ratio": sb3 / plain, "cost of priorities": prioritised / plain - 1}},
    )


@app.command
def fine_tuning(data: Path, *, episodes: int = 100, every: int = 5, unguarded: bool = False) -> None:
    """The policy in training is scored `every` few rounds, so choosing among policies plays no part."""
    demos, curves = irlkit.import_demos(data / "lunarlander.csv", env="LunarLander-v3"), []
    options = {"warm_up": 0, "fine_tuning_rate": 1.0, "target_kl": 1e9} if unguarded else {}

    def watch(run: irlkit.Run) -> None:
        if (len(run.metrics) - 1) % every == 0:
            curves[-1].append([run.env_steps, mean_return(run, episodes)])

    for seed in (
        SEEDS if unguarded else range(5, 10)
    ):  # The default rate was lowered after a look at seeds 0 to 4.
        clone = irlkit.fit("bc", demos, seed=seed)
        curves.append([[0, mean_return(clone, episodes)]])
        irlkit.train(
            "ppo", demos.env, init=clone, steps=50_000, seed=seed, keep="last", callback=watch, **options
        )
    lowest = [min(value for _, value in curve) / curve[0][1] for curve in curves]
    name = f"{'unguarded' if unguarded else 'defaults'}, {episodes} episodes"
    report("fine_tuning", {name: {"lowest share of the start": lowest, "curves": curves}})


@app.command
def apprenticeship(algorithm: str = "apprenticeship") -> None:
    scores = []
    for seed in SEEDS:
        run = irlkit.fit(algorithm, irlkit.record("Pendulum-v1", episodes=10, seed=seed), seed=seed)
        scores.append(normalised(mean_return(run), anchors("Pendulum-v1", seed)))
    report("solvers", {f"{algorithm} on Pendulum": {"scores": scores, "env_steps": run.env_steps}})


if __name__ == "__main__":
    app()
