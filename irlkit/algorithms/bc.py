"""Behaviour cloning: minimise −log π(a | s) over the demonstrated steps.

Training has two stages. The first holds some episodes out and runs until `EarlyStopping` ends it. The
second takes in every episode and runs for as long again, while the learning rate falls to zero. So the
data decide how long to train, and none of them are wasted.
"""

import math
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from irlkit.data.demos import Demos
from irlkit.data.spaces import category_ranges, leaves
from irlkit.data.transitions import Transitions
from irlkit.envs.task import Task
from irlkit.errors import Diverged, IrlkitError
from irlkit.models.chunks import ChunkedPolicy, in_chunks
from irlkit.models.encoder import has_images, training_mode
from irlkit.models.examples import Examples, examples_for, sample_for
from irlkit.models.networks import MemoryKind, choose_device, is_heavy, threads_for
from irlkit.models.neural_policy import NetworkOptions, NeuralPolicy, PolicyNetwork, cloning_loss
from irlkit.models.policy import Policy
from irlkit.training.algorithm import Algorithm, FitOptions, Metrics, Problem, Result
from irlkit.training.stopping import EarlyStopping

MAX_CATEGORIES = 50_000
"""Each is an input or output of the network."""
_FINAL_ROUNDS = 10


class CloningOptions(NetworkOptions, FitOptions):
    hidden: tuple[PositiveInt, ...] = (128, 128)
    """The widths of the hidden layers."""
    batch_size: PositiveInt | None = None
    """Steps in one update. By default 256, or 64 for images."""
    learning_rate: PositiveFloat = 2e-3
    """Adam's learning rate."""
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
    """Gaussians for each continuous action. With several, it acts on one mode rather than on their mean."""

    @property
    def memory_form(self) -> tuple[MemoryKind, int] | None:
        return self.memory and (self.memory, self.memory_size or {"lstm": 64, "stack": 4}[self.memory])

    def check(self, demos: Demos, task: Task | None) -> None:
        self.check_spaces(demos.observation_space, demos.action_space)

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        for space in (observation_space, action_space):
            for leaf in leaves(space).values():
                if not isinstance(leaf, Box) and (count := category_ranges(leaf)[1].sum()) > MAX_CATEGORIES:
                    raise IrlkitError(
                        f"{leaf} has {count:,} values, and cloning takes {MAX_CATEGORIES:,}. If they are quantities, "
                        "import them with --obs-space continuous or --action-space continuous."
                    )
        if self.mixture > 1 and not any(isinstance(leaf, Box) for leaf in leaves(action_space).values()):
            raise IrlkitError(
                "--mixture is for continuous actions. Discrete ones are never averaged, so leave it out."
            )


class BCOptions(CloningOptions):
    chunk: int = Field(default=1, ge=1, le=1000)
    """Predict this many actions at once."""
    execute: PositiveInt | None = None
    """How many of a chunk to carry out before predicting again. By default half."""

    @model_validator(mode="after")
    def _check_chunk(self) -> Self:
        if (self.execute or 1) > self.chunk:
            raise ValueError(f"--execute {self.execute} is more than a chunk holds. Raise --chunk.")
        return self


