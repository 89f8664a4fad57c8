import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import irlkit
from irlkit import IrlkitError, Task
from irlkit.data.editing import stretches
from irlkit.experts.controllers import cart_pole
from tests.helpers import awkward_quiz, random_demos

pytestmark = pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")

TASK = Task("CartPole-v1", time_limit=150)
QUICK = {"steps": 1500, "round_steps": 200, "round_updates": 200, "max_updates": 200, "hidden": (32,)}


@pytest.fixture(scope="module")
def glimpse():
    """Too little to clone from."""
    return irlkit.record(Task("CartPole-v1", time_limit=2), episodes=1)


class Counted:
    def __init__(self):
        self.calls = 0

    def __call__(self, observation):
        self.calls += 1
        return cart_pole(observation)


def test_it_learns_what_cloning_cannot(glimpse):
    run, clone = (
        irlkit.fit("dagger", glimpse, env=TASK, expert="builtin", **QUICK),
        irlkit.fit("bc", glimpse, max_updates=200),
    )
    assert irlkit.evaluate(run, episodes=10).mean_return > 140
    assert irlkit.evaluate(clone, TASK, 10).mean_return < 100


def test_the_store_holds_both_the_label_and_what_was_done(glimpse):
    irlkit.fit(
        "dagger", glimpse, env=TASK, expert="builtin", out="run", beta_decay=0, **QUICK | {"steps": 300}
    )
    data = irlkit.load_demos("run/aggregated.h5")
    assert data.steps == 302
    for episode in data[1:]:
        assert episode.expert_actions.tolist() == [cart_pole(seen) for seen in episode.observations[:-1]]
    assert (data[1].actions != data[1].expert_actions).any()
    assert irlkit.load_run("run").aggregated.content_hash() == data.content_hash()


def test_with_beta_at_one_the_expert_drives(glimpse):
    run = irlkit.fit("dagger", glimpse, env=TASK, expert="builtin", beta_decay=1, **QUICK | {"steps": 300})
    assert all((episode.actions == episode.expert_actions).all() for episode in run.aggregated)


@pytest.mark.parametrize("ask", ["always", "unsure"])
def test_queries_are_counted_and_only_they_are_stored(ask, glimpse):
    expert = Counted()
    run = irlkit.fit("dagger", glimpse, env=TASK, expert=expert, ask=ask, **QUICK)
    assert expert.calls == run.diagnostics["queries"] == run.aggregated.steps - glimpse.steps
    assert expert.calls == run.env_steps if ask == "always" else 0 < expert.calls < run.env_steps / 2


def test_awkward_spaces_and_the_users_own_environment():
    env = awkward_quiz()
    run = irlkit.fit(
        "dagger", irlkit.record(env, env.answer, 1), env=env, expert=env.answer, **QUICK | {"steps": 600}
    )
    assert irlkit.evaluate(run, env, 5).mean_return > 8


def test_without_an_expert_it_says_what_would_work(glimpse):
    with pytest.raises(IrlkitError, match=r"needs an expert to ask.*keyboard.*would work: bc.*gail"):
        irlkit.fit("dagger", glimpse)


@given(st.lists(st.booleans(), min_size=1, max_size=12))
def test_stretches_keep_exactly_the_marked_steps(marks):
    whole, kept = random_demos(length=len(marks)), np.array(marks)
    ours, theirs = stretches(whole, kept).validated().transitions(), whole.transitions()[kept]
    for name in ("observations", "actions", "next_observations"):
        np.testing.assert_array_equal(getattr(ours, name)[""], getattr(theirs, name)[""])
    assert ours.terminated.tolist() == theirs.terminated.tolist()
