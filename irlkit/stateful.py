"""Saving and restoring the state of a fit. The state is plain data and arrays, never a pickle."""

from typing import Any, ClassVar

import numpy as np

State = dict[str, Any]


class Stateful:
    """Offers torch's `state_dict` and `load_state_dict`, over every attribute that holds state.

    Those are numbers, text, arrays, tensors, random generators and objects with a `state_dict`, alone or in lists and
    dicts. They are found by looking, so that none can be forgotten.
    """

    transient: ClassVar[tuple[str, ...]] = ()
    """Attributes to leave out, because they are borrowed or are set afresh. Subclasses add to this."""

    def state_dict(self) -> State:
        skipped = {name for kind in type(self).__mro__ for name in vars(kind).get("transient", ())}
        return {
            name: _state_of(value)
            for name, value in vars(self).items()
            if name not in skipped and _holds_state(value)
        }

    def load_state_dict(self, state: State) -> None:
        for name, saved in state.items():
            setattr(self, name, _restored(getattr(self, name, None), saved))


def _holds_state(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_holds_state, value.values() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return (
        value is None
        or isinstance(value, int | float | str)
        or _is_restored_in_place(value)
        or _is_tensor(value)
    )


def _is_tensor(value: object) -> bool:
    return hasattr(value, "detach")  # Asking torch would import it.


def _is_restored_in_place(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_is_restored_in_place, value.values() if isinstance(value, dict) else value))
    is_parameter = _is_tensor(value) and getattr(value, "requires_grad", False)
    return is_parameter or isinstance(value, np.random.Generator) or hasattr(value, "load_state_dict")


def _state_of(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _state_of(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_state_of(item) for item in value]
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.state_dict() if hasattr(value, "state_dict") else value


def _restored(value: Any, saved: Any) -> Any:
    if not _is_restored_in_place(value):
        if _is_tensor(value) and _is_tensor(saved):
            return saved.to(value.device)
        return tuple(saved) if isinstance(value, tuple) else saved
    if isinstance(value, dict):
        return {key: _restored(item, saved[key]) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_restored(*pair) for pair in zip(value, saved, strict=True))
    if isinstance(value, np.random.Generator):
        value.bit_generator.state = saved
    elif _is_tensor(value):
        value.data.copy_(saved)
    else:
        value.load_state_dict(saved)
    return value
