import numpy as np
import pandas as pd
import pytest

import irlkit
from irlkit import IrlkitError
from tests.inference.test_what_ifs import EDGES
from tests.inference.worlds import (
    MACHINE_FEATURES,
    machine_demos,
    machine_policy,
    machine_run,
    machines,
    replacement_rate,
)


def test_attributes_that_interact_with_every_weight_give_each_groups_own_fit():
    parts = {"large": machine_demos(30, 1), "small": machine_demos(30, 2, discount=0.5)}
    frames = [each.to_dataframe().assign(firm=name) for name, each in parts.items()]
    log = pd.concat(frames, ignore_index=True).assign(
        episode=lambda log: log["firm"] + log["episode"].astype(str)
    )
    demos = irlkit.Demos.from_dataframe(log[["episode", "wear", "firm", "action"]], obs=["wear", "firm"])
    machine_run(demos, features=f"({MACHINE_FEATURES}):firm").save("run")
    run, own = (
        irlkit.load_run("run"),
        {name: machine_run(each).reward.weights for name, each in parts.items()},
    )
    for name, weights in own.items():
        np.testing.assert_allclose(
            run.reward.weights[[f"price:firm={name}", f"upkeep:firm={name}"]], weights, 1e-3
        )
    policies = {name: machine_policy(weights.to_numpy()).policy for name, weights in own.items()}
    rows = pd.DataFrame({"wear": [4, 4], "firm": ["small", "large"]})
    np.testing.assert_allclose(
        run.predict(rows, probabilities=True), [policies["small"][4], policies["large"][4]], 1e-3
    )
    assert run.reward(rows, ["replace"] * 2) == pytest.approx(
        [-own["small"]["price"], -own["large"]["price"]], 1e-3
    )
    assert run.log_likelihood(demos) == pytest.approx(run.diagnostics["log_likelihood_per_step"])
    rates = {name: replacement_rate(policy) for name, policy in policies.items()}
    result = irlkit.what_if(run, {"firm": "'small'"}, population=demos)
    expected = [np.mean(list(rates.values())), rates["small"]]
    assert result.long_run.loc["replace", ["baseline", "scenario"]].tolist() == pytest.approx(expected, 1e-3)
    assert result.probabilities.loc[(4, "keep"), "scenario"] == pytest.approx(policies["small"][4, 0], 1e-3)
    with pytest.raises(IrlkitError, match="formula of columns"):
        irlkit.fit("maxent", demos, mdp=machines())


def test_a_trips_attribute_changes_its_taste_for_tolls():
    counts = {1.0: {"abd": 30, "abcd": 5, "acd": 15}, 3.0: {"abd": 10, "abcd": 20, "acd": 20}}
    trips = [
        (income, path) for income, paths in counts.items() for path, n in paths.items() for _ in range(n)
    ]
    steps = [(i, node, income) for i, (income, path) in enumerate(trips) for node in path]
    log = pd.DataFrame(steps, columns=["episode", "node", "income"])
    demos = irlkit.Demos.from_dataframe(log, obs=["node", "income"], no_actions=True)
    run = irlkit.fit(
        "maxent", demos, mdp=EDGES, model="paths", features="length + toll + toll:income", holdout=0
    )
    assert run.summary().loc["toll:income", "low"] > 0
    assert run.log_likelihood(demos) == pytest.approx(run.diagnostics["log_likelihood_per_step"])
    result = irlkit.what_if(run, {"toll": "2 * toll"})
    assert result.means.loc["toll", "baseline"] == pytest.approx(0.85, abs=1e-3)
    demand = pd.DataFrame({"from": ["a"], "to": ["d"], "trips": [200]})
    np.testing.assert_allclose(
        irlkit.what_if(run, trips=demand).flows["baseline"], 2 * result.flows["baseline"], atol=1e-9
    )
