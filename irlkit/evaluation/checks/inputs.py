"""Which inputs a reward depends on: how much it changes when each is shuffled among the steps."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from gymnasium.spaces import Space

from irlkit.data.batch import Batch
from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, leaves, scalar_count
from irlkit.data.transitions import Transitions
from irlkit.evaluation.checks import CheckResults
from irlkit.evaluation.context import EvalContext
from irlkit.models.features import dense
from irlkit.models.reward import Reward, relabel
from irlkit.models.reward_forms import LinearForm
from irlkit.tabular.reward import TabularReward

_STEPS, _NUMBERS = 2000, 2**22
_MOST_NUMBERS_APART = 400


def check_inputs(context: EvalContext, results: CheckResults, steps: Transitions) -> None:
    """Share the reward's variation among its inputs: a tabular reward's features, or else the observation."""
    assert context.reward
    rng = context.rng("inputs")
    count = min(len(steps), _STEPS, max(32, _NUMBERS // scalar_count(steps.demos.observation_space)))
    if isinstance(context.reward, TabularReward) and context.reward.index.grid is None:
        if not (context.features and context.choices):
            return
        rows = rng.integers(len(context.choices.state), size=_STEPS)
        changes = _by_feature(
            context.reward,
            context.features.of_pairs(context.choices.state[rows], context.choices.action[rows]),
            rng,
        )
    else:
        schema = context.demos.schema if context.demos else steps.demos.schema
        changes = _by_input(
            context.reward, steps[np.sort(rng.choice(len(steps), count, replace=False))].batch(), schema, rng
        )
    if changes.sum() > 0:
        shares = (changes / changes.sum()).sort_values(ascending=False, kind="stable")
        results.tables["inputs"] = shares.rename("share").rename_axis("input").to_frame()


def _by_feature(reward: TabularReward, rows: np.ndarray, rng: np.random.Generator) -> pd.Series:
    form = reward.form
    if isinstance(form, LinearForm):
        variance = dense((rows * rows).mean(0)).ravel() - dense(rows.mean(0)).ravel() ** 2
        return pd.Series(form.weights**2 * variance.clip(0).round(14), form.names)
    rows = dense(rows)
    rewards = form(rows)
    return pd.Series(
        [
            np.mean((form(_shuffled(rows, k, rng.permutation(len(rows)))) - rewards) ** 2)
            for k in range(rows.shape[1])
        ],
        form.names,
    )


def _by_input(reward: Reward, steps: Batch, schema: Schema, rng: np.random.Generator) -> pd.Series:
    rewards, order = relabel(steps, reward, 0), rng.permutation(len(steps))
    variants = {
        name: replace(steps, obs=mix(steps.obs), next_obs=mix(steps.next_obs))
        for name, mix in _shuffles(schema.observation_space, schema.observation_columns, order)
    }
    if "a" in reward.reads:
        shuffles = _shuffles(reward.action_space, schema.action_columns if schema.has_actions else [], order)
        variants |= {name: replace(steps, actions=mix(steps.actions)) for name, mix in shuffles}
    return pd.Series(
        {name: np.mean((relabel(each, reward, 0) - rewards) ** 2) for name, each in variants.items()}
    )


def _shuffles(
    space: Space, names: list[str], order: np.ndarray
) -> Iterator[tuple[str, Callable[[Leaves], Leaves]]]:
    """Yield a shuffle of each number of the space, or of each whole part that has very many numbers."""
    first = 0
    for path, leaf in leaves(space).items():
        size = scalar_count(leaf)
        apart = size <= _MOST_NUMBERS_APART and first + size <= len(names)
        for column in range(size) if apart else [slice(None)]:
            name = names[first + column] if isinstance(column, int) else path.strip("/") or "all"
            yield name, partial(_with_shuffled, path, column, order)
        first += size


def _with_shuffled(path: str, column: int | slice, order: np.ndarray, batch: Leaves) -> Leaves:
    return batch | {path: _shuffled(batch[path], column, order)}


def _shuffled(array: np.ndarray, column: int | slice, order: np.ndarray) -> np.ndarray:
    rows = array.reshape(len(array), -1).copy()
    rows[:, column] = rows[order, column]
    return rows.reshape(array.shape)
