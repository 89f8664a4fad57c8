import numpy as np
from hypothesis import strategies as st

from irlkit import TabularMDP


def random_mdp(seed, states=5, actions=3, terminal=True, deterministic=False):
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.full(states, 0.5), (states, actions))
    if deterministic:
        transitions = np.eye(states)[rng.integers(states, size=(states, actions))]
    available = rng.random((states, actions)) < 0.8
    available[:, :2] = True
    return TabularMDP(transitions, np.full(states, 1 / states), [states - 1] * terminal, available=available)


seeds = st.integers(0, 10**6)
