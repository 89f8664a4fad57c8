"""Whether `judge` says the right thing of rewards whose worth is known, with the true reward and without it."""

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import cyclopts
import numpy as np

import irlkit
from experiments.common import SEEDS, report
from irlkit.evaluation.candidates import untrained
from irlkit.models.reward import ConstantReward
from irlkit.planning import read_table

app = cyclopts.App()

HAZARDS = irlkit.Task(
    "irlkit/Gridworld-v0",
    {
        "layout": [".....G", ".P..P.", "......", "..PP..", "P.....", "...P.."],
        "pits_end": False,
        "absorbing": True,
        "noise": 0.1,
    },
    time_limit=20,
)
GOOD, LENGTH, BACKWARDS = {"good"}, {"length"}, {"backwards"}
# An untrained reward can happen to point the wrong way, which is no better either.
WORTHLESS = {"no-better", "backwards"}

EvalContext = tuple[str, set[str], Any, irlkit.Demos | None]
"""Its name, the right grades, the run or reward, and held-out demonstrations."""


def shuffled(demos: irlkit.Demos, rng: np.random.Generator) -> irlkit.Demos:
    """The actions are dealt out afresh among all the steps."""
    return replace(demos, columns=demos.columns | {"actions": rng.permutation(demos.columns["actions"])})


def typical(draws: Any, demos: irlkit.Demos) -> Any:
    """The one of middling distance from the truth, since a lucky draw can be a fair reward."""
    rewards, task = dict(enumerate(draws)), irlkit.Task.from_json(demos.schema.task)
    table = irlkit.reward_distances({"true": "true"} | rewards, env=task)
    return rewards[table[table["first"] == "true"].sort_values("distance")["second"].iloc[len(rewards) // 2]]


def grid_cases(seed: int) -> Iterator[EvalContext]:
    rng, fit = np.random.default_rng(seed), partial(irlkit.fit, seed=seed)
    demos = irlkit.record(HAZARDS, episodes=60, seed=seed)
    mdp, truth = read_table(HAZARDS.make())
    potential = 5 * rng.standard_normal(mdp.n_states)
    for algorithm in ("maxent", "lp", "apprenticeship"):
        yield f"grid: {algorithm}", GOOD, fit(algorithm, demos), None
    yield (
        "grid: the truth, shaped",
        GOOD,
        lambda s, a, after: 3 * truth[s] + 1 + 0.9 * potential[after] - potential[s],
        demos,
    )
    yield "grid: the truth, negated", BACKWARDS, -truth, demos
    yield "grid: random weights", WORTHLESS, typical(rng.standard_normal((9, mdp.n_states)), demos), demos
    yield "grid: a constant", WORTHLESS, np.ones(mdp.n_states), demos
    yield (
        "grid: maxent on random demonstrations",
        WORTHLESS,
        fit("maxent", irlkit.record(HAZARDS, "random", 60, seed=seed)),
        None,
    )
    muddled = shuffled(demos, rng)
    yield "grid: maxent on shuffled actions", WORTHLESS, fit("maxent", muddled, mdp=mdp, discount=0.9), None
    lake = irlkit.record("FrozenLake8x8-v1", episodes=30, seed=seed)
    yield "lake: maxent", GOOD, fit("maxent", lake), None


def pendulum_reward(obs: np.ndarray, action: np.ndarray, _: np.ndarray) -> np.ndarray:
    return -(np.arctan2(obs[:, 1], obs[:, 0]) ** 2 + 0.1 * obs[:, 2] ** 2 + 0.001 * action[:, 0] ** 2)


def pendulum_cases(seed: int) -> Iterator[EvalContext]:
    rng, airl = np.random.default_rng(seed), partial(irlkit.fit, "airl", seed=seed)
    demos = irlkit.record("Pendulum-v1", episodes=10, seed=seed)
    run = airl(demos, steps=100_000)
    yield "pendulum: airl", GOOD, run, None

    def shaped(obs: np.ndarray, action: np.ndarray, after: np.ndarray) -> np.ndarray:
        return 2 * pendulum_reward(obs, action, after) + 50 * (0.99 * np.sin(after[:, 2]) - np.sin(obs[:, 2]))

    yield "pendulum: the truth, shaped", GOOD, shaped, demos
    yield "pendulum: the truth, negated", BACKWARDS, lambda *step: -pendulum_reward(*step), demos
    yield (
        "pendulum: an untrained network",
        WORTHLESS,
        typical([untrained(run.reward, rng) for _ in range(9)], demos),
        demos,
    )
    yield (
        "pendulum: airl on random demonstrations",
        WORTHLESS,
        airl(irlkit.record("Pendulum-v1", "random", 10, seed=seed), steps=30_000),
        None,
    )


def cartpole_cases(seed: int) -> Iterator[EvalContext]:
    rng = np.random.default_rng(seed)
    demos = irlkit.record("CartPole-v1", episodes=10, seed=seed)
    bonus = ConstantReward(demos.observation_space, demos.action_space)
    network = untrained(bonus, rng, sample=demos.transitions())
    yield "cartpole: a survival bonus", LENGTH, bonus, demos
    yield (
        "cartpole: an untrained discriminator's −log(1 − D)",
        LENGTH,
        lambda *step: np.logaddexp(0, network(*step)),
        demos,
    )


@app.default
def suite(*seeds: int) -> None:
    warnings.simplefilter("ignore", irlkit.IrlkitWarning)
    grades: dict[str, dict[str, Any]] = {}
    # The grading was changed after a look at seeds 0 to 4.
    for seed in seeds or [5 + each for each in SEEDS[:3]]:
        for name, right, subject, demos in (*grid_cases(seed), *pendulum_cases(seed), *cartpole_cases(seed)):
            row = grades.setdefault(name, {"right": sorted(right), "with truth": [], "without": []})
            for column, truth in (("with truth", True), ("without", False)):
                row[column].append(irlkit.judge(subject, demos, truth=truth, episodes=10, seed=seed).grade)
    marks = [grade in row["right"] for row in grades.values() for grade in row["with truth"] + row["without"]]
    report("verdicts", grades | {"all": {"right": sum(marks), "of": len(marks)}})


@app.command
def luck(draws: int = 20) -> None:
    """How often an untrained reward, taken as it comes, is graded good with no true reward to tell otherwise."""
    for name, env, episodes in (("grid", HAZARDS, 60), ("pendulum", "Pendulum-v1", 10)):
        demos, rng = irlkit.record(env, episodes=episodes), np.random.default_rng(0)
        like = ConstantReward(demos.observation_space, demos.action_space)
        rewards = (untrained(like, rng, sample=demos.transitions()) for _ in range(draws))
        report(
            "verdicts",
            {f"luck: {name}": Counter(irlkit.judge(each, demos, truth=False).grade for each in rewards)},
        )


if __name__ == "__main__":
    app()
