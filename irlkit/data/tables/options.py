"""How a source is to be read. One definition gives the Python options and the flags."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self

from cyclopts import Parameter
from gymnasium.spaces import Space

from irlkit.errors import IrlkitError, unknown


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    episode: Sequence[str] = ()
    """The column of episode ids, or several that make one together. Their rows may be interleaved."""
    obs: Sequence[str] = ()
    """Observation columns, by name or by a pattern like 'joint_*'."""
    action: Sequence[str] = ()
    """Action columns, by name or pattern."""
    reward: str | None = None
    """The reward column."""
    terminated: str | None = None
    """The column of flags where the task ended."""
    truncated: str | None = None
    """The column of flags where a limit cut the episode off."""
    time: str | None = None
    """A column of numbers or dates that orders each episode's rows."""
    next_obs: Sequence[str] = ()
    """Columns of the next observation, in the order of the observation's."""
    ignore: Sequence[str] = ()
    """Columns to leave out, whatever they are called."""
    no_actions: bool = False
    """The source holds states only."""
    state_after_action: Annotated[bool | None, Parameter(negative="--no-state-after-action")] = None
    """Each row holds the state after its action. By default this is tested where the simulator allows."""
    obs_space: Any = None
    """discrete or continuous, instead of what is inferred; from Python, also a Gymnasium space."""
    action_space: Any = None
    """The same for actions."""
    action_labels: Sequence[str] = ()
    """Text actions in order: with an environment, the names of its actions."""
    missing: Sequence[str] = ()
    """More markers of a missing value, like -999 or ?."""
    on_missing: Literal["error", "previous", "skip-episode"] = "error"
    """What a missing value does: stop the import, repeat the episode's last value, or leave its episode out."""
    keep_case: bool = False
    """Treat labels and ids that differ only in letter case as different."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, where the numbers do not show it."""
    date_format: str | None = None
    """The time column's format, like %d/%m/%Y, where the dates do not show it."""
    separator: str | None = None
    """The character between cells, where the file does not show it."""
    encoding: str | None = None
    """The text's encoding, if not UTF-8, UTF-16 or Windows-1252."""
    header_row: int | None = None
    """The row with the column names, counting from 1."""
    sheet: str | None = None
    """The sheet of a workbook."""
    split: str | None = None
    """The part to take: a robomimic mask, or a split of an Arrow folder."""
    episode_length: int | None = None
    """Start a new episode after this many steps, where nothing marks the time limit."""

    @classmethod
    def checked(cls, options: Mapping[str, Any]) -> Self:
        """From Python's keyword arguments, where one name may stand for a list of one."""
        defaults = {field.name: field.default for field in fields(cls)}
        tidy = {}
        for name, value in options.items():
            if name not in defaults:
                raise unknown("option", name, defaults)
            if defaults[name] == ():
                many = () if value is None else [value] if isinstance(value, str | int | float) else value
                value = tuple(map(str, many))
            tidy[name] = value
        return cls(**tidy)

    @property
    def named_columns(self) -> set[str]:
        named = [
            *self.episode,
            *self.obs,
            *self.action,
            self.reward,
            self.terminated,
            self.truncated,
            self.time,
        ]
        return {str(name).casefold() for name in named if name}

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise IrlkitError(
                f"There is no encoding {self.encoding!r}. Use a name like cp1251 or shift_jis."
            ) from None
        for space in (self.obs_space, self.action_space):
            if not (isinstance(space, Space) or space in (None, "discrete", "continuous")):
                raise IrlkitError(f"A space must be discrete or continuous, not {space!r}.")
        if self.on_missing not in ("error", "previous", "skip-episode"):
            raise unknown(
                "way to treat missing values", self.on_missing, ["error", "previous", "skip-episode"]
            )
        if any(count is not None and count < 1 for count in (self.episode_length, self.header_row)):
            raise IrlkitError("--episode-length and --header-row must be at least 1.")
