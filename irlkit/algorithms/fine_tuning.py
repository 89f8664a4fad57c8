"""Setting a solver off from a policy that already works."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from irlkit.algorithms import bc
from irlkit.algorithms.dqfd import Dqfd, DqfdOptions
from irlkit.data.demos import Demos
from irlkit.data.schema import Schema
from irlkit.data.spaces import mismatch
from irlkit.data.transitions import Transitions
from irlkit.envs.task import longest_episode
from irlkit.errors import IrlkitError
from irlkit.models.heads import GaussianHead, Style
from irlkit.models.neural_policy import NeuralPolicy, PolicyNetwork
from irlkit.models.policy import Policy
from irlkit.progress import progress_bar
from irlkit.rl import SolverKind
from irlkit.rl.base import Setup
from irlkit.rl.dqn import DqnOptions
from irlkit.rl.neural import NeuralOptions, NeuralSolver
from irlkit.rollout import episode_seeds, run_episodes

_MOST_STEPS_TO_WATCH = 10_000
_MOST_UPDATES_A_STEP = 10
"""A few steps are soon learned by heart, and the solver moves on from them anyway."""


def solver_after_cloning(steps: Transitions, kind: SolverKind, setup: Setup, options: Any) -> NeuralSolver:
    if isinstance(options, DqnOptions):  # Action values cannot be cloned, so DQfD stands in.
        return Dqfd(replace(setup, demos=steps), _as_dqfd(options))
    return kind.implementation(
        replace(setup, start=clone(steps, setup, options, kind.implementation.style)), options
    )


def _as_dqfd(options: DqnOptions) -> DqfdOptions:
    """What was left at DQN's default takes DQfD's."""
    changed = {
        name: getattr(options, name)
        for name, field in DqnOptions.model_fields.items()
        if getattr(options, name) != field.default
    }
    return DqfdOptions(**changed)


def clone(steps: Transitions, setup: Setup, options: NeuralOptions, style: Style) -> PolicyNetwork:
    """Of the shape that the solver's options give."""
    rng = np.random.default_rng(setup.seed)
    cloning = bc.Options(hidden=options.hidden, activation=options.activation, device=setup.device)
    ceiling = min(cloning.max_updates, _MOST_UPDATES_A_STEP * len(steps))
    cloning = cloning.model_copy(update={"max_updates": ceiling})
    network = bc.network_for(steps, cloning, setup.seed, rng, style)
    for head in network.heads.values():
        if isinstance(head, GaussianHead):
            head.forbid_overshooting()
    if not setup.resumes:
        with progress_bar("Cloning", None):
            bc.Cloner(network, steps, cloning, rng).finish()
    return network


def solver_from_policy(
    policy: Policy, schema: Schema, kind: SolverKind, setup: Setup, options: Any
) -> NeuralSolver:
    """A network of the solver's own form is taken over as it is. Any other policy is watched, and cloned."""
    if kind.family == "tabular":
        raise IrlkitError(f"--init needs a solver with a network, and {kind.name} fills a table. Use ppo.")
    if problem := mismatch(schema.observation_space, policy.observation_space) or mismatch(
        policy.action_space, schema.action_space
    ):
        raise IrlkitError(f"The policy of --init does not fit the environment: {problem}.")
    if policy.has_memory and not options.memory_form:
        raise IrlkitError(
            f"The policy of --init has a memory, which {kind.name} would lose. Only drqn has one."
        )
    same_spaces = (policy.observation_space, policy.action_space) == (
        schema.observation_space,
        schema.action_space,
    )
    # A saved dqn has lost its state values, and learning them anew would erase its policy.
    if (
        isinstance(policy, NeuralPolicy)
        and policy.network.style == kind.implementation.style != "greedy"
        and same_spaces
        and not policy.has_memory
        and policy.network.components == 1
    ):
        return kind.implementation(replace(setup, start=copy.deepcopy(policy.network)), options)
    return solver_after_cloning(_watch(policy, schema, setup).transitions(), kind, setup, options)


def _watch(policy: Policy, schema: Schema, setup: Setup) -> Demos:
    budget, episodes, seeds = setup.budget, [], episode_seeds(setup.seed, "train")
    end = min(budget.total // 5, _MOST_STEPS_TO_WATCH)
    if not end:
        raise IrlkitError("This solver must first watch the policy of --init play. Raise --steps.")
    with setup.task.make() as env:
        while budget.used < end:
            limit = min(end - budget.used, longest_episode(env))
            (episode,) = run_episodes([env], policy, [next(seeds)], step_limit=limit)
            episodes.append(episode.without_unusable_rewards())
            budget.used += len(episode)
    return Demos.from_episodes(episodes, schema)
