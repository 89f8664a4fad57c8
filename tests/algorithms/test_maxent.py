from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import irlkit
from experiments import bus_engines
from experiments.worlds import sample, true_model
from irlkit import Demos, IrlkitError, IrlkitWarning
from irlkit.api.fit import check_fit
from irlkit.envs.worlds.roads import WEIGHTS
from irlkit.planning import backward_induction, policy_iteration

pytestmark = pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")

LAYOUT = ["...G", ".P..", "..P.", "...."]
MDP, _ = true_model(irlkit.Task("irlkit/Gridworld-v0", {"layout": LAYOUT, "pits_end": False}))
CELLS = np.array(list("".join(LAYOUT)))
FEATURES = {"step": 1.0 * (CELLS != "G"), "pit": 1.0 * (CELLS == "P")}
TRUTH = -1.5 * FEATURES["step"] - 2 * FEATURES["pit"]
EXPERT = policy_iteration(MDP, TRUTH, 0.9, soft=True).policy


def fit(demos, **options):
    return irlkit.fit("maxent", demos, **{"mdp": MDP, "features": FEATURES, "discount": 0.9} | options)


def assert_recovers(run, truth=(-1.5, -2)):
    table = run.summary()
    assert (np.abs(table["weight"] - list(truth)) < 3.5 * table["std_error"]).all()
    assert (table["std_error"] < 0.2 * np.abs(truth)).all()
    assert run.diagnostics["converged"]


@pytest.mark.parametrize(("cut_off", "subsample"), [(100, 1), (3, 1), (100, 4)])
def test_the_weights_are_right_however_episodes_end(cut_off, subsample):
    run = fit(sample(MDP, EXPERT, 1500, cut_off, 0), subsample=subsample)
    assert_recovers(run)
    assert run.diagnostics["held_out_log_likelihood"] > run.diagnostics["log_likelihood_of_chance"] + 0.05
    assert run.config["l2"] == 0


def test_random_demonstrations_do_no_better_than_chance():
    diagnostics = fit(sample(MDP, MDP.uniform_policy, 500, 30, 0)).diagnostics
    assert diagnostics["held_out_log_likelihood"] < diagnostics["log_likelihood_of_chance"] + 0.005


def test_a_finite_horizon():
    policy = backward_induction(MDP, TRUTH, 5, soft=True).policy
    run = fit(sample(MDP, policy, 2000, 5, 0), horizon=5, discount=None)
    assert_recovers(run)
    assert run.policy.predict(0, run.policy.predict(0)[1])[1] == 2


@pytest.mark.parametrize("scale", [-1.0, 1e-6, 1e6])
def test_the_scale_and_sign_of_features_make_no_difference(scale):
    demos = sample(MDP, EXPERT, 100, 30, 0)
    scaled = fit(demos, features=FEATURES | {"pit": scale * FEATURES["pit"]})
    np.testing.assert_allclose(scaled.reward.table, fit(demos).reward.table, atol=1e-3)


def test_every_form_of_features_gives_the_same_reward():
    demos, array = sample(MDP, EXPERT, 100, 30, 0), np.column_stack(list(FEATURES.values()))
    frame = pd.DataFrame({"state": range(16), **FEATURES})[::-1]
    frame.to_csv("features.csv", index=False, sep=";")
    forms = [array, sparse.csr_array(array), np.repeat(array[:, None], 4, 1), frame, "features.csv"]
    forms += [
        lambda s: {"step": CELLS[s] != "G"} | ({"pit": 1} if CELLS[s] == "P" else {}),
        lambda s, a: array[s],
    ]
    for form in forms:
        np.testing.assert_allclose(
            fit(demos, features=form).reward.weights, fit(demos).reward.weights, atol=1e-6
        )


