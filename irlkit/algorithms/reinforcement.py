"""A solver's rounds on one reward, with trials between them."""

from irlkit.models.reward import Reward
from irlkit.rl.base import Solver
from irlkit.training.algorithm import Algorithm, Metrics, Result
from irlkit.training.selection import Trials


class Reinforcement(Algorithm):
    remembered = "budget solver trials _ended_at"

    def __init__(self, solver: Solver, reward: Reward | None, trials: Trials) -> None:
        super().__init__()
        self.budget, self.solver, self.reward, self.trials = trials.budget, solver, reward, trials
        self._ended_at = -1
        """The ceiling at which it ran out of steps. A resumed run may have a higher one."""

    @property
    def finished(self) -> bool:
        return self._ended_at == self.budget.total or self.solver.settled or self.trials.has_settled

    @property
    def progress(self) -> tuple[int, int]:
        return self.budget.used, self.budget.total

    def result(self) -> Result:
        policy = self.trials.chosen or self.solver.policy()
        return Result(policy, self.metrics, self.trials.diagnostics(), env_steps=self.budget.used)

    def close(self) -> None:
        self.trials.close()
        self.solver.close()

    def _round(self) -> Metrics:
        row = self._work()
        return {"env_steps": self.budget.used} | row

    def _work(self) -> Metrics:
        solver, trials = self.solver, self.trials
        if row := solver.prepare(self.reward) or trials.open():
            return row
        row = solver.improve(self.reward, max(0, min(solver.round_steps, self.budget.left - trials.reserve)))
        if is_last := self.budget.left - trials.reserve < solver.smallest_round:
            self._ended_at = self.budget.total
        if not solver.settled and (is_last or trials.due):
            row |= trials.hold()
        return row
