"""Inference and what-ifs: Swissmetro, the demand for bus engines, coverage, and the size of tests."""

import warnings
from pathlib import Path
from zipfile import ZipFile

import cyclopts
import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import norm

import irlkit
from experiments.bus_engines import BINS, DISCOUNT, model, simulate
from experiments.common import IMAGES, report, size
from irlkit import plots
from irlkit.planning import policy_iteration

app = cyclopts.App(help=__doc__)

SWISSMETRO = """C(action, base=2)
    + I(time = by_action(TRAIN_TT, SM_TT, CAR_TT) / 100)
    + I(cost = by_action(TRAIN_CO * (GA == 0), SM_CO * (GA == 0), CAR_CO) / 100)"""
RUST = "I(RC = -(action == 'replace')) + I(theta = -0.001 * {bin} * (action == 'keep'))"
TRUTH = np.array([10.075, 2.293])


@app.command
def swissmetro(wheel: Path) -> None:
    """Biogeme's first logit. The data are read from its wheel: pip download --no-deps biogeme."""
    with ZipFile(wheel) as archive, archive.open("biogeme/data/data/swissmetro.dat") as file:
        survey = pd.read_csv(file, sep="\t").query("PURPOSE in (1, 3) and CHOICE != 0")
    demos = irlkit.import_demos(
        survey,
        episode="ID",
        obs=["GA", "*_TT", "*_CO"],
        action="CHOICE",
        available=["TRAIN_AV", "SM_AV", "CAR_AV"],
    )
    run = irlkit.fit("maxent", demos, features=SWISSMETRO, discount=0)
    results = {
        "decisions": demos.steps,
        "log_likelihood": f"{run.diagnostics['log_likelihood']:.3f}",
        "weights": run.reward.weights.to_dict(),
        "hessian": run.summary("hessian")["std_error"].to_dict(),
        "sandwich": run.summary()["std_error"].to_dict(),
        "francs_an_hour": run.estimate("60 * time / cost").iloc[0].to_dict(),
    }
    report("inference", {"swissmetro": results})


@app.command
def demand(data: Path) -> None:
    """Engines a bus a year, in the long run, as their price varies."""
    demos = irlkit.import_demos(data / "bus_engines.csv", episode="bus", obs="mileage_bin", action="decision")
    run = irlkit.fit(
        "maxent", demos, mdp=model()[0], features=RUST.format(bin="mileage_bin"), discount=DISCOUNT
    )
    result = irlkit.what_if(run, {"RC": "x * RC"}, over=np.arange(3, 21) / 10)
    ax = plots.what_if_curve(result, "long_run", "replace")
    ax.set(xlabel="price of an engine, as a multiple of the present one", ylabel="replacements a bus a month")
    ax.figure.savefig(IMAGES / "demand.png", dpi=90)
    curve = (
        12 * result.long_run.xs("replace", level="action").loc[[0.5, 1, 1.5, 2], "scenario":"scenario_high"]
    )
    logged = 12 * (demos.to_dataframe()["decision"] == "replace").mean()
    report(
        "inference",
        {"demand": {"logged": logged, "curve": dict(zip(curve.index, curve.to_numpy(), strict=True))}},
    )


def _true_outcomes(price: float) -> tuple[np.ndarray, float, float]:
    """Return the policy, the long-run rate of replacement and the value of a new bus, without `what_if`."""
    mdp, features = model()
    plan = policy_iteration(
        mdp, price * TRUTH[0] * features["RC"] + TRUTH[1] * features["theta"], DISCOUNT, soft=True
    )
    system = np.vstack([mdp.under(plan.policy).toarray().T - np.eye(BINS), np.ones(BINS)])
    return plan.policy, np.linalg.lstsq(system, np.eye(BINS + 1)[-1])[0] @ plan.policy[:, 1], plan.values[0]


