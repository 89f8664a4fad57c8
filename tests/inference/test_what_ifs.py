import itertools

import numpy as np
import pandas as pd
import pytest

import irlkit
from irlkit import IrlkitError, IrlkitWarning
from irlkit.algorithms import maxent
from irlkit.tabular import routes
from tests.inference.worlds import (
    COSTS,
    machine_demos,
    machine_policy,
    machine_run,
    machines,
    replacement_rate,
    travel,
    travel_probabilities,
    travel_run,
)


def test_a_dearer_car_in_a_logit_is_the_closed_form_and_its_interval_that_of_drawn_weights():
    run, log = travel_run(), travel()
    result = irlkit.what_if(run, {"cost_car": "1.5 * cost_car"}, money="cost")

    dearer = log.assign(cost_car=1.5 * log["cost_car"])

    def outcomes(weights):
        (before, old), (after, new) = (travel_probabilities(each, weights) for each in (log, dearer))
        return before[:, 1].mean(), after[:, 1].mean(), (new - old).mean() / -weights["cost"]

    weights = run.reward.weights
    car, welfare = result.shares.loc["car"], result.welfare.iloc[0]
    assert (car["baseline"], car["scenario"], welfare["change"]) == pytest.approx(outcomes(weights))
    draws = np.random.default_rng(0).multivariate_normal(weights, run.covariance, 100)
    errors = np.std([outcomes(pd.Series(each, weights.index)) for each in draws], 0)
    widths = car["scenario_high"] - car["scenario_low"], welfare["change_high"] - welfare["change_low"]
    assert widths == pytest.approx(2 * 1.96 * errors[1:], rel=0.2)
    assert len(result.probabilities) == 3 * len(log)


def test_an_attribute_changes_in_every_feature_that_reads_it():
    run = travel_run("action + time + cost + cost:income")
    by_name = irlkit.what_if(run, {"cost": "cost * where(action == 'bus', 2, 1)"}).shares
    expected = run.predict(travel().assign(cost_bus=2 * travel()["cost_bus"]), probabilities=True).mean()
    np.testing.assert_allclose(by_name["scenario"], expected)
    closed = irlkit.what_if(run, without="train").shares["scenario"]
    np.testing.assert_allclose(closed, run.predict(travel().assign(av_train=0), probabilities=True).mean())


def test_a_curve_in_a_table_is_exact_and_needs_nothing_but_the_run():
    machine_run().save("run")
    weights = irlkit.load_run("run").reward.weights.to_numpy()
    result = irlkit.what_if("run", {"price": "x * price"}, over=[0.5, 1, 2], money="price")
    curve = result.long_run.xs("replace", level="action")
    for x, row in curve.iterrows():
        plan = machine_policy(weights * [x, 1])
        assert row["scenario"] == pytest.approx(replacement_rate(plan.policy), rel=1e-5)
        assert (
            row["scenario_low"]
            < replacement_rate(machine_policy(COSTS * [x, 1]).policy)
            < row["scenario_high"]
        )
        gain = (plan.values[0] - machine_policy(weights).values[0]) / weights[0]
        assert result.welfare.loc[x, "change"].item() == pytest.approx(gain)
    by_column = irlkit.what_if("run", {"wear": "2 * wear"}).long_run.loc["replace", "scenario"]
    assert by_column == pytest.approx(replacement_rate(machine_policy(weights * [1, 2]).policy), rel=1e-5)


@pytest.mark.parametrize("where", ["logs", "rows"])
def test_logs_alone_give_the_long_run(where):
    run = machine_run(machine_demos(300), mdp=where)
    row = irlkit.what_if(run, {"price": "0.7 * price"}).long_run.loc["replace"]
    truths = (replacement_rate(machine_policy(COSTS * [x, 1]).policy) for x in (1, 0.7))
    for name, truth in zip(("baseline", "scenario"), truths, strict=True):
        assert row[f"{name}_low"] < truth < row[f"{name}_high"] < 1.2 * row[f"{name}_low"]


