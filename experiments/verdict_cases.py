"""Rewards and policies of every quality, generated at random, each with its measured worth.

A score is 0 for the best trivial policy, and 1 for the optimal policy (rewards in a table) or the expert (all
others). It is computed here from the dynamics and the true reward, with none of the code that `judge` uses.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from gymnasium.spaces import Discrete

import irlkit
from irlkit import Task
from irlkit.envs.env_table import discount_of
from irlkit.envs.task import longest_episode
from irlkit.experts.__init__ import builtin_expert
from irlkit.planning import read_table

HAZARDS = Task(
    "irlkit/Gridworld-v0",
    {
        "layout": [".....G", ".P..P.", "......", "..PP..", "P.....", "...P.."],
        "pits_end": False,
        "absorbing": True,
        "noise": 0.1,
    },
    time_limit=20,
)


@dataclass(frozen=True)
class Case:
    kind: str
    subject: Any
    score: float
    changed_score: float = 1.0
    """The score of planning on a reward in a variant of the task."""
    options: dict[str, Any] = field(default_factory=dict)


class Table:
    """Dense planning, with the reward of a terminal state paid on arrival."""

    def __init__(self, task: Task) -> None:
        with task.make() as env:
            mdp, truth = read_table(env)
            self.discount, self.horizon = discount_of(env), longest_episode(env)
            cells = getattr(env.unwrapped, "desc", np.zeros(0))
        self.shape, self.ends, self.starts = mdp.available.shape, mdp.is_terminal, mdp.initial
        self.moves = mdp.transitions.toarray().reshape(*self.shape, -1)
        # A lake pays for arriving at its goal, which is a reward for that state.
        self.truth = 1.0 * (cells.ravel() == b"G") if cells.size == len(truth) else truth

    def rewards(self, reward: Any, discount: float) -> np.ndarray:
        if callable(reward):
            s, a, s2 = np.nonzero(self.moves)
            table = np.zeros(self.shape)
            np.add.at(table, (s, a), self.moves[s, a, s2] * reward(s, a, s2))
            return table
        table = np.broadcast_to(reward.reshape(len(reward), -1), self.shape)
        return ~self.ends[:, None] * table + discount * self.moves @ (self.ends * table.mean(1))

    def values(self, policy: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        moves = np.einsum("sa,sat->st", policy, self.moves)
        return np.linalg.solve(np.eye(len(moves)) - self.discount * moves, (policy * rewards).sum(1))

    def plan(self, reward: Any) -> np.ndarray:
        rewards, values = self.rewards(reward, self.discount), np.zeros(self.shape[0])
        for _ in range(200):
            q = rewards + self.discount * self.moves @ values
            best = q >= q.max(1, keepdims=True) - 1e-10 * np.abs(q).max()
            policy = best / best.sum(1, keepdims=True)
            previous, values = values, self.values(policy, rewards)
            if np.allclose(previous, values, 1e-12, 1e-12):
                break
        return policy

    @property
    def trivial_policies(self) -> list[np.ndarray]:
        rows = [*np.eye(self.shape[1]), np.full(self.shape[1], 1 / self.shape[1])]
        return [np.broadcast_to(row, self.shape) for row in rows]

    def discounted_return(self, policy: np.ndarray) -> float:
        return self.starts @ self.values(policy, self.rewards(self.truth, self.discount))

    def episode_return(self, policy: np.ndarray) -> float:
        moves, rewards = (
            np.einsum("sa,sat->st", policy, self.moves),
            (policy * self.rewards(self.truth, 1)).sum(1),
        )
        values = np.zeros(len(moves))
        for _ in range(self.horizon):
            values = rewards + moves @ values
        return self.starts @ values

    @cached_property
    def _range(self) -> tuple[float, float]:
        return max(map(self.discounted_return, self.trivial_policies)), self.discounted_return(
            self.plan(self.truth)
        )

    def score(self, reward: Any) -> float:
        low, high = self._range
        return (self.discounted_return(self.plan(reward)) - low) / (high - low)


@dataclass(frozen=True)
class TableTask:
    task: Task
    variant: dict[str, Any]
    """The keyword arguments that make a changed world of it."""
    slips: float = 0.0
    """How often the expert acts at random."""

    def setup(self, seed: int) -> tuple[Table, np.ndarray, irlkit.Demos, irlkit.Demos]:
        """Return the table, the expert's policy, episodes to fit to, and held-out ones."""
        table, rng = Table(self.task), np.random.default_rng(seed)
        expert = (1 - self.slips) * np.eye(table.shape[1])[
            table.plan(table.truth).argmax(1)
        ] + self.slips / table.shape[1]
        demos = irlkit.record(self.task, _acting_by(expert, rng), 100, seed=seed)
        return table, expert, demos[:50], demos[50:]

    def rewards(self, seed: int) -> Iterator[Case]:
        (table, _, demos, held_out), rng = self.setup(seed), np.random.default_rng(seed)
        changed = Table(replace(self.task, kwargs={**self.task.kwargs, **self.variant}))
        for kind, subject in (*_spoiled_tables(table, demos, rng), *_fitted_rewards(self.task, demos, seed)):
            reward = subject.reward.table if isinstance(subject, irlkit.Run) else subject
            options = (
                {"refits": 1}
                if kind == "real fit, no episodes held out"
                else {"demos": held_out, "refits": 0}
            )
            env = {"episodes": 1} if isinstance(subject, irlkit.Run) else {"env": self.task}
            yield Case(kind, subject, table.score(reward), changed.score(reward), options | env)

    def policies(self, seed: int) -> Iterator[Case]:
        (table, expert, demos, _), rng = self.setup(seed), np.random.default_rng(seed)
        low, high = max(map(table.episode_return, table.trivial_policies)), table.episode_return(expert)
        states, actions = table.shape
        for kind, run in _clones(demos, seed, [(2, 300), (50, 300), (50, 3)]):
            chosen = run.policy.predict(np.arange(demos.observation_space.n))[0]
            policy = np.eye(actions)[np.resize(chosen, states)]
            yield Case(
                kind,
                run.policy,
                (table.episode_return(policy) - low) / (high - low),
                options={"demos": demos},
            )
        tables = [("expert", expert)]
        for share in _log_uniform(rng, 0.01, 0.6, 3):
            wrong = rng.random((states, 1)) < share
            tables.append(
                (
                    "wrong in some states",
                    np.where(wrong, np.eye(actions)[rng.integers(actions, size=states)], expert),
                )
            )
        tables += [
            ("noisy", (1 - share) * expert + share / actions) for share in _log_uniform(rng, 0.02, 0.9, 2)
        ]
        for kind, policy in tables:
            yield Case(
                kind,
                _acting_by(policy, rng),
                (table.episode_return(policy) - low) / (high - low),
                options={"demos": demos},
            )


