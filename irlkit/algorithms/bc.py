"""Behaviour cloning: minimise −log π(a | s) over the demonstrated steps.

Training has two stages. The first holds some episodes out and runs until `EarlyStopping` ends it. The
second takes in every episode and runs for as long again, while the learning rate falls to zero. So the
data decide how long to train, and none of them are wasted.

Where the first stage gets most steps nearly right, the large errors are at the expert's switches. Squared error would
blur those and bend the policy around them, so the second stage then uses Huber's loss.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from pydantic import Field, PositiveInt
from scipy.special import entr

from irlkit.algorithms.cloning import CloningOptions, CloningSetup, OfflineCloningOptions
from irlkit.data.availability import MASK
from irlkit.data.spaces import leaves
from irlkit.data.transitions import Transitions
from irlkit.errors import Diverged, IrlkitError
from irlkit.models.encoder import Tensors, training_mode
from irlkit.models.examples import Examples, sample_for
from irlkit.models.heads import CategoricalHead, GaussianHead, Style
from irlkit.models.network_options import MemoryOptions
from irlkit.models.networks import threads_for
from irlkit.models.neural_policy import PolicyNetwork, cloning_loss
from irlkit.models.policy import Policy
from irlkit.training.adam import Adam
from irlkit.training.algorithm import Algorithm, Metrics, Problem, Result
from irlkit.training.stopping import EarlyStopping

_FINAL_ROUNDS = 10
_UPDATES_PER_ROOT_CHOICE, _UPDATES_PER_ROOT_NUMBER = 2, 20
_RANGE_OF_MIN_UPDATES = (125, 5000)
PREDICTABLE_ERROR = 0.05
"""Actions are predictable if the median held-out step's error is below this share of their variance."""
_LEAST_CHANCE_LOSS = 0.01
"""That of an action that never changes would be zero."""


class LikelihoodOptions(CloningOptions, MemoryOptions):
    holdout: float = Field(default=0.1, ge=0, lt=1)
    """The share of episodes held out to decide when to stop. With 0, all of max-updates are made."""
    mixture: PositiveInt = 1
    """Gaussians for each continuous action. With several, it acts on one mode rather than on their mean."""

    def head_form(self, action_space: Space) -> tuple[Style, int]:
        return "plain", self.mixture

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        super().check_spaces(observation_space, action_space)
        if self.mixture > 1 and not any(isinstance(leaf, Box) for leaf in leaves(action_space).values()):
            raise IrlkitError(
                "--mixture is for continuous actions. Discrete ones are never averaged, so leave it out."
            )


class BCOptions(LikelihoodOptions, OfflineCloningOptions):
    pass


def _robust_loss(network: PolicyNetwork, features: torch.Tensor, targets: Tensors) -> torch.Tensor:
    """The cloning loss, with Huber's in place of a plain Gaussian's squared error."""
    terms = []
    for path, outputs in network.outputs(features, targets.get(MASK)).items():
        head = network.heads[path]
        terms.append((head.huber_loss if type(head) is GaussianHead else head.loss)(outputs, targets[path]))
    return sum(terms[1:], terms[0])


