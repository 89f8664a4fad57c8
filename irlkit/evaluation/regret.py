"""Regret: what is lost, by the true reward, in acting on a recovered one."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from irlkit.api.train import train
from irlkit.envs.mdp import TabularMDP
from irlkit.envs.task import EnvLike, Task, choose_task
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
from irlkit.evaluation.returns import Evaluation, evaluate
from irlkit.evaluation.rollouts import SimulatorRollouts
from irlkit.models.reward import Reward
from irlkit.runs.run import Run
from irlkit.tabular.discretise import can_discretise, discretise
from irlkit.tabular.fitted_model import FittedModel
from irlkit.tabular.index import TabularIndex
from irlkit.tabular.planning import policy_iteration, policy_values
from irlkit.tabular.reward import TabularReward, reward_table

RETRAINING_STEPS = 150_000
UNTRAINED_PLANS = 5
_MAX_CONSTANT_ACTIONS, _EPISODES = 8, 30
_LEAST_SPAN = 0.01


@dataclass(frozen=True, eq=False)
class PolicyScorer:
    """Scores policies in a model by their discounted return under one reward."""

    mdp: TabularMDP
    rewards: np.ndarray
    discount: float
    starts: np.ndarray | None = None
    """Weights on the states; by default the model's initial distribution."""

    def value(self, policy: np.ndarray) -> float:
        starts = self.mdp.initial if self.starts is None else self.starts
        values = policy_values(self.mdp, policy, self.rewards, self.discount)
        return float(np.average(values, weights=~self.mdp.is_terminal if starts is None else starts))

    def value_of_plan(self, rewards: np.ndarray) -> float:
        """Plan for other rewards. Ties are shared out, so that nothing is earned by the order of the actions."""
        return self.value(policy_iteration(self.mdp, rewards, self.discount).policy)

    @cached_property
    def optimal(self) -> float:
        return self.value_of_plan(self.rewards)

    @cached_property
    def random(self) -> float:
        return self.value(self.mdp.uniform_policy)

    @cached_property
    def trivial(self) -> float:
        """The value of the random policy or of the best constant action, whichever is higher."""
        actions = range(min(self.mdp.n_actions, _MAX_CONSTANT_ACTIONS))
        return max(self.random, *(self.value(constant_policy(self.mdp, action)) for action in actions))

    def score(self, value: float) -> float:
        """Return 0 for the best trivial policy and 1 for the optimal one, or NaN if they are alike."""
        span = self.optimal - self.trivial
        is_wide = span > max(_LEAST_SPAN * (self.optimal - self.random), 1e-9 * abs(self.optimal))
        return (value - self.trivial) / span if is_wide else np.nan


def constant_policy(mdp: TabularMDP, action: int) -> np.ndarray:
    """Return the policy that takes one action wherever it can, and a random one elsewhere."""
    return np.where(mdp.available[:, [action]], np.arange(mdp.n_actions) == action, mdp.uniform_policy)


def regret(
    reward: RewardLike,
    env: EnvLike | None = None,
    *,
    solver: str | None = None,
    steps: int | None = None,
    discount: float | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Plan or train on a reward and on its controls, and score each policy by the environment's own reward.

    Returns a row for each of "reward", "constant", "untrained", "true", "random" and "trivial", which is the best
    policy that needs no skill. `score` is 0 for the random policy and 1 for that of the true reward, and `regret`
    is the return that is lost against the latter.

    Args:
        reward: In any form that `reward_distance` takes but (S, A, S) and "true".
        env: By default a run's own. Give a changed one to see whether the reward carries over.
        solver: The RL solver. By default exact planning if the environment has a transition table, and otherwise ppo.
        steps: For each training; by default 150,000.
        discount: For planning; by default that of the run or of the environment.
        seed: Decides the untrained reward, and the training.
    """
    source = loaded(reward)
    run = source if isinstance(source, Run) else None
    task = choose_task(env, run.schema if run else None)
    if task is None:
        raise IrlkitError("Regret is scored by an environment's reward. Name one with `env`.")
    table = None if solver else _table_for(task, run.reward if run else None, seed)
    with task.make() as simulator:
        model = table.model if table else None
        candidate = as_reward(source, simulator.observation_space, simulator.action_space, model)
    if table is None:
        returns = _trained_returns(candidate, task, solver or "ppo", steps or RETRAINING_STEPS, seed)
    else:
        discount = default_discount([source], task) if discount is None else discount
        scorer = PolicyScorer(table.model.mdp, table.rewards, discount)
        returns = planned_returns(candidate, table.model, scorer, seed, UNTRAINED_PLANS)
    result = pd.Series(returns, name="return").rename_axis("policy for").to_frame()
    best, span = returns["true"], returns["true"] - returns["random"]
    score = (result["return"] - returns["random"]) / span if span > 1e-9 * abs(best) else np.nan
    return result.assign(score=score, regret=best - result["return"])


def _table_for(task: Task, reward: Reward | None, seed: int) -> EnvTable | None:
    """Return the environment's own table or, for a reward on a grid, the simulator's on that grid."""
    grid = reward.index.grid if isinstance(reward, TabularReward) else None
    if grid is None:
        return env_table(task)
    with task.make() as env:
        if not can_discretise(env) or len(set(grid.bins)) > 1:
            return None
        mdp, rewards = discretise(env, grid.bins[0], seed=seed)
        assert mdp.grid
        if not np.allclose([mdp.grid.low, mdp.grid.high], [grid.low, grid.high]):
            return None
        starts = mdp.grid.cell_of(np.array([np.array(env.reset(seed=each)[0]) for each in range(200)]))
        mdp.initial = np.bincount(starts, minlength=mdp.n_states) / len(starts)
    return EnvTable(FittedModel(mdp, TabularIndex.of(mdp, env.observation_space)), rewards)


def planned_returns(
    reward: Reward, model: FittedModel, scorer: PolicyScorer, seed: int, n_untrained: int
) -> dict[str, float]:
    rng = np.random.default_rng([seed, *b"controls"])

    def value(each: Reward) -> float:
        return scorer.value_of_plan(reward_table(each, model.mdp, model.index, scorer.discount))

    return {
        "reward": value(reward),
        "constant": max(map(value, constants(reward))),
        "untrained": float(np.median([value(untrained(reward, rng)) for _ in range(n_untrained)])),
        "true": scorer.optimal,
        "random": scorer.random,
        "trivial": scorer.trivial,
    }


def _trained_returns(reward: Reward, task: Task, solver: str, steps: int, seed: int) -> dict[str, float]:
    sample = SimulatorRollouts(task, None, seed).play(None)

    def trained(each: Reward | None) -> Evaluation:
        return evaluate(train(solver, task, reward=each, steps=steps, seed=seed), task, _EPISODES, seed=seed)

    true = trained(None)
    # Where nothing ends, a constant teaches nothing, whatever its sign.
    ends = sample.table["terminated"].any() or true.episodes["terminated"].any()
    control = untrained(reward, np.random.default_rng([seed, *b"controls"]), sample.transitions())
    return {
        "reward": trained(reward).mean_return,
        "constant": max(trained(each).mean_return for each in constants(reward))
        if ends
        else true.random_return,
        "untrained": trained(control).mean_return,
        "true": true.mean_return,
        "random": true.random_return,
        "trivial": true.trivial_return,
    }
