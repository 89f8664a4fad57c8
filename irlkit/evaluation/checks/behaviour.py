"""Does a policy behave like the expert? Also what each of them collects, and where the demonstrations never went."""

import numpy as np
import pandas as pd
from gymnasium.spaces import Box

from irlkit.data.demos import Demos
from irlkit.data.spaces import leaves, scalar_count
from irlkit.data.transitions import Transitions
from irlkit.evaluation.baselines import trivial_policies
from irlkit.evaluation.checks import Answer, CheckResults, result_of
from irlkit.evaluation.context import EvalContext
from irlkit.evaluation.rollouts import SimulatorRollouts
from irlkit.models.features import dense
from irlkit.models.linear_reward import LinearReward
from irlkit.models.policy import Policy
from irlkit.training.trajectory_distance import TrajectoryDistance

ALIKE = 0.75
_MAX_COLUMNS, _MAX_RANK_ENTRIES = 1000, 2**22
_OFTEN_OUTSIDE = 0.2


def check_likeness(context: EvalContext, results: CheckResults, policy: Policy) -> Answer:
    """Play from new starts, since a policy may have memorised the demonstrated ones."""
    assert context.task
    assert context.demos
    demos = context.demos
    rollouts = SimulatorRollouts(context.task, demos, context.seed, same_starts=False)
    horizon = int(rollouts.horizons.max())

    def measure(reference: Demos) -> TrajectoryDistance:
        steps = reference.transitions()
        return TrajectoryDistance(steps[steps.time < horizon], horizon)

    played, from_expert = rollouts.play(policy), measure(demos)
    brief = SimulatorRollouts(context.task, demos, context.seed, 1500, same_starts=False)
    policies = trivial_policies((demos if demos.has_actions else played).transitions())
    trivial = {
        name: from_expert.distance(brief.play(each)) for name, each in ({"random": None} | policies).items()
    }
    distance, best = from_expert.distance(played), min(trivial, key=trivial.__getitem__)
    # Two samples of one behaviour differ too, by about this much.
    noise = 0.1
    if len(demos) >= 4:
        halves = [demos[context.rng(f"half {each}").permutation(len(demos))] for each in range(3)]
        noise = float(np.mean([measure(each[::2]).distance(each[1::2]) for each in halves]))
        noise *= np.sqrt((1 + len(demos) / len(played)) / 4)
    meaning = f"By where episodes go, how long they last and where they end. The expert's own differ by {noise:.2f}."
    results.add(
        "distance from the demonstrations", meaning, distance, trivial=trivial[best], chance=trivial["random"]
    )
    evidence = (
        f"Its episodes lie {distance:.2f} from the demonstrations, and those of the nearest trivial policy ({best}) "
        f"{trivial[best]:.2f}. The expert's own differ by about {noise:.2f}."
    )
    if trivial[best] <= 1.5 * noise:
        return Answer.unchecked(
            f"These episodes are too few or too varied to tell policies apart. {evidence}"
        )
    return Answer(
        result_of((trivial[best] - distance) / (trivial[best] - noise), ALIKE), evidence, is_proxy=True
    )


def observed_columns(steps: Transitions, names: list[str]) -> pd.DataFrame:
    """Return a column for each number of an observation, as it is stored."""
    return pd.DataFrame(
        np.hstack([each.reshape(len(steps), -1) for each in steps.obs.values()]), columns=names
    )


def check_counts(
    context: EvalContext, results: CheckResults, demos: Demos, played: Demos, horizons: np.ndarray
) -> None:
    """Tabulate the features and the visits of the expert's episodes and the policy's, over the same horizons."""
    sides = {"demonstrated": demos.transitions(), "reproduced": played.transitions()}
    sides = {name: steps[steps.time < horizons[steps.episode]] for name, steps in sides.items()}
    sums = {name: _feature_sums(context, steps) for name, steps in sides.items()}
    if sums["demonstrated"] is not None:
        results.tables["feature counts"] = pd.DataFrame(sums).rename_axis("feature") / len(horizons)
    if context.model and not context.is_routing and context.choices:
        index = context.model.index
        counts = {
            name: np.bincount(index.states(steps.obs), minlength=index.n_states)
            for name, steps in sides.items()
        }
        visits = pd.DataFrame(counts, pd.Index(map(index.state_label, range(index.n_states)), name="state"))
        results.tables["visits"] = (visits / visits.sum())[visits.any(axis=1)]


