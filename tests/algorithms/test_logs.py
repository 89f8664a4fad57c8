"""maxent from logs alone: tables with shared dynamics, and selection among features."""

import pickle

import numpy as np
import pandas as pd
import pytest
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from hypothesis import given
from hypothesis import strategies as st

import irlkit
from experiments.logs import RUST, fit_buses, fleet
from experiments.worlds import sample, true_model
from irlkit import Demos, IrlkitWarning
from irlkit.algorithms.likelihood.causal import Choices, Discounted, FiniteHorizon
from irlkit.models.feature_sources import build_features
from irlkit.planning import estimate_mdp, policy_iteration
from tests.rl.models import random_mdp, seeds

pytestmark = pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")


@pytest.mark.parametrize("extra", [[], ["coin"], ["normal"]], ids=str)
def test_the_real_buses_need_no_model_and_noise_explains_nothing(real_data, extra):
    table, rng = pd.read_csv(real_data / "bus_engines.csv"), np.random.default_rng(0)
    table = table.assign(coin=rng.integers(2, size=len(table)), normal=rng.normal(size=len(table)))
    run = fit_buses(
        Demos.from_dataframe(table, episode="bus", obs=["mileage_bin", *extra], action="decision")
    )
    assert ((run.reward.weights - RUST).abs() < pd.Series({"RC": 1.582, "theta": 0.639})).all()
    assert run.diagnostics["log_likelihood"] == pytest.approx(-163.6, abs=1)
    assert run.diagnostics["model"] == ("rows" if "normal" in extra else "logs")


def test_with_no_features_the_real_buses_have_a_price_and_a_cost_of_mileage(real_data):
    demos = irlkit.import_demos(
        real_data / "bus_engines.csv", episode="bus", obs="mileage_bin", action="decision"
    )
    weights = irlkit.fit("maxent", demos, discount=0.9999).reward.weights
    assert weights[weights != 0].to_dict() == pytest.approx(
        {"action: replace": -10.07, "mileage_bin": -0.0023}, rel=0.1
    )


def test_keeping_to_what_was_seen_is_what_biases_the_buses():
    demos = fleet(0, 100)
    shared, seen = (fit_buses(demos, available=each).summary().loc["RC"] for each in ("all", "seen"))
    assert shared["low"] < RUST["RC"] < shared["high"]
    assert seen["high"] < RUST["RC"]


def test_increments_and_resets_are_shared_with_states_that_never_saw_them():
    mdp = estimate_mdp(fleet(0, 40).transitions()).mdp
    keep, replace = mdp.outcomes(np.array([5, 5]), np.array([0, 1])).toarray()
    np.testing.assert_allclose(keep[5:8], [0.392, 0.595, 0.013], atol=0.03)
    assert replace[:3].sum() == pytest.approx(1)
    assert mdp.available.all()


