"""Everything that can be found to judge a run or a reward by."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from irlkit.data.demos import Demos
from irlkit.data.relabelling import recoded
from irlkit.data.schema import Schema
from irlkit.data.spaces import mismatch
from irlkit.data.store import as_demos
from irlkit.envs.mdp import has_few_states
from irlkit.envs.task import EnvLike, Task, as_task, choose_task
from irlkit.errors import IrlkitError
from irlkit.evaluation.candidates import (
    as_reward,
    given_model,
    is_true,
    loaded,
    published_model,
    usual_discount,
)
from irlkit.evaluation.judging.episodes import episodes_for
from irlkit.files import PathLike
from irlkit.models.features import Features
from irlkit.models.reward import Reward
from irlkit.runs.run import Run, features_of
from irlkit.tabular.estimate import estimate_mdp
from irlkit.tabular.fitted_model import FittedModel
from irlkit.tabular.index import TabularIndex, has_destination
from irlkit.tabular.indexed import IndexedTransitions


@dataclass(frozen=True, eq=False)
class EvalContext:
    run: Run | None
    reward: Reward | None
    """None where there is only a policy to judge."""
    task: Task | None
    model: FittedModel | None
    demos: Demos | None
    seen: int
    """How many of the first episodes the run was fitted to. The others are held out."""
    discount: float
    seed: int

    def rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, *purpose.encode()])

    @property
    def config(self) -> dict[str, Any]:
        return self.run.config if self.run else {}

    @property
    def is_routing(self) -> bool:
        return self.config.get("model") == "paths"

    @property
    def observation_names(self) -> list[str]:
        source = self.run or self.demos
        return source.schema.observation_columns if source else ["state"]

    @cached_property
    def features(self) -> Features | None:
        return features_of(self.run) if self.run and self.run.model is self.model else None

    @cached_property
    def choices(self) -> IndexedTransitions | None:
        """The demonstrated steps in the model, where there is one and they can be placed in it."""
        if self.model is None or self.demos is None:
            return None
        mdp = self.model.mdp
        if not self.demos.has_actions and np.diff(mdp.transitions.indptr).max() > 1:
            return None
        steps = IndexedTransitions.of(self.demos.transitions(), mdp, self.model.index)
        steps = steps[~mdp.is_terminal[steps.state] & mdp.available[steps.state, steps.action]]
        # Where an agent is held for good, whatever it does is a habit and no choice.
        is_held = mdp.is_absorbing[steps.state]
        steps = steps if is_held.all() else steps[~is_held]
        return steps if len(steps.state) > 1 else None


def case_of(subject: Any, demos: Demos | None, env: EnvLike | None) -> EvalContext:
    """Also of a judgement, which has its own."""
    return subject.case if hasattr(subject, "case") else open_case(subject, demos, env, None, 0)


def open_case(
    subject: Any, demos: Demos | PathLike | None, env: EnvLike | None, mdp: Any, seed: int
) -> EvalContext:
    source = loaded(subject)
    run = source if isinstance(source, Run) else None
    given = None if demos is None else as_demos(demos)
    schema = run.schema if run else given.schema if given else None
    task = choose_task(env, schema) if schema else None if env is None else as_task(env)
    if schema is None:
        if task is None:
            raise IrlkitError(
                "A reward is judged by demonstrations, or in an environment. Give `demos` or `env`."
            )
        with task.make() as simulator:
            schema = Schema(simulator.observation_space, simulator.action_space)
    assert schema is not None
    episodes, seen = episodes_for(run, given, task)
    has_reward = run is None or (run.reward is not None and not run.reward.is_signal)
    model = _model(run, mdp, task, schema, episodes) if has_reward else None
    spaces = _spaces(run, model, task, schema)
    if episodes is not None:
        episodes = _in_spaces(episodes, *spaces)
    if is_true(source):
        if task is None or (published := published_model(task)) is None:
            raise IrlkitError("Only an environment with a table tells its own reward.")
        source = published[1]
    if episodes is not None and not episodes.has_actions and model is None:
        spaces = spaces[0], episodes.action_space
    reward = as_reward(source, *spaces, model) if has_reward else None
    return EvalContext(run, reward, task, model, episodes, seen, usual_discount([source], task), seed)


def _model(
    run: Run | None, mdp: Any, task: Task | None, schema: Schema, demos: Demos | None
) -> FittedModel | None:
    if mdp is not None:
        return given_model(mdp, schema)
    if run and run.model:
        return run.model
    if task:
        published = published_model(task)
        return published[0] if published and published[0].is_small else None
    if (
        run is None
        and demos
        and isinstance(demos.action_space, Discrete)
        and has_few_states(demos.observation_space)
    ):
        estimate = estimate_mdp(demos.transitions()).mdp
        return FittedModel(estimate, TabularIndex.of(estimate, demos.observation_space))
    return None


def _spaces(run: Run | None, model: FittedModel | None, task: Task | None, schema: Schema) -> tuple[Any, Any]:
    if run is None and model:
        return model.index.observation_space, model.index.action_space
    if run is None and task:
        with task.make() as env:
            return env.observation_space, env.action_space
    return schema.observation_space, schema.action_space


def _in_spaces(demos: Demos, observations: Any, actions: Any) -> Demos:
    """A model has more states and actions than were demonstrated, and so numbers them differently."""
    if has_destination(observations) and not has_destination(demos.observation_space):
        observations = observations[0]
    actions = actions if demos.has_actions else demos.action_space
    for ours, theirs in ((demos.observation_space, observations), (demos.action_space, actions)):
        if not isinstance(theirs, Discrete) and (problem := mismatch(ours, theirs)):
            raise IrlkitError(f"The demonstrations do not fit what is to be judged: {problem}.")
    if isinstance(observations, Discrete) and demos.observation_space.shape:
        return demos  # Whole numbers in a Box, which only `IndexedTransitions` reads as states.
    return recoded(demos, observations, actions)
