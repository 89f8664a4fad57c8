"""maxent on the rows of a log: set up the features and the held-out episodes, and call an estimator."""

from typing import TYPE_CHECKING, Any

import numpy as np

from irlkit.algorithms.likelihood.ccp import CCP, Sample
from irlkit.algorithms.likelihood.weighting import sampling_weights
from irlkit.data.transitions import Transitions
from irlkit.errors import IrlkitError, listing
from irlkit.progress import Advance
from irlkit.rows.features import FormulaInputs, RowFeatures, action_labels
from irlkit.rows.logs import MAX_SEARCH_ROWS, Rows, logged_behaviour
from irlkit.training.algorithm import Problem, Result

if TYPE_CHECKING:
    from irlkit.algorithms.maxent import Options

_FEW_OUTCOMES = 3


def fit_on_rows(problem: Problem, options: "Options", discount: float, advance: Advance) -> Result:
    view, source = problem.transitions, options.features
    rows = Rows.of(view, options.horizon, sampling_weights(options.sampling_weights, view))
    offered = (
        np.full(len(view), rows.n_actions) if rows.available is None else rows.available[rows.state].sum(1)
    )
    if not (chance := -float(np.average(np.log(offered), weights=rows.sampling_weight))):
        raise IrlkitError(
            "The expert never had a choice: each row offers one action. No reward follows from that."
        )
    if options.hidden and (rows.available is not None or rows.sampling_weight is not None):
        raise IrlkitError("A neural reward on rows takes no masks and no sampling weights. Fit a linear one.")
    if source is None:
        source = "columns" if options.hidden else _candidates(rows, discount, options.per_action)
    behaviour = (
        logged_behaviour(rows)
        if discount
        else lambda x: np.full((len(x), rows.n_actions), 1 / rows.n_actions)
    )
    rows = rows.with_twins(behaviour) if discount else rows
    features, inputs = RowFeatures.fit(source, problem.demos.schema, rows.obs, options.per_action)
    sample = Sample(rows, inputs, rows.logged_policy(behaviour))
    formulas = [each for each in features.inputs if isinstance(each, FormulaInputs)]
    for formula in formulas if view.available is not None else ():
        formula.features(view.masked_obs)  # Refuses what is not finite for an action on offer.
    training, held_out = _split(sample, problem.transitions, options.holdout, problem.rng)
    resolved: dict[str, Any] = {"discount": discount, "select": options.selects}
    if isinstance(source, str) and len(features.inputs) == len(formulas) == 1:
        resolved["features"] = source
    if options.hidden:
        from irlkit.algorithms.likelihood.anchored import Classifier, estimate_anchored

        anchor, resolved["anchor"] = _anchor(rows, options.anchor)
        names = [f"input {k}" for k in range(inputs.shape[1])]
        classifier = Classifier(names, options.hidden, options.max_iterations, problem.rng, advance)
        samples, metrics = (sample, training, held_out), classifier.metrics
        policy, diagnostics = estimate_anchored(
            classifier, features, samples, anchor, options.anchor_reward, discount, options.l2
        )
        diagnostics["notes"].append(
            f"Choices fix a neural reward only up to shaping. This one takes the mean reward of "
            f"{listing(resolved['anchor'])} to be {options.anchor_reward:g} in every state. If you know better, "
            "give --anchor and --anchor-reward: what-ifs about the dynamics depend on them."
        )
    else:
        constants = np.flatnonzero([name == "step" or name.startswith("action: ") for name in features.names])
        kept = tuple(constants.tolist()) if options.selects else None
        ccp = CCP(discount, options.l2, kept, options.max_iterations, advance, options.fixed or {})
        (policy, diagnostics), metrics = ccp.estimate(features, sample, training, held_out), ccp.metrics

    outcomes = np.bincount(rows.executed, rows.weight > 0, rows.n_actions)
    if discount and (untold := np.array(action_labels(rows.columns.schema))[outcomes < _FEW_OUTCOMES]).size:
        diagnostics["notes"].append(untold_note(untold))
    about = {
        "model": "rows",
        "features": len(features),
        "log_likelihood_of_chance": chance,
    }
    if rows.is_exogenous is not None:
        about["exogenous"] = [
            name for name, flag in zip(rows.columns.names, rows.is_exogenous, strict=False) if flag
        ]
    resolved["l2"] = options.l2 if options.selects else diagnostics["l2"]
    return Result(policy, metrics, about | diagnostics, policy.reward, resolved=resolved)


def untold_note(actions: Any) -> str:
    return (
        f"The logs cannot say what follows the action(s) {listing(actions)} in much of the data. The fit guesses, "
        "and the intervals of weights that depend on the guess are wide. If you know the dynamics, give --mdp."
    )


def _candidates(rows: Rows, discount: float, per_action: bool) -> str:
    """Name the features to select among when none are given."""
    if per_action:
        return "step+columns"
    lasting = ["columns"] + ["step"] * bool(rows.terminated.any())
    return "+".join(["action", "columns:action", *(lasting if discount else ())])


def _split(
    sample: Sample, view: Transitions, holdout: float, rng: np.random.Generator
) -> tuple[Sample, Sample | None]:
    """Take the training and the held-out rows, by episode, with at most `MAX_SEARCH_ROWS` of each."""
    held_out = np.isin(view.steps, view.split(holdout if len(view) > 1 else 0, rng)[1].steps)

    def some(mask: np.ndarray) -> Sample:
        steps = np.flatnonzero(mask)
        # Stretches of consecutive steps share their observations, which halves the work.
        stretches = rng.permutation(1 + len(steps) // 20)[: MAX_SEARCH_ROWS // 20 + 1]
        steps = steps[np.isin(np.arange(len(steps)) // 20, stretches)]
        return sample if len(steps) == len(mask) else sample.take(steps)

    return some(~held_out), some(held_out) if held_out.any() else None


def _anchor(rows: Rows, given: tuple[str | int, ...]) -> tuple[np.ndarray, list[Any]]:
    """Return equal probabilities over the anchor actions, and their labels. The default is the commonest action."""
    labels = action_labels(rows.columns.schema)
    texts = [str(label) for label in labels]
    chosen = [texts.index(str(each)) for each in given] or [int(np.bincount(rows.action).argmax())]
    is_anchor = np.isin(np.arange(len(labels)), chosen)
    return is_anchor / is_anchor.sum(), [labels[k] for k in np.flatnonzero(is_anchor)]
