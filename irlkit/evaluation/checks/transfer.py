"""Does planning on a reward still do the task in a changed world: from other starts, and under other dynamics?"""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from irlkit.envs.mdp import TabularMDP, averaging_over_actions
from irlkit.evaluation.candidates import RewardLike, as_reward
from irlkit.evaluation.checks import Answer, CheckResults, result_of
from irlkit.evaluation.checks.planning import PLANS_WELL
from irlkit.evaluation.context import EvalContext
from irlkit.evaluation.regret import PolicyScorer
from irlkit.models.reward import Reward
from irlkit.tabular.fitted_model import FittedModel
from irlkit.tabular.reward import Edges, reward_table

FAILS = 0.5
_SLIP = 0.1
"""The probability that a random action is carried out in place of the chosen one."""
_ODDS_DRAWS, _ODDS_SPREAD = 5, 1.5
"""The probability of each outcome is multiplied by a log-normal factor with this standard deviation."""


@dataclass(frozen=True, eq=False)
class World:
    name: str
    mdp: TabularMDP
    starts: np.ndarray
    slip: float = 0.0

    def table(self, reward: Reward, model: FittedModel, discount: float) -> np.ndarray:
        """Return the reward as the planners take it. After a slip, it is that of the action that was carried out."""
        table = reward_table(reward, model.mdp if self.slip else self.mdp, model.index, discount)
        if table.ndim == 1:
            return table
        mean = (model.mdp.uniform_policy * table).sum(1, keepdims=True)
        return (1 - self.slip) * table + self.slip * mean


def check_transfer(
    context: EvalContext,
    results: CheckResults,
    model: FittedModel,
    aim: RewardLike,
    starts: np.ndarray,
    is_true: bool,
) -> Answer:
    """Score the plan in each changed world by `aim`: the true reward, or a reward for ending where the expert does."""
    assert context.reward
    index, discount = model.index, context.discount
    rewards = [context.reward, as_reward(aim, index.observation_space, index.action_space, model)]

    def score(world: World) -> float:
        own, true = (world.table(each, model, discount) for each in rewards)
        scorer = PolicyScorer(world.mdp, true, discount, world.starts)
        return scorer.score(scorer.value_of_plan(own))

    scores: dict[str, list[float]] = {}
    for world in _changed_worlds(model, rewards, starts, discount, context.rng("worlds")):
        if np.isfinite(value := score(world)):
            scores.setdefault(world.name, []).append(value)
    if not scores:
        return Answer.unchecked("A trivial policy is as good as any in the changed worlds that were tried.")
    # Arriving is only a part of what the expert wants, so what counts is how much of it is kept.
    home = 1.0 if is_true else max(score(World("", model.mdp, starts)), FAILS)
    means = {name: float(np.mean(np.clip(values, 0, home))) / home for name, values in scores.items()}
    by = "by the true reward" if is_true else "by arrival where the expert ends up"
    for name, mean in means.items():
        results.add(
            f"score {name}",
            f"Of planning on it, {by}: 0 is a trivial policy, and 1 the best.",
            mean,
            trivial=0,
        )
    figures = ", ".join(f"{mean:.2f} {name}" for name, mean in means.items())
    return Answer(
        result_of(min(means.values()), PLANS_WELL, FAILS),
        f"Planning on it scores, {by}, {figures}.",
        is_proxy=not is_true,
    )


def _changed_worlds(
    model: FittedModel, rewards: list[Reward], starts: np.ndarray, discount: float, rng: np.random.Generator
) -> Iterator[World]:
    mdp = model.mdp
    reachable = np.isfinite(
        dijkstra(mdp.under(mdp.uniform_policy), indices=np.flatnonzero(starts), min_only=True)
    )
    if (anywhere := reachable & ~mdp.is_terminal & ~mdp.is_absorbing).any():
        yield World("from any start", mdp, anywhere)

    at_random = (averaging_over_actions(mdp.uniform_policy) @ mdp.transitions)[
        np.repeat(np.arange(mdp.n_states), mdp.n_actions)
    ]
    slipping = (1 - _SLIP) * mdp.transitions + _SLIP * at_random
    yield World("when actions slip", _with_transitions(mdp, slipping), starts, _SLIP)

    # A reward for an action may be a mean over its outcomes, which other odds would make wrong.
    is_random = np.diff(mdp.transitions.indptr).max() > 1
    if is_random and all(_ignores_actions(each, model, discount) for each in rewards):
        for _ in range(_ODDS_DRAWS):
            odds = mdp.transitions.copy()
            odds.data *= rng.lognormal(0, _ODDS_SPREAD, odds.nnz)
            yield World("with perturbed transition probabilities", _with_transitions(mdp, odds), starts)


def _with_transitions(mdp: TabularMDP, odds: sparse.csr_array) -> TabularMDP:
    """Return the model with other dynamics, given in proportion to their probabilities."""
    totals = odds.sum(1)
    changed = copy(mdp)
    changed.transitions = sparse.csr_array(
        sparse.diags_array(mdp.available.ravel() / np.where(totals > 0, totals, 1)) @ odds
    )
    return changed


def _ignores_actions(reward: Reward, model: FittedModel, discount: float) -> bool:
    """Whether every move from one state to another earns the same, whichever action made it."""
    edges = Edges.of(model.mdp)
    values = edges.rewards(reward, model.index, discount)
    _, first, move = np.unique(
        edges.state * edges.shape[0] + edges.next_state, return_index=True, return_inverse=True
    )
    return bool(np.allclose(values, values[first][move], 1e-9, 1e-12 * np.abs(values).max()))
