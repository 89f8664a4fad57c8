"""What the checks find."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

COLUMNS = ["value", "low", "high", "constant", "untrained", "cloning", "chance", "meaning"]


@dataclass(frozen=True, eq=False)
class CheckScore:
    """One check of a reward and its controls, on a scale where 0 is chance and 1 is all that can be asked."""

    feat: str
    """What a good reward does here, to follow "It"."""
    score: float
    negated: float
    constant: float
    untrained: np.ndarray
    noise: float
    """A lead of no more than this could be luck."""
    share_to_beat: float = 0.9
    """Of the untrained rewards."""
    finer: tuple[float, float] | None = None
    """The score and its negative's on the scale of `untrained`, where that is a finer one."""


@dataclass(eq=False)
class CheckResults:
    rows: dict[str, dict[str, float | str]] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """What could not be checked, and how to make up for it."""
    by_demos: CheckScore | None = None
    by_truth: CheckScore | None = None
    is_constant = False
    is_in_sample = False
    """Whether `by_demos` rests on episodes that the reward was fitted to."""
    demos_look_random = False

    def add(self, check: str, meaning: str, value: Any, **beside: Any) -> None:
        numbers = {name: float(each) for name, each in beside.items() if each is not None}
        self.rows[check] = {"value": float(value), **numbers, "meaning": meaning}

    @property
    def checks(self) -> pd.DataFrame:
        table = pd.DataFrame.from_dict(self.rows, orient="index").reindex(columns=COLUMNS)
        return table.rename_axis("check")
