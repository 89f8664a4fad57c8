from itertools import product

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from threadpoolctl import threadpool_limits

import irlkit
from irlkit import Episode, TabularMDP
from irlkit.planning import (
    TabularIndex,
    TemporalDifferenceSolver,
    backward_induction,
    linear_td,
    occupancy,
    policy_iteration,
    policy_values,
    read_table,
    td0,
    value_iteration,
)
from irlkit.tabular.resolvent import LARGE, Resolvent
from tests.rl.models import random_mdp, seeds


@given(seeds, st.sampled_from([1e-6, 1.0, 1e6]))
def test_hard_planning_finds_the_best_of_all_policies(seed, scale):
    mdp, reward = random_mdp(seed, 4), scale * np.random.default_rng(seed).normal(size=4)
    dense = mdp.transitions.toarray().reshape(4, 3, 4)
    policies = product(*map(np.flatnonzero, mdp.available))
    best = np.max([np.linalg.solve(np.eye(4) - 0.9 * dense[range(4), each], reward) for each in policies], 0)
    for planner in (value_iteration, policy_iteration):
        plan = planner(mdp, reward, 0.9)
        np.testing.assert_allclose(plan.values, best, atol=1e-7 * scale)
        np.testing.assert_allclose(policy_values(mdp, plan.policy, reward, 0.9), best, atol=1e-7 * scale)
        assert plan.converged


@given(seeds, st.sampled_from([-1e4, 0.0, 1e4]), st.sampled_from([1.0, 1e3]))
def test_soft_planners_agree_at_any_shift_and_scale(seed, shift, scale):
    mdp, reward = random_mdp(seed), shift + scale * np.random.default_rng(seed).normal(size=(5, 3))
    newton, sweeps = (
        policy_iteration(mdp, reward, 0.8, soft=True),
        backward_induction(mdp, reward, 150, 0.8, soft=True),
    )
    np.testing.assert_allclose(newton.policy, sweeps.policy[0], atol=1e-6)
    assert not newton.policy[~mdp.available].any()


@given(seeds, st.sampled_from([None, 6]))
def test_occupancy_times_reward_is_the_value(seed, horizon):
    mdp, reward = random_mdp(seed), np.random.default_rng(seed).normal(size=5)
    plan = backward_induction(mdp, reward, horizon, 0.9) if horizon else policy_iteration(mdp, reward, 0.9)
    start_values = plan.values[0] if horizon else plan.values
    assert occupancy(mdp, plan.policy, 0.9).sum(1) @ reward == pytest.approx(mdp.initial @ start_values)


def test_loops_are_capped_and_warm_starts_help():
    mdp, reward = random_mdp(0, terminal=False), np.arange(5.0)
    assert not value_iteration(mdp, reward, 1.0, max_iterations=50).converged
    cold = policy_iteration(mdp, reward, 0.9999, soft=True)
    assert cold.iterations < 15
    assert policy_iteration(mdp, reward, 0.9999, soft=True, start=cold.values).iterations == 1


@pytest.mark.parametrize("soft", [False, True])
def test_large_models_with_and_without_a_factorisation(soft):
    rng, tangled = np.random.default_rng(0), tangle(6000, 2)
    grid, _ = read_table(gym.make("irlkit/Gridworld-v0", size=40))
    assert (tangled.has_narrow_cuts, grid.has_narrow_cuts) == (False, True)
    for mdp in (tangled, grid):
        reward = rng.normal(size=mdp.n_states)
        plans = [planner(mdp, reward, 0.9, soft=soft) for planner in (policy_iteration, value_iteration)]
        np.testing.assert_allclose(plans[0].values, plans[1].values, atol=1e-6)


def tangle(states, outcomes, terminal=None):
    rows = np.repeat(np.arange(2 * states), outcomes)
    columns = np.random.default_rng(0).integers(states, size=len(rows))
    return TabularMDP(
        sparse.csr_array((np.full(len(rows), 1 / outcomes), (rows, columns))), terminal=terminal
    )


@pytest.mark.parametrize("discount", [0.9, 0.999])
def test_rough_steps_end_at_the_exact_soft_values(discount):
    for mdp in (tangle(LARGE, 2), read_table(gym.make("irlkit/Gridworld-v0", size=142))[0]):
        reward = np.random.default_rng(0).normal(0, 0.1, mdp.n_states)
        plan = policy_iteration(mdp, reward, discount, soft=True)
        swept = value_iteration(mdp, reward, discount, soft=True, start=plan.values, max_iterations=1)
        assert plan.converged
        np.testing.assert_allclose(swept.values, plan.values, atol=1e-11 * np.abs(plan.values).max(), rtol=0)


@pytest.mark.parametrize(
    ("make", "threads"),
    [
        (lambda: tangle(LARGE, 6), 1),
        (lambda: tangle(LARGE, 6, range(0, LARGE, 3)), 1),
        (lambda: tangle(LARGE, 1), 1),
        (lambda: read_table(gym.make("irlkit/Gridworld-v0", size=142))[0], 2),
    ],
)
def test_many_columns_are_solved_exactly(make, threads):
    mdp, rng = make(), np.random.default_rng(0)
    policy, rewards = rng.dirichlet(np.ones(mdp.n_actions), mdp.n_states), rng.random((mdp.n_states, 10))
    rewards[:, 0], rewards[:, 1] = 0, 1
    with threadpool_limits(threads):
        values = Resolvent(mdp, policy, 0.8).values(rewards)
    np.testing.assert_allclose(values - 0.8 * mdp.under(policy) @ values, rewards, atol=1e-8, rtol=0)


def test_td_matches_the_exact_values():
    task = irlkit.Task("irlkit/Gridworld-v0", {"layout": ["...G"], "step_reward": -1, "goal_reward": 0})
    mdp, reward = read_table(task.make())
    exact, demos = policy_iteration(mdp, reward, 0.9).values, irlkit.record(task, episodes=1500)
    np.testing.assert_allclose(td0(demos, 4, 0.9), exact, atol=0.15)
    np.testing.assert_allclose(linear_td(demos, lambda states: np.eye(4)[states], 0.9), exact, atol=0.25)


@pytest.mark.parametrize(("terminated", "value"), [(False, 2.0), (True, 1.0)])
def test_a_time_limit_bootstraps_and_a_termination_does_not(terminated, value):
    episode = Episode(np.array([0, 0]), np.array([0]), np.array([1.0]), terminated, not terminated)
    assert td0([episode] * 2000, 1, 0.5)[0] == pytest.approx(value, abs=0.01)


def test_q_learning_walks_the_cliff_edge_and_sarsa_keeps_away():
    task, returns = irlkit.Task("CliffWalking-v1", time_limit=100), []
    for on_policy, steps in ((False, 60_000), (True, 60_000), (False, 0)):
        env = task.make()
        solver = TemporalDifferenceSolver(env, TabularIndex.of(read_table(env)[0]), on_policy=on_policy)
        solver.improve(None, steps)
        returns.append(irlkit.record(task, solver.policy(), 1).mean_return)
    assert -13 == returns[0] > returns[1] > -20 > returns[2]
