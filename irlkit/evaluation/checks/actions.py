"""How well a policy predicts held-out actions, beside a clone and beside chance."""

from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box, Discrete

from irlkit.algorithms import ALGORITHMS
from irlkit.api.fit import check_fit, fit
from irlkit.data.editing import stretches
from irlkit.data.spaces import Leaves, clipped, leaves, take
from irlkit.data.transitions import Transitions
from irlkit.errors import IrlkitError
from irlkit.evaluation.checks import CheckResults
from irlkit.evaluation.context import EvalContext, without_task
from irlkit.models.encoder import has_images
from irlkit.models.policy import Policy

_UPDATES, _IMAGE_UPDATES = 2000, 500
_MOST_EPISODES, _LONGEST = 200, 5000


@dataclass(frozen=True, eq=False)
class Prediction:
    clone: Policy
    skill: float
    """The share of chance's errors that the run's policy avoids; without a run, the clone."""
    clone_skill: float
    is_held_out: bool


def can_clone(context: EvalContext) -> bool:
    if context.demos is None or context.demos.steps < 10:
        return False
    try:
        check_fit("bc", without_task(context.demos), None, {})
    except IrlkitError:
        return False
    return True


def is_clone(context: EvalContext) -> bool:
    """Whether the run was fitted with the options of cloning, so that a clone with them can stand in for it."""
    return bool(context.config) and context.config.keys() <= ALGORITHMS["bc"].options.model_fields.keys()


def clone_of(steps: Transitions, context: EvalContext, updates: int = _UPDATES) -> Policy:
    """A short fit. That of a run of bc has the run's own options."""
    own = context.config if is_clone(context) else {}
    ceiling = _IMAGE_UPDATES if has_images(steps.demos.observation_space) else updates
    settings = {
        "max_updates": min(ceiling, own.get("max_updates", ceiling)),
        "seed": context.seed,
        "device": "auto",
    }
    demos = steps.demos[np.unique(steps.episode)]
    if len(demos) == 1:
        demos = stretches(demos, np.isin(np.arange(demos.steps), steps.time))
    return fit("bc", without_task(demos), **own | settings).policy


def action_probabilities(policy: Policy, steps: Transitions, trained_on: int) -> np.ndarray | None:
    """(steps, actions), for one discrete action. None is rarer than its training could have shown."""
    space, obs = steps.demos.action_space, steps.obs
    if not isinstance(space, Discrete):
        return None
    columns = [policy.log_prob(obs, {"": np.full(len(steps), space.start + a)}) for a in range(space.n)]
    if columns[0] is None:
        return None
    slip = 1 / (trained_on + 2)
    return (1 - slip) * np.exp(np.array(columns).T) + slip / space.n


def _likelihoods(policies: list[Policy], training: Transitions, held_out: Transitions) -> list[float] | None:
    """Of a held-out choice, by chance and then by each policy. None unless they all give it a probability."""
    space = training.demos.action_space
    probabilities = [
        each
        for policy in policies
        if (each := action_probabilities(policy, held_out, len(training))) is not None
    ]
    if not isinstance(space, Discrete) or len(probabilities) < len(policies):
        return None
    counts = np.bincount(training.expert_acts[""] - space.start, minlength=int(space.n)) + 0.5
    taken = np.arange(len(held_out)), held_out.expert_acts[""] - space.start
    probabilities.insert(0, np.tile(counts / counts.sum(), (len(held_out), 1)))
    return [float(np.log(each[taken]).mean()) for each in probabilities]


