"""Plain reinforcement learning: a solver, a fixed reward, and trials by that same reward."""

from functools import partial

import numpy as np

from irlkit.algorithms.base import Result
from irlkit.algorithms.trainer import Row, Trainer
from irlkit.algorithms.trials import Judge, Trials
from irlkit.data.demos import Demos
from irlkit.models.reward import Reward
from irlkit.solvers.base import Setup, Solver, Steps, checked_rewards


def returns_under(reward: Reward | None, discount: float, played: Demos) -> np.ndarray:
    """The environment's own are plain sums. A learned reward values an ending by its discount, so needs it here too."""
    if reward is None:
        return checked_rewards(played.returns, None)
    steps = played.transitions()
    return np.bincount(steps.episode, discount**steps.time * Steps.of(steps).paid(reward, discount))


class Reinforcement(Trainer):
    remembered = "budget solver trials _ended_at"

    def __init__(
        self, setup: Setup, solver: Solver, reward: Reward | None, judge: Judge | None = None
    ) -> None:
        super().__init__()
        self.budget, self.solver, self.reward = setup.budget, solver, reward
        self.trials = Trials(setup, solver, judge or partial(returns_under, reward, solver.discount))
        self._try_the_start = setup.start is not None
        self._ended_at = -1
        """The ceiling at which it ran out of steps. A resumed run may have a higher one."""

    @property
    def finished(self) -> bool:
        return self._ended_at == self.budget.total or self.solver.settled

    @property
    def progress(self) -> tuple[int, int]:
        return self.budget.used, self.budget.total

    def result(self) -> Result:
        trials = self.trials
        diagnostics = {
            "rounds": len(self.metrics),
            "trial_score": trials.chosen_score,
            "policy_from_step": trials.chosen_at,
        }
        return Result(
            trials.chosen or self.solver.policy(), self.metrics, diagnostics, env_steps=self.budget.used
        )

    def close(self) -> None:
        self.trials.close()
        self.solver.close()

    def _round(self) -> Row:
        solver, trials = self.solver, self.trials
        if solver.prepare(self.reward):
            return {"env_steps": self.budget.used, "stage": "pre-training"}
        if self._try_the_start and trials.chosen is None and (row := trials.hold()):
            return {"env_steps": self.budget.used} | row
        row = solver.improve(self.reward, min(solver.round_steps, self.budget.left - trials.reserve))
        if is_last := self.budget.left - trials.reserve < solver.smallest_round:
            self._ended_at = self.budget.total
        if not solver.settled and (is_last or trials.due):
            row |= trials.hold()
        return {"env_steps": self.budget.used} | row
