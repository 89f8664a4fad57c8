"""Behaviour cloning: minimise −log π(a | s) over the demonstrated steps.

Training has two stages. The first holds some episodes out and runs until `StoppingRule` ends it. The
second takes in every episode and runs for as long again, while the learning rate falls to zero. So the
data decide how long to train, and none of them are wasted.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from irlkit.algorithms.base import Config, Problem, Result
from irlkit.algorithms.stopping import StoppingRule
from irlkit.data.spaces import category_ranges, leaves
from irlkit.data.transitions import Transitions
from irlkit.errors import IrlkitError
from irlkit.models.encoder import Tensors, as_tensors, has_images
from irlkit.models.examples import Examples, sample_of
from irlkit.models.networks import Activation, choose_device, is_heavy, reproducibly, threads_for
from irlkit.models.neural_policy import NeuralPolicy, PolicyNetwork
from irlkit.progress import progress_bar

MAX_CATEGORIES = 50_000
"""Each is an input or output of the network."""


class Options(Config):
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


def fit(problem: Problem, options: Options) -> Result:
    demos = problem.demos
    for space in (demos.observation_space, demos.action_space):
        for leaf in leaves(space).values():
            if not isinstance(leaf, Box) and (count := category_ranges(leaf)[1].sum()) > MAX_CATEGORIES:
                raise IrlkitError(
                    f"{leaf} has {count:,} values, and cloning takes {MAX_CATEGORIES:,}. If they are quantities, "
                    "import them with --obs-space continuous or --action-space continuous."
                )
    with reproducibly(options.seed):
        network = PolicyNetwork(
            demos.observation_space, demos.action_space, options.hidden, options.activation
        )
    sample = sample_of(problem.transitions, problem.rng)
    network.adapt(as_tensors(sample.observations), as_tensors(sample.expert_actions))
    cloner = Cloner(network, options, problem.rng)
    diagnostics = cloner.train(problem.transitions)
    return Result(NeuralPolicy(network), cloner.metrics, diagnostics)


def cloning_loss(network: PolicyNetwork, features: Tensor, targets: Tensors) -> Tensor:
    """Cross-entropy for discrete actions; squared error, the Gaussian's log-likelihood, for continuous."""
    outputs = network.outputs(features)
    first, *others = (head.loss(outputs[path], targets[path]) for path, head in network.heads.items())
    return sum(others, first)


class Cloner:
    """Trains a network in place, from whatever weights it has."""

    def __init__(self, network: PolicyNetwork, options: Options, rng: np.random.Generator) -> None:
        self.network, self.options, self.rng = network, options, rng
        self.batch_size = options.batch_size or (64 if has_images(network.observation_space) else 256)
        self.heavy = is_heavy(network, self.batch_size)
        self.device = choose_device(options.device, self.heavy)
        self.metrics: list[dict[str, Any]] = []
        self.updates = 0

    def train(self, transitions: Transitions) -> dict[str, Any]:
        training, held_out = transitions.split(self.options.holdout, self.rng)
        with threads_for(self.heavy), progress_bar("Cloning", None) as self._advance:
            self.network.to(self.device)
            diagnostics: dict[str, Any] = {}
            remaining = self.options.max_updates
            if len(held_out):
                remaining, diagnostics = self._search(training, held_out)
            self._anneal(self._examples(transitions), remaining)
            self._calibrate(self._examples(sample_of(transitions, self.rng)))
            self.network.cpu()
        return {"updates": self.updates, "device": str(self.device), **diagnostics}

    def _search(self, training: Transitions, held_out: Transitions) -> tuple[int, dict[str, Any]]:
        """Leaves the chosen weights in place, and returns how many updates they took."""
        examples, check = self._examples(training), self._examples(sample_of(held_out, self.rng))
        optimiser, ceiling = self._optimiser(), max(self.options.max_updates // 2, 1)
        rule = StoppingRule(self.network, min_updates=400 if self.heavy else 1500)
        # About an epoch, so that large data sets are not judged on noise.
        interval = int(np.clip(len(training) // self.batch_size, 25, 100 if self.heavy else 1000))
        while not rule.stopped and rule.updates < ceiling:
            count = min(max(interval, rule.updates // 8), ceiling - rule.updates)
            training_loss = self._update(examples, optimiser, np.ones(count))
            losses, error = self._measure(check)
            self._log("search", training_loss, held_out_loss=float(losses.mean()), held_out_error=error)
            rule.observe(count, losses)
        losses, error = self._measure(check)
        return rule.updates, {
            "converged": rule.stopped is not None,
            "stopped_by": rule.stopped or "max_updates",
            "held_out_steps": len(held_out),
            "held_out_loss": float(losses.mean()),
            "held_out_error": error,
        }

    def _anneal(self, examples: Examples, total: int) -> None:
        optimiser = self._optimiser()
        for rates in np.array_split(np.linspace(1, 0, total, endpoint=False), min(total, 10)):
            self._log("final", self._update(examples, optimiser, rates))

    def _update(self, examples: Examples, optimiser: torch.optim.Optimizer, rates: np.ndarray) -> float:
        """One update for each rate, given as a share of the learning rate."""
        total = torch.zeros((), device=self.device)
        for rate in rates.tolist():
            loss = cloning_loss(self.network, *examples.random_batch(self.batch_size, self.rng))
            optimiser.param_groups[0]["lr"] = self.options.learning_rate * rate
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.detach()
        self.updates += len(rates)
        mean_loss = total.item() / len(rates)
        if not math.isfinite(mean_loss):
            raise IrlkitError(f"Training diverged within {self.updates} updates. Lower --learning-rate.")
        self._advance(len(rates), f"loss {mean_loss:.4f}")
        return mean_loss

    def _measure(self, examples: Examples) -> tuple[np.ndarray, float]:
        """The loss on each of ten stretches of the examples, and the mean error."""
        losses, errors = [], []
        for path, (outputs, targets) in examples.predictions().items():
            head, stretches = self.network.heads[path], min(len(outputs), 10)
            pairs = zip(outputs.tensor_split(stretches), targets.tensor_split(stretches), strict=True)
            losses.append([head.loss(*pair).item() for pair in pairs])
            errors.append(head.errors(outputs, targets).mean().item())
        return np.sum(losses, 0), float(np.mean(errors))

    def _calibrate(self, examples: Examples) -> None:
        for path, (outputs, targets) in examples.predictions().items():
            self.network.heads[path].calibrate(outputs, targets)

    def _examples(self, transitions: Transitions) -> Examples:
        return Examples(self.network, transitions, self.device)

    def _optimiser(self) -> torch.optim.Optimizer:
        rate, decay = self.options.learning_rate, self.options.weight_decay
        return torch.optim.AdamW(self.network.parameters(), rate, weight_decay=decay, fused=True)

    def _log(self, stage: str, training_loss: float, **held_out: float) -> None:
        self.metrics.append(
            {"updates": self.updates, "stage": stage, "training_loss": training_loss, **held_out}
        )
