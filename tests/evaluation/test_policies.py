from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box
from scipy.stats import binomtest

import irlkit
from irlkit.evaluation.checks.returns import check_return
from irlkit.evaluation.returns import Evaluation

pytestmark = pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")


class Arm(gym.Env):
    """The action is a target position. A step pays for nearness to the goal, or costs the size of the action."""

    observation_space, action_space = Box(-2, 2, (2,), np.float64), Box(-2, 2, (1,), np.float64)

    def __init__(self, reports=None, effort=0.0):
        self.reports, self.effort = reports, effort

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1)
        self.goal = self.position + self.np_random.choice([-0.5, 0.5])
        return np.array([self.position, self.goal]), {}

    def step(self, action):
        move = np.clip(action[0] - self.position, -0.1, 0.1)
        self.position += move
        gap = abs(self.position - self.goal)
        info = {self.reports: gap < 0.01 and abs(move) < 0.01} if self.reports else {}
        return (
            np.array([self.position, self.goal]),
            3 - gap - self.effort * action[0] ** 2,
            False,
            False,
            info,
        )


gym.register("Arm-v0", Arm, max_episode_steps=20)


def reach(obs):
    return obs[0] + np.clip(obs[1] - obs[0], -0.1, 0.1)


def reach_only_to_the_right(obs):
    return max(reach(obs), obs[0])


def best_reward(episode):
    return episode.rewards.max()


def arrived(episode):
    return episode.rewards.max() > 2.95


@pytest.mark.parametrize("key", ["is_success", "success"])
def test_success_leads_and_has_an_exact_interval(key):
    demos = irlkit.record(irlkit.Task("Arm-v0", {"reports": key}), reach, 5)
    judgement = irlkit.judge(reach_only_to_the_right, demos, episodes=30)
    played, successes = judgement.evaluation, int(judgement.evaluation.episodes["success"].sum())
    assert 5 < successes < 25
    assert played.success_rate == successes / 30
    assert played.success_interval == pytest.approx(tuple(binomtest(successes, 30).proportion_ci()))
    assert played.to_dict()["expert_success_rate"] == 1
    assert (judgement.grade, judgement.answers["answer"]["success"]) == ("partial", "partly")
    assert irlkit.judge(reach, demos, episodes=30).grade == "good"
    assert irlkit.judge(reach, demos, episodes=2).grade != "good"


