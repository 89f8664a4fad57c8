"""The options of `import` and `predict`, and the record of how a table was read."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from cyclopts import Parameter
from gymnasium.spaces import Space

from irlkit.data.limits import check_value_size
from irlkit.errors import IrlkitError, unknown

_USUAL_MARKERS = ["", "na", "n/a", "nan", "#n/a", "null", "<na>", "nat"]

Pixels = Annotated[Sequence[int], Parameter(consume_multiple=True)]


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    episode: Sequence[str] = ()
    """The column of episode ids, or several that make one together. Their rows may be interleaved."""
    obs: Sequence[str] = ()
    """Observation columns, by name or by a pattern like 'joint_*'."""
    action: Sequence[str] = ()
    """Action columns, by name or pattern."""
    text: Sequence[str] = ()
    """Observation columns of free text, like a task sentence. They are read word by word, and not as labels."""
    choices: str | None = None
    """The column that lists the sentences among which the action chooses: as a list, or with | between them."""
    available: Sequence[str] = ()
    """A column of flags for each action, where it could be taken: named after the actions, or in their order."""
    alternative: str | None = None
    """For choices in long format, with a row for each alternative: the column that names the row's alternative."""
    reward: str | None = None
    """The reward column."""
    terminated: str | None = None
    """The column of flags where the task ended."""
    truncated: str | None = None
    """The column of flags where a limit cut the episode off."""
    start: str | None = None
    """The column of flags on each episode's first row."""
    time: Sequence[str] = ()
    """A column of numbers or dates that orders each episode's rows, or several, like a date and a time."""
    next_obs: Sequence[str] = ()
    """Columns of the next observation, in the order of the observation's."""
    ignore: Sequence[str] = ()
    """Columns to leave out, whatever they are called."""
    no_actions: bool = False
    """The source holds states only."""
    state_after_action: Annotated[bool | None, Parameter(negative="--no-state-after-action")] = None
    """Each row holds the state after its action. By default this is tested where the simulator allows."""
    obs_space: Any = None  # The command line parses no union with Space.
    """discrete or continuous, instead of what is inferred; from Python, also a Gymnasium space."""
    action_space: Any = None
    """The same for actions."""
    action_labels: Sequence[str] = ()
    """Text actions in order: with an environment, the names of its actions."""
    missing: Sequence[str] = ()
    """More markers of a missing value, like -999 or ?."""
    not_missing: Sequence[str] = ()
    """Usual markers that are labels here, like NA for North America."""
    on_missing: Literal["error", "previous", "skip-episode"] = "error"
    """What a missing value does: stop the import, repeat the episode's last value, or leave its episode out."""
    totals: Annotated[bool | None, Parameter(negative="--no-totals")] = None
    """Leave out the rows with an empty action, as totals. With --no-totals, no row is taken for one."""
    keep_case: bool = False
    """Treat labels and ids that differ only in letter case as different."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark; the other one then separates thousands. By default the numbers show it."""
    date_format: str | None = None
    """The time column's format, like %d/%m/%Y, where the dates do not show it."""
    separator: str | None = None
    """The character between cells, where the file does not show it."""
    encoding: str | None = None
    """The text's encoding, if not UTF-8, UTF-16 or Windows-1252."""
    header_row: int | None = None
    """The row with the column names, counting from 1. With 0 there is none, and they are called 1, 2, 3..."""
    sheet: str | None = None
    """The sheet of a workbook."""
    episode_length: int | None = None
    """Start a new episode after this many steps, where nothing marks the time limit."""
    crop: Pixels = ()
    """Cut pictures to TOP LEFT HEIGHT WIDTH, in pixels."""
    resize: Pixels = ()
    """Scale pictures, after any crop, to HEIGHT WIDTH; one number gives a square."""
    pictures: Path | None = None
    """The folder that holds the files of a column of picture paths; by default the table's own."""

    @classmethod
    def checked(cls, options: Mapping[str, Any]) -> Self:
        """Build the options from keyword arguments, where one name may stand for a list of one."""
        defaults = {each.name: each.default for each in fields(cls)}
        tidy = {}
        for name, value in options.items():
            if name not in defaults:
                raise unknown("option", name, defaults)
            if defaults[name] == ():
                many = () if value is None else [value] if isinstance(value, str | int | float) else value
                value = tuple(map(str, many))
            tidy[name] = value
        return cls(**tidy)

    def stated(self, *names: str) -> dict[str, Any]:
        """Return those of the named options that differ from their defaults."""
        return {n: getattr(self, n) for n in names if getattr(self, n) != getattr(type(self), n)}

    def refuse(self, source: str, *names: str) -> None:
        """Raise an error if any of the named options is stated, since the source has no use for it."""
        for name in self.stated(*names):
            raise IrlkitError(f"--{name.replace('_', '-')} does not apply to {source}. Leave it out.")

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise IrlkitError(f"There is no encoding {self.encoding!r}. Use a name like cp1251.") from None
        for space in (self.obs_space, self.action_space):
            if not (isinstance(space, Space) or space in (None, "discrete", "continuous")):
                raise IrlkitError(f"A space must be discrete or continuous, not {space!r}.")
        if self.on_missing not in ("error", "previous", "skip-episode"):
            raise unknown("choice for --on-missing", self.on_missing, ["error", "previous", "skip-episode"])
        if self.decimal not in (None, ".", ","):
            raise IrlkitError(f"--decimal must be a point or a comma, not {self.decimal!r}.")
        if (self.episode_length is not None and self.episode_length < 1) or (self.header_row or 0) < 0:
            raise IrlkitError("--episode-length must be at least 1, and --header-row at least 0.")
        if not all(str(number).isdecimal() for number in (*self.crop, *self.resize)):
            raise IrlkitError("--crop and --resize take whole numbers of pixels.")
        if len(self.crop) not in (0, 4) or len(self.resize) > 2 or 0 in (*self.box[2:], *self.size):
            raise IrlkitError(
                "Give --crop TOP LEFT HEIGHT WIDTH and --resize HEIGHT WIDTH, with sizes above 0."
            )
        check_value_size(self.size)

    @property
    def markers(self) -> list[str]:
        """The texts that stand for a missing value, in lower case."""
        usual = [marker for marker in _USUAL_MARKERS if marker not in map(str.casefold, self.not_missing)]
        return usual + [marker.strip().casefold() for marker in self.missing]

    @property
    def box(self) -> tuple[int, ...]:
        """The crop's top, left, height and width, or nothing."""
        return tuple(map(int, self.crop))

    @property
    def size(self) -> tuple[int, ...]:
        """The new height and width, or nothing."""
        return (int(self.resize[0]), int(self.resize[-1])) if self.resize else ()


FILE_OPTIONS = ("separator", "encoding", "header_row", "sheet")
"""The options that say where a file's cells are, as against what they mean."""


@dataclass(frozen=True)
class Reading:
    """How a table was read. Demonstrations and their runs keep it as JSON, in `Schema.reading`."""

    rows: int = 0
    columns: dict[str, list[str]] = field(default_factory=dict)  # Of each role, and those "unused".
    options: dict[str, Any] = field(default_factory=dict)  # Those that hold for new rows too.
    decimal: str | None = None  # For new numbers that do not show their mark.
    units: dict[str, str] = field(default_factory=dict)  # Of each column that had one.
