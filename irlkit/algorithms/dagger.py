"""DAgger (Ross et al., 2011): roll the learner out, have the expert label the states it visits, and clone all labels.

Round 0 clones the demonstrations. In round i the expert's own action is executed with probability
β = beta_decayⁱ, and training goes on from the last weights.

With `ask="unsure"` the expert is asked only where an ensemble disagrees. A person at the keyboard is never
asked: they watch, and label the steps at which they take over (HG-DAgger).
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from irlkit.algorithms.bc import BC, BCOptions, LikelihoodOptions
from irlkit.algorithms.cloning import CloningOptions, new_network
from irlkit.algorithms.flow import HIDDEN, Flow, FlowOptions
from irlkit.algorithms.representing import describe, find_representation
from irlkit.data.availability import MASK, allowing
from irlkit.data.demos import Demos
from irlkit.data.editing import stretches
from irlkit.data.spaces import Leaves, concatenate, unflatten
from irlkit.data.transitions import Transitions
from irlkit.models.encoder import as_tensors, sample_of
from irlkit.models.examples import examples_for
from irlkit.models.networks import seeded, threads_for
from irlkit.models.neural_policy import NeuralPolicy, PolicyNetwork
from irlkit.models.policy import InterveningExpert, Policy
from irlkit.options import describe_input
from irlkit.progress import Diagnostics
from irlkit.rl.collector import Collector
from irlkit.rollout import DiscardEpisode, StopRecording, run_episodes
from irlkit.training.algorithm import Algorithm, ExpertOptions, Metrics, Problem, Result

_AGREEING_ROUNDS = 3


class DAggerOptions(ExpertOptions, LikelihoodOptions):
    learner: Literal["bc", "flow"] = "bc"
    """flow is for an expert who does one thing in several ways. It brings its own defaults for the network."""
    steps: NonNegativeInt = 30_000
    """A ceiling on environment steps, all of them counted."""
    beta_decay: float = Field(default=0.5, ge=0, le=1)
    """In round i the expert's action is executed with this probability to the power of i."""
    round_steps: PositiveInt = 1000
    """Whole episodes are played until there are this many steps, or a tenth of those so far."""
    round_updates: PositiveInt = 600
    """Gradient updates for each 1,000 steps of a round."""
    ask: Literal["always", "unsure"] = "always"
    """unsure asks the expert only where the networks of an ensemble disagree."""
    ensemble: int = Field(default=3, ge=2)
    """How many networks there are, for unsure."""
    doubt: NonNegativeFloat = 0.002
    """For unsure: the disagreement above which to ask, as a squared difference in units of the actions' variance."""
    tolerance: NonNegativeFloat = 0.002
    """Stop when the learner's error on its own new steps stays below this for three rounds."""

    @model_validator(mode="before")
    @classmethod
    def _with_the_learners_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        defaults = FlowOptions().model_dump(include={"activation", "camera", "shift"}) | {"hidden": HIDDEN}
        return defaults | given if given.get("learner") == "flow" else given

    @property
    def intervenes(self) -> bool:
        return isinstance(self.expert, InterveningExpert) or self.expert == "keyboard"

    def for_learner(self) -> BCOptions | FlowOptions:
        """Labels are for single steps, so there are no chunks. A history needs the label of every step."""
        if self.learner == "bc":
            return BCOptions(**{name: getattr(self, name) for name in LikelihoodOptions.model_fields})
        shared = {name: getattr(self, name) for name in CloningOptions.model_fields}
        return FlowOptions(**shared, chunk=1, history=not self.intervenes and self.ask == "always")

    @model_validator(mode="after")
    def _check_expert(self) -> Self:
        if self.learner == "flow" and (self.memory or self.mixture > 1):
            raise ValueError("--memory and --mixture go with the learner bc.")
        if self.intervenes and self.ask == "unsure":
            raise ValueError("At the keyboard you decide when to step in, so leave --ask out.")
        if self.memory and (self.intervenes or self.ask == "unsure"):
            raise ValueError(
                "A memory learns from whole episodes, so --memory needs an expert who labels every step: "
                "not the keyboard, and not --ask unsure."
            )
        return self


