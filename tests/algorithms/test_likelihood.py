"""The maths of maximum entropy, against enumeration and finite differences."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

from irlkit import TabularMDP
from irlkit.algorithms.likelihood.causal import Choices, Discounted, FiniteHorizon, log_likelihood
from irlkit.algorithms.likelihood.paths import Paths
from irlkit.models.feature_sources import build_features
from irlkit.models.reward_forms import NetworkForm
from irlkit.tabular.routes import successors
from tests.rl.models import random_mdp, seeds


def ring(states=5):
    """One or two steps on, or one back."""
    return TabularMDP(np.eye(states)[(np.arange(states)[:, None] + [1, 2, -1]) % states])


def differences(function, point):
    return np.array(
        [(function(point + step) - function(point - step)) / 2e-5 for step in 1e-5 * np.eye(len(point))]
    )


@given(seeds, st.sampled_from(["discounted", "finite", "paths"]), st.booleans())
def test_gradient_scores_and_hessian(seed, kind, per_action):
    rng, mdp = np.random.default_rng(seed), ring() if kind == "paths" else random_mdp(seed)
    model = {
        "discounted": lambda: Discounted(mdp, 0.9),
        "finite": lambda: FiniteHorizon(mdp, 0.9, 4),
        "paths": lambda: Paths(mdp, [0], [0]),
    }[kind]()
    features, weights = (
        build_features(1 + rng.random((5, 3, 2) if per_action else (5, 2)), mdp),
        -1 - rng.random(2),
    )
    state = rng.integers(4, size=30)
    context = {
        "discounted": 0 * state,
        "finite": rng.integers(4, size=30),
        "paths": (state + rng.integers(1, 5, 30)) % 5,
    }
    choices = Choices.tally(context[kind], state, rng.integers(2, size=30), np.arange(30) % 3)

    def solved(weights):
        return model.solve(features.reward(weights))

    def gradient(weights):
        return features.totals(solved(weights).gradient(choices))

    found = solved(weights).derivatives(choices, features)
    np.testing.assert_allclose(
        gradient(weights), differences(lambda w: log_likelihood(solved(w), choices), weights), atol=1e-4
    )
    np.testing.assert_allclose(
        found.scores(slice(None)).T,
        differences(lambda w: solved(w).log_probabilities(choices), weights),
        atol=1e-5,
    )
    np.testing.assert_allclose(-found.curvature, differences(gradient, weights), atol=1e-4)


@given(seeds)
def test_in_a_certain_world_each_trajectory_is_as_likely_as_exp_of_its_return(seed):
    mdp, reward = ring(), np.random.default_rng(seed).normal(size=(5, 3))
    solution, returns, log_probabilities = FiniteHorizon(mdp, 1.0, 3).solve(reward), [], []
    for actions in map(np.array, product(range(3), repeat=3)):
        states = np.cumsum([0, *np.array([1, 2, -1])[actions[:2]]]) % 5
        returns.append(reward[states, actions].sum())
        log_probabilities.append(
            log_likelihood(solution, Choices.tally(np.arange(3), states, actions, 0 * states))
        )
    np.testing.assert_allclose(log_probabilities, returns - logsumexp(returns), atol=1e-10)


@given(seeds, st.sampled_from([-6.0, -800.0]))
def test_the_path_model_matches_a_sum_over_paths_even_where_that_underflows(seed, cost):
    mdp, reward = ring(), cost + np.random.default_rng(seed).random((5, 3))
    following, walks, arrived = successors(mdp), [(0, 0.0)], []
    for _ in range(7):
        walks = [(following[s, a], total + reward[s, a]) for s, total in walks for a in range(3)]
        arrived += [total for s, total in walks if s == 3]
        walks = [walk for walk in walks if walk[0] != 3]
    trip = Choices.tally(np.array([3, 3]), np.array([0, 1]), np.array([0, 1]), np.zeros(2, int))
    expected = reward[0, 0] + reward[1, 1] - logsumexp(arrived)
    assert log_likelihood(Paths(mdp, [0], [0]).solve(reward), trip) == pytest.approx(expected, abs=1e-7)


def test_loops_that_pay_have_no_path_model():
    assert Paths(ring(), [0], [0]).solve(np.full((5, 3), -1.0)) is None


def test_the_causal_model_cannot_choose_its_luck():
    transitions = np.zeros((4, 2, 4))
    transitions[0, 0, 1], transitions[0, 1, 2:] = 1, 0.5
    plan = (
        Discounted(TabularMDP(transitions, terminal=[1, 2, 3]), 0.9).solve(np.array([0, 0, 10, -10.0])).plan
    )
    np.testing.assert_allclose(plan.policy[0], 0.5)


@given(seeds)
def test_the_networks_gradient(seed):
    rng = np.random.default_rng(seed)
    features, row_weights, start = (
        rng.normal(size=(6, 2)),
        rng.normal(size=6),
        NetworkForm.random_parameters(2, (4, 3), rng),
    )

    def network(parameters):
        return NetworkForm(["a", "b"], (4, 3), np.ones(2), np.full(2, 2.0), parameters)

    expected = differences(lambda parameters: row_weights @ network(parameters)(features), start)
    np.testing.assert_allclose(network(start).with_vjp(features)[1](row_weights), expected, atol=1e-6)
