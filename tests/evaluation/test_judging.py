import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import irlkit
from experiments.bus_engines import model, simulate
from experiments.verdicts import HAZARDS, cartpole_cases, grid_cases, pendulum_reward
from irlkit.planning import policy_iteration, read_table

pytestmark = pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")


@pytest.mark.parametrize("cases", [grid_cases, cartpole_cases])
def test_the_verdict_is_right_on_rewards_of_known_worth(cases):
    for name, right, subject, demos in cases(100):
        assert irlkit.judge(subject, demos, episodes=5, seed=100).grade in right, name


def test_a_continuous_reward_is_judged_without_the_true_one():
    demos = irlkit.record("Pendulum-v1", episodes=10)
    good = irlkit.judge(pendulum_reward, demos, truth=False)
    assert good.grade == "good"
    assert not good.checks.index.str.contains("STARC|regret|correlation").any()
    assert good.tables["inputs"].index[-1] == "action_0"
    assert irlkit.judge(lambda s, a, after: s[:, 1], demos, truth=False).grade in ("no-better", "backwards")


def test_a_log_is_judged_with_no_simulator_from_the_saved_run_alone(cli):
    mdp, features = model()
    table = np.stack(list(features.values()), -1) @ [10, 2.3]
    simulate(policy_iteration(mdp, table, 0.99, soft=True).policy, np.random.default_rng(0)).save("log.h5")
    run = irlkit.fit("maxent", "log.h5", mdp=mdp, features=features, discount=0.99, out="runs/bus")
    printed, judgement = cli("eval runs/bus --json").json, irlkit.judge(run)
    assert printed["mean_return"] is None
    assert printed["checks"] == judgement.to_dict()["checks"]
    assert printed["grade"] == "good"
    likelihood = printed["checks"]["log-likelihood"]
    assert likelihood["value"] > max(likelihood[name] for name in ("constant", "cloning", "chance"))
    assert printed["checks"]["change with resampled episodes"]["value"] < 0.05
    counts = judgement.tables["feature counts"]
    np.testing.assert_allclose(counts["reproduced"], counts["demonstrated"], rtol=0.4)
    assert 89 in judgement.tables["unreached"]["state"].tolist()


def test_a_run_finds_its_demonstrations_but_holds_no_copy(cli):
    irlkit.record(HAZARDS, episodes=20, out="project/d.h5")
    cli("fit maxent project/d.h5 --out project/run")
    assert str(Path.cwd()) not in Path("project/run/run.json").read_text()
    assert not list(Path("project/run").glob("*.h5"))
    shutil.move("project", "moved")
    expected = cli("eval moved/run --json").json
    assert "log-likelihood" in expected["checks"]

    shutil.move("moved/d.h5", "elsewhere.h5")
    irlkit.record(HAZARDS, "random", 20, out="moved/d.h5")
    lost = cli("eval moved/run --json").json
    assert "log-likelihood" not in lost["checks"]
    assert "--demos" in lost["not_checked"][0]
    assert cli("eval moved/run --json --demos elsewhere.h5").json == expected


def test_held_out_episodes_expose_a_fit_to_others():
    run = irlkit.fit("maxent", irlkit.record(HAZARDS, episodes=30))
    assert irlkit.judge(run, irlkit.record(HAZARDS, episodes=20, seed=1), refits=0).grade == "good"
    assert irlkit.judge(run, irlkit.record(HAZARDS, "random", 20, seed=1), refits=0).grade == "no-better"
    assert any("flatters" in finding for finding in irlkit.judge(run, refits=0).findings)


def test_a_reward_that_explains_another_aim_than_the_environments_is_only_partly_good():
    away = irlkit.train(
        "value-iteration", irlkit.Task(HAZARDS.id, {**HAZARDS.kwargs, "goal_reward": -1, "pit_reward": 1})
    )
    run = irlkit.fit("maxent", irlkit.record(HAZARDS, away, 60))
    judgement = irlkit.judge(run)
    assert judgement.grade == "partial"
    assert any("far from the true reward" in finding for finding in judgement.findings)
    assert irlkit.judge(run, truth=False).grade == "good"


