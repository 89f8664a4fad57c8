"""Held-out steps for the checks, each set with a fit that has not seen it."""

from dataclasses import dataclass

import numpy as np

from irlkit.evaluation.checks import CheckResults
from irlkit.evaluation.checks.stability import refit_weights
from irlkit.evaluation.context import EvalContext
from irlkit.models.policy import Policy
from irlkit.models.reward import Reward
from irlkit.progress import progress_bar

_FOLDS = 4


@dataclass(frozen=True, eq=False)
class Fold:
    test: np.ndarray
    """A mask of the steps that are held out."""
    reward: Reward
    """A fit that has not seen them or, where there is none, the reward itself."""
    policy: Policy | None


def make_folds(context: EvalContext, results: CheckResults, episode: np.ndarray, refits: int) -> list[Fold]:
    """Hold out the episodes that the reward has not seen or else, by fitting again, each quarter in turn."""
    assert context.demos
    assert context.reward
    if context.n_fitted and (unseen := episode >= context.n_fitted).any() and not unseen.all():
        return [Fold(unseen, context.reward, context.policy)]
    distinct, unit = np.unique(episode, return_inverse=True)
    if len(distinct) == 1:
        unit = np.arange(len(episode)) * _FOLDS // len(episode)
    fold = context.rng("folds").permutation(unit.max() + 1)[unit] % _FOLDS
    tests = [fold == each for each in np.unique(fold)]
    if refits and len(distinct) > 1 and episode.min() < context.n_fitted:
        with results.attempt("Fitting without held-out episodes"), progress_bar("Fitting on folds", None):
            runs = [
                refit_weights(context, context.demos[np.unique(episode[~test])]) for test in tests[:refits]
            ]
            return [
                Fold(test, run.reward, run.policy)
                for test, run in zip(tests, runs, strict=False)
                if run.reward
            ]
    return [Fold(test, context.reward, context.policy) for test in tests]
