"""What every deep solver must do, and the traps of driving Gymnasium and Stable-Baselines3."""

import random
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv
from hypothesis import given

import irlkit
from irlkit import Task
from irlkit.models.encoder import as_tensors
from irlkit.rl import SOLVERS
from irlkit.rl.base import Budget, Setup
from irlkit.rl.collector import Sampler
from irlkit.rl.reinforce import returns_to_go
from tests.rl.models import seeds
from tests.rl.worlds import Function, Treadmill

DEEP = [name for name, kind in SOLVERS.items() if kind.family != "tabular"]
CONTINUOUS = ("sac", "td3", "ddpg")
SMALL = {
    "ppo": {"rollout_steps": 256, "batch_size": 64},
    "reinforce": {"rollout_steps": 128},
    "a2c": {"rollout_steps": 32},
}
SMALL |= {name: {"hidden": (32,), "batch_size": 64, "warm_up": 200} for name in ("dqn", *CONTINUOUS)}
SMALL["dqn"] |= {"learning_rate": 5e-3, "target_period": 10}
SMALL["drqn"] = SMALL["dqn"] | {
    "batch_size": 16,
    "steps_per_update": 4,
    "memory_size": 8,
    "burn_in": 2,
    "sequence_length": 4,
}


def open_solver(name, task, steps, **options):
    kind = SOLVERS[name].implementation
    return closing(kind(Setup(task, Budget(steps)), kind.Options(**SMALL[name] | options)))


def task_for(name, world, **kwargs):
    return Task(f"test/{world}-v0", {"continuous": name in CONTINUOUS, **kwargs})


@pytest.mark.parametrize("name", DEEP)
def test_it_learns_the_reward_that_it_is_given_in_awkward_spaces(name):
    task = task_for(name, "Gears")

    def score(answer):
        reward = Function(task.make(), lambda seen, done: -1e4 * np.abs(done - answer(seen["/gear"])))
        steps = 1500 if SOLVERS[name].family == "off-policy" else 5000
        run = irlkit.train(name, task, reward=reward, steps=steps, discount=0.3, keep="last", **SMALL[name])
        return irlkit.evaluate(run, episodes=10).mean_return

    middle = 12 if name in CONTINUOUS else 0
    assert score(lambda gear: middle + gear - 2) > 9
    assert score(lambda gear: middle - gear + 2) < 5


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_it_learns_from_pictures(name):
    run = irlkit.train(
        name, "test/Pictures-v0", steps=2000, discount=0.3, **SMALL[name] | {"learning_rate": 1e-3}
    )
    assert irlkit.evaluate(run, episodes=10).mean_return > 9


@pytest.mark.parametrize("name", ["ppo", "dqn", "td3"])
@pytest.mark.parametrize(("terminates", "value"), [(False, 5.0), (True, 1.0)])
def test_a_time_limit_bootstraps_and_a_termination_does_not(name, terminates, value):
    steps, options = 8000 if name == "ppo" else 1500, {"tau": 0.2} if name == "td3" else {}
    with open_solver(
        name, task_for(name, "Treadmill", terminates=terminates), steps, discount=0.8, **options
    ) as solver:
        solver.improve(None, steps)
        packed = solver.packed({"": np.zeros((1, 1), np.float32)})
        if name == "ppo":
            learned = (
                solver._values(packed).item() / solver._scale(np.ones((1, 16)), np.ones((1, 16), bool))[0, 0]
            )
        else:
            learned = (
                solver.q(packed).max()
                if name == "dqn"
                else solver._policy.critic(packed, torch.zeros(1, 1))[0]
            ).item()
    assert learned == pytest.approx(value, rel=0.1)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
@pytest.mark.parametrize(("ending", "length"), [(100.0, 1), (-100.0, 20)])
def test_the_value_of_ending_is_paid(name, ending, length):
    reward = Function(Task("test/Ledge-v0").make(), lambda seen, done: np.ones(len(done)), ending)
    run = irlkit.train(name, "test/Ledge-v0", reward=reward, steps=2000, discount=0.9, **SMALL[name])
    assert irlkit.evaluate(run, episodes=1).mean_return == length


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_replayed_steps_are_labelled_by_the_present_reward(name):
    task, middle = task_for(name, "Treadmill"), 12 * (name == "sac")
    with open_solver(name, task, 10_000, discount=0.0, warm_up=500) as solver:
        solver.improve(Function(task.make(), lambda seen, done: 1.0 * done - middle), 600)
        used = solver.budget.used
        solver.learn(Function(task.make(), lambda seen, done: middle - 1.0 * done), 250)
        assert solver.budget.used == used
        assert solver.policy().predict([0.0])[0] < middle - 0.5


@pytest.mark.parametrize(
    ("name", "continuous"), [("ppo", True), ("sac", True), ("ppo", False), ("dqn", False)]
)
def test_a_reward_sees_the_actions_that_the_environment_saw(name, continuous):
    task, labelled = Task("test/Treadmill-v0", {"continuous": continuous}), set()
    Treadmill.actions_seen.clear()
    reward = Function(task.make(), lambda seen, done: labelled.update(done.tolist()) or np.ones(len(done)))
    irlkit.train(name, task, reward=reward, steps=300, keep="last", **SMALL[name])
    assert len(labelled) > 2
    assert labelled <= set(Treadmill.actions_seen)