def shoppers(one_in):
    """One shopper in so many is keen for life, and buys in 80% of visits where the others buy in 20%."""
    rng, keen = np.random.default_rng(0), np.arange(2000) // 20 % one_in == 1
    log = pd.DataFrame({"episode": np.arange(2000) // 20, "keen": 1.0 * keen})
    log["action"] = np.where(rng.random(2000) < 0.2 + 0.6 * keen, "buy", "abstain")
    return irlkit.Demos.from_dataframe(log)


def shopping_run(**options):
    options |= {"mdp": "rows", "discount": 0.5, "features": "action + keen:action"}
    return irlkit.fit("maxent", shoppers(2), **options)


def test_the_long_run_on_rows_counts_episodes_by_their_sampling_weights():
    run = shopping_run(sampling_weights="1 + 8 * keen")
    assert irlkit.what_if(run).long_run.loc["buy", "baseline"] == pytest.approx(0.74, abs=0.04)


@pytest.mark.parametrize(("weights", "one_in"), [("1 + 8 * keen", 2), (None, 10)])
def test_logs_of_the_same_dynamics_change_nothing_whoever_is_in_them(weights, one_in):
    with pytest.warns(IrlkitWarning, match="normalisation"):
        result = irlkit.what_if(shopping_run(sampling_weights=weights), demos=shoppers(one_in))
    assert result.long_run["change"].tolist() == pytest.approx([0, 0], abs=1e-3)
    assert result.welfare["change"].item() == pytest.approx(0, abs=1e-3)


def falling_prices(shoppers, steps, sensitivity=1.0, persistence=0.9, seed=0):
    """A price that no choice affects starts at 3 and reverts to 0. `value` is each decision's expected utility."""
    rng, price, rows = np.random.default_rng(seed), np.full(shoppers, 3.0), []
    for _ in range(steps):
        utility = 1 - sensitivity * price
        action = np.where(utility > rng.logistic(size=shoppers), "buy", "abstain")
        columns = {"price": price, "action": action, "value": np.logaddexp(0, utility)}
        rows.append(pd.DataFrame({"episode": range(shoppers)} | columns))
        price = persistence * price + rng.normal(0, 0.4, shoppers)
    return pd.concat(rows)


def price_run(log):
    features = "I(taste = action == 'buy') + I(cost = price * (action == 'buy'))"
    demos = irlkit.Demos.from_dataframe(log.drop(columns="value"))
    return irlkit.fit("maxent", demos, features=features, discount=0.9)


def test_the_long_run_on_rows_is_no_surer_than_the_dynamics_are():
    """Short logs of a slow price say little of where it settles. The weights' error alone covers one log of these."""
    settled = (falling_prices(4000, 150, persistence=0.95)["action"].iloc[-200_000:] == "buy").mean()
    runs = (price_run(falling_prices(200, 30, persistence=0.95, seed=seed)) for seed in range(6))
    rows = [irlkit.what_if(run).long_run.loc["buy"] for run in runs]
    assert sum(row["baseline_low"] < settled < row["baseline_high"] for row in rows) >= 5


def test_a_long_run_that_rests_on_a_tenth_of_the_logs_is_withheld():
    with pytest.warns(IrlkitWarning, match="do not reach far enough"):
        result = irlkit.what_if(price_run(falling_prices(200, 30, persistence=1)))
    assert result.long_run["baseline"].isna().all()
    assert result.shares["baseline"].notna().all()


def test_the_long_run_and_welfare_follow_a_column_that_no_choice_affects():
    log = falling_prices(200, 30)
    result = irlkit.what_if(price_run(log), {"cost": "0.5 * cost"})

    before, after = falling_prices(1000, 100), falling_prices(1000, 100, 0.5)
    settled = (before["action"].iloc[-20_000:] == "buy").mean()
    assert (log["action"] == "buy").mean() < settled - 0.1
    assert result.long_run.loc["buy", "baseline"] == pytest.approx(settled, abs=0.04)
    gains = (after["value"].to_numpy() - before["value"].to_numpy()).reshape(100, -1).mean(1)
    assert result.welfare["change"].item() == pytest.approx(gains @ 0.9 ** np.arange(100), rel=0.1)


def test_logs_of_other_dynamics_give_the_long_run_under_them():
    run, slower = machine_run(machine_demos(300), mdp="rows"), machines(0.2)
    with pytest.warns(IrlkitWarning, match="normalisation"):
        result = irlkit.what_if(run, demos=machine_demos(300, seed=1, rate=0.2))
    policy = machine_policy(run.reward.weights.to_numpy(), mdp=slower).policy
    expected = replacement_rate(policy, slower)
    assert result.long_run.loc["replace", "scenario"] == pytest.approx(expected, rel=0.05)
    assert result.long_run.loc["replace", "baseline"] > 1.3 * expected


@pytest.mark.parametrize("where", ["logs", "rows"])
def test_a_curve_is_refused_where_a_column_is_called_x(where):
    log = machine_demos().to_dataframe()[["episode", "wear", "action"]].rename(columns={"wear": "x"})
    run = machine_run(irlkit.Demos.from_dataframe(log.dropna(), obs="x"), mdp=where, features="action + x")
    with pytest.raises(IrlkitError, match="has that name too"):
        irlkit.what_if(run, {"action: replace": "x"}, over=[1, 2])


def test_changed_dynamics_are_planned_in_and_their_normalisation_is_named():
    run = machine_run()
    with pytest.warns(IrlkitWarning, match="normalisation"):
        result = irlkit.what_if(run, mdp=machines(0.2))
    policy = machine_policy(run.reward.weights.to_numpy(), mdp=machines(0.2)).policy
    assert result.long_run.loc["replace", "scenario"] == pytest.approx(
        replacement_rate(policy, machines(0.2)), 1e-5
    )


@pytest.mark.filterwarnings("ignore:The data cannot identify")
def test_an_answer_that_equally_good_weights_would_change_has_no_interval():
    run = machine_run(features=f"{machine_run().config['features']} + I(downtime = -(action == 'replace'))")
    with pytest.warns(IrlkitWarning, match="cannot identify: other"):
        row = irlkit.what_if(run, {"price": "0.5 * price"}).shares.loc["replace"]
    assert not row["identified"]
    assert np.isnan(row["scenario_low"])
    assert row["baseline_low"] < row["baseline"]
    assert irlkit.what_if(run, {"upkeep": "2 * upkeep"}).shares["identified"].all()


def test_a_horizon_gives_probabilities_by_time():
    run = machine_run(horizon=50)
    result = irlkit.what_if(run, {"price": "2 * price"})
    assert result.probabilities.loc[(49, 3, "replace"), "baseline"] == pytest.approx(
        run.policy.probabilities[49, 3, 1]
    )
    assert result.long_run.loc["replace", "change_high"] < 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"change": {"prise": "1"}}, "Did you mean 'price'"),
        ({"change": {"price": "price / 0"}}, "not a finite"),
        ({"change": {"price": "2"}, "over": [1, 2]}, "values of x"),
        ({"without": ["keep", "replace"]}, "no action"),
        ({"money": "euros"}, "no feature"),
        ({"trips": "trips.csv"}, "`model` paths"),
    ],
)
def test_a_scenario_that_cannot_be_meant_is_refused(arguments, message):
    with pytest.raises(IrlkitError, match=message):
        irlkit.what_if(machine_run(), **arguments)