class BC(Algorithm):
    Options = BCOptions
    options: BCOptions

    def __init__(self, problem: Problem, options: BCOptions, network: PolicyNetwork | None = None) -> None:
        """A given `network` is trained in place, from whatever weights it has, and ends up on the CPU."""
        super().__init__(options)
        self.rng = problem.rng
        self.setup = setup = CloningSetup(problem.transitions, options, self.rng, network)
        self.network = setup.network.to(setup.device)
        self._training, held_out = setup.transitions.split(options.holdout, self.rng)
        self._held_out = sample_for(self.network, held_out, self.rng)
        self._held_out_steps = len(held_out)
        self.stopping = EarlyStopping(
            self.network, self._chance_loss(), self._min_updates(), slow_start=400 if setup.is_heavy else 1500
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
        with threads_for(self.setup.is_heavy):
            metrics = self._search() if self._final_updates is None else self._anneal(self._final_updates)
        return {"updates": self.updates} | metrics

    def policy(self) -> Policy:
        return self.setup.policy(self.network)

    def result(self) -> Result:
        diagnostics = {
            "updates": self.updates,
            "device": str(self.setup.device),
            **self._diagnostics,
            **self.setup.diagnostics,
        }
        return Result(self.policy(), self.metrics, diagnostics)

    def _search(self) -> Metrics:
        """A round of the first stage. When that ends, the chosen weights are in place."""
        (training, held_out), stopping = self._search_examples, self.stopping
        ceiling = max(self.options.max_updates // 2, 1)
        # About an epoch, so that large data sets are not judged on noise.
        interval = int(
            np.clip(len(self._training) // self.setup.batch_size, 25, 100 if self.setup.is_heavy else 1000)
        )
        count = min(max(interval, stopping.updates // 8), ceiling - stopping.updates)
        training_loss = self._train(training, np.ones(count))
        losses, metrics = self._validate(held_out)
        stopping.observe(count, training_loss, losses)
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
            sample = self._examples(sample_for(self.network, self.setup.transitions, self.rng))
            for path, (outputs, targets) in sample.predictions().items():
                self.network.heads[path].calibrate(outputs, targets)
            self.network.cpu()
        return {"stage": "final", "training_loss": training_loss}

    def _train(self, examples: Examples, rates: np.ndarray) -> float:
        """Make one update for each rate, given as a share of the learning rate. Returns the mean loss."""
        network = self.network
        is_predictable = self._diagnostics.get("held_out_median_error", math.inf) < PREDICTABLE_ERROR
        objective = _robust_loss if is_predictable else cloning_loss
        total = torch.zeros((), device=self.setup.device)
        with training_mode(network):
            for rate in rates.tolist():
                loss = objective(network, *examples.random_batch(self.setup.batch_size, self.rng))
                self.optimizer.minimize(loss, self.setup.learning_rate * rate)
                total += loss.detach()
        self.updates += len(rates)
        if not math.isfinite(mean_loss := total.item() / len(rates)):
            raise Diverged(f"the loss is not finite after {self.updates:,} updates")
        return mean_loss

    def _validate(self, examples: Examples) -> tuple[np.ndarray, Metrics]:
        """The loss on each of ten stretches of the held-out steps, and the metrics of them all."""
        losses, errors = [], []
        for path, (outputs, targets) in examples.predictions().items():
            head, stretches = self.network.heads[path], min(len(outputs), 10)
            pairs = zip(outputs.tensor_split(stretches), targets.tensor_split(stretches), strict=True)
            losses.append([head.loss(*pair).item() for pair in pairs])
            errors.append(head.errors(outputs, targets).cpu().numpy())
        total, by_step = np.sum(losses, 0), np.mean(errors, 0)
        return total, {
            "held_out_loss": float(total.mean()),
            "held_out_error": float(by_step.mean()),
            "held_out_median_error": float(np.median(by_step)),
        }

    @cached_property
    def _search_examples(self) -> tuple[Examples, Examples]:
        return self._examples(self._training), self._examples(self._held_out)

    @cached_property
    def _all_examples(self) -> Examples:
        return self._examples(self.setup.transitions)

    def _examples(self, transitions: Transitions) -> Examples:
        return self.setup.examples(transitions, self.options.sequence_length)

    def _chance_loss(self) -> float:
        """The loss of ignoring the observation: the entropy of discrete actions, and 1 for standardised ones."""
        actions, total = self.setup.transitions.expert_acts, 0.0
        for path, head in self.network.heads.items():
            if isinstance(head, CategoricalHead):
                columns = actions[path].reshape(-1, head.numbers).T
                total += float(
                    np.mean(
                        [entr(np.unique(each, return_counts=True)[1] / len(each)).sum() for each in columns]
                    )
                )
            else:
                total += 1.0
        return max(total, _LEAST_CHANCE_LOSS)

    def _min_updates(self) -> float:
        """Control needs continuous actions to be more precise than the held-out loss shows, so they get more."""
        numbers = sum(head.numbers for head in self.network.heads.values() if isinstance(head, GaussianHead))
        rate = max(_UPDATES_PER_ROOT_CHOICE, _UPDATES_PER_ROOT_NUMBER * math.sqrt(numbers))
        return float(np.clip(rate * math.sqrt(len(self.setup.transitions)), *_RANGE_OF_MIN_UPDATES))

    def _new_optimizer(self) -> Adam:
        has_rare_huge_gradients = self.network.memory or self.network.components > 1
        return Adam(self.network, self.options.weight_decay, 1.0 if has_rare_huge_gradients else None)
