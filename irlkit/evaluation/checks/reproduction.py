"""What the expert did, beside what the learner does; and where the demonstrations never went."""

import numpy as np
import pandas as pd
from gymnasium.spaces import Box

from irlkit.data.demos import Demos
from irlkit.data.spaces import leaves, scalar_count
from irlkit.data.transitions import Transitions
from irlkit.evaluation.checks import CheckResults
from irlkit.evaluation.context import EvalContext
from irlkit.models.features import dense
from irlkit.models.linear_reward import LinearReward
from irlkit.training.trajectory_distance import TrajectoryDistance

_MOST_COLUMNS = 1000
_OFTEN_OUTSIDE = 0.2


def observed_columns(steps: Transitions, names: list[str]) -> pd.DataFrame:
    """A column for each number of an observation, as stored."""
    return pd.DataFrame(
        np.hstack([each.reshape(len(steps), -1) for each in steps.obs.values()]), columns=names
    )


def check_trajectory_distance(
    context: EvalContext, results: CheckResults, horizon: int, played: dict[str, Demos]
) -> dict[str, float]:
    """`played` has the episodes of the run ("value"), and perhaps of "cloning" and "chance"."""
    assert context.demos
    steps = context.demos.transitions()
    trajectory_distance = TrajectoryDistance(steps[steps.time < horizon], horizon)
    distances = {name: trajectory_distance.distance(demos) for name, demos in played.items()}
    if "value" in distances:
        meaning = "By where episodes go, how long they last and where they end. Below 0.3 is much alike."
        results.add("distance from the demonstrations", meaning, **distances)
    return distances


def check_counts(
    context: EvalContext, results: CheckResults, shown: Demos, reproduced: Demos, horizons: np.ndarray
) -> None:
    sides = {"demonstrated": shown.transitions(), "reproduced": reproduced.transitions()}
    sides = {name: steps[steps.time < horizons[steps.episode]] for name, steps in sides.items()}
    if (counts := [_feature_sums(context, steps) for steps in sides.values()])[0] is not None:
        table = pd.DataFrame(dict(zip(sides, counts, strict=True))) / len(horizons)
        results.tables["feature counts"] = table.rename_axis("feature")
    if context.model and not context.is_routing and context.choices:
        index = context.model.index
        states = {name: index.states(steps.obs) for name, steps in sides.items()}
        visits = pd.DataFrame(
            {name: np.bincount(each, minlength=index.n_states) / len(each) for name, each in states.items()}
        )
        visits.index = pd.Index([index.state_label(each) for each in range(index.n_states)], name="state")
        results.tables["visits"] = visits[visits.any(axis=1)]
        meaning = "How far the policy's and the expert's shares of time in each state coincide."
        results.add("visit overlap", meaning, visits.min(axis=1).sum())


def _feature_sums(context: EvalContext, steps: Transitions) -> pd.Series | None:
    """Of the reward's features or, without any, of the observation's continuous numbers."""
    demos, has_actions = steps.demos, steps.demos.has_actions
    if context.features and context.model and (has_actions or not context.features.per_action):
        state = context.model.index.states(steps.obs)
        action = context.model.index.action_indices(state, steps.acts) if has_actions else state
        return pd.Series(
            dense(context.features.of_pairs(state, action).sum(0)).ravel(), context.features.names
        )
    if isinstance(context.reward, LinearReward):
        features = context.reward.features
        return pd.Series(features(steps.obs, steps.clipped_acts).sum(0), features.names)
    if context.demos is None or not (continuous := _continuous(demos)).any():
        return None
    return observed_columns(steps, context.demos.schema.observation_columns).loc[:, continuous].sum()


def _continuous(demos: Demos) -> np.ndarray:
    """A mask of the observation's numbers; none of a picture's."""
    space = demos.observation_space
    if scalar_count(space) > _MOST_COLUMNS:
        return np.zeros(0, bool)
    return np.concatenate([[isinstance(leaf, Box)] * scalar_count(leaf) for leaf in leaves(space).values()])


def reached_states(context: EvalContext) -> np.ndarray:
    """A mask over the model's states that can be observed."""
    assert context.model
    assert context.choices
    reached = np.zeros(context.model.mdp.n_states, bool)
    reached[context.choices.state] = reached[context.choices.next_state] = True
    return reached[: context.model.index.n_states]


def check_coverage(context: EvalContext, results: CheckResults, reproduced: Demos | None) -> None:
    assert context.demos
    if context.model and context.choices:
        index, reached = context.model.index, reached_states(context)
        missed = np.flatnonzero(~reached)
        table = pd.DataFrame({"state": [index.state_label(each) for each in missed.tolist()]})
        if index.grid:
            table = pd.DataFrame(index.grid.centres[missed], columns=context.demos.schema.observation_columns)
        results.tables["unreached"] = table
        results.add(
            "states reached", "The share of the model's states that the demonstrations visit.", reached.mean()
        )
        if len(missed):
            results.findings.append(
                f"The data never reached {len(missed):,} of the {len(reached):,} states. The reward there is a guess."
            )
    elif (continuous := _continuous(context.demos)).any():
        names = context.demos.schema.observation_columns
        shown = observed_columns(context.demos.transitions(), names).loc[:, continuous]
        table = pd.DataFrame({"lowest shown": shown.min(), "highest shown": shown.max()}).rename_axis("input")
        if reproduced:
            ours, margin = (
                observed_columns(reproduced.transitions(), names).loc[:, continuous],
                (shown.max() - shown.min()) / 20,
            )
            outside = (ours < shown.min() - margin) | (ours > shown.max() + margin)
            table["policy's time outside"] = outside.mean()
            if (share := outside.any(axis=1).mean()) > _OFTEN_OUTSIDE:
                results.findings.append(
                    f"The policy spends {share:.0%} of its time outside the range that was demonstrated."
                )
        results.tables["unreached"] = table