EDGES = pd.DataFrame(
    [
        ("a", "b", 1, 0),
        ("a", "c", 2, 0),
        ("b", "c", 1, 1),
        ("b", "d", 3, 0),
        ("c", "d", 1, 1),
        ("d", "a", 1, 0),
    ],
    columns=["from", "to", "length", "toll"],
)
PATHS = ["abd", "abcd", "acd"]


@pytest.mark.parametrize("underflow", [routes._UNDERFLOW, 1.0])
def test_flows_and_welfare_are_those_of_the_enumerated_routes(underflow, monkeypatch):
    trips = [path for path, count in zip(PATHS, (20, 12, 30), strict=True) for _ in range(count)]
    log = pd.DataFrame(
        [(i, node) for i, path in enumerate(trips) for node in path], columns=["episode", "state"]
    )
    demos = irlkit.Demos.from_dataframe(log, no_actions=True)
    run = irlkit.fit(
        "maxent", demos, mdp=EDGES, model="paths", features="length + I(fee = 2 * toll)", holdout=0
    )
    assert run.log_likelihood(demos) == pytest.approx(run.diagnostics["log_likelihood_per_step"])
    run.save("run")
    monkeypatch.setattr(routes, "_UNDERFLOW", underflow)
    demand = pd.DataFrame({"origin": ["a"], "destination": ["d"], "trips": [100]})
    result = irlkit.what_if("run", {"toll": "3 * toll"}, trips=demand)
    edges, (length, fee) = EDGES.set_index(["from", "to"]), run.reward.weights

    def odds(factor):
        rewards = length * edges["length"] + 2 * factor * fee * edges["toll"]
        return np.exp([rewards[list(itertools.pairwise(path))].sum() for path in PATHS])

    for column, factor in (("baseline", 1), ("scenario", 3)):
        uses = [["".join(edge) in path for path in PATHS] for edge in result.flows.index]
        np.testing.assert_allclose(
            result.flows[column], 100 * (uses @ odds(factor)) / odds(factor).sum(), atol=1e-9
        )
    assert result.welfare["change"].item() == pytest.approx(np.log(odds(3).sum() / odds(1).sum()))
    closed = irlkit.what_if(run, without=[("c", "d")]).flows
    assert closed.loc[("b", "d"), ["baseline", "scenario"]].tolist() == pytest.approx([20, 62], abs=0.01)
    with pytest.raises(IrlkitError, match="No route leads from a to d"):
        irlkit.what_if(run, mdp=EDGES.assign(to=["b", "c", "c", "a", "a", "a"], length=5))


def test_the_quick_way_for_many_destinations_reaches_newtons_maximum(monkeypatch):
    task = irlkit.Task("irlkit/RoadNetwork-v0", {"size": 6, "destinations": 80})
    demos = irlkit.record(task, episodes=200, deterministic=False)
    quick = irlkit.fit("maxent", demos, model="paths")
    monkeypatch.setattr(maxent, "PILOT_DESTINATIONS", 1000)
    plain = irlkit.fit("maxent", demos, model="paths")
    assert not quick.metrics.equals(plain.metrics)
    np.testing.assert_allclose(*(run.summary()[["weight", "std_error"]] for run in (quick, plain)), 2e-3)
    assert quick.diagnostics["held_out_log_likelihood"] == pytest.approx(
        plain.diagnostics["held_out_log_likelihood"], abs=1e-3
    )
