"""Inverse RL by linear programming (Ng and Russell, 2000): the reward that makes the expert clearly optimal.

The paper assumes the expert's whole policy is known. Here the expert's action is its commonest one, and
only visited states earn a margin. Elsewhere the policy is a guess, which is replaced by each reward's
optimal policy for as long as that explains the demonstrations better. If the expert is not consistent,
margins may be negative, at twice the price.
"""

from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt
from scipy.spatial import KDTree

from irlkit.algorithms.best_response import MatchingOptions
from irlkit.algorithms.matching import FeatureMatching
from irlkit.algorithms.tabular_problem import TabularProblem, require_discounting, tabular_problem
from irlkit.data.demos import Demos
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError
from irlkit.models.features import dense
from irlkit.progress import progress_bar
from irlkit.tabular.margins import Comparisons, finite_reward, linear_weights, separating_weights
from irlkit.tabular.planning import policy_iteration
from irlkit.tabular.policy import always_best
from irlkit.tabular.resolvent import Resolvent
from irlkit.training.algorithm import Metrics, Problem, Result


class Options(MatchingOptions):
    method: Literal["finite", "linear", "sampled"] | None = None
    """The paper's three algorithms. By default finite, or linear where there are features, or sampled with
    a solver that steps the simulator."""
    penalty: NonNegativeFloat | None = None
    """The weight of the L1 penalty. For finite, by default just below where the reward vanishes; else 0."""
    max_iterations: PositiveInt | None = None
    """The most rounds: by default 30 for sampled with a tabular solver, and else 10."""

    def check(self, demos: Demos, task: Task | None) -> None:
        super().check(demos, task)
        solver = self.solver_for(demos, task).name
        if solver != "value-iteration" and self.method not in (None, "sampled"):
            raise IrlkitError(
                f"--method {self.method} needs a table to plan in. With the solver {solver}, use --method sampled."
            )
        if self.method == "finite" and (self.features is not None or self.per_action):
            raise IrlkitError(
                "--method finite gives each state its own reward, and takes no features. Use linear."
            )


def fit(problem: Problem, options: Options) -> Result | FeatureMatching:
    if (
        options.method == "sampled"
        or options.solver_for(problem.demos, problem.task).name != "value-iteration"
    ):
        return FeatureMatching(problem, options, _sampled_step, _nearest_policy, tabular_rounds=30)
    tabular = require_discounting(tabular_problem(problem, options))
    has_features = options.features is not None or options.per_action or tabular.mdp.features is not None
    method = options.method or ("linear" if has_features or tabular.mdp.grid else "finite")
    return _fit_margins(tabular.with_features("one-hot") if method == "finite" else tabular, options, method)


def _fit_margins(tabular: TabularProblem, options: Options, method: str) -> Result:
    counts, solve = tabular.counts, _finite if method == "finite" else _linear
    visited, commonest = counts.any(1, keepdims=True), always_best(counts)
    metrics: list[Metrics] = []
    policy, best, converged = np.where(visited, commonest, _first_guess(tabular)), None, False
    with progress_bar("Linear programs", None) as advance:
        while not converged and len(metrics) < (options.max_iterations or 10):
            weights, penalty = solve(tabular, policy, options.penalty)
            if converged := not weights.any():
                break
            planned = _optimal_policy(tabular, weights, preferred=policy)
            metrics.append(
                {"iteration": len(metrics) + 1, "penalty": penalty, "agreement": tabular.agreement(planned)}
            )
            improved = best is None or metrics[-1]["agreement"] > tabular.agreement(best[1])
            best = (weights, planned, penalty) if improved else best
            previous, policy = policy, np.where(visited, commonest, planned)
            converged = not improved or bool((policy == previous).all())
            advance()
    if best is None:
        raise _all_zeros(options.penalty)
    diagnostics = {"method": method, "converged": converged, "iterations": len(metrics), "penalty": best[2]}
    result = tabular.linear_result(best[0], best[1])
    diagnostics |= {"states_visited": int(visited.sum())} | result.diagnostics
    resolved = result.resolved | {"method": method, "penalty": best[2], "solver": "value-iteration"}
    return replace(result, metrics=metrics, diagnostics=diagnostics, resolved=resolved)


