"""Behaviour cloning: minimise −log π(a | s) over the demonstrated steps.

Training has two stages. The first holds some episodes out and runs until `StoppingRule` ends it. The
second takes in every episode and runs for as long again, while the learning rate falls to zero. So the
data decide how long to train, and none of them are wasted.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from gymnasium.spaces import Box
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from irlkit.data.demos import Demos
from irlkit.data.spaces import category_ranges, leaves
from irlkit.data.transitions import Transitions
from irlkit.envs.task import Task
from irlkit.errors import Diverged, IrlkitError
from irlkit.models.chunks import ChunkedPolicy, in_chunks
from irlkit.models.encoder import Tensors, as_tensors, has_images
from irlkit.models.examples import Examples, Sequences, sample_of
from irlkit.models.heads import Style
from irlkit.models.networks import Activation, MemoryKind, choose_device, is_heavy, seeded, threads_for
from irlkit.models.neural_policy import NeuralPolicy, PolicyNetwork
from irlkit.models.policy import Policy
from irlkit.training.algorithm import Algorithm, FitOptions, Metrics, Problem, Result
from irlkit.training.stopping import StoppingRule

MAX_CATEGORIES = 50_000
"""Each is an input or output of the network."""
_FINAL_ROUNDS = 10


class CloningOptions(FitOptions):
    hidden: tuple[PositiveInt, ...] = (128, 128)
    """The widths of the hidden layers."""
    activation: Activation = "relu"
    """What follows each hidden layer."""
    batch_size: PositiveInt | None = None
    """Steps in one update. By default 256, or 64 for images."""
    learning_rate: PositiveFloat = 2e-3
    """Adam's step size."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay, as in AdamW."""
    holdout: float = Field(default=0.1, ge=0, lt=1)
    """The share of episodes held out to decide when to stop. With 0, all of max-updates are made."""
    max_updates: PositiveInt = 50_000
    """A ceiling on gradient updates."""
    memory: MemoryKind | None = None
    """For an expert who goes by more than the present observation: lstm, or stack for the last few frames."""
    memory_size: int | None = Field(default=None, ge=2)
    """The LSTM's width, by default 64; or the frames in a stack, by default 4."""
    sequence_length: PositiveInt = 32
    """With a memory: how many steps back the gradient reaches."""
    mixture: PositiveInt = 1
    """Gaussians for each continuous action. With several, it picks one of the expert's ways rather than their mean."""

    @property
    def memory_form(self) -> tuple[MemoryKind, int] | None:
        return self.memory and (self.memory, self.memory_size or {"lstm": 64, "stack": 4}[self.memory])

    def check(self, demos: Demos, task: Task | None) -> None:
        for space in (demos.observation_space, demos.action_space):
            for leaf in leaves(space).values():
                if not isinstance(leaf, Box) and (count := category_ranges(leaf)[1].sum()) > MAX_CATEGORIES:
                    raise IrlkitError(
                        f"{leaf} has {count:,} values, and cloning takes {MAX_CATEGORIES:,}. If they are quantities, "
                        "import them with --obs-space continuous or --action-space continuous."
                    )
        if self.mixture > 1 and not any(
            isinstance(leaf, Box) for leaf in leaves(demos.action_space).values()
        ):
            raise IrlkitError(
                "--mixture is for continuous actions. Discrete ones are never averaged, so leave it out."
            )


class Options(CloningOptions):
    chunk: int = Field(default=1, ge=1, le=1000)
    """Predict this many actions at once."""
    execute: PositiveInt | None = None
    """How many of a chunk to carry out before predicting again. By default half."""

    @model_validator(mode="after")
    def _check_chunk(self) -> Self:
        if (self.execute or 1) > self.chunk:
            raise ValueError(f"--execute {self.execute} is more than a chunk holds. Raise --chunk.")
        return self


def fit(problem: Problem, options: Options) -> "Cloner":
    steps = problem.transitions if options.chunk == 1 else in_chunks(problem.transitions, options.chunk)
    cloner = Cloner(network_for(steps, options, options.seed, problem.rng), steps, options, problem.rng)
    if options.chunk > 1:
        executed = options.execute or options.chunk // 2
        cloner.wrap = lambda policy: ChunkedPolicy(
            policy, problem.demos.action_space, options.chunk, executed
        )
    return cloner


def network_for(
    steps: Transitions, options: CloningOptions, seed: int, rng: np.random.Generator, style: Style = "plain"
) -> PolicyNetwork:
    """An untrained one, standardised by the steps."""
    demos = steps.demos
    options.check(demos, None)
    with seeded(seed):
        network = PolicyNetwork(
            demos.observation_space,
            demos.action_space,
            options.hidden,
            options.activation,
            style,
            options.memory_form,
            options.mixture,
        )
    sample = sample_of(steps, rng)
    network.adapt(as_tensors(sample.obs), as_tensors(sample.expert_acts))
    return network


def examples_for(
    network: PolicyNetwork, steps: Transitions, device: torch.device, options: CloningOptions
) -> Examples:
    if network.memory is None:
        return Examples(network, steps, device)
    return Sequences(network, steps, device, options.sequence_length)