def _feature_sums(context: EvalContext, steps: Transitions) -> pd.Series | None:
    """Sum the reward's features or, without any, the observation's continuous numbers."""
    features, has_actions = context.features, steps.demos.has_actions
    if features and context.model and (has_actions or not features.per_action):
        state = context.model.index.states(steps.obs)
        action = context.model.index.action_indices(state, steps.acts) if has_actions else state
        return pd.Series(dense(features.of_pairs(state, action).sum(0)).ravel(), features.names)
    if isinstance(context.reward, LinearReward):
        return pd.Series(
            context.reward.features(steps.obs, steps.clipped_acts).sum(0), context.reward.features.names
        )
    if context.demos is None or not (continuous := _continuous(steps.demos)).any():
        return None
    return observed_columns(steps, context.demos.schema.observation_columns).loc[:, continuous].sum()


def _continuous(demos: Demos) -> np.ndarray:
    """Return a mask of the observation's continuous numbers. An image has none."""
    space = demos.observation_space
    if scalar_count(space) > _MAX_COLUMNS:
        return np.zeros(0, bool)
    return np.concatenate([[isinstance(leaf, Box)] * scalar_count(leaf) for leaf in leaves(space).values()])


def reached_states(context: EvalContext) -> np.ndarray:
    """Return a mask of the model's observable states that the demonstrations visit."""
    assert context.model
    assert context.choices
    reached = np.zeros(context.model.mdp.n_states, bool)
    reached[context.choices.state] = reached[context.choices.next_state] = True
    return reached[: context.model.index.n_states]


def extends_everywhere(context: EvalContext) -> bool:
    """Whether the reward is linear, and every state's features are a combination of those of visited states."""
    features = context.features
    if not features or context.config.get("hidden") or np.prod(features.matrix.shape) > _MAX_RANK_ENTRIES:
        return False
    visited = features.scaled().of_states(np.flatnonzero(reached_states(context))).reshape(-1, len(features))
    return np.linalg.matrix_rank(visited) == np.linalg.matrix_rank(dense(features.scaled().matrix))


def check_coverage(context: EvalContext, results: CheckResults, played: Demos | None) -> None:
    assert context.demos
    names = context.demos.schema.observation_columns
    if context.model and context.choices:
        index, reached = context.model.index, reached_states(context)
        missed = np.flatnonzero(~reached)
        labels = pd.DataFrame({"state": [index.state_label(each) for each in missed.tolist()]})
        results.tables["unreached"] = (
            pd.DataFrame(index.grid.centres[missed], columns=names) if index.grid else labels
        )
        results.add(
            "states reached", "The share of the model's states that the demonstrations visit.", reached.mean()
        )
        if len(missed) and context.n_fitted and not extends_everywhere(context):
            results.findings.append(
                f"The data never reached {len(missed):,} of the {len(reached):,} states. The reward there is a guess."
            )
    elif (continuous := _continuous(context.demos)).any():
        expert = observed_columns(context.demos.transitions(), names).loc[:, continuous]
        low, high = expert.min(), expert.max()
        table = pd.DataFrame({"lowest shown": low, "highest shown": high}).rename_axis("input")
        if played:
            values = observed_columns(played.transitions(), names).loc[:, continuous]
            margin = (high - low) / 20
            outside = (values < low - margin) | (values > high + margin)
            table["policy's time outside"] = outside.mean()
            if (share := outside.any(axis=1).mean()) > _OFTEN_OUTSIDE:
                results.findings.append(
                    f"The policy spends {share:.0%} of its time outside the range that was demonstrated."
                )
        results.tables["unreached"] = table
