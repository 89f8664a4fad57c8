"""For formats that already hold whole episodes, but no spaces."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from irlkit.data.demos import Demos
from irlkit.data.episode import episode_table
from irlkit.data.schema import Schema
from irlkit.data.tables.cells import Column
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.space_inference import MOST_CHOICES, arrange, infer_space
from irlkit.errors import IrlkitError


def demos_of(
    observations: Mapping[str, Any],
    actions: np.ndarray,
    rewards: np.ndarray | None,
    length: Sequence[int] | np.ndarray,
    options: ImportOptions,
    **marks: Any,
) -> Demos:
    """From all episodes' arrays end to end. Several observation arrays become a Dict."""
    spaces: dict[str, Space] = {}
    columns: dict[str, Any] = {}
    for role, group, arrays in (
        ("obs", "observations", observations),
        ("action", "actions", {"action": actions}),
    ):
        parts = [Column(name, values, np.zeros(len(values), bool)) for name, values in arrays.items()]
        given = getattr(options, f"{role}_space")
        most = MOST_CHOICES if role == "action" else np.inf
        spaces[role] = given if isinstance(given, Space) else infer_space(parts, role, given, most)
        columns |= {
            group + path: array for path, array in arrange(parts, spaces[role], role, _complain).items()
        }
    if rewards is not None:
        columns["rewards"] = rewards.reshape(-1).astype(np.result_type(rewards, np.float32), copy=False)
    table = episode_table(length, has_rewards=rewards is not None, **marks)
    return Demos(Schema(spaces["obs"], spaces["action"]), table, columns).validated()


def _complain(name: str, row: int, problem: str) -> IrlkitError:
    return IrlkitError(f"In {name!r}, the value at index {row} {problem}.")
