"""maxent on the rows of a log, with no table."""

import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from scipy.special import expit, softmax

import irlkit
from experiments import log_worlds
from experiments.log_worlds import FIRM_WEIGHTS, PLANT_WEIGHTS, firm_features, plant_features, tauchen
from experiments.logs import RUST, fleet
from experiments.worlds import sample
from irlkit import Demos, IrlkitError, IrlkitWarning
from irlkit.api.fit import check_fit
from irlkit.models.reward import FunctionReward
from irlkit.planning import estimate_mdp, policy_iteration
from irlkit.rows.basis import Basis
from irlkit.rows.dynamics import LoggedDynamics
from tests.helpers import tiered
from tests.rl.models import seeds

pytestmark = pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")


@cache
def plant():
    return log_worlds.plant(0, episodes=150, columns=8)


@cache
def plant_run():
    return irlkit.fit("maxent", plant(), features=plant_features, discount=0.95)


def sales(seed=0, horizon=None, steps=3, flagged=True):
    """Optimal stopping, with a number and a text column. Selling pays 1.5 · price − 1, and waiting costs 0.1 or 0.4."""
    rng, grid, values, gaps = np.random.default_rng(seed), np.linspace(-6, 6, 241), np.zeros((2, 241)), []
    for _ in range(horizon or 200):
        wait = [[-0.1], [-0.4]] + 0.95 * values @ tauchen(grid, 0.8 * grid, 0.6).T
        values = np.logaddexp(wait, 1.5 * grid - 1)
        gaps.append(1.5 * grid - 1 - wait)
    table = pd.DataFrame(
        {"episode": range(5000), "price": rng.normal(size=5000), "kind": rng.choice(["new", "old"], 5000)}
    )
    rows = []
    for t in range(horizon or steps):
        new, old = (np.interp(table["price"], grid, gap) for gap in gaps[-1 - t * bool(horizon)])
        sells = rng.random(len(table)) < expit(np.where(table["kind"] == "old", old, new))
        rows.append(
            table.assign(action=np.where(sells, "sell", "wait"), **{"terminated": sells} if flagged else {})
        )
        table = table[~sells].assign(price=lambda left: 0.8 * left["price"] + rng.normal(0, 0.6, len(left)))
    return Demos.from_dataframe(pd.concat(rows))


def sale_features(state, action):
    return (
        {"price": state["price"], "fee": 1}
        if action == "sell"
        else {"waiting": 1 + 3 * (state["kind"] == "old")}
    )


def assert_recovers(run, truth, tolerance):
    table, truth = run.summary().loc[list(truth)], pd.Series(truth)
    assert ((table["weight"] - truth).abs() < 3.5 * table["std_error"]).all()
    assert (table["std_error"] < tolerance * truth.abs()).all()


@pytest.mark.parametrize("skew", [1, 3])
def test_with_no_discount_it_is_a_logit_however_skewed_the_columns(skew):
    table = log_worlds.orders(0, 3000, skew)
    run = irlkit.fit("maxent", Demos.from_dataframe(table), features="action+columns:action", discount=0)
    with np.errstate(all="ignore"):
        logit = sm.Logit(table["action"] == "yes", sm.add_constant(table.iloc[:, :3])).fit(disp=False)
    np.testing.assert_allclose(
        run.summary("hessian")[["weight", "std_error"]], np.c_[logit.params, logit.bse], rtol=5e-4
    )


def test_looking_ahead_recovers_weights_that_a_logit_misses():
    assert_recovers(plant_run(), PLANT_WEIGHTS, 0.05)
    assert plant_run().diagnostics["exogenous"] == [f"price_{j}" for j in range(4)]
    myopic = irlkit.fit("maxent", plant(), features=plant_features, discount=0)
    assert myopic.reward.weights["service"] > PLANT_WEIGHTS["service"] / 2


def buses_on_rows(seed, more=""):
    costs = "I(RC = -(action == 'replace')) + I(theta = -0.001 * state * (action == 'keep'))"
    return irlkit.fit("maxent", fleet(seed, 37), features=costs + more, discount=0.9999, mdp="rows")


@pytest.mark.parametrize("seed", [539, 541, 548])
def test_a_long_horizon_does_not_magnify_a_slight_misfit_of_the_values(seed):
    """Terms that are chosen by their significance alone give these fleets a tenth of the cost of mileage."""
    assert_recovers(buses_on_rows(seed), RUST.to_dict(), 1)


