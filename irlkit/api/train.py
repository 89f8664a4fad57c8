"""train: one solver on one environment."""

import os
from functools import cache
from typing import Any

from pydantic import Field, NonNegativeInt, create_model

from irlkit.algorithms.fine_tuning import solver_from_policy
from irlkit.algorithms.reinforcement import Reinforcement
from irlkit.data.schema import Schema
from irlkit.envs.task import EnvLike, as_task
from irlkit.errors import IrlkitError
from irlkit.files import PathLike
from irlkit.models.mixture_policy import MixturePolicy
from irlkit.models.neural_policy import NeuralPolicy, PolicyNetwork
from irlkit.models.policy import Policy
from irlkit.options import Input, RunOptions, read_toml
from irlkit.rl import SolverKind, find_solver
from irlkit.rl.base import Budget, Setup
from irlkit.runs.manifest import DemosRecord, Manifest
from irlkit.runs.rewards import reward_in
from irlkit.runs.run import Run, load_run
from irlkit.training.destination import Destination
from irlkit.training.loop import Callback, Events, Supervisor
from irlkit.training.selection import ReturnTrials, TrialOptions


class TrainOptions(RunOptions, TrialOptions):
    reward: Input = None
    """A run whose recovered reward to learn from, in place of the environment's."""
    features: Input = None
    """The file.py:function that this reward was fitted with, if it has no table."""
    init: Input = None
    """A run whose policy to fine-tune."""


@cache
def options_of(solver: SolverKind) -> Any:
    ceiling = Field(solver.default_steps, description=RunOptions.model_fields["steps"].description)
    return create_model(
        "Options", __base__=(solver.implementation.Options, TrainOptions), steps=(NonNegativeInt, ceiling)
    )


def train(
    solver: str,
    env: EnvLike,
    *,
    out: PathLike | None = None,
    force: bool = False,
    resume: bool = False,
    config: PathLike | None = None,
    callback: Callback | None = None,
    tensorboard: PathLike | None = None,
    **options: Any,
) -> Run:
    """Reinforcement learning. The arguments that `fit` has too mean the same.

    Args:
        solver: A name from `irlkit train --help`.
        env: A Gymnasium id, a `Task` or an environment.
        options: The flags of `irlkit train SOLVER --help`, with underscores. `reward` may also be a `Run` or
            a `Reward`, and `init` a `Run` or a `Policy`.
    """
    kind, task = find_solver(solver), as_task(env)
    destination, events = Destination(out, force, resume), Events(tensorboard)
    settings = destination.settings(solver, options_of(kind), read_toml(config) | options)
    with task.make() as simulator:
        schema = Schema(simulator.observation_space, simulator.action_space, task.to_json())
    kind.check_actions(schema.action_space)
    source, start = (
        load_run(each) if isinstance(each, str | os.PathLike) else each
        for each in (settings.reward, settings.init)
    )
    reward = reward_in(source, settings.features, schema)
    policy = None if start is None else _policy_in(start)
    if isinstance(policy, NeuralPolicy) and kind.family != "tabular":
        settings = _in_the_shape_of(policy.network, settings)
    manifest = Manifest.begin(
        solver, settings.model_dump(mode="json"), schema.to_json(), _yardstick(schema, source, start)
    )
    if unchanged := destination.check_same(manifest):
        return unchanged
    setup = Setup(
        task, Budget(settings.steps), settings.seed, settings.device, resumes=destination.holds_checkpoint
    )
    if policy is None:
        learner = kind.implementation(setup, settings)
    else:
        learner = solver_from_policy(policy, schema, kind, setup, settings)
    trainer = Reinforcement(learner, reward, ReturnTrials(setup, learner, reward, settings))
    return Supervisor(manifest, schema, destination, callback, events).see_through(trainer)


def _policy_in(start: Any) -> Policy:
    policy = start.policy if isinstance(start, Run) else start
    if not isinstance(policy, Policy):
        raise IrlkitError(f"init must be a run or an irlkit.Policy, not {type(policy).__name__}.")
    return policy.chief if isinstance(policy, MixturePolicy) else policy


def _in_the_shape_of(network: PolicyNetwork, settings: Any) -> Any:
    shape = {"hidden": network.hidden, "activation": network.activation}
    for name in shape.keys() & settings.model_fields_set:
        if getattr(settings, name) != shape[name]:
            raise IrlkitError(
                f"The network of --init has {name} {shape[name]}, and keeps it. Leave --{name} out."
            )
    return settings.model_copy(update=shape)


def _yardstick(schema: Schema, *sources: Any) -> DemosRecord | None:
    """The demonstrations behind the reward or the start, where they are of this very task."""
    return next(
        (run.manifest.demos for run in sources if isinstance(run, Run) and run.schema.task == schema.task),
        None,
    )
