"""What is lost, by the true reward, in acting on a recovered one."""

from typing import Any

import numpy as np
import pandas as pd

from irlkit.api.train import train
from irlkit.envs.task import EnvLike, Task, as_task, choose_task
from irlkit.errors import IrlkitError
from irlkit.evaluation.candidates import (
    EnvTable,
    RewardLike,
    as_reward,
    constants,
    default_discount,
    env_table,
    loaded,
    untrained,
)
from irlkit.evaluation.returns import evaluate
from irlkit.evaluation.rollouts import SimulatorRollouts
from irlkit.models.reward import Reward
from irlkit.runs.run import Run
from irlkit.tabular.discretise import can_discretise, discretise
from irlkit.tabular.fitted_model import FittedModel
from irlkit.tabular.index import TabularIndex
from irlkit.tabular.planning import policy_iteration, policy_values
from irlkit.tabular.reward import TabularReward, reward_table

RETRAINING_STEPS = 150_000
_UNTRAINED_PLANS = 5
_EPISODES = 30


def regret(
    reward: RewardLike,
    env: EnvLike | None = None,
    *,
    solver: str | None = None,
    steps: int | None = None,
    discount: float | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Plan or train on a reward and on its controls, and score each policy by the environment's own.

    Returns a row for each of "reward", "constant", "untrained", "true" and "random". `score` is 0 for the random
    policy and 1 for that of the true reward, and `regret` is the return that is lost against the latter.

    Args:
        reward: In any form that `reward_distance` takes but (S, A, S) and "true".
        env: By default a run's own. Give a changed one to see whether the reward carries over.
        solver: What trains afresh. By default the environment's table is planned in exactly, and otherwise ppo trains.
        steps: For each training; by default 150,000.
        discount: For planning; by default that of the run or of the environment.
        seed: Decides the untrained reward, and the training.
    """
    source = loaded(reward)
    run = source if isinstance(source, Run) else None
    task = choose_task(env, run.schema) if run else None if env is None else as_task(env)
    if task is None:
        raise IrlkitError("Regret is scored by an environment's reward. Name one with `env`.")
    table = None if solver else table_for(task, run.reward if run else None, seed)
    with task.make() as simulator:
        candidate = as_reward(
            source, simulator.observation_space, simulator.action_space, table.model if table else None
        )
    if table is None:
        return retrained(candidate, task, solver or "ppo", steps or RETRAINING_STEPS, seed)
    return planned(candidate, table, default_discount([source], task) if discount is None else discount, seed)


def table_for(task: Task, reward: Reward | None, seed: int) -> EnvTable | None:
    """The environment's own model and reward; or, for a reward on a grid, those of the simulator on that grid."""
    grid = reward.index.grid if isinstance(reward, TabularReward) else None
    if grid is None:
        return env_table(task)
    with task.make() as env:
        if not can_discretise(env) or len(set(grid.bins)) > 1:
            return None
        mdp, truth = discretise(env, grid.bins[0], seed=seed)
        assert mdp.grid
        if not np.allclose([mdp.grid.low, mdp.grid.high], [grid.low, grid.high]):
            return None
        starts = mdp.grid.cell_of(np.array([np.array(env.reset(seed=each)[0]) for each in range(200)]))
        mdp.initial = np.bincount(starts, minlength=mdp.n_states) / len(starts)
    return EnvTable(FittedModel(mdp, TabularIndex.of(mdp, env.observation_space)), truth)


def planned(reward: Reward, table: EnvTable, discount: float, seed: int) -> pd.DataFrame:
    """Discounted returns. Ties are shared out, so that a reward earns nothing by the order of the actions."""
    model, truth = table.model, table.rewards
    mdp, rng = model.mdp, np.random.default_rng([seed, *b"controls"])
    starts = ~mdp.is_terminal if mdp.initial is None else mdp.initial

    def value(policy: np.ndarray) -> float:
        return float(np.average(policy_values(mdp, policy, truth, discount), weights=starts))

    def earned(each: Reward) -> float:
        return value(policy_iteration(mdp, reward_table(each, mdp, model.index, discount), discount).policy)

    return _scored(
        reward=earned(reward),
        constant=max(map(earned, constants(reward))),
        untrained=np.median([earned(untrained(reward, rng)) for _ in range(_UNTRAINED_PLANS)]),
        true=value(policy_iteration(mdp, truth, discount).policy),
        random=value(mdp.uniform_policy),
    )


def retrained(reward: Reward, task: Task, solver: str, steps: int, seed: int) -> pd.DataFrame:
    sample = SimulatorRollouts(task, None, seed).play(None)

    def scores(each: Reward | None) -> Any:
        return evaluate(train(solver, task, reward=each, steps=steps, seed=seed), task, _EPISODES, seed=seed)

    true = scores(None)
    returns = {"reward": scores(reward).mean_return}
    # Where nothing ends, a constant teaches nothing, whatever its sign.
    ends = sample.table["terminated"].any() or true.episodes["terminated"].any()
    returns["constant"] = (
        max(scores(each).mean_return for each in constants(reward)) if ends else true.random_return
    )
    control = untrained(reward, np.random.default_rng([seed, *b"controls"]), sample.transitions())
    return _scored(
        **returns, untrained=scores(control).mean_return, true=true.mean_return, random=true.random_return
    )


def _scored(**returns: float) -> pd.DataFrame:
    table = pd.Series(returns, name="return").rename_axis("policy for").to_frame()
    best, span = returns["true"], returns["true"] - returns["random"]
    score = (table["return"] - returns["random"]) / span if span > 1e-9 * abs(best) else np.nan
    return table.assign(score=score, regret=best - table["return"])