@pytest.mark.parametrize("steps", [0, 2, 37, 701])
@pytest.mark.parametrize("name", ["ppo", "a2c", "dqn", "td3"])
def test_every_step_is_counted_and_the_ceiling_holds(name, steps):
    before = Treadmill.steps_taken
    run = irlkit.train(name, task_for(name, "Treadmill"), steps=steps, **SMALL[name])
    assert steps - 20 <= run.env_steps == Treadmill.steps_taken - before <= steps


def test_no_step_joins_two_episodes():
    sampler = Sampler(Setup(Task("test/Ledge-v0", time_limit=3), Budget(100)), 2, False)
    sampler.open()
    batches = [sampler.step({"": np.array([0, 1])}) for _ in range(4)]
    times = [(20 * np.hstack([b.obs[""], b.next_obs[""]])).round().tolist() for b in batches]
    assert times == [[[t, t + 1], [0, 1]] for t in (0, 1, 2, 0)]
    assert (batches[2].dones.tolist(), batches[2].terminated.tolist()) == ([True, True], [False, True])


def test_schedules_follow_the_whole_budget():
    with open_solver("dqn", task_for("dqn", "Treadmill"), 4000, exploration_share=0.5) as solver:
        chances = [solver.improve(None, 500)["epsilon"] for _ in range(3)]
        assert chances == pytest.approx([0.75, 0.5, 0.25], abs=0.01)
        assert solver._optimiser.param_groups[0]["lr"] == pytest.approx(5e-3 * (1 - 1500 / 4000), rel=0.01)


@pytest.mark.parametrize("name", DEEP)
def test_the_seed_decides_all_and_nothing_global_is_touched(name, monkeypatch):
    def weights(seed):
        run = irlkit.train(name, task_for(name, "Gears"), steps=400, seed=seed, **SMALL[name])
        return run.policy.network.layers[0].weight.tolist()

    def global_state():
        numpy_state = np.random.get_state()[1].tolist()  # noqa: NPY002
        return (
            random.getstate(),
            numpy_state,
            torch.get_rng_state().tolist(),
            torch.distributions.Distribution._validate_args,
        )

    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    before = global_state()
    assert weights(0) == weights(0) != weights(1)
    assert global_state() == before
    assert not list(Path.cwd().glob("SB3*"))


def test_neighbouring_seeds_share_no_environment():
    def starts(seed):
        sampler = Sampler(Setup(Task("test/Treadmill-v0"), Budget(100), seed), 8, False)
        sampler.open()
        return set(sampler.observations[""].ravel())

    assert len(starts(0) | starts(1)) == 16


def test_processes_change_no_result_and_are_chosen_for_slow_environments():
    runs = [
        irlkit.train("ppo", "test/Gears-v0", steps=600, envs=2, processes=choice, **SMALL["ppo"])
        for choice in (True, False)
    ]
    assert runs[0].metrics.equals(runs[1].metrics)
    with open_solver("ppo", Task("test/Treadmill-v0", {"seconds": 0.003}), 100, envs=2) as solver:
        solver.improve(None, 10)
        assert isinstance(solver.sampler._envs, AsyncVectorEnv)


def test_a_dueling_policy_takes_the_best_value():
    with open_solver("dqn", task_for("dqn", "Gears"), 600, hidden=(16, 8)) as solver:
        solver.improve(None, 600)
        seen = solver.replay.observations(solver.replay.step_rows())
        best = solver.q(solver.packed(seen)).argmax(1) - 1
        assert solver.policy().network(as_tensors(seen))[""][:, 0].tolist() == best.tolist()


@pytest.mark.parametrize("double", [True, False])
def test_the_q_target_is_the_papers(double):
    with open_solver("dqn", task_for("dqn", "Gears"), 300, double=double) as solver:
        solver.improve(None, 300)
        torch.nn.init.normal_(solver.target.advantages[-1].weight)
        rows = solver.replay.step_rows()
        (targets,) = solver.targets(rows, None, 1)
        ahead = solver.packed(solver.replay.observations(targets.ahead))
        online, old = solver.q(ahead).detach().numpy(), solver.target(ahead).numpy()
        later = old[np.arange(len(rows)), online.argmax(1)] if double else old.max(1)
        np.testing.assert_allclose(
            solver.values_and_targets(solver.batch_of(rows), [targets])[2][0],
            targets.returns + 0.99 * later,
            atol=1e-5,
        )


@given(seeds)
def test_returns_to_go_equal_their_definition(seed):
    rng = np.random.default_rng(seed)
    rewards, ended, beyond = rng.normal(size=(8, 1)), rng.random((8, 1)) < 0.3, rng.normal(size=1)
    for start, found in enumerate(returns_to_go(rewards, ended, beyond, 0.9)[:, 0]):
        end = next((t + 1 for t in range(start, 8) if ended[t, 0]), 9)
        assert found == pytest.approx(np.r_[rewards[:, 0], beyond][start:end] @ 0.9 ** np.arange(end - start))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", DEEP)
def test_on_a_gpu(name):
    run = irlkit.train(name, task_for(name, "Gears"), steps=600, device="cuda", out="run", **SMALL[name])
    assert irlkit.evaluate(run, episodes=2).mean_return == irlkit.evaluate("run", episodes=2).mean_return
