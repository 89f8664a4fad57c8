"""Telling demonstrated steps from the learner's. Its logit estimates log ρ_E / ρ_π, the ratio of their occupancies.

A termination leads to an absorbing state (Kostrikov et al., 2019), where an agent stays for 1 / (1 − γ)
steps on average. That state is a single point, so its ratio is counted rather than learned, and the network
is left with the ratio among the living steps.
"""

import copy
import math
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from irlkit.algorithms.adversarial.core import Imitation, ImitationOptions, open_learner, with_likely_endings
from irlkit.algorithms.adversarial.pool import Pool
from irlkit.data.batch import Batch
from irlkit.errors import Diverged, IrlkitError
from irlkit.models.encoder import as_tensors, has_images
from irlkit.models.examples import sample_of
from irlkit.models.networks import check_sane, seeded
from irlkit.models.neural_reward import ENDINGS_KEPT, SUREST, NeuralReward, RewardNetwork, spacing_of
from irlkit.models.reward import Reads
from irlkit.rl.off_policy import OffPolicySolver
from irlkit.training.algorithm import Metrics, Problem, Result

_FIRST_UPDATES = 100
"""So that the critic warms up on a reward that already means something."""
_ENDING_WEIGHT = 30.0
"""How much more the absorbing state's log-ratio counts. At 1, lingering pays almost as well as finishing."""
_LONG_MEMORY = 100_000


class AdversarialOptions(ImitationOptions):
    hidden: tuple[PositiveInt, ...] = (64, 64)
    """The widths of the discriminator's hidden layers."""
    learning_rate: PositiveFloat = 1e-3
    """The discriminator's step size."""
    batch_size: PositiveInt | None = None
    """Steps of each side in one update of the discriminator. By default 256, or 32 for images."""
    updates: NonNegativeFloat | None = None
    """Of the discriminator, for each 1,000 steps. By default 4, or 16 with an off-policy solver."""
    gradient_penalty: NonNegativeFloat = 12.0
    """The weight of the logit's mean squared slope, which keeps the discriminator smooth."""
    absorbing: bool = True
    """Learn what ending an episode is worth. Without this, the reward's sign decides whether to survive."""


def absorbed_share(terminations: float, steps: float, discount: float) -> float:
    stay = terminations / (1 - discount)
    return stay / (stay + steps)


