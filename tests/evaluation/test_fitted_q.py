from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

import irlkit
from irlkit import Demos, Episode, Schema
from irlkit.evaluation import stitching
from irlkit.evaluation.fitted_q import logged_return, td_targets
from irlkit.models.linear_reward import ObservationFeatures
from irlkit.models.preference_reward import LinearPreferenceReward
from irlkit.models.reward_forms import LinearForm
from tests.helpers import PICTURES, random_demos
from tests.rl.models import seeds

LADDER = Schema(Discrete(5), Discrete(2))


def ladder(climbing=0.5, episodes=150):
    """Four steps. Action 1 climbs a rung, and each step pays the rung that it starts on."""
    actions = (np.random.default_rng(0).random((episodes, 4)) < climbing).astype(int)
    rungs = np.pad(actions.cumsum(1), ((0, 0), (1, 0)))
    return Demos.from_episodes(
        [
            Episode(obs, each, obs[:-1].astype(float), truncated=True)
            for obs, each in zip(rungs, actions, strict=True)
        ],
        LADDER,
    )


@given(seeds, st.integers(1, 16))
def test_repeated_backups_give_the_exact_return_of_a_chain(seed, horizon):
    rng = np.random.default_rng(seed)
    rewards, following, continues = rng.normal(size=6), rng.integers(6, size=6), rng.random(6) < 0.8
    q_values, expected = torch.tensor(rng.normal(size=(6, horizon))), np.zeros(6)
    for _ in range(horizon):
        q_values = td_targets(
            torch.tensor(rewards)[:, None], torch.tensor(continues)[:, None], q_values[following], horizon
        )
        expected = rewards + continues * expected[following]
    assert q_values[:, -1].numpy() == pytest.approx(expected)


def test_a_steady_reward_adds_up_between_the_horizons_too():
    q_values = 2.0 * torch.tensor([[50.0, 100, 150, 200]])
    assert td_targets(torch.tensor(2.0), torch.tensor(True), q_values, 200)[0] == pytest.approx(q_values[0])


@pytest.mark.parametrize(("ending", "expected"), [("terminated", 4), ("truncated", 6)])
def test_the_logged_return_allows_for_episodes_that_were_cut_short(ending, expected):
    episodes = [
        Episode(np.zeros(n + 1, int), np.zeros(n, int), np.full(n, 2.0), **{ending: True}) for n in (1, 3)
    ]
    steps = Demos.from_episodes(episodes, LADDER).transitions()
    assert logged_return(steps, steps.rewards, np.ones(4), 3) == pytest.approx(expected)


def test_it_values_the_policy_and_not_the_logs():
    estimate = irlkit.estimate_return(lambda rung: int(rung < 2), log := ladder())
    assert estimate.value == 0 + 1 + 2 + 2 == pytest.approx(estimate.fitted_q, abs=0.4)
    assert estimate.interval[0] < estimate.value < estimate.interval[1] < 6
    assert (estimate.horizon, estimate.logged_return) == (4, pytest.approx(log.mean_return))
    assert estimate.gain_interval[0] > 0.5


@pytest.mark.long
def test_a_reward_that_never_varies_shows_no_gain():
    log = ladder()
    constant = replace(log, columns=log.columns | {"rewards": np.full(log.steps, 0.7)})
    estimate = irlkit.estimate_return(lambda rung: 1, constant)
    assert estimate.value == pytest.approx(2.8, abs=1e-4)
    assert estimate.gain_interval[0] < 0 < estimate.gain_interval[1]


def test_it_gives_no_number_for_actions_that_the_logs_do_not_show():
    assert irlkit.estimate_return(lambda rung: 1, ladder(climbing=0)).unsupported_share == 1
    rng = np.random.default_rng(0)
    obs = rng.uniform(-1, 1, (20, 11, 1)).astype(np.float32)
    episodes = [Episode(each, each[:-1], rng.random(10), truncated=True) for each in obs]
    log = Demos.from_episodes(episodes, Schema(Box(-1, 1, (1,)), Box(-1, 1, (1,))))
    # Each of these actions occurs, but not in the states where this policy takes it.
    estimate = irlkit.estimate_return(lambda obs: -obs, log)
    assert (estimate.value, estimate.interval) == (None, None)
    assert "cannot support" in estimate.reason


def drift(noise, steps=20):
    """The action moves a point, and each step costs the point's squared distance from 0. The logs act at random."""
    rng, episodes = np.random.default_rng(0), []
    for actions in rng.uniform(-1, 1, (100, steps, 1)):
        places = np.vstack([[[1]], 0.1 * actions + noise * rng.normal(size=actions.shape)]).cumsum(0)
        episodes.append(Episode(places, actions, -(places[:-1, 0] ** 2), truncated=True))
    return Demos.from_episodes(episodes, Schema(Box(-np.inf, np.inf, (1,), float), Box(-1, 1, (1,), float)))