def test_the_users_own_success_and_measures_stand_beside_the_experts(cli):
    irlkit.fit("bc", irlkit.record("Arm-v0", reach, 10, out="d.h5"), max_updates=1, out="run")
    assert cli("eval run --json --episodes 5").json["success_rate"] is None
    flags = f"--episodes 10 --success {__name__}:arrived --measures {__name__}:best_reward"
    printed = cli(f"eval run --json {flags}").json
    assert (printed["expert_success_rate"], printed["grade"]) == (1, "no-better")
    assert (
        printed["measures"]["best_reward"]["mean"]
        < printed["measures"]["best_reward"]["expert"]
        == pytest.approx(3)
    )
    assert "best reward" in cli(f"eval run {flags}").out
    cli(f"report run --out r.html {flags}")
    assert "best_reward" in Path("r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"success": best_reward}, "True or False"),
        ({"measures": [lambda episode: episode.rewards]}, "one number"),
        ({"measures": {"return": best_reward}}, "is taken"),
        ({"measures": ["best_reward"]}, "file.py:function"),
        ({"env": None}, "`env`"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(irlkit.IrlkitError, match=message):
        irlkit.evaluate(reach, **{"env": "Arm-v0", "episodes": 1} | options)


def test_a_policy_gets_no_credit_for_what_a_trivial_one_achieves():
    demos = irlkit.record(irlkit.Task("Arm-v0", {"effort": 3}), lambda obs: 0.3 * obs[1], 30)
    judgement = irlkit.judge(lambda obs: 0.0, demos, episodes=30)
    assert judgement.evaluation.normalised_score > 0.9
    assert judgement.evaluation.trivial_return >= judgement.evaluation.mean_return
    assert judgement.grade == "no-better"


def test_returns_over_unlike_horizons_are_not_compared(cli):
    brief = irlkit.record(irlkit.Task("Arm-v0", time_limit=8), reach, 10)
    replace(brief, schema=replace(brief.schema, task=None)).save("d.h5")
    irlkit.fit("bc", "d.h5", env="Arm-v0", max_updates=1, out="run")
    printed = cli("eval run --json --episodes 10").json
    assert printed["mean_return"] > 1.5 * printed["expert_return"]
    assert printed["normalised_score"] is None
    assert "stop after 8" in printed["unlike_horizons"]
    assert printed["grade"] != "good"


def test_a_policy_that_outlasts_a_failing_expert_is_still_scored():
    demos = irlkit.record(irlkit.Task("CartPole-v1", time_limit=100), lambda obs: int(obs[2] > 0), 5)
    assert irlkit.evaluate(lambda obs: int(obs[2] + obs[3] > 0), episodes=3, demos=demos).normalised_score > 2


def test_without_a_reward_a_policy_is_judged_by_its_episodes():
    demos = irlkit.record(irlkit.Task("CartPole-v1", time_limit=50), episodes=8)
    assert irlkit.judge(irlkit.fit("bc", demos, max_updates=300), truth=False).grade == "good"
    assert irlkit.judge(lambda obs: int(obs[2] < 0), demos, truth=False).grade == "no-better"


def test_a_stable_baselines_model_is_evaluated():
    from stable_baselines3 import PPO

    assert (
        irlkit.evaluate(PPO("MlpPolicy", gym.make("Arm-v0"), seed=0), "Arm-v0", 4).mean_return
        < irlkit.evaluate(reach, "Arm-v0", 4).mean_return
    )


def offline(demos):
    return replace(demos, schema=replace(demos.schema, task=None))


def test_offline_agreement_gives_no_credit_for_holding_still():
    demos = offline(irlkit.record(irlkit.Task("Arm-v0", time_limit=5), reach, 40))
    still, rough, exact = (
        irlkit.judge(policy, demos) for policy in (lambda obs: obs[0], lambda obs: obs[1], reach)
    )
    assert still.checks["value"]["action agreement"] > max(0.95, rough.checks["value"]["action agreement"])
    assert [each.grade for each in (still, rough, exact)] == ["no-better", "partial", "good"]


@pytest.mark.long
def test_a_clone_with_no_simulator_is_fitted_again_without_some_episodes():
    frame = irlkit.record(irlkit.Task("CartPole-v1", time_limit=200), episodes=4).to_dataframe()
    for actions, grade in (
        (frame["action"], "good"),
        (frame["action"].sample(frac=1, random_state=0), "no-better"),
    ):
        log = irlkit.Demos.from_dataframe(frame.assign(action=actions.to_numpy()))
        assert irlkit.judge(irlkit.fit("bc", log, max_updates=400, hidden=(32,))).grade == grade


def test_a_clone_of_a_log_with_one_dominant_action_is_credited_for_its_probabilities(cli):
    rng = np.random.default_rng(0)
    wear = rng.random((4000, 1))
    replaced = (rng.random(4000) < 0.4 * wear[:, 0] ** 2).astype(int)
    irlkit.Demos.from_arrays(wear, replaced, episode=np.arange(4000) // 100).save("d.h5")
    irlkit.fit("bc", "d.h5", max_updates=300, out="run")
    printed = cli("eval run --demos d.h5 --json").json
    assert printed["checks"]["action agreement"]["value"] == pytest.approx(0.87, abs=0.04)
    assert (printed["grade"], printed["success_rate"]) == ("partial", None)


def test_an_unfinished_run_is_said_to_be_so(cli):
    run = irlkit.fit("bc", irlkit.record("Arm-v0", reach, 2), max_updates=1)
    replace(run, manifest=run.manifest.model_copy(update={"finished": False})).save("run")
    outcome = cli("eval run --json --episodes 2")
    assert "unfinished" in outcome.err
    assert "unfinished" in outcome.json["findings"][0]
    assert outcome.json["finished"] is False


def test_heading_for_an_observed_goal_is_not_taken_for_holding_still():
    demos = irlkit.record(irlkit.Task("Arm-v0", time_limit=8), lambda obs: obs[1], 20)
    assert [irlkit.judge(lambda obs: obs[1], each).grade for each in (demos, offline(demos))] == [
        "good",
        "good",
    ]
    assert irlkit.judge(lambda obs: obs[0], demos).grade == "no-better"


@pytest.mark.usefixtures("sweep_in_this_process")
def test_a_sweep_leads_with_success_and_holds_the_users_measures():
    irlkit.record(irlkit.Task("irlkit/PointMaze-v0", time_limit=20), episodes=4, out="d.h5")
    Path("mine.py").write_text("def near(e): return e.rewards[-1] > -0.1\ndef last(e): return e.rewards[-1]")
    plan = {
        "demos": ["d.h5"],
        "algorithms": ["bc"],
        "eval_episodes": 10,
        "options": {"bc": {"max_updates": [1, 300], "learning_rate": 0.002}},
    }
    table = irlkit.sweep(plan | {"success": "mine.py:near", "measures": ["mine.py:last"]}, "study", jobs=1)
    assert table["success_rate"][0] < 0.5 < table["success_rate"][1]
    assert table["last"][0] < -0.1 < table["last"][1]
    assert "highest success rate" in Path("study/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("spread", "result"), [(1, "no"), (100, "partly")])
def test_a_no_needs_an_interval_that_rules_out_a_good_return(spread, result):
    episodes = pd.DataFrame({"return": [-spread, 0.0, spread]})
    played = Evaluation("Env-v0", episodes, pd.DataFrame({"return": [0.0]}, ["random"]), expert_return=100)
    assert check_return(played).result == result