@torch.inference_mode()
def disagreement(network: PolicyNetwork, obs: Leaves, actions: Leaves) -> float:
    """The share of the actions that the network would not take, or its squared error as a share of their variance."""
    tensors = as_tensors(obs)
    outputs = network.outputs(network.encoder(tensors), tensors.get(MASK))
    targets = network.targets(as_tensors(actions), tensors)
    errors = [head.errors(outputs[path], targets[path]) for path, head in network.heads.items()]
    return torch.stack(errors).mean().item()


class MixedRolloutPolicy(Policy):
    """β π* + (1 − β) π̂ for one episode. It notes the expert's labels as it goes."""

    def __init__(self, ensemble: list[PolicyNetwork], expert: Policy, beta: float, threshold: float) -> None:
        super().__init__(expert.observation_space, expert.action_space)
        self._learner, self._others = NeuralPolicy(ensemble[0]), ensemble[1:]
        self._expert, self._beta, self._threshold = expert, beta, threshold
        self.queried: list[bool] = []
        self.labels: list[Leaves] = []
        self._expert_state: Any = None

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._expert.seed(seed)

    def act(
        self, obs: Leaves, state: object, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, object]:
        action, state = self._learner.act(obs, state, starts, True)
        label = None
        if isinstance(self._expert, InterveningExpert):
            label = self._expert.correct(obs, starts)
            action = label or action
        elif not self._others or any(
            disagreement(other, obs, action) > self._threshold for other in self._others
        ):
            is_first = np.array([not any(self.queried)])
            label, self._expert_state = self._expert.decide(obs, self._expert_state, is_first, True)
            action = label if self.rng.random() < self._beta else action
        self.queried.append(label is not None)
        self.labels.append(label or action)
        return action, state


