"""Choosing episodes."""

from collections.abc import Callable, Iterable

import numpy as np

from irlkit.data.demos import Demos
from irlkit.data.episode import Episode
from irlkit.data.review import duplicates
from irlkit.errors import IrlkitError, unknown


def passing(
    demos: Demos,
    predicate: Callable[[Episode], bool] | None = None,
    *,
    keep: Iterable[int] | None = None,
    drop: Iterable[int] = (),
    min_return: float | None = None,
    max_return: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    ending: str | None = None,
    whole: bool = False,
    unique: bool = False,
) -> np.ndarray:
    """A mask of the episodes that meet every condition."""
    if (min_return, max_return) != (None, None) and not demos.table["has_rewards"].any():
        raise IrlkitError("These demonstrations have no rewards, so they cannot be filtered by return.")
    if ending not in (None, "terminated", "truncated"):
        raise unknown("ending", ending, ["terminated", "truncated"])
    kept = (
        np.ones(len(demos), bool) if keep is None else np.isin(np.arange(len(demos)), demos.positions(keep))
    )
    kept[demos.positions(drop)] = False
    for values, least, most in (
        (demos.returns, min_return, max_return),
        (demos.lengths, min_length, max_length),
    ):
        kept &= (least is None or values >= least) & (most is None or values <= most)
    if ending:
        kept &= demos.table[ending]
    if whole:
        kept &= ~demos.table["partial"]
    if predicate:
        kept &= [bool(predicate(episode)) for episode in demos]
    if unique:
        kept[kept] = ~duplicates(demos[kept])
    if not kept.any():
        raise IrlkitError(f"None of the {len(demos):,} episodes meets these conditions.")
    return kept