def test_a_likelihood_ratio_allows_for_each_fits_own_regressions():
    small, large = buses_on_rows(523), buses_on_rows(523, " + I(odd = state % 2):action")
    # This happens in few fleets, and rounding decides in which.
    small.manifest.diagnostics["log_likelihood"] = large.diagnostics["log_likelihood"] + 0.5
    assert large.likelihood_ratio_test(small)["p"] == 1


def test_firm_entry_from_two_periods():
    assert_recovers(
        irlkit.fit("maxent", log_worlds.firms(0), features=firm_features, discount=0.95), FIRM_WEIGHTS, 0.15
    )


@pytest.mark.parametrize(("horizon", "flagged"), [(None, True), (None, False), (5, True)])
def test_a_number_a_text_column_and_an_action_that_ends_the_episode(horizon, flagged):
    run = irlkit.fit(
        "maxent", sales(0, horizon, flagged=flagged), features=sale_features, discount=0.95, horizon=horizon
    )
    assert_recovers(run, {"price": 1.5, "fee": -1, "waiting": -0.1}, 0.4)


def test_with_no_features_the_columns_that_matter_are_selected():
    table = log_worlds.orders(0).assign(
        **{f"noise {j}": np.random.default_rng(j).normal(size=5000) for j in range(20)}
    )
    run = irlkit.fit("maxent", Demos.from_dataframe(table), discount=0)
    assert run.diagnostics["selected"] == ["action: yes", "price: yes", "size: yes", "delay: yes"]
    assert run.reward.weights["noise 3: yes"] == 0


@settings(max_examples=5)
@given(seeds)
def test_where_the_basis_spans_the_states_planning_is_that_of_the_counted_model(seed):
    rng = np.random.default_rng(seed)
    transitions = 0.7 * np.eye(3)[[[1, 2], [2, 0], [0, 1]]] + 0.3 * rng.dirichlet(np.ones(3), (3, 2))
    mdp, rewards = irlkit.TabularMDP(transitions, np.full(3, 1 / 3)), np.array([[0, 1.0], [3, 2], [-3, -4]])
    steps = sample(mdp, mdp.uniform_policy, 100, 30, seed).transitions()
    counts = np.zeros((3, 2, 3))
    np.add.at(counts, tuple(estimate_mdp(steps).steps[1:]), 1)
    exact = policy_iteration(
        irlkit.TabularMDP(counts / counts.sum(2, keepdims=True)), rewards, 0.9, soft=True
    )
    spaces = steps.demos.observation_space, steps.demos.action_space
    reward = FunctionReward(*spaces, lambda s, a, _: rewards[s, a])
    q_values = LoggedDynamics(steps, 0.9).q_values(reward)
    np.testing.assert_allclose(softmax(q_values, 1), exact.policy[steps.obs[""]], atol=0.03)


@given(seeds)
def test_the_basis_finds_products_of_columns_exactly(seed):
    rng = np.random.default_rng(seed)
    x, (i, j, k) = rng.normal(3, 2, (500, 6)), rng.integers(6, size=3)
    target, basis = (x[:, i] * x[:, j] - x[:, k])[:, None], Basis.constant(x, np.zeros(6, bool))
    for _ in range(4):
        basis = basis.grown(x, target, None, 20)
    np.testing.assert_allclose(basis(x) @ np.linalg.lstsq(basis(x), target)[0], target, atol=1e-6)


@pytest.mark.filterwarnings("error::irlkit.IrlkitWarning")
def test_a_stored_run_needs_no_function_and_acts_the_same():
    plant_run().save("run")
    steps = plant()[:3].transitions()
    obs, actions = steps.observations[""], steps.actions[""]
    for run in (irlkit.load_run("run"), pickle.loads(pickle.dumps(plant_run()))):
        np.testing.assert_allclose(run.reward(obs, actions), plant_run().reward(obs, actions), atol=1e-4)
        np.testing.assert_allclose(
            run.policy.action_probabilities(steps.obs),
            plant_run().policy.action_probabilities(steps.obs),
            atol=1e-4,
        )


def test_a_function_that_cannot_be_stored_exactly_says_so():
    def jagged(state, action):
        return {"wave": np.sin(40 * state[0]) * (action == "yes")}

    irlkit.fit(
        "maxent", Demos.from_dataframe(log_worlds.orders(0, 500)), features=jagged, discount=0, out="run"
    )
    with pytest.warns(IrlkitWarning, match="approximated"):
        irlkit.load_run("run").reward(np.ones(3), "yes")


