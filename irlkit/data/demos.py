"""Demos: demonstrations as users make, filter, split and save them."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from irlkit.data.columns import Episodes
from irlkit.data.episode import Episode
from irlkit.data.journal import save_demos
from irlkit.data.relabelling import with_common_labels
from irlkit.data.transitions import Transitions
from irlkit.errors import IrlkitError, unknown
from irlkit.files import PathLike

if TYPE_CHECKING:
    import pandas as pd


class Demos(Episodes):
    """A sequence of episodes. An integer gives an `Episode`; a slice, list or mask gives `Demos`."""

    @classmethod
    def concatenate(cls, parts: Sequence["Demos"]) -> Self:
        """Join demonstrations of one task. Logs without an environment may show different labels."""
        return cls.join(with_common_labels(parts))

    @classmethod
    def from_dataframe(cls, frame: "pd.DataFrame", **options: Any) -> "Demos":
        """Import a table with a row a step. The options are those of `irlkit.import_demos`."""
        return resolve_name("irlkit:import_demos")(frame, **options)

    @classmethod
    def from_arrays(
        cls,
        observations: Any,
        actions: Any,
        rewards: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        episode: Any = None,
        available: Any = None,
        **options: Any,
    ) -> "Demos":
        """Import arrays with a row a step. For several episodes, give ids, flags, or a list of arrays."""
        arrays = {"obs": observations, "action": actions, "reward": rewards, "episode": episode}
        arrays |= {"terminated": terminated, "truncated": truncated}
        if available is not None:
            arrays["available"] = available
            options["available"] = "available"
        return resolve_name("irlkit:import_demos")(arrays, no_actions=actions is None, **options)

    def to_dataframe(self) -> "pd.DataFrame":
        """Make a table with a row a step, in the user's own column names and labels."""
        from irlkit.data.dataframe import to_dataframe

        return to_dataframe(self)

    def filter(
        self,
        predicate: Callable[[Episode], bool] | None = None,
        *,
        keep: Iterable[int] | None = None,
        drop: Iterable[int] = (),
        min_return: float | None = None,
        max_return: float | None = None,
        min_length: int | None = None,
        max_length: int | None = None,
        ending: str | None = None,
        success: bool | None = None,
        whole: bool = False,
        unique: bool = False,
    ) -> Self:
        """Keep the episodes that pass `predicate` and every condition. These are the flags of `irlkit filter`."""
        from irlkit.data.review import duplicates

        if (min_return, max_return) != (None, None) and not self.table["has_rewards"].any():
            raise IrlkitError("These demonstrations have no rewards, so they cannot be filtered by return.")
        if success is not None and self.success_rate is None:
            raise IrlkitError("These demonstrations do not say which episodes succeeded.")
        if ending not in (None, "terminated", "truncated"):
            raise unknown("ending", ending, ["terminated", "truncated"])
        kept = (
            np.ones(len(self), bool) if keep is None else np.isin(np.arange(len(self)), self.positions(keep))
        )
        kept[self.positions(drop)] = False
        for values, least, most in (
            (self.returns, min_return, max_return),
            (self.lengths, min_length, max_length),
        ):
            kept &= (least is None or values >= least) & (most is None or values <= most)
        if ending:
            kept &= self.table[ending]
        if success is not None:
            kept &= self.table["has_success"] & (self.table["success"] == success)
        if whole:
            kept &= ~self.table["partial"]
        if predicate:
            kept &= [bool(predicate(episode)) for episode in self]
        if unique:
            kept[kept] = ~duplicates(self[kept])
        if not kept.any():
            raise IrlkitError(f"None of the {len(self):,} episodes meets these conditions.")
        return self[kept]

    def drop(self, episodes: Iterable[int]) -> Self:
        return self.filter(drop=episodes)

    def split(self, share: float = 0.2, *, seed: int = 0) -> tuple[Self, Self]:
        """Make two sets of whole episodes, the second a random `share` of them."""
        if len(self) < 2 or not 0 < share < 1:
            raise IrlkitError(
                f"Splitting needs two episodes and a share between 0 and 1, not {len(self)} and {share}."
            )
        second = np.isin(
            np.arange(len(self)), self.transitions().split(share, np.random.default_rng(seed))[1].episode
        )
        return self[~second], self[second]

    def save(self, path: PathLike, *, force: bool = False) -> None:
        save_demos(self, path, force=force)
        self.file = Path(path).resolve()

    def transitions(self) -> Transitions[Self]:
        return Transitions.of(self)

    def __add__(self, other: "Demos") -> "Demos":
        return self.concatenate([self, other])

    def _repr_html_(self) -> str:
        from irlkit.data.review import as_html

        return as_html(self)

    def __repr__(self) -> str:
        return f"<Demos: {len(self):,} episodes, {self.steps:,} steps, {self.env or 'no environment'}>"