def test_what_cannot_be_identified_is_said():
    with pytest.warns(IrlkitWarning, match="cannot identify the weight of pit, hole. Some"):
        run = fit(sample(MDP, EXPERT, 300, 30, 0), features=FEATURES | {"hole": FEATURES["pit"]})
    assert run.summary()["identified"].tolist() == [True, False, False]
    assert run.reward.weights["pit"] == pytest.approx(run.reward.weights["hole"])


def test_a_perfect_expert_gives_finite_weights_unless_the_penalty_is_refused():
    mdp, truth = true_model(irlkit.Task("irlkit/Gridworld-v0", {"layout": ["S..G"]}))
    demos = sample(mdp, policy_iteration(mdp, truth).policy, 20, 30, 0)
    assert fit(demos, mdp=mdp, features="step").diagnostics["l2"] > 0
    with pytest.warns(IrlkitWarning, match="predicted perfectly"):
        assert not fit(demos, mdp=mdp, features="step", l2=0).diagnostics["converged"]


def test_the_sandwich_sees_through_copied_steps():
    demos = sample(MDP, EXPERT, 400, 1, 0)
    fourfold = Demos.from_episodes(
        [replace(e, observations=e.observations[[0] * 4], actions=e.actions[[0] * 4]) for e in demos],
        demos.schema,
    )
    once, copied = (
        fit(each, mdp=np.full((16, 4, 16), 1 / 16), features="action") for each in (demos, fourfold)
    )
    for kind, ratio in (("sandwich", 1), ("hessian", 0.5), ("opg", 0.5)):
        np.testing.assert_allclose(
            copied.summary(kind)["std_error"], ratio * once.summary(kind)["std_error"], rtol=1e-2
        )


def test_dynamics_from_the_logs():
    run = fit(sample(MDP, EXPERT, 600, 60, 0), mdp=None, features=None)
    assert (run.diagnostics["model"], run.diagnostics["coverage"]["states_seen"]) == ("logs", 16)
    assert np.corrcoef(run.reward(np.arange(16)), TRUTH)[0, 1] > 0.8


def test_rusts_table_ix(real_data):
    mdp, features = bus_engines.model()
    demos = Demos.from_dataframe(
        pd.read_csv(real_data / "bus_engines.csv"), episode="bus", obs="mileage_bin", action="decision"
    )
    run = irlkit.fit(
        "maxent", demos, mdp=mdp.transitions, features=np.stack(list(features.values()), 2), discount=0.9999
    )
    np.testing.assert_allclose(
        run.summary("opg")[["weight", "std_error"]], [[10.075, 1.582], [2.293, 0.639]], atol=0.002
    )
    np.testing.assert_allclose(run.summary("hessian")["std_error"], [1.351, 0.554], atol=0.002)
    assert run.diagnostics["log_likelihood"] == pytest.approx(-163.584, abs=0.002)
    assert run.policy.predict(89)[0] == "keep"


def test_a_network_learns_what_a_line_cannot():
    mdp, _ = true_model(irlkit.Task("irlkit/Gridworld-v0", {"layout": ["." * 9]}))
    position = np.linspace(-1, 1, 9)
    truth = -3 * np.abs(np.abs(position) - 0.5)
    demos = sample(mdp, policy_iteration(mdp, truth, 0.9, soft=True).policy, 400, 20, 0)
    runs = [
        fit(demos, mdp=mdp, features=position[:, None], hidden=hidden, l2=0.1, holdout=0)
        for hidden in ((), (16, 16))
    ]
    runs[1].save("run")
    linear, deep = (
        np.corrcoef(run.reward(np.arange(9)), truth)[0, 1] for run in (runs[0], irlkit.load_run("run"))
    )
    assert deep > 0.9 > 0.3 > abs(linear)


def test_many_features_take_the_first_order_route():
    mdp, truth = true_model(irlkit.Task("irlkit/MacrocellGrid-v0", {"size": 33, "macrocell": 11}))
    demos = sample(mdp, policy_iteration(mdp, 3 * truth, 0.8, soft=True).policy, 1000, 30, 0)
    run = fit(demos, mdp=mdp, features="one-hot", discount=0.8, l2=1, holdout=0)
    assert run.diagnostics["converged"]
    assert np.corrcoef(run.reward.table, truth)[0, 1] > 0.4


