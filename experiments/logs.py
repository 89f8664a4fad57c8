"""maxent from logs alone, with default options: no model and no simulator, but for the lake's."""

import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import cyclopts
import numpy as np
import pandas as pd
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

import irlkit
from experiments import bus_engines, log_worlds
from experiments.common import SEEDS, by_name, peak_gigabytes, report, run_peer, size, timed
from experiments.worlds import sample, true_model
from irlkit.planning import policy_iteration

app = cyclopts.App(help=__doc__)
warnings.simplefilter("ignore", irlkit.IrlkitWarning)
RUST = pd.Series({"RC": 10.075, "theta": 2.293})


def rust_features(state, action):
    return {"RC": -1.0} if action == "replace" else {"theta": -0.001 * np.ravel(state)[0]}


def fit_buses(demos: irlkit.Demos, **options) -> irlkit.Run:
    return irlkit.fit("maxent", demos, features=rust_features, discount=bus_engines.DISCOUNT, **options)


def fleet(seed: int, buses: int) -> irlkit.Demos:
    mdp, features = bus_engines.model()
    reward = sum(RUST[name] * features[name] for name in features)
    policy = policy_iteration(mdp, reward, bus_engines.DISCOUNT, soft=True).policy
    return bus_engines.simulate(policy, np.random.default_rng(seed), buses)


def accuracy(runs, truth: pd.Series) -> dict:
    tables = [run.summary().loc[truth.index] for run in runs]
    errors = pd.DataFrame([table["weight"] - truth for table in tables])
    covered = pd.DataFrame([truth.between(table["low"], table["high"]) for table in tables])
    return {
        "repeats": len(tables),
        "bias": errors.mean().to_dict(),
        "squared_error": (errors**2).mean().sum(),
        "coverage": covered.mean().to_dict(),
    }


@app.command
def buses(data: Path, draws: int = 20) -> None:
    """The real buses, alone and beside a column of noise."""
    table = pd.read_csv(data / "bus_engines.csv")

    def fitted(extra: dict, **options) -> irlkit.Run:
        columns = {"episode": "bus", "obs": ["mileage_bin", *extra], "action": "decision"}
        return fit_buses(irlkit.Demos.from_dataframe(table.assign(**extra), **columns), **options)

    def described(run: irlkit.Run) -> dict:
        facts = {name: run.diagnostics[name] for name in ("model", "log_likelihood")}
        return facts | run.summary().loc[RUST.index, ["weight", "std_error"]].to_dict("list")

    results = {"default": described(fitted({})), "rows": described(fitted({}, mdp="rows"))}
    for kind, values in (("a coin", 2), ("one of ten", 10), ("a normal number", None)):
        rngs = map(np.random.default_rng, range(draws))
        noise = (
            rng.integers(values, size=len(table)) if values else rng.normal(size=len(table)) for rng in rngs
        )
        results[kind] = by_name([described(fitted({"noise": column})) for column in noise])
    report("logs", {"buses": results})


@app.command
def fleets(count: int, repeats: int = 200, mdp: str | None = None) -> None:
    runs = (fit_buses(fleet(seed, count), mdp=mdp) for seed in range(size(repeats)))
    report("logs", {f"fleets of {count}{' on rows' * bool(mdp)}": accuracy(runs, RUST)})


@app.command
def logit() -> None:
    import statsmodels.api as sm

    differences = []
    for seed in SEEDS:
        table = log_worlds.orders(seed)
        run = irlkit.fit(
            "maxent", irlkit.Demos.from_dataframe(table), features="action+columns:action", discount=0
        )
        reference = sm.Logit(table["action"] == "yes", sm.add_constant(table.iloc[:, :3])).fit(disp=False)
        differences.append(np.abs(run.reward.weights.to_numpy() / reference.params.to_numpy() - 1).max())
    report("logs", {"logit": differences})


@app.command
def firms(repeats: int = 200, width: float = 3.0) -> None:
    options = {"features": log_worlds.firm_features, "discount": log_worlds.FIRM_DISCOUNT}
    runs = (
        irlkit.fit("maxent", log_worlds.firms(seed, width=width), **options) for seed in range(size(repeats))
    )
    report("logs", {f"firms {width:g}": accuracy(runs, pd.Series(log_worlds.FIRM_WEIGHTS))})


