from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from scipy.stats import energy_distance as scipy_energy_distance

import irlkit
from irlkit import Demos, Episode, IrlkitError, IrlkitWarning, Schema, Task
from irlkit.algorithms import airl, gail
from irlkit.algorithms.discriminator import absorbed_share, discriminator_loss, gradient_variance
from irlkit.data.spaces import NO_ACTIONS
from irlkit.training.trajectory_distance import TrajectoryDistance, energy_distance
from tests.helpers import picture_quiz, tiered
from tests.rl.models import seeds
from tests.rl.test_deep import SMALL
from tests.rl.worlds import Treadmill, gears

pytestmark = pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")

SHORT_MAZE = Task("irlkit/PointMaze-v0", time_limit=20)


def cold(algorithm, demos, steps, solver="ppo", discount=0.9, **options):
    settings = (
        SMALL[solver]
        | {"discount": discount}
        | ({"steps_per_update": 1, "noise": 0.5} if solver == "td3" else {})
    )
    options = {
        "clone": False,
        "keep": "last",
        "updates": 30,
        "batch_size": 64,
        "gradient_penalty": 0.7,
    } | options
    return irlkit.fit(algorithm, demos, steps=steps, solver=solver, solver_options=settings, **options)


def mean_return(run, env=None):
    return irlkit.evaluate(run, env, 10).mean_return