def test_route_choice_with_a_destination_for_each_trip():
    demos = irlkit.record(
        irlkit.Task("irlkit/RoadNetwork-v0", {"size": 6}), episodes=500, deterministic=False
    )
    run = irlkit.fit("maxent", demos, model="paths", out="run")
    table = run.summary()
    assert (np.abs(table["weight"] - pd.Series(WEIGHTS)) < 3.5 * table["std_error"]).all()
    assert irlkit.evaluate("run", episodes=20).episodes["terminated"].all()
    with pytest.raises(IrlkitError, match="`model` paths"):
        irlkit.fit("maxent", demos)


def test_trips_of_named_nodes_through_an_edge_table(cli):
    edges = [("A", "B", 1), ("B", "D", 1), ("A", "C", 1), ("C", "D", 3), ("C", "E", 1)]
    pd.DataFrame(edges, columns=["From", "To", "minutes"]).to_csv("edges.csv", index=False)
    trips = [(trip, node) for trip, path in enumerate(["ABD"] * 8 + ["ACD"] * 2) for node in path]
    pd.DataFrame(trips, columns=["trip", "node"]).to_csv("trips.csv", index=False)
    cli("import trips.csv --no-actions --out d.h5")
    assert "minutes" in cli("fit maxent d.h5 --mdp edges.csv --model paths --out run").out
    run = irlkit.load_run("run")
    assert run.reward.weights["minutes"] == pytest.approx(-np.log(4) / 2, abs=1e-3)
    assert [run.policy.predict(("A", goal))[0] for goal in "DE"] == ["B", "C"]
    pd.DataFrame([("A", "B", 9), *edges[1:]], columns=["from", "to", "minutes"]).to_csv(
        "jam.csv", index=False
    )
    cli("replan run --mdp jam.csv --out jammed")
    assert irlkit.load_run("jammed").policy.predict(("A", "D"))[0] == "C"


def test_replanning_goes_round_a_new_wall():
    open_, walled = (
        irlkit.Task("irlkit/Gridworld-v0", {"layout": [top, "..."], "noise": 0}) for top in ("S.G", "S#G")
    )
    run = irlkit.fit("maxent", irlkit.record(open_, episodes=5), features="step")
    assert irlkit.evaluate(run, walled, 1).mean_return == 0
    assert irlkit.evaluate(irlkit.replan(run, env=walled), episodes=1).mean_return == 1


def test_a_model_that_contradicts_the_data_is_refused():
    certain, truth = true_model(irlkit.Task("irlkit/Gridworld-v0", {"noise": 0}))
    demos = sample(certain, policy_iteration(certain, truth).policy, 20, 30, 0)
    turned = np.roll(certain.transitions.toarray().reshape(25, 4, 25), 1, axis=1)
    with pytest.raises(IrlkitError, match="numbered as in the demonstrations"):
        irlkit.fit("maxent", demos, mdp=irlkit.TabularMDP(turned, terminal=certain.terminal))
    with pytest.raises(IrlkitError, match="have 20 among their states"):
        irlkit.fit("maxent", Demos.from_arrays([20, 21], [0, 1]), mdp=MDP)


def test_text_actions_in_another_order_than_a_slippery_models_are_noticed():
    steps = sample(MDP, EXPERT, 100, 30, 0).to_dataframe()
    words = ["up", "right", "down", "left"]
    steps["action"] = np.array(words)[steps["action"]]
    with pytest.raises(IrlkitError, match="alphabetically"):
        fit(Demos.from_dataframe(steps))
    assert fit(Demos.from_dataframe(steps, action_labels=words)).reward.weights["pit"] < -1


