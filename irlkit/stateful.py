"""The state of a learner, taken out and put back. It is plain data and arrays, never a pickle."""

from typing import Any, ClassVar

import numpy as np

State = dict[str, Any]


class Resumable:
    """Offers torch's `state_dict` and `load_state_dict`, over the attributes that its classes name."""

    remembered: ClassVar[str] = ""
    """Names, apart by spaces, of data, arrays, generators or things with a `state_dict`. Subclasses add more."""

    def state_dict(self) -> State:
        return {name: _state_of(getattr(self, name)) for name in self._remembered_names()}

    def load_state_dict(self, state: State) -> None:
        for name in self._remembered_names():
            part = getattr(self, name)
            if isinstance(part, np.random.Generator):
                part.bit_generator.state = state[name]
            elif hasattr(part, "load_state_dict"):
                part.load_state_dict(state[name])
            else:
                setattr(self, name, state[name])

    def _remembered_names(self) -> list[str]:
        return [
            name for kind in type(self).__mro__[::-1] for name in vars(kind).get("remembered", "").split()
        ]


def _state_of(part: Any) -> Any:
    if isinstance(part, np.random.Generator):
        return part.bit_generator.state
    return part.state_dict() if hasattr(part, "state_dict") else part
