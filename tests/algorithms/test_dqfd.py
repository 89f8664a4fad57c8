import numpy as np
import pytest
import torch
from hypothesis import given

import irlkit
from irlkit import Demos, Episode, IrlkitError, IrlkitWarning, Problem, Task
from irlkit.algorithms.dqfd import DQfD, DQfDLearner, DQfDLearnerOptions, DQfDOptions, margin_loss
from irlkit.rl.collector import Collector
from tests.rl.models import seeds
from tests.rl.worlds import gears

SMALL = {"hidden": (32,), "learning_rate": 5e-3, "target_period": 20, "pretraining": 200, "discount": 0.5}


@given(seeds)
def test_the_margin_loss_is_the_papers(seed):
    rng = np.random.default_rng(seed)
    values, expert = rng.normal(size=(6, 4)), rng.integers(4, size=6)
    wanted = [
        max(q + 0.8 * (a != chosen) for a, q in enumerate(row)) - row[chosen]
        for row, chosen in zip(values, expert, strict=True)
    ]
    assert margin_loss(torch.tensor(values), torch.tensor(expert)[:, None], 0.8).tolist() == pytest.approx(
        wanted
    )


def test_the_margin_applies_to_demonstrations_only():
    demos = irlkit.record("test/Gears-v0", "random", 3).transitions()
    learner = DQfDLearner(demos, DQfDLearnerOptions(**SMALL))
    learner.update(Collector(Task("test/Gears-v0"), 200).collect(learner, 100), 0.5)
    rows = learner.buffer.step_rows()
    with_margin = learner.loss(rows, None)[0]
    learner.options = learner.options.model_copy(update={"margin": 5.0})
    assert (learner.loss(rows, None)[0] > with_margin).tolist() == (rows < learner.buffer.protected).tolist()


def test_pre_training_alone_imitates_and_needs_the_margin():
    # Every action pays alike, so only the margin can tell the expert's from the others.
    demos = irlkit.record("test/Gears-v0", gears().answer, 5)
    demos = Demos.from_episodes(
        [Episode(e.observations, e.actions, np.zeros(len(e))) for e in demos], demos.schema
    )
    scores = [
        irlkit.evaluate(irlkit.fit("dqfd", demos, steps=0, margin_weight=w, **SMALL), episodes=10).mean_return
        for w in (1, 0)
    ]
    assert scores[0] == 10 > 7 > scores[1]


def test_it_outdoes_a_teacher_who_errs():
    rng = np.random.default_rng(0)
    demos = irlkit.record(
        "test/Gears-v0", lambda seen: seen["gear"] - 2 if seen["gear"] < 3 else int(rng.integers(-1, 1)), 3
    )
    run = irlkit.fit("dqfd", demos, steps=2000, epsilon=0.1, **SMALL)
    assert demos.mean_return < 8 < 9.5 < irlkit.evaluate(run, episodes=10).mean_return


def test_what_it_cannot_use_is_refused_with_the_alternative():
    demos = irlkit.record("CartPole-v1", "random", 2)
    with pytest.raises(IrlkitError, match=r"needs rewards.*would work: bc.*gail"):
        irlkit.fit("dqfd", Demos.from_episodes(map(Episode.without_rewards, demos), demos.schema))
    with pytest.raises(IrlkitError, match=r"one discrete action.*fit ddpgfd"):
        irlkit.fit("dqfd", irlkit.record("Pendulum-v1", episodes=1))


@pytest.mark.long
def test_atari_keeps_each_frame_once():
    pytest.importorskip("ale_py")
    task = Task(
        "ale_py:PongNoFrameskip-v4",
        time_limit=200,
        wrappers=["AtariPreprocessing", "FrameStackObservation(stack_size=4)"],
    )
    demos = irlkit.record(task, "random", 1)
    run = irlkit.fit("dqfd", demos, steps=40, pretraining=2, envs=1, batch_size=4, out="run")
    frames = demos.steps + run.env_steps + 2
    assert 0 < run.metrics["replay_megabytes"].iloc[-1] <= frames * 84 * 84 / 1e6
    assert irlkit.evaluate("run", episodes=1).episodes["length"][0] > 40


def test_unmarked_episodes_of_unlike_lengths_keep_their_last_reward():
    recorded = irlkit.record("MountainCar-v0", episodes=3)
    unmarked = [Episode(each.observations[:-1], each.actions, each.rewards) for each in recorded]
    demos = Demos.from_episodes(unmarked, recorded.schema)
    problem = Problem(demos, demos.transitions(), Task("MountainCar-v0"), np.random.default_rng(0))
    with pytest.warns(IrlkitWarning, match="taken to have terminated"):
        algorithm = DQfD(problem, DQfDOptions(steps=0))
    algorithm.close()
    assert len(algorithm.learner.buffer.terminations()[0]) == 3
