"""Missing cells, and episodes that hold no step."""

import numpy as np

from irlkit.data.tables.boundaries import Layout
from irlkit.data.tables.cells import CellReader
from irlkit.data.tables.roles import Roles
from irlkit.errors import IrlkitError, warn


def usable_episodes(reader: CellReader, roles: Roles, layout: Layout, on_missing: str) -> Layout:
    incomplete = np.zeros(len(layout.starts), bool)
    for name in filter(None, [*roles.obs, *roles.action, *roles.expert_action, roles.reward]):
        if not reader.values(name).missing.any():
            continue
        gaps = _gaps(reader, roles, layout, name)
        if on_missing == "previous" and gaps.any():
            gaps = reader.repeat_previous(name, layout.table_rows(), gaps, layout.first)
        if on_missing != "skip-episode" and gaps.any():
            raise reader.bad_cell(name, layout.table_rows()[gaps.argmax()], "is missing")
        incomplete |= layout.any_in_episode(gaps)
    if incomplete.any():
        warn(f"Left out {np.count_nonzero(incomplete):,} episode(s) with missing values.")

    empty = ~layout.any_in_episode(layout.acts)
    if empty.any():
        place = reader.table.place(int(layout.table_rows()[layout.starts[empty.argmax()]]))
        warn(f"Left out {np.count_nonzero(empty):,} episode(s) with no action, first at {place}.")
    usable = ~(incomplete | empty)
    if not usable.any():
        raise IrlkitError("No episode is left to import.")
    return layout if usable.all() else layout.keep(layout.for_each_row(usable))


def _gaps(reader: CellReader, roles: Roles, layout: Layout, name: str) -> np.ndarray:
    """The missing cells that are needed."""
    missing = reader.values(name).missing[layout.order]
    if name in roles.obs:
        return missing
    if name == roles.reward:  # An episode may do without rewards altogether.
        return missing & layout.acts & layout.for_each_row(layout.any_in_episode(~missing & layout.acts))
    return missing & layout.acts