@pytest.mark.parametrize(
    ("solver", "steps"),
    tiered([("ppo", 4000), ("dqn", 1500), ("sac", 2500), ("td3", 1500)], first=[("dqn", 1500)]),
)
def test_the_discriminator_does_the_work(solver, steps):
    continuous = solver in ("sac", "td3")
    demos = irlkit.record(Task("test/Gears-v0", {"continuous": continuous}), gears(continuous).answer, 5)
    assert mean_return(cold("gail", demos, steps, solver, 0.3)) > 9
    assert mean_return(cold("gail", demos, steps // 2, solver, 0.3, updates=0)) < 8


@pytest.mark.parametrize("algorithm", ["gail", "airl"])
@pytest.mark.parametrize(("steps_off_at", "lengths"), [(None, [20]), (0.0, [1])])
@pytest.mark.long
def test_one_setting_serves_endings_that_are_failure_and_success(algorithm, steps_off_at, lengths):
    demos = irlkit.record(
        "test/Ledge-v0", lambda seen: int(steps_off_at is not None and seen[0] >= steps_off_at), 3
    )
    assert mean_return(cold(algorithm, demos, 8000, keep="best")) in lengths


def test_ending_pays_only_where_the_expert_ends():
    demos = irlkit.record("test/Ledge-v0", lambda seen: int(seen[0] >= 0.25), 3)
    cold("gail", demos, 5000, out="run")
    reward = irlkit.load_run("run").reward
    early, there, late = reward.on_ending({"": np.array([[0.1], [0.3], [0.6]])})
    assert max(early, late) < 0 < there
    landing, crash = reward.ending_values(
        {"": np.array([[0.3], [0.3]])}, 0.9, {"": np.array([[0.25], [0.9]])}
    )
    assert crash < 0 < landing


def test_crashes_do_not_devalue_the_experts_ending():
    """A novice steps off far more often than the expert does, but hardly ever in the same place."""
    demos = irlkit.record("test/Ledge-v0", lambda obs: int(obs[0] >= 0.85), 3)
    reward = cold("airl", demos, 300).reward
    crash, landing = reward.on_ending({"": np.array([[0.05], [0.9]])})
    assert crash < 0 < landing


def test_the_clone_is_kept_where_actions_leave_no_trace():
    demos = irlkit.record("test/Gears-v0", gears().answer, 5)
    run = irlkit.fit("airl", demos, steps=1500, updates=0, solver_options=SMALL["ppo"])
    assert mean_return(run) == 10


@pytest.mark.parametrize(("lengths", "reading", "sign"), [((5, 6), "terminated", 1), ((6, 6), "cut off", -1)])
@pytest.mark.long
def test_unmarked_endings_are_read_from_the_lengths(lengths, reading, sign):
    demos = irlkit.record("test/Ledge-v0", lambda seen: 0, 1)
    episodes = [Episode(demos[0].observations[: n + 1], np.zeros(n, int)) for n in lengths]
    with pytest.warns(IrlkitWarning, match=reading):
        run = cold("gail", Demos.from_episodes(episodes, demos.schema), 4500)
    assert np.sign(run.reward.on_ending({"": np.array([[0.3]])})) == sign


def test_a_time_limit_is_no_absorbing_state():
    def ending(terminates):
        demos = irlkit.record(Task("test/Treadmill-v0", {"terminates": terminates}), "random", 20)
        return cold("gail", demos, 600).reward.network.absorbing.item()

    assert ending(terminates=False) < -2 < -0.01 < ending(terminates=True) < 0.01


@pytest.mark.parametrize("algorithm", ["gail", "airl"])
def test_states_alone_are_enough(algorithm):
    demos = irlkit.record("test/Ledge-v0", lambda seen: 0, 2)
    episodes = [replace(each, actions=np.zeros((len(each), 0), np.float32), rewards=None) for each in demos]
    silent = Demos.from_episodes(episodes, replace(demos.schema, action_space=NO_ACTIONS))
    run = cold(algorithm, silent, 3000, clone=True, out="run")
    assert mean_return("run") == 20
    assert run.reward([[0.1]], next_obs=[[0.15]]).shape == (1,)
    with pytest.raises(IrlkitError, match="states only"):
        irlkit.fit(algorithm, silent, reads="s,a")


@pytest.mark.long
def test_pictures_and_subsampling():
    demos = irlkit.record("test/Pictures-v0", picture_quiz().answer, 20)
    assert mean_return(cold("gail", demos, 3000, discount=0.3, subsample=2, batch_size=32, updates=100)) > 8


def test_ppo_takes_mixed_actions():
    demos = irlkit.record("test/Awkward-v0", "random", 2)
    assert irlkit.fit("gail", demos, steps=300, clone=False).config["solver"] == "ppo"


@pytest.mark.parametrize("algorithm", tiered(["gail", "airl"], first=["gail"]))
def test_it_is_never_worse_than_its_cloned_start(algorithm):
    demos = irlkit.record(SHORT_MAZE, episodes=10)
    reckless = SMALL["ppo"] | {"learning_rate": 0.5, "warm_up": 0, "target_kl": 1e9}
    run = irlkit.fit(algorithm, demos, steps=6000, solver_options=reckless)
    distances = run.metrics["distance"].dropna()
    assert run.diagnostics["distance"] <= distances.iloc[0] < distances.iloc[-1] / 2
    assert irlkit.evaluate(run).normalised_score > 0.9


def test_it_stops_by_itself_and_counts_every_step():
    demos = irlkit.record("test/Treadmill-v0", "random", 20)
    before = Treadmill.steps_taken
    run = cold("gail", demos, 10**6, keep="best", patience=1000)
    assert (run.diagnostics["stopped_by"], run.env_steps) == ("plateau", Treadmill.steps_taken - before)
    assert run.env_steps < 20_000


@pytest.mark.long
def test_it_never_gives_up_without_trying_what_it_learned():
    run = cold(
        "gail", irlkit.record("test/Gears-v0", gears().answer, 5), 10**6, "dqn", keep="best", patience=100
    )
    assert run.metrics["distance"].count() > 1
    assert np.isfinite(run.metrics["distance"].iloc[-1])


def test_airl_gives_a_reward_and_gail_says_that_it_does_not():
    demos = irlkit.record(SHORT_MAZE, episodes=10)
    run = cold("airl", demos, 6000, out="airl")
    places = np.array([[0.5, 0.85], [0.5, 0.15], [0.1, 0.4], [0.9, 0.1]])
    assert (run.reward.reads, run.reward(places).argmax()) == ("s", 0)
    assert irlkit.load_run("airl").reward(places).tolist() == run.reward(places).tolist()
    signal = cold("gail", demos, 300)
    assert "training signal" in signal.diagnostics["reward"]
    with pytest.warns(IrlkitWarning, match="not a recovered reward"):
        irlkit.train("ppo", SHORT_MAZE, reward=signal, steps=0)


def test_the_papers_form_of_airl_runs_where_there_is_a_density():
    demos = irlkit.record(SHORT_MAZE, episodes=2)
    plain, papers = (
        cold("airl", demos, 600, subtract_log_prob=choice).metrics["discriminator_loss"]
        for choice in (False, True)
    )
    assert np.isfinite(papers.iloc[-1])
    assert plain.iloc[-1] != papers.iloc[-1]
    with pytest.raises(IrlkitError, match="ppo or sac"):
        irlkit.fit("airl", demos, solver="td3", subtract_log_prob=True)


def test_a_solver_is_refused_for_what_it_cannot_do():
    demos = irlkit.record("test/Ledge-v0", lambda obs: 0, 1)
    with pytest.raises(IrlkitError, match="ppo or sac"):
        irlkit.fit("airl", demos, solver="drrn", subtract_log_prob=True)
    with pytest.raises(IrlkitError, match="which ppo cannot do"):
        irlkit.fit("sqil", demos, solver="ppo")
    assert irlkit.fit("sqil", demos, solver="drrn", steps=0).config["solver"] == "drrn"


def test_the_discriminator_sees_demonstrated_actions_as_the_simulator_did():
    task = Task("test/Treadmill-v0", {"continuous": True})
    demos = irlkit.record(task, lambda seen: 14.0, 5)
    beyond = Demos.from_episodes([replace(each, actions=each.actions + 50) for each in demos], demos.schema)
    assert cold("gail", demos, 600).metrics.equals(cold("gail", beyond, 600).metrics)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.long
def test_sqil_imitates_whoever_it_is_shown(continuous):
    def score(expert):
        demos = irlkit.record(Task("test/Gears-v0", {"continuous": continuous}), expert, 5)
        settings = SMALL["sac" if continuous else "dqn"] | {"discount": 0.3}
        return mean_return(irlkit.fit("sqil", demos, steps=2500, solver_options=settings, keep="last"))

    assert score(gears(continuous).answer) > 9
    assert score(lambda seen: 13.0 if continuous else 1) < 6


@given(seeds)
def test_the_energy_distance_is_scipys(seed):
    rng = np.random.default_rng(seed)
    ours, theirs = rng.normal(size=(20, 1)), rng.normal(1, size=(15, 1))
    wanted = scipy_energy_distance(ours[:, 0], theirs[:, 0]) ** 2 / (2 * np.abs(ours - theirs.T).mean())
    assert energy_distance(torch.tensor(ours), torch.tensor(theirs)) == pytest.approx(wanted)


def test_likeness_notices_other_places_lengths_and_endings():
    schema = Schema(Treadmill().observation_space, Treadmill().action_space)

    def walk(places, terminated=True):
        return Demos.from_episodes(
            [Episode(np.array(places)[:, None], np.zeros(len(places) - 1, int), terminated=terminated)],
            schema,
        )

    there = np.linspace(0, 1, 21)
    likeness = TrajectoryDistance(walk(there).transitions(), horizon=50)
    assert likeness.distance(walk(there)) == 0
    for other in (walk(there - 0.5), walk(there[::2]), walk(there[::-1]), walk(there, terminated=False)):
        assert likeness.distance(other) > 0.5
    assert likeness.terms(walk([*there[:-2], 0, 1]))[2] > 0.5


def test_the_discriminators_loss_is_the_binary_cross_entropy():
    expert, policy = torch.tensor([0.5, -1.0]), torch.tensor([2.0, 0.0, -3.0])
    expected = -expert.sigmoid().log().mean() - (1 - policy.sigmoid()).log().mean()
    assert discriminator_loss(expert, policy).item() == pytest.approx(expected.item())


def test_the_gradient_penalties_by_hand():
    inputs = torch.tensor([[1.0, 0.0], [3.0, 0.0]], requires_grad=True)
    linear, square = inputs @ torch.tensor([3.0, 4.0]), inputs[:, 0] ** 2
    assert gail.gradient_penalty(linear, inputs).item() == (9 + 16) / 2
    assert gradient_variance(linear, inputs).item() == pytest.approx(0.02 * 25)
    assert gradient_variance(square, inputs).item() == pytest.approx(8 + 0.02 * 16)


def test_shaping_telescopes_and_ends_at_a_termination():
    h = torch.tensor([2.0, 5.0, 7.0, 100.0])
    shaped = airl.shaped_reward(torch.zeros(3), h[:-1], h[1:], torch.tensor([False, False, True]), 0.9)
    assert (shaped @ 0.9 ** torch.arange(3.0)).item() == pytest.approx(-2.0, abs=1e-5)


def test_the_absorbed_share_by_hand():
    # Each episode lives for 10 steps, and then stays for 1 / (1 − 0.9) = 10 more.
    assert absorbed_share(0.1, 0.9) == pytest.approx(0.5)
