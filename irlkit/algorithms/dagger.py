"""DAgger (Ross et al., 2011): let the learner drive, have the expert label where it goes, and clone all the labels.

Round 0 clones the demonstrations. In round i the expert's own action is carried out with probability
β = beta_decayⁱ, and training goes on from the last weights. The last policy is returned; the paper picks
among them by the true cost.

With `ask="unsure"` the expert is asked only where an ensemble disagrees. A person at the keyboard is never
asked: they watch, and label the steps at which they take over (HG-DAgger).
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import nn

from irlkit.algorithms import bc
from irlkit.data.demos import Demos
from irlkit.data.editing import stretches
from irlkit.data.spaces import Leaves, concatenate, unflatten
from irlkit.data.transitions import Transitions
from irlkit.envs.task import longest_episode
from irlkit.errors import IrlkitError
from irlkit.models.encoder import as_tensors
from irlkit.models.networks import threads_for
from irlkit.models.neural_policy import NeuralPolicy, PolicyNetwork
from irlkit.models.policy import InterveningExpert, Policy
from irlkit.options import describe_input
from irlkit.rl.base import Budget
from irlkit.rollout import DiscardEpisode, StopRecording, run_episodes
from irlkit.stateful import State
from irlkit.training.algorithm import Algorithm, ExpertOptions, Metrics, Problem, Result

_QUIET_ROUNDS = 3


class Options(ExpertOptions, bc.CloningOptions):
    steps: NonNegativeInt = 30_000
    """A ceiling on environment steps, all of them counted."""
    beta_decay: float = Field(default=0.5, ge=0, le=1)
    """In round i the expert's action is carried out with this probability to the power of i."""
    round_steps: PositiveInt = 1000
    """Whole episodes are played until there are this many steps, or a tenth of those so far."""
    round_updates: PositiveInt = 600
    """Gradient updates for each 1,000 steps of a round."""
    ask: Literal["always", "unsure"] = "always"
    """unsure asks the expert only where the networks of an ensemble disagree."""
    ensemble: int = Field(default=3, ge=2)
    """How many networks there are, for unsure."""
    doubt: NonNegativeFloat = 0.002
    """Disagreement past which to ask: the squared difference of continuous actions, as a share of their variance."""
    tolerance: NonNegativeFloat = 0.002
    """Stop when the learner's error on its own new steps stays below this for three rounds."""


def fit(problem: Problem, options: Options) -> "Dagger":
    return Dagger(problem, options)


def error_between(network: PolicyNetwork, outputs: dict[str, torch.Tensor], actions: Leaves) -> torch.Tensor:
    """For each row: the share of wrong choices, or the squared error as a share of the actions' variance."""
    targets = network.targets(as_tensors(actions))
    return torch.stack(
        [head.errors(outputs[path], targets[path]) for path, head in network.heads.items()]
    ).mean(0)


class Lesson(Policy):
    """Plays one episode with the learner and the expert together, and notes the expert's labels."""

    def __init__(self, members: list[PolicyNetwork], expert: Policy, beta: float, doubt: float) -> None:
        super().__init__(expert.observation_space, expert.action_space)
        self._members, self._learner = members, NeuralPolicy(members[0])
        self._expert, self._beta, self._doubt = expert, beta, doubt
        self.asked: list[bool] = []
        self.labels: list[Leaves] = []
        self._expert_state: Any = None

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._expert.seed(seed)

    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        action, state = self._learner.act(observations, state, starts, True)
        label = None
        if isinstance(self._expert, InterveningExpert):
            label = self._expert.correct(observations, starts)
            action = label or action
        elif len(self._members) == 1 or self._is_unsure(observations, action):
            is_first = np.array([not any(self.asked)])
            label, self._expert_state = self._expert.act(observations, self._expert_state, is_first, True)
            action = label if self.rng.random() < self._beta else action
        self.asked.append(label is not None)
        self.labels.append(label or action)
        return action, state

    @torch.inference_mode()
    def _is_unsure(self, observations: Leaves, action: Leaves) -> bool:
        seen = as_tensors(observations)
        return any(
            error_between(other, other.outputs(other.encoder(seen)), action).item() > self._doubt
            for other in self._members[1:]
        )


