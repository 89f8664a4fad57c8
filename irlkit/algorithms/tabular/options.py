"""The options that choose a model and its features."""

import hashlib
import os
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field, PlainSerializer, PositiveInt
from scipy import sparse

from irlkit.algorithms.base import Config
from irlkit.envs.mdp import TabularMDP


def _description(value: Any) -> str | None:
    """What a run records of an input: its name, or its kind and a digest."""
    if value is None or isinstance(value, str | os.PathLike):
        return None if value is None else Path(value).name
    content = value.transitions if isinstance(value, TabularMDP) else value
    if isinstance(content, pd.DataFrame):
        content = pd.util.hash_pandas_object(content).to_numpy()
    if not (isinstance(content, np.ndarray) or sparse.issparse(content)):
        return getattr(value, "__name__", type(value).__name__)
    arrays = [content] if isinstance(content, np.ndarray) else [content.tocsr().indices, content.tocsr().data]
    digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays))
    return f"{type(value).__name__} of shape {content.shape}, sha256 {digest.hexdigest()[:16]}"


Input = Annotated[Any, PlainSerializer(_description)]


class ModelOptions(Config):
    mdp: Input = None
    """The model: a table of transitions or of a graph's edges, an .npz of arrays, or "logs" to estimate it.
    By default the environment's table, else a discretised simulator, else the logs."""
    terminal: tuple[str | int, ...] = ()
    """States where episodes end, for a model given as a file."""
    features: Input = None
    """one-hot, step, action, grid:N, rbf:N or polynomial:N, alone or joined by +; a table; or file.py:function.
    By default the model's own, else one-hot for discrete states and rbf for continuous ones."""
    per_action: bool = False
    """Give each action its own weight for each feature."""
    bins: PositiveInt | None = None
    """Cells along each axis of a continuous observation."""
    discount: float | None = Field(default=None, ge=0, le=1)
    """By default the environment's `discount` attribute if it has one, else 0.99."""
