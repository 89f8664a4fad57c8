"""The loop: choose weights, find the best response to them, and see how near it comes to the expert."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from irlkit.algorithms.find_model import ModelOptions
from irlkit.algorithms.matching.responses import BestResponse, Response
from irlkit.algorithms.matching.tables import Planner, Simulator
from irlkit.algorithms.needs import a_model
from irlkit.algorithms.tabular_problem import place, require_discounting
from irlkit.data.demos import Demos
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError
from irlkit.models.linear_reward import check_named_fit
from irlkit.rl import SOLVERS, SolverKind, SolverName, usual_deep_solver
from irlkit.training.algorithm import Algorithm, Metrics, Problem, Result, SolverChoice

_DEEP_ROUNDS = 10
_TABULAR_STEPS_A_ROUND = 60_000


class MatchingOptions(ModelOptions, SolverChoice):
    solver: SolverName | None = None
    """What finds each round's policy. By default value-iteration where a table fits the task, else ppo."""

    def solver_for(self, demos: Demos, task: Task | None) -> SolverKind:
        if self.solver or task is None or not self._lack_of_a_table(demos, task):
            return SOLVERS[self.solver or "value-iteration"]
        with task.make() as env:
            actions = env.action_space
        return SOLVERS[usual_deep_solver(actions)]

    def check(self, demos: Demos, task: Task | None) -> None:
        super().check(demos, task)
        kind = self.solver_for(demos, task)
        if kind.name != "value-iteration" and task is None:
            raise IrlkitError(
                f"The solver {kind.name} needs a simulator. Name one with --env, or use value-iteration."
            )
        if kind.family != "tabular":
            assert task is not None
            check_named_fit(self.features, demos.observation_space)
            kind.implementation.Options.checked(self.solver_options)
            with task.make() as env:
                kind.check_actions(env.action_space)
        elif self.solver_options:
            raise IrlkitError(f"--solver-options go with a deep solver, and {kind.name} takes none.")
        elif lack := self._lack_of_a_table(demos, task):
            raise IrlkitError(f"The solver {kind.name} needs {lack}. Leave --solver out, to have a deep one.")

    def _lack_of_a_table(self, demos: Demos, task: Task | None) -> str | None:
        return a_model(demos, {"mdp"} if self.mdp is not None else {"env"} if task else set())


class Matching(Algorithm):
    remembered = "responder _responses converged"

    def __init__(
        self, problem: Problem, options: MatchingOptions, rounds: int | None, usual_rounds: int
    ) -> None:
        super().__init__()
        kind = options.solver_for(problem.demos, problem.task)
        self._rounds = rounds or (usual_rounds if kind.family == "tabular" else _DEEP_ROUNDS)
        self.responder, self._kind = _open_responder(problem, options, kind, self._rounds), kind
        self.expert = self.responder.expert.expectations
        self.responses: list[Response] = []
        self.converged = False

    @property
    def finished(self) -> bool:
        return self.converged or len(self.metrics) >= self._rounds or self.responder.is_spent

    @property
    def progress(self) -> tuple[int, int]:
        return len(self.metrics), self._rounds

    @property
    def gaps(self) -> np.ndarray:
        """μ_E − μⱼ, for each policy so far."""
        return self.expert - np.array([response.expectations for response in self.responses])

    @property
    def nearest(self) -> Response:
        return self.responder.expert.most_alike(self.responses[1:])

    def close(self) -> None:
        self.responder.close()

    def completed(self, result: Result, **diagnostics: Any) -> Result:
        # A deep learner's own noise keeps it from converging, so running out of rounds is its normal end.
        verdict = {"converged": self.converged} if self._kind.family == "tabular" or self.converged else {}
        diagnostics = verdict | {"iterations": len(self.metrics)} | diagnostics | result.diagnostics
        resolved = result.resolved | {"solver": self._kind.name}
        return replace(result, metrics=self.metrics, diagnostics=diagnostics, resolved=resolved)

    def _round(self) -> Metrics | None:
        if not self.responses:
            self.responses.append(self.responder.random())
        row = self._iterate()
        return row and {"iteration": len(self.metrics) + 1} | row | {"env_steps": self.responder.env_steps}

    @abstractmethod
    def _iterate(self) -> Metrics | None:
        """Add a response, unless there is nothing left to gain."""

    @property
    def _responses(self) -> list[dict[str, Any]]:
        return [vars(response) for response in self.responses]

    @_responses.setter
    def _responses(self, saved: list[dict[str, Any]]) -> None:
        self.responses = [Response(**fields) for fields in saved]


def _open_responder(
    problem: Problem, options: MatchingOptions, kind: SolverKind, rounds: int
) -> BestResponse:
    if kind.family != "tabular":
        from irlkit.algorithms.matching.networks import DeepLearner

        return DeepLearner(problem, options, kind, options.solver_options, rounds)
    setting = require_discounting(place(problem, options, only_shape=kind.name != "value-iteration"))
    if kind.name == "value-iteration":
        return Planner(setting)
    assert problem.task is not None
    steps = _TABULAR_STEPS_A_ROUND if options.steps is None else options.steps // (rounds + 1)
    if steps < 10:
        raise IrlkitError(
            f"{options.steps:,} steps are too few for {rounds} rounds. Raise --steps, or lower --max-iterations."
        )
    return Simulator(setting, problem.task.make(), kind.name == "sarsa", steps, options.seed, options.steps)