@pytest.mark.long
@pytest.mark.parametrize("noise", [0, 0.05])
def test_the_interval_holds_the_true_return(noise, monkeypatch):
    monkeypatch.setattr(stitching, "_UPDATES", 400)
    estimate = irlkit.estimate_return(lambda place: -0.5 * place, drift(noise))
    decays = 0.95 ** (2 * np.arange(20))
    exact = -np.sum(decays + noise**2 * (1 - decays) / (1 - 0.95**2))
    assert estimate.logged_return < estimate.interval[0] < exact < estimate.interval[1] < 0
    assert estimate.value == (estimate.fitted_q if noise else estimate.stitched)


def test_it_gives_no_number_for_a_policy_that_leaves_the_logs():
    """Only the third rung is never climbed from, and the logs are seldom there. This policy always gets there."""
    log = ladder(climbing=0.3)
    log = log[[episode.observations[-1] < 4 for episode in log]]
    estimate = irlkit.estimate_return(lambda rung: 1, log)
    assert estimate.unsupported_share < 0.1
    assert (estimate.value, estimate.interval) == (None, None)
    assert "100% of its episodes" in estimate.reason


def test_an_ending_that_goes_on_being_rewarded_counts_until_the_horizon():
    episodes = [Episode(np.arange(n + 1), np.arange(n) // (n - 1), terminated=True) for n in [2, 3, 4] * 5]
    log = Demos.from_episodes(episodes, LADDER)
    features = ObservationFeatures.fitted("step", log.transitions(), log.action_space)
    reward = LinearPreferenceReward(features, LinearForm(["step"], np.array([2.0])), {"": np.arange(2)}, None)
    reward.ending = np.array([np.inf, -3])
    estimate = irlkit.estimate_return(lambda rung: int(rung > 0), log, reward=reward)
    assert estimate.value == 2 + 2 - 1 - 1 == pytest.approx(estimate.fitted_q, abs=0.3)
    assert estimate.logged_return == pytest.approx((2 + 5 + 8) / 3)


def test_it_says_what_else_is_lacking():
    def reason(log):
        return irlkit.estimate_return(lambda obs: 0, log).reason

    assert "there are 5" in reason(ladder(episodes=5))
    assert "`reward`" in reason(Demos.from_episodes(map(Episode.without_rewards, ladder()), LADDER))
    assert "pictures" in reason(random_demos(range(10), PICTURES))
    remembering = irlkit.fit("bc", ladder(), memory="stack", max_updates=2, holdout=0)
    assert "memory" in irlkit.estimate_return(remembering).reason
    chunked = irlkit.fit("bc", ladder(), chunk=4, max_updates=2, holdout=0)
    assert "chunks" in irlkit.estimate_return(chunked).reason


def test_eval_judges_a_run_with_no_simulator(cli):
    ladder().save("log.h5")
    assert "fit iql" in " ".join(cli("info log.h5 --json").json["warnings"])
    cli("fit iql log.h5 --updates 100 --batch-size 64 --learning-rate 0.02 --discount 0.7 --out run")
    printed = cli("eval run --json").json
    climbs, rung, exact = irlkit.load_run("run").policy.predict(np.arange(5))[0], 0, 0
    for _ in range(4):
        exact, rung = exact + rung, rung + climbs[rung]
    assert printed["estimate"]["value"] == pytest.approx(exact, abs=0.4)
    assert (printed["mean_return"], printed["grade"]) == (None, "good")
    assert printed["answers"]["actions"]["answer"] == "not checked"


@pytest.mark.long
def test_the_report_shows_the_estimate_under_a_recovered_reward(cli):
    Demos.from_episodes(map(Episode.without_rewards, ladder(climbing=0.7)), LADDER).save("log.h5")
    cli("fit maxent log.h5 --out reward")
    cli("fit iql log.h5 --reward reward --updates 100 --out run")
    assert "--reward" in cli("eval run --json").json["estimate"]["reason"]
    cli("report run --reward reward --out r.html")
    assert "Its return over 4 step(s) is put at" in Path("r.html").read_text()


def test_info_is_silent_about_returns_that_hardly_differ(cli):
    log = ladder()
    replace(log, columns=log.columns | {"rewards": log.columns["rewards"] + 100}).save("log.h5")
    assert "iql" not in " ".join(cli("info log.h5 --json").json["warnings"])
