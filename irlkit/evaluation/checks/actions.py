"""Does a policy predict held-out actions better than trivial guesses do?"""

import warnings

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from irlkit.api.fit import check_fit, fit
from irlkit.data.demos import Demos
from irlkit.data.editing import stretches
from irlkit.data.spaces import Leaves, clipped, leaves, take
from irlkit.data.transitions import Transitions
from irlkit.errors import IrlkitError, IrlkitWarning
from irlkit.evaluation.baselines import trivial_policies
from irlkit.evaluation.checks import Answer, CheckResults, result_of
from irlkit.evaluation.checks.stability import can_refit, refit
from irlkit.evaluation.context import EvalContext, without_task
from irlkit.evaluation.rollouts import n_envs_for
from irlkit.models.encoder import has_images
from irlkit.models.policy import ConstantPolicy, Policy, usual_action

REPEAT = "repeating the last action"
PREDICTS_WELL = 0.6
_ADDS_NOTHING = 0.1
_CLONE_UPDATES, _STAND_IN_UPDATES, _IMAGE_UPDATES = 600, 2000, 500
_MAX_EPISODES, _MAX_LENGTH = 200, 5000


def clone_of(steps: Transitions, seed: int) -> Policy | None:
    """Clone the steps briefly, as a baseline that owes nothing to a reward. None if they cannot be cloned."""
    demos = without_task(_episodes_of(steps))
    try:
        check_fit("bc", demos, None, {})
    except IrlkitError:
        return None
    if demos.steps < 10:
        return None
    with warnings.catch_warnings(action="ignore", category=IrlkitWarning):  # It is cut short on purpose.
        return fit("bc", demos, max_updates=_CLONE_UPDATES, holdout=0.1, seed=seed).policy


def _episodes_of(steps: Transitions) -> Demos:
    demos = steps.demos[np.unique(steps.episode)]
    return stretches(demos, np.isin(np.arange(demos.steps), steps.time)) if len(demos) == 1 else demos


def log_probabilities(policy: Policy, steps: Transitions) -> np.ndarray | None:
    """Return the (steps, actions) log-probabilities of one discrete action, if the policy gives any."""
    space, obs = steps.demos.action_space, steps.masked_obs
    if not isinstance(space, Discrete):
        return None
    columns = [policy.log_prob(obs, {"": np.full(len(steps), space.start + a)}) for a in range(space.n)]
    return None if columns[0] is None else np.array(columns).T


def action_probabilities(policy: Policy, steps: Transitions, n_training: int) -> np.ndarray | None:
    """Return those probabilities, with none rarer than the training steps could have shown."""
    if (log_probs := log_probabilities(policy, steps)) is None:
        return None
    floor = 1 / (n_training + 2)
    return (1 - floor) * np.exp(log_probs) + floor / log_probs.shape[1]


def check_actions(context: EvalContext, results: CheckResults) -> Answer:
    assert context.demos
    assert context.policy
    steps, policy = context.demos.transitions(), context.policy
    training = test = steps
    which, is_held_out = "held-out episodes.", context.n_fitted < len(context.demos)
    if is_held_out and context.n_fitted:
        training, test = steps[steps.episode < context.n_fitted], steps[steps.episode >= context.n_fitted]
    elif not is_held_out and can_refit(context) and "max_updates" in context.config and len(steps) >= 10:
        training, test = steps.split(0.25, context.rng("split"))
        ceiling = _IMAGE_UPDATES if has_images(policy.observation_space) else _STAND_IN_UPDATES
        updates = min(ceiling, context.config["max_updates"] or ceiling)
        policy = refit(context, _episodes_of(training), max_updates=updates).require_policy()
        which, is_held_out = "held-out episodes. It is fitted again, briefly, without them.", True
    elif not is_held_out:
        which = "the episodes that it was fitted to."
    test = test[np.isin(test.episode, np.unique(test.episode)[:_MAX_EPISODES])]
    test = test[test.time - test.time.min() < _MAX_LENGTH]

    space = steps.demos.action_space
    targets, usual = clipped(space, test.expert_acts), usual_action(training)
    predicted, mean = _actions_along(policy, test), _actions_along(ConstantPolicy(training, usual), test)
    guesses = {name: _actions_along(each, test) for name, each in trivial_policies(test).items()}
    previous = np.where(np.diff(test.episode, prepend=-1) == 0, np.arange(len(test)) - 1, -1)
    guesses[REPEAT] = {path: np.concatenate([each, usual[path]])[previous] for path, each in targets.items()}

    error, chance = (_error(space, each, targets, mean) for each in (predicted, mean))
    errors = {name: _error(space, each, targets, mean) for name, each in guesses.items()}
    best = min(errors, key=errors.__getitem__)
    is_continuous = any(isinstance(leaf, Box) for leaf in leaves(space).values())
    what = "the actions' variance" if is_continuous else "the actions"
    meaning = f"The share of {what} that it predicts, on {which} The best trivial guess is {best}."
    results.add("action agreement", meaning, 1 - error, trivial=1 - errors[best], chance=1 - chance)
    evidence = (
        f"It predicts {1 - error:.1%} of {what}, and the best trivial guess ({best}) {1 - errors[best]:.1%}."
    )

    # A policy is not shown the last action, so losing to that guess is no failure. It does rule out a yes.
    fair = {name: each for name, each in guesses.items() if name != REPEAT}
    floor = min(chance, *(errors[name] for name in fair))
    skill = 1 - error / floor if floor else 0.0
    adds = skill
    if is_continuous:
        adds = _added_share(space, predicted, list(fair.values()), targets)
        meaning = "The share that it explains of the variance left by constant actions and by holding still."
        results.add("gain over trivial guesses", meaning, adds, trivial=0)
        evidence += f" It explains {adds:.0%} of the variance left by constant actions and holding still."
    elif (likelihoods := _log_likelihoods(policy, training, test)) is not None:
        results.add("log-likelihood", f"Of each choice, on {which}", likelihoods[0], chance=likelihoods[1])
        # Where one action dominates, only its probability shows any skill. The root makes the two scales alike.
        adds = max(adds, max(1 - likelihoods[0] / (likelihoods[1] or -1), 0) ** 0.5)
    if max(skill, adds) <= _ADDS_NOTHING:
        return Answer("no", evidence)
    if not is_held_out:
        return Answer.unchecked(
            f"No episode was held out. Give some with --demos. On those that it was fitted to: {evidence}"
        )
    return Answer(result_of(skill, PREDICTS_WELL, -np.inf) if error < errors[REPEAT] else "partly", evidence)


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1).astype(float)


