"""What apprenticeship and the sampled lp share: a growing set of best responses to linear rewards."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from irlkit.algorithms.best_response import (
    BestResponse,
    MatchingOptions,
    PlannedBestResponse,
    Response,
    TDBestResponse,
)
from irlkit.algorithms.tabular_problem import require_discounting, tabular_problem
from irlkit.rl import SolverSpec
from irlkit.stateful import State
from irlkit.training.algorithm import Algorithm, Metrics, Problem, Result

_DEEP_ROUNDS = 10


class FeatureMatching(Algorithm):
    """The policies so far, the first of which is random, and their feature expectations beside the expert's.

    A method gives its `step`, which chooses weights and adds the best response to them, and its `result`.
    """

    transient = ("max_rounds",)

    def __init__(
        self,
        problem: Problem,
        options: MatchingOptions,
        step: Callable[["FeatureMatching"], Metrics],
        result: Callable[["FeatureMatching"], Result],
        tabular_rounds: int,
    ) -> None:
        super().__init__(options)
        self._step, self._result = step, result
        self._solver = options.solver_for(problem.demos, problem.task)
        self.max_rounds = options.max_iterations or (
            tabular_rounds if self._solver.family == "tabular" else _DEEP_ROUNDS
        )
        self.best_response = _best_response(problem, options, self._solver, self.max_rounds)
        self.mu_expert = self.best_response.expert.feature_expectations
        self.is_exact = self._solver.name == "value-iteration"
        self.responses: list[Response] = []
        self.converged = False

    def step(self) -> Metrics:
        if not self.responses:
            self.responses.append(self.best_response.random())
        if not (metrics := self._step(self)):
            return {}
        return {"iteration": self.progress[0], **metrics, "env_steps": self.best_response.env_steps}

    def result(self) -> Result:
        result = self._result(self)
        # A deep learner's own noise keeps it from converging, so running out of rounds is its normal end.
        convergence = (
            {"converged": self.converged} if self._solver.family == "tabular" or self.converged else {}
        )
        diagnostics = convergence | {"iterations": len(self.metrics)} | result.diagnostics
        resolved = result.resolved | {"solver": self._solver.name}
        return replace(result, metrics=self.metrics, diagnostics=diagnostics, resolved=resolved)

    def add_best_response(self, weights: np.ndarray) -> np.ndarray:
        """Add the best policy for the reward weights · φ, and return its feature expectations."""
        self.responses.append(self.best_response(weights))
        return self.responses[-1].feature_expectations

    @property
    def feature_expectations(self) -> np.ndarray:
        return np.array([response.feature_expectations for response in self.responses])

    @property
    def gaps(self) -> np.ndarray:
        """μ_E − μⱼ, for each policy so far."""
        return self.mu_expert - self.feature_expectations

    @property
    def nearest(self) -> Response:
        return self.best_response.expert.nearest(self.responses[1:])

    @property
    def progress(self) -> tuple[int, int]:
        return max(len(self.responses) - 1, 0), self.max_rounds

    @property
    def finished(self) -> bool:
        return self.converged or self.progress[0] >= self.max_rounds or self.best_response.is_exhausted

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state | {"responses": [Response(*fields) for fields in state["responses"]]})

    def close(self) -> None:
        if self.best_response.collector:
            self.best_response.collector.close()


def _best_response(
    problem: Problem, options: MatchingOptions, solver: SolverSpec, rounds: int
) -> BestResponse:
    if solver.family != "tabular":
        from irlkit.algorithms.deep_response import DeepBestResponse

        return DeepBestResponse(problem, options, solver, rounds)
    is_exact = solver.name == "value-iteration"
    tabular = require_discounting(tabular_problem(problem, options, only_shape=not is_exact))
    if is_exact:
        return PlannedBestResponse(tabular)
    assert problem.task is not None
    return TDBestResponse(tabular, problem.task, solver.name == "sarsa", options.steps, rounds, options.seed)
