"""Inverse RL by linear programming (Ng and Russell, 2000): the reward that makes the expert clearly optimal.

The paper assumes the expert's whole policy is known. Here the expert's action is its commonest one, and
only visited states earn a margin. Elsewhere the policy is a guess, which is replaced by each reward's
optimal policy for as long as that explains the demonstrations better. If the expert is not consistent,
margins may be negative, at twice the price.
"""

from typing import Any, Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt
from scipy.spatial import KDTree

from irlkit.algorithms.base import Problem, Result
from irlkit.algorithms.tabular.margins import Comparisons, finite_reward, linear_weights, separating_weights
from irlkit.algorithms.tabular.options import ModelOptions
from irlkit.algorithms.tabular.responses import Expert, SolverName, open_responder
from irlkit.algorithms.tabular.setting import Setting, place, require_discounting
from irlkit.errors import IrlkitError
from irlkit.models.features import dense
from irlkit.models.reward_forms import LinearForm
from irlkit.models.tabular_policy import TabularPolicy, always_best
from irlkit.models.tabular_reward import TabularReward
from irlkit.progress import progress_bar
from irlkit.solvers.planning import policy_iteration
from irlkit.solvers.resolvent import Resolvent


class Options(ModelOptions):
    method: Literal["finite", "linear", "sampled"] | None = None
    """The paper's three algorithms. By default finite, or linear where there are features, or sampled with
    a solver that steps the simulator."""
    penalty: NonNegativeFloat | None = None
    """The weight of the L1 penalty. For finite, by default just below where the reward vanishes; else 0."""
    solver: SolverName = "value-iteration"
    """For sampled: value-iteration plans exactly in the model; the others step the simulator."""
    max_iterations: PositiveInt | None = None
    """A ceiling on rounds: by default 30 for sampled, and 10 for settling the unvisited states."""


def fit(problem: Problem, options: Options) -> Result:
    simulated = options.solver != "value-iteration"
    if simulated and options.method not in (None, "sampled"):
        raise IrlkitError(f"The solver {options.solver} goes with --method sampled.")
    if options.method == "finite" and (options.features is not None or options.per_action):
        raise IrlkitError(
            "--method finite gives each state its own reward, and takes no features. Use linear."
        )
    setting = require_discounting(place(problem, options, only_shape=simulated))
    has_features = options.features is not None or options.per_action or setting.mdp.features is not None
    method = options.method or (
        "sampled" if simulated else "linear" if has_features or setting.mdp.grid else "finite"
    )
    if method == "sampled":
        return _fit_sampled(problem, setting, options)
    return _fit_margins(setting.with_features("one-hot") if method == "finite" else setting, options, method)


def _fit_margins(setting: Setting, options: Options, method: str) -> Result:
    counts, solve = setting.counts, _finite if method == "finite" else _linear
    visited, commonest = counts.any(1, keepdims=True), always_best(counts)
    metrics: list[dict[str, Any]] = []
    policy, best, converged = np.where(visited, commonest, _first_guess(setting)), None, False
    with progress_bar("Linear programs", None) as advance:
        while not converged and len(metrics) < (options.max_iterations or 10):
            weights, penalty = solve(setting, policy, options.penalty)
            if converged := not weights.any():
                break
            planned = _optimal_policy(setting, weights, preferred=policy)
            metrics.append(
                {"iteration": len(metrics) + 1, "penalty": penalty, "agreement": setting.agreement(planned)}
            )
            gained = best is None or metrics[-1]["agreement"] > setting.agreement(best[1])
            best = (weights, planned, penalty) if gained else best
            previous, policy = policy, np.where(visited, commonest, planned)
            converged = not gained or bool((policy == previous).all())
            advance()
    if best is None:
        raise _vanished(options.penalty)
    diagnostics = {"method": method, "converged": converged, "iterations": len(metrics), "penalty": best[2]}
    return _result(setting, best[0], best[1], metrics, diagnostics | {"states_visited": int(visited.sum())})


def _finite(setting: Setting, policy: np.ndarray, penalty: float | None) -> tuple[np.ndarray, float]:
    pairs = Comparisons.of(setting.mdp, setting.counts, per_action=False, guess=policy)
    consistent = bool(((setting.counts > 0).sum(1) <= 1).all())
    for strict in (True, False) if consistent else (False,):
        reward, used = finite_reward(setting.mdp, policy, pairs, setting.discount, strict, penalty)
        if reward.any() or penalty:
            break
    return reward, used


