"""Finding and applying the observation statistics that Stable-Baselines3's VecNormalize saves."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Dict, Space

from irlkit.data.inert_pickle import StandIn, as_array, read_inertly
from irlkit.errors import IrlkitError, listing, warn
from irlkit.files import PathLike


@dataclass(frozen=True)
class Statistics:
    """The observation statistics in a VecNormalize file."""

    by_key: dict[str | None, tuple[np.ndarray, np.ndarray]]
    """Mean and deviation for each normalised key of a Dict, or under None for a plain space."""
    clip: float

    @classmethod
    def read(cls, path: Path) -> Self:
        pickled = read_inertly(path.read_bytes(), str(path))
        try:
            state = pickled.state
            running = state["obs_rms"] if state["norm_obs"] else {}
            by_key = {
                key: (
                    as_array(each.state["mean"]),
                    np.sqrt(as_array(each.state["var"]) + as_array(state["epsilon"])),
                )
                for key, each in ({None: running} if isinstance(running, StandIn) else running).items()
            }
            return cls(by_key, float(as_array(state["clip_obs"])))
        except (AttributeError, LookupError, TypeError, ValueError):
            raise IrlkitError(f"{path} does not hold VecNormalize statistics.") from None

    def fits(self, space: Space) -> bool:
        parts: Mapping[Any, Space] = space.spaces if isinstance(space, Dict) else {None: space}
        return all(key in parts and parts[key].shape == mean.shape for key, (mean, _) in self.by_key.items())

    def normalise(self, observations: Any) -> Any:
        if isinstance(observations, dict):
            return {key: self._apply(key, values) for key, values in observations.items()}
        return self._apply(None, observations)

    def _apply(self, key: str | None, values: np.ndarray) -> np.ndarray:
        if key not in self.by_key:
            return values
        mean, deviation = self.by_key[key]
        if mean.shape != values.shape[1:]:
            raise IrlkitError(
                f"The VecNormalize statistics have shape {mean.shape}, but the observations have {values.shape[1:]}."
            )
        return np.clip((values - mean) / deviation, -self.clip, self.clip).astype(np.float32)


def statistics_for(
    model: Path, given: PathLike | None, space: Space, was_normalised: bool | None
) -> Statistics | None:
    """Read the model's statistics: the given ones, or those named after it. Refuse to guess about others near it.

    `was_normalised` is what the model's own file shows, or None if it does not tell.
    """
    if given is not None:
        return None if given == "none" else Statistics.read(Path(given))
    if named := next(filter(Path.is_file, _names_for(model)), None):
        warn(f"Using the observation statistics in {named}. To do without, pass --vecnormalize none.")
        return Statistics.read(named)
    nearby = [] if was_normalised is False else _nearby(model, space)
    if was_normalised or nearby:
        raise IrlkitError(
            f"{model} {'was' if was_normalised else 'may have been'} trained under VecNormalize, and would act badly "
            f"without its statistics. Give them with --vecnormalize {listing(nearby, most=1) or 'FILE'}. "
            "If its observations were not normalised, pass --vecnormalize none."
        )
    return None


def _names_for(model: Path) -> list[Path]:
    """Where a model's own statistics lie: by its name, as RL Zoo keeps them, or as CheckpointCallback does."""
    checkpoint = re.sub(r"(_\d+_steps)?$", r"_vecnormalize\1.pkl", model.stem, count=1)
    return [
        model.with_name(f"{model.stem}_vecnormalize.pkl"),
        model.with_suffix("") / "vecnormalize.pkl",
        model.with_name(checkpoint),
    ]


def _nearby(model: Path, space: Space) -> list[Path]:
    """Files beside the model, or a folder below, that hold statistics for this space and are no other model's."""
    folder = model.parent
    taken = {name for other in folder.glob("*.zip") for name in _names_for(other)[::2]}
    below = (path for path in folder.glob("*/*[Nn]orm*.pkl") if not any(path.parent.glob("*.zip")))
    found = []
    for path in sorted({*folder.glob("*.pkl"), *folder.glob("*[Nn]orm*"), *below} - taken):
        with suppress(IrlkitError, OSError), path.open("rb") as file:
            # A pickle names its class first, so a large file of something else is not read.
            if (
                b"VecNormalize" in file.read(256)
                and (each := Statistics.read(path)).by_key
                and each.fits(space)
            ):
                found.append(path)
    return found
