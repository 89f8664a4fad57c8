import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import irlkit
from irlkit import IrlkitError
from irlkit.models.expressions import Expression
from irlkit.models.formulas import Variables, evaluate_formula
from tests.inference.worlds import MACHINE_FEATURES, TASTES, machine_run, travel, travel_demos, travel_run

COLUMNS = {
    "a": [1.0, 2.0],
    "b c": [3.0, 5.0],
    "day": ["mon", "sun"],
    "t_bus": [1.0, 2.0],
    "CAR_t": [7.0, 8.0],
}


def features(text):
    values = {name: np.array(column)[:, None] for name, column in COLUMNS.items()}
    levels = {"action": ["bus", "car"], "day": ["mon", "sun"]}
    found = evaluate_formula(text, Variables(values | {"action": np.array(["bus", "car"])}, levels))
    return {each.name: np.broadcast_to(each.values * each.pattern, (2, 2)).tolist() for each in found}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a:b c", {"a:b c": [[3, 3], [10, 10]]}),
        ("t", {"t": [[1, 7], [2, 8]]}),
        ("action:a", {"a: car": [[0, 1], [0, 2]]}),
        ("t:action", {"t: bus": [[1, 0], [2, 0]], "t: car": [[0, 7], [0, 8]]}),
        ("a:day", {"a:day=mon": [[1, 1], [0, 0]], "a:day=sun": [[0, 0], [2, 2]]}),
        ("a + a:day", {"a": [[1, 1], [2, 2]], "a:day=sun": [[0, 0], [2, 2]]}),
        ("C(a) + C(action, base='car')", {"a=2": [[0, 0], [1, 1]], "action: bus": [[1, 0], [1, 0]]}),
        ("I(half = by_action(a, `b c` + 1) / 2)", {"half": [[0.5, 2], [1, 3]]}),
        ("by_action(car=a):I(day == 'sun')", {"by_action(car=a):day == 'sun'": [[0, 0], [0, 2]]}),
    ],
)
def test_a_formula_gives_the_features_that_it_reads_as(text, expected):
    assert features(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a / t", r"I\(cost / income\)"),
        ("a ** 2", "not \\*\\*"),
        ("aa + t", "Did you mean 'a'"),
        ("I(day == 'sunday')", "Did you mean 'sun'"),
        ("log(a - 1)", "not a finite"),
        ("by_action(a)", "each of bus, car"),
        ("I(day + 1)", "compare text"),
        ("a +", "Cannot read"),
        ("*".join(f"I(a + {k})" for k in range(40)), "1 to 1,000 terms"),
        ("I(" + "-" * 9000 + "a)", "Cannot"),
        ("I(9 ** 9 ** 9 ** 9)", "not a finite"),
        ("I(a.real)", "It may hold"),
        ("I(open('made', 'w'))", "no function 'open'"),
    ],
    ids=lambda text: text[:20],
)
def test_a_formula_that_cannot_be_meant_is_refused(text, message):
    with pytest.raises(IrlkitError, match=message):
        features(text)


@given(st.floats(0.1, 10), st.floats(0.1, 10))
def test_arithmetic_is_pythons(a, b):
    found = Expression("-a ** 2 / log(1 + b: c) + (0 < a <= b: c) * max(a, 1) % 3", ["b: c"])(
        {"a": a, "b: c": b}
    )
    assert found == pytest.approx(-(a**2) / np.log(1 + b) + (0 < a <= b) * max(a, 1) % 3)


def test_attributes_of_alternatives_give_the_multinomial_logit_among_what_is_available():
    table = travel_run().summary().loc[list(TASTES)]
    assert (abs(table["weight"] - pd.Series(TASTES)) < 3 * table["std_error"]).all()
    unmasked = irlkit.Demos.from_dataframe(
        travel(), episode="person", obs=["time_*", "cost_*"], action="mode", ignore=["av_*", "income", "day"]
    )
    biased = irlkit.fit("maxent", unmasked, features="action + time + cost", discount=0, holdout=0)
    assert biased.reward.weights["time"] > -0.5


def test_a_formula_survives_saving_and_needs_no_value_for_what_is_not_available():
    text = "action + log(time) + I(cost / income):day"
    run = irlkit.fit("maxent", travel_demos(travel(60)), features=text, discount=0)
    run.save("run")
    loaded = irlkit.load_run("run")
    assert loaded.config["features"] == text
    pd.testing.assert_frame_equal(*(each.predict(travel(60), probabilities=True) for each in (run, loaded)))
    with pytest.raises(IrlkitError, match="not a finite"):
        run.predict(travel(60).assign(av_car=1))


@pytest.mark.parametrize(
    "formula", ["I(__import__('pathlib').Path('ran').touch())", "marker.py:touch", "marker:touch"]
)
@pytest.mark.parametrize("fit", [machine_run, travel_run])
def test_a_stored_formula_is_never_run_as_code(fit, formula):
    Path("marker.py").write_text("open('ran', 'w').close()\ntouch = None")
    (run := fit()).save("run")
    manifest = Path("run/run.json")
    manifest.write_text(manifest.read_text().replace(json.dumps(run.config["features"]), json.dumps(formula)))
    assert json.dumps(formula) in manifest.read_text()
    with pytest.raises(IrlkitError):
        irlkit.what_if("run", {"wear": "wear + 1"}, population=run.demos)
    assert not Path("ran").exists()


def test_a_formula_is_the_same_in_a_table_as_a_function():
    def costs(wear, action):
        return {"price": -1.0} if action == "replace" else {"upkeep": -wear}

    by_formula, by_function = (machine_run(features=each).summary() for each in (MACHINE_FEATURES, costs))
    pd.testing.assert_frame_equal(by_formula, by_function.loc[by_formula.index])


def test_an_edge_table_with_a_constant_gets_no_step():
    edges = pd.DataFrame({"from": [0, 0, 1], "to": [1, 2, 2], "length": [1, 3, 1.5]})
    assert list(irlkit.planning.read_mdp(edges).features) == ["step", "length"]
    assert list(irlkit.planning.read_mdp(edges.assign(links=1)).features) == ["length", "links"]
