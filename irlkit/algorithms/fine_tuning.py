"""Setting a solver off from a policy that already works."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from irlkit.algorithms import bc
from irlkit.algorithms.dqfd import DqfdOptions, learn_from
from irlkit.algorithms.reinforcement import Reinforcement
from irlkit.data.demos import Demos
from irlkit.data.schema import Schema
from irlkit.data.spaces import mismatch
from irlkit.envs.task import FALLBACK_TIME_LIMIT, time_limit_of
from irlkit.errors import IrlkitError
from irlkit.models.mixture_policy import MixturePolicy
from irlkit.models.neural_policy import NeuralPolicy
from irlkit.models.policy import Policy
from irlkit.models.reward import Reward
from irlkit.rollout import episode_seeds, run_episodes
from irlkit.solvers import SolverKind
from irlkit.solvers.base import Setup

_MOST_STEPS_TO_WATCH = 10_000


def fine_tune(
    policy: Policy, schema: Schema, kind: SolverKind, setup: Setup, options: Any, reward: Reward | None
) -> Reinforcement:
    """A network of the solver's own form is taken over as it is. Any other policy is watched, and imitated."""
    if kind.family == "tabular":
        raise IrlkitError(f"--init needs a solver with a network, and {kind.name} fills a table. Use ppo.")
    if problem := mismatch(schema.observation_space, policy.observation_space) or mismatch(
        policy.action_space, schema.action_space
    ):
        raise IrlkitError(f"The policy of --init does not fit the environment: {problem}.")
    policy = policy.chief if isinstance(policy, MixturePolicy) else policy
    if (
        kind.name == "dqn"
    ):  # Action values cannot be read off a policy, and learning them anew would erase it.
        given = {
            name: getattr(options, name)
            for name in options.model_fields_set & DqfdOptions.model_fields.keys()
        }
        return learn_from(_watch(policy, schema, setup).transitions(), setup, DqfdOptions(**given), reward)
    style = kind.implementation.style
    same_spaces = (policy.observation_space, policy.action_space) == (
        schema.observation_space,
        schema.action_space,
    )
    if isinstance(policy, NeuralPolicy) and policy.network.style == style and same_spaces:
        network = copy.deepcopy(policy.network)
    else:
        steps, rng = _watch(policy, schema, setup).transitions(), np.random.default_rng(setup.seed)
        cloning = bc.Options(hidden=options.hidden, activation=options.activation, device=setup.device)
        network = bc.network_for(steps, cloning, setup.seed, rng, style)
        bc.Cloner(network, steps, cloning, rng).finish()
    setup = replace(setup, start=network)
    return Reinforcement(setup, kind.implementation(setup, options), reward)


def _watch(policy: Policy, schema: Schema, setup: Setup) -> Demos:
    budget, episodes, seeds = setup.budget, [], episode_seeds(setup.seed, "train")
    end = min(budget.total // 5, _MOST_STEPS_TO_WATCH)
    if not end:
        raise IrlkitError("This solver must first watch the policy of --init play. Raise --steps.")
    with setup.task.make() as env:
        while budget.used < end:
            limit = min(end - budget.used, time_limit_of(env) or FALLBACK_TIME_LIMIT)
            (episode,) = run_episodes([env], policy, [next(seeds)], step_limit=limit)
            episodes.append(episode if np.isfinite(episode.total_reward) else replace(episode, rewards=None))
            budget.used += len(episode)
    return Demos.from_episodes(episodes, schema)
