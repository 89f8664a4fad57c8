"""Memories, mixtures and chunks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

import irlkit
from irlkit import IrlkitError, Task
from irlkit.models.heads import MixtureHead
from irlkit.models.mixture_policy import MixturePolicy
from irlkit.models.networks import memory_of
from irlkit.models.neural_policy import NeuralPolicy, PolicyNetwork
from tests.helpers import awkward_quiz, picture_quiz
from tests.rl.test_deep import open_solver

pytestmark = pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")

CUE = Task("irlkit/Cue-v0", {"delay": 3})
RECURRENT = {"memory": "lstm", "memory_size": 16, "hidden": (32,), "max_updates": 400, "learning_rate": 0.01}


def score(run):
    return irlkit.evaluate(run, episodes=60).mean_return


@pytest.fixture(scope="module")
def recaller():
    return irlkit.fit("bc", irlkit.record("irlkit/Cue-v0", episodes=60), **RECURRENT | {"max_updates": 900})


def test_a_recurrent_clone_recalls_what_others_cannot(recaller):
    demos = irlkit.record("irlkit/Cue-v0", episodes=60)
    assert score(recaller) > 0.95
    assert score(irlkit.fit("bc", demos, max_updates=400, hidden=(32,))) < 0.7
    assert score(irlkit.fit("bc", demos, max_updates=400, memory="stack", hidden=(32,))) < 0.7
    assert score(irlkit.fit("bc", demos, max_updates=400, memory="stack", memory_size=16, hidden=(8,))) > 0.95


def test_the_state_is_carried_through_predict_and_reset_at_a_start(recaller, cli):
    recaller.save("run")
    policy, cues = irlkit.load_run("run").policy, np.array([[-1, 0, 0], [1, 0, 0]], np.float32)
    _, state = policy.predict(cues)
    for _ in range(14):
        _, state = policy.predict(0 * cues, state)
    asked = np.tile(np.float32([0, 1, 0]), (2, 1))
    assert policy.predict(asked, state)[0].tolist() == [0, 1]
    _, restarted = policy.predict(asked, state, episode_start=[True, False])
    np.testing.assert_array_equal(restarted[0], policy.predict(asked)[1][0])
    np.testing.assert_array_equal(restarted[1], policy.predict(asked, state)[1][1])
    assert irlkit.record("irlkit/Cue-v0", "run", 20, seed=5).mean_return == 1
    assert "would lose" in cli("train ppo irlkit/Cue-v0 --init run --out other", code=2).err
    with pytest.raises(IrlkitError, match="Pass back"):
        policy.predict(asked[0], state)


@given(st.sampled_from(["lstm", "stack", "change"]), st.integers(1, 6), st.integers(2, 5))
def test_reading_in_pieces_is_reading_whole(kind, cut, size):
    torch.manual_seed(0)
    memory, features = memory_of((kind, size), 3, [0, 2]), torch.randn(2, 7, 3)
    blank = torch.zeros(2, memory.state_size)
    first, state = memory(features[:, :cut], blank)
    pieces = torch.cat([first, memory(features[:, cut:], state)[0]], 1)
    torch.testing.assert_close(pieces, memory(features, blank)[0])


@pytest.mark.long
def test_dagger_learns_with_a_memory_from_no_demonstrations(cli):
    options = {
        "env": CUE,
        "expert": "builtin",
        "steps": 400,
        "round_steps": 200,
        "round_updates": 100,
    } | RECURRENT
    run = irlkit.fit("dagger", out="run", **options)
    assert score(run) > 0.95 > 0.7 > score(irlkit.fit("dagger", **options | {"memory": None}))
    assert run.env_steps == run.diagnostics["queries"] == run.aggregated.steps == 400
    assert irlkit.fit("dagger", out="run", resume=True, **options | {"steps": 600}).aggregated.steps == 600
    assert "needs demonstrations" in cli("fit bc --env CartPole-v1 --out other", code=2).err
    with pytest.raises(IrlkitError, match="every step"):
        irlkit.fit("dagger", ask="unsure", **options)


@pytest.mark.long
def test_drqn_learns_what_dqn_cannot_and_serves_dqfd():
    small = {
        "hidden": (32,),
        "learning_rate": 5e-3,
        "target_period": 20,
        "keep": "last",
        "burn_in": 3,
        "sequence_length": 2,
    }
    learned = {name: irlkit.train(name, CUE, steps=4000, warm_up=200, **small) for name in ("drqn", "dqn")}
    assert score(learned["drqn"]) > 0.95 > 0.7 > score(learned["dqn"])
    demos = irlkit.record(CUE, episodes=30)
    taught = {
        name: irlkit.fit("dqfd", demos, solver=name, steps=50, pretraining=300, **small) for name in learned
    }
    assert score(taught["drqn"]) > 0.95 > 0.7 > score(taught["dqn"])


def test_a_sequence_stays_in_its_episode_and_the_burn_in_is_not_learned_from():
    with open_solver("drqn", Task("irlkit/Cue-v0", {"delay": 9}), 400, buffer_size=150) as (learner, train):
        train(400)
        replay = learner.buffer
        rows = replay.step_rows()
        is_asked = replay.obs(rows)[""][:, 1] == 1
        for row, ends in zip(rows, is_asked, strict=True):
            batch = learner.estimates(np.array([row]), None, 3)
            assert batch.rows[0] == row
            assert batch.rows[1:].tolist() == replay.windows(batch.rows[:-1], 2)[0][1].tolist()
            assert len(batch.rows) == 1 or not ends
        starts = rows[replay.obs(rows)[""][:, 0] != 0]
        assert not replay.earlier(starts, 5)[1].any()
        assert (
            np.sum(replay.earlier(rows[is_asked], 5)[1] < 5) <= learner.options.envs < is_asked.sum()
        )  # The oldest.


@pytest.mark.long
def test_a_mixture_takes_one_side_where_the_mean_hits_the_obstacle():
    demos = irlkit.record("irlkit/Obstacle-v0", episodes=60)
    assert score(irlkit.fit("bc", demos, holdout=0, max_updates=500)) < 0.7, "Squared error throughout."
    irlkit.fit("bc", demos, mixture=3, max_updates=1000, out="run")
    run = irlkit.load_run("run")
    assert score(run) > 0.9
    run.policy.seed(0)
    sampled, _ = run.policy.predict(np.tile([0, -0.42], (400, 1)), deterministic=False)
    assert 0.25 < np.mean(sampled > 0) < 0.75
    assert np.mean(np.abs(sampled) > 0.5) > 0.9


@given(st.integers(0, 2**31))
def test_the_mixtures_density_is_torchs(seed):
    head, generator = MixtureHead(spaces.Box(-1, 1, (2,)), 3), torch.Generator().manual_seed(seed)
    outputs, actions = torch.randn(5, head.size, generator=generator), torch.randn(5, 2, generator=generator)
    log_shares, means, log_stds = head._parts(outputs)
    kinds = torch.distributions
    expected = kinds.MixtureSameFamily(
        kinds.Categorical(logits=log_shares), kinds.Independent(kinds.Normal(means, log_stds.exp()), 1)
    )
    torch.testing.assert_close(head.log_prob(outputs, actions), expected.log_prob(actions))


def test_a_chunk_carries_out_what_it_predicted_without_looking():
    demos = irlkit.record(CUE, episodes=40)
    irlkit.fit("bc", demos, chunk=4, execute=4, max_updates=300, out="run")
    assert score(irlkit.load_run("run")) == 1
    assert score(irlkit.fit("bc", demos, chunk=4, execute=2, max_updates=300)) < 0.7
    with pytest.raises(IrlkitError, match="Raise `chunk`"):
        irlkit.fit("bc", demos, execute=2)


@pytest.mark.parametrize(("make", "mixture"), [(awkward_quiz, 2), (picture_quiz, 1)])
def test_they_combine_in_any_space(make, mixture):
    env = make()
    demos = irlkit.record(env, env.answer, 4)
    run = irlkit.fit(
        "bc", demos, memory="lstm", chunk=3, mixture=mixture, subsample=2, max_updates=10, out="run"
    )
    assert irlkit.evaluate(irlkit.load_run("run"), env, 3).episodes.equals(
        irlkit.evaluate(run, env, 3).episodes
    )


@pytest.mark.parametrize("wrapper", ["HideVelocities", "Flicker(probability=0.3)"])
def test_wrappers_hide_from_the_learner_but_not_from_the_expert_and_are_stored(wrapper, cli):
    cli("record CartPole-v1 --episodes 1 --out d.h5 --wrappers", wrapper)
    demos, (plain,) = irlkit.load_demos("d.h5"), irlkit.record("CartPole-v1", episodes=1)
    np.testing.assert_array_equal(demos[0].actions, plain.actions)
    seen, task = demos[0].observations, Task.from_json(demos.schema.task)
    if wrapper == "HideVelocities":
        np.testing.assert_array_equal(seen, plain.observations[:, [0, 2]])
    else:
        assert np.mean(~seen.any(1)) == pytest.approx(0.3, abs=0.07)
        np.testing.assert_array_equal(seen[seen.any(1)], plain.observations[seen.any(1)])
    for again in (task, replace(Task.of(task.make()), instance=None)):
        np.testing.assert_array_equal(irlkit.record(again, episodes=1)[0].observations, seen)


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_mixture_of_policies_keeps_their_memories(deterministic):
    space = Box(-1, 1, (2,))
    member = NeuralPolicy(PolicyNetwork(space, space, (8,), "tanh", memory=("lstm", 4)))
    mixture = MixturePolicy(member, [member], np.array([1.0, 0.0]))
    assert mixture.has_memory
    state = mixed_state = None
    for obs in np.random.default_rng(0).uniform(-1, 1, (4, 3, 2)):
        expected, state = member.predict(obs, state)
        actions, mixed_state = mixture.predict(obs, mixed_state, deterministic=deterministic)
        np.testing.assert_allclose(actions, expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 104])
def test_an_lstm_recalls_a_distant_cue_on_its_defaults(seed):
    demos = irlkit.record("irlkit/Cue-v0", episodes=100, seed=seed)
    runs = [irlkit.fit("bc", demos, memory=memory, seed=seed) for memory in ("lstm", None)]
    recurrent, plain = (irlkit.record("irlkit/Cue-v0", run, 50, seed=1).mean_return for run in runs)
    assert plain < 0.8 < 0.98 <= recurrent