def test_regret_is_exact_in_a_table_and_follows_a_changed_world(cli):
    truth = read_table(HAZARDS.make())[1]
    table = irlkit.regret(2 * truth, HAZARDS)
    assert table["regret"]["reward"] == pytest.approx(0, abs=1e-9)
    assert table["score"]["constant"] == pytest.approx(0, abs=1e-9)
    irlkit.fit("maxent", irlkit.record(HAZARDS, episodes=40, out="d.h5"), out="run")
    slippery = cli("eval run --json --env-kwargs noise=0.3").json["checks"]
    reversed_ = cli("eval run --json --env-kwargs goal_reward=-1.0").json["checks"]
    assert slippery["regret"] == reversed_["regret"]
    assert (
        slippery["regret in the changed world"]["value"]
        < 0.2
        < 1
        < reversed_["regret in the changed world"]["value"]
    )


def test_regret_trains_afresh_where_there_is_no_table():
    def near(goal):
        return lambda s, a, after: -np.linalg.norm(s - goal, axis=1)

    task = irlkit.Task("irlkit/PointMaze-v0", time_limit=10)
    right, wrong = (
        irlkit.regret(near(goal), task, steps=8000)["score"]["reward"] for goal in ([0.5, 0.85], [0, 0])
    )
    assert right > 0.7 > 0.4 > wrong


def test_a_policy_is_judged_by_play_or_else_by_held_out_actions():
    demos = irlkit.record("CartPole-v1", episodes=4)
    assert irlkit.judge(irlkit.fit("bc", demos, max_updates=600), episodes=5).grade == "good"
    contrary = replace(demos, columns=demos.columns | {"actions": 1 - demos.columns["actions"]})
    assert irlkit.judge(irlkit.fit("bc", contrary, max_updates=300), episodes=5).grade == "no-better"
    frame = demos.to_dataframe()
    for actions, grade in (
        (frame["action"], "good"),
        (frame["action"].sample(frac=1, random_state=0), "no-better"),
    ):
        log = irlkit.Demos.from_dataframe(frame.assign(action=actions.to_numpy()))
        assert irlkit.judge(irlkit.fit("bc", log, max_updates=600)).grade == grade


def test_a_run_whose_own_task_cannot_be_made_is_still_scored_in_another(cli):
    irlkit.fit("maxent", irlkit.record("FrozenLake-v1", out="d.h5"), out="run")
    manifest = Path("run/run.json")
    manifest.write_text(manifest.read_text().replace("FrozenLake-v1", "absent:Lake-v0"))
    printed = cli("eval run --env FrozenLake-v1 --json --refits 0").json
    assert printed["mean_return"] > 0.5
    assert "regret in the changed world" in printed["checks"]


def test_a_clone_of_a_log_with_one_dominant_action_is_credited_for_its_probabilities(cli):
    rng = np.random.default_rng(0)
    wear = rng.random((4000, 1))
    replaced = (rng.random(4000) < 0.4 * wear[:, 0] ** 2).astype(int)
    irlkit.Demos.from_arrays(wear, replaced, episode=np.arange(4000) // 100).save("d.h5")
    irlkit.fit("bc", "d.h5", max_updates=300, out="run")
    printed = cli("eval run --demos d.h5 --json").json
    assert printed["checks"]["action agreement"]["value"] == pytest.approx(0.87, abs=0.04)
    assert printed["grade"] == "partial"


def test_a_coarse_grid_does_not_make_the_expert_look_random():
    demos = irlkit.record("MountainCar-v0", lambda obs: 2 * int(obs[1] > 0), 5)
    judgement = irlkit.judge(irlkit.fit("maxent", demos, bins=9), refits=0, truth=False)
    assert judgement.checks["cloning"]["action agreement"] > 0.9
    assert "random behaviour" not in judgement.verdict


def test_any_policy_is_evaluated_and_judged():
    from stable_baselines3 import PPO

    from irlkit.experts.controllers import cart_pole

    demos = irlkit.record("CartPole-v1", episodes=2)
    assert irlkit.evaluate(cart_pole, env="CartPole-v1", episodes=2).mean_return == 500
    assert irlkit.evaluate(PPO("MlpPolicy", "Pendulum-v1", seed=0), "Pendulum-v1", 2).mean_return < -600
    assert irlkit.judge(cart_pole, demos, episodes=2, truth=False).grade == "good"
    with pytest.raises(irlkit.IrlkitError, match="--env"):
        irlkit.evaluate(cart_pole)
