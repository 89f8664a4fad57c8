import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import irlkit
from irlkit import IrlkitError
from irlkit.algorithms import gcl
from tests.algorithms.test_adversarial import SHORT_MAZE, cold

pytestmark = pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")


def test_the_importance_weights_undo_the_samplers_bias():
    """Three trajectories, drawn 1, 2 and 5 times in 8. Each must count in Z by its reward alone."""
    returns = torch.tensor([1.0, 0.0, -1.0], requires_grad=True)
    drawn = torch.tensor([0, 1, 1, 2, 2, 2, 2, 2]).repeat(1000)
    log_q = (torch.tensor([1.0, 2.0, 5.0]) / 8).log()[drawn]
    loss = gcl.gcl_loss(returns[:1], returns[drawn], log_q)
    assert loss.item() == pytest.approx(-returns.log_softmax(0)[0].item(), abs=1e-3)
    (gradient,) = torch.autograd.grad(loss, returns)
    torch.testing.assert_close(gradient, returns.softmax(0) - torch.eye(3)[0], atol=1e-3, rtol=0)


def test_the_loss_has_a_floor():
    losses = [gcl.gcl_loss(torch.full((4,), gap), torch.zeros(4), torch.zeros(4)) for gap in (0.0, 100.0)]
    assert [each.item() for each in losses] == pytest.approx([0, -np.log(2)], abs=1e-4)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=20), st.integers(1, 5))
def test_a_stretch_follows_one_episode(episodes, length):
    found = gcl.stretches(np.array(episodes), length)
    assert sorted(found[:, 0]) == list(range(len(episodes)))
    for stretch in found:
        rest = [row for row in range(stretch[0], len(episodes)) if episodes[row] == episodes[stretch[0]]]
        assert stretch.tolist() == list(itertools.islice(itertools.chain(rest, [rest[-1]] * length), length))


def test_old_samples_stay_as_likely_as_new_ones(monkeypatch):
    monkeypatch.setattr(gcl, "_MOST_SAMPLES", 500)
    samples = gcl.Samples(np.random.default_rng(0))
    for number in range(10):
        samples.add(torch.full((400, 1, 1), float(number)), torch.full((400,), float(number)))
    inputs, log_q = samples.sample(2000)
    assert inputs.ravel().tolist() == log_q.tolist()
    assert (len(samples.log_q), log_q.mean().item()) == (500, pytest.approx(4.5, abs=0.4))


def test_most_samples_of_continuous_actions_count_in_the_estimate_of_z(monkeypatch):
    shares, loss = [], gcl.gcl_loss

    def watched(expert_returns, sample_returns, log_q):
        weights = (sample_returns.detach() - log_q).softmax(0)
        shares.append(1 / weights.square().sum().item() / len(weights))
        return loss(expert_returns, sample_returns, log_q)

    def effective_share(**options):
        shares.clear()
        cold("gcl", irlkit.record(SHORT_MAZE, episodes=3), 600, **options)
        return np.median(shares[:10])

    monkeypatch.setattr(gcl, "gcl_loss", watched)
    assert effective_share(temperature=1) < 0.3 < 0.7 < effective_share()


@pytest.mark.long
def test_the_reward_is_highest_where_the_expert_goes():
    places = np.array([[0.5, 0.85], [0.5, 0.15], [0.1, 0.4], [0.9, 0.1]])
    rewards = {
        name: cold("gcl", irlkit.record(SHORT_MAZE, expert, 10), 2600).reward(places)
        for name, expert in (("builtin", "builtin"), ("corner", lambda obs: [1.0, -1.0]))
    }
    assert (rewards["builtin"].argmax(), rewards["corner"].argmax()) == (0, 3)


def test_a_solver_with_no_density_is_refused():
    with pytest.raises(IrlkitError, match="solver"):
        irlkit.fit("gcl", irlkit.record(SHORT_MAZE, episodes=1), solver="td3")
