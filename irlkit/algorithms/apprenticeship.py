"""Apprenticeship learning (Abbeel and Ng, 2004): a mixture of policies with the expert's feature expectations.

Each round takes w = μ_E − μ̄, where μ̄ is the nearest that the policies so far come to μ_E, and adds the
optimal policy for the reward w · φ. A mixture within t of μ_E is within t of the expert's value under
every reward with ‖w‖ ≤ 1.

The paper leaves the choice among the policies to a person. Here the result is their best mixture, which
needs no true reward. The reward that is returned is the w whose own policy came nearest to the expert.
"""

from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from irlkit.algorithms.base import Problem, Result
from irlkit.algorithms.tabular.options import ModelOptions
from irlkit.algorithms.tabular.responses import (
    Expert,
    SolverName,
    mixed_policy,
    mixture_weights,
    open_responder,
)
from irlkit.algorithms.tabular.setting import place, require_discounting
from irlkit.errors import IrlkitError
from irlkit.models.reward_forms import LinearForm
from irlkit.models.tabular_policy import TabularPolicy, always_best
from irlkit.models.tabular_reward import TabularReward
from irlkit.progress import progress_bar


class Options(ModelOptions):
    method: Literal["max-margin", "projection"] = "max-margin"
    """max-margin projects onto all the policies so far; projection onto the line to the latest."""
    solver: SolverName = "value-iteration"
    """value-iteration plans exactly in the model; the others step the simulator."""
    max_iterations: PositiveInt = 100
    """A ceiling on rounds."""
    tolerance: NonNegativeFloat = 0.005
    """Stop when no policy can shrink the distance to the expert by this share of the expert's own norm."""


def project(mean: np.ndarray, latest: np.ndarray, expert: np.ndarray) -> np.ndarray:
    """The point between `mean` and `latest` that is nearest to `expert`."""
    direction = latest - mean
    return mean + np.clip(direction @ (expert - mean) / (direction @ direction or 1), 0, 1) * direction


def fit(problem: Problem, options: Options) -> Result:
    setting = require_discounting(place(problem, options, only_shape=options.solver != "value-iteration"))
    demonstrated = Expert.of(setting)
    expert = demonstrated.expectations
    enough = options.tolerance * np.linalg.norm(expert)
    responder, closing = open_responder(
        problem, setting, options.solver, options.steps, options.max_iterations, options.seed
    )
    metrics, converged = [], False
    with closing, progress_bar("Apprenticeship", options.max_iterations) as advance:
        responses = [responder.random()]
        mean = responses[0].expectations
        while not converged and len(responses) <= options.max_iterations and (weights := expert - mean).any():
            responses.append(latest := responder.respond(weights))
            # No mixture at all can come nearer than this.
            floor = max(0.0, weights @ (expert - latest.expectations) / np.linalg.norm(weights))
            found = np.array([response.expectations for response in responses])
            if options.method == "projection":
                mean = project(mean, latest.expectations, expert)
            else:
                mean = mixture_weights(expert - found) @ found
            distance = float(np.linalg.norm(expert - mean))
            converged = bool(distance - floor * responder.is_exact <= enough)
            metrics.append(
                {"iteration": len(responses) - 1, "distance": distance, "env_steps": responder.env_steps}
            )
            advance(1, f"distance {distance:.3g}")
    if not metrics:
        raise IrlkitError(
            "A random policy already has the expert's feature expectations. Use features that tell them apart."
        )

    shares = mixture_weights(expert - found)
    policy = mixed_policy(responses, shares)
    nearest = greedy = demonstrated.most_alike(responses[1:])
    # The mixture's likeliest actions can go round in circles; then its nearest member acts in their place.
    if responder.is_exact:
        likeliest = responder.assess(nearest.weights, always_best(policy))
        greedy = demonstrated.most_alike([likeliest, nearest])
    form = LinearForm(
        setting.features.names, nearest.weights / np.linalg.norm(nearest.weights) / setting.units
    )
    diagnostics = {
        "converged": converged,
        "iterations": len(metrics),
        "distance": float(np.linalg.norm(expert - shares @ found)),
        "distance_of_random": float(np.linalg.norm(expert - found[0])),
        "policies_mixed": int(np.count_nonzero(shares)),
        "agreement": setting.agreement(policy),
    }
    reward = TabularReward.over(setting.features, setting.index, form)
    return setting.result(
        TabularPolicy(setting.index, policy, greedy.policy.argmax(1)),
        reward,
        metrics,
        diagnostics,
        responder.env_steps,
    )
