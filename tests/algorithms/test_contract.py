"""What every algorithm must do."""

from dataclasses import replace

import numpy as np
import pytest

import irlkit
from irlkit import Demos
from irlkit.algorithms import ALGORITHMS

pytestmark = [
    pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning"),
    pytest.mark.parametrize("algorithm", ALGORITHMS),
]

QUICK = {"bc": {"max_updates": 200}}
STATES = np.arange(16)


def behaviour(run):
    rewards = [] if run.reward is None else run.reward(STATES, STATES % 4, STATES)
    return np.concatenate([run.policy.predict(STATES)[0], rewards]).tolist()


def fit(algorithm, demos, **options):
    return irlkit.fit(algorithm, demos, seed=1, **QUICK.get(algorithm, {}), **options)


def test_it_learns_from_an_expert_and_not_from_a_fool(algorithm):
    assert (
        irlkit.evaluate(fit(algorithm, irlkit.record("FrozenLake-v1", episodes=30)), episodes=100).mean_return
        > 0.6
    )
    fool = irlkit.record("FrozenLake-v1", lambda state: 2, 30)
    assert irlkit.evaluate(fit(algorithm, fool), episodes=100).mean_return < 0.2


def test_the_command_equals_the_call_and_reloads(algorithm, cli):
    demos = irlkit.record("FrozenLake-v1", episodes=10, out="d.h5")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in QUICK.get(algorithm, {}).items()]
    cli(f"fit {algorithm} d.h5 --out run --seed 1", *flags)
    called, loaded = fit(algorithm, demos), irlkit.load_run("run")
    assert behaviour(called) == behaviour(loaded)
    assert (called.config, called.diagnostics) == (loaded.config, loaded.diagnostics)
    assert isinstance(loaded.diagnostics["converged"], bool)


def test_the_true_reward_plays_no_part(algorithm):
    demos, env = irlkit.record("FrozenLake-v1", episodes=10), irlkit.Task("FrozenLake-v1").make()
    for actions in env.unwrapped.P.values():
        for outcomes in actions.values():
            outcomes[:] = [(chance, state, np.nan, done) for chance, state, _, done in outcomes]
    blind = Demos.from_episodes([replace(episode, rewards=None) for episode in demos], demos.schema)
    assert behaviour(fit(algorithm, demos)) == behaviour(fit(algorithm, blind, env=env))
