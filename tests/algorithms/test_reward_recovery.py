"""How airl and gcl mend their reward with fresh learners, and what they let it read."""

import numpy as np
import pytest

import irlkit
from irlkit import IrlkitWarning, Task
from irlkit.algorithms.discriminator import Discriminator
from tests.algorithms.test_adversarial import cold

pytestmark = pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")

PLACES = np.linspace(0, 1, 5)[:, None]


def on_the_ledge(algorithm, steps=40_000, **options):
    demos = irlkit.record("test/Ledge-v0", lambda obs: 0, 3)
    return cold(algorithm, demos, steps, keep="best", patience=2000, updates=10, restarts=1, **options)


@pytest.mark.long
@pytest.mark.parametrize("algorithm", ["airl", "gcl"])
def test_a_fresh_learner_trains_on_the_reward_and_the_reward_learns_from_it(algorithm):
    rewards = {}

    def note(run):
        rewards.setdefault(run.diagnostics["restarts"], run.reward(PLACES))

    run = on_the_ledge(algorithm, callback=note)
    assert run.diagnostics["fresh_learner_distance"] < 0.2
    assert not run.diagnostics["notes"]
    assert run.reward(PLACES).tolist() != rewards[1].tolist()
    lengths = run.metrics["length"].loc[run.metrics["restarts"].eq(1).idxmax() :].dropna()
    assert lengths.iloc[0] < 15 < lengths.iloc[-1]


@pytest.mark.long
def test_a_reward_that_teaches_nothing_says_so():
    demos = irlkit.record("test/Ledge-v0", lambda obs: int(obs[0] >= 0.5), 3)
    with pytest.warns(IrlkitWarning, match="No fresh learner"):
        run = cold("airl", demos, 10**6, keep="best", patience=1000, updates=0, restarts=2)
    assert (run.diagnostics["restarts"], run.diagnostics["stopped_by"]) == (2, "plateau")


def test_a_reward_that_was_never_tested_says_so():
    with pytest.warns(IrlkitWarning, match="before a fresh learner"):
        on_the_ledge("airl", 1000)


@pytest.mark.long
def test_a_fit_resumes_with_its_fresh_learner_on_the_frozen_reward():
    stopped = on_the_ledge("airl", out="run", callback=lambda run: not run.diagnostics["restarts"])
    resumed = on_the_ledge("airl", out="run", resume=True)
    assert (stopped.diagnostics["restarts"], resumed.diagnostics["restarts"]) == (1, 1)
    assert stopped.diagnostics["fresh_learner_distance"] is None
    assert resumed.diagnostics["fresh_learner_distance"] < 0.2


@pytest.mark.parametrize(("force", "reads"), [(0.4, "s,a"), (1.6, "s,a"), (2.0, "s")])
def test_the_reward_reads_the_actions_of_an_expert_who_saves_effort(force, reads):
    demos = irlkit.record(Task("Pendulum-v1", time_limit=20), lambda obs: [force * np.sign(obs[2])], 3)
    run = irlkit.fit("airl", demos, steps=0, clone=False)
    assert run.reward.reads == run.config["reads"] == reads


def on_the_slider(**options):
    demos = irlkit.record("test/Slider-v0", lambda obs: np.clip(-2 * obs, -0.4, 0.4), 3)
    return cold("airl", demos, 1000, **options)


def test_a_reward_of_actions_keeps_falling_towards_full_force():
    """Untrained, the network is nearly flat, as it is later wherever no learner has been."""
    run = on_the_slider(updates=0, out="run")
    actions = np.array([[-0.1], [0.35], [0.6], [1.0]])
    rewards = irlkit.load_run("run").reward(np.zeros((4, 1)), actions)
    assert rewards.tolist() == run.reward(np.zeros((4, 1)), actions).tolist()
    assert (np.diff(rewards) < -0.3).all()


@pytest.mark.parametrize(("reads", "share"), [("s,a", 0.25), ("s", 0)])
def test_a_reward_of_actions_is_shown_an_idle_policy(monkeypatch, reads, share):
    actions, sample = [], Discriminator.sample

    def note(self):
        batch, inputs = sample(self)
        actions.append(batch.actions[""][self.batch_size :])
        return batch, inputs

    monkeypatch.setattr(Discriminator, "sample", note)
    on_the_slider(reads=reads)
    experts_mean = -1 / (0.1 * 40)  # It covers a distance of 1 in an episode.
    assert np.isclose(np.concatenate(actions), experts_mean, atol=1e-3).mean() == pytest.approx(
        share, abs=0.01
    )