def sample_for(network: PolicyNetwork, steps: Transitions, rng: np.random.Generator) -> Transitions:
    """A memory must read an episode to reach a step in it, so its sample is of whole episodes."""
    sample = sample_of(steps, rng)
    if network.memory is None or sample is steps:
        return sample
    episodes = rng.permutation(np.unique(steps.episode))
    return steps[np.isin(steps.episode, episodes[: max(1, len(episodes) * len(sample) // len(steps))])]


def cloning_loss(network: PolicyNetwork, features: Tensor, targets: Tensors) -> Tensor:
    """Cross-entropy for discrete actions; squared error, the Gaussian's log-likelihood, for continuous."""
    outputs = network.outputs(features)
    first, *others = (head.loss(outputs[path], targets[path]) for path, head in network.heads.items())
    return sum(others, first)


class Cloner(Algorithm):
    """Trains a network in place, from whatever weights it has. Once finished, it is back on the CPU."""

    remembered = "network rng updates _rule _optimiser _verdict _final_updates _final_rounds"

    def __init__(
        self,
        network: PolicyNetwork,
        transitions: Transitions,
        options: CloningOptions,
        rng: np.random.Generator,
    ) -> None:
        super().__init__()
        self.network, self.options, self.rng, self._transitions = network, options, rng, transitions
        self.batch_size = options.batch_size or (64 if has_images(network.observation_space) else 256)
        self.heavy = is_heavy(network, self.batch_size)
        self.device = choose_device(options.device, self.heavy)
        self._training, held_out = transitions.split(options.holdout, rng)
        self._held_out, self._held_out_steps = sample_for(network, held_out, rng), len(held_out)
        self._rule = StoppingRule(network.to(self.device), min_updates=400 if self.heavy else 1500)
        self._optimiser = self._new_optimiser()
        self._verdict: dict[str, Any] = {}
        self._final_updates = None if len(held_out) else options.max_updates
        """Unknown until the search is over."""
        self.updates = self._final_rounds = 0
        self.wrap: Callable[[NeuralPolicy], Policy] = lambda policy: policy

    @property
    def finished(self) -> bool:
        return self._final_updates is not None and self._final_rounds == min(
            self._final_updates, _FINAL_ROUNDS
        )

    @property
    def progress(self) -> tuple[int, None]:
        return self.updates, None

    def result(self) -> Result:
        diagnostics = {"updates": self.updates, "device": str(self.device), **self._verdict}
        return Result(self.wrap(NeuralPolicy.snapshot(self.network)), self.metrics, diagnostics)

    def _round(self) -> Metrics:
        with threads_for(self.heavy):
            row = self._search() if self._final_updates is None else self._anneal(self._final_updates)
        return {"updates": self.updates} | row

    def _search(self) -> Metrics:
        """When it ends, the chosen weights are in place."""
        (examples, check), rule = self._search_examples, self._rule
        ceiling = max(self.options.max_updates // 2, 1)
        # About an epoch, so that large data sets are not judged on noise.
        interval = int(np.clip(len(self._training) // self.batch_size, 25, 100 if self.heavy else 1000))
        count = min(max(interval, rule.updates // 8), ceiling - rule.updates)
        row = {"stage": "search", "training_loss": self._update(examples, np.ones(count))}
        losses, fit = self._measure(check)
        rule.observe(count, losses)
        if rule.stopped or rule.updates >= ceiling:
            self._verdict = {
                "converged": rule.stopped is not None,
                "stopped_by": rule.stopped or "max_updates",
                "held_out_steps": self._held_out_steps,
                **self._measure(check)[1],
            }
            self._final_updates, self._optimiser = rule.updates, self._new_optimiser()
            del self._search_examples
        return row | fit

    def _anneal(self, total: int) -> Metrics:
        rates = np.array_split(np.linspace(1, 0, total, endpoint=False), min(total, _FINAL_ROUNDS))
        loss = self._update(self._all_examples, rates[self._final_rounds])
        self._final_rounds += 1
        if self.finished:
            for path, (outputs, targets) in (
                self._examples(sample_for(self.network, self._transitions, self.rng)).predictions().items()
            ):
                self.network.heads[path].calibrate(outputs, targets)
            self.network.cpu()
        return {"stage": "final", "training_loss": loss}

    def _update(self, examples: Examples, rates: np.ndarray) -> float:
        """One update for each rate, given as a share of the learning rate."""
        total, optimiser = torch.zeros((), device=self.device), self._optimiser
        for rate in rates.tolist():
            loss = cloning_loss(self.network, *examples.random_batch(self.batch_size, self.rng))
            optimiser.param_groups[0]["lr"] = self.options.learning_rate * rate
            optimiser.zero_grad()
            loss.backward()
            if self.network.memory or self.network.components > 1:  # Both have rare, huge gradients.
                torch.nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], 1.0, foreach=True)
            optimiser.step()
            total += loss.detach()
        self.updates += len(rates)
        mean_loss = total.item() / len(rates)
        if not math.isfinite(mean_loss):
            raise Diverged(f"the loss is not finite after {self.updates:,} updates")
        return mean_loss

    def _measure(self, examples: Examples) -> tuple[np.ndarray, Metrics]:
        """The loss on each of ten stretches of the held-out steps, and the mean loss and error."""
        losses, errors = [], []
        for path, (outputs, targets) in examples.predictions().items():
            head, stretches = self.network.heads[path], min(len(outputs), 10)
            pairs = zip(outputs.tensor_split(stretches), targets.tensor_split(stretches), strict=True)
            losses.append([head.loss(*pair).item() for pair in pairs])
            errors.append(head.errors(outputs, targets).mean().item())
        total = np.sum(losses, 0)
        return total, {"held_out_loss": float(total.mean()), "held_out_error": float(np.mean(errors))}

    @cached_property
    def _search_examples(self) -> tuple[Examples, Examples]:
        return self._examples(self._training), self._examples(self._held_out)

    @cached_property
    def _all_examples(self) -> Examples:
        return self._examples(self._transitions)

    def _examples(self, transitions: Transitions) -> Examples:
        return examples_for(self.network, transitions, self.device, self.options)

    def _new_optimiser(self) -> torch.optim.Optimizer:
        rate, decay = self.options.learning_rate, self.options.weight_decay
        return torch.optim.AdamW(self.network.parameters(), rate, weight_decay=decay, fused=True)