def _acting_by(policy: np.ndarray, rng: np.random.Generator) -> Callable[[int], int]:
    totals = policy.cumsum(1)[:, :-1]
    return lambda state: int(totals[state].searchsorted(rng.random(), "right"))


def _log_uniform(rng: np.random.Generator, low: float, high: float, count: int) -> np.ndarray:
    """Draw one value from each of `count` equal stretches of the logarithmic scale."""
    return low * (high / low) ** ((np.arange(count) + rng.random(count)) / count)


def _spoiled_tables(table: Table, demos: irlkit.Demos, rng: np.random.Generator) -> Iterator[tuple[str, Any]]:
    truth, states = table.truth, table.shape[0]
    terms = np.array([value * (truth == value) for value in np.unique(truth[truth != 0])])
    size = np.abs(truth).max()

    def weighted(weights: np.ndarray) -> np.ndarray:
        return np.tensordot(weights, terms, 1)

    def by_state(values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *[1] * (truth.ndim - 1))

    for dropped in rng.permutation(len(terms))[:3]:
        yield "missing term", weighted(np.arange(len(terms)) != dropped)
    for _ in range(5 if len(terms) > 1 else 1):
        yield "wrong weights", weighted(rng.lognormal(0, 2, len(terms)))
    for factor in _log_uniform(rng, 0.1, 3, 4 if len(terms) > 1 else 1):
        yield "wrong sign", weighted(np.where(np.arange(len(terms)) == rng.integers(len(terms)), -factor, 1))
    for strength in _log_uniform(rng, 0.002, 3, 8 if len(terms) > 1 else 12):
        yield (
            "spurious term",
            truth + by_state(rng.choice([-1, 1]) * strength * size * (rng.random(states) < 0.15)),
        )
    noisy = [
        truth + by_state(each * size * rng.standard_normal(states))
        for each in _log_uniform(rng, 0.001, 3, 8 if len(terms) > 1 else 12)
    ]
    yield from (("under-trained", each) for each in noisy)
    for base in (truth, noisy[rng.integers(len(noisy))], noisy[-1], -truth):
        potential = 3 * size * rng.standard_normal(states) * ~table.ends
        yield (
            "shaped",
            partial(_shaped, np.broadcast_to(base.reshape(states, -1), table.shape), potential, table),
        )
    for count in (1, 5, 50):
        steps, visits = demos[:count].transitions(), np.zeros(table.shape)
        np.add.at(visits, (steps.obs[""], steps.acts[""]), 1)
        yield "overfitted", np.where(visits > 0, 0.0, -1.0) - 0.1 * ~table.ends[:, None] + table.ends[:, None]


def _shaped(base: np.ndarray, potential: np.ndarray, table: Table, s: Any, a: Any, s2: Any) -> np.ndarray:
    return (
        2 * (base[s, a] + table.discount * table.ends[s2] * base[s2, 0])
        + table.discount * potential[s2]
        - potential[s]
    )


