import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from bs4 import BeautifulSoup

import irlkit
from irlkit import IrlkitError, IrlkitWarning
from tests.inference.worlds import (
    COSTS,
    LEVELS,
    MODES,
    machine_demos,
    machine_policy,
    machine_run,
    machines,
    travel,
    travel_demos,
    travel_probabilities,
    travel_run,
)


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    log = pd.DataFrame(
        {"episode": np.arange(600) // 4, "a": rng.lognormal(size=600), "b": rng.normal(size=600)}
    )
    log["w"] = np.repeat(rng.integers(1, 4, 150), 4) * 1.0
    return log.assign(action=np.where(rng.logistic(size=600) < 1 - log["a"] + 0.2 * log["b"], "yes", "no"))


def logit(log, features="action + a:action + b:action", **options):
    demos = irlkit.Demos.from_dataframe(log, obs=["a", "b", "w"], action_labels=["no", "yes"])
    return irlkit.fit("maxent", demos, features=features, discount=0, holdout=0, **options)


def reference(log, columns=("a", "b"), **options):
    design = sm.add_constant(log[list(columns)])
    return sm.GLM(1.0 * (log["action"] == "yes"), design, sm.families.Binomial(), **options)


def test_errors_criteria_and_tests_are_those_of_statsmodels(log):
    run, theirs = logit(log), reference(log).fit()
    np.testing.assert_allclose(run.covariance_of("hessian"), theirs.cov_params(), 1e-3)
    np.testing.assert_allclose(run.summary("hessian")[["z", "p"]].T, [theirs.tvalues, theirs.pvalues], 0.01)
    assert (run.aic, run.bic) == pytest.approx((theirs.aic, theirs.bic_llf))
    clustered = reference(log).fit(cov_type="cluster", cov_kwds={"groups": log["episode"]})
    np.testing.assert_allclose(run.covariance, clustered.cov_params(), 0.01)
    ours = run.wald_test("a: yes = -5 * b: yes, action: yes = 1", "hessian")
    wald = theirs.wald_test("a = -5 * b, const = 1", scalar=True)
    assert ours.tolist() == pytest.approx([wald.statistic, 2, wald.pvalue], rel=1e-3)
    assert run.wald_test("b: yes")["p"] == pytest.approx(run.summary().loc["b: yes", "p"])
    ratio = logit(log, "action + a:action").likelihood_ratio_test(run)
    assert ratio["statistic"] == pytest.approx(2 * (theirs.llf - reference(log, ["a"]).fit().llf), abs=1e-4)
    assert ratio["degrees_of_freedom"] == 1


def test_a_ratio_has_the_delta_methods_error():
    run = travel_run()
    time, cost = run.reward.weights[["time", "cost"]]
    gradient = 60 * np.array([1 / cost, -time / cost**2])
    error = np.sqrt(gradient @ run.covariance.loc[["time", "cost"], ["time", "cost"]].to_numpy() @ gradient)
    table = run.estimate({"text": "60 * time / cost", "code": lambda w: 60 * w["time"] / w["cost"]})
    np.testing.assert_allclose(table[["estimate", "std_error"]], [[60 * time / cost, error]] * 2, 1e-6)
    assert table.loc["text", "low"] < 90 < table.loc["text", "high"]


@pytest.mark.filterwarnings("ignore:The data cannot identify")
def test_only_what_is_identified_gets_an_interval():
    run = machine_run(features="one-hot + action", l2=0)
    assert run.covariance.loc["state 1"].isna().all()
    with pytest.warns(IrlkitWarning, match="cannot identify state 1:"):
        table = run.estimate(["state 1", "state 3 - state 1"])
    assert table["std_error"].isna().tolist() == [True, False]
    pinned = machine_run(features="one-hot + action", l2=0, fixed={"state 1": 0}).summary()
    assert table["std_error"].iloc[1] == pytest.approx(pinned.loc["state 3", "std_error"], rel=0.01)


def test_a_fixed_weight_is_an_offset(log):
    run = logit(log, fixed={"b: yes": 0.5})
    theirs = reference(log, ["a"], offset=0.5 * log["b"]).fit()
    np.testing.assert_allclose(run.reward.weights, [*theirs.params, 0.5], 1e-3)
    assert run.aic == pytest.approx(theirs.aic)
    assert run.summary()["fixed"].tolist() == [False, False, True]
    with pytest.raises(IrlkitError, match="Did you mean 'b: yes'"):
        logit(log, fixed={"b:yes": 1})


@pytest.mark.parametrize("where", [{}, {"mdp": "logs"}, {"mdp": "rows"}])
def test_fixing_weights_at_their_estimates_changes_nothing(where):
    free = machine_run(**where)
    for names in (["price"], ["price", "upkeep"]):
        fixed = machine_run(fixed=free.reward.weights[names].to_dict(), **where)
        np.testing.assert_allclose(fixed.reward.weights, free.reward.weights, 5e-3)
        assert fixed.diagnostics["parameters"] == 2 - len(names)


def test_sampling_weights_count_as_repeated_episodes(log):
    theirs, by_episode = reference(log, freq_weights=log["w"]).fit(), log.groupby("episode")["w"].first()
    by_episode.rename("weight").sample(frac=1, random_state=0).to_csv("weights.csv")
    for weights in ("w", by_episode.to_numpy(), by_episode[::-1], "weights.csv"):
        run = logit(log, sampling_weights=weights)
        np.testing.assert_allclose(run.reward.weights, theirs.params, 1e-3)
    with pytest.raises(IrlkitError, match="sampling weights"):
        _ = run.aic
    with pytest.raises(IrlkitError, match="above 0"):
        logit(log, sampling_weights="b")
    demos = machine_demos(20)
    weighted = machine_run(demos, sampling_weights=[3] * 5 + [1] * 15)
    repeated = machine_run(demos + demos[:5] + demos[:5])
    np.testing.assert_allclose(weighted.reward.weights, repeated.reward.weights, 1e-3)


def test_the_discount_is_estimated_with_a_profile_interval():
    demos = machine_demos(1000, discount=0.8)
    run = machine_run(demos, estimate_discount=True, discount=None)
    low, high = run.diagnostics["discount_interval"]
    assert 0.5 < low < 0.8 < high < 0.99
    for end in (low, high):
        test = machine_run(demos, discount=end).likelihood_ratio_test(run)
        assert test["p"] == pytest.approx(0.05, abs=0.005)
    known = machine_run(demos, discount=run.config["discount"]).summary()["std_error"]
    assert run.summary().loc["upkeep", "std_error"] > 2 * known["upkeep"]
    assert (abs(run.reward.weights - COSTS) < 3 * run.summary()["std_error"]).all()


@pytest.mark.filterwarnings("ignore:The data cannot identify")
def test_a_discount_that_any_value_would_do_for_is_not_identified():
    with pytest.warns(IrlkitWarning, match="discount is not identified"):
        run = machine_run(features="C(wear):action + action", estimate_discount=True, discount=0.7)
    assert (run.config["discount"], run.diagnostics["discount_identified"]) == (0.7, False)


@pytest.mark.parametrize("where", ["logs", "rows"])
def test_the_default_discount_gives_way_where_nobody_looks_ahead(where):
    with pytest.warns(IrlkitWarning, match="discount was set to 0"):
        run = machine_run(machine_demos(300, discount=0), mdp=where, discount=None)
    assert run.config["discount"] == 0
    assert (abs(run.reward.weights - COSTS) < 3 * run.summary()["std_error"]).all()
    assert machine_run(machine_demos(300, discount=0.99), mdp=where, discount=None).config["discount"] == 0.99


def test_one_off_choices_get_the_welfare_of_one_decision_by_default():
    with pytest.warns(IrlkitWarning, match="discount was set to 0"):
        run = irlkit.fit("maxent", travel_demos(travel()), features="action + time + cost")
    found, expected = (irlkit.what_if(each, {"cost": "2 * cost"}).welfare for each in (run, travel_run()))
    assert found["change"].item() == pytest.approx(expected["change"].item(), rel=1e-3)


def test_weights_that_rest_on_the_default_discount_are_named():
    with pytest.warns(IrlkitWarning, match=r"cannot confirm.*upkeep \("):
        run = machine_run(machine_demos(8), mdp="logs", discount=None)
    assert run.config["discount"] == 0.99


@pytest.mark.filterwarnings("ignore:In many states")
def test_a_model_from_an_environments_logs_has_its_discount():
    demos = irlkit.record(irlkit.Task("irlkit/Gridworld-v0", {"discount": 0.8}), episodes=5)
    assert irlkit.fit("maxent", demos, mdp="logs", features="step").config["discount"] == 0.8


def test_functions_of_one_name_each_get_a_row():
    run = travel_run()
    table = run.estimate([lambda w: w["time"], lambda w: w["cost"]])
    assert table["estimate"].tolist() == run.reward.weights[["time", "cost"]].tolist()


def test_a_policy_on_rows_asks_for_the_masks_that_it_was_fitted_with():
    with pytest.warns(IrlkitWarning, match="action_masks"):
        travel_run().policy.predict(travel_demos(travel())[0].observations)


def test_probabilities_and_the_likelihood_of_new_rows():
    run, new = travel_run(), travel(40, seed=1).sample(frac=1, random_state=0)
    expected = travel_probabilities(new, run.reward.weights)[0]
    found = run.predict(new, probabilities=True)
    pd.testing.assert_frame_equal(found, pd.DataFrame(expected, new.index, MODES))
    chosen = expected[np.arange(len(new)), pd.Index(MODES).get_indexer(new["mode"])]
    assert run.log_likelihood(travel_demos(new)) == pytest.approx(np.log(chosen).mean())


@pytest.mark.parametrize("options", [{}, {"horizon": 50}, {"mdp": "rows"}])
def test_the_likelihood_of_the_fitted_episodes_is_the_fits(options):
    run = machine_run(**options)
    assert run.log_likelihood(machine_demos()) == pytest.approx(run.diagnostics["log_likelihood_per_step"])
    frame = machine_demos(3).to_dataframe()
    found = run.predict(frame, probabilities=True)
    chosen = found["keep"].where(frame["action"] == "keep", found["replace"])
    assert np.log(chosen).mean() == pytest.approx(run.log_likelihood(machine_demos(3)))


def test_masks_are_respected_when_looking_ahead():
    """Replacing is on offer only in some months, at random."""
    rng, count = np.random.default_rng(0), 400

    offers = np.tile([[True, False], [True, True]], (LEVELS, 1))
    moves = np.repeat(np.repeat(machines().transitions.toarray().reshape(LEVELS, 2, -1), 2, 0), 2, 2) / 2
    rewards = -np.column_stack([COSTS[1] * np.repeat(range(LEVELS), 2), np.full(2 * LEVELS, COSTS[0])])
    policy = irlkit.planning.policy_iteration(
        irlkit.TabularMDP(moves, available=offers), rewards, 0.9, soft=True
    ).policy
    assert abs(policy[1::2] - machine_policy().policy).max() > 0.1
    wear, rows = np.zeros(count, int), []
    for _ in range(40):
        offered = rng.integers(2, size=count)
        replaces = rng.random(count) < policy[2 * wear + offered, 1]
        action = np.where(replaces, "replace", "keep")
        rows.append(
            pd.DataFrame(
                {"episode": range(count), "wear": wear, "action": action, "av_keep": 1, "av_replace": offered}
            )
        )
        wear = np.where(replaces, 0, np.minimum(wear + rng.integers(2, size=count), LEVELS - 1))
    demos = irlkit.Demos.from_dataframe(pd.concat(rows), obs="wear", available="av_*")
    table = machine_run(demos, mdp=None).summary()
    assert (abs(table["weight"] - COSTS) < 3 * table["std_error"]).all()
    assert (table["std_error"] < 0.05 * COSTS).all()
    with pytest.raises(IrlkitError, match="differ between visits"):
        machine_run(demos)


def test_tests_that_would_not_hold_are_refused():
    run = machine_run()
    for other, message in (
        (machine_run(machine_demos(20), fixed={"price": 4}), "same decisions"),
        (machine_run(fixed={"price": 4}, l2=1), "penalty"),
        (machine_run(fixed={"price": 4}, discount=0.5), "special case"),
    ):
        with pytest.raises(IrlkitError, match=message):
            run.likelihood_ratio_test(other)
    for text, message in (
        ("price = 1, 2 * price = 2", "repeat"),
        ("price >= 0", "equation"),
        ("prise", "'price'"),
    ):
        with pytest.raises(IrlkitError, match=message):
            run.wald_test(text)


def test_the_table_keeps_users_text_as_text(log):
    odd = r"[<b>50%</b> & $x_1^2$ \input{a} #~"
    run = machine_run(features={odd: np.outer(np.arange(10), [1e6, 0]), "price": np.tile([0, -1], (10, 1))})
    table = irlkit.compare_runs(
        {odd: run, "plain": machine_run(fixed={"price": 4})}, functions="upkeep / price"
    )
    assert table.to_frame().loc["upkeep / price"].tolist()[0] == ""
    assert "(fixed)" in str(table)
    page = BeautifulSoup(table.to_html(), "html.parser")
    assert page.find("b") is None
    assert [cell.text for cell in page.find_all("th")].count(odd) == 2
    lines = [line for line in table.to_latex().splitlines() if " & " in line]
    assert r"\times 10^{-7}" in lines[1]
    for line in lines:
        bare = re.sub(
            r"\$[-\d.,(){}^* ]*(\\times)?[-\d.(){}^* ]*\$|\\text\w+\{\}|\\[#$%&_{}]|\{[][*]\}", "", line
        )
        assert bare.count("&") == 2
        assert not re.search(r"[\\#$%_{}^~<>\[]", bare.removesuffix(r"\\")), line


def test_the_commands_give_what_python_does(cli):
    travel(60).to_csv("log.csv", index=False)
    cli(
        "import log.csv --out d.h5 --episode person --obs income time_* cost_* --action mode --available av_*"
    )
    cli("fit maxent d.h5 --discount 0 --out big --features", "action + time + cost + cost:income")
    cli(
        "fit maxent d.h5 --discount 0 --out small --fixed cost:income=0 --features",
        "action + time + cost + cost:income",
    )
    big = irlkit.load_run("big")
    value = big.estimate("time / cost")["estimate"].iloc[0]
    assert re.search(
        rf"vot .* {value:#.4g}", cli("table small big --demos d.h5 --function", "vot = time / cost").out
    )
    assert cli("table big --format latex").out.startswith(r"\begin{tabular}")
    assert cli("test big cost:income --json").json["p"] == pytest.approx(
        big.summary().loc["cost:income", "p"]
    )
    assert cli("test big --against small --json").json["degrees_of_freedom"] == 1
    assert cli("predict big log.csv --probabilities").out.startswith("person,bus,car,train")
    assert "Change in welfare" in cli("what-if big --money cost", "cost_car = 2 * cost_car").out
    assert cli("what-if big --without car --csv shares").out.splitlines()[2].split(",")[4] == "0.0"
    assert "name = new value" in cli("what-if big cost", code=2).err