@app.command
def neural() -> None:
    errors = []
    for seed in SEEDS:
        demos = log_worlds.small_buses(seed, size(1000))
        training, steps = demos[: len(demos) * 4 // 5], demos[len(demos) * 4 // 5 :].transitions()
        run = irlkit.fit(
            "maxent",
            training,
            hidden=(32, 32),
            discount=0.95,
            anchor=["replace"],
            anchor_reward=-5,
            seed=seed,
        )
        obs, actions = steps.observations[""], steps.actions[""]
        errors.append(
            np.abs(run.reward(obs, actions) / log_worlds.small_bus_reward(obs[:, 0], actions) - 1).mean()
        )
    report("logs", {"neural": errors})


def fit_plant(demos: irlkit.Demos, discount: float = log_worlds.PLANT_DISCOUNT) -> dict:
    seconds, run = timed(
        lambda: irlkit.fit("maxent", demos, features=log_worlds.plant_features, discount=discount)
    )
    truth = pd.Series(log_worlds.PLANT_WEIGHTS)
    weights = run.reward.weights[truth.index]
    return {"weights": weights.to_numpy(), "error": (weights / truth - 1).abs().max(), "seconds": seconds}


@app.command
def plant() -> None:
    logs = [log_worlds.plant(seed, size(600)) for seed in SEEDS]
    results = {"truth": log_worlds.PLANT_WEIGHTS, "dynamic": by_name([fit_plant(demos) for demos in logs])}
    report("logs", {"plant": results | {"myopic": by_name([fit_plant(demos, 0.0) for demos in logs])}})


@app.command
def scale() -> None:
    """The peak memory is the whole process's, and includes making the log."""
    results = {}
    for rows in (250_000, 500_000, 1_000_000):
        demos = log_worlds.plant(0, rows // 100, columns=50)
        results[rows] = fit_plant(demos) | {"peak_gigabytes": peak_gigabytes()}
    seconds, run = timed(lambda: irlkit.fit("maxent", demos, discount=log_worlds.PLANT_DISCOUNT))
    results["no features"] = {
        "seconds": seconds,
        "peak_gigabytes": peak_gigabytes(),
        "features": run.diagnostics["features"],
        "selected": len(run.diagnostics.get("selected", run.reward.weights)),
    }
    report("logs", {"scale": results})


@app.command
def lakes(maps: int = 10) -> None:
    rows = []
    for seed in range(size(maps)):
        settings = {"desc": generate_random_map(8, seed=seed)}
        task, dry = (
            irlkit.Task("FrozenLake8x8-v1", settings | {"is_slippery": slips}) for slips in (True, False)
        )
        demos, (mdp, truth), row = irlkit.record(task, episodes=50, seed=seed), true_model(task), {}
        for name, features in (("default", None), ("one-hot", "one-hot+step")):
            run = irlkit.fit("maxent", demos, features=features, seed=seed)
            row[f"{name} starc"] = irlkit.reward_distance(run.reward, truth, mdp=mdp, discount=0.99)
            row[f"{name} arrives"] = irlkit.evaluate(irlkit.replan(run, env=dry), episodes=1).mean_return
        rows.append(row)
    report("logs", {"lakes": by_name(rows)})


@app.command
def dense() -> None:
    """Rewards that differ from state to state, with and without selection."""
    results = {}
    for name, env, settings, paths, steps in (
        ("objectworld", "irlkit/Objectworld-v0", {"size": 16}, 128, 8),
        ("macrocells", "irlkit/MacrocellGrid-v0", {"size": 12, "macrocell": 3}, 300, 20),
    ):
        rows = []
        for seed in SEEDS:
            mdp, truth = true_model(irlkit.Task(env, settings | {"world_seed": seed}))
            mdp.features = None
            demos = sample(mdp, policy_iteration(mdp, 5 * truth, 0.9, soft=True).policy, paths, steps, seed)
            runs = {
                key: irlkit.fit("maxent", demos, mdp=mdp, discount=0.9, select=key == "default")
                for key in ("default", "one-hot")
            }
            rows.append({key: np.corrcoef(run.reward.table, truth)[0, 1] for key, run in runs.items()})
        results[name] = by_name(rows)
    report("logs", {"dense": results})


@app.command
def race(econirl: Path) -> None:
    """Both libraries estimate the dynamics, the weights and standard errors for 370 simulated buses."""
    demos = fleet(0, 370)
    with TemporaryDirectory() as folder:
        demos.to_dataframe().to_csv(file := Path(folder) / "buses.csv", index=False)
        results = run_peer(econirl, "econirl_buses.py", file, bus_engines.DISCOUNT)
    for name, mdp in (("irlkit", None), ("irlkit on rows", "rows")):
        first, again = (timed(lambda mdp=mdp: fit_buses(demos, mdp=mdp)) for _ in range(2))
        results[name] = {
            "first": first[0],
            "again": again[0],
            "weights": first[1].reward.weights[RUST.index].to_numpy(),
        }
    report("logs", {"race": results})


if __name__ == "__main__":
    app()
