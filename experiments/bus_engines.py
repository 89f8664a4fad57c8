"""Rust's (1987) Table IX, group 4, and how often 95% intervals cover the truth on simulated buses."""

from pathlib import Path

import cyclopts
import numpy as np
import pandas as pd

import irlkit
from experiments.common import report, timed
from irlkit.planning import policy_iteration

BINS, DISCOUNT = 90, 0.9999
RISES = np.array([1682, 2555, 55]) / 4292


def model() -> tuple[irlkit.TabularMDP, dict[str, np.ndarray]]:
    transitions = np.zeros((BINS, 2, BINS))
    for state in range(BINS):
        np.add.at(transitions[state, 0], np.minimum(state + np.arange(3), BINS - 1), RISES)
    transitions[:, 1] = transitions[0, 0]
    features = {"RC": np.tile([0.0, -1.0], (BINS, 1)), "theta": np.outer(-0.001 * np.arange(BINS), [1, 0])}
    return irlkit.TabularMDP(transitions, actions=["keep", "replace"]), features


def simulate(
    policy: np.ndarray, rng: np.random.Generator, buses: int = 100, months: int = 117
) -> irlkit.Demos:
    state, rows = np.zeros(buses, int), []
    for _ in range(months):
        replace = rng.random(buses) < policy[state, 1]
        rows.append(
            pd.DataFrame(
                {"episode": np.arange(buses), "state": state, "action": np.where(replace, "replace", "keep")}
            )
        )
        state = np.minimum(np.where(replace, 0, state) + rng.choice(3, buses, p=RISES), BINS - 1)
    return irlkit.Demos.from_dataframe(pd.concat(rows))


def main(data: Path, repeats: int = 400) -> None:
    mdp, features = model()
    demos = irlkit.import_demos(data / "bus_engines.csv", episode="bus", obs="mileage_bin", action="decision")
    seconds, run = timed(lambda: irlkit.fit("maxent", demos, mdp=mdp, features=features, discount=DISCOUNT))
    errors = {kind: run.summary(kind)["std_error"].to_dict() for kind in ("opg", "hessian", "sandwich")}
    fit = {
        "weights": run.reward.weights.to_dict(),
        **errors,
        "log_likelihood": run.diagnostics["log_likelihood"],
    }
    report("bus_engines", {"table_ix": fit | {"seconds": seconds}})

    truth, policy = run.reward.weights, policy_iteration(mdp, run.reward.table, DISCOUNT, soft=True).policy
    covered = {kind: [] for kind in errors}
    for seed in range(repeats):
        demos = simulate(policy, np.random.default_rng(seed))
        refit = irlkit.fit("maxent", demos, mdp=mdp, features=features, discount=DISCOUNT, holdout=0)
        for kind, hits in covered.items():
            table = refit.summary(kind)
            hits.append(truth.between(table["low"], table["high"]))
    report(
        "bus_engines",
        {"coverage": {kind: pd.DataFrame(hits).mean().to_dict() for kind, hits in covered.items()}},
    )


if __name__ == "__main__":
    cyclopts.run(main)