def check_actions(context: EvalContext, results: CheckResults) -> Prediction:
    assert context.demos
    steps = context.demos.transitions()
    if is_held_out := 0 < context.n_fitted < len(context.demos):
        training, held_out = steps[steps.episode < context.n_fitted], steps[steps.episode >= context.n_fitted]
    else:
        training, held_out = steps.split(0.25, context.rng("split"))
    held_out = held_out[np.isin(held_out.episode, np.unique(held_out.episode)[:_MOST_EPISODES])]
    held_out = held_out[held_out.time - held_out.time.min() < _LONGEST]
    clone = clone_of(training, context)
    stands_in = context.policy is None or (is_clone(context) and context.n_fitted > 0 and not is_held_out)
    is_held_out |= stands_in or not context.n_fitted

    space, wanted = steps.demos.action_space, clipped(steps.demos.action_space, held_out.expert_acts)
    usual = _usual_action(training)
    is_discrete = not any(isinstance(leaf, Box) for leaf in leaves(space).values())

    def error(actions: Leaves) -> float:
        if is_discrete:
            return float(np.mean(np.any([_rows(actions[path] != wanted[path]).any(1) for path in wanted], 0)))
        shares = [
            _relative_error(leaf, actions[path], wanted[path], usual[path])
            for path, leaf in leaves(space).items()
        ]
        return float(np.mean(shares))

    policy = clone if stands_in or context.policy is None else context.policy
    chance, cloning = error(usual), error(_actions_along(clone, held_out))
    ours = cloning if policy is clone else error(_actions_along(policy, held_out))
    skill, clone_skill = (1 - each / chance if chance else float(each == 0) for each in (ours, cloning))
    which = "held-out episodes" if is_held_out else "episodes that it was fitted to, and the clone not"
    which += "." + " It is fitted again, briefly, without them." * stands_in

    def add(check: str, meaning: str, by_chance: float, by_policy: float, by_clone: float) -> None:
        if context.policy:
            results.add(check, meaning, by_policy, cloning=None if stands_in else by_clone, chance=by_chance)

    what = "actions" if is_discrete else "the actions' variance"
    add(
        "action agreement",
        f"The share of {what} that it predicts, on {which}",
        1 - chance,
        1 - ours,
        1 - cloning,
    )
    if likelihoods := _likelihoods([policy, clone], training, held_out):
        add("log-likelihood", f"Of each choice in {which}", *likelihoods)
        # Where one action dominates, only its probability shows any skill. The root makes the two scales alike.
        explained = (1 - np.array(likelihoods[1:]) / (likelihoods[0] or -1)).clip(0) ** 0.5
        skill, clone_skill = np.maximum([skill, clone_skill], explained)
    return Prediction(clone, skill, clone_skill, is_held_out)


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1)


def _usual_action(steps: Transitions) -> Leaves:
    """One row: the mean of what is continuous, and the commonest of what is not."""
    usual, space = {}, steps.demos.action_space
    for (path, leaf), values in zip(
        leaves(space).items(), clipped(space, steps.expert_acts).values(), strict=True
    ):
        if isinstance(leaf, Box):
            usual[path] = values.mean(0, keepdims=True)
        else:
            distinct, counts = np.unique(values, axis=0, return_counts=True)
            usual[path] = distinct[[counts.argmax()]]
    return usual


def _relative_error(leaf: object, given: np.ndarray, wanted: np.ndarray, usual: np.ndarray) -> float:
    ours, chance = (
        _rows((each - wanted.astype(float)) ** 2 if isinstance(leaf, Box) else each != wanted).mean(0)
        for each in (given, usual)
    )
    return float(np.mean(ours[chance > 0] / chance[chance > 0])) if chance.any() else 0.0


def _actions_along(policy: Policy, steps: Transitions) -> Leaves:
    """The policy is shown each episode in order, since it may have a memory."""
    _, first, counts = np.unique(steps.episode, return_index=True, return_counts=True)
    state, chosen = None, []
    for time in range(counts.max()):
        obs = steps[first + np.minimum(time, counts - 1)].obs
        actions, state = policy.act(obs, state, np.full(len(first), time == 0), True)
        chosen.append(actions)
    by_episode = {path: np.stack([each[path] for each in chosen], 1) for path in chosen[0]}
    return take(by_episode, np.arange(counts.max()) < counts[:, None])