@pytest.mark.long
def test_replanning_for_a_price_or_for_other_logs():
    def free_service(state, action):
        return plant_features(state, action) | {"service": 0.0}

    def service_share(run):
        return run.policy.action_probabilities(plant().transitions().obs)[:, 2].mean()

    table = (
        plant().to_dataframe().sample(frac=1, random_state=0)[[*plant().schema.observation_columns, "action"]]
    )
    shuffled = Demos.from_dataframe(
        table.assign(episode=np.arange(len(table)) // 100)
    )  # Service mends nothing here.
    same, cheap, futile = (
        service_share(irlkit.replan(plant_run(), **change))
        for change in ({"discount": 0.95}, {"features": free_service}, {"demos": shuffled})
    )
    assert same == pytest.approx(service_share(plant_run()), rel=0.03)
    assert cheap > 2 * same > 6 * futile


def test_replanning_refuses_a_file_that_holds_other_logs_by_now():
    sales()[:50].save("log.h5")
    irlkit.fit("maxent", "log.h5", features="action", discount=0, out="run")
    assert irlkit.replan(irlkit.load_run("run"), discount=0.5).diagnostics["converged"]
    sales()[50:100].save("log.h5", force=True)
    with pytest.raises(irlkit.IrlkitError, match="not at hand"):
        irlkit.replan(irlkit.load_run("run"), discount=0.5)


def test_a_neural_reward_under_the_stated_normalisation():
    demos, options = (
        log_worlds.small_buses(0, 200, irrelevant=5),
        {"hidden": (16,), "discount": 0.95, "l2": 10, "holdout": 0},
    )
    with pytest.warns(IrlkitWarning, match="mean reward of replace to be -5"):
        irlkit.fit(
            "maxent", demos, anchor=["replace"], anchor_reward=-5, max_iterations=600, out="run", **options
        )
    steps = demos[:20].transitions()
    obs, actions = steps.observations[""], steps.actions[""]
    reward, truth = irlkit.load_run("run").reward, log_worlds.small_bus_reward(obs[:, 0], actions)
    assert np.abs(reward(obs, actions) / truth - 1).mean() < 0.1
    assert np.abs(reward.untrained(np.random.default_rng(0))(obs, actions) / truth - 1).mean() > 0.3


@pytest.mark.parametrize(
    "flags", tiered(["", "--features f.py:features+kind", "--hidden 8 --max-iterations 100"], first=[""])
)
@pytest.mark.usefixtures("brief_checks")
def test_every_command_works_on_a_fit_on_rows(cli, flags):
    Path("f.py").write_text(
        "def features(s, a):\n    return {'price': s['price'], 'fee': 1} if a == 'sell' else {}\n"
    )
    sales()[:400].save("log.h5")
    assert "too mixed for a table" in cli(f"fit maxent log.h5 --discount 0.95 {flags} --out run").out
    Path("new.csv").write_text("kind,price\nold,3\nnew,-3\n")
    assert cli("predict run new.csv").out.split()[1:] == ["sell", "wait"]
    cli("replan run --discount 0.5 --out myopic")
    assert "grade" in cli("eval run --json").out
    cli("report run --out report.html")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": np.ones((3, 1))}, "state by state"),
        ({"mdp": "rows", "bins": 3}, "`bins`"),
        ({"features": "wear_9"}, "Did you mean 'wear_"),
        ({"anchor": ["run"]}, "`hidden`"),
        ({"hidden": (4,), "anchor": ["rn"]}, "Did you mean 'run'"),
        ({"horizon": 5}, "more than the horizon"),
    ],
    ids=str,
)
def test_mistakes_are_refused_before_any_work(options, message):
    with pytest.raises(IrlkitError, match=message):
        check_fit("maxent", plant(), None, options)


@given(seeds)
def test_tiny_and_degenerate_logs_fit(seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(2, 40)
    columns = {
        "a": rng.normal(size=rows),
        "same": 1.5,
        "b": rng.choice(["x", "y"], rows),
        "c": 1e9 * rng.random(rows),
    }
    table = pd.DataFrame(columns).assign(
        episode=np.arange(rows) // rng.integers(1, 50), action=np.arange(rows) % 3
    )
    demos = Demos.from_dataframe(table)
    run = irlkit.fit("maxent", demos, seed=seed % 100)
    assert np.isfinite(run.policy.action_probabilities(demos.transitions().obs)).all()


def test_a_linear_fit_does_not_load_torch():
    sales()[:100].save("log.h5")
    script = "import sys, irlkit; irlkit.fit('maxent', 'log.h5'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=False).returncode == 0