class BC(Algorithm):
    Options = BCOptions
    options: BCOptions

    def __init__(self, problem: Problem, options: BCOptions, network: PolicyNetwork | None = None) -> None:
        """A given `network` is trained in place, from whatever weights it has, and ends up on the CPU."""
        super().__init__(options)
        self.rng, self._action_space = problem.rng, problem.demos.action_space
        steps = problem.transitions if options.chunk == 1 else in_chunks(problem.transitions, options.chunk)
        self.network = network or PolicyNetwork.for_demos(
            steps, options, self.rng, components=options.mixture
        )
        self.batch_size = options.batch_size or (64 if has_images(self.network.observation_space) else 256)
        self.is_heavy = is_heavy(self.network, self.batch_size)
        self.device = choose_device(options.device, self.is_heavy)
        self._transitions = steps
        self._training, held_out = steps.split(options.holdout, self.rng)
        self._held_out = sample_for(self.network, held_out, self.rng)
        self._held_out_steps = len(held_out)
        self.stopping = EarlyStopping(
            self.network.to(self.device), min_updates=400 if self.is_heavy else 1500
        )
        self.optimizer = self._new_optimizer()
        self.updates = 0
        self._diagnostics: dict[str, Any] = {}
        self._final_updates = None if len(held_out) else options.max_updates
        """Unknown until the first stage is over."""
        self._final_rounds = 0

    @property
    def finished(self) -> bool:
        return self._final_updates is not None and self._final_rounds == min(
            self._final_updates, _FINAL_ROUNDS
        )

    @property
    def progress(self) -> tuple[int, None]:
        return self.updates, None

    def step(self) -> Metrics:
        with threads_for(self.is_heavy):
            metrics = self._search() if self._final_updates is None else self._anneal(self._final_updates)
        return {"updates": self.updates} | metrics

    def policy(self) -> Policy:
        policy, options = NeuralPolicy.snapshot(self.network), self.options
        if options.chunk == 1:
            return policy
        return ChunkedPolicy(policy, self._action_space, options.chunk, options.execute or options.chunk // 2)

    def result(self) -> Result:
        diagnostics = {"updates": self.updates, "device": str(self.device), **self._diagnostics}
        return Result(self.policy(), self.metrics, diagnostics)

    def _search(self) -> Metrics:
        """A round of the first stage. When that ends, the chosen weights are in place."""
        (training, held_out), stopping = self._search_examples, self.stopping
        ceiling = max(self.options.max_updates // 2, 1)
        # About an epoch, so that large data sets are not judged on noise.
        interval = int(np.clip(len(self._training) // self.batch_size, 25, 100 if self.is_heavy else 1000))
        count = min(max(interval, stopping.updates // 8), ceiling - stopping.updates)
        training_loss = self._train(training, np.ones(count))
        losses, metrics = self._validate(held_out)
        stopping.observe(count, losses)
        if stopping.stopped or stopping.updates >= ceiling:
            self._diagnostics = {
                "converged": stopping.stopped is not None,
                "stopped_by": stopping.stopped or "max_updates",
                "held_out_steps": self._held_out_steps,
                **self._validate(held_out)[1],
            }
            self._final_updates = stopping.updates
            self.optimizer = self._new_optimizer()
            del self._search_examples
        return {"stage": "search", "training_loss": training_loss} | metrics

    def _anneal(self, total: int) -> Metrics:
        """A round of the second stage."""
        rates = np.array_split(np.linspace(1, 0, total, endpoint=False), min(total, _FINAL_ROUNDS))
        training_loss = self._train(self._all_examples, rates[self._final_rounds])
        self._final_rounds += 1
        if self.finished:
            sample = self._examples(sample_for(self.network, self._transitions, self.rng))
            for path, (outputs, targets) in sample.predictions().items():
                self.network.heads[path].calibrate(outputs, targets)
            self.network.cpu()
        return {"stage": "final", "training_loss": training_loss}

    def _train(self, examples: Examples, rates: np.ndarray) -> float:
        """Make one update for each rate, given as a share of the learning rate. Returns the mean loss."""
        network, optimizer = self.network, self.optimizer
        total = torch.zeros((), device=self.device)
        with training_mode(network):
            for rate in rates.tolist():
                loss = cloning_loss(network, *examples.random_batch(self.batch_size, self.rng))
                optimizer.param_groups[0]["lr"] = self.options.learning_rate * rate
                optimizer.zero_grad()
                loss.backward()
                if network.memory or network.components > 1:  # Both have rare, huge gradients.
                    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, foreach=True)
                optimizer.step()
                total += loss.detach()
        self.updates += len(rates)
        if not math.isfinite(mean_loss := total.item() / len(rates)):
            raise Diverged(f"the loss is not finite after {self.updates:,} updates")
        return mean_loss

    def _validate(self, examples: Examples) -> tuple[np.ndarray, Metrics]:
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
        return examples_for(self.network, transitions, self.device, self.options.sequence_length)

    def _new_optimizer(self) -> torch.optim.Optimizer:
        rate, decay = self.options.learning_rate, self.options.weight_decay
        return torch.optim.AdamW(self.network.parameters(), rate, weight_decay=decay, fused=True)


def train_clone(
    network: PolicyNetwork, transitions: Transitions, rng: np.random.Generator, /, **options: Any
) -> float:
    """Run behaviour cloning to its end on a network of the caller's, and return the last training loss."""
    cloning = BC(Problem(transitions.demos, transitions, None, rng), BCOptions(**options), network)
    while not cloning.finished:
        cloning.run_round()
    return cloning.metrics[-1]["training_loss"]
