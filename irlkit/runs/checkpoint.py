"""checkpoint.safetensors: a learner's state, as arrays and the JSON that says where each belongs."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from irlkit.errors import IrlkitError
from irlkit.models.stored import Arrays
from irlkit.stateful import State

FILE = "checkpoint.safetensors"


def as_bytes(arrays: Arrays) -> bytes:
    # safetensors writes an array's memory as it lies, whatever its strides.
    return save({name: np.asarray(array, order="C") for name, array in arrays.items()})


def pack(state: State) -> bytes:
    arrays: Arrays = {}

    def outline(value: Any) -> Any:
        if isinstance(value, dict):  # As pairs, since an optimiser's keys are numbers.
            return {"dict": [[key, outline(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return [outline(item) for item in value]
        if is_tensor := hasattr(value, "detach"):
            value = value.detach().cpu().numpy()
        if isinstance(value, np.ndarray):
            arrays[name := str(len(arrays))] = value
            return {"tensor" if is_tensor else "array": name}
        return value.item() if isinstance(value, np.generic) else value

    text = json.dumps(outline(state))
    return as_bytes(arrays | {"outline": np.frombuffer(text.encode(), np.uint8)})


def read_checkpoint(folder: Path) -> State:
    def filled(value: Any) -> Any:
        if isinstance(value, list):
            return [filled(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "dict" in value:
            return {key: filled(item) for key, item in value["dict"]}
        if "array" in value:
            return arrays[value["array"]]
        import torch

        return torch.tensor(arrays[value["tensor"]])

    try:
        arrays = load_file(folder / FILE)
        return filled(json.loads(arrays["outline"].tobytes()))
    except (SafetensorError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise IrlkitError(f"{folder / FILE} is damaged ({error}). Start again with --force.") from error