def _fitted_rewards(task: Task, demos: irlkit.Demos, seed: int) -> Iterator[tuple[str, irlkit.Run]]:
    fit = partial(irlkit.fit, seed=seed)
    yield "real fit, no episodes held out", fit("maxent", demos)
    yield "real fit", fit("maxent", demos[:8])
    yield "real fit", fit("maxent", demos, features="one-hot")
    yield "real fit", fit("lp", demos)
    yield "real fit", fit("apprenticeship", demos)
    yield "overfitted", fit("maxent", demos[:2], features="one-hot")
    yield "under-trained", fit("maxent", demos, features="one-hot", max_iterations=1)
    yield (
        "fit to random episodes",
        fit("maxent", irlkit.record(task, "random", 10, seed=seed), features="one-hot"),
    )


def _clones(demos: irlkit.Demos, seed: int, sizes: list[tuple[int, int]]) -> Iterator[tuple[str, irlkit.Run]]:
    for episodes, updates in sizes:
        kind = "under-trained clone" if updates < 100 else "overfitted clone" if episodes < 3 else "clone"
        yield kind, irlkit.fit("bc", demos[:episodes], max_updates=updates, seed=seed)


@dataclass(frozen=True)
class SimulatorTask:
    task: Task

    def mean_return(self, act: Callable[[Any], Any], episodes: int = 40) -> float:
        total = 0.0
        with self.task.make() as env:
            for seed in range(episodes):
                obs, done = env.reset(seed=seed)[0], False
                while not done:
                    obs, reward, terminated, truncated, _ = env.step(act(obs))
                    total, done = total + reward, terminated or truncated
        return total / episodes

    @cached_property
    def _expert(self) -> tuple[Callable[[Any], Any], Any]:
        with self.task.make() as env:
            env.action_space.seed(0)
            return builtin_expert(env), env.action_space

    @cached_property
    def _range(self) -> tuple[float, float]:
        expert, space = self._expert
        constants = range(space.n) if isinstance(space, Discrete) else [0 * space.low, space.low, space.high]
        trivial = [lambda _: space.sample(), *(lambda _, action=action: action for action in constants)]
        return max(map(self.mean_return, trivial)), self.mean_return(expert)

    def score(self, act: Callable[[Any], Any]) -> float:
        low, high = self._range
        return (self.mean_return(act) - low) / (high - low)

    def _score_of(self, run: irlkit.Run) -> float:
        return self.score(lambda obs: run.policy.predict(obs)[0])

    def rewards(self, seed: int) -> Iterator[Case]:
        """Yield none, since measuring each one's worth would take a training."""
        yield from ()

    def policies(self, seed: int) -> Iterator[Case]:
        (expert, space), rng = self._expert, np.random.default_rng(seed)
        demos = irlkit.record(self.task, episodes=10, seed=seed)
        for kind, run in _clones(demos, seed, [(1, 300), (10, 600), (10, 1), (10, 20)]):
            yield Case(kind, run.policy, self._score_of(run), options={"demos": demos})
        spread = demos.transitions().obs[""].std(0)
        policies = [("expert", expert)]
        for share in _log_uniform(rng, 0.05, 0.95, 3):
            policies.append(
                ("noisy", lambda obs, share=share: space.sample() if rng.random() < share else expert(obs))
            )
        for strength in _log_uniform(rng, 0.05, 10, 4):
            bias = strength * spread * rng.standard_normal(len(spread))
            policies.append(("biased sensor", lambda obs, bias=bias: expert(obs + bias)))
        for kind, policy in policies:
            yield Case(kind, policy, self.score(policy), options={"demos": demos})


_MAZE = {
    "layout": ["...#...G", ".P.#.P..", "...#....", ".....#P.", ".#P..#..", ".#......", "...P.#.."],
    "step_reward": -0.02,
}
TASKS: dict[str, dict[str, TableTask | SimulatorTask]] = {
    "tuning": {
        "hazards": TableTask(HAZARDS, {"noise": 0.3}),
        "FrozenLake8x8": TableTask(Task("FrozenLake8x8-v1"), {"is_slippery": False}),
        "CliffWalking": TableTask(Task("CliffWalking-v1", time_limit=60), {}, slips=0.05),
        "objectworld": TableTask(
            Task("irlkit/Objectworld-v0", {"size": 12, "density": 0.1}, 16), {"noise": 0.1}
        ),
        "PointMaze": SimulatorTask(Task("irlkit/PointMaze-v0", time_limit=50)),
        "CartPole": SimulatorTask(Task("CartPole-v1", time_limit=200)),
    },
    "test": {
        "maze": TableTask(
            Task("irlkit/Gridworld-v0", _MAZE | {"noise": 0.2, "discount": 0.95}, 60),
            {"noise": 0.0},
            slips=0.1,
        ),
        "random lake": TableTask(
            Task("FrozenLake-v1", {"desc": generate_random_map(6, 0.85, 0)}, 150), {"is_slippery": False}
        ),
        "Taxi": TableTask(Task("Taxi-v4"), {"is_rainy": True}),
        "macrocells": TableTask(
            Task("irlkit/MacrocellGrid-v0", {"size": 15, "macrocell": 3}, 50), {"noise": 0.1}
        ),
        "Pendulum": SimulatorTask(Task("Pendulum-v1")),
        "MountainCar": SimulatorTask(Task("MountainCar-v0")),
    },
}
