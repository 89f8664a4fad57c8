"""How well a policy predicts held-out actions, beside a clone and beside chance."""

from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from irlkit.algorithms import bc
from irlkit.algorithms.base import Problem
from irlkit.data.spaces import Leaves, category_ranges, clipped, leaves, take
from irlkit.data.transitions import Transitions
from irlkit.evaluation.judging.case import Case
from irlkit.evaluation.judging.dossier import Dossier
from irlkit.models.encoder import has_images
from irlkit.models.policy import Policy
from irlkit.progress import progress_bar

_UPDATES, _IMAGE_UPDATES = 2000, 500
_MOST_EPISODES, _LONGEST = 200, 5000


@dataclass(frozen=True, eq=False)
class Prediction:
    clone: Policy
    skill: float
    """The share of chance's errors that the run's policy avoids; without a run, the clone."""
    clone_skill: float
    is_held_out: bool


def can_clone(case: Case) -> bool:
    if case.demos is None or not case.demos.has_actions or case.demos.steps < 10:
        return False
    parts = [*leaves(case.demos.observation_space).values(), *leaves(case.demos.action_space).values()]
    return all(isinstance(leaf, Box) or category_ranges(leaf)[1].sum() <= bc.MAX_CATEGORIES for leaf in parts)


def clone_of(steps: Transitions, case: Case) -> Policy:
    """A short fit. That of a run of bc has the run's own options."""
    own = case.config if case.run and case.run.algorithm == "bc" else {}
    ceiling = _IMAGE_UPDATES if has_images(steps.demos.observation_space) else _UPDATES
    settings = {
        "max_updates": min(ceiling, own.get("max_updates", ceiling)),
        "seed": case.seed,
        "device": "auto",
    }
    with progress_bar("Cloning, for comparison", None):
        cloner = bc.fit(
            Problem(steps.demos, steps, None, case.rng("clone")), bc.Options.checked(own | settings)
        )
        cloner.finish()
    return cloner.result().policy


def check_actions(case: Case, dossier: Dossier) -> Prediction:
    assert case.demos
    steps = case.demos.transitions()
    if is_held_out := 0 < case.seen < len(case.demos):
        training, held_out = steps[steps.episode < case.seen], steps[steps.episode >= case.seen]
    else:
        training, held_out = steps.split(0.25, case.rng("split"))
    held_out = held_out[np.isin(held_out.episode, np.unique(held_out.episode)[:_MOST_EPISODES])]
    held_out = held_out[held_out.time - held_out.time.min() < _LONGEST]
    clone = clone_of(training, case)
    stands_in = case.run is None or (case.run.algorithm == "bc" and case.seen > 0 and not is_held_out)
    is_held_out |= stands_in or not case.seen

    space, wanted = steps.demos.action_space, clipped(steps.demos.action_space, held_out.expert_actions)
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

    chance, cloning = error(usual), error(_actions_along(clone, held_out))
    ours = cloning if stands_in or case.run is None else error(_actions_along(case.run.policy, held_out))
    if case.run:
        what = (
            "The share of actions that the policy"
            if is_discrete
            else "The share of the actions' variance that the policy"
        )
        which = (
            "held-out episodes"
            if is_held_out
            else "episodes that the run was fitted to, though the clone was not"
        )
        meaning = f"{what} predicts, on {which}." + " It is fitted again, briefly, without them." * stands_in
        dossier.add(
            "action agreement",
            meaning,
            1 - ours,
            cloning=None if stands_in else 1 - cloning,
            chance=1 - chance,
        )
    skill, clone_skill = (1 - each / chance if chance else float(each == 0) for each in (ours, cloning))
    return Prediction(clone, skill, clone_skill, is_held_out)


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1)


def _usual_action(steps: Transitions) -> Leaves:
    """One row: the mean of what is continuous, and the commonest of what is not."""
    usual, space = {}, steps.demos.action_space
    for (path, leaf), values in zip(
        leaves(space).items(), clipped(space, steps.expert_actions).values(), strict=True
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
        seen = steps[first + np.minimum(time, counts - 1)].observations
        actions, state = policy.act(seen, state, np.full(len(first), time == 0), True)
        chosen.append(actions)
    by_episode = {path: np.stack([each[path] for each in chosen], 1) for path in chosen[0]}
    return take(by_episode, np.arange(counts.max()) < counts[:, None])
