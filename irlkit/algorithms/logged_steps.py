"""Preparing demonstrated steps for methods that learn values, which need their rewards and how they ended."""

from dataclasses import replace

import numpy as np

from irlkit.data.transitions import Transitions
from irlkit.errors import IrlkitError, warn


def with_likely_endings(transitions: Transitions) -> Transitions:
    """Mark how unmarked episodes ended, since here that decides whether ending is good."""
    table = transitions.demos.table.copy()
    unknown = ~(table["terminated"] | table["truncated"] | table["partial"])
    if not unknown.any():
        return transitions
    if terminated := len(set(table["length"][unknown])) > 1:
        table["terminated"] |= unknown
    reading = (
        "differ in length, so they are taken to have terminated"
        if terminated
        else "are taken to have been cut off"
    )
    warn(
        f"{unknown.sum():,} episode(s) have no mark of how they ended. They {reading}. "
        "To say, import with --terminated or --truncated."
    )
    return replace(transitions, demos=replace(transitions.demos, table=table))


def rewarded(transitions: Transitions) -> Transitions:
    """Return the steps that have a logged reward."""
    return transitions[np.isfinite(transitions.rewards)]


def require_outcomes(demos: Transitions) -> None:
    if not demos.with_known_outcome():
        raise IrlkitError(
            "Q-learning from demonstrations needs steps whose next observation is known. Use bc."
        )