class Adversarial(Imitation, ABC):
    remembered = "_models _optimiser _pool _rng _owed"
    is_signal: bool
    """Whether the network only steers the learner, and is no reward to take elsewhere."""

    def __init__(self, problem: Problem, options: AdversarialOptions, reads: Reads) -> None:
        if "a" in reads and not problem.demos.has_actions:
            raise IrlkitError(f"--reads {reads} needs actions, and these demonstrations hold states only.")
        problem = with_likely_endings(problem)
        super().__init__(*open_learner(problem, options, starts_cold=not self.is_signal))
        solver, shown = self.learner, problem.transitions
        self.options, self._rng = options, np.random.default_rng([options.seed, *b"discriminator"])
        self._shown = shown.with_known_outcome() if "s'" in reads or not self.is_signal else shown
        if not len(self._shown):
            raise IrlkitError(
                "No demonstrated step has its next observation, and this discriminator reads that."
            )
        self._shown_absorbed = absorbed_share(
            shown.demos.table["terminated"].sum(), shown.demos.steps, solver.discount
        )
        with seeded(options.seed):
            self.network = RewardNetwork(
                solver.sampler.observation_space, solver.sampler.action_space, reads, options.hidden
            )
            sample = sample_of(shown, self._rng)
            self.network.adapt(sample.obs, sample.clipped_acts)
            self._models = nn.ModuleList([self.network, *self._more_networks()]).to(solver.device)
        self._optimiser = torch.optim.Adam(self._models.parameters(), options.learning_rate, fused=True)
        if replays := isinstance(solver, OffPolicySolver):
            solver.reward_unit = 1.0  # A logit has its own, which the untrained network does not show yet.
        # A replayed step, and a reward that is to be reused, must be judged right long after the learner moved on.
        remembers = replays or not self.is_signal
        self._pool = Pool(_LONG_MEMORY if remembers else 2 * solver.round_steps, remembers)
        self._updates_a_step = ((16 if replays else 4) if options.updates is None else options.updates) / 1000
        self._batch_size = options.batch_size or (32 if has_images(shown.demos.observation_space) else 256)
        self._owed = float(_FIRST_UPDATES * bool(self._updates_a_step))
        self._row: Metrics = {}
        self.reward, solver.watcher = NeuralReward(self.network, solver.discount, self.is_signal), self._watch

    def result(self) -> Result:
        reward = NeuralReward(copy.deepcopy(self.network).cpu(), self.solver.discount, self.is_signal)
        result = super().result()
        what = (
            "a training signal, not a recovered reward" if self.is_signal else "unshaped, and fit to train on"
        )
        return replace(result, reward=reward, diagnostics=result.diagnostics | {"reward": what})

    def _work(self) -> Metrics:
        self._row = {}
        row = super()._work()
        check_sane(self._models)
        return row | self._row

    def _watch(self, steps: Batch) -> None:
        self._pool.add(steps, self._rng)
        if self._pool.seen < min(self.learner.round_steps, self.budget.total // 10):
            return
        updates, self._owed = divmod(self._owed + len(steps) * self._updates_a_step, 1)
        if updates and not self._optimiser.state and not self.is_signal:
            self._widen_scales()
        for _ in range(int(updates)):
            self._update()
        if updates and self.options.absorbing:
            self._count_endings()

    def _count_endings(self) -> None:
        theirs = self._shown_absorbed
        ours = absorbed_share(self._pool.terminated.sum(), len(self._pool), self.solver.discount)
        log_ratio = math.log(theirs / (ours or 1e-9)) if theirs else -math.inf
        self.network.absorbing.fill_(float(np.clip(_ENDING_WEIGHT * log_ratio, -SUREST, SUREST)))
        self.network.offset.fill_(math.log((1 - theirs) / (1 - ours)))
        if theirs and not self.network.absorbs:
            self._note_where_it_ends()
        self.network.absorbs.fill_(True)

    def _note_where_it_ends(self) -> None:
        every, network, device = self._shown.demos.transitions(), self.network, self.learner.device
        last, usual = (
            steps[np.linspace(0, len(steps) - 1, ENDINGS_KEPT).round().astype(int)]
            for steps in (every[every.terminated], self._shown)
        )
        network.endings = network.encoder(as_tensors(last.next_obs, device))
        network.spacing = spacing_of(network.encoder(as_tensors(usual.obs, device)))

    def _widen_scales(self) -> None:
        """A fresh agent will start where this one did, so the reward must have a slope there too."""
        sample = self._pool.sample(self._batch_size, self._rng).obs
        self.network.encoder.track(as_tensors(sample, self.learner.device), share=0.5)

    def _update(self) -> None:
        shown = self._shown[self._rng.integers(len(self._shown), size=self._batch_size)].batch()
        own = self._pool.sample(self._batch_size, self._rng)
        steps = Batch.concatenate(
            [shown, own] if self._shown.demos.has_actions else [replace(shown, actions=own.actions), own]
        )
        inputs = self.network.inputs(steps.obs, steps.actions, steps.next_obs).requires_grad_()
        logits = self._logits(steps, inputs)
        expert, learner = logits.chunk(2)
        loss = functional.softplus(-expert).mean() + functional.softplus(learner).mean()
        (slopes,) = torch.autograd.grad(logits.sum(), inputs, create_graph=True)
        penalty = self._roughness(slopes)
        self._optimiser.zero_grad()
        (loss + self.options.gradient_penalty * penalty).backward()
        self._optimiser.step()
        accuracy = ((expert > 0).float().mean() + (learner <= 0).float().mean()) / 2
        self._row = {"discriminator_loss": loss.item(), "discriminator_accuracy": accuracy.item()}
        if not math.isfinite(self._row["discriminator_loss"]):
            raise Diverged("the discriminator's loss is not finite")

    def _roughness(self, slopes: Tensor) -> Tensor:
        """A mean, so that few inputs are each held smoother. Otherwise lingering on the shown path would pay."""
        return slopes.square().mean()

    def _more_networks(self) -> list[nn.Module]:
        return []

    @abstractmethod
    def _logits(self, steps: Batch, inputs: Tensor) -> Tensor:
        """log D − log(1 − D) for each step. `inputs` are the reward network's."""