class DAgger(Algorithm):
    Options = DAggerOptions
    options: DAggerOptions
    collector: Collector
    transient = ("_expert_left",)

    def __init__(self, problem: Problem, options: DAggerOptions) -> None:
        super().__init__(options)
        assert problem.task
        assert problem.expert_session
        self.rng = problem.rng
        self._cloning = options.for_learner()
        representation = find_representation(problem.demos, options)
        self.ensemble = []
        for member in range(options.ensemble if options.ask == "unsure" else 1):
            with seeded(options.seed + member):
                self.ensemble.append(
                    new_network(problem.transitions, self._cloning, representation, self.rng)
                )
        self.dataset, self._given = problem.demos, problem.transitions
        self._episodes = len(self.dataset)
        self.queries = 0 if problem.resumes else problem.steps_taken
        self.collector = Collector(problem.task, options.steps)
        self.collector.count(self.queries)
        self._agreeing_rounds = 0
        self._expert_left = False
        self._session = ExitStack()
        env, self.expert = self._session.enter_context(problem.expert_session())
        self._env = self.collector.counted(env)

    def step(self) -> Metrics:
        options, cloning, metrics = self.options, self._cloning, {}
        if self.metrics:
            metrics = self._aggregate(beta=options.beta_decay ** len(self.metrics))
            updates = options.round_updates * max(metrics["steps"], 1000) // 1000 if metrics["labels"] else 0
            cloning = cloning.model_copy(update={"holdout": 0, "max_updates": updates})
            self._stop_snapping_if_refuted()
        if cloning.max_updates:
            problem = Problem(self.dataset, self._labelled(), None, self.rng)
            for network in reversed(self.ensemble):
                network.encoder.widen(as_tensors(sample_of(problem.transitions, self.rng).obs))
                fit = (
                    Flow(problem, cloning, network)
                    if isinstance(cloning, FlowOptions)
                    else BC(problem, cloning, network)
                )
                fit.finish()
                metrics["training_loss"] = fit.metrics[-1]["training_loss"]
        return {"queries": self.queries} | metrics

    @property
    def finished(self) -> bool:
        return bool(self.metrics) and (self.collector.exhausted or self._agrees or self._expert_left)

    def policy(self) -> NeuralPolicy:
        return NeuralPolicy.snapshot(self.ensemble[0])

    def result(self) -> Result:
        diagnostics: Diagnostics = describe(self.ensemble[0].representation, self.dataset.schema) | {
            "rounds": len(self.metrics) - 1,
            "queries": self.queries,
            "stopped_by": "agreement" if self._agrees else "expert" if self._expert_left else "steps",
        }
        if self.finished and len(self.metrics) == 1:
            diagnostics["notes"] = [
                "No steps were left for the learner, so this is plain cloning. Raise --steps."
            ]
        return replace(super().result(), diagnostics=diagnostics, aggregated=self.dataset)

    def restore_dataset(self, aggregated: Demos) -> None:
        """Take back the labelled episodes up to the checkpoint. The run's file may be a round ahead of it."""
        self.dataset = aggregated[: self._episodes]
        self._stop_snapping_if_refuted()
        for episode in self.dataset[len(self._given.demos) :]:
            self.expert.take_in(episode)

    def close(self) -> None:
        self._session.close()
        super().close()

    @property
    def _agrees(self) -> bool:
        return self._agreeing_rounds >= _AGREEING_ROUNDS

    def _aggregate(self, beta: float) -> Metrics:
        """Play a round, and add what the expert labelled to the data set."""
        with threads_for(heavy=False):
            played = list(self._rollouts(beta))
        labelled = [part for _, part in played if len(part)]
        steps, labels = sum(whole.steps for whole, _ in played), sum(part.steps for part in labelled)
        metrics = {"beta": beta, "steps": steps, "labels": labels}
        if played:
            metrics |= {"return": float(np.mean([whole.returns for whole, _ in played])), "error": 0.0}
        if labelled:
            new = Demos.concatenate(labelled)
            metrics["error"] = self._error_on(new.transitions()) * labels / steps
            self.dataset = self.dataset + new
        self.queries += labels
        self._episodes = len(self.dataset)
        agrees = metrics.get("error", 1) < self.options.tolerance and not isinstance(
            self.expert, InterveningExpert
        )
        self._agreeing_rounds = self._agreeing_rounds + 1 if agrees else 0
        return metrics

    def _rollouts(self, beta: float) -> Iterator[tuple[Demos, Demos]]:
        """Each episode of a round, and its labelled segments. A person's round is one episode."""
        collector, schema = self.collector, self.dataset.schema
        enough = max(self.options.round_steps, collector.steps // 10)
        end = collector.steps + (1 if isinstance(self.expert, InterveningExpert) else enough)
        while collector.steps < end and not collector.exhausted:
            policy = MixedRolloutPolicy(self.ensemble, self.expert, beta, self.options.doubt)
            limit = min(collector.steps_left // collector.num_envs, collector.horizon)
            try:
                (episode,) = run_episodes(
                    [self._env], policy, [int(self.rng.integers(2**31))], step_limit=limit
                )
            except DiscardEpisode:
                continue
            except StopRecording:
                self._expert_left = True
                return
            labels = unflatten(schema.action_space, concatenate(policy.labels))
            episode = replace(
                episode, expert_actions=labels, expert=describe_input(self.options.expert) or ""
            )
            if episode.available is not None:
                masks = allowing(schema.action_space, episode.available, concatenate(policy.labels)[""])
                episode = replace(episode, available=masks)
            episode = episode.without_unusable_rewards()
            self.expert.take_in(episode)
            whole = Demos.from_episodes([episode], schema)
            yield whole, stretches(whole, np.array(policy.queried))

    def _stop_snapping_if_refuted(self) -> None:
        """Stop snapping an action to two values once later labels show more."""
        levels = [each for each in self.ensemble[0].representation.actions if each.levels]
        if levels and any(
            each not in find_representation(self.dataset, self.options).actions for each in levels
        ):
            for network in self.ensemble:
                network.stop_snapping()

    def _labelled(self) -> Transitions:
        """The demonstrated steps that subsampling kept, and all the new ones."""
        every = self.dataset.transitions()
        return every[np.r_[self._given.steps, self._given.demos.steps : len(every)]]

    @torch.no_grad()
    def _error_on(self, transitions: Transitions) -> float:
        network = self.ensemble[0]
        sample = transitions if network.memory else transitions[:: max(1, len(transitions) // 1000)]
        predictions = examples_for(
            network, sample, torch.device("cpu"), self.options.sequence_length
        ).predictions()
        return float(
            np.mean([network.heads[path].errors(*pair).mean() for path, pair in predictions.items()])
        )
