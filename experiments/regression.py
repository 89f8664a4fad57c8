"""Seeded metrics of every algorithm and solver at a small size, to check that a refactoring changes no result.

Run `record FILE` on each of two commits, and then `compare FILE FILE`.
"""

import json
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cyclopts

import irlkit

app = cyclopts.App()
PENDULUM, CARTPOLE, LAKE = "Pendulum-v1", "CartPole-v1", "FrozenLake-v1"
SOLVERS = {
    "ppo": (PENDULUM, 5000),
    "a2c": ("Acrobot-v1", 3000),
    "reinforce": ("Acrobot-v1", 5000),
    "dqn": ("Acrobot-v1", 1500),
    "drqn": ("Acrobot-v1", 1200),
    "sac": (PENDULUM, 600),
    "td3": (PENDULUM, 600),
    "ddpg": (PENDULUM, 600),
    "q-learning": (LAKE, 20_000),
    "sarsa": (LAKE, 20_000),
    "value-iteration": (LAKE, 0),
}
FITS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "bc": ("bc", PENDULUM, {"max_updates": 200}),
    "bc lstm": ("bc", CARTPOLE, {"max_updates": 40, "memory": "lstm"}),
    "bc chunks of mixtures": ("bc", PENDULUM, {"max_updates": 100, "chunk": 4, "mixture": 3}),
    "dagger": (
        "dagger",
        PENDULUM,
        {"max_updates": 100, "round_updates": 50, "steps": 1400, "expert": "builtin"},
    ),
    "dqfd": ("dqfd", "Acrobot-v1", {"pretraining": 100, "steps": 600}),
    "gail": ("gail", PENDULUM, {"steps": 9000}),
    "gail sac": ("gail", PENDULUM, {"steps": 900, "solver": "sac", "clone": False}),
    "airl": ("airl", "Acrobot-v1", {"steps": 7000, "clone": False}),
    "sqil": ("sqil", "Acrobot-v1", {"steps": 1500}),
    "maxent": ("maxent", LAKE, {"features": "one-hot"}),
    "maxent neural": ("maxent", LAKE, {"hidden": (8,), "max_iterations": 30}),
    "lp": ("lp", LAKE, {}),
    "lp sampled": ("lp", LAKE, {"method": "sampled"}),
    "apprenticeship": ("apprenticeship", LAKE, {}),
    "apprenticeship sarsa": (
        "apprenticeship",
        LAKE,
        {"solver": "sarsa", "steps": 20_000, "max_iterations": 3},
    ),
    "apprenticeship ppo": ("apprenticeship", PENDULUM, {"steps": 8000, "max_iterations": 2}),
}


def cases() -> Iterator[tuple[str, Callable[[], irlkit.Run]]]:
    for solver, (env, steps) in SOLVERS.items():
        yield solver, partial(irlkit.train, solver, env, steps=steps, seed=1)
    for name, (algorithm, env, options) in FITS.items():
        demos = irlkit.record(env, episodes=20 if env == LAKE else 2)
        yield name, partial(irlkit.fit, algorithm, demos, seed=1, **options)


@app.command
def record(out: Path, *names: str) -> None:
    warnings.simplefilter("ignore")
    results = {
        name: make().metrics.to_json(orient="split") for name, make in cases() if name in (names or [name])
    }
    out.write_text(json.dumps(results))


@app.command
def compare(before: Path, after: Path) -> None:
    old, new = json.loads(before.read_text()), json.loads(after.read_text())
    for name in new:
        print(f"{name:24}{'identical' if old[name] == new[name] else 'DIFFERENT'}")


if __name__ == "__main__":
    app()
