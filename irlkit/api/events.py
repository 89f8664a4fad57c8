"""Metrics as TensorBoard's events."""

from importlib.util import find_spec
from typing import Any

from irlkit.errors import missing_extra
from irlkit.files import PathLike


class Events:
    """Opens only when there is something to write, since its folder may lie inside a run that is yet to be made."""

    def __init__(self, folder: PathLike | None) -> None:
        if folder is not None and not find_spec("tensorboard"):
            raise missing_extra("--tensorboard", "tensorboard")
        self._folder = folder
        self._writer: Any = None
        self.rows_written = 0

    def catch_up(self, metrics: list[dict[str, Any]]) -> None:
        if self._folder is None:
            return
        from torch.utils.tensorboard import SummaryWriter

        self._writer = self._writer or SummaryWriter(self._folder)
        for row in metrics[self.rows_written :]:
            step = row.get("env_steps", row.get("updates", self.rows_written))
            for name, value in row.items():
                if isinstance(value, int | float):
                    self._writer.add_scalar(name, value, step)
            self.rows_written += 1

    def close(self) -> None:
        if self._writer:
            self._writer.close()
