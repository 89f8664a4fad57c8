"""The options of an import beyond those for tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

from cyclopts import Parameter

from irlkit.data.limits import check_value_size
from irlkit.data.tables.options import ImportOptions
from irlkit.errors import IrlkitError, unknown

Axes = Literal["steps", "episodes,steps", "steps,envs", "features,steps"]
Autoreset = Literal["next-step", "same-step", "late-flags", "none"]
Pixels = Annotated[Sequence[int], Parameter(consume_multiple=True)]


@dataclass(frozen=True, kw_only=True)
class SourceOptions(ImportOptions):
    split: str | None = None
    """The part to take: a group of episodes, a robomimic mask, or a split of an Arrow folder."""
    axes: Axes | None = None
    """What the first axes of arrays count, where the data do not show it."""
    autoreset: Autoreset | None = None
    """How a logged vector environment reset itself, where the data do not show it. With none, the rows are
    taken as they are."""
    crop: Pixels = ()
    """Cut pictures to TOP LEFT HEIGHT WIDTH, in pixels."""
    resize: Pixels = ()
    """Scale pictures, after any crop, to HEIGHT WIDTH; one number gives a square."""
    pictures: Path | None = None
    """The folder that holds the files of a column of picture paths; by default the table's own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, choices in (("axes", get_args(Axes)), ("autoreset", get_args(Autoreset))):
            if getattr(self, name) not in (None, *choices):
                raise unknown(f"value of --{name}", getattr(self, name), choices)
        if not all(str(number).isdecimal() for number in (*self.crop, *self.resize)):
            raise IrlkitError("--crop and --resize take whole numbers of pixels.")
        if len(self.crop) not in (0, 4) or len(self.resize) > 2 or 0 in (*self.box[2:], *self.size):
            raise IrlkitError(
                "Give --crop TOP LEFT HEIGHT WIDTH and --resize HEIGHT WIDTH, with sizes above 0."
            )
        check_value_size(self.size)

    @property
    def box(self) -> tuple[int, ...]:
        """The crop's top, left, height and width, or nothing."""
        return tuple(map(int, self.crop))

    @property
    def size(self) -> tuple[int, ...]:
        """The new height and width, or nothing."""
        return (int(self.resize[0]), int(self.resize[-1])) if self.resize else ()
