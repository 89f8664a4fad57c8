"""Choice data in long format, with a row for each alternative."""

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st

import irlkit
from irlkit.errors import IrlkitError

MODES = ["bus", "car", "rail"]
OPTIONS = {"episode": "person", "time": "occasion", "alternative": "mode", "action": "chosen"}
OPTIONS |= {"obs": ["cost", "income"]}


def survey(seed=0, people=30, offer=1.0, modes=MODES):
    """Return the same choices in long and in wide format. An alternative that is not on offer has no row."""
    rng, count = np.random.default_rng(seed), 2 * people
    cost, offered = rng.uniform(1, 4, (count, 3)).round(2), rng.random((count, 3)) < offer
    offered[np.arange(count), np.arange(count) % 3] = True
    choice = np.where(offered, rng.gumbel(size=(count, 3)) - cost, -np.inf).argmax(1)
    wide = pd.DataFrame({"person": np.arange(count) // 2, "occasion": np.arange(count) % 2})
    wide["income"] = 20.5 + wide["person"]
    long = wide.loc[wide.index.repeat(3)].assign(
        mode=modes * count, cost=cost.ravel(), chosen=np.eye(3, dtype=int)[choice].ravel()
    )
    wide[[f"cost_{mode}" for mode in modes]] = cost * offered
    wide[[f"av_{mode}" for mode in modes]] = offered
    return long[offered.ravel()].reset_index(drop=True), wide.assign(mode=np.take(modes, choice))


def from_wide(wide):
    options = OPTIONS | {"obs": ["cost_*", "income"], "action": "mode", "alternative": None}
    return irlkit.import_demos(wide, **options, available="av_*")


@given(st.integers(0, 1000), st.sampled_from([0.5, 1]), st.sampled_from([MODES, [1, 2, 10]]))
def test_long_format_in_any_order_gives_what_wide_format_does(seed, offer, modes):
    long, wide = survey(seed, 6, offer, modes)
    long = long.sample(frac=1, random_state=seed).sort_values("person", kind="stable")
    demos, expected = irlkit.import_demos(long, **OPTIONS), from_wide(wide)
    assert demos.action_space == expected.action_space
    found, wanted = demos.to_dataframe(), expected.to_dataframe()
    if expected.available.all():
        wanted = wanted.drop(columns=wanted.filter(like="available").columns)
    pd.testing.assert_frame_equal(found, wanted, check_like=True)


def test_a_column_of_availability_does_what_absent_rows_do():
    some, every = survey(offer=0.6)[0], survey()[0][["person", "occasion", "mode"]]
    flagged = every.merge(some.assign(offered="yes"), how="left").fillna({"offered": "no"})
    pd.testing.assert_frame_equal(
        irlkit.import_demos(flagged, **OPTIONS, available="offered").to_dataframe(),
        irlkit.import_demos(some, **OPTIONS).to_dataframe(),
    )


def test_an_alternative_that_nobody_chose_is_an_action():
    long = survey()[0]
    taxis = long.query("mode == 'bus'").assign(mode="taxi", chosen=0)
    demos = irlkit.import_demos(pd.concat([long, taxis]), **OPTIONS)
    assert demos.action_space.labels.tolist() == [*MODES, "taxi"]


def test_a_given_space_numbers_the_alternatives():
    long, wide = survey(offer=0.7)
    demos = irlkit.import_demos(long, **OPTIONS, action_space=Discrete(3), action_labels=MODES[::-1])
    assert demos.transitions().acts[""].tolist() == [2 - MODES.index(mode) for mode in wide["mode"]]
    assert demos.available.tolist() == wide.filter(like="av_").to_numpy()[:, ::-1].tolist()


def test_a_run_predicts_each_decision_from_either_format(tmp_path):
    long, wide = survey(offer=0.7)
    long.to_csv(path := tmp_path / "long.csv", sep=";", decimal=",", index=False)
    run = irlkit.fit("maxent", irlkit.import_demos(path, **OPTIONS), features="cost", discount=0)
    offered = wide.filter(like="av_").to_numpy()
    odds = offered * np.exp(run.reward.weights["cost"] * wide.filter(like="cost_").to_numpy())
    for rows, options in ((path, {}), (long.drop(columns="chosen"), {}), (wide, {"available": "av_*"})):
        answers = run.predict(rows, probabilities=True, **options)
        np.testing.assert_allclose(answers, odds / odds.sum(1, keepdims=True), atol=1e-5)
    assert run.predict(long).index.tolist() == list(zip(wide["person"], wide["occasion"], strict=True))
    with pytest.raises(IrlkitError, match="'income' differs"):
        run.predict(long.assign(income=long["cost"]))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"chosen": 1}, {}, "has not just one choice"),
        ({"chosen": 0}, {}, "has not just one choice"),
        ({}, {"time": None}, "is there twice for one person"),
        ({}, {"time": None, "episode": None}, "which rows make one decision"),
        ({}, {"obs": None}, "name the attributes"),
        ({"offered": lambda rows: 1 - rows["chosen"]}, {"available": "offered"}, "is not available"),
        ({"cost": lambda rows: rows["cost"].mask(rows.index == 4)}, {}, "'cost_car', the decision at"),
        ({"mode": lambda rows: rows.index}, {}, "past the limit of 100"),
    ],
)
def test_a_faulty_table_is_refused_with_its_cause(change, options, message):
    with pytest.raises(IrlkitError, match=message):
        irlkit.import_demos(survey()[0].assign(**change), **OPTIONS | options)


@pytest.mark.parametrize("modes", [MODES, [1.0, 2.0, 3.0]])
def test_long_format_is_not_silently_read_as_a_decision_a_row(modes):
    long, options = survey(modes=modes)[0], {"episode": "person", "action": "chosen"}
    for obs in (None, "cost"):
        with pytest.raises(IrlkitError, match="alternative"):
            irlkit.import_demos(long, **options, obs=obs)
    assert irlkit.import_demos(long, **options, obs=["mode", "cost"]).steps == len(long)


def test_a_counter_that_an_action_resets_is_not_taken_for_alternatives():
    lives = np.random.default_rng(0).integers(2, 6, 40)
    age = np.concatenate([np.arange(life) for life in lives]) / 2
    log = pd.DataFrame({"age": age, "action": np.where(np.roll(age, -1), "keep", "replace")})
    assert irlkit.import_demos(log).steps == lives.sum()