class Dagger(Algorithm):
    remembered = "_ensemble _budget _rng _queries _quiet_rounds _kept"

    def __init__(self, problem: Problem, options: Options) -> None:
        super().__init__()
        assert problem.expert_session is not None
        self._options, self._rng, self._budget = options, problem.rng, Budget(options.steps)
        count = options.ensemble if options.ask == "unsure" else 1
        self._members = [
            bc.network_for(problem.transitions, options, options.seed + i, self._rng) for i in range(count)
        ]
        self._ensemble = nn.ModuleList(self._members)
        self._data, self._given = problem.demos, problem.transitions
        self._budget.used = self._queries = 0 if problem.resumes else problem.steps_taken
        self._quiet_rounds = 0
        self._kept, self._dismissed = len(self._data), False
        with ExitStack() as stack:
            self._env, self._expert = stack.enter_context(problem.expert_session())
            if isinstance(self._expert, InterveningExpert) and options.ask == "unsure":
                raise IrlkitError("At the keyboard you decide when to step in, so leave --ask out.")
            if options.memory and (isinstance(self._expert, InterveningExpert) or options.ask == "unsure"):
                raise IrlkitError(
                    "A memory learns from whole episodes, so --memory needs an expert who labels every step: "
                    "not the keyboard, and not --ask unsure."
                )
            self._stack = stack.pop_all()

    @property
    def finished(self) -> bool:
        return bool(self.metrics) and (self._budget.left <= 0 or self._is_settled or self._dismissed)

    @property
    def progress(self) -> tuple[int, int]:
        return self._budget.used, self._budget.total

    def result(self) -> Result:
        diagnostics: dict[str, Any] = {
            "rounds": len(self.metrics) - 1,
            "queries": self._queries,
            "stopped_by": "agreement" if self._is_settled else "expert" if self._dismissed else "steps",
        }
        if self.finished and len(self.metrics) == 1:
            diagnostics["notes"] = [
                "No steps were left for the learner, so this is plain cloning. Raise --steps."
            ]
        policy = NeuralPolicy.snapshot(self._members[0])
        return Result(policy, self.metrics, diagnostics, env_steps=self._budget.used, aggregated=self._data)

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._data = state["aggregated"][: self._kept]
        for episode in self._data[len(self._given.demos) :]:
            self._expert.take_in(episode)

    def close(self) -> None:
        self._stack.close()

    @property
    def _is_settled(self) -> bool:
        return self._quiet_rounds >= _QUIET_ROUNDS

    def _round(self) -> Metrics:
        options, row = self._options, {}
        if self.metrics:
            row = self._gather(options.beta_decay ** len(self.metrics))
            updates = options.round_updates * max(row["steps"], 1000) // 1000 if row["labels"] else 0
            options = options.model_copy(update={"holdout": 0, "max_updates": updates})
        if options.max_updates:
            labelled = self._labelled()
            for member in reversed(self._members):
                cloner = bc.Cloner(member, labelled, options, self._rng)
                cloner.finish()
            row["training_loss"] = cloner.metrics[-1]["training_loss"]
        return {"env_steps": self._budget.used, "queries": self._queries} | row

    def _gather(self, beta: float) -> Metrics:
        played, parts = [], []
        with threads_for(heavy=False):
            for episode, labelled in self._lessons(beta):
                played.append(episode)
                parts += [labelled] if len(labelled) else []
        steps, labels = sum(each.steps for each in played), sum(each.steps for each in parts)
        row = {"beta": beta, "steps": steps, "labels": labels}
        if played:
            row |= {"return": float(np.mean([each.returns for each in played])), "error": 0.0}
        if parts:
            new = Demos.concatenate(parts)
            row["error"] = self._error_on(new.transitions()) * labels / steps
            self._data = self._data + new
        self._queries, self._kept = self._queries + labels, len(self._data)
        is_quiet = row.get("error", 1) < self._options.tolerance and not isinstance(
            self._expert, InterveningExpert
        )
        self._quiet_rounds = self._quiet_rounds + 1 if is_quiet else 0
        return row

    def _lessons(self, beta: float) -> Iterator[tuple[Demos, Demos]]:
        """Each episode of a round, and its labelled stretches. A person's round is one episode."""
        budget, schema = self._budget, self._data.schema
        enough = (
            1
            if isinstance(self._expert, InterveningExpert)
            else max(self._options.round_steps, budget.used // 10)
        )
        end = min(budget.used + enough, budget.total)
        while budget.used < end:
            lesson = Lesson(self._members, self._expert, beta, self._options.doubt)
            limit = min(budget.left, longest_episode(self._env))
            try:
                (episode,) = run_episodes(
                    [self._env], lesson, [int(self._rng.integers(2**31))], step_limit=limit
                )
            except DiscardEpisode:
                continue
            except StopRecording:
                self._dismissed = True
                return
            finally:
                budget.used += len(lesson.asked)
            labels = unflatten(schema.action_space, concatenate(lesson.labels))
            episode = replace(
                episode, expert_actions=labels, expert=describe_input(self._options.expert) or ""
            )
            episode = episode.without_unusable_rewards()
            self._expert.take_in(episode)
            whole = Demos.from_episodes([episode], schema)
            yield whole, stretches(whole, np.array(lesson.asked))

    def _labelled(self) -> Transitions:
        """The demonstrated steps that subsampling kept, and all the new ones."""
        every = self._data.transitions()
        return every[np.r_[self._given.steps, self._given.demos.steps : len(every)]]

    @torch.no_grad()
    def _error_on(self, steps: Transitions) -> float:
        network = self._members[0]
        sample = steps if network.memory else steps[:: max(1, len(steps) // 1000)]
        predictions = bc.examples_for(network, sample, torch.device("cpu"), self._options).predictions()
        return float(
            np.mean([network.heads[path].errors(*each).mean() for path, each in predictions.items()])
        )
