"""The observation statistics in a Stable-Baselines3 VecNormalize file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from irlkit.errors import IrlkitError
from irlkit.experts.inert_pickle import StandIn, as_array, read_inertly


@dataclass(frozen=True)
class Statistics:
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


def statistics_beside(model: Path) -> Path | None:
    """Statistics that can only be this model's: named after it, or laid out as RL Zoo does."""
    candidates = model.with_name(f"{model.stem}_vecnormalize.pkl"), model.with_suffix("") / "vecnormalize.pkl"
    return next((path for path in candidates if path.is_file()), None)