@given(seeds, st.sampled_from(["numbers", "text", "two columns"]), st.integers(2, 60), st.booleans())
def test_any_log_gives_a_model_that_allows_it(seed, kind, steps, ends):
    rng = np.random.default_rng(seed)
    states = {
        "numbers": {"state": rng.choice([1, 2, 3, 7, 8], steps)},
        "text": {"state": rng.choice(list("abcd"), steps)},
        "two columns": {"x": rng.integers(3, size=steps), "y": rng.integers(2, size=steps)},
    }[kind]
    table = pd.DataFrame({"episode": np.arange(steps) // 5, **states, "action": rng.integers(3, size=steps)})
    demos = Demos.from_dataframe(table.assign(terminated=ends & (np.arange(steps) % 10 == 4)))
    estimate = estimate_mdp(demos.transitions())
    _, state, action, next_state = estimate.steps
    assert estimate.mdp.available.all()
    assert (estimate.mdp.outcomes(state, action).toarray()[np.arange(len(state)), next_state] > 0).all()


def test_a_logs_last_step_does_not_overcount_endings():
    rng = np.random.default_rng(0)
    ends = rng.random((4000, 2)) < 0.3
    rows = [(e, 0, 0, ends[e, t]) for e in range(4000) for t in range(2 - ends[e, 0])]
    demos = Demos.from_dataframe(pd.DataFrame(rows, columns=["episode", "state", "action", "terminated"]))
    assert estimate_mdp(demos.transitions()).mdp.transitions[0, 1] == pytest.approx(0.3, abs=0.02)


@given(seeds, st.booleans())
def test_the_sensitivity_to_the_dynamics(seed, is_finite):
    """Against a finite difference, for counts that match the policy, as they do on average."""
    rng, mdp = np.random.default_rng(seed), random_mdp(seed)
    features, weights = build_features(rng.random((5, 3, 2)), mdp), rng.normal(size=2)
    other = irlkit.TabularMDP(
        rng.dirichlet(np.ones(5), (5, 3)), terminal=mdp.terminal, available=mdp.available
    )
    change = other.transitions - mdp.transitions

    def solved(step):
        moved = irlkit.TabularMDP(
            mdp.transitions + step * change, terminal=mdp.terminal, available=mdp.available
        )
        return (FiniteHorizon(moved, 0.9, 3) if is_finite else Discounted(moved, 0.9)).solve(
            features.reward(weights)
        )

    policy = solved(0).plan.policy.reshape(-1, 5, 3) * ~mdp.is_terminal[:, None]
    choices = Choices.tally(*np.nonzero(policy), np.zeros(np.count_nonzero(policy), int))
    choices.by_episode.data[:] = policy[policy > 0]
    measured = (
        solved(1e-6).derivatives(choices, features).gradient
        - solved(0).derivatives(choices, features).gradient
    )
    pairs = solved(0).sensitivities(choices, features)
    expected = -sum((change @ values) @ sensitivity.reshape(15, 2) for sensitivity, values in pairs)
    np.testing.assert_allclose(measured / 1e-6, expected, atol=2e-3)


def test_intervals_count_dynamics_that_differ_from_state_to_state():
    rng = np.random.default_rng(0)
    mdp = irlkit.TabularMDP(rng.dirichlet(np.ones(6), (6, 2)), np.full(6, 1 / 6))
    feature = np.array([0, 0, 0, 1, 1, 1.0])
    expert, errors, ratios = policy_iteration(mdp, 5 * feature, 0.9, soft=True).policy, [], []
    for seed in range(12):
        demos = sample(mdp, expert, 200, 30, seed)
        options = {"features": feature[:, None], "discount": 0.9, "holdout": 0}
        run = irlkit.fit("maxent", demos, **options)
        as_known = irlkit.fit("maxent", demos, mdp=run.model.mdp, **options)
        (weight, error), known_error = run.summary().iloc[0, :2], as_known.summary().iloc[0, 1]
        errors.append((weight - 5) / error)
        ratios.append(error / known_error)
    assert min(ratios) > 1.5
    assert np.sqrt(np.mean(np.square(errors))) < 1.5


@pytest.mark.parametrize("mdp", ["logs", "rows"])
def test_an_action_with_no_known_outcome_gets_no_tight_interval(mdp):
    table = fleet(0, 100).to_dataframe()[["episode", "state", "action"]]
    replaced = table["action"].eq("replace")
    table = table[replaced.groupby(table["episode"]).cumsum() - replaced == 0]
    table["truncated"] = ~table["episode"].duplicated(keep="last")
    with pytest.warns(IrlkitWarning, match="do not show what follows the action.s. replace"):
        run = fit_buses(Demos.from_dataframe(table), mdp=mdp)
    assert not run.summary().loc["RC", "std_error"] < 3


@pytest.mark.parametrize("algorithm", ["maxent", "lp", "apprenticeship"])
def test_a_run_can_be_fitted_again_on_its_own_stored_model(algorithm):
    table = pd.DataFrame(
        {"episode": [0] * 4 + [1] * 3, "state": [0, 1, 2, 1, 0, 0, 1], "action": [1, 1, 0, 0, 0, 1, 1]}
    )
    demos = Demos.from_dataframe(pd.concat([table, table[:3].assign(episode=2)]))
    irlkit.fit(algorithm, demos, discount=0.9, out="run")
    run = irlkit.load_run("run")
    again = irlkit.fit(
        algorithm,
        demos,
        discount=0.9,
        mdp=run.model.mdp,
        features=run.reward.find_features() if algorithm != "lp" else None,
    )
    assert np.isfinite(again.reward.table).all()


@pytest.mark.parametrize("seed", [102, 106])
def test_the_simplest_reward_on_a_lake_is_its_goal(seed):
    settings = {"desc": generate_random_map(8, seed=seed)}
    task, dry = (irlkit.Task("FrozenLake8x8-v1", settings | {"is_slippery": each}) for each in (True, False))
    demos = irlkit.record(task, episodes=50, seed=seed)
    simplest, dense = (irlkit.fit("maxent", demos, features=each, holdout=0) for each in (None, "one-hot"))
    assert simplest.diagnostics["selected"] == ["state 63"]
    assert (dense.reward.weights != 0).sum() > 30
    assert [
        irlkit.evaluate(irlkit.replan(run, env=dry), episodes=1).mean_return for run in (simplest, dense)
    ] == [1, 0]
    assert pickle.loads(pickle.dumps(simplest)).reward.weights.idxmax() == "state 63"


def test_a_dense_reward_is_not_made_sparse():
    mdp, _ = true_model(irlkit.Task("irlkit/Gridworld-v0", {"layout": ["......"] * 6}))
    truth = np.random.default_rng(0).normal(size=36)
    demos = sample(mdp, policy_iteration(mdp, truth, 0.9, soft=True).policy, 100, 10, 0)
    default, dense = (
        irlkit.fit("maxent", demos, mdp=mdp, discount=0.9, features=each) for each in (None, "one-hot")
    )
    np.testing.assert_allclose(default.reward.table, dense.reward.table)


def test_with_no_features_a_log_is_explained_by_its_actions_and_columns(cli, request):
    log = request.config.rootpath / "demos" / "maintenance.csv"
    cli(f"import {log} --episode machine --obs wear --action decision --out log.h5")
    assert "a table loses nothing" in cli("fit maxent log.h5 --discount 0.95 --out run").out
    weights = irlkit.load_run("run").reward.weights
    assert weights[weights != 0].to_dict() == pytest.approx({"action: replace": -4, "wear": -0.3}, rel=0.1)
    named = irlkit.fit("maxent", "log.h5", discount=0.95, features="wear+action").reward.weights
    np.testing.assert_allclose(named, weights[named.index], atol=1e-3)


@pytest.mark.long
def test_a_few_huge_weights_do_not_stand_in_for_a_region_that_the_expert_avoids():
    mdp, truth = true_model(irlkit.Task("irlkit/Objectworld-v0", {"size": 16, "world_seed": 3}))
    mdp.features = None
    demos = sample(mdp, policy_iteration(mdp, 5 * truth, 0.9, soft=True).policy, 128, 8, 3)
    run = irlkit.fit("maxent", demos, mdp=mdp, discount=0.9, select=True)
    assert "selected" not in run.diagnostics
    assert np.corrcoef(run.reward.table, truth)[0, 1] > 0.55  # The few would reach 0.38.