def _error(space: Space, actions: Leaves, targets: Leaves, usual: Leaves) -> float:
    """Return the share of wrong actions or, if any part is continuous, the error relative to the usual action's."""
    parts = leaves(space)
    if not any(isinstance(leaf, Box) for leaf in parts.values()):
        return float(np.any([_rows(actions[path] != targets[path]).any(1) for path in parts], 0).mean())

    def errors(guess: Leaves) -> np.ndarray:
        gaps = {path: _rows(guess[path]) - _rows(targets[path]) for path in parts}
        return np.hstack(
            [gaps[path] ** 2 if isinstance(parts[path], Box) else gaps[path] != 0 for path in parts]
        ).mean(0)

    own, chance = errors(actions), errors(usual)
    return float(np.mean(own[chance > 0] / chance[chance > 0])) if chance.any() else 0.0


def _added_share(space: Space, predicted: Leaves, guesses: list[Leaves], targets: Leaves) -> float:
    """Return the squared partial correlation of the policy's and the expert's actions, given the trivial guesses.

    It is positive for a policy that moves the right way, even if holding still is nearer on average.
    """
    correlations = []
    for path in (path for path, leaf in leaves(space).items() if isinstance(leaf, Box)):
        known = np.stack([_rows(each[path]) for each in guesses], -1)
        for column, pair in enumerate(np.stack([_rows(predicted[path]).T, _rows(targets[path]).T], -1)):
            inputs = np.column_stack([known[:, column], np.ones(len(pair))])
            residuals = pair - inputs @ np.linalg.lstsq(inputs, pair, rcond=None)[0]
            varies = residuals.std(0) > 1e-6 * pair.std(0) + 1e-12
            if varies[1]:
                correlations.append(np.corrcoef(residuals.T)[0, 1] if varies[0] else 0.0)
    return max(float(np.mean(correlations or [0])), 0) ** 2


def _log_likelihoods(policy: Policy, training: Transitions, test: Transitions) -> tuple[float, float] | None:
    """Return the mean log-likelihood of a choice by the policy, and by each action's frequency."""
    space = training.demos.action_space
    if (
        not isinstance(space, Discrete)
        or (probabilities := action_probabilities(policy, test, len(training))) is None
    ):
        return None
    counts = np.bincount(training.expert_acts[""] - space.start, minlength=int(space.n)) + 0.5
    taken = test.expert_acts[""] - space.start
    by_policy = np.log(probabilities[np.arange(len(test)), taken]).mean()
    by_frequency = np.log(counts / counts.sum())[taken].mean()
    return float(by_policy), float(by_frequency)


def _actions_along(policy: Policy, steps: Transitions) -> Leaves:
    """Return the policy's action at each step. It is shown each episode in order, since it may have a memory."""
    _, first, lengths = np.unique(steps.episode, return_index=True, return_counts=True)
    if isinstance(policy, ConstantPolicy) or n_envs_for(policy) == 1:
        return policy.decide(steps.masked_obs, None, np.isin(np.arange(len(steps)), first), True)[0]
    policy.seed(0)
    state, chosen = None, []
    for time in range(lengths.max()):
        obs = steps[first + np.minimum(time, lengths - 1)].masked_obs
        actions, state = policy.decide(obs, state, np.full(len(first), time == 0), True)
        chosen.append(actions)
    by_episode = {path: np.stack([each[path] for each in chosen], 1) for path in chosen[0]}
    return take(by_episode, np.arange(lengths.max()) < lengths[:, None])
