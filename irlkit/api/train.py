"""train: one solver on one environment."""

import os
from functools import cache, partial
from typing import Any

from pydantic import Field, NonNegativeInt, create_model

from irlkit.algorithms.reinforcement import DeepRL, TabularOptions, TabularRL, TrainOptions, plan
from irlkit.data.schema import Schema, task_difference
from irlkit.envs.task import EnvLike, Task, as_task
from irlkit.errors import IrlkitError
from irlkit.files import PathLike
from irlkit.models.policy import Policy
from irlkit.models.reward import Reward
from irlkit.options import RunOptions, read_toml
from irlkit.rl import SolverSpec, find_solver
from irlkit.rl.collector import Collector
from irlkit.runs.manifest import DemosRecord, Manifest
from irlkit.runs.rewards import reward_in
from irlkit.runs.run import Run, load_run, with_networks
from irlkit.training.algorithm import Algorithm, Result
from irlkit.training.destination import Destination
from irlkit.training.loop import Callback, TensorBoard, TrainingLoop


@cache
def options_of(solver: SolverSpec) -> Any:
    if solver.family == "search":
        from irlkit.algorithms.alphazero import SearchOptions

        bases: tuple[type, ...] = (SearchOptions, TrainOptions)
    else:
        bases = (TabularOptions,) if solver.family == "tabular" else (solver.learner.Options, TrainOptions)
    ceiling = Field(solver.default_steps, description=RunOptions.model_fields["steps"].description)
    return create_model("Options", __base__=bases, steps=(NonNegativeInt, ceiling))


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
    **options: object,
) -> Run:
    """Reinforcement learning. The arguments that `fit` has too mean the same.

    Args:
        solver: A name from `irlkit train --help`.
        env: A Gymnasium id, a `Task` or an environment.
        options: The flags of `irlkit train SOLVER --help`, with underscores. `reward` may also be a `Run` or
            a `Reward`, and `init` a `Run` or a `Policy`.
    """
    spec, task, events = find_solver(solver), as_task(env), TensorBoard(tensorboard)
    given = read_toml(config) | options
    with with_networks(given), Destination(out, force, resume).claimed() as destination:
        checked = destination.options(solver, options_of(spec), given)
        source, start = (
            load_run(each) if isinstance(each, str | os.PathLike) else each
            for each in (checked.reward, checked.init)
        )
        schema = Schema(*task.spaces, task.to_json())
        spec.check_actions(schema.action_space)
        reward = reward_in(source, checked.features, schema)
        policy = start.require_policy() if isinstance(start, Run) else start
        if policy is not None:
            checked = _in_the_shape_of(policy, spec, checked)
        manifest = Manifest.begin(
            solver, checked.model_dump(mode="json"), schema.to_json(), _demos_behind(schema, source, start)
        )
        if unchanged := destination.check_same(manifest):
            return unchanged
        begin = partial(_begin, spec, task, reward, policy, checked, destination.holds_checkpoint)
        return TrainingLoop(manifest, schema, destination, callback, events).run(begin)


def _begin(
    solver: SolverSpec, task: Task, reward: Reward | None, init: Policy | None, options: Any, resumes: bool
) -> Algorithm | Result:
    if solver.name == "value-iteration":
        return plan(task, reward, options)
    if solver.family == "tabular":
        return TabularRL(task, solver, reward, options)
    if solver.family == "search":
        from irlkit.algorithms.alphazero import ExpertIteration

        return ExpertIteration(task, options, reward, init)
    from irlkit.algorithms.warm_start import learner_from_policy

    collector = Collector(task, options.steps, options.seed, options.envs, options.processes)
    learner_options = options.within(options.steps)
    if init is None:
        learner = solver.learner(*collector.spaces, learner_options, seed=options.seed, device=options.device)
    else:
        learner = learner_from_policy(init, collector, solver, learner_options, options, reward, resumes)
    return DeepRL(collector, learner, reward, options, options.keep)


def _in_the_shape_of(init: object, solver: SolverSpec, options: Any) -> Any:
    """The options, with the shape of the network of `init`, where it has one."""
    if not isinstance(init, Policy):
        raise IrlkitError(f"init must be a run or an irlkit.Policy, not {type(init).__name__}.")
    if solver.family == "tabular":
        raise IrlkitError(f"--init needs a solver with a network, and {solver.name} fills a table. Use ppo.")
    from irlkit.algorithms.warm_start import network_of

    if (network := network_of(init)) is None:
        return options
    shape = {"hidden": network.hidden, "activation": network.activation}
    for name in shape.keys() & options.model_fields_set:
        if getattr(options, name) != shape[name]:
            raise IrlkitError(
                f"The network of --init has {name} {shape[name]}, and keeps it. Leave --{name} out."
            )
    if user_network := network.encoder.user_network:
        return options.model_copy(update=shape | {"network": options.network or user_network.make})
    if options.network:
        raise IrlkitError("The policy of --init has irlkit's own network, and keeps it. Leave --network out.")
    return options.model_copy(update=shape)


def _demos_behind(schema: Schema, *sources: object) -> DemosRecord | None:
    """The demonstrations behind the reward or the start, where they are of this very task."""
    runs = (run for run in sources if isinstance(run, Run))
    return next(
        (run.manifest.demos for run in runs if not task_difference(run.schema.task, schema.task)), None
    )