def test_an_option_that_is_never_chosen_gets_no_tight_interval():
    rng = np.random.default_rng(0)
    demos = Demos.from_arrays(
        rng.integers(4, size=200), rng.integers(2, size=200), episode=np.arange(200) // 10
    )
    run = fit(demos, mdp=np.full((4, 3, 4), 0.25), features="action")
    assert run.diagnostics["l2"] > 0
    assert run.summary()["std_error"]["action: 2"] > 1


def test_a_feature_that_is_constant_but_for_rounding():
    demos, wobble = sample(MDP, EXPERT, 100, 30, 0), np.sin(np.arange(16)) ** 2 + np.cos(np.arange(16)) ** 2
    exact, rounded = (
        fit(demos, features=FEATURES | {"one": one}).reward.table for one in (np.ones(16), wobble)
    )
    np.testing.assert_allclose(rounded, exact, atol=1e-6)


def test_a_fit_that_is_worse_than_guessing_says_so():
    with pytest.warns(IrlkitWarning, match="worse than guessing"):
        fit(sample(MDP, EXPERT, 100, 30, 0), features={"pit": FEATURES["pit"]}, discount=0.99)


def test_trips_keep_their_destinations_when_subsampled_and_far_off_loops_do_not_count():
    edges = [("A", "B", 1), ("B", "D", 1), ("A", "C", 1), ("C", "D", 3), ("X", "Y", 0), ("Y", "X", 0)]
    trips = [
        (trip, *step) for trip, path in enumerate(["ABD"] * 800 + ["ACD"] * 200) for step in pairwise(path)
    ]
    demos = Demos.from_dataframe(pd.DataFrame(trips, columns=["trip", "state", "action"]))
    graph = pd.DataFrame(edges, columns=["from", "to", "minutes"])
    run = irlkit.fit("maxent", demos, mdp=graph, model="paths", subsample=2)
    assert run.reward.weights["minutes"] == pytest.approx(-np.log(4) / 2, abs=0.1)


def test_replanning_in_the_same_world_changes_nothing():
    rows = [(s, a, (s + a) % 4, 1.0) for s in range(4) for a in (-1, 1)]
    table = pd.DataFrame(rows, columns=["state", "action", "next_state", "probability"])
    run = fit(Demos.from_arrays([1, 2, 1, 2, 3], [1, -1, 1, 1]), mdp=table, terminal=[3], features="step")
    np.testing.assert_allclose(irlkit.replan(run, table).policy.probabilities, run.policy.probabilities)
    assert (irlkit.replan(run, table, terminal=[0]).reward.table != 0).tolist() == [False, True, True, True]
    with pytest.raises(irlkit.IrlkitError, match="terminal states of a changed model"):
        irlkit.replan(run, terminal=[0], discount=0.5)


@pytest.mark.parametrize(
    "options", [{"model": "paths", "horizon": 3}, {"discount": 1}, {"terminal": [3]}], ids=str
)
def test_options_that_do_not_go_together_are_refused_before_any_work(options):
    with pytest.raises(IrlkitError):
        check_fit("maxent", sample(MDP, EXPERT, 3, 5, 0), None, options)


def test_stored_runs_say_whether_they_are_soft_and_keep_their_network():
    folder = Path(__file__).parents[1] / "fixtures" / "version-1"
    runs = [irlkit.load_run(folder / name) for name in ("network-form", "table")]
    assert [run.policy.is_soft for run in runs] == [run.algorithm == "maxent" for run in runs]
    reward = runs[0].reward
    np.testing.assert_allclose(reward.form(reward.find_features().matrix), reward.table, atol=1e-12)


def test_an_untrained_copy_of_a_loaded_reward_keeps_its_features():
    fit(sample(MDP, EXPERT, 50, 30, 0), out="run")
    reward = irlkit.load_run("run").reward
    control = reward.untrained(np.random.default_rng(0))
    assert len(np.unique(control.table)) == 3
    assert not np.allclose(control.table, reward.table)