def _linear(setting: Setting, policy: np.ndarray, penalty: float | None) -> tuple[np.ndarray, float]:
    features, discount = setting.unit_features, setting.discount
    pairs = Comparisons.of(setting.mdp, setting.counts, features.per_action)
    values = Resolvent(setting.mdp, policy, discount).values(features.under(policy))
    immediate = dense(
        features.of_pairs(pairs.state, pairs.chosen) - features.of_pairs(pairs.state, pairs.other)
    )
    weights = linear_weights(immediate + discount * (pairs.outcomes @ values), pairs, penalty or 0.0)
    return weights / setting.units, penalty or 0.0


def _fit_sampled(problem: Problem, setting: Setting, options: Options) -> Result:
    demonstrated, rounds = Expert.of(setting), options.max_iterations or 30
    expert = demonstrated.expectations
    responder, closing = open_responder(problem, setting, options.solver, options.steps, rounds, options.seed)
    metrics: list[dict[str, Any]] = []
    converged = False
    with closing, progress_bar("Linear programs", rounds) as advance:
        responses = [responder.random()]
        while not converged and len(metrics) < rounds:
            gaps = expert - np.array([response.expectations for response in responses])
            weights, lead = separating_weights(gaps)
            if converged := not weights.any():
                break
            responses.append(responder.respond(weights))
            gap = expert - responses[-1].expectations
            converged = bool(np.linalg.norm(gaps - gap, axis=1).min() <= 1e-3 * np.linalg.norm(expert))
            metrics.append(
                {"iteration": len(metrics) + 1, "lead": lead, "distance": float(np.linalg.norm(gap))}
            )
            advance()
    if not metrics:
        raise _vanished(None)
    nearest = demonstrated.most_alike(responses[1:])
    diagnostics = {"method": "sampled", "converged": converged, "iterations": len(metrics)}
    diagnostics["distance"] = float(np.linalg.norm(expert - nearest.expectations))
    return _result(
        setting,
        nearest.weights / setting.units,
        nearest.policy,
        metrics,
        diagnostics,
        responder.env_steps,
    )


def _first_guess(setting: Setting) -> np.ndarray:
    """As in the nearest visited cell or, among discrete states, the way to where the episodes end up."""
    mdp, visited = setting.mdp, np.flatnonzero(setting.counts.any(1))
    if mdp.grid is not None:
        cells = mdp.grid.centres / (mdp.grid.high - mdp.grid.low)
        nearest = visited[KDTree(cells[visited]).query(cells)[1]]
        votes = np.resize(setting.counts[nearest], mdp.available.shape) + 1.0
        return always_best(votes * mdp.available)
    last = setting.last_steps
    likeliest = mdp.outcomes(last.state, last.done).argmax(1)
    ends = np.isin(np.arange(mdp.n_states), np.where(last.view.has_next, last.next_state, likeliest))
    ends = ends + 1e-3 * mdp.is_terminal  # Where none of those can be reached, any ending will do.
    return always_best(policy_iteration(mdp, ends, setting.discount, tolerance=1e-9).q)


def _optimal_policy(setting: Setting, weights: np.ndarray, preferred: np.ndarray) -> np.ndarray:
    """A linear program's answer is full of ties, and those go to the `preferred` action."""
    plan = policy_iteration(setting.mdp, setting.features.reward(weights), setting.discount, tolerance=1e-9)
    return always_best(plan.q + 1e-5 * np.abs(plan.values).max() * preferred)


def _result(
    setting: Setting,
    weights: np.ndarray,
    policy: np.ndarray,
    metrics: list[dict[str, Any]],
    diagnostics: dict[str, Any],
    env_steps: int = 0,
) -> Result:
    reward = TabularReward.over(setting.features, setting.index, LinearForm(setting.features.names, weights))
    diagnostics["agreement"] = setting.agreement(policy)
    return setting.result(TabularPolicy(setting.index, policy), reward, metrics, diagnostics, env_steps)


def _vanished(penalty: float | None) -> IrlkitError:
    if penalty:
        return IrlkitError(f"At a penalty of {penalty:g} the reward is all zeros. Lower it, or leave it out.")
    return IrlkitError(
        "No reward of this form makes the expert's actions better than the others, so the answer would be all "
        "zeros. Try other features, or maxent, which allows for mistakes."
    )
