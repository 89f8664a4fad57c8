"""Standard errors of a linear reward's weights, and which weights the data cannot identify."""

from dataclasses import dataclass, replace

import numpy as np

from irlkit.algorithms.likelihood.causal import Choices, Derivatives
from irlkit.errors import listing
from irlkit.models.features import Features
from irlkit.models.reward_forms import MAX_COVARIANCE, LinearForm
from irlkit.rows.basis import blocks


@dataclass(frozen=True, eq=False)
class Inference:
    form: LinearForm
    parameters: float
    """How many weights the data determine. Under a penalty, each counts for less than 1."""
    unidentified: list[str]
    notes: list[str]


def significant(matrix: np.ndarray, steps: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a symmetric matrix's eigenvalues and eigenvectors, and which are more than rounding error."""
    values, vectors = np.linalg.eigh(matrix)
    return values, vectors, values > max(1e-11 * values.max(initial=0), 1e-15 * steps)


def infer(
    parameters: np.ndarray,
    derivatives: Derivatives,
    choices: Choices,
    features: Features,
    l2: float,
    dynamics: np.ndarray | None = None,
) -> Inference:
    """Compute the weights and their covariance in the user's units, from a fit to the scaled features.

    With A the curvature and B the covariance of the scores: hessian is A⁻¹, opg is B⁻¹ with each step on its
    own, and sandwich is A⁻¹ B A⁻¹ with each episode's steps added up, which holds if the model is not exact.
    `dynamics` is the covariance D that estimated dynamics add to the gradient, and each kind gains A⁻¹ D A⁻¹.
    """
    counts, notes = choices.counts, []
    values, vectors, kept = significant(derivatives.information, counts.sum())
    basis, null_space = vectors[:, kept], vectors[:, ~kept]
    identified = (null_space**2).sum(1) < 1e-8

    def inverse(matrix: np.ndarray) -> np.ndarray:
        return (
            basis
            @ np.linalg.pinv(basis.T @ matrix @ basis + l2 * np.eye(basis.shape[1]), 1e-14, True)
            @ basis.T
        )

    by_step, totals = _score_sums(derivatives, choices)
    bread = inverse(derivatives.curvature)
    clusters, meat = round(counts.sum()), by_step
    if choices.episodes > max(int(identified.sum()), 4):
        clusters = choices.episodes
        totals -= totals.mean(0)
        meat = totals.T @ totals * clusters / (clusters - 1)
    elif identified.any():
        notes.append(
            "There are too few episodes to cluster by, so the sandwich errors treat each step on its own."
        )
    covariances = {"sandwich": bread @ meat @ bread, "hessian": bread, "opg": inverse(by_step)}
    # A weight that the penalty holds in place has steady scores, and so a small sandwich error that means nothing.
    if l2:
        shortfall, axes = np.linalg.eigh(bread - covariances["sandwich"])
        covariances["sandwich"] += axes * shortfall.clip(0) @ axes.T
    added, scale = 0 if dynamics is None else bread @ dynamics @ bread, features.scale
    covariances = {kind: (each + added) / np.outer(scale, scale) for kind, each in covariances.items()}
    errors = {
        kind: np.where(identified, np.sqrt(np.abs(each.diagonal())), np.nan)
        for kind, each in covariances.items()
    }
    form = LinearForm(features.names, parameters / scale, errors, clusters)
    if len(features) <= MAX_COVARIANCE:
        form = replace(form, covariances=covariances, null_space=null_space.T * ~identified / scale)
    unidentified = [name for name, known in zip(features.names, identified, strict=True) if not known]
    if unidentified:
        notes.append(
            f"The data cannot identify the weight of {listing(unidentified, 4)}. Some changes to the weights, such as "
            "adding a constant to every reward, alter no demonstrated choice. The smallest weights that fit were "
            "taken, and those named have no standard errors."
        )
    return Inference(form, float(np.sum(values[kept] / (values[kept] + l2))), unidentified, notes)


def independent_units(is_first: np.ndarray, fewest: int) -> np.ndarray:
    """Number each step's cluster: its episode or, if there are too few of those, its block of consecutive steps."""
    if is_first.sum() >= fewest:
        return np.cumsum(is_first) - 1
    return np.arange(len(is_first)) * min(fewest, len(is_first)) // len(is_first)


def is_separated(weights: np.ndarray, information: np.ndarray) -> bool:
    """Whether the data show separation: the weights are large along a direction where the likelihood is flat.

    That happens when an option is always or never chosen: the likelihood then rises for ever, ever more slowly.
    """
    values, vectors = np.linalg.eigh(information)
    distances = vectors.T @ weights
    flat = (values < 1e-5) & (values * distances**2 < 0.05)
    return bool(np.linalg.norm(distances[flat]) > 5)


def _score_sums(derivatives: Derivatives, choices: Choices) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of the scores' outer products, and each episode's total score."""
    size, by_episode = len(derivatives.gradient), choices.by_episode.tocsc()
    outer, totals = np.zeros((size, size)), np.zeros((choices.episodes, size))
    for block in blocks(len(choices.counts)):
        scores, counts = derivatives.scores(block), by_episode[:, block].tocsr()
        outer += scores.T @ (choices.counts[block, None] * scores)
        episodes = np.flatnonzero(np.diff(counts.indptr))
        totals[episodes] += counts[episodes] @ scores
    return outer, totals