def _finite(tabular: TabularProblem, policy: np.ndarray, penalty: float | None) -> tuple[np.ndarray, float]:
    pairs = Comparisons.of(tabular.mdp, tabular.counts, per_action=False, guess=policy)
    consistent = bool(((tabular.counts > 0).sum(1) <= 1).all())
    for strict in (True, False) if consistent else (False,):
        reward, used = finite_reward(tabular.mdp, policy, pairs, tabular.discount, strict, penalty)
        if reward.any() or penalty:
            break
    return reward, used


def _linear(tabular: TabularProblem, policy: np.ndarray, penalty: float | None) -> tuple[np.ndarray, float]:
    features, discount = tabular.unit_features, tabular.discount
    pairs = Comparisons.of(tabular.mdp, tabular.counts, features.per_action)
    values = Resolvent(tabular.mdp, policy, discount).values(features.under(policy))
    immediate = dense(
        features.of_pairs(pairs.state, pairs.chosen) - features.of_pairs(pairs.state, pairs.other)
    )
    weights = linear_weights(immediate + discount * (pairs.outcomes @ values), pairs, penalty or 0.0)
    return weights / tabular.units, penalty or 0.0


def _sampled_step(matching: FeatureMatching) -> Metrics:
    """Do a round of the paper's third algorithm: find the weights with the best margins, and their optimal policy."""
    gaps = matching.gaps
    weights, lead = separating_weights(gaps)
    if not weights.any():
        if not matching.metrics:
            raise _all_zeros(None)
        matching.converged = True
        return {}
    gap = matching.mu_expert - matching.add_best_response(weights)
    is_known = np.linalg.norm(gaps - gap, axis=1).min() <= 1e-3 * np.linalg.norm(matching.mu_expert)
    matching.converged = bool(is_known)
    return {"lead": lead, "distance": float(np.linalg.norm(gap))}


def _nearest_policy(matching: FeatureMatching) -> Result:
    nearest, method = matching.nearest, {"method": "sampled"}
    result = matching.best_response.result_of(nearest)
    distance = float(np.linalg.norm(matching.mu_expert - nearest.feature_expectations))
    diagnostics = method | {"distance": distance} | result.diagnostics
    return replace(result, diagnostics=diagnostics, resolved=result.resolved | method)


def _first_guess(tabular: TabularProblem) -> np.ndarray:
    """Guess the policy in unvisited states: as in the nearest visited cell, or else towards where episodes end."""
    mdp, visited = tabular.mdp, np.flatnonzero(tabular.counts.any(1))
    if mdp.grid is not None:
        cells = mdp.grid.centres / (mdp.grid.high - mdp.grid.low)
        nearest = visited[KDTree(cells[visited]).query(cells)[1]]
        votes = np.resize(tabular.counts[nearest], mdp.available.shape) + 1.0
        return always_best(votes * mdp.available)
    last = tabular.last_steps
    likeliest = mdp.outcomes(last.state, last.executed).argmax(1)
    ends = np.isin(np.arange(mdp.n_states), np.where(last.view.has_next, last.next_state, likeliest))
    ends = ends + 1e-3 * mdp.is_terminal  # Where none of those can be reached, any ending will do.
    return always_best(policy_iteration(mdp, ends, tabular.discount, tolerance=1e-9).q)


def _optimal_policy(tabular: TabularProblem, weights: np.ndarray, preferred: np.ndarray) -> np.ndarray:
    """Plan for the weights. A linear program's reward is full of ties, which go to the `preferred` action."""
    plan = policy_iteration(tabular.mdp, tabular.features.reward(weights), tabular.discount, tolerance=1e-9)
    return always_best(plan.q + 1e-5 * np.abs(plan.values).max() * preferred)


def _all_zeros(penalty: float | None) -> IrlkitError:
    if penalty:
        return IrlkitError(f"At a penalty of {penalty:g} the reward is all zeros. Lower it, or leave it out.")
    return IrlkitError(
        "No reward of this form makes the expert's actions better than the others, so the answer would be all "
        "zeros. Try other features, or maxent, which allows for mistakes."
    )
