"""Reading the data in a pickle without importing or calling anything that it names.

Every class or function becomes a stand-in that only notes its name, arguments and state.
"""

import io
import pickle
import pickletools
from typing import Any

import numpy as np

from irlkit.errors import IrlkitError


class StandIn:
    name = ""
    """`module.qualname` of what the pickle asked for."""
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "StandIn":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        self.items: dict[Any, Any] = {}

    def __call__(self, *arguments: Any) -> "StandIn":
        return StandIn(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__dict__.setdefault("items", {})[key] = value

    def append(self, value: Any) -> None:
        """The contents of list-like objects are not needed."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type("StandIn", (StandIn,), {"name": f"{module}.{name}"})


def read_inertly(data: bytes, what: str) -> Any:
    try:
        # The unpickler sizes its memo by the largest index that it meets.
        if any(
            op.name.endswith("PUT") and int(index or 0) > len(data)
            for op, index, _ in pickletools.genops(data)
        ):
            raise ValueError("it refers to more objects than it holds")
        return _Unpickler(io.BytesIO(data)).load()
    except Exception as error:
        raise IrlkitError(f"{what} is not a readable pickle: {error}") from None


def name_of(value: Any) -> str:
    """The name of a class or function that was pickled by reference; "" for anything else."""
    return value.name if isinstance(value, type) and issubclass(value, StandIn) else ""


def as_array(value: Any) -> np.ndarray:
    """The numbers of a pickled NumPy array or scalar."""
    if not isinstance(value, StandIn):
        return np.asarray(value)
    match value.name.rpartition(".")[2]:
        case "_reconstruct":
            _, shape, dtype, fortran, data = value.state
        case "_frombuffer":
            data, dtype, shape, order = value.arguments[:4]
            fortran = order == "F"
        case "scalar":
            (dtype, data), shape, fortran = value.arguments, (), False
        case _:
            raise ValueError(f"{value.name} is not an array")
    numbers = np.dtype(dtype.arguments[0]).newbyteorder(dtype.state[1])
    return np.frombuffer(data, numbers).reshape(shape, order="F" if fortran else "C")