@app.command
def fleets(dynamics: str, repeats: int, buses: int = 37) -> None:
    """Halve the price on simulated fleets, and test a useless feature.

    The dynamics are `given`, a table from the `logs`, or regressions on their `rows`.
    """
    warnings.simplefilter("ignore", irlkit.IrlkitWarning)
    (policy, before, old_value), (_, after, new_value) = _true_outcomes(1), _true_outcomes(0.5)
    truth = {"baseline": before, "scenario": after, "change": after - before}
    truth["welfare"] = (new_value - old_value) / TRUTH[0]
    options = {"mdp": model()[0] if dynamics == "given" else dynamics, "discount": DISCOUNT, "holdout": 0}
    features, rows = RUST.format(bin="state"), []
    for seed in range(size(repeats)):
        demos = simulate(policy, np.random.default_rng(seed), buses)
        run = irlkit.fit("maxent", demos, features=features, **options)
        larger = irlkit.fit("maxent", demos, features=f"{features} + I(odd = state % 2):action", **options)
        tests = {
            "wald": larger.wald_test("odd: replace")["p"] < 0.05,
            "likelihood_ratio": larger.diagnostics["l2"] == 0
            and larger.likelihood_ratio_test(run)["p"] < 0.05,
            "penalised": larger.diagnostics["l2"] > 0,
        }
        covered = _covered_at_half_price(run, truth)
        rows.append(tests | covered | {"answered": bool(covered)})
    results = pd.DataFrame(rows, dtype=float).mean()
    report("inference", {f"fleets, {dynamics}": {"buses": buses, "repeats": len(rows), **results}})


def _covered_at_half_price(run: irlkit.Run, truth: dict[str, float]) -> dict[str, bool]:
    """Say which intervals cover the truth. Return nothing where the what-if gives no long run."""
    try:
        result = irlkit.what_if(run, {"RC": "0.5 * RC"}, money="RC")
    except irlkit.IrlkitError as error:
        if "does not converge" not in str(error):
            raise
        return {}
    if (rate := result.long_run.loc["replace"]).isna().any():
        return {}
    ends = {name: rate[[f"{name}_low", f"{name}_high"]] for name in ("baseline", "scenario", "change")}
    ends["welfare"] = result.welfare.iloc[0][["change_low", "change_high"]]
    return {name: low < truth[name] < high for name, (low, high) in ends.items()}


def _shoppers(rng: np.random.Generator, persistence: float) -> irlkit.Demos:
    """200 shoppers each see 30 prices, which follow an autoregression, and buy with the log-odds 1 − price."""
    price, rows = rng.normal(0, 0.5, 200), []
    for _ in range(30):
        action = np.where(1 - price > rng.logistic(size=200), "buy", "abstain")
        rows.append(pd.DataFrame({"episode": range(200), "price": price, "action": action}))
        price = persistence * price + rng.normal(0, 0.3, 200)
    return irlkit.Demos.from_dataframe(pd.concat(rows))


@app.command
def prices(persistence: float, repeats: int = 100) -> None:
    """The long-run share of purchases on rows, where the error of the dynamics outweighs that of the weights."""
    warnings.simplefilter("ignore", irlkit.IrlkitWarning)
    truth = norm(0, 0.3 / np.sqrt(1 - persistence**2)).expect(lambda price: expit(1 - price))
    features, rows = "I(taste = action == 'buy') + I(cost = price * (action == 'buy'))", []
    for seed in range(1000, 1000 + size(repeats)):
        demos = _shoppers(np.random.default_rng(seed), persistence)
        run = irlkit.fit("maxent", demos, features=features, discount=0.9)
        rows.append(irlkit.what_if(run).long_run.loc["buy", ["baseline_low", "baseline_high"]])
    low, high = pd.DataFrame(rows).dropna().to_numpy(float).T
    covered = np.count_nonzero((low < truth) & (truth < high))
    results = {"repeats": len(rows), "given": len(low), "covered": covered, "width": np.median(high - low)}
    report("inference", {f"prices, {persistence}": results})


if __name__ == "__main__":
    app()
