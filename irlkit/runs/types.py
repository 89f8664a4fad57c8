"""The latent types of a run with several rewards: their shares, weights and posterior probabilities."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Generic

import numpy as np
import pandas as pd

from irlkit.data.dataframe import episode_ids
from irlkit.data.demos import Demos
from irlkit.data.editing import split_episodes
from irlkit.data.store import as_demos
from irlkit.errors import IrlkitError
from irlkit.files import PathLike
from irlkit.runs.contents import SomeRun
from irlkit.runs.manifest import DemosRecord
from irlkit.runs.mixed import MixedPolicy, MixedReward
from irlkit.runs.probabilities import infer_types


class Types(Generic[SomeRun]):
    """The types of a run, numbered from 0, the commonest first. An index gives one as a run of its own."""

    def __init__(self, run: SomeRun) -> None:
        if not (isinstance(run.policy, MixedPolicy) and isinstance(run.reward, MixedReward)):
            raise IrlkitError("This run has no types to tell apart. Fit maxent with --types 2 or more.")
        self._run, self._policy, self._reward = run, run.policy, run.reward
        self._index = pd.RangeIndex(len(run.policy.members), name="type")

    @property
    def shares(self) -> pd.Series:
        """Each type's share of the episodes or, if types switch, of the steps."""
        return pd.Series(self._policy.shares, self._index, name="share")

    @property
    def weights(self) -> pd.DataFrame:
        """A row for each feature, and a column for each type."""
        return pd.concat([each.weights for each in self._reward.members], axis=1).set_axis(
            self._index, axis=1
        )

    @property
    def switches(self) -> pd.DataFrame | None:
        """The probability of going from a row's type to a column's in one step. None if episodes keep their type."""
        switches = self._policy.latent.switches
        return (
            None if switches is None else pd.DataFrame(switches, self._index, self._index.rename("next type"))
        )

    def posterior(self, demos: Demos | PathLike | None = None, *, steps: bool = False) -> pd.DataFrame:
        """Return each episode's probability of being of each type or, if types switch, its share of steps in each.

        Args:
            demos: By default, those that the run was fitted to.
            steps: Give a row for each decision, under its episode and step.
        """
        demos = self._run.fitted_demos() if demos is None else as_demos(demos)
        if demos is None:
            raise IrlkitError(
                "The demonstrations that this run was fitted to have moved or changed. Give them again."
            )
        view, posterior = infer_types(self._run, demos)
        ids = episode_ids(demos.table["name"])[view.episode]
        index = pd.MultiIndex.from_arrays([ids, view.time], names=["episode", "step"])
        table = pd.DataFrame(posterior.types, index, self._index)
        return table if steps else table.groupby("episode", sort=False).mean()

    def __len__(self) -> int:
        return len(self._index)

    def __iter__(self) -> Iterator[SomeRun]:
        return map(self.__getitem__, self._index)

    def __getitem__(self, number: int) -> SomeRun:
        """The type's own policy and reward, with the episodes or segments that most probably belong to it."""
        if number not in self._index:
            raise IrlkitError(f"There is no type {number}: they are numbered from 0 to {len(self) - 1}.")
        run, demos = self._run, self._own_demos(number)
        facts = {
            "options": run.config | {"types": 1, "switching": False},
            "diagnostics": {name: run.diagnostics[name] for name in ("model", "l2")} | {"type": number},
            "demos": DemosRecord.of(demos) if demos else None,
        }
        return replace(
            run,
            manifest=run.manifest.model_copy(update=facts),
            policy=self._policy.members[number],
            reward=self._reward.members[number],
            demos=demos or None,
        )

    def __repr__(self) -> str:
        return pd.concat([self.shares.to_frame().T, self.weights]).to_string(
            max_rows=20, float_format="{:.4g}".format
        )

    def _own_demos(self, number: int) -> Demos | None:
        if (demos := self._run.fitted_demos()) is None:
            return None
        view, posterior = infer_types(self._run, demos)
        is_own = posterior.types.argmax(1) == number
        if self.switches is not None:
            demos = split_episodes(demos, view.steps[1:][np.diff(is_own)])
        return replace(demos[np.unique(demos.transitions().episode[view.steps[is_own]])], file=None)
