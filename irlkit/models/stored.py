"""What a policy or reward needs in order to be kept in a run: JSON and arrays, never a pickle."""

from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import numpy as np

from irlkit.data.schema import Schema

Spec = dict[str, Any]
Arrays = dict[str, np.ndarray]


@runtime_checkable
class Storable(Protocol):
    kind: ClassVar[str]

    def describe(self) -> tuple[Spec, Arrays]: ...

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self: ...


def nested(prefix: str, arrays: Arrays) -> Arrays:
    """The arrays of a part, named so that they can lie beside other parts'."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def part(prefix: str, arrays: Arrays) -> Arrays:
    """Undoes `nested`."""
    start = f"{prefix}."
    return {name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)}
