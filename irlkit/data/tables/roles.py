"""Which column is what: as the user says, or else by convention."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from irlkit.data.tables.conventions import (
    COMMENTARY,
    CONVENTIONS,
    IDENTIFIER,
    is_conventional,
    matches,
    natural_order,
    next_names,
    normalised,
)
from irlkit.data.tables.options import ImportOptions
from irlkit.errors import IrlkitError, listing, unknown

_SINGLE = ("time", "reward", "terminated", "truncated", "start", "partial", "seed")


@dataclass(frozen=True)
class Roles:
    obs: list[str]
    action: list[str]
    next_obs: list[str]
    expert_action: list[str]
    episode: list[str]
    time: str | None
    reward: str | None
    terminated: str | None
    truncated: str | None
    start: str | None
    partial: str | None
    seed: str | None
    unused: list[str]
    obs_guessed: bool
    """Whether the observation is merely every column that was left over."""


def assign_roles(names: Sequence[str], options: ImportOptions) -> Roles:
    ignored = set(select(names, options.ignore))
    chosen = _as_named([name for name in names if name not in ignored], options)

    def free() -> list[str]:
        taken = ignored.union(*chosen.values())
        return [name for name in names if name not in taken]

    # A column that has a next value is an observation, whatever it is called.
    spelled = set(map(normalised, names))
    followed = {name for name in names if spelled.intersection(next_names(name))}
    for role in ("episode", *_SINGLE, "action"):
        if role not in chosen:
            chosen[role] = _by_convention(
                role, [name for name in free() if name not in followed or is_conventional(name)]
            )
            if role != "action" and len(chosen[role]) > 1:
                flag = f"--{role}" if hasattr(options, role) else "--ignore"
                raise IrlkitError(
                    f"Each of {listing(chosen[role])} could be the {role} column. Choose with {flag}."
                )
    if not (chosen["action"] or options.no_actions):
        raise IrlkitError(
            f"Cannot tell which column is the action. Name it with --action, or add --no-actions if there is "
            f"none. The columns are: {listing(names, most=30)}."
        )
    if not chosen["reward"] and [normalised(name) for name in chosen["action"]] == ["a"]:
        chosen["reward"] = [name for name in free() if normalised(name) == "r"]
    chosen["expert_action"] = _companions(
        [[f"expert_{normalised(name)}"] for name in chosen["action"]], free()
    )
    guessed = False
    if "obs" not in chosen:
        chosen["obs"], guessed = _observation_among(free())
    if "next_obs" not in chosen:
        chosen["next_obs"] = _companions([next_names(name) for name in chosen["obs"]], free())
    elif len(chosen["next_obs"]) != len(chosen["obs"]):
        raise IrlkitError(
            f"--next-obs names {len(chosen['next_obs'])} columns, but the observation has {len(chosen['obs'])}."
        )
    roles: dict[str, Any] = chosen | {role: next(iter(chosen[role]), None) for role in _SINGLE}
    return Roles(**roles, unused=free(), obs_guessed=guessed)


def _as_named(names: list[str], options: ImportOptions) -> dict[str, list[str]]:
    chosen = {
        role: select(names, wanted)
        for role in ("episode", "obs", "action", "next_obs")
        if (wanted := getattr(options, role))
    }
    for role in _SINGLE:
        if (wanted := getattr(options, role, None)) is not None:
            chosen[role] = select(names, [str(wanted)])
            if len(chosen[role]) > 1:
                raise IrlkitError(
                    f"--{role} takes one column, and {wanted!r} matches {listing(chosen[role])}."
                )
    if both := set(chosen.get("obs", ())) & set(chosen.get("action", ())):
        raise IrlkitError(f"{listing(sorted(both))} cannot be both an observation and an action.")
    return chosen | ({"action": []} if options.no_actions else {})


def _observation_among(names: list[str]) -> tuple[list[str], bool]:
    """The conventional columns or else, as a guess, all that could be features."""
    followers = {follower for name in names for follower in next_names(name)}
    names = [name for name in names if normalised(name) not in followers]
    if conventional := _by_convention("obs", names):
        return conventional, False
    other_roles = [each for role in ("episode", *_SINGLE, "action") for each in CONVENTIONS[role][:2]]
    return [
        name for name in names if not matches("|".join([IDENTIFIER, COMMENTARY, *other_roles]), name)
    ], True


def select(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Columns by exact name, by name in any letter case, or by a shell pattern."""
    selected: list[str] = []
    known = set(names)
    for pattern in patterns:
        if pattern in known:
            selected.append(pattern)
        elif found := [name for name in names if normalised(name) == normalised(pattern)]:
            selected += found
        elif found := [name for name in names if fnmatchcase(name.casefold(), pattern.casefold())]:
            selected += _in_numbered_order(found)
        elif "," in pattern:
            selected += select(names, pattern.split(","))
        else:
            raise unknown("column", pattern, names)
    return list(dict.fromkeys(selected))


def _by_convention(role: str, names: list[str]) -> list[str]:
    for pattern in CONVENTIONS[role]:
        found = [name for name in names if matches(pattern, name)]
        # Beside a column b, a is just a letter.
        if found and not (normalised(found[0]) == "a" and "b" in map(normalised, names)):
            # Several clocks agree about the order, so any will do.
            return found[:1] if role == "time" else _in_numbered_order(found)
    return []


def _in_numbered_order(names: list[str]) -> list[str]:
    """obs_0, obs_1, obs_10, obs_2 are put in order. Other names keep the table's."""
    one_stem = len({re.sub(r"\d+", "", name.casefold()) for name in names}) == 1
    return sorted(names, key=natural_order) if one_stem else names


def _companions(spellings: list[list[str]], names: list[str]) -> list[str]:
    """For each list of spellings, the column so called; nothing unless all are there."""
    by_spelling = {normalised(name): name for name in names}
    found = [
        next((by_spelling[each] for each in options if each in by_spelling), "") for options in spellings
    ]
    return found if all(found) else []
